"""Approximate Bayesian computation, for simulators that have no likelihood."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from ..arrays import effective_count, normalised, resample, slopes
from ..convergence import LEAST_ESS
from ..errors import SpecificationError, UnreliableResult
from .forward import ForwardProblem
from .problem import Problem, Sample, require_count
from .starts import require_a_possible_point

_ROUNDS = 8
_KERNELS = 200
_PRIOR_SHARE = 0.1  # of each round's proposals; it bounds the importance weights
_MOST_SUMMARIES = 300


@dataclass(frozen=True)
class ABC:
    """Population ABC with a regression adjustment.

    Each round proposes near the simulations that came closest to the data in the round before.
    The last round spends half of ``simulations``, and its closest tenth become the draws.
    ``summary`` maps one data set to a few numbers; the default is the data themselves. Many
    summaries are compressed by regressing the parameters and their squares on them.
    """

    summary: Callable[[np.ndarray], ArrayLike] | None = None
    simulations: int | None = None
    approximate = True

    def __post_init__(self) -> None:
        require_count(self, "simulations", 10_000, 100_000_000)
        if not (self.summary is None or callable(self.summary)):
            raise SpecificationError("ABC: summary must be a function of one data set.")

    def check(self, problem: Problem) -> ForwardProblem:
        if not isinstance(problem, ForwardProblem):
            raise SpecificationError("ABC simulates data, so it needs a forward function.")
        if problem.noise is None and not problem.random:
            raise SpecificationError(
                "ABC needs a random simulator. Give the function an argument rng, a NumPy "
                "generator, and draw from that; or give noise_sd= or noise=."
            )
        return problem

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        problem = self.check(problem)
        budget = self.simulations or int(np.clip(25 * effective_draws, 50_000, 500_000))
        observed = self._summarise(problem, problem.observed[None])[0]
        if not np.isfinite(observed).all():
            raise SpecificationError("ABC: the summary of the observed data is not finite.")
        if len(observed) > (most := min(_MOST_SUMMARIES, budget // (20 * _ROUNDS))):
            raise SpecificationError(
                f"ABC cannot match {len(observed):,} numbers at once (at most {most} with "
                f"{budget:,} simulations). Give summary=, a function that returns a few."
            )
        centres = None
        for count, share in [(budget // (2 * _ROUNDS), 0.2)] * _ROUNDS + [(budget // 2, 0.1)]:
            points, log_weights = _propose(problem, rng, centres, count)
            gaps = self._summarise(problem, problem.simulate(points, rng)) - observed
            usable = np.isfinite(gaps).all(axis=1)
            require_a_possible_point(problem, usable)
            if usable.sum() < 2 * share * count:
                raise UnreliableResult(
                    f"ABC: only {usable.mean():.0%} of simulations gave finite summaries. Make "
                    "the simulator and the summary return numbers for every outcome."
                )
            points, log_weights = points[usable], log_weights[usable]
            gaps = _compress(points, gaps[usable])
            closest = np.sort(np.argsort(np.sum(gaps**2, axis=1))[: int(share * count)])
            points, log_weights, gaps = points[closest], log_weights[closest], gaps[closest]
            centres = points[resample(normalised(log_weights), _KERNELS, rng)]
        if np.any((gaps.min(axis=0) > 1e-9) | (gaps.max(axis=0) < -1e-9)):
            raise UnreliableResult(
                "ABC: the observed summaries lie outside those of the closest simulations. Widen "
                "the priors, raise simulations=, or check that the simulator can produce the data."
            )
        weights = normalised(log_weights)
        if effective_count(weights) < 2 * LEAST_ESS:
            raise UnreliableResult(
                f"ABC was left with {effective_count(weights):.0f} effective draws from "
                f"{budget:,} simulations. Raise simulations=, or give a summary with fewer numbers."
            )
        # Shift each draw to where it would be had its simulation matched the data exactly.
        adjusted = points - gaps @ slopes(gaps, points, weights)
        # Copies stay adjacent, so that an autocorrelation ESS sees them.
        chosen = resample(weights, int(effective_count(weights)), rng)
        return Sample(adjusted[chosen][None], "it was fitted by ABC")

    def _summarise(self, problem: ForwardProblem, data: np.ndarray) -> np.ndarray:
        if self.summary is None:
            return problem.at_data(data)
        failed = np.isnan(problem.at_data(data)[:, 0])
        masked = np.where(problem.present, data, np.nan)
        with np.errstate(all="ignore"):
            width = np.size(self.summary(problem.observed))
            summaries = np.full((len(data), width), np.nan)
            for row in np.flatnonzero(~failed):
                summaries[row] = np.ravel(self.summary(masked[row]))
        return summaries


def _propose(
    problem: Problem, rng: np.random.Generator, centres: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draws from a blend of the prior and a kernel estimate, with their log weights."""
    points = problem.draw_prior(rng, count)
    if centres is None:
        return points, np.zeros(count)
    kernels = stats.gaussian_kde(centres.T, bw_method=0.7)
    local = rng.random(count) > _PRIOR_SHARE
    points[local] = kernels.resample(int(local.sum()), seed=rng).T
    log_prior = stats.norm.logpdf(points).sum(axis=1)
    with np.errstate(divide="ignore"):
        parts = [np.log((1 - _PRIOR_SHARE) * kernels(points.T)), np.log(_PRIOR_SHARE) + log_prior]
    return points, log_prior - np.logaddexp(*parts)


def _compress(points: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Put summaries minus the observed ones on one scale, with at most two for each parameter."""
    low, middle, high = np.quantile(gaps, [0.25, 0.5, 0.75], axis=0)
    scale = np.where(high > low, high - low, np.abs(gaps - middle).mean(axis=0))
    gaps = gaps / np.where(scale > 0, scale, 1.0)
    if gaps.shape[1] <= 2 * points.shape[1]:
        return gaps
    # Learn near the data, where wild simulations cannot steer the fit.
    near = np.argsort(np.sum(gaps**2, axis=1))[: int(0.7 * len(gaps))]
    features = np.hstack([gaps, gaps**2])
    standard = stats.zscore(points[near])
    targets = stats.zscore(np.hstack([standard, standard**2]))
    centred = features[near] - features[near].mean(axis=0)
    # Beyond that, the regression could map a wild simulation onto the data by chance.
    compressed = np.full((len(gaps), targets.shape[1]), np.inf)
    compressed[near] = features[near] @ np.linalg.lstsq(centred.T @ centred, centred.T @ targets)[0]
    return compressed
