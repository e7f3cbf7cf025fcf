"""From draws on the user's scale to a density that knows its own error and reach."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import logsumexp

from melding.arrays import Array, normalised
from melding.densities.automatic import Automatic, continued, parameter_count
from melding.densities.edges import Edges
from melding.densities.parametric import Exact, Normal, SkewNormal
from melding.densities.sample import Density, Estimator, Sample, radius, window_over, within
from melding.densities.weighted import Weighted, WindowedDensity
from melding.support import Support

REPLICATES = 32
RIVAL_SHARE = 0.5**0.5  # the gap to a richer fit is about half misfit, and half that fit's noise
FRINGE = 3  # effective draws beyond the contour that bounds a fit
FLOOR_DEPTH = 3.0  # below the log density at that contour


class Base(Protocol):
    """A known factor of a density, on the real line."""

    def __call__(self, points: Array) -> Array: ...

    def covers(self, points: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class Weighed:
    """Weighted draws on the user's scale. ``base`` is a known factor of their density."""

    values: Array
    log_weight: Array
    blocks: Array
    efficiency: float
    support: Support
    base: Base | None = None


def spread_to_real(support: Support, values: Array, rng: np.random.Generator) -> Array:
    """To the real line, with each integer first spread over the unit interval around it."""
    if support.integer.any():
        values = values + support.integer * rng.uniform(-0.5, 0.5, values.shape)
    return support.smoothed().to_real(values)


