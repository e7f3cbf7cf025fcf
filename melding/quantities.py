"""Shared quantities as one sub-model sees them, and how ``shared=`` names them."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.support import Support

type Local = str | Callable[[Mapping[str, Any]], Any]
type Shared = str | Sequence[str] | Mapping[str, Local]
type Bounds = tuple[Any, Any]
type Supports = Mapping[str, Bounds] | Bounds | None

MAX_COLUMNS = 2000
MAX_SHARED_VALUES = 200_000_000  # columns times draws


@dataclass(frozen=True)
class Layout:
    """The shape of a variable, with the names and labels of its axes where it has any."""

    shape: tuple[int, ...] = ()
    dims: tuple[str | None, ...] = ()
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dim(self, axis: int) -> str | None:
        return self.dims[axis] if axis < len(self.dims) else None

    def labels(self, axis: int) -> list[Any] | None:
        """An axis's labels. The default 0, 1, 2, ... are positions, so they do not count."""
        labels = list(self.coords.get(self.dim(axis) or "", ()))
        return None if not labels or labels == list(range(self.shape[axis])) else labels

    def element_names(self, name: str) -> list[str]:
        axes = [self.labels(axis) or range(size) for axis, size in enumerate(self.shape)]
        if not axes:
            return [name]
        return [f"{name}[{', '.join(map(str, index))}]" for index in itertools.product(*axes)]

    def pick(self, index: Sequence[str], context: str) -> tuple[Array, Layout]:
        """The flat positions, and the layout, of ``variable[index]``."""
        if len(index) > len(self.shape):
            raise SpecificationError(
                f"{context}: the variable has shape {self.shape}, but {len(index)} indices are "
                "given. Give at most one index for each axis."
            )
        places = tuple(self._place(axis, text, context) for axis, text in enumerate(index))
        positions = np.arange(self.size).reshape(self.shape)[places]
        return np.ravel(positions), Layout(positions.shape, self.dims[len(index) :], self.coords)

    def _place(self, axis: int, text: str, context: str) -> int:
        size, labels = self.shape[axis], [str(label) for label in self.labels(axis) or ()]
        if text.isdecimal() and int(text) < size:
            return int(text)
        if (label := text.strip("'\"")) in labels:
            return labels.index(label)
        choices = f", or one of the labels {_some(labels)}" if labels else ""
        raise SpecificationError(
            f"{context}: there is no element {text}. Use a position from 0 to {size - 1}{choices}."
        )


@dataclass(frozen=True, eq=False)
class Quantity:
    """A shared quantity. It is ``positions`` of the local ``variable``, or else a function."""

    name: str
    layout: Layout
    support: Support
    variable: str | None = None
    positions: Array | None = None


def consecutive(sizes: Iterable[int]) -> list[Array]:
    """The indices of parts of these sizes, laid end to end."""
    ends = np.cumsum([0, *sizes])
    return [np.arange(start, end) for start, end in itertools.pairwise(ends)]


def columns_of(quantities: Iterable[Quantity]) -> list[Array]:
    return consecutive(quantity.layout.size for quantity in quantities)


def shared_names(submodel: str, shared: Shared) -> dict[str, Local]:
    """``shared=`` as a mapping from shared names to local ones."""
    names = [shared] if isinstance(shared, str) else shared
    mapping: dict[str, Local] = (
        dict(names) if isinstance(names, Mapping) else {name: name for name in names or ()}
    )
    if not mapping:
        raise SpecificationError(f"Sub-model {submodel!r} shares nothing. List names in shared=.")
    for name, local in mapping.items():
        if not isinstance(name, str) or not (isinstance(local, str) or callable(local)):
            raise SpecificationError(
                f"Sub-model {submodel!r}: shared= holds {name!r}: {local!r}. Give names as text, "
                "each mapped to a local name or to a function of the local variables."
            )
        if "::" in name or "/" in name or name in ("", "chain", "draw"):
            raise SpecificationError(
                f"Sub-model {submodel!r}: {name!r} cannot name a shared quantity in a saved fit. "
                "Map it from another name, without '/' or '::': shared={'new name': 'local name'}."
            )
    return mapping


def split_index(text: str) -> tuple[str, list[str]]:
    """``"theta[2, a]"`` as ``("theta", ["2", "a"])``."""
    match = re.fullmatch(r"(.+?)\[(.+)\]", text)
    return (match[1], [part.strip() for part in match[2].split(",")]) if match else (text, [])


def locate(submodel: str, local: str, layouts: Mapping[str, Layout]) -> tuple[str, Array, Layout]:
    """The variable that a local name refers to, with the positions and layout it picks."""
    variable, index = (local, []) if local in layouts else split_index(local)
    stem, *numbers = variable.split(".")
    if variable not in layouts and stem in layouts and all(map(str.isdecimal, numbers)):
        element = ", ".join(str(int(number) - 1) for number in numbers)
        raise SpecificationError(
            f"Sub-model {submodel!r} has no variable {variable!r}. Elements count from 0 here, so "
            f"Stan's column of that name is '{stem}[{element}]'."
        )
    if variable not in layouts:
        raise unknown_name(f"Sub-model {submodel!r} has no variable", variable, layouts)
    return variable, *layouts[variable].pick(index, f"Sub-model {submodel!r}, {local!r}")


def unknown_name(opening: str, name: object, known: Iterable[str]) -> SpecificationError:
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return SpecificationError(f"{opening} {name!r}.{hint} Choose from {_some(choices)}.")


def with_supports(
    submodel: str, quantities: Sequence[Quantity], supports: Supports
) -> tuple[Quantity, ...]:
    """Narrow each quantity to the bounds that ``support=`` gives it."""
    names = [quantity.name for quantity in quantities]
    if supports is not None and not isinstance(supports, Mapping):
        supports = dict.fromkeys(names, supports)
    narrowed = dict(zip(names, quantities, strict=True))
    for name, bounds in (supports or {}).items():
        if name not in narrowed:
            raise unknown_name(f"Sub-model {submodel!r}: support= names the unshared", name, names)
        quantity = narrowed[name]
        given = parse_bounds(f"Sub-model {submodel!r}, {name!r}", bounds, quantity.layout.shape)
        narrowed[name] = replace(quantity, support=quantity.support & given)
    return tuple(narrowed.values())


def parse_bounds(context: str, bounds: Bounds, shape: tuple[int, ...]) -> Support:
    try:
        low, high = bounds
        lower = np.broadcast_to(np.asarray(-np.inf if low is None else low, float), shape).ravel()
        upper = np.broadcast_to(np.asarray(np.inf if high is None else high, float), shape).ravel()
        if (lower < upper).all():
            return Support.of(lower.size, lower, upper)
    except (TypeError, ValueError):
        pass
    raise SpecificationError(
        f"{context}: {bounds!r} are not bounds for shape {shape}. Give (lower, upper) with "
        "lower < upper, and None for an open end."
    )


def _some(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def check_size(context: str, columns: int, draws: int = 1) -> None:
    if columns > MAX_COLUMNS:
        raise SpecificationError(
            f"{context} {columns:,} values, past the limit of {MAX_COLUMNS:,}. Share a summary of "
            "the largest quantity."
        )
    if columns * draws > MAX_SHARED_VALUES:
        raise SpecificationError(
            f"{context} {draws:,} draws of {columns:,} values, past the limit of "
            f"{MAX_SHARED_VALUES:,} in all. Thin the draws."
        )
