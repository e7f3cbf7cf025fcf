"""What the planner and the samplers may ask of a sub-model, wherever it came from.

A source lays its shared quantities end to end as *columns*. A *state* is one draw of all its
parameters, in whatever form the source can turn back into named variables.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from melding import convergence
from melding.arrays import Array, LogDensity, effective_count, normalised, slopes
from melding.densities.estimate import Base
from melding.kernels.hierarchy import Hierarchy
from melding.quantities import Layout, Quantity
from melding.support import Support

type Variables = dict[str, tuple[Layout, Array]]
"""Named variables, each with its values shaped (draw, ...)."""

SMALL = 20  # parameters


@dataclass(frozen=True, eq=False)
class Draws:
    """Draws of a sub-model, one chain after another."""

    shared: Array  # (draw, column), on the user's scale
    state: Array  # (draw, ...)
    log_weight: Array
    ess: float  # the least over the columns, before weighting
    r_hat: Array  # by column
    divergent: float = 0.0  # share of transitions
    approximate: str = ""  # why the draws do not follow the exact posterior, if they do not
    inherited: float = 0.0  # error variance of their means, in sds, that the chains do not show
    inherited_spread: float = 0.0  # the same for their standardised squares
    easy: bool = False  # short trajectories mixed quickly, so it is cheap to sample again
    base: Base | None = None  # after a tilt: a smooth approximation to the log density

    @classmethod
    def from_chains(
        cls, shared: Array, state: Array, divergent: float = 0.0, approximate: str = ""
    ) -> Draws:
        """From arrays shaped (chain, draw, ...)."""
        count = shared.shape[0] * shared.shape[1]
        return cls(
            shared.reshape(count, -1),
            state.reshape(count, *state.shape[2:]),
            np.zeros(count),
            float(convergence.ess(shared).min()),
            convergence.r_hat(shared),
            divergent,
            approximate,
        )

    @classmethod
    def independent(cls, shared: Array, state: Array, approximate: str = "") -> Draws:
        """From independent draws, shaped (draw, ...)."""
        count, columns = shared.shape
        return cls(shared, state, np.zeros(count), count, np.ones(columns), 0.0, approximate)

    def __len__(self) -> int:
        return len(self.shared)

    def __add__(self, other: Draws) -> Draws:
        share = len(other) / (len(self) + len(other))
        return replace(
            self,
            shared=np.concatenate([self.shared, other.shared]),
            state=np.concatenate([self.state, other.state]),
            log_weight=np.concatenate([self.log_weight, other.log_weight]),
            ess=self.ess + other.ess,
            r_hat=np.maximum(self.r_hat * (share < 0.5), other.r_hat * (share > 0.2)),
            divergent=(1 - share) * self.divergent + share * other.divergent,
        )

    @cached_property
    def weights(self) -> Array:
        return normalised(self.log_weight)

    def effective(self, weights: Array) -> float:
        """Roughly how many independent draws these are worth under the given weights."""
        return effective_count(weights) * self.ess / len(self)

    @property
    def worth(self) -> float:
        """Their effective number, counting inherited error."""
        return 1 / (1 / self.ess + self.inherited)

    @cached_property
    def blocks(self) -> Array:
        """Each draw's block: runs of draws long enough to be nearly independent."""
        count = int(np.clip(self.ess / 15, 20, 256))
        return np.arange(len(self)) * count // len(self)


@dataclass(frozen=True, eq=False)
class Marginal:
    """A density of some columns, on the user's scale."""

    log_density: LogDensity
    flat: bool = False
    normalised: bool = True
    method: str = "exact"
    costly: bool = False
    # Which points it holds at, unless that is everywhere.
    covers: LogDensity | None = None
    # Independent errors in the log density, (error, point), unless it is exact. The squares of
    # their effects on a result add up to the variance that this density brings to it.
    errors: LogDensity | None = None

    def no_wider_than(self, prior: Marginal, draws: Array) -> Marginal:
        """Beyond its draws, let this posterior fall at least as fast as its prior.

        Otherwise dividing the prior out would leave a likelihood that grows without limit.
        """
        lower, upper = draws.min(axis=0), draws.max(axis=0)

        def log_density(values: Array) -> Array:
            heights = self.log_density(values)
            beyond = np.flatnonzero(((values < lower) | (values > upper)).any(axis=1))
            if len(beyond):
                edge = values[beyond].clip(lower, upper)
                far, near = np.split(prior.log_density(np.vstack([values[beyond], edge])), 2)
                heights[beyond] = np.fmin(heights[beyond], self.log_density(edge) + far - near)
            return heights

        return self if prior.flat or prior.costly else replace(self, log_density=log_density)


