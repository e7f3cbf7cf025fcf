"""The sub-models' priors, and their pool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.plan import Plan
from melding.plots import canvas
from melding.plots.values import Names, chosen, grid_along
from melding.pooling import PoolingRule, Power, Priors
from melding.pooling.rule import Factor, factor_columns
from melding.staged.overlap import first_region
from melding.staged.stage_one import StageOne
from melding.staged.terms import BoundFactor

if TYPE_CHECKING:
    from melding.meld import Meld, Seed

type Poolings = Mapping[str, PoolingRule] | None

POINTS = 301
REACH = 4  # how far a vague prior is followed, in widths of the sources' posteriors
_SLICED = "Other shared quantities are held at values typical of the meld."


def priors(
    meld: Meld, var_names: Names = None, *, poolings: Poolings = None, random_seed: Seed = None
) -> Figure:
    """Each sub-model's prior of the shared quantities, and the pool under each named rule.

    Sub-models are fitted if need be; the seed of an earlier ``sample`` reuses its fits.
    """
    graph = meld.structure
    names = chosen(graph.column_names, var_names)
    columns = [graph.column_names.index(name) for name in names[: canvas.MOST_PANELS]]
    with meld.stage_one(random_seed, progressbar=False) as stage_one:
        view = _PriorView(meld, stage_one, poolings)
        found = [view.heights([column], POINTS) for column in columns]
    figure, grid = canvas.panels(len(columns), total=len(names))
    drawn = {}
    for axes, column, ((axis,), heights) in zip(grid, columns, found, strict=True):
        marker = "o" if graph.support.integer[column] and len(axis) < 40 else ""
        for curve, height in heights.items():
            area = np.nansum(height) * np.diff(axis).mean()
            # Broad, so that a prior still shows under a pool that follows it.
            look: dict = {"lw": 5, "alpha": 1 if curve.pooled else 0.6} | curve.look
            (drawn[curve.label],) = axes.plot(axis, height / area, marker=marker, **look)
        ends = np.quantile(view.region[:, column], [0.025, 0.975])
        band = axes.axvspan(*ends, color="#ececec", zorder=0)
        axes.set(xlabel=canvas.text(graph.column_names[column]), yticks=[])
        # A prior that is infinite at a bound must not flatten everything else.
        curves = np.nan_to_num([np.asarray(line.get_ydata()) for line in axes.lines])
        inner = curves[:, len(axis) // 40 : len(axis) - len(axis) // 40]
        axes.set_ylim(0, min(1.05 * curves.max(), 1.5 * inner.max()))
        axes.spines["left"].set_visible(False)
    canvas.legend(figure, [*drawn.items(), ("where the sources' posteriors overlap", band)])
    note = "Each curve has unit area over the range shown. " + _SLICED * (len(graph.support) > 1)
    canvas.footnote(figure, note)
    return figure


def prior_contours(
    meld: Meld, x: str, y: str, *, poolings: Poolings = None, random_seed: Seed = None
) -> Figure:
    """The priors of two shared elements together, with a panel for each rule's pool."""
    graph = meld.structure
    names = chosen(graph.column_names, [x, y])
    if len(names) != 2:
        raise SpecificationError(
            f"Name two different elements, and not the {len(names)} in {names}."
        )
    columns = [graph.column_names.index(name) for name in names]
    with meld.stage_one(random_seed, progressbar=False) as stage_one:
        coordinates, heights = _PriorView(meld, stage_one, poolings).heights(columns, 91)
    pools = [curve for curve in heights if curve.pooled][: canvas.MOST_PANELS]
    figure, grid = canvas.panels(len(pools), 3.6, sharex=True, sharey=True)
    own = [curve for curve in heights if not curve.pooled]
    for axes, pool in zip(grid, pools, strict=True):
        pooled = np.nan_to_num(heights[pool])
        if len(levels := _levels(pooled)):
            axes.contourf(*coordinates, pooled, [*levels, 2], colors=["#e2e2e2", "#adadad"])
        for curve in own:
            height = np.nan_to_num(heights[curve])
            look = {"colors": curve.look["color"], "linestyles": curve.look["linestyle"]}
            axes.contour(*coordinates, height, _levels(height), linewidths=[0.9, 1.8], **look)
        axes.set(title=canvas.text(pool.label), xlabel=canvas.text(names[0]))
    grid[0].set_ylabel(canvas.text(names[1]))
    entries = [(curve.label, Line2D([], [], **curve.look)) for curve in own]
    canvas.legend(figure, [*entries, ("the pool", Line2D([], [], color="#adadad", lw=8))])
    note = "Contours hold 50% and 90% of what is in view. " + _SLICED * (len(graph.support) > 2)
    canvas.footnote(figure, note)
    return figure


