"""What an estimator is given, and what it gives back."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import chdtri

from melding.arrays import Array, effective_count, normalised, resample
from melding.densities.normals import NormalMixture
from melding.support import Support


class Density(Protocol):
    def log_density(self, points: Array) -> Array:
        """The normalised log density at (point, dimension), on the real line."""


class Estimator(Protocol):
    def fit(self, sample: Sample, rng: np.random.Generator) -> Density:
        """Estimate the density of the sample, leaving both it and the estimator unchanged."""


@dataclass(frozen=True, eq=False)
class Sample:
    """Weighted points on the real line."""

    points: Array  # (point, dimension)
    weights: Array  # they sum to 1
    blocks: Array  # points in different blocks are nearly independent
    efficiency: float  # independent draws per point, before weighting
    window: NormalMixture  # a normal over the region where accuracy matters
    scale: Support  # maps the points back to the user's scale

    @classmethod
    def of(cls, points: Array, region: Array | None = None, weights: Array | None = None) -> Sample:
        """From independent points. ``region`` holds points that matter."""
        count, dimensions = points.shape
        window = window_over(points if region is None else region)
        blocks = np.arange(count) * 128 // count
        weights = np.ones(count) if weights is None else weights
        return cls(points, weights / weights.sum(), blocks, 1.0, window, Support.of(dimensions))

    @property
    def dimensions(self) -> int:
        return self.points.shape[1]

    @property
    def effective(self) -> float:
        return effective_count(self.weights) * self.efficiency

    def where(self, keep: Array) -> Sample:
        weights = self.weights[keep]
        return replace(
            self,
            points=self.points[keep],
            weights=weights / weights.sum(),
            blocks=self.blocks[keep],
        )

    def thinned(self, size: int, rng: np.random.Generator) -> Sample:
        """At most ``size`` points that stand for them all."""
        if len(self.points) <= size:
            return self
        kept, counts = np.unique(resample(self.weights, size, rng), return_counts=True)
        thin = replace(self.where(kept), weights=counts / size)
        return replace(thin, efficiency=min(1.0, self.effective / effective_count(thin.weights)))

    @cached_property
    def in_window(self) -> tuple[Sample, float]:
        """The sample tilted by the window w, and log E[w]."""
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.weights) + self.window.log_density(self.points)
        weights = normalised(log_weights)
        top = weights.argmax()
        tilted = replace(self, weights=weights).where(weights > 1e-7 * weights[top])
        return tilted, float(log_weights[top] - np.log(weights[top]))


def window_over(region: Array) -> NormalMixture:
    """A normal that is comfortably wider than the points, their tails included."""
    normal = NormalMixture.fit_normal(region)
    dimensions = region.shape[1]
    tails = np.quantile(normal.distance(region), 0.999) ** 2 / chdtri(dimensions, 0.03)
    return normal.widened(max(1 + 3 / dimensions**0.5, tails))


def within(window: NormalMixture, region: Array) -> bool:
    """Whether a window that was placed earlier still serves these points."""
    return bool(np.quantile(window.distance(region), 0.999) < radius(region.shape[1], 0.003))


def radius(dimensions: int, beyond: float) -> float:
    """The distance from its mean that a standard normal exceeds with the given chance."""
    return float(np.sqrt(chdtri(dimensions, beyond)))
