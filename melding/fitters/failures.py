"""Decide whether failed solves have biased a fit.

A sampler never accepts a point where the solver fails, which cuts that region out of the
posterior. So scatter probes as widely as the draws, and see whether dropping the ones that fail
changes any parameter's distribution.
"""

from __future__ import annotations

import warnings

import numpy as np

from ..errors import UnreliableResult
from .mixture import Mixture
from .problem import Problem

_PROBES = 2000
_TOLERATED_SHIFT = 0.004  # in any parameter's distribution function
_TOLERATED_SHARE = 0.3


def require_harmless_failures(
    problem: Problem, rng: np.random.Generator, points: np.ndarray
) -> None:
    if not problem.solver.failures or problem.failure_means_impossible:
        return
    tally = problem.solver.describe_failures()
    if _biased(problem.through(problem.solver.executor), rng, points):
        raise UnreliableResult(
            f"The solver fails where the posterior lies, so the fit would be biased: {tally}. "
            "Mend the solver or narrow the priors; or, if those parameters cannot be true, pass "
            "failure_means_impossible=True."
        )
    warnings.warn(
        f"{problem.label}{tally}. Leaving them out moves no parameter's distribution measurably.",
        stacklevel=3,
    )


def _biased(problem: Problem, rng: np.random.Generator, points: np.ndarray) -> bool:
    shape = Mixture.around(points)
    centre, factor = shape.means[0], shape.factors[0]
    origins = points[rng.integers(len(points), size=_PROBES)]
    probes = centre + 0.8 * (origins - centre) + 0.6 * rng.standard_normal(origins.shape) @ factor.T
    failed = problem.failing(probes, rng)
    share = failed.mean()
    if share > _TOLERATED_SHARE:
        return True
    below = np.cumsum(failed[np.argsort(probes, axis=0)] - share, axis=0)
    shift = np.abs(below).max() / (_PROBES - failed.sum())
    # Failures that strike at random leave a Kolmogorov-Smirnov distance of about this.
    chance = np.sqrt(share / (1 - share) / _PROBES * np.log(2000 * problem.size) / 2)
    return bool(shift > max(_TOLERATED_SHIFT, chance))
