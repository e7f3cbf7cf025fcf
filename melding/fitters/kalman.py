"""Ensemble Kalman fitters: exact for a linear model with normal noise, otherwise approximate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from ..errors import SpecificationError, UnreliableResult
from .forward import ForwardProblem
from .kalman_update import assimilate, standard_ensemble
from .misfit import DOUBTFUL_EXCESS, Misfit
from .problem import Problem, Sample, require_count
from .tempering import temperature_step

MEMBERS_PER_PARAMETER = 5
FEWEST_MEMBERS = 100
_MOST_ITERATIONS = 400
_MOST_VALUES = 200_000_000


@dataclass(frozen=True)
class IterativeEnKF:
    """The iterative ensemble Kalman filter with inflation (Annan et al., 2005).

    Each iteration widens the ensemble by ``inflation``, then assimilates the data and the prior
    with variances scaled to make the posterior its fixed point. It runs ``iterations`` times, and
    on from there while the ensemble is still drifting. ``start`` maps each parameter to its
    values in a first ensemble; the default is a draw from the prior.
    """

    members: int | None = None
    iterations: int = 20
    inflation: float = 1.2
    start: dict[str, ArrayLike] | None = None
    approximate = True

    def __post_init__(self) -> None:
        require_count(self, "members", 2, 1_000_000)
        require_count(self, "iterations", 1, _MOST_ITERATIONS)
        if not (isinstance(self.inflation, Real) and 1.02 <= self.inflation <= 3):
            raise SpecificationError(
                f"IterativeEnKF: inflation must lie from 1.02 to 3, not {self.inflation!r}."
            )

    def check(self, problem: Problem) -> Misfit:
        return _prepare(problem, "IterativeEnKF", self.members)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        misfit = self.check(problem)
        if self.start is None:
            ensemble = _first_ensemble(misfit.problem, rng, self.members, effective_draws)
        else:
            ensemble = misfit.problem.priors.to_normal(self.start)
            _require_enough(len(ensemble), problem.size)
            if np.linalg.matrix_rank(ensemble - ensemble.mean(axis=0)) < problem.size:
                raise SpecificationError(
                    "IterativeEnKF: the members of start must vary in every direction, because "
                    "the ensemble never leaves their span. Add a little noise to them."
                )
        ensemble, iterations = self._iterate(misfit, rng, ensemble)
        depth, excess = misfit.judge(ensemble, rng)
        if excess > DOUBTFUL_EXCESS:
            # From a wide start, inflation can hold the ensemble out where the model is flat.
            nearer = ESMDA(len(ensemble)).fit(problem, rng, effective_draws).points[0]
            ensemble, more = self._iterate(misfit, rng, nearer)
            iterations += more
            depth, excess = misfit.judge(ensemble, rng)
        misfit.require_a_fit(ensemble, depth, excess)
        return _as_sample(ensemble, "the iterative EnKF", iterations)

    def _iterate(
        self, misfit: Misfit, rng: np.random.Generator, ensemble: np.ndarray
    ) -> tuple[np.ndarray, int]:
        variance_factor = self.inflation**2 / (self.inflation**2 - 1)
        # Over this many iterations the error falls fourfold, so the drift bounds what is left.
        lag = int(np.ceil(np.log(2) / np.log(self.inflation)))
        history = []
        for iteration in range(1, _MOST_ITERATIONS + 1):
            centre = ensemble.mean(axis=0)
            history.append((centre, ensemble.std(axis=0)))
            ensemble = centre + self.inflation * (ensemble - centre)
            ensemble, residuals = misfit.evaluate(ensemble, rng)
            residuals = np.hstack([residuals, -ensemble])  # the prior is N(0, I)
            ensemble = assimilate(rng, ensemble, residuals, variance_factor)
            if iteration >= max(self.iterations, lag) and _settled(ensemble, *history[-lag]):
                return ensemble, iteration
        raise UnreliableResult(
            f"The iterative EnKF was still drifting after {_MOST_ITERATIONS} iterations, so the "
            "model is too far from linear for it. Use the default fitter."
        )


@dataclass(frozen=True)
class ESMDA:
    """The ensemble smoother with multiple data assimilation (Emerick and Reynolds, 2013).

    ``steps`` is a number of equal assimilations, or their variance factors, whose reciprocals
    must sum to 1. By default each step is as large as the ensemble can bear.
    """

    members: int | None = None
    steps: int | Sequence[float] | None = None
    approximate = True

    def __post_init__(self) -> None:
        require_count(self, "members", 2, 1_000_000)
        if self.steps is None or np.ndim(self.steps) == 0:
            require_count(self, "steps", 1, _MOST_ITERATIONS)
        elif np.min(self.steps, initial=1) <= 0 or not np.isclose(sum(self._shares()), 1, 1e-3):
            raise SpecificationError(
                "ESMDA: the reciprocals of steps must be positive and sum to 1, so that the data "
                f"count exactly once; got {list(np.ravel(self.steps))}. Try steps=4."
            )

    def _shares(self) -> list[float]:
        if isinstance(self.steps, Integral):
            return [1 / int(self.steps)] * int(self.steps)
        return list(1 / np.asarray(self.steps, float))

    def check(self, problem: Problem) -> Misfit:
        return _prepare(problem, "ESMDA", self.members)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        misfit = self.check(problem)
        ensemble = _first_ensemble(misfit.problem, rng, self.members, effective_draws)
        remaining = 1.0
        for step in range(_MOST_ITERATIONS):
            ensemble, residuals = misfit.evaluate(ensemble, rng, 1 - remaining)
            if self.steps is None:
                share = temperature_step(-0.5 * np.sum(residuals**2, axis=1), remaining)
            else:
                shares = self._shares()
                share = shares[step] if step + 1 < len(shares) else remaining
            ensemble = assimilate(rng, ensemble, residuals, 1 / share)
            remaining -= share
            if remaining <= 0:
                misfit.require_a_fit(ensemble, *misfit.judge(ensemble, rng))
                return _as_sample(ensemble, "ES-MDA", step + 1)
        raise UnreliableResult(
            f"ES-MDA had not assimilated the data after {_MOST_ITERATIONS} steps, so the model "
            "is too far from linear for it. Use the default fitter."
        )


def _as_sample(ensemble: np.ndarray, method: str, iterations: int) -> Sample:
    statistics = {"iterations": iterations}
    return Sample(ensemble[None], f"it was fitted by {method}", statistics, independent=True)


def _settled(ensemble: np.ndarray, old_mean: np.ndarray, old_sd: np.ndarray) -> bool:
    sd, chance = ensemble.std(axis=0), 4 / np.sqrt(len(ensemble))
    return bool(
        np.all(np.abs(ensemble.mean(axis=0) - old_mean) < chance * sd)
        and np.all(np.abs(np.log(sd / old_sd)) < chance)
    )


def _first_ensemble(
    problem: ForwardProblem, rng: np.random.Generator, members: int | None, effective_draws: int
) -> np.ndarray:
    affordable = 5_000_000 // (problem.observed.size + problem.size)
    default = max(1000, 10 * problem.size, min(effective_draws, affordable))
    return standard_ensemble(rng, members or default, problem.size)


def _require_enough(members: int, size: int) -> None:
    if members < (needed := max(FEWEST_MEMBERS, MEMBERS_PER_PARAMETER * size)):
        raise SpecificationError(
            f"An ensemble of {members} members is too small for {size} parameters: it would "
            f"understate their uncertainty. Use members={needed} or more."
        )


def _prepare(problem: Problem, method: str, members: int | None) -> Misfit:
    misfit = Misfit(problem, method)
    if members is not None:
        _require_enough(members, problem.size)
    if (members or 1000) * (misfit.problem.observed.size + problem.size) > _MOST_VALUES:
        raise SpecificationError(
            f"{method} would hold over {_MOST_VALUES:,} predictions at once. Use fewer members, "
            "or average neighbouring observations."
        )
    return misfit
