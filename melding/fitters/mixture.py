"""A mixture of Student t distributions that learns a posterior's shape and proposes moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from .starts import Mode


@dataclass(frozen=True, eq=False)
class Mixture:
    weights: np.ndarray  # (component,)
    means: np.ndarray  # (component, size)
    factors: np.ndarray  # (component, size, size); each scale matrix is factor @ factor.T

    @classmethod
    def at_modes(cls, modes: Sequence[Mode]) -> Mixture:
        # A mode's mass is only estimated, so none starts out too rare to be visited.
        weights = softmax([mode.log_mass for mode in modes]) + 0.05 / len(modes)
        return cls(
            weights / weights.sum(),
            np.array([mode.point for mode in modes]),
            np.array([mode.factor for mode in modes]),
        )

    @classmethod
    def around(cls, points: np.ndarray) -> Mixture:
        factor = _factor(np.atleast_2d(np.cov(points.T)))
        return cls(np.ones(1), points.mean(axis=0)[None], factor[None])

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @property
    def df(self) -> float:
        """Heavy tails are a safeguard, but in many dimensions they would waste most proposals."""
        return 4.0 + 2 * self.size

    @cached_property
    def _inverses(self) -> np.ndarray:
        return np.linalg.inv(self.factors).mT

    @cached_property
    def _log_heights(self) -> np.ndarray:
        return np.log(self.weights) - np.linalg.slogdet(self.factors)[1]

    def _distances(self, points: np.ndarray) -> np.ndarray:
        whitened = (points - self.means[:, None]) @ self._inverses
        return np.einsum("kni,kni->kn", whitened, whitened)

    def _log_terms(self, distances: np.ndarray) -> np.ndarray:
        spread = (self.df + self.size) / 2 * np.log1p(distances / self.df)
        return self._log_heights[:, None] - spread

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        return np.logaddexp.reduce(self._log_terms(self._distances(points)), axis=0)

    def reach(self, points: np.ndarray) -> np.ndarray:
        """Each point's squared distance from the nearest component, in that one's sds."""
        return self._distances(points).min(axis=0)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        component = _choose(rng, np.log(self.weights)[:, None], count)
        stretch = np.sqrt(self.df / rng.chisquare(self.df, count))
        return self.means[component] + stretch[:, None] * self._noise(rng, component)

    def move(self, rng: np.random.Generator, points: np.ndarray, step: np.ndarray) -> np.ndarray:
        """A Crank-Nicolson step of size 0 to 1 within a component that could have made the point.

        It is reversible under the mixture, so it is accepted just as an independent draw is, yet
        it keeps working in hundreds of dimensions.
        """
        count = len(points)
        distances = self._distances(points)
        component = _choose(rng, self._log_terms(distances), count)
        distance = distances[component, np.arange(count)]
        stretch = np.sqrt((self.df + distance) / rng.chisquare(self.df + self.size, count))
        centre = self.means[component]
        kept = np.sqrt(1 - step**2) * (points - centre)
        return centre + kept + step * stretch[:, None] * self._noise(rng, component)

    def _noise(self, rng: np.random.Generator, component: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal((len(component), self.size))
        return (noise @ self.factors.mT)[component, np.arange(len(component))]

    @classmethod
    def tiling(cls, points: np.ndarray, count: int) -> Mixture:
        """Components spaced evenly over the points, so that tails get as many as the bulk."""
        points = np.unique(points, axis=0)
        whole = cls.around(points)
        white = (points - whole.means) @ whole._inverses[0]
        distances = [np.sum((white - white[np.argmin(np.sum(white**2, axis=1))]) ** 2, axis=1)]
        for _ in range(count - 1):
            farthest = white[np.argmax(np.min(distances, axis=0))]
            distances.append(np.sum((white - farthest) ** 2, axis=1))
        sizes = np.bincount(np.argmin(distances, axis=0), minlength=count)
        tiles = [
            cls.around(points[np.argsort(distance)[: max(size, 6 * whole.size)]])
            for distance, size in zip(distances, sizes, strict=True)
        ]
        return cls.blend(tiles, sizes + 1.0)

    @classmethod
    def blend(cls, parts: Sequence[Mixture], shares: Sequence[float] | np.ndarray) -> Mixture:
        weights = np.concatenate([s * part.weights for s, part in zip(shares, parts, strict=True)])
        return cls(
            weights / weights.sum(),
            np.vstack([part.means for part in parts]),
            np.vstack([part.factors for part in parts]),
        )

    def refit(
        self, points: np.ndarray, worth: float, emphasis: np.ndarray | float = 1.0
    ) -> Mixture:
        """Expectation-maximisation on points worth ``worth`` independent ones.

        The present shapes count as a few points each, so that a poor sample cannot collapse them.
        """
        inertia = 2.0 + self.size
        scales = self.factors @ self.factors.mT
        fitted = self
        for _ in range(3 if len(self.weights) > 1 else 1):
            shares = softmax(fitted._log_terms(fitted._distances(points)), axis=0)
            shares *= emphasis
            shares *= worth / shares.sum()
            counts = shares.sum(axis=1)
            means = (shares @ points + self.means) / (counts + 1)[:, None]
            centred = points - means[:, None]
            scatter = (centred * shares[..., None]).mT @ centred + inertia * scales
            weights = counts / worth + 0.1 / len(counts)
            fitted = Mixture(
                weights / weights.sum(), means, _factor(scatter / (counts + inertia)[:, None, None])
            )
        return fitted


def _factor(covariance: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance)
    floor = 1e-14 * variances[..., -1:] + 1e-30
    return axes * np.sqrt(np.maximum(variances, floor))[..., None, :]


def _choose(rng: np.random.Generator, log_weights: np.ndarray, count: int) -> np.ndarray:
    return np.argmax(log_weights + rng.gumbel(size=(len(log_weights), count)), axis=0)
