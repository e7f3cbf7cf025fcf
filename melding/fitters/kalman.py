"""Ensemble Kalman fitters: exact for a linear model with normal noise, otherwise approximate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from ..errors import SpecificationError, UnreliableResult
from .calls import PREDICTION
from .forward import ForwardProblem
from .noise import LogNormal, Normal
from .problem import Problem, Sample, require_count
from .starts import require_a_possible_point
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

    def check(self, problem: Problem) -> _Misfit:
        return _Misfit.of(problem, "IterativeEnKF", self.members)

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
        variance_factor = self.inflation**2 / (self.inflation**2 - 1)
        # Over this many iterations the error falls fourfold, so the drift bounds what is left.
        lag = int(np.ceil(np.log(2) / np.log(self.inflation)))
        history = []
        for iteration in range(1, _MOST_ITERATIONS + 1):
            centre = ensemble.mean(axis=0)
            history.append((centre, ensemble.std(axis=0)))
            ensemble = centre + self.inflation * (ensemble - centre)
            residuals = np.hstack([misfit(ensemble, rng), -ensemble])  # the prior is N(0, I)
            ensemble = assimilate(rng, ensemble, residuals, variance_factor)
            if iteration >= max(self.iterations, lag) and _settled(ensemble, *history[-lag]):
                misfit.require_a_fit(ensemble, rng)
                return _as_sample(ensemble, "the iterative EnKF", iteration)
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

    def check(self, problem: Problem) -> _Misfit:
        return _Misfit.of(problem, "ESMDA", self.members)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        misfit = self.check(problem)
        ensemble = _first_ensemble(misfit.problem, rng, self.members, effective_draws)
        remaining = 1.0
        for step in range(_MOST_ITERATIONS):
            residuals = misfit(ensemble, rng)
            if self.steps is None:
                share = temperature_step(-0.5 * np.sum(residuals**2, axis=1), remaining)
            else:
                shares = self._shares()
                share = shares[step] if step + 1 < len(shares) else remaining
            ensemble = assimilate(rng, ensemble, residuals, 1 / share)
            remaining -= share
            if remaining <= 0:
                misfit.require_a_fit(ensemble, rng)
                return _as_sample(ensemble, "ES-MDA", step + 1)
        raise UnreliableResult(
            f"ES-MDA had not assimilated the data after {_MOST_ITERATIONS} steps, so the model "
            "is too far from linear for it. Use the default fitter."
        )


@np.errstate(over="ignore", invalid="ignore")
def assimilate(
    rng: np.random.Generator, ensemble: np.ndarray, residuals: np.ndarray, variance: float
) -> np.ndarray:
    """One stochastic Kalman update. Residuals are data minus prediction, with errors of one
    ``variance``; both arrays have a row for each member."""
    members, size = ensemble.shape
    count = residuals.shape[1]
    spread = residuals.mean(axis=0) - residuals
    anomalies = ensemble - ensemble.mean(axis=0)
    ridge = variance * (members - 1)
    if count <= members:
        gain = _ridge_solve(spread.T @ spread, ridge, spread.T @ anomalies)
    else:
        gain = spread.T @ _ridge_solve(spread @ spread.T, ridge, anomalies)
    # The perturbed data act only through the gain, so draw their effect in the smaller space.
    root = np.linalg.qr(gain, mode="r") if size < count else gain
    updated = ensemble + residuals @ gain
    return updated + _balanced_noise(rng, len(root), updated) @ (np.sqrt(variance) * root)


def _balanced_noise(rng: np.random.Generator, columns: int, ensemble: np.ndarray) -> np.ndarray:
    """Normal noise whose sample mean is 0 and covariance I, uncorrelated with the ensemble.

    Chance correlations would otherwise shrink the ensemble a little at every update.
    """
    noise = rng.standard_normal((len(ensemble), columns))
    noise -= noise.mean(axis=0)
    if ensemble.shape[1]:
        basis = ensemble - ensemble.mean(axis=0)
        basis /= np.sqrt(np.einsum("ij,ij->j", basis, basis))
        noise -= basis @ _ridge_solve(basis.T @ basis, 0.0, basis.T @ noise)
    root = np.linalg.cholesky(noise.T @ noise / (len(noise) - 1))
    return noise @ linalg.lapack.dtrtri(root, lower=True)[0].T


def _ridge_solve(gram: np.ndarray, ridge: float, right: np.ndarray) -> np.ndarray:
    if not np.isfinite(trace := np.trace(gram)):
        raise UnreliableResult(
            "The ensemble's predictions overflow. Narrow the priors, or use the default fitter."
        )
    # Data far more precise than the ensemble would leave the ridge lost in rounding.
    gram[np.diag_indices_from(gram)] += np.maximum(ridge, 1e-13 * trace)
    factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)
    return linalg.cho_solve(factor, right, check_finite=False)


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
    return _balanced_noise(rng, problem.size, np.empty((members or default, 0)))


def _require_enough(members: int, size: int) -> None:
    if members < (needed := max(FEWEST_MEMBERS, MEMBERS_PER_PARAMETER * size)):
        raise SpecificationError(
            f"An ensemble of {members} members is too small for {size} parameters: it would "
            f"understate their uncertainty. Use members={needed} or more."
        )


@dataclass(frozen=True)
class _Misfit:
    """Data minus prediction, in units of the noise sd."""

    problem: ForwardProblem
    method: str

    @classmethod
    def of(cls, problem: Problem, method: str, members: int | None) -> _Misfit:
        if not (
            isinstance(problem, ForwardProblem)
            and type(problem.noise) in (Normal, LogNormal)
            and "sd" in problem.known_noise
            and not problem.random
        ):
            raise SpecificationError(
                f"{method} needs a deterministic forward function with normal or lognormal noise "
                "of known sd. Give noise_sd a number, or use the default fitter."
            )
        if members is not None:
            _require_enough(members, problem.size)
        if (members or 1000) * (problem.observed.size + problem.size) > _MOST_VALUES:
            raise SpecificationError(
                f"{method} would hold over {_MOST_VALUES:,} predictions at once. Use fewer "
                "members, or average neighbouring observations."
            )
        return cls(problem, method)

    def _raw(self, ensemble: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        problem = self.problem
        predicted, observed = problem.outputs(ensemble, rng)[PREDICTION], problem.observed
        with np.errstate(all="ignore"):
            if isinstance(problem.noise, LogNormal):
                problem.solver.failures += int((problem.at_data(predicted) <= 0).any(axis=1).sum())
                predicted, observed = np.log(predicted), np.log(observed)
            residuals = np.subtract(observed, predicted, out=predicted)
            residuals /= problem.known_noise["sd"]
        return problem.at_data(residuals)

    def __call__(self, ensemble: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        residuals = self._raw(ensemble, rng)
        solved = np.isfinite(residuals).all(axis=1)
        if solved.all():
            return residuals
        require_a_possible_point(self.problem, solved)
        if solved.sum() < max(0.25 * len(solved), 2 * self.problem.size):
            raise UnreliableResult(
                f"{self.method} lost most of its ensemble: "
                f"{self.problem.solver.describe_failures()}. Mend the solver or narrow the priors."
            )
        # Dropping failed members would truncate the prior, even far from the posterior. They
        # take the prediction of a linear fit to the others instead.
        design = np.column_stack([np.ones(len(ensemble)), ensemble - ensemble.mean(axis=0)])
        slopes = np.linalg.lstsq(design[solved], residuals[solved])[0]
        residuals[~solved] = design[~solved] @ slopes
        return residuals

    def require_a_fit(self, ensemble: np.ndarray, rng: np.random.Generator) -> None:
        """Refuse an ensemble that is not even roughly the posterior."""
        some = ensemble[:100]
        depths = np.sum(self._raw(some, rng) ** 2, axis=1) + np.sum(some**2, axis=1)
        depths = np.sort(np.nan_to_num(depths, nan=np.inf))
        # Under a normal posterior these are a constant plus chi-squared, of sd sqrt(2 size).
        excess = depths[len(depths) // 2] - depths[2]
        if np.isfinite(excess) and excess > 10 * np.sqrt(2 * self.problem.size) + 10:
            raise UnreliableResult(
                f"{self.method} did not find the posterior: the typical member's log density is "
                f"{excess / 2:,.0f} below that of the best few. The model is too far from linear, "
                "or has several modes. Use the default fitter."
            )
