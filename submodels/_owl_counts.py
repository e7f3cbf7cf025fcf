"""The log mass of the owls' counts, with the population summed out by forward-backward passes.

The passes are one function that allocates nothing. Numba takes half as long again over helpers,
since it optimises each of them twice, and twice as long over allocations.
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

_compiled = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"}
)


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
    scales, spare = np.zeros(years), np.zeros((2, size))
    _passes(parameters, values, jacobians, masses, bands, moves, filtered, scales, spare)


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
def _passes(
    parameters: np.ndarray,
    values: np.ndarray,
    jacobians: np.ndarray,
    masses: np.ndarray,
    bands: np.ndarray,
    moves: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Row n of ``moves`` is as many zeros as there are sizes, then the chance of each after n.

    Sums take four rows at a time, which saves most stores. Unsigned indices spare the test for
    negative ones, which would stop vectorisation.
    """
    size, one, stride = filtered.shape[1], np.uint64(1), np.uint64(2 * filtered.shape[1])
    for row in range(len(parameters)):
        recruitment, survival = parameters[row, 0], parameters[row, 1]

        # Each row of moves is the one before, convolved with what one owl leaves.
        leaves, terms, before, recruits = spare[0], 0, 0.0, np.exp(-recruitment)
        while terms < size and (terms % 4 or terms < recruitment + 2 or before > _LEAST_CHANCE):
            leaves[terms] = (1 - survival) * recruits + survival * before
            terms += 1
            before, recruits = recruits, recruits * recruitment / terms
        moves[size] = 1.0
        for start in range(3 * size, len(moves), 2 * size):
            now = moves[start:]
            for m in range(size):
                now[m] = 0.0
            for j in range(0, terms, 4):
                a, b, c, d = leaves[j + 3], leaves[j + 2], leaves[j + 1], leaves[j]
                last = moves[start - 2 * size - j - 3 :]
                for m in range(size):
                    now[m] += (a * last[m] + b * last[m + 1]) + (c * last[m + 2] + d * last[m + 3])

        value, low, high = 0.0, np.uint64(0), np.uint64(0)
        for year in range(len(masses)):
            earlier_sizes = range(np.int64(low), np.int64(high), 4)
            low, high = bands[year, 0], bands[year, 1]
            now, last, total = filtered[year], filtered[year - 1], 0.0
            for k in range(low, high):
                now[k] = FIRST_YEAR_MASS[k] if year == 0 and k < FIRST_YEAR_MASS.size else 0.0
            for j in earlier_sizes:
                a, b, c, d = last[j], last[j + 1], last[j + 2], last[j + 3]
                at = np.uint64((2 * j + 1) * size)
                on = at + stride + stride
                for k in range(low, high):
                    now[k] += (a * moves[at + k] + b * moves[at + stride + k]) + (
                        c * moves[on + k] + d * moves[on + stride + k]
                    )
            for k in range(low, high):
                now[k] *= masses[year, k]
                total += now[k]
            if not total > 1e-290:
                value = -np.inf
                break
            scale = scales[year] = 1 / total
            for k in range(low, high):
                now[k] *= scale
            value += np.log(total)
        values[row, 0] = value
        if not jacobians.size or value == -np.inf:
            continue

        # Backwards. A recruit shifts next year's size by one, which gives their expected number.
        future, past = spare[0], spare[1]
        parents = offspring = added = 0.0
        for m in range(size):
            future[m] = masses[-1, m]
            offspring += m * filtered[-1, m]
        for year in range(len(masses) - 1, 0, -1):
            low = bands[year, 0] - one if bands[year, 0] else bands[year, 0]
            for m in range(size):
                past[m] = 0.0
            for n in range(bands[year - 1, 0], bands[year - 1, 1]):
                at, same, plus_one = (n + n + one) * np.uint64(size), 0.0, 0.0
                for k in range(low, bands[year, 1]):
                    same += moves[at + k] * future[k]
                    plus_one += moves[at + k] * future[k + one]
                weight = n * filtered[year - 1, n] * scales[year]
                parents, added = parents + weight * same, added + weight * plus_one * recruitment
                offspring += weight * same * (year > 1)
                past[n] = masses[year - 1, n] * same * scales[year]
            future, past = past, future
        jacobians[row, 0, 0], jacobians[row, 0, 1] = score(
            recruitment, survival, parents, offspring - added, added
        )
