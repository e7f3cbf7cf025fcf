"""Coordinates in which NUTS finds the ICU model's random walk easy, as kernels for `apply_kernel`.

The data see the walk only through each week's *intake*: those admitted that week who are still in
the ICU at its census. So the coordinates are 11 intakes, which the data constrain, and 67 *bridges*
that shape the walk within weeks, which they hardly do. The bridges are non-centred. The intakes are
whitened by a Laplace approximation that follows the step size and the exit rate. This is a change
of variables with an exact Jacobian: the approximations, and their constants, affect speed only.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from scipy import linalg

from ._kernel import compiled

N_WEEKS = 11
CENSUS_DAYS = 7 * np.arange(1, N_WEEKS + 1) + 1
DAYS = np.arange(1, CENSUS_DAYS[-1] + 1)
N_DAYS = DAYS.size
N_BRIDGES = N_DAYS - N_WEEKS
MAX_FIRST_RATE = 250.0

LAG = CENSUS_DAYS - DAYS[:, None]
IN_WEEK = ((LAG >= 1) & (LAG <= 7)).astype(float)
LOG_MAX = np.log(MAX_FIRST_RATE)
# Each day's week. The last day follows the last census, and moves with the week before it.
_WEEK = np.minimum((DAYS - 1) // 7, N_WEEKS - 1)
# The first log rate is bent under its bound within about 1 / BEND of it, and left alone elsewhere.
BEND = 15.0


def _split_walk() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Write a walk with unit steps as means @ smooth + standard normals @ bridges."""
    steps = np.diff(np.eye(DAYS.size), axis=0)
    precision = steps.T @ steps
    mean_zero = linalg.null_space(IN_WEEK.T)
    eigenvalues, eigenvectors = linalg.eigh(mean_zero.T @ precision @ mean_zero)
    bridges = (mean_zero @ eigenvectors / np.sqrt(eigenvalues)).T
    smooth = IN_WEEK.T - IN_WEEK.T @ precision @ bridges.T @ bridges
    return (
        smooth.copy(),
        bridges.copy(),
        smooth @ precision @ smooth.T,
    )


SMOOTH, _BRIDGES, MEANS_PRECISION = _split_walk()
_SMOOTH_BY_DAY, _BRIDGES_BY_DAY = SMOOTH.T.copy(), _BRIDGES.T.copy()
UNSPLIT = linalg.inv(np.vstack([np.eye(N_WEEKS)[:, _WEEK], _BRIDGES]))
LOG_DET_SPLIT = -np.linalg.slogdet(UNSPLIT)[1]


@register_jitable(fastmath=False)
def conditional(terms: Any, step_sd: Any, exit_change: Any) -> tuple:
    """The softplus's sharpness, and the mean and precision along a basis vector.

    ``terms`` are the data's and the prior's precision and pull, and the exit rate's pull.
    """
    variance = step_sd * step_sd
    precision = terms[0] + terms[1] / variance
    pull = terms[2] + terms[3] / variance + terms[4] * exit_change
    # Large steps let a faint week's log intake fall far; a sharper softplus absorbs that tail.
    return 1 + variance / (1 + step_sd), pull / precision, precision


@compiled
def _add_product(total: np.ndarray, weights: np.ndarray, rows: np.ndarray, scale: float) -> None:
    """Add scale * weights @ rows. By rows it vectorises with no sum reordered."""
    for row in range(len(rows)):
        weight = scale * weights[row]
        for column in range(rows.shape[1]):
            total[column] += weight * rows[row, column]


@compiled
def _softplus(x: float) -> float:
    return max(x, 0.0) + np.log1p(np.exp(-abs(x)))


