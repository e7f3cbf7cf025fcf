"""The densities that a run had to estimate."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.plots import canvas
from melding.plots.values import Names, chosen, elements, grid_along
from melding.pooling import Key, Priors
from melding.sources.base import Marginal
from melding.staged.stage_one import StageOne

if TYPE_CHECKING:
    from melding.meld import Meld


POINTS = 200


def marginals(meld: Meld, fit: xr.DataTree, var_names: Names = None) -> Figure:
    """Each density that the fit estimated, with its uncertainty, over the melded draws.

    A fit stores no densities, so they are estimated again from the meld, for the same region.
    """
    graph, draws = meld.structure, elements(fit)
    if missing := [name for name in graph.column_names if name not in draws]:
        raise SpecificationError(f"The fit has no {missing[0]!r}. Give a fit of this meld.")
    region = np.column_stack([draws[name] for name in graph.column_names]).astype(float)
    wanted = chosen(graph.column_names, var_names)
    with meld.stage_one(int(fit.attrs["random_seed"]), progressbar=False) as stage_one:
        keys = _estimated_keys(stage_one, fit)
        pairs = [(key, c) for key in keys for c in key.columns if graph.column_names[c] in wanted]
        if not pairs:
            raise SpecificationError("This fit estimated no density of those quantities to plot.")
        shown = pairs[: canvas.MOST_PANELS]
        found = stage_one.marginals(dict.fromkeys(key for key, _ in shown), region)
        figure, grid = canvas.panels(len(shown), 3.0, total=len(pairs))
        drawn: dict[str, object] = {}
        for axes, (key, column) in zip(grid, shown, strict=True):
            low, high = np.quantile(region[:, column], [0.001, 0.999])
            axis = grid_along(graph, column, low, high, POINTS)
            points = _ridge(graph, region, column, axis)[:, key.columns]
            drawn |= _draw_marginal(axes, found[key], axis, points, region[:, column])
            title = f"{'posterior' if key.posterior else 'prior'} in {key.submodel}"
            axes.set_title(canvas.text(title), fontsize=10)
            axes.set(xlabel=canvas.text(graph.column_names[column]), ylabel="log density")
    canvas.legend(figure, drawn.items())
    if any(len(key.columns) > 1 for key, _ in shown):
        canvas.footnote(figure, "Other shared quantities follow their melded regression on it.")
    return figure


def estimated(fit: xr.DataTree) -> list[str]:
    """The names of the densities that the fit estimated from draws."""
    if "densities" not in fit.children:
        return []
    table = fit["densities"].to_dataset().to_dataframe()
    return list(table.index[table["draws"] > 0])


def _estimated_keys(stage_one: StageOne, fit: xr.DataTree) -> list[Key]:
    graph, names = stage_one.graph, estimated(fit)
    everyone = Priors(graph)
    keys = [everyone.of(name) for name in graph.sources]
    keys += [everyone.of(name, link.columns) for link in graph.links for name in link.submodels]
    keys += [stage_one.key(name) for name in graph.sources]
    return [key for key in dict.fromkeys(keys) if stage_one.describe(key) in names]


def _ridge(graph: Graph, region: Array, column: int, axis: Array) -> Array:
    """Points along one column, with the others where the meld puts them for that value."""
    real, scale = graph.support.to_real(region), graph.support[[column]]
    slope, intercept = np.polyfit(real[:, column], real, 1)
    points = graph.support.from_real(intercept + slope * scale.to_real(axis[:, None]))
    whole = np.rint(points).clip(graph.support.lower, graph.support.upper)
    return np.where(graph.support.integer, whole, points)


def _draw_marginal(
    axes: Axes, marginal: Marginal, axis: Array, points: Array, melded: Array
) -> dict[str, object]:
    log, colour = marginal.log_density(points), canvas.style(0)["color"]
    drawn: dict[str, object] = {"estimate": axes.plot(axis, log, color=colour)[0]}
    if marginal.errors:
        spread = 2 * np.linalg.norm(marginal.errors(points), axis=0)
        band = axes.fill_between(axis, log - spread, log + spread, color=colour, alpha=0.3, lw=0)
        drawn["± 2 standard errors"] = band
    if marginal.covers and not (covered := marginal.covers(points)).all():
        beyond = np.where(covered, np.nan, log)
        drawn["beyond its draws"] = axes.plot(axis, beyond, color=canvas.ALARM, lw=2.5)[0]
    counts, edges = np.histogram(melded, min(40, len(axis)), (axis[0], axis[-1]))
    drawn["melded draws"] = axes.fill_between(
        edges,
        0.4 * np.append(counts, 0) / counts.max(),
        step="post",
        color="#dddddd",
        zorder=0,
        transform=axes.get_xaxis_transform(),
    )
    return drawn
