"""A folder of finished fits, keyed by what each sub-model computes."""

import hashlib
import os
import tempfile
import zipfile
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.sources.base import Draws, Source

_STORED = [field.name for field in fields(Draws) if field.name != "base"]


class Cache:
    """A fit is reused only if the sub-model still gives the same density, far and near.

    That catches any change of code or data that matters, and ignores those that do not.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise SpecificationError(
                f"Cannot keep a cache in {str(folder)!r}: {error.strerror}. Choose another folder."
            ) from error
        self._fingerprints: dict[str, bytes] = {}

    def load(self, source: Source, name: str) -> Draws | None:
        if not source.tiltable:
            return None
        try:
            with np.load(self._path(source, name)) as stored:
                values = {field: stored[field][()] for field in _STORED}
                witness = stored["witness"]
        except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        values["approximate"] = str(values["approximate"])
        draws = Draws(**values)
        return draws if _witness(source, draws).tobytes() == witness.tobytes() else None

    def save(self, source: Source, name: str, draws: Draws) -> None:
        # A tilted fit holds functions, and loading those would mean running code from a file.
        if not source.tiltable or draws.base is not None:
            return
        # Draws of a stated prior do not come from the density, so no probe would see them change.
        if not draws.state.size and not source.prior_tiltable:
            return
        arrays = {field: getattr(draws, field) for field in _STORED}
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".part", delete=False) as part:
            np.savez(part, witness=_witness(source, draws), **arrays)
        os.replace(part.name, self._path(source, name))

    def _path(self, source: Source, name: str) -> Path:
        if source.name not in self._fingerprints:
            density = source.density()
            noise = np.random.default_rng(0).standard_normal((32, density.size))
            probes = np.where(density.integer, np.rint(4 * np.abs(noise)), noise)
            description = version("markov-melding"), source.column_names, source.identity()
            self._fingerprints[source.name] = (
                repr(description).encode() + _behaviour(source, probes).tobytes()
            )
        key = hashlib.sha256(self._fingerprints[source.name] + name.encode()).hexdigest()
        return self.folder / f"{key[:32]}.npz"


def _witness(source: Source, draws: Draws) -> Array:
    """At some of the draws, and further out, where a bound that has moved would show."""
    if not (states := draws.state[:: max(1, len(draws) // 64)]).size:
        return np.empty(0)
    beyond = states + 2 * (states - states.mean(axis=0))
    beyond = np.where(source.density().integer, np.rint(beyond), beyond)
    return _behaviour(source, np.vstack([states, beyond]))


def _behaviour(source: Source, states: Array) -> Array:
    density = source.density()
    with np.errstate(all="ignore"):
        return np.column_stack([density.log_density(states), density.shared(states)])
