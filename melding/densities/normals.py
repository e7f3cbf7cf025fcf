"""Mixtures of multivariate normals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from melding.arrays import Array, moments


@dataclass(frozen=True, eq=False)
class NormalMixture:
    weights: Array  # (component,)
    means: Array  # (component, dimension)
    covariances: Array  # (component, dimension, dimension)

    @classmethod
    def around(cls, centres: Array, covariance: Array) -> NormalMixture:
        count = len(centres)
        return cls(np.full(count, 1 / count), centres, np.tile(covariance, (count, 1, 1)))

    @classmethod
    def from_precision(cls, precision: Array, pull: Array) -> NormalMixture:
        """``pull`` is the precision times the mean."""
        covariance = np.linalg.inv(precision)
        return cls.around((covariance @ pull)[None], (covariance + covariance.T) / 2)

    @classmethod
    def fit_normal(cls, points: Array, weights: Array | None = None) -> NormalMixture:
        mean, covariance = moments(points, weights)
        return cls.around(mean[None], covariance)

    @classmethod
    def blend(cls, parts: Sequence[NormalMixture], shares: Sequence[float]) -> NormalMixture:
        return cls(
            np.concatenate([share * p.weights for share, p in zip(shares, parts, strict=True)]),
            np.concatenate([part.means for part in parts]),
            np.concatenate([part.covariances for part in parts]),
        )

    def widened(self, variance_factor: float) -> NormalMixture:
        return NormalMixture(self.weights, self.means, self.covariances * variance_factor)

    @cached_property
    def roots(self) -> Array:
        return np.linalg.cholesky(self.covariances)

    @cached_property
    def whiteners(self) -> Array:
        """``(point - mean) @ whitener`` is standard normal under each component."""
        return np.ascontiguousarray(np.linalg.inv(self.roots).transpose(0, 2, 1))

    @cached_property
    def log_peaks(self) -> Array:
        """Each component's weighted log density at its mean."""
        log_volume = np.log(np.diagonal(self.roots, axis1=1, axis2=2)).sum(axis=1)
        return np.log(self.weights) - log_volume - self.means.shape[1] / 2 * np.log(2 * np.pi)

    def whiten(self, points: Array) -> Array:
        """Shaped (component, point, dimension)."""
        return (points - self.means[:, None]) @ self.whiteners

    def distance(self, points: Array) -> Array:
        """Mahalanobis distance from the first component."""
        white = (points - self.means[0]) @ self.whiteners[0]
        return np.sqrt(np.einsum("nd,nd->n", white, white))

    def clamp(self, points: Array, radius: float) -> tuple[Array, Array]:
        """Pull points in to that distance, and say how far beyond it each lay."""
        distance = np.maximum(self.distance(points), radius)
        if (distance == radius).all():
            return points, distance - radius
        pull = (1 - radius / distance)[:, None]
        return points - pull * (points - self.means[0]), distance - radius

    def log_density(self, points: Array) -> Array:
        white = self.whiten(points)
        parts = self.log_peaks[:, None] - np.einsum("knd,knd->kn", white, white) / 2
        if len(parts) == 1:
            return parts[0]
        peak = parts.max(axis=0)
        return peak + np.log(np.exp(parts - peak).sum(axis=0))

    def sample(self, size: int, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((size, self.means.shape[1]))
        if len(self.weights) == 1:
            return self.means[0] + noise @ self.roots[0].T
        cumulative = np.cumsum(self.weights)
        chosen = np.searchsorted(cumulative, rng.random(size) * cumulative[-1])
        return self.means[chosen] + np.einsum("nij,nj->ni", self.roots[chosen], noise)

    def propose(self, current: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Independent proposals in place of ``current``, and their log Hastings ratios."""
        offered = self.sample(len(current), rng)
        before, after = self.log_density(np.vstack([current, offered])).reshape(2, -1)
        return offered, before - after
