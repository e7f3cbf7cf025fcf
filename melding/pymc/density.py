"""A PyMC model's log density over unconstrained states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import clone_replace

from melding import convergence
from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.errors import SpecificationError, UnreliableResult
from melding.kernels.hierarchy import Hierarchy
from melding.kernels.jumps import parting_direction, split_coordinates
from melding.pymc.compile import batched, flattened
from melding.pymc.evaluator import Evaluator, Interpreted, compiled, evaluator
from melding.pymc.hierarchy import find_hierarchy
from melding.pymc.modes import missed_modes
from melding.pymc.snapshot import Snapshot
from melding.sources.base import Draws, StateDensity
from melding.sources.explore import EASY_DRAWS, density_term, explore, explore_if_easy
from melding.support import Support

MOST_SCOUTED = 40  # parameters


class Rebuilt:
    """Leaves compiled code out of a pickle. It is made again where it is next needed."""

    def __getstate__(self) -> dict[str, Any]:
        lazy = {
            name
            for cls in type(self).__mro__
            for name, value in vars(cls).items()
            if isinstance(value, cached_property)
        }
        return {name: value for name, value in vars(self).items() if name not in lazy}


class ModelDensity(Rebuilt, StateDensity):
    differentiable = True

    def __init__(
        self,
        submodel: str,
        snapshot: Snapshot,
        expression: Any,
        shared: Sequence[Any],
        positions: Array | None,
        scale: Support,
    ) -> None:
        self.submodel, self.snapshot, self.expression = submodel, snapshot, expression
        self.shared_expressions, self.positions, self.scale = shared, positions, scale
        self.size = len(snapshot.initial_state)
        self.integer = np.concatenate(
            [np.full(len(own), rv.dtype[0] != "f") for rv, own in snapshot.state_places.items()]
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        return evaluator(self.snapshot.state, self.expression, self.snapshot.initial_state)

    @cached_property
    def _compiled(self) -> Any:
        if isinstance(self._evaluator, Interpreted):
            return compiled(self.snapshot.state, self.expression)
        return self._evaluator

    @cached_property
    def _columns(self) -> Any:
        return flattened(self.snapshot.of_state(self.shared_expressions))

    @cached_property
    def _derive(self) -> Callable[[Array], list[Array]]:
        return batched(self.snapshot.state, [self._columns])

    @cached_property
    def _sloped(self) -> Evaluator:
        """Of the state and a slope: the log density plus the slope times the columns."""
        both = pt.tensor(shape=(self.size + len(self.scale),), dtype="float64")
        total, columns = clone_replace(
            [self.expression, self._columns], {self.snapshot.state: both[: self.size]}
        )
        typical = np.pad(self.snapshot.initial_state, (0, len(self.scale)))
        return evaluator(both, total + (both[self.size :] * columns).sum(), typical)

    @cached_property
    def hierarchy(self) -> Hierarchy | None:  # type: ignore[override]
        return find_hierarchy(self.snapshot)

    @cached_property
    def bounds(self) -> Support:
        bounds = super().bounds
        for rv, own in self.snapshot.state_places.items():
            if self.integer[own].any():
                bounds.lower[own], bounds.upper[own] = self.snapshot.ranges.of(rv)
        return bounds

    def log_density(self, states: Array) -> Array:
        return self._evaluator.value(states)

    def gradient(self, states: Array) -> tuple[Array, Array]:
        return self._evaluator(states)

    def shared(self, states: Array) -> Array:
        return self._derive(states)[0] if self.positions is None else super().shared(states)

    def pull_back(self, states: Array, slope: Array) -> tuple[Array, Array]:
        return self.log_density(states), self._sloped(np.hstack([states, slope]))[1][:, : self.size]

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        starts = self._starts(rng)
        if self.integer.any():
            size = draws * chains * (1 + caution)
            return explore(self.submodel, self, density_term(self), starts, size, rng)
        quick = not caution and isinstance(self._evaluator, Interpreted)
        easy = explore_if_easy(self, starts, draws * chains, rng) if quick else None
        states, divergent = easy or self.nuts(starts, draws, chains, rng, caution)
        flat = states.reshape(-1, self.size)
        if self.size <= MOST_SCOUTED:
            # NUTS cannot weigh modes against each other, nor can short trajectories.
            modes = missed_modes(self, self.snapshot.initial_state, flat, rng)
            if modes is not None or _lie_apart(states):
                seeds = flat[rng.integers(len(flat), size=256)]
                term, size = density_term(self), draws * chains
                return explore(self.submodel, self, term, seeds, size, rng, modes=modes)
        shared = self.shared(flat).reshape(*states.shape[:2], -1)
        fit = Draws.from_chains(shared, states, divergent)
        return replace(fit, easy=easy is not None and len(fit) >= EASY_DRAWS)

    def nuts(
        self, starts: Array, draws: int, chains: int, rng: np.random.Generator, caution: int
    ) -> tuple[Array, float]:
        from melding.pymc.nuts import nuts  # a second to import, and often not needed

        try:
            return nuts(self._compiled, starts, draws, chains, rng, caution)
        except RuntimeError as error:
            raise UnreliableResult(
                f"Sub-model {self.submodel!r}: NUTS failed ({str(error).splitlines()[0]}). Its "
                "posterior may be improper: give every variable a proper prior."
            ) from error

    def _starts(self, rng: np.random.Generator) -> Array:
        """Jittered as PyMC does it if that is possible, or else by less, or else by more."""
        for spread in (1, 0.1, 3, 0.001, 10):
            noise = rng.uniform(-spread, spread, (512, self.size))
            whole = np.rint(noise * (rng.random(noise.shape) < 2 / max(self.integer.sum(), 1)))
            starts = self.snapshot.initial_state + np.where(self.integer, whole, noise)
            starts = starts[np.isfinite(self.log_density(starts))]
            if len(starts) >= 8:
                return starts
        raise SpecificationError(
            f"Sub-model {self.submodel!r}: its log density is not finite near its initial point. "
            "Run model.debug() to find the variable, then mend its data, or give it an initval "
            "or a proper prior."
        )


def _lie_apart(chains: Array) -> bool:
    """Whether the chains have settled in different modes."""
    chains = chains[:, :: max(1, chains.shape[0] * chains.shape[1] // 4000)]
    states = chains.reshape(-1, chains.shape[2])
    white = NormalMixture.fit_normal(states).whiten(states)[0]
    views = np.column_stack([states, white @ parting_direction(white)])
    apart = views[:, split_coordinates(views)].reshape(*chains.shape[:2], -1)
    return bool(apart.size and convergence.r_hat(apart).max() > 1.3)
