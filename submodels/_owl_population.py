"""The Markov chain of the owl population.

    N[t] = Poisson(N[t-1] recruitment) + Binomial(N[t-1], survival)

The two log densities are kernels for `apply_kernel`, with parameters (recruitment, survival).
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ._kernel import compiled

_UNIFORM = np.r_[0.0, np.full(50, 1 / 50)]
FIRST_YEAR_MASS = np.convolve(np.convolve(_UNIFORM, _UNIFORM), _UNIFORM)
# A year's sum leaves out the sizes under which its count is e^30 times less likely than at best.
_LOG_BAND = 30.0
_LEAST_RECRUITS = 1e-18  # the chance of one owl's largest brood in the sum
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
            jacobians[row, 0, 0], jacobians[row, 0, 1] = _score(
                recruitment, survival, parents, stayed, added
            )


@register_jitable(error_model="numpy")
def _score(
    recruitment: float, survival: float, parents: float, stayed: float, added: float
) -> tuple[float, float]:
    """The gradient, from the expected totals of owls, of survivors and of recruits."""
    return added / recruitment - parents, stayed / survival - (parents - stayed) / (1 - survival)


@compiled
def _add_rows(
    total: np.ndarray, low: int, high: int, rows: np.ndarray, stride: int, weights: np.ndarray
) -> None:
    """Add weights[j] * rows[j * stride + m] to each total[m]. Four at a time saves most stores."""
    for j in range(0, len(weights) - 3, 4):
        a, b, c, d = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        # Unsigned indices spare the test for negative ones, which would stop vectorisation.
        at, step = np.uint64(j * stride), np.uint64(stride)
        for m in range(np.uint64(low), np.uint64(high)):
            total[m] += (a * rows[at + m] + b * rows[at + step + m]) + (
                c * rows[at + step + step + m] + d * rows[at + step + step + step + m]
            )


@compiled
def _transitions(recruitment: float, survival: float, moves: np.ndarray, one: np.ndarray) -> None:
    """Fill moves[n, size + m] with the chance of m owls after n. The first half is padding."""
    size, terms = len(moves), 0
    before, recruits = 0.0, np.exp(-recruitment)
    while terms < size and (terms % 4 or terms < recruitment + 2 or before > _LEAST_RECRUITS):
        one[size - 1 - terms] = (1 - survival) * recruits + survival * before
        terms += 1
        before, recruits = recruits, recruits * recruitment / terms
    moves[0, size] = 1.0
    for n in range(1, size):
        row = moves[n, size:]
        for m in range(size):
            row[m] = 0.0
        _add_rows(row, 0, size, moves[n - 1, size - terms + 1 :], 1, one[size - terms :])


@compiled
def counts_log_mass(
    parameters: np.ndarray, counts: np.ndarray, values: np.ndarray, jacobians: np.ndarray
) -> None:
    """The log mass of Poisson counts with the population summed out, by forward-backward passes."""
    years, largest, widest = len(counts), 0.0, 0
    for count in counts:
        largest = max(largest, count)
    size = int(largest + np.sqrt(2 * _LOG_BAND * largest) + _LOG_BAND) + 10
    masses, bands = np.zeros((years, size)), np.zeros((years, 2))
    for year in range(years):
        count = counts[year]
        floor = count * np.log(max(count, 1.0)) - count - _LOG_BAND
        for n in range(1 if count else 0, size - 8):
            log_mass = count * np.log(max(n, 1.0)) - n
            if log_mass > floor:
                masses[year, n] = np.exp(log_mass - math.lgamma(count + 1))
                bands[year, 0], bands[year, 1] = bands[year, 0] if bands[year, 1] else n, n + 1
                widest = max(widest, n)
    size = (widest + 8) // 4 * 4
    moves, filtered = np.zeros((size, 2 * size)), np.zeros((years, size))
    work = np.zeros((3, max(size, years)))
    one, evidence, flat = work[0, :size], work[1], moves.reshape(-1)

    for row in range(len(parameters)):
        recruitment, survival = parameters[row, 0], parameters[row, 1]
        _transitions(recruitment, survival, moves, one)
        value = 0.0
        for year in range(years):
            low, high, now = int(bands[year, 0]), int(bands[year, 1]), filtered[year]
            for m in range(low, high):
                now[m] = FIRST_YEAR_MASS[m] if year == 0 and m < FIRST_YEAR_MASS.size else 0.0
            if year:
                start, end = int(bands[year - 1, 0]), int(bands[year - 1, 1])
                weights = filtered[year - 1, start : end + 3]
                _add_rows(now, low, high, flat[(2 * start + 1) * size :], 2 * size, weights)
            total = 0.0
            for m in range(np.uint64(low), np.uint64(high)):
                now[m] *= masses[year, m]
                total += now[m]
            if not total > 1e-290:
                value = -np.inf
                break
            evidence[year], value = 1 / total, value + np.log(total)
            for m in range(np.uint64(low), np.uint64(high)):
                now[m] *= 1 / total
        values[row, 0] = value
        if jacobians.size and value > -np.inf:
            parents, stayed, added = _expected(
                recruitment, moves, masses, bands, filtered, evidence, work[2], work[0]
            )
            jacobians[row, 0, 0], jacobians[row, 0, 1] = _score(
                recruitment, survival, parents, stayed, added
            )


@compiled
def _expected(
    recruitment: float,
    moves: np.ndarray,
    masses: np.ndarray,
    bands: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
    future: np.ndarray,
    earlier: np.ndarray,
) -> tuple[float, float, float]:
    """The backward pass. A recruit shifts next year's size by one, which gives their number."""
    size, shift = len(moves), np.uint64(1)
    parents = offspring = added = 0.0
    for m in range(size):
        future[m] = masses[-1, m]
        offspring += m * filtered[-1, m]
    for year in range(len(masses) - 1, 0, -1):
        low, high = max(int(bands[year, 0]) - 1, 0), int(bands[year, 1])
        for m in range(size):
            earlier[m] = 0.0
        for n in range(int(bands[year - 1, 0]), int(bands[year - 1, 1])):
            row, same, plus_one = moves[n, size:], 0.0, 0.0
            for m in range(np.uint64(low), np.uint64(high)):
                same += row[m] * future[m]
                plus_one += row[m] * future[m + shift]
            weight = n * filtered[year - 1, n] * scales[year]
            parents, added = parents + weight * same, added + weight * plus_one * recruitment
            offspring += weight * same * (year > 1)
            earlier[n] = masses[year - 1, n] * same * scales[year]
        future, earlier = earlier, future
    return parents, offspring - added, added
