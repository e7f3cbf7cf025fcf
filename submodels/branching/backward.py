"""Variances and generating functions, by the backward equations and the trapezoid rule.

Each time t needs its own sweep from t back to 0, so the cost is steps x steps x ages. ``spread`` is
1 / dispersion. In a sweep, ``born`` is the node of infection and ``reach`` the oldest age needed.
"""

from __future__ import annotations

import numba
import numpy as np
from numpy import ndarray

from .grid import Grid

_compiled = numba.njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@_compiled
def _later(kernel: ndarray, values: ndarray, reach: int) -> float:
    """The trapezoid sum of kernel x values over ages 0 to ``reach``, without age 0."""
    total = 0.0
    for age in range(reach):
        total += kernel[age + 1] * values[age + 1]
    return total - kernel[reach] * values[reach] / 2


@_compiled
def _integrate(out: ndarray, weights: ndarray, values: ndarray, reach: int, step: float) -> None:
    """The running trapezoid integral of weights x values."""
    total, before = 0.0, weights[0] * values[0]
    out[0] = 0.0
    for age in range(1, reach + 1):
        now = weights[age] * values[age]
        total += step / 2 * (before + now)
        out[age], before = total, now


@_compiled
def variance(grid: Grid, at_death: bool, spread: float, cumulative: bool) -> ndarray:
    """Solve for f = E[Z] and W = E[Z(Z - 1)]; the variance is W + f - f^2."""
    step, rate, nodes, ages = grid.step, grid.rate, len(grid.rate), grid.kernel.shape[1]
    result, work = np.zeros(nodes), np.zeros(ages)
    rate_f, rate_w = np.zeros(nodes), np.zeros(nodes)
    for end in range(1, nodes):
        f, w = 1.0, 0.0
        rate_f[end] = rate[end]
        rate_w[end] = (1 + spread) * rate[end] ** 2 if at_death else 0.0
        for born in range(end - 1, -1, -1):
            row, reach = min(born, len(grid.kernel) - 1), min(end - born, ages - 1)
            kernel, alive = grid.kernel[row], grid.survival[row, reach] * (end - born < ages)
            own = step / 2 * kernel[0]
            itself = 1.0 if cumulative else alive
            f = (itself + step * _later(kernel, rate_f[born:], reach)) / (1 - own * rate[born])
            rate_f[born] = rate[born] * f
            siblings = (1 + spread) * rate_f[born] ** 2 if at_death else 0.0
            pairs = own * siblings + (2 * (f - 1) if cumulative else 0.0)
            if not at_death:
                _integrate(work, grid.infectiousness, rate_f[born:], reach, step)
                if not cumulative:
                    pairs += 2 * alive * work[reach]
                for age in range(reach + 1):
                    work[age] *= work[age]
                ended = step * _later(grid.density[row], work, reach)
                pairs += (1 + spread) * (alive * work[reach] + ended)
            w = (pairs + step * _later(kernel, rate_w[born:], reach)) / (1 - own * rate[born])
            rate_w[born] = rate[born] * w + siblings
        result[end] = w + f - f * f
    return result


@_compiled
def _any(mean: float, spread: float) -> float:
    """The chance that a Poisson or negative binomial number with this mean is not zero."""
    return -np.expm1(-np.log1p(spread * mean) / spread if spread else -mean)


@_compiled
def complement(grid: Grid, at_death: bool, spread: float, cumulative: bool, z: float) -> ndarray:
    """Solve for u = 1 - E[z^Z], in which quadrature error cannot invent or lose a lineage."""
    step, rate, nodes, ages = grid.step, grid.rate, len(grid.rate), grid.kernel.shape[1]
    result, work, sources = np.full(nodes, 1 - z), np.zeros(ages), np.zeros(nodes)
    after_death = z if cumulative else 1.0
    for end in range(1, nodes):
        u = 1 - z
        sources[end] = _any(rate[end] * u, spread) if at_death else rate[end] * u
        for born in range(end - 1, -1, -1):
            row, reach = min(born, len(grid.kernel) - 1), min(end - born, ages - 1)
            density, alive = grid.density[row], grid.survival[row, reach] * (end - born < ages)
            # Age 0 makes the step implicit: take one Newton step from the last node's value.
            image = (1 - z) * (1.0 if cumulative else alive)
            if at_death:
                own = _any(rate[born] * u, spread)
                weight = after_death * step / 2 * density[0]
                image += weight * own + after_death * step * _later(density, sources[born:], reach)
                slope = weight * rate[born] * (1 - own) / (1 + spread * rate[born] * u)
            else:
                sources[born] = rate[born] * u
                _integrate(work, grid.infectiousness, sources[born:], reach, step)
                slope = 0.0
                for age in range(1, reach + 1):
                    weight = after_death * step * density[age]
                    if age == reach:
                        weight = weight / 2 + z * alive
                    some = _any(work[age], spread)
                    image += weight * some
                    slope += weight * (1 - some) / (1 + spread * work[age])
                slope *= step / 2 * grid.infectiousness[0] * rate[born]
            u = (image - slope * u) / (1 - slope)
            sources[born] = _any(rate[born] * u, spread) if at_death else rate[born] * u
        result[end] = u
    return result