def _levels(height: Array) -> Array:
    ordered = np.sort(height, axis=None)
    levels = ordered[np.searchsorted(np.cumsum(ordered), np.array([0.1, 0.5]) * ordered.sum())]
    return np.unique(levels[levels > ordered[0] + 1e-9])


@dataclass(frozen=True, eq=False)
class _Curve:
    label: str
    look: dict
    factors: Sequence[Factor]
    pooled: bool = False


class _PriorView:
    def __init__(self, meld: Meld, stage_one: StageOne, poolings: Poolings) -> None:
        self.graph, self.stage_one = meld.structure, stage_one
        self.rng = stage_one.runner.rng("plots")
        self.region = first_region(self.graph, stage_one.first, self.rng)
        self.curves = []
        crowded = len(self.graph.sources) > canvas.MOST_NAMED
        for number, name in enumerate(self.graph.sources):
            label, look = canvas.submodel_style(f"prior of {name}", number, crowded)
            self.curves.append(_Curve(label, look, [Power(Priors(self.graph).of(name))]))
        rules = {f"pool: {label}": rule for label, rule in (poolings or {}).items()}
        for number, (label, rule) in enumerate((rules or {"pooled prior": meld.pooling}).items()):
            look = canvas.pool_style(number)
            self.curves.append(_Curve(label, look, Plan.make(self.graph, rule).pool, pooled=True))

    def heights(self, columns: list[int], count: int) -> tuple[list[Array], dict[_Curve, Array]]:
        """Each density on a grid, relative to its peak, and NaN where it is not known."""
        axes = [grid_along(self.graph, column, *self._range(column), count) for column in columns]
        mesh = np.meshgrid(*axes)
        points = np.tile(np.quantile(self.region, 0.5, axis=0, method="nearest"), (mesh[0].size, 1))
        points[:, columns] = np.column_stack([each.ravel() for each in mesh])
        wide = self.region.copy()
        wide[:, columns] = self.rng.choice(points[:, columns], len(wide))
        heights = {}
        for curve in self.curves:
            factors = [f for f in curve.factors if np.isin(factor_columns(f), columns).any()]
            if factors:
                log = sum(self._log_density(factor, points, wide) for factor in factors)
                peak = np.max(log, where=np.isfinite(log), initial=-1e300)
                if peak > -1e300:
                    heights[curve] = np.exp(log - peak).reshape(mesh[0].shape)
        return axes, heights

    def _log_density(self, factor: Factor, points: Array, region: Array) -> Array:
        marginals = self.stage_one.marginals(factor.keys, region)
        bound = BoundFactor(factor, marginals)
        covered = [m.covers(points[:, k.columns]) for k, m in marginals.items() if m.covers]
        # In a mixture, a part that has run out of draws is too small to matter.
        known = np.any(covered, axis=0) | (len(covered) < len(marginals))
        return np.where(known, bound(points[:, bound.columns]), np.nan)

    def _range(self, column: int) -> tuple[float, float]:
        fitted, prior = [self.region[:, column]], []
        for name, source in self.graph.sources.items():
            if column in self.graph.columns[name]:
                local = self.graph.local(name, [column])
                fitted.append(self.stage_one.first[name].shared[:, local[0]])
                exact = source.exact_prior(local)
                if given := source.given_prior():
                    prior.append(given.shared[:, local[0]])
                elif exact is None or (exact.normalised and not exact.flat and not exact.covers):
                    prior.append(source.sample_prior(local, 2000, self.rng).shared[:, 0])
        # A source with little data is no guide to the scale, so only its middle counts.
        tails = [np.quantile(fitted[0], [0.005, 0.995]), *map(np.median, fitted)]
        low, high = np.hstack(tails).min(), np.hstack(tails).max()
        ends = np.hstack([tails[0], *(np.quantile(v, [0.01, 0.99]) for v in (*fitted, *prior))])
        reach = REACH * (high - low) or 1.0
        return max(ends.min(), low - reach), min(ends.max(), high + reach)
