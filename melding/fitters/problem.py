"""What a fitter is given, and what it returns."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from numbers import Integral
from typing import Protocol, Self, runtime_checkable

import numpy as np

from ..errors import SpecificationError
from .solves import Solver

type Values = dict[str, np.ndarray]


class Problem(ABC):
    """A posterior over points of ``size`` coordinates, whose prior spread is about 1.

    Every method takes a batch of points shaped (n, size).
    """

    size: int
    solver: Solver
    failure_means_impossible = False
    has_likelihood = True
    random = False  # two solves at one point may differ
    label = ""  # opens its warnings

    @abstractmethod
    def draw_prior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Independent points from the prior."""

    @abstractmethod
    def log_prior(self, points: np.ndarray) -> np.ndarray:
        """The points' log prior density, up to a constant."""

    @abstractmethod
    def log_prior_at(self, values: Values) -> np.ndarray:
        """The log prior density of parameters on the user's scale."""

    @abstractmethod
    def log_likelihood_at(self, values: Values) -> np.ndarray:
        """The log likelihood of parameters on the user's scale; NaN where the solve failed."""

    @abstractmethod
    def points(self, values: Values) -> np.ndarray:
        """The inverse of :meth:`parameters`."""

    @abstractmethod
    def parameters(self, points: np.ndarray) -> Values:
        """The named parameters on the user's scale, each shaped (n, ...)."""

    def require_likelihood(self) -> None:
        if not self.has_likelihood:
            cause = "is a random simulator" if self.random else "has no noise model"
            raise SpecificationError(
                f"The forward function {cause}, so there is no likelihood. Give noise_sd= or "
                "noise= with a deterministic function, or use fitter=melding.fitters.ABC()."
            )

    def attempt_log_likelihood(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood, with NaN wherever the solve failed."""
        return self.log_likelihood_at(self.parameters(points))

    def log_likelihood(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood. A failed solve gets minus infinity, and is judged after the fit."""
        return np.fmax(self.attempt_log_likelihood(points), -np.inf)

    def log_density(self, points: np.ndarray, power: float = 1.0) -> np.ndarray:
        """The log of prior times likelihood to the ``power``, up to a constant."""
        total = self.log_prior(points)
        possible = np.isfinite(total)
        if possible.any():
            total[possible] += power * self.log_likelihood(points[possible])
        return np.fmax(total, -np.inf)

    def slopes(self, points: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, and its finite differences along each column of a covariance factor."""
        step = 1e-3
        offsets = step * np.vstack([np.zeros(self.size), factor.T])
        heights = self.log_density((points[:, None] + offsets).reshape(-1, self.size))
        heights = heights.reshape(len(points), -1)
        with np.errstate(invalid="ignore"):
            slopes = (heights[:, 1:] - heights[:, :1]) / step
        return heights[:, 0], np.where(np.isfinite(slopes), slopes, 0.0)

    def outputs(self, points: np.ndarray, rng: np.random.Generator) -> Values:
        """The simulator's named outputs, each shaped (n, ...), with NaN where it failed."""
        return self.outputs_at(self.parameters(points), rng)

    def outputs_at(self, values: Values, rng: np.random.Generator | None) -> Values:
        return {}

    def failing(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Whether the solve fails at each point."""
        failed = np.isfinite(self.log_prior(points))
        if failed.any():
            failed[failed] = np.isnan(self.attempt_log_likelihood(points[failed]))
        return failed

    def beyond_reach(self, points: np.ndarray) -> list[str]:
        """The parameters that the points push further into a tail than can be represented."""
        return []

    def refined(self) -> Self | None:
        """The same problem with a tighter solver tolerance, if the solver has one."""
        return None

    def through(self, executor: Executor | None) -> Self:
        """A copy whose solves run through ``executor``, and are counted from zero."""
        bound = copy.copy(self)
        bound.solver = Solver(self.solver.function, executor)
        return bound


@dataclass(frozen=True)
class Sample:
    """Equally weighted points, shaped (chain, draw, size).

    ``approximate`` says why, if more draws would not lead to the exact posterior.
    """

    points: np.ndarray
    approximate: str | None = None
    statistics: Mapping[str, float] = field(default_factory=dict)
    independent: bool = False  # one chain that is really an ensemble, with no order


@runtime_checkable
class Fitter(Protocol):
    """A fitter may also have ``check(problem)``, which refuses what it cannot fit before any long
    work, and ``approximate = True``, which stops a meld from evaluating the simulator itself."""

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        """Sample the posterior, aiming for ``effective_draws`` of each coordinate."""


def require_count(owner: object, setting: str, least: int, most: int = 10_000_000) -> None:
    """Refuse a fitter's setting unless it is None or a whole number in range."""
    value = getattr(owner, setting)
    if value is not None and not (isinstance(value, Integral) and least <= int(value) <= most):
        raise SpecificationError(
            f"{type(owner).__name__}: {setting} must be a whole number from {least} to {most:,}, "
            f"not {value!r}."
        )


def require_fitter(fitter: object) -> None:
    if isinstance(fitter, type) or not isinstance(fitter, Fitter):
        raise SpecificationError(
            "A fitter is an object with a fit method, such as melding.fitters.SMC() (note the "
            f"brackets); got {fitter!r}."
        )
