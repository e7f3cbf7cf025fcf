"""Estimation under a window (Manderson and Goudie 2022, doi:10.1007/s11222-022-10086-2)."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from melding.arrays import Array
from melding.densities.kde import KDE
from melding.densities.normals import NormalMixture
from melding.densities.sample import Density, Estimator, Sample


@dataclass(frozen=True)
class Weighted:
    """Fit ``inner`` to the density times the window w, divide w out, and restore E[w]."""

    inner: Estimator

    def fit(self, sample: Sample, rng: np.random.Generator) -> WindowedDensity:
        tilted, log_mean = sample.in_window
        return WindowedDensity(self.inner.fit(tilted, rng), sample.window, log_mean)


@dataclass(frozen=True)
class WeightedKDE(Weighted):
    # Smoothing bias does not cancel once the window is divided out, so smooth less.
    inner: Estimator = field(default=KDE(smoothing=0.7), repr=False)


@dataclass(frozen=True, eq=False)
class WindowedDensity:
    tilted: Density
    window: NormalMixture
    log_mean: float

    def log_density(self, points: Array) -> Array:
        return self.tilted.log_density(points) - self.window.log_density(points) + self.log_mean
