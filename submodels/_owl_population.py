"""The Markov chain of the owl population.

    N[t] = Poisson(N[t-1] recruitment) + Binomial(N[t-1], survival)

The log mass is a kernel for `apply_kernel`, with parameters (recruitment, survival).
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ._kernel import compiled

_UNIFORM = np.r_[0.0, np.full(50, 1 / 50)]
FIRST_YEAR_MASS = np.convolve(np.convolve(_UNIFORM, _UNIFORM), _UNIFORM)
# Most prior draws grow without limit. They stop here, short of overflow.
_LARGEST_DRAW = 1e15


def draw_population(
    recruitment: Any, survival: Any, years: np.ndarray, rng: np.random.Generator, size: Any = None
) -> np.ndarray:
    """Draw the population in each year, along a new last axis."""
    if size is None:
        size = np.broadcast_shapes(np.shape(recruitment), np.shape(survival))
    path = [rng.choice(FIRST_YEAR_MASS.size, size, p=FIRST_YEAR_MASS)]
    for _ in range(years.shape[-1] - 1):
        recruits = rng.poisson(np.minimum(path[-1] * recruitment, _LARGEST_DRAW))
        path.append(recruits + rng.binomial(path[-1], survival))
    return np.stack(path, axis=-1)


def draw_counts(*parameters: Any, rng: np.random.Generator, size: Any = None) -> np.ndarray:
    recruitment, survival, years = parameters
    return rng.poisson(draw_population(recruitment, survival, years, rng, size))


@compiled
def population_log_mass(
    parameters: np.ndarray, population: np.ndarray, values: np.ndarray, jacobians: np.ndarray
) -> None:
    """The exact log mass of a path, summing each year over how many of its owls are survivors."""
    first = population[0]
    start = np.log(FIRST_YEAR_MASS[int(first)]) if 0 <= first < FIRST_YEAR_MASS.size else -np.inf
    for row in range(len(parameters)):
        recruitment, survival = parameters[row, 0], parameters[row, 1]
        value, parents, stayed, added = start, 0.0, 0.0, 0.0
        for year in range(1, len(population)):
            before, now = population[year - 1], population[year]
            if now < 0 or (before <= 0 and now > 0):
                value = -np.inf
            if before <= 0 or now < 0:
                continue
            rate = before * recruitment
            odds = survival / (1 - survival) / rate
            value += before * np.log1p(-survival) + now * np.log(rate) - rate - math.lgamma(now + 1)
            term, total, survivors = 1.0, 1.0, 0.0
            for k in range(int(min(before, now))):
                term *= odds * (before - k) * (now - k) / (k + 1)
                total += term
                survivors += term * (k + 1)
                if total > 1e100:
                    value += np.log(total)
                    term, survivors, total = term / total, survivors / total, 1.0
            value += np.log(total)
            survivors /= total
            parents, stayed, added = parents + before, stayed + survivors, added + now - survivors
        values[row, 0] = value
        if jacobians.size:
            jacobians[row, 0, 0], jacobians[row, 0, 1] = score(
                recruitment, survival, parents, stayed, added
            )


@register_jitable(error_model="numpy")
def score(
    recruitment: float, survival: float, parents: float, stayed: float, added: float
) -> tuple[float, float]:
    """The gradient, from the expected totals of owls, of survivors and of recruits."""
    return added / recruitment - parents, stayed / survival - (parents - stayed) / (1 - survival)