class StateDensity(ABC):
    """A log density over unconstrained states, evaluated for many states at once."""

    size: int
    integer: Array  # (size,) marks the coordinates that are whole numbers
    positions: Array | None  # each column's coordinate; None if any column is derived
    scale: Support  # maps those coordinates to the columns
    differentiable = False
    hierarchy: Hierarchy | None = None  # coordinates that have a random scale

    @property
    def bounds(self) -> Support:
        """Of the states. Only integers have any, and theirs need not be known."""
        return Support.of(self.size, integer=self.integer)

    @abstractmethod
    def log_density(self, states: Array) -> Array:
        """With the Jacobian of every transform; -inf where it cannot be evaluated."""

    def gradient(self, states: Array) -> tuple[Array, Array]:
        """The log density and its gradient."""
        raise NotImplementedError

    def shared(self, states: Array) -> Array:
        return self.scale.from_real(states[:, self.positions])

    def pull_back(self, states: Array, slope: Array) -> tuple[Array, Array]:
        """The gradient, plus that of a function of the columns that has the given slope.

        Needed only where the density is differentiable and the columns are derived.
        """
        raise NotImplementedError


class Source(ABC):
    """A sub-model's abilities. Override those it has."""

    name: str
    quantities: tuple[Quantity, ...]
    given: Draws | None = None  # posterior draws that came with it
    live = False  # `sample` works
    evaluable = False  # `density()` works, and every column is one of its coordinates
    tiltable = False  # `density()` works, so it can be refitted under a tilt
    prior_tiltable = False  # so does `density(prior=True)`
    costly = False  # an evaluation is slow, so supplying draws is the better use of it
    has_data = True
    plate: str | None = None  # a dimension whose members are independent of each other
    members: Sequence[Source] = ()  # take its place in a meld, if they have nothing in common
    common: Any = None  # its plate, if the members are independent only given common parameters

    @cached_property
    def support(self) -> Support:
        return Support.join(quantity.support for quantity in self.quantities)

    @cached_property
    def column_names(self) -> list[str]:
        return [name for q in self.quantities for name in q.layout.element_names(q.name)]

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        """Fit it, with ``draws`` in each chain. Each level of caution takes smaller steps."""
        raise NotImplementedError

    def density(self, prior: bool = False) -> StateDensity:
        """Its joint density, or its prior with all the data left out."""
        raise NotImplementedError

    def is_small(self, prior: bool = False) -> bool:
        """Whether its density is cheap enough to run again freely. It must be tiltable."""
        return not self.costly and self.density(prior).size <= SMALL

    def identity(self) -> str:
        """Whatever decides its draws but might not show in its density, such as a fitter."""
        return ""

    @abstractmethod
    def variables(self, states: Array) -> Variables:
        """Its named variables in the given states."""

    def scalars(self, states: Array) -> Variables:
        """The variables that have no axes. Override it if they are much cheaper than the rest."""
        names = [
            name for name, (layout, _) in self.variables(states[:1]).items() if not layout.shape
        ]
        variables = self.variables(states) if names else {}
        return {name: variables[name] for name in names}

    def own(self, variables: Variables) -> Variables:
        """Without those that are shared whole."""
        whole = {
            q.variable
            for q in self.quantities
            if q.variable in variables and variables[q.variable][0].shape == q.layout.shape
        }
        return {name: variable for name, variable in variables.items() if name not in whole}

    @abstractmethod
    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        """The prior marginal, or None if it must be estimated from ``sample_prior``.

        Raises SpecificationError if neither is possible. It does no long work.
        """

    def is_flat(self, columns: Sequence[int]) -> bool:
        marginal = self.exact_prior(columns)
        return marginal is not None and marginal.flat

    def given_prior(self) -> Draws | None:
        """Prior draws that came with it. They rule out ``sample_prior``."""
        return None

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        """Prior draws of the given columns alone, with their states if asked."""
        raise NotImplementedError

    def shifted(self, draws: Draws, index: Array, real: Array, step: Array) -> Variables:
        """The variables of ``draws[index]``, moved as the columns move by ``step``.

        ``real`` holds the draws' columns on the real line, the scale of ``step``.
        """
        states = draws.state[index] + regression_shift(real, draws.state, index, step)
        if self.tiltable:
            whole = self.density().integer
            states[:, whole] = draws.state[index][:, whole]
        return self.variables(states)


def regression_shift(real: Array, outputs: Array, index: Array, step: Array) -> Array:
    """How far ``outputs`` move when ``real`` moves by ``step``, near the draws in ``index``."""
    # Repeats count in full only as far as that leaves enough draws to fit the slopes.
    weights = np.sqrt(np.bincount(index, minlength=len(real)))
    weights += weights.mean() * min(1.0, 200 * real.shape[1] / effective_count(weights))
    return step @ slopes(real, outputs, weights)
