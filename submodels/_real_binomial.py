"""The binomial distribution extended to real counts through the Gamma function."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import digamma, exprel, gammaln, logit


def real_binomial(name: str, n: TensorVariable, p: TensorVariable, dims: str) -> TensorVariable:
    """Add a free variable on (0, n) with the binomial formula as its density."""
    return pm.CustomDist(
        name,
        n,
        p,
        logp=log_density,
        random=draw,
        support_point=lambda rv, size, n, p: pt.full_like(rv, n * p),
        default_transform=pm.distributions.transforms.Interval(bounds_fn=_bounds),
        dims=dims,
    )


def _bounds(rng: Any, size: Any, n: TensorVariable, p: TensorVariable) -> tuple:
    return 0.0, n


def log_density(value: TensorVariable, n: TensorVariable, p: TensorVariable) -> TensorVariable:
    log_ways = pt.gammaln(n + 1) - pt.gammaln(value + 1) - pt.gammaln(n - value + 1)
    inside = log_ways + value * pt.log(p) + (n - value) * pt.log1p(-p)
    return pt.switch((value > 0) & (value < n), inside, -np.inf)


def draw(n: np.ndarray, p: np.ndarray, rng: np.random.Generator, size: Any = None) -> np.ndarray:
    """Draw exactly, by rejection: the log density is concave, so two tangents bound it."""
    shape = np.broadcast_shapes(np.shape(n), np.shape(p)) if size is None else tuple(size)
    n, p = (np.broadcast_to(parameter, shape).ravel() for parameter in (n, p))
    if not np.all(np.isfinite(n) & (n > 0) & (p > 0) & (p < 1)):
        raise ValueError("A real binomial needs a finite n > 0 and 0 < p < 1.")
    values = np.empty(n.size)
    pending = np.arange(n.size)
    while pending.size:
        values[pending], accepted = _propose(n[pending], p[pending], rng)
        pending = pending[~accepted]
    return values.reshape(shape)


def _propose(n: np.ndarray, p: np.ndarray, rng: np.random.Generator) -> tuple:
    log_odds = logit(p)

    def height(x: np.ndarray) -> np.ndarray:
        return x * log_odds - gammaln(x + 1) - gammaln(n - x + 1)

    # Row 0 is the piece of the envelope below the mean, and row 1 the piece above it.
    mean, direction = n * p, np.array([[-1.0], [1.0]])
    width = np.stack([mean, n - mean])
    reach = np.minimum(np.sqrt(mean * (1 - p)), width)
    touch = mean + direction * reach
    slope = direction * (log_odds - digamma(touch + 1) + digamma(n - touch + 1))
    top = height(touch) - slope * reach
    mass = np.exp(top - top.max(axis=0)) * width * exprel(slope * width)

    side = (rng.random(n.size) * mass.sum(axis=0) > mass[0]).astype(int)
    width, slope, top = (rows[side, np.arange(n.size)] for rows in (width, slope, top))
    distance = np.log1p(rng.random(n.size) * np.expm1(slope * width)) / slope
    value = mean + direction[side, 0] * distance
    return value, -rng.exponential(size=n.size) < height(value) - top - slope * distance
