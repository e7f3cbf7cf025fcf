"""Refit a sub-model under a tilt that spreads its draws over a region, and divide the tilt out.

First, chains are pinned by normal windows to points all over the region. How hard the sub-model
pulls against each window gives a polynomial, ``base``, close to its log density there. The tilt is
then aim / exp(base), held constant outside the region so that the tilted density stays proper.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.spatial import KDTree

from melding.arrays import Array, central_differences, resample
from melding.densities.estimate import spread_to_real
from melding.densities.normals import NormalMixture
from melding.densities.polynomial import Polynomial
from melding.densities.sample import window_over
from melding.kernels import Population, Sampler, Term, free_moves
from melding.sources.base import Draws, Source, StateDensity
from melding.sources.explore import density_term, explore
from melding.support import Support

PINNED_CHAINS = 256
PINNING_STEPS = (0.3, 0.7, 1.0, 1.0)  # of the way from each chain's start to its point
START_DRAWS = 8000
MARGIN = 0.7  # sds of the pinned chains
INNER, LEAST_INSIDE = 0.85, 0.7  # a part of a tilt's radius, and the share of its draws in there
MOST_TRIES = 3
DEGREES = {1: 6, 2: 4, 3: 4}  # by dimension; quadratic beyond


class _LogTilt(Protocol):
    def at(self, points: Array, pins: Array) -> Array: ...

    def slope(self, points: Array, pins: Array) -> Array: ...


@dataclass(frozen=True, eq=False)
class _Windows:
    precision: Array

    def at(self, points: Array, pins: Array) -> Array:
        return ((points - pins) * self.slope(points, pins)).sum(axis=1) / 2

    def slope(self, points: Array, pins: Array) -> Array:
        return (pins - points) @ self.precision


@dataclass(frozen=True, eq=False)
class Tilt:
    aim: NormalMixture
    base: Polynomial

    def at(self, points: Array, pins: Array | None = None) -> Array:
        points = self.base.frame.clamp(points, self.base.radius)[0]
        return self.aim.log_density(points) - self.base(points)

    def slope(self, points: Array, pins: Array) -> Array:
        steps = 1e-4 * np.sqrt(np.diag(self.base.frame.covariances[0]))
        return central_differences(self.at, points, steps)

    def covers(self, points: Array) -> Array:
        # The draws end in a cliff, so a meld that comes near it may have been cut short by it.
        return self.base.frame.distance(points) < self.base.radius - MARGIN

    def __call__(self, points: Array) -> Array:
        """As the ``base`` of the draws made under it."""
        return self.base(points)


def tilted_draws(
    source: Source,
    columns: list[int],
    prior: bool,
    start: Draws | None,
    region: Array | None,
    size: int,
    rng: np.random.Generator,
) -> Draws:
    """Weighted draws of the columns that cover both ``region`` and the sub-model's own bulk.

    Keeping the bulk lets the weights normalise themselves, which linear pooling needs. With no
    region, the tilt of ``start`` is used again.
    """
    draws = start or source.sample_prior(columns, START_DRAWS, rng, states=True)
    model = _Model(source.density(prior), columns, source.support[columns], source.costly)
    tilt, states = draws.base, draws.state
    if region is not None:
        tilt, states = _find_tilt(model, draws, spread_to_real(model.support, region, rng), rng)
    assert isinstance(tilt, Tilt)
    starts = states[rng.integers(len(states), size=2000)]
    for tries_left in reversed(range(1 if region is None else MOST_TRIES)):
        terms = model.terms(tilt, starts)
        raw = explore(source.name, model.density, terms, starts, size, rng, False)
        values = raw.shared[:, columns]
        points = model.support.smoothed().to_real(values)
        inner = replace(tilt.base, radius=INNER * tilt.base.radius)
        if not tries_left or inner.covers(points).mean() > LEAST_INSIDE:
            break
        # The polynomial is least sure at its rim, and an error there has drawn the chains out.
        tilt = replace(tilt, base=inner)
    log_weight = -tilt.at(points)
    return replace(raw, shared=values, r_hat=raw.r_hat[columns], log_weight=log_weight, base=tilt)


def _find_tilt(
    model: "_Model", draws: Draws, target: Array, rng: np.random.Generator
) -> tuple[Tilt, Array]:
    """The tilt, and states spread as it will spread them."""
    kept = resample(draws.weights, START_DRAWS, rng)
    own = spread_to_real(model.support, draws.shared[kept], rng)
    bulk, window = NormalMixture.fit_normal(own), window_over(target)
    # If an earlier tilt fell short, the target is only the part of the meld that it let us see.
    window = window.widened(0.7 if draws.base is None else 1.8)
    gap = window.means[0] - bulk.means[0]
    between = (bulk.covariances[0] + window.covariances[0]) / 2 + np.outer(gap, gap) / 6
    bridge = NormalMixture.around(bulk.means + gap / 2, between)
    aim = NormalMixture.blend([window, bridge, bulk], [0.65, 0.25, 0.1])
    windows = _Windows(
        3 * np.linalg.inv(bulk.covariances[0]) + 3 * np.linalg.inv(window.covariances[0])
    )

    goals = aim.widened(1.7).sample(PINNED_CHAINS, rng)
    nearest = KDTree(bulk.whiten(own)[0]).query(bulk.whiten(goals)[0])[1]
    states, pull = draws.state[kept[nearest]], np.zeros(goals.shape)
    size = model.density.size
    for share in PINNING_STEPS:
        pins = own[nearest] + share * (goals - own[nearest]) + pull
        moves = free_moves(np.arange(size), model.density.bounds, [], max_steps=24)
        terms = model.terms(windows, states, pinned=True)
        sampler = Sampler(Population(terms, np.hstack([states, pins])), moves, rng)
        sampler.tune_in_place(16)
        sampler.draw(24)
        visited = sampler.states[..., :size].reshape(-1, size)
        points = model.points(visited).reshape(*sampler.states.shape[:2], -1)
        states, pull = sampler.states[:, -1, :size], pins - points[:, 8:].mean(axis=1)
    flat = points.reshape(-1, len(model.columns))
    slopes = windows.slope(flat, np.repeat(pins, points.shape[1], axis=0))
    return Tilt(aim, Polynomial.from_draws(flat, slopes, DEGREES.get(flat.shape[1], 2))), visited


@dataclass(frozen=True, eq=False)
class _Model:
    density: StateDensity
    columns: list[int]
    support: Support
    costly: bool

    def points(self, states: Array) -> Array:
        return self.support.smoothed().to_real(self.density.shared(states)[:, self.columns])

    def terms(self, tilt: _LogTilt, starts: Array, pinned: bool = False) -> list[Term]:
        """Over the state, followed if ``pinned`` by the centre of each chain's window."""
        density, size, inputs = self.density, self.density.size, self._inputs(starts)
        pins = size + np.arange(len(self.columns) * pinned)
        if density.positions is not None or np.count_nonzero(~density.integer[inputs]) <= 3:

            def of_inputs(values: Array) -> Array:
                states = np.tile(starts[0], (len(values), 1))
                states[:, inputs] = values[:, : len(inputs)]
                return tilt.at(self.points(states), values[:, len(inputs) :])

            return [density_term(density, self.costly), Term(np.append(inputs, pins), of_inputs)]

        def log_density(values: Array) -> Array:
            states = values[:, :size]
            return density.log_density(states) + tilt.at(self.points(states), values[:, size:])

        def gradient(values: Array) -> tuple[Array, Array]:
            states, centres = values[:, :size], values[:, size:]
            points, slope = self.points(states), np.zeros((len(values), len(density.scale)))
            stretch = self.support.smoothed().derivatives(points)[0]
            slope[:, self.columns] = tilt.slope(points, centres) / stretch
            untilted, pulled = density.pull_back(states, slope)
            return untilted + tilt.at(points, centres), np.hstack([pulled, 0 * centres])

        everything = np.arange(size + len(pins))
        return [
            Term(everything, log_density, gradient if density.differentiable else None, self.costly)
        ]

    def _inputs(self, starts: Array) -> Array:
        """The coordinates that the columns depend on. Only a small set is worth finding."""
        size = self.density.size
        if self.density.positions is not None:
            return self.density.positions[self.columns]
        if size > 50:
            return np.arange(size)
        first, second = starts[:128], starts[128:256]
        mixed = np.where(np.eye(size, dtype=bool)[:, None], second, first)
        with np.errstate(all="ignore"):
            moved = self.points(mixed.reshape(-1, size)).reshape(size, len(first), -1)
            changed = (moved != self.points(first)).any(axis=(1, 2))
        # A coordinate that has not varied yet may still matter.
        return np.flatnonzero(changed | (first == second).all(axis=0))
