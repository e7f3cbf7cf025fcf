"""Convergence measures, and the limits that a run is held to."""

import numpy as np
from arviz_stats.base import array_stats

from melding.arrays import Array

SHARED_ESS = 2500
OWN_ESS = 1000
LEAST_ESS = 100
MAX_R_HAT = 1.05
MAX_K_HAT = 0.7
MAX_DIVERGENT = 0.05


def r_hat(draws: Array) -> Array:
    """Rank-normalised split R-hat of (chain, draw, column). A constant column scores 1."""
    chains, length, columns = draws.shape
    if chains == 1:
        draws = draws[0, : length // 2 * 2].reshape(2, length // 2, columns)
    result = np.ones(columns)
    varying = np.flatnonzero(np.ptp(draws, axis=(0, 1)) > 0)
    if len(varying) and draws.shape[1] >= 4:
        with np.errstate(all="ignore"):
            values = array_stats.rhat(draws[..., varying], chain_axis=0, draw_axis=1)
        result[varying] = np.nan_to_num(values, nan=1.0, posinf=np.inf)
    return result


def ess(draws: Array) -> Array:
    """Effective sample size, for the mean, of (chain, draw, column), at most the count."""
    count = draws.shape[0] * draws.shape[1]
    with np.errstate(all="ignore"):
        sd = draws.std(axis=(0, 1))
        scaled = draws / np.where(sd > 0, sd, 1)
        values = array_stats.ess(scaled, chain_axis=0, draw_axis=1, method="mean")
    return np.fmin(np.atleast_1d(values), count)


def k_hat(log_weights: Array) -> float:
    """Pareto shape of the largest importance weights. Weights that stay near their mean score 0."""
    weights = np.exp(log_weights - log_weights.max())
    # The shape is free of scale, so it would raise alarms over weights too even to matter.
    if weights.max() < 5 * weights.mean():
        return 0.0
    tail = np.sort(weights)[-int(min(len(weights) / 5, 3 * len(weights) ** 0.5)) - 1 :]
    if len(tail) < 6 or tail[len(tail) // 4] == tail[0]:
        # Ties: a few distinct values, as integers give, or nearly all the weights are zero.
        return 0.0 if weights.max() < 0.01 * weights.sum() else np.inf
    with np.errstate(all="ignore"):
        shape = float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))
    return np.inf if np.isnan(shape) else shape
