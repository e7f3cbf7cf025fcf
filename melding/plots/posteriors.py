"""Posteriors side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.plots import canvas
from melding.plots.values import Names, chosen, elements, source_draws

MOST_BARS = 60


def forest(fits: Mapping[str, xr.DataTree], var_names: Names = None) -> Figure:
    """Medians with 50% and 90% intervals: a row for each fit, and a panel for each element.

    ``fits`` maps your labels to fits, as ``Meld.compare`` and ``Meld.shortcuts`` return them.
    ``var_names`` are variables or elements; by default, the shared quantities.
    """
    if isinstance(fits, xr.DataTree) or not isinstance(fits, Mapping) or not fits:
        raise SpecificationError("forest takes a mapping from your labels to fits.")
    draws = [elements(fit) for fit in fits.values()]
    names = chosen((name for own in draws for name in own), var_names)
    shown = names[: canvas.MOST_PANELS]
    figure, grid = canvas.panels(len(shown), 0.8 + 0.36 * len(fits), total=len(names), sharey=True)
    for axes, name in zip(grid, shown, strict=True):
        for row, own in enumerate(draws):
            if name in own and len(values := _finite(own[name])):
                low, lower, median, upper, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
                colour = canvas.style(row)["color"]
                axes.hlines([row, row], [low, lower], [high, upper], colour, linewidths=[1.3, 4])
                axes.plot(median, row, "o", color=colour, markerfacecolor="white")
        axes.set_xlabel(canvas.text(name))
        axes.grid(axis="x", alpha=0.25)
    labels = [f"{key} (refused)" if "refused" in fit.attrs else key for key, fit in fits.items()]
    grid[0].set_yticks(range(len(fits)), [canvas.text(label, 30) for label in labels])
    grid[0].set_ylim(len(fits) - 0.4, -0.6)
    canvas.footnote(figure, "Medians, with 50% and 90% intervals.")
    return figure


def sources(fit: xr.DataTree, var_names: Names = None) -> Figure:
    """Each sub-model's own posterior of the shared quantities, against the melded one."""
    own, melded = source_draws(fit), elements(fit)
    shared = {name for columns in own.values() for name in columns}
    names = chosen((name for name in melded if name in shared), var_names)
    shown = names[: canvas.MOST_PANELS]
    figure, grid = canvas.panels(len(shown), total=len(names))
    crowded, drawn = len(own) > canvas.MOST_NAMED, {}
    for axes, name in zip(grid, shown, strict=True):
        held = {submodel: columns[name] for submodel, columns in own.items() if name in columns}
        limits = shown_range(melded[name], list(held.values()))
        for number, submodel in enumerate(own):
            if submodel in held:
                label, look = canvas.submodel_style(f"{submodel} alone", number, crowded)
                drawn[label] = density(axes, held[submodel], limits, **look)
        meld_line = density(axes, melded[name], limits, color=canvas.MELD, lw=2.2)
        axes.set(xlabel=canvas.text(name), xlim=limits, yticks=[], ylim=(0, None))
        axes.spines["left"].set_visible(False)
    canvas.legend(figure, [*drawn.items(), ("melded", meld_line)])
    return figure


def shown_range(melded: Array, others: list[Array]) -> tuple[float, float]:
    """All of the meld and the middle of each source, but not a vague source's far tails."""
    low, high = np.quantile(melded.astype(float), [0.001, 0.999])
    reach = 2 * (high - low) or 1.0
    tails = np.array([np.quantile(values, [0.005, 0.25, 0.75, 0.995]) for values in others])
    lowest = np.maximum(tails[:, 0], np.minimum(tails[:, 2], low) - reach).min()
    highest = np.minimum(tails[:, 3], np.maximum(tails[:, 1], high) + reach).max()
    low, high = min(low, lowest), max(high, highest)
    margin = 0.04 * (high - low) + 0.5 * (melded.dtype.kind != "f") or 0.5
    return float(low - margin), float(high + margin)


def density(axes: Axes, values: Array, limits: tuple[float, float], **look: Any) -> Any:
    """Draw the part of a density that lies within the limits, at its true height."""
    inside = values[(values >= limits[0]) & (values <= limits[1])].astype(float)
    levels, counts = np.unique(inside, return_counts=True)
    if len(levels) < 5 or (np.ptp(levels) < MOST_BARS and not (levels % 1).any()):
        return axes.plot(levels, counts / len(values), marker="o", markersize=4, **look)[0]
    grid, height, _ = array_stats.kde(inside, bw=_bandwidth(inside))
    return axes.plot(grid, height * len(inside) / len(values), **look)[0]


def _bandwidth(values: Array) -> float:
    """Silverman's rule, on the scale of the narrowest mode. Melded draws repeat one another, so
    they count as a thousand at most."""
    edges = np.quantile(values, np.linspace(0, 1, 21))
    # A normal's densest fifth is half an sd wide.
    sd = 2 * np.min(edges[4:] - edges[:-4])
    return float(max(1.2 * sd * min(len(values), 1000) ** -0.2, np.ptp(values) / 300))


def _finite(values: Array) -> Array:
    return values[np.isfinite(values)].astype(float)
