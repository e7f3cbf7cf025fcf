"""What each sub-model's data say about its shared columns, once its prior is divided out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from melding.arrays import Array, LogDensity, central_differences, resample, slopes
from melding.densities import Automatic, Sample
from melding.densities.estimate import spread_to_real
from melding.densities.normals import NormalMixture
from melding.densities.sample import radius, window_over
from melding.errors import UnreliableResult
from melding.graph import Graph
from melding.pooling.rule import Priors
from melding.staged.run import fit_complaint
from melding.staged.stage_one import StageOne
from melding.support import Support

MOST_SHAPED = 4  # columns; beyond this a likelihood is taken as normal
LEAST_SHARE = 0.05  # of the posterior precision, for the data to count in some direction
CURVATURE_POINTS = 1000


def loosest_support(graph: Graph) -> Support:
    """Bounds that hold every sub-model's draws, which the meld's own may not."""
    support = Support.of(len(graph.column_names), np.inf, -np.inf)
    for name, columns in graph.columns.items():
        own = graph.sources[name].support
        support.lower[columns] = np.minimum(support.lower[columns], own.lower)
        support.upper[columns] = np.maximum(support.upper[columns], own.upper)
    return Support(support.lower, support.upper, graph.support.integer)


def on_real_line(log_density: LogDensity, support: Support) -> LogDensity:
    scale = support.smoothed()

    def transformed(points: Array) -> Array:
        values = scale.from_real(points)
        with np.errstate(all="ignore"):
            heights = log_density(np.where(support.integer, np.rint(values), values))
        return heights + scale.log_jacobian(points)

    return transformed


def slope_and_curvature(log_density: LogDensity, points: Array) -> tuple[Array, Array]:
    """The gradient at zero, and minus the Hessian, of the quadratic nearest over the points."""
    steps = 0.25 * points.std(axis=0)
    parts = np.array_split(points, 1 + points.size * points.shape[1] // 2_000_000)
    with np.errstate(invalid="ignore"):
        gradient = np.vstack([central_differences(log_density, part, steps) for part in parts])
    hessian = slopes(points, gradient)
    hessian = (hessian + hessian.T) / 2
    return (gradient - points @ hessian).mean(axis=0), -hessian


class Likelihood:
    """A normal form on the real line, with a correction for its shape.

    It is worked out in the *frame* that makes the sub-model's posterior standard normal. There
    the curvature in each direction is the share of the precision that the data bring.
    """

    def __init__(self, one: StageOne, name: str, support: Support) -> None:
        self.source, self.columns = one.graph.sources[name], one.graph.columns[name]
        self.support, self.draws = support[self.columns], one.fit(name)
        self.rng = one.runner.rng("likelihood", name)
        size, effective = len(self.columns), self.draws.effective(self.draws.weights)
        _require_usable(one, name, effective)
        self.points = spread_to_real(self.support, self.draws.shared, self.rng)
        self.frame = NormalMixture.fit_normal(self.points, self.draws.weights)
        self.prior: LogDensity | None = None
        self.slope, self.curvature = np.zeros(size), np.zeros((size, size))
        self.shares, self.axes = np.zeros(size), np.eye(size)
        rows = self.rng.permutation(resample(self.draws.weights, 4 * CURVATURE_POINTS, self.rng))
        if self.source.has_data:
            region = np.zeros((len(rows), len(support)))
            region[:, self.columns] = self.draws.shared[rows]
            key = Priors(one.graph).of(name)
            self.prior = on_real_line(one.marginals([key], region)[key].log_density, self.support)
            white = self.frame.whiten(self.points[rows[: CURVATURE_POINTS + 10 * size]])[0]
            self.slope, self.curvature = slope_and_curvature(self._white_prior, white)
            self.shares, self.axes = np.linalg.eigh(np.eye(size) - self.curvature)
        noise = 3 * np.abs(1 - self.shares) * np.sqrt(2 * size / effective)
        self.informed = self.shares > LEAST_SHARE + noise

    def _unwhiten(self, white: Array) -> Array:
        return self.frame.means[0] + white @ self.frame.roots[0].T

    def _white_prior(self, white: Array) -> Array:
        assert self.prior is not None
        return self.prior(self._unwhiten(white))

    @property
    def speaks_through_prior(self) -> bool:
        """With no data to speak of, its prior is all the evidence that it brings."""
        return not self.informed.any()

    @property
    def precision(self) -> Array:
        """Of the data alone, however weak."""
        axes = self.frame.whiteners[0] @ self.axes
        return (axes * self.shares.clip(0)) @ axes.T

    def canonical(self, vagueness: float) -> tuple[Array, Array]:
        """The precision, and precision times mean, of its evidence.

        Directions that the data leave open get the posterior, ``vagueness`` times as wide.
        """
        filler = 1.0 if self.speaks_through_prior else vagueness**-2
        axes = self.frame.whiteners[0] @ self.axes
        precision = (axes * np.where(self.informed, self.shares, filler)) @ axes.T
        pull = -axes @ (self.informed * (self.slope @ self.axes))
        return precision, pull + precision @ self.frame.means[0]

    @cached_property
    def shape(self) -> LogDensity | None:
        """The log of its evidence over the normal form, held level beyond the draws."""
        size = len(self.columns)
        if size > MOST_SHAPED:
            return None
        draws, window = self.draws, window_over(self.points)
        efficiency, scale = draws.ess / len(draws), self.support.smoothed()
        sample = Sample(self.points, draws.weights, draws.blocks, efficiency, window, scale)
        posterior = Automatic().fit(sample.thinned(10_000, self.rng), self.rng)
        reach = radius(size, 1e-3)

        def correction(points: Array) -> Array:
            points = self.frame.clamp(points, reach)[0]
            excess = posterior.log_density(points) - self.frame.log_density(points)
            if self.speaks_through_prior:
                return excess
            white = self.frame.whiten(points)[0]
            quadratic = white @ self.slope - ((white @ self.curvature) * white).sum(axis=1) / 2
            prior = self._white_prior(white)
            return np.where(np.isfinite(prior), excess - prior + quadratic, -np.inf)

        heights = correction(self.frame.sample(500, self.rng))
        return None if np.isfinite(heights).all() and heights.std() < 0.03 else correction


def _require_usable(one: StageOne, name: str, effective: float) -> None:
    if complaint := fit_complaint(one, name):
        raise UnreliableResult(complaint)
    columns = one.graph.columns[name]
    if effective < (needed := max(100, 10 * len(columns))):
        raise UnreliableResult(
            f"Sub-model {name!r} has {effective:.0f} effective draws of "
            f"{one.graph.label(columns)!r}, and needs {needed} to be compared with the others. "
            "Give it more draws."
        )


def likelihoods(one: StageOne) -> dict[str, Likelihood]:
    one.settle(one.graph.sources)
    support = loosest_support(one.graph)
    return {name: Likelihood(one, name, support) for name in one.graph.sources}


@dataclass(frozen=True, eq=False)
class Product:
    """The evidence of some sub-models together, under a prior that is flat on the real line."""

    parts: list[Likelihood]

    @cached_property
    def columns(self) -> Array:
        return _columns_of(self.parts)

    def normal(self, columns: Array, vagueness: float) -> NormalMixture:
        precision, pull = np.zeros((len(self.columns),) * 2), np.zeros(len(self.columns))
        for part in self.parts:
            places = np.searchsorted(self.columns, part.columns)
            own_precision, own_pull = part.canonical(vagueness)
            precision[np.ix_(places, places)] += own_precision
            pull[places] += own_pull
        places = np.searchsorted(self.columns, columns)
        rows = np.linalg.solve(precision, np.eye(len(pull))[:, places]).T
        return NormalMixture.around((rows @ pull)[None], (rows[:, places] + rows[:, places].T) / 2)

    def shaped(self, columns: Array) -> list[Likelihood]:
        """The parts whose shape matters. A product of many is normal whatever theirs."""
        near = [part for part in self.parts if np.isin(part.columns, columns).any()]
        return [part for part in near if part.shape] if len(near) <= 10 else []

    def draw(
        self, columns: Array, vagueness: float, size: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Points of the given columns, and their log weights."""
        shaped = self.shaped(columns)
        if not shaped:
            return self.normal(columns, vagueness).sample(size, rng), np.zeros(size)
        drawn = np.union1d(columns, _columns_of(shaped))
        normal = self.normal(drawn, vagueness)
        proposal = NormalMixture.blend([normal, normal.widened(4)], [0.7, 0.3])
        points = proposal.sample(size, rng)
        log_weight = normal.log_density(points) - proposal.log_density(points)
        for part in shaped:
            assert part.shape is not None
            log_weight += part.shape(points[:, np.searchsorted(drawn, part.columns)])
        return points[:, np.searchsorted(drawn, columns)], log_weight


def _columns_of(parts: Iterable[Likelihood]) -> Array:
    return np.unique(np.concatenate([part.columns for part in parts]))