class Estimate:
    """A smooth density, fitted to be accurate at the points of ``region``.

    Far from the region a prior marginal is held level, because melding divides by it, and a
    message (``falls_away``) is made to fall, because melding multiplies by it.
    """

    def __init__(
        self,
        draws: Weighed,
        region: Array,
        estimator: Estimator,
        falls_away: bool,
        rng: np.random.Generator,
    ) -> None:
        self.support, self.scale, self.base = draws.support, draws.support.smoothed(), draws.base
        self.falls_away, self.rng = falls_away, rng
        possible = draws.values[np.isfinite(draws.log_weight)]
        self.edges = Edges.of(possible, draws.support, draws.efficiency)
        points = spread_to_real(draws.support, draws.values, rng).clip(-1e100, 1e100)
        log_weight = draws.log_weight - (self.base(points) if self.base else 0)
        self.log_mass = float(logsumexp(log_weight) - logsumexp(draws.log_weight))
        window = window_over(spread_to_real(draws.support, region, rng))
        # Tilted draws end not far past the region, and the window must have faded by then.
        narrowing = 0.5 if self.base else 1.0
        window = window.widened(narrowing)
        self.sample = _with_enough_in_window(
            Sample(
                points, normalised(log_weight), draws.blocks, draws.efficiency, window, self.scale
            )
        )
        self.window = self.sample.window.widened(1 / narrowing)
        self.rival: Estimator | None = None
        if isinstance(estimator, Automatic):
            estimator, self.rival = estimator.choose(self.sample, rng, windowed=bool(self.base))
        elif isinstance(estimator, Exact):
            self.base, self.log_mass = None, 0.0
        elif self.base and not isinstance(estimator, Weighted):
            estimator = Weighted(estimator)
        self.estimator = estimator
        self.fitted = estimator.fit(self.sample, rng)
        self.windowed = isinstance(self.fitted, WindowedDensity)
        self.reach = radius(points.shape[1], 1e-7)

    @property
    def method(self) -> str:
        return repr(self.estimator).replace("inner=", "") + (", tilted" if self.base else "")

    def serves(self, region: Array) -> bool:
        return within(self.window, self.scale.to_real(region))

    def _place(self, values: Array) -> tuple[Array, Array]:
        """Where to evaluate the fit, and what to add to it."""
        points = self.scale.to_real(values)
        offset = self.log_mass - self.scale.log_jacobian(points)
        if self.windowed or not self.falls_away:
            points, excess = self.window.clamp(points, self.reach)
            if self.falls_away:
                offset -= excess * (self.reach + excess)
        if self.base:
            offset += self.base(points)
        allowed = self.support.contains(values) & self.edges.allow(values)
        return points, np.where(allowed, offset, -np.inf)

    def log_density(self, values: Array) -> Array:
        points, offset = self._place(values)
        return self._floored(self.fitted, points) + offset

    def _floored(self, density: Density, points: Array) -> Array:
        """A flexible fit has holes where draws are lacking, and dividing by one traps the meld."""
        heights = density.log_density(points)
        kind = getattr(self.estimator, "inner", self.estimator)
        if self.falls_away or isinstance(kind, Normal | SkewNormal | Exact):
            return heights
        floor = np.full(len(points), self._contour - FLOOR_DEPTH)
        if isinstance(self.fitted, WindowedDensity):
            floor += self.fitted.log_mean - self.fitted.window.log_density(points)
        return np.maximum(heights, floor)

    @cached_property
    def _backing(self) -> tuple[Density, Sample]:
        """The density that was fitted directly, and the draws that it was fitted to."""
        if isinstance(self.fitted, WindowedDensity):
            return self.fitted.tilted, self.sample.in_window[0]
        return self.fitted, self.sample

    @cached_property
    def _contour(self) -> float:
        density, sample = self._backing
        level = min(FRINGE / sample.effective, 1.0)
        if isinstance(self.estimator, Exact):
            return -np.inf
        heights = density.log_density(sample.points)
        return float(np.quantile(heights, level, weights=sample.weights, method="inverted_cdf"))

    def covers(self, values: Array) -> Array:
        """Which points lie among the draws, where the fit is not an extrapolation."""
        points = self.scale.to_real(values)
        among = self._backing[0].log_density(points) >= self._contour
        return among & self.base.covers(points) if self.base else among

    @cached_property
    def _refits(self) -> list[tuple[float, Density]]:
        """Fits to random subsets of the blocks, and the rival's, each with its error's scale."""
        backing = self._backing[1]
        wanted = 40 * max(parameter_count(backing.dimensions), 25) / backing.effective
        blocks = np.unique(backing.blocks)
        if len(blocks) < 4:
            return []
        taken = max(2, int(len(blocks) * np.clip(wanted, 1 / 16, 0.5)))
        scale = np.sqrt(taken / (len(blocks) - taken) / REPLICATES)
        estimator = continued(self.estimator, self.fitted)
        inner = estimator.inner if isinstance(estimator, Weighted) else estimator
        refits: list[tuple[float, Density]] = []
        for _ in range(REPLICATES):
            keep = np.isin(backing.blocks, self.rng.choice(blocks, taken, replace=False))
            refit = inner.fit(backing.where(keep), self.rng)
            if isinstance(self.fitted, WindowedDensity):
                gain = np.log(backing.weights[keep].sum() * len(blocks) / taken)
                refit = replace(self.fitted, tilted=refit, log_mean=self.fitted.log_mean + gain)
            refits.append((scale, refit))
        if self.rival is not None:
            refits.append((RIVAL_SHARE, self.rival.fit(self.sample, self.rng)))
        return refits

    def errors(self, values: Array) -> Array:
        points = self._place(values)[0]
        if not self._refits:
            # Too few draws lie near to measure the error, so call it as large as the signal.
            return self.sample.window.whiten(points)[0].T * 3
        ours = self._floored(self.fitted, points)
        return np.array(
            [scale * (self._floored(fit, points) - ours) for scale, fit in self._refits]
        )


def _with_enough_in_window(sample: Sample) -> Sample:
    """Widen the window until enough draws lie under it for a fit."""
    enough = min(max(100 * parameter_count(sample.dimensions), 15_000), sample.effective / 4)
    for _ in range(12):
        if sample.in_window[0].effective >= enough:
            break
        sample = replace(sample, window=sample.window.widened(2))
    return sample
