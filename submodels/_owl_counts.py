"""The log mass of the owls' counts, with the population summed out by forward-backward passes.

The compiled parts allocate nothing, which halves the time that Numba takes over them.
"""

import math

import numba
import numpy as np
from numba.extending import register_jitable

from ._owl_population import FIRST_YEAR_MASS, score

# A year's sum leaves out the sizes under which its count is e^30 times less likely than at best.
_LOG_BAND = 30.0
_LEAST_CHANCE = 1e-18  # of one owl's largest brood in the sum
_PADDING = 8

_compiled = numba.njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


@register_jitable
def counts_log_mass(
    parameters: np.ndarray, counts: np.ndarray, values: np.ndarray, jacobians: np.ndarray
) -> None:
    """A kernel for `apply_kernel`, with parameters (recruitment, survival)."""
    years, largest = len(counts), counts.max()
    width = int(largest + math.sqrt(2 * _LOG_BAND * largest) + _LOG_BAND) + 2 + _PADDING
    masses, bands = np.zeros((years, width)), np.zeros((years, 2), np.uint64)
    size = (_count_masses(counts, masses, bands) + _PADDING) // 4 * 4
    moves, filtered = np.zeros(2 * size * size), np.zeros((years, size))
    scales, first, second = np.zeros(years), np.zeros(size), np.zeros(size)
    for row in range(len(parameters)):
        recruitment, survival = parameters[row, 0], parameters[row, 1]
        _transitions(recruitment, survival, moves, first)
        value = values[row, 0] = _forward(moves, masses, bands, filtered, scales)
        if jacobians.size and value > -np.inf:
            jacobians[row, 0, 0], jacobians[row, 0, 1] = _backward(
                recruitment, survival, moves, masses, bands, filtered, scales, first, second
            )


@_compiled
def _count_masses(counts: np.ndarray, masses: np.ndarray, bands: np.ndarray) -> int:
    """Poisson(count | N) by year and N, in each year's band of N. Returns the largest N of all."""
    largest = 0
    for year in range(len(counts)):
        count = counts[year]
        floor = count * np.log(count + (count == 0)) - count - _LOG_BAND
        log_factorial = math.lgamma(count + 1)
        for n in range(1 if count else 0, masses.shape[1] - _PADDING):
            log_mass = count * np.log(n + (n == 0)) - n
            if log_mass > floor:
                masses[year, n] = np.exp(log_mass - log_factorial)
                if bands[year, 1] == 0:
                    bands[year, 0] = n
                bands[year, 1] = n + 1
                largest = n if n > largest else largest
    return largest


@_compiled
def _add_rows(total: np.ndarray, rows: np.ndarray, stride: int, weights: np.ndarray) -> None:
    """Add weights[j] * rows[j * stride + m] to each total[m]. Four at a time saves most stores."""
    for j in range(0, len(weights) - 3, 4):
        a, b, c, d = weights[j], weights[j + 1], weights[j + 2], weights[j + 3]
        # Unsigned indices spare the test for negative ones, which would stop vectorisation.
        at, step = np.uint64(j * stride), np.uint64(stride)
        for m in range(np.uint64(len(total))):
            total[m] += (a * rows[at + m] + b * rows[at + step + m]) + (
                c * rows[at + step + step + m] + d * rows[at + step + step + step + m]
            )


@_compiled
def _transitions(recruitment: float, survival: float, moves: np.ndarray, one: np.ndarray) -> None:
    """Row n of ``moves`` is as many zeros as there are sizes, then the chance of each after n.

    It is the row before, convolved with what one owl leaves, which ``one`` holds in reverse.
    """
    size, terms = len(one), 0
    before, recruits = 0.0, np.exp(-recruitment)
    while terms < size and (terms % 4 or terms < recruitment + 2 or before > _LEAST_CHANCE):
        one[size - 1 - terms] = (1 - survival) * recruits + survival * before
        terms += 1
        before, recruits = recruits, recruits * recruitment / terms
    moves[size] = 1.0
    for start in range(3 * size, len(moves), 2 * size):
        row = moves[start : start + size]
        for m in range(size):
            row[m] = 0.0
        _add_rows(row, moves[start - 2 * size - terms + 1 :], np.int64(1), one[size - terms :])


@_compiled
def _forward(
    moves: np.ndarray,
    masses: np.ndarray,
    bands: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
) -> float:
    size, value, start, end = filtered.shape[1], 0.0, np.int64(0), np.int64(0)
    for year in range(len(masses)):
        low, high = np.int64(bands[year, 0]), np.int64(bands[year, 1])
        now, mass, total = filtered[year, low:high], masses[year, low:high], 0.0
        for m in range(len(now)):
            known = year == 0 and low + m < FIRST_YEAR_MASS.size
            now[m] = FIRST_YEAR_MASS[low + m] if known else 0.0
        if year:
            rows = moves[(2 * start + 1) * size + low :]
            _add_rows(now, rows, 2 * size, filtered[year - 1, start : end + 3])
        for m in range(len(now)):
            now[m] *= mass[m]
            total += now[m]
        if not total > 1e-290:
            return -np.inf
        scale = scales[year] = 1 / total
        for m in range(len(now)):
            now[m] *= scale
        value, start, end = value + np.log(total), low, high
    return value


@_compiled
def _backward(
    recruitment: float,
    survival: float,
    moves: np.ndarray,
    masses: np.ndarray,
    bands: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
    future: np.ndarray,
    earlier: np.ndarray,
) -> tuple[float, float]:
    """The gradient. A recruit shifts next year's size by one, which gives their expected number."""
    size, one = len(future), np.uint64(1)
    parents = offspring = added = 0.0
    for m in range(size):
        future[m] = masses[-1, m]
        offspring += m * filtered[-1, m]
    for year in range(len(masses) - 1, 0, -1):
        low = bands[year, 0] - one if bands[year, 0] else bands[year, 0]
        for m in range(size):
            earlier[m] = 0.0
        for n in range(bands[year - 1, 0], bands[year - 1, 1]):
            at, same, plus_one = (n + n + one) * np.uint64(size), 0.0, 0.0
            for m in range(low, bands[year, 1]):
                same += moves[at + m] * future[m]
                plus_one += moves[at + m] * future[m + one]
            weight = n * filtered[year - 1, n] * scales[year]
            parents, added = parents + weight * same, added + weight * plus_one * recruitment
            offspring += weight * same * (year > 1)
            earlier[n] = masses[year - 1, n] * same * scales[year]
        future, earlier = earlier, future
    return score(recruitment, survival, parents, offspring - added, added)
