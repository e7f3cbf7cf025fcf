"""Small operations on weighted points, shaped (point, dimension)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type LogDensity = Callable[[Array], Array]


def normalised(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_count(weights: Array) -> float:
    """Kish's effective sample size."""
    total = weights.sum()
    return float(total**2 / (weights @ weights)) if total > 0 else 0.0


def moments(points: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """The mean and a covariance that is always positive definite."""
    weights = np.ones(len(points)) if weights is None else weights
    weights = weights / weights.sum()
    mean = weights @ points
    centred = points - mean
    covariance = (centred.T * weights) @ centred
    floor = 1e-11 * np.diag(covariance) + 1e-26 * mean**2 + 1e-200
    return mean, covariance + np.diag(floor)


def resample(weights: Array, size: int, rng: np.random.Generator) -> Array:
    """Systematic resampling: indices in increasing order, with the least added noise."""
    cumulative = np.cumsum(weights)
    positions = (np.arange(size) + rng.random()) / size * cumulative[-1]
    return np.minimum(np.searchsorted(cumulative, positions), len(weights) - 1)


def slopes(inputs: Array, outputs: Array, weights: Array | None = None) -> Array:
    """Least-squares slopes, shaped (input, output), of a regression with an intercept."""
    weights = np.ones(len(inputs)) if weights is None else weights
    mean, covariance = moments(inputs, weights)
    cross = ((inputs - mean).T * (weights / weights.sum())) @ (outputs - outputs[0])
    # Rounding in the mean would give a constant input a vast slope.
    cross[(inputs == inputs[0]).all(axis=0)] = 0
    sd = np.sqrt(np.diag(covariance))[:, None]
    return np.linalg.pinv(covariance / sd / sd.T, rcond=1e-9, hermitian=True) @ (cross / sd) / sd


def affine_fit(inputs: Array, outputs: Array) -> tuple[Array, Array]:
    """The intercepts and slopes of the same regression."""
    fitted = slopes(inputs, outputs)
    return (outputs - inputs @ fitted).mean(axis=0), fitted


def standardised_moment(values: Array, power: int) -> Array:
    """By column. A constant column has none, and scores 0."""
    centred = values - values.mean(axis=0)
    standard = centred / (centred.std(axis=0) + 1e-9 * np.abs(values[0]) + 1e-300)
    # Two products are far quicker than a general power.
    return np.mean(standard * standard * standard ** (power - 2), axis=0)


def row_groups(values: Array) -> Array:
    """A number from 0 for each row, the same for equal rows."""
    groups = np.zeros(len(values), int)
    for column in values.T:
        kinds, inverse = np.unique(column, return_inverse=True)
        groups = np.unique(groups * len(kinds) + inverse, return_inverse=True)[1]
    return groups


def central_differences(function: LogDensity, points: Array, steps: Array) -> Array:
    """The gradient along each dimension with a non-zero step, in one call of ``function``."""
    moved = np.flatnonzero(steps)
    offsets = np.diag(steps)[moved]
    stencil = points + np.concatenate([offsets, -offsets])[:, None, :]
    values = function(stencil.reshape(-1, points.shape[1])).reshape(2, len(moved), len(points))
    gradient = np.zeros(points.shape)
    gradient[:, moved] = (values[0] - values[1]).T / (2 * steps[moved])
    return np.where(np.isfinite(gradient), gradient, 0.0)