@compiled
def _one_age(x: np.ndarray, data: np.ndarray, out: np.ndarray, pulled: np.ndarray) -> None:
    """From ``x``, the coordinates, step sd and change in exit rate, to the walk and log Jacobian.

    Those fill ``out``, unless ``pulled`` holds their cotangents; then the gradient in ``x`` does.
    ``data`` is a row for each week (the five terms, centre, offset, basis), then the days' weights.
    """
    step_sd, width = x[N_DAYS], 7 + N_WEEKS
    inner, levels, totals = np.zeros(N_WEEKS), np.zeros(N_WEEKS), np.zeros(N_WEEKS)
    bridge, walk, mass = np.zeros(N_DAYS), np.zeros(N_DAYS), np.zeros(N_DAYS)
    log_jacobian, sharpness = N_BRIDGES * np.log(step_sd), 1.0
    for k in range(N_WEEKS):
        row = data[k * width :]
        sharpness, mean, precision = conditional(row, step_sd, x[N_DAYS + 1])
        log_jacobian -= np.log(precision) / 2
        weight = mean + x[k] / np.sqrt(precision)
        inner[k] += row[5]
        for week in range(N_WEEKS):
            inner[week] += weight * row[7 + week]
    for week in range(N_WEEKS):
        signal = _softplus(sharpness * inner[week])
        log_signal = np.log(signal / sharpness)
        levels[week] = data[week * width + 6] + log_signal
        log_jacobian += sharpness * inner[week] - signal - log_signal
    _add_product(bridge, x[N_WEEKS:], _BRIDGES, 1.0)
    _add_product(walk, levels, SMOOTH, 1.0)
    for day in range(N_DAYS):
        walk[day] += step_sd * bridge[day]
        mass[day] = np.exp(walk[day]) * data[N_WEEKS * width + day]
        totals[_WEEK[day]] += mass[day]
    # Shifting whole weeks onto their levels is a shear, so it adds nothing to the Jacobian.
    for week in range(N_WEEKS):
        levels[week] -= np.log(totals[week])
    beyond = BEND * (walk[0] + levels[0] - LOG_MAX)
    bend = _softplus(beyond)
    if not len(pulled):
        for day in range(N_DAYS):
            out[day] = walk[day] + levels[_WEEK[day]]
        out[0] -= bend / BEND
        out[N_DAYS] = log_jacobian - bend
        return

    d_jacobian, d_walk, d_levels = pulled[N_DAYS], np.zeros(N_DAYS), np.zeros(N_WEEKS)
    d_walk[0] = -np.exp(beyond - bend) * (pulled[0] + BEND * d_jacobian)
    for day in range(N_DAYS):
        d_walk[day] += pulled[day]
        d_levels[_WEEK[day]] += d_walk[day]
    d_step, d_sharpness, d_inner = d_jacobian * N_BRIDGES / step_sd, 0.0, np.zeros(N_WEEKS)
    for day in range(N_DAYS):
        d_walk[day] -= d_levels[_WEEK[day]] * mass[day] / totals[_WEEK[day]]
        d_step += d_walk[day] * bridge[day]
    _add_product(out[N_WEEKS:], d_walk, _BRIDGES_BY_DAY, step_sd)
    _add_product(d_levels, d_walk, _SMOOTH_BY_DAY, 1.0)
    for week in range(N_WEEKS):
        d_log = d_levels[week] - d_jacobian
        linear = sharpness * inner[week]
        signal = _softplus(linear)
        d_linear = (d_log / signal - d_jacobian) * np.exp(linear - signal) + d_jacobian
        d_sharpness += d_linear * inner[week] - d_log / sharpness
        d_inner[week] = d_linear * sharpness
    for k in range(N_WEEKS):
        row = data[k * width :]
        _, mean, precision = conditional(row, step_sd, x[N_DAYS + 1])
        d_weight = 0.0
        for week in range(N_WEEKS):
            d_weight += d_inner[week] * row[7 + week]
        out[k] = d_weight / np.sqrt(precision)
        d_precision = -(d_weight * mean + (out[k] * x[k] + d_jacobian) / 2) / precision
        d_step -= 2 * (d_precision * row[1] + d_weight / precision * row[3]) / step_sd**3
        out[N_DAYS + 1] += d_weight / precision * row[4]
    out[N_DAYS] = d_step + d_sharpness * (1 - 1 / (1 + step_sd) ** 2)


@compiled
def to_walks(parameters: np.ndarray, data: np.ndarray, values: np.ndarray, _: np.ndarray) -> None:
    """Two ages, end to end. With their cotangents after them, this is its own adjoint."""
    size, results = N_DAYS + 2, values.shape[1] // 2
    cotangents = parameters.shape[1] // 2 - size
    for row in range(len(parameters)):
        for age in range(2):
            _one_age(
                parameters[row, age * size :],
                data[age * len(data) // 2 :],
                values[row, age * results :],
                parameters[row, 2 * size + age * cotangents :],
            )
