"""The Markov chain of the owl population.

    N[t] = Poisson(N[t-1] recruitment) + Binomial(N[t-1], survival)

The two log densities are kernels for `apply_kernel`, with parameters (recruitment, survival).
"""

import math
from typing import Any

import numpy as np

from ._kernel import compiled

_UNIFORM = np.r_[0.0, np.full(50, 1 / 50)]
FIRST_YEAR_MASS = np.convolve(np.convolve(_UNIFORM, _UNIFORM), _UNIFORM)
# A year's sum leaves out the sizes under which its count is e^30 times less likely than at best.
_LOG_BAND = 30.0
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
    parameters: np.ndarray, population: np.ndarray, value: np.ndarray, jacobian: np.ndarray
) -> None:
    """The exact log mass of a path, summing each year over how many of its owls are survivors."""
    recruitment, survival = parameters[0], parameters[1]
    if not 0 <= population[0] < FIRST_YEAR_MASS.size:
        value[0] = -np.inf
        return
    value[0] = np.log(FIRST_YEAR_MASS[int(population[0])])
    for year in range(1, len(population)):
        before, now = population[year - 1], population[year]
        if now < 0 or (before == 0 and now > 0):
            value[0] = -np.inf
            return
        if before == 0:
            continue
        rate = before * recruitment
        odds = survival / (1 - survival) / rate
        log_scale = before * np.log1p(-survival) + now * np.log(rate) - rate - math.lgamma(now + 1)
        term, total, survivors = 1.0, 1.0, 0.0
        for k in range(int(min(before, now))):
            term *= odds * (before - k) * (now - k) / (k + 1)
            total += term
            survivors += term * (k + 1)
            if total > 1e100:
                log_scale += np.log(total)
                term, survivors, total = term / total, survivors / total, 1.0
        survivors /= total
        value[0] += log_scale + np.log(total)
        jacobian[0, 0] += (now - survivors) / recruitment - before
        jacobian[0, 1] += survivors / survival - (before - survivors) / (1 - survival)


@compiled
def _count_masses(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Poisson(count | N) by year and N, and each year's band of N, outside which it is left 0."""
    largest = 0.0
    for count in counts:
        largest = max(largest, count)
    n_sizes = int(largest + np.sqrt(2 * _LOG_BAND * largest) + _LOG_BAND) + 3
    log_size = np.zeros(n_sizes)
    for size in range(1, n_sizes):
        log_size[size] = np.log(size)
    masses = np.zeros((len(counts), n_sizes + 2))
    bands = np.zeros((len(counts), 2), np.uint64)
    for year, count in enumerate(counts):
        log_factorial = math.lgamma(count + 1)
        floor = count * log_size[int(count)] - count - _LOG_BAND
        for size in range(1 if count else 0, n_sizes):
            log_mass = count * log_size[size] - size
            if log_mass > floor:
                masses[year, size] = np.exp(log_mass - log_factorial)
                if bands[year, 1] == 0:
                    bands[year, 0] = size
                bands[year, 1] = size + 1
    return masses, bands


@compiled
def _transitions(recruitment: float, survival: float, n_sizes: int) -> tuple:
    """Row n: the mass of next year's size, and the same with one owl's own survival left out."""
    recruits = np.zeros(n_sizes)
    recruits[0] = np.exp(-recruitment)
    n_terms = 1
    while n_terms < n_sizes and (n_terms < recruitment or recruits[n_terms - 1] > 1e-25):
        recruits[n_terms] = recruits[n_terms - 1] * recruitment / n_terms
        n_terms += 1
    whole, partial = np.zeros((n_sizes, n_sizes)), np.zeros((n_sizes, n_sizes))
    whole[0, 0] = 1.0
    for n in range(1, n_sizes):
        for k in range(n_terms):
            source, target, weight = whole[n - 1], partial[n, k:], recruits[k]
            for m in range(len(target)):
                target[m] += weight * source[m]
        previous = 0.0
        for m in range(n_sizes):
            whole[n, m] = (1 - survival) * partial[n, m] + survival * previous
            previous = partial[n, m]
    return whole, partial


@compiled
def counts_log_mass(
    parameters: np.ndarray, counts: np.ndarray, value: np.ndarray, jacobian: np.ndarray
) -> None:
    """The log mass of Poisson counts with the population summed out, by forward-backward passes."""
    recruitment, survival = parameters[0], parameters[1]
    masses, bands = _count_masses(counts)
    n_years, n_sizes = masses.shape
    whole, partial = _transitions(recruitment, survival, n_sizes)

    filtered, evidence = np.zeros((n_years, n_sizes)), np.zeros(n_years)
    for size in range(min(n_sizes, FIRST_YEAR_MASS.size)):
        filtered[0, size] = FIRST_YEAR_MASS[size]
    for year in range(n_years):
        low, high = bands[year, 0], bands[year, 1]
        if year:
            for n in range(bands[year - 1, 0], bands[year - 1, 1]):
                weight = filtered[year - 1, n]
                for m in range(low, high):
                    filtered[year, m] += weight * whole[n, m]
        for m in range(low, high):
            evidence[year] += filtered[year, m] * masses[year, m]
        if not evidence[year] > 1e-290:
            value[0] = -np.inf
            return
        for m in range(low, high):
            filtered[year, m] *= masses[year, m] / evidence[year]
        value[0] += np.log(evidence[year])

    # One more survivor or recruit shifts next year's size by one, so the derivatives of a
    # transition are differences of its shifted copies.
    future, one, two = masses[n_years - 1], np.uint64(1), np.uint64(2)
    for year in range(n_years - 1, 0, -1):
        for n in range(bands[year - 1, 0], bands[year - 1, 1]):
            same = plus_one = plus_two = future[0] if n == 0 else 0.0  # extinction lasts
            for m in range(max(bands[year, 0], two) - two, bands[year, 1]):
                same += partial[n, m] * future[m]
                plus_one += partial[n, m] * future[m + one]
                plus_two += partial[n, m] * future[m + two]
            weight = n * filtered[year - 1, n] / evidence[year]
            first, second = plus_one - same, plus_two - plus_one
            jacobian[0, 0] += weight * (first + survival * (second - first))
            jacobian[0, 1] += weight * first
            masses[year - 1, n] *= ((1 - survival) * same + survival * plus_one) / evidence[year]
        future = masses[year - 1]
