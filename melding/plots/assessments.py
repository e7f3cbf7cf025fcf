"""How much the pooling matters, and whether the sources agree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from melding.errors import SpecificationError
from melding.plots import canvas
from melding.plots.values import Names, chosen

if TYPE_CHECKING:
    from melding.assess.sweep import Sweep

SMALLEST_P = 1e-6
MOST_ROWS = 40


def sweep(result: Sweep, var_names: Names = None) -> Figure:
    """The posterior against the pooling weight, from what ``Meld.sweep`` returns."""
    names = chosen(result.table.index.get_level_values("variable"), var_names)
    shown = names[: canvas.MOST_PANELS]
    figure, grid = canvas.panels(len(shown), total=len(names))
    colour, drawn = canvas.style(0)["color"], dict[str, object]()
    for axes, name in zip(grid, shown, strict=True):
        curve = result.table.xs(name, level="variable")
        mean, error = curve["mean"], 2 * curve["mcse_mean"]
        (drawn["mean"],) = axes.plot(curve.index, mean, color=canvas.MELD, lw=1)
        bands = {
            "± 2 Monte Carlo errors": (mean - error, mean + error, 0.55),
            "90% interval": (curve["q05"], curve["q95"], 0.18),
        }
        for label, (low, high, alpha) in bands.items():
            drawn[label] = axes.fill_between(curve.index, low, high, fc=colour, alpha=alpha)
        axes.set(xlabel=canvas.text(result.label), ylabel=canvas.text(name, 26))
        axes.margins(x=0)
        if name in result.movement.index:
            shift, mcse = result.movement.loc[name, ["shift", "shift_mcse"]]
            axes.set_title(f"moves {shift:.2f} ± {mcse:.2f} sd", fontsize=10)
    canvas.legend(figure, drawn.items())
    return figure


def conflict(table: pd.DataFrame) -> Figure:
    """Each sub-model's p-values against the rest, from the table of ``Meld.conflict``."""
    if not isinstance(table, pd.DataFrame) or "p_value" not in table:
        raise SpecificationError("plots.conflict takes the table that Meld.conflict returns.")
    shown = table.nsmallest(MOST_ROWS, "p_value") if len(table) > MOST_ROWS else table
    figure, (axes,) = canvas.panels(1, 1.0 + 0.36 * len(shown))
    figure.set_figwidth(7.5)
    rows, drawn = np.arange(len(shown)), dict[str, object]()
    kinds = [("its data", "p_value", "o", -0.1), ("its prior", "prior_p_value", "D", 0.1)]
    for number, (label, column, marker, offset) in enumerate(kinds):
        values, colour = shown[column].clip(lower=SMALLEST_P), canvas.style(number)["color"]
        if values.notna().any():
            (drawn[label],) = axes.plot(values, rows + offset, marker, color=colour)
    drawn["p = 0.05"] = axes.axvline(0.05, color=canvas.FAINT, linestyle="--")
    labels = [canvas.text(name, 24) + " (flagged)" * bad for name, bad in shown["flagged"].items()]
    axes.set_yticks(rows, labels)
    for tick, bad in zip(axes.get_yticklabels(), shown["flagged"], strict=True):
        tick.set_color(canvas.ALARM if bad else canvas.MELD)
    least = shown[["p_value", "prior_p_value"]].min(axis=None)
    floor = f" (shown no lower than {SMALLEST_P:g})" * bool(least < SMALLEST_P)
    axes.set(xscale="log", xlabel=f"p-value against the rest{floor}", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlim(np.clip(least, SMALLEST_P, 0.01) / 2, 1.3)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.grid(axis="y", alpha=0.25)
    if len(shown) < len(table):
        axes.set_title(f"The lowest {len(shown)} of {len(table)}", fontsize=10)
    canvas.legend(figure, drawn.items())
    return figure
