"""From a daily reproduction number to expected deaths."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import ArrayLike
from scipy import linalg, stats

UK_POPULATION = 6.7e7


def expected_deaths(
    parameters: Mapping[str, Any], reproduction: ArrayLike, population: float = UK_POPULATION
) -> np.ndarray:
    """Deaths on each day from day 0, given R on each day along the last axis of ``reproduction``.

    ``parameters`` holds latent_period, infectious_period, log_initial (the log of the share in
    each infectious stage on day 0) and fatality_ratio. Leading axes are an ensemble's.
    """
    reproduction = np.clip(np.asarray(reproduction, float), 0.01, 10)
    *members, days = reproduction.shape

    def clipped(name: str, low: float, high: float) -> np.ndarray:
        return np.full(members, np.clip(parameters[name], low, high), float).ravel()

    period = clipped("infectious_period", 0.5, 10)
    infectious = np.empty((len(period), days))
    _integrate(
        clipped("latent_period", 0.5, 10),
        period,
        np.exp(clipped("log_initial", -np.inf, np.log(0.01))),
        np.ascontiguousarray(reproduction.reshape(-1, days)),
        infectious,
    )
    rate = population * clipped("fatality_ratio", 0.001, 0.05) / period
    return (rate[:, None] * (infectious @ _delays(days))).reshape(reproduction.shape)


@lru_cache(maxsize=8)
def _delays(days: int) -> np.ndarray:
    """Entry (i, j) is the share of deaths from being infectious on day i that fall on day j."""
    density = stats.gamma(4.9, scale=17.8 / 4.9).pdf(np.arange(61))
    return linalg.convolution_matrix(density / density.sum(), days)[:days].T.copy()


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
def _integrate(
    latent: np.ndarray, period: np.ndarray, initial: np.ndarray, r: np.ndarray, out: np.ndarray
) -> None:
    """Classical Runge-Kutta in half days, for two latent and two infectious stages."""
    for member in range(len(out)):
        onset, recovery = 2 / latent[member], 2 / period[member]
        s, e1, e2, i1, i2 = 1 - 2 * initial[member], 0.0, 0.0, initial[member], initial[member]
        for day in range(out.shape[1]):
            out[member, day] = i1 + i2
            contact = r[member, day] / period[member]
            for _ in range(2):
                s0, e10, e20, i10, i20 = ts, te1, te2, ti1, ti2 = s, e1, e2, i1, i2
                for weight, reach in ((1 / 12, 0.25), (1 / 6, 0.25), (1 / 6, 0.5), (1 / 12, 0.0)):
                    # Past 4 a day, far beyond any real epidemic, half-day steps are unstable.
                    new = min(max(contact * (ti1 + ti2), -4.0), 4.0) * ts
                    de1, de2 = new - onset * te1, onset * (te1 - te2)
                    di1, di2 = onset * te2 - recovery * ti1, recovery * (ti1 - ti2)
                    s, e1, e2 = s - weight * new, e1 + weight * de1, e2 + weight * de2
                    i1, i2 = i1 + weight * di1, i2 + weight * di2
                    ts, te1, te2 = s0 - reach * new, e10 + reach * de1, e20 + reach * de2
                    ti1, ti2 = i10 + reach * di1, i20 + reach * di2
