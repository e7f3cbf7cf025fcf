"""Plots of what `Renewal.fit`, `predict` and `forecast` return."""

from __future__ import annotations

import matplotlib.dates
import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes

from melding import SpecificationError


def plot_curve(
    draws: xr.DataArray, ax: Axes | None = None, *, color: str = "C0", label: str | None = None
) -> Axes:
    """The median and the 50% and 90% intervals of any quantity over time."""
    ax = ax or plt.subplots(figsize=(8, 3), layout="constrained")[1]
    quantiles = draws.quantile([0.05, 0.25, 0.5, 0.75, 0.95], ("chain", "draw"))
    when = quantiles[quantiles.dims[-1]].to_numpy()
    for low, high in ((0, 4), (1, 3)):
        ax.fill_between(when, quantiles[low], quantiles[high], color=color, alpha=0.2, linewidth=0)
    ax.plot(when, quantiles[2], color=color, linewidth=1.2, label=label)
    ax.set_ylabel(str(draws.name), parse_math=False)
    if when.dtype.kind == "M":
        ax.xaxis.set_major_formatter(
            matplotlib.dates.ConciseDateFormatter(ax.xaxis.get_major_locator())
        )
    else:
        ax.set_xlabel("day")
    return ax


def plot_reproduction(
    fit: xr.DataTree, ax: Axes | None = None, *, color: str = "C0", label: str | None = None
) -> Axes:
    """R(t), with a line at 1."""
    ax = plot_curve(fit["posterior"].to_dataset()["reproduction"], ax, color=color, label=label)
    ax.axhline(1, color="0.4", linewidth=0.8, linestyle=":")
    ax.set_ylabel("R(t)")
    return ax


def plot_fit(fit: xr.DataTree, stream: str | None = None, ax: Axes | None = None) -> Axes:
    """One stream's data (by default the first's) over their predictive intervals."""
    replicated, observed = _stream(fit, stream)
    when = observed.dims[0]
    ax = plot_curve(replicated.sel({when: observed[when]}), ax)
    ax.plot(observed[when], observed, ".", color="black", markersize=3)
    return ax


def plot_forecast(forecast: xr.DataTree, stream: str | None = None, ax: Axes | None = None) -> Axes:
    """As `plot_fit`, with the forecast in a second colour."""
    replicated, observed = _stream(forecast, stream)
    ahead = replicated.isel({observed.dims[0]: slice(len(observed) - 1, None)})
    ax = plot_curve(ahead, plot_fit(forecast, stream, ax), color="C1", label="forecast")
    ax.legend(frameon=False)
    return ax


def _stream(fit: xr.DataTree, name: str | None) -> tuple[xr.DataArray, xr.DataArray]:
    observed = fit["observed_data"].to_dataset()
    names = list(observed.data_vars)
    if name is not None and name not in names:
        raise SpecificationError(f"There is no stream {name!r}; the streams are {names}.")
    chosen = name or names[0]
    return fit["posterior_predictive"].to_dataset()[chosen], observed[chosen]
