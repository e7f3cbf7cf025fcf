"""Who shares what, and what each stage does with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import networkx as nx
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from melding.plan import Plan
from melding.plots import canvas
from melding.plots.values import source_draws
from melding.pooling import ProductOfExperts

if TYPE_CHECKING:
    from melding.meld import Meld

MOST_SUBMODELS = 40
_ROLES = {
    "supplier": ("supplies its draws", 0),
    "message": ("sends an estimated density", 1),
    "evaluated": ("is evaluated", 2),
}


def graph(meld_or_fit: Meld | xr.DataTree) -> Figure:
    """Sub-models, the links between them, and how each enters stage two.

    A Meld shows the roles planned before any fit. A fit shows the ones that were used.
    """
    roles, links = (
        _of_fit(meld_or_fit) if isinstance(meld_or_fit, xr.DataTree) else _of_meld(meld_or_fit)
    )
    # Walking the graph keeps neighbours together, so a chain is drawn without crossings.
    network = nx.Graph((name, link) for link in links for name in link)
    order = list(nx.dfs_preorder_nodes(network, min(roles, key=network.degree)))
    names = [node for node in order if node in roles][:MOST_SUBMODELS]
    rows = {name: row for row, name in enumerate(names)}
    centres = {
        link: np.mean(held) for link in links if (held := [rows[m] for m in link if m in rows])
    }
    spread = max(len(names), len(centres))
    figure, (axes,) = canvas.panels(1, 0.7 + 0.62 * spread)
    figure.set_figwidth(9)
    left = dict(zip(names, _spaced(len(names), spread), strict=True))
    right = dict(
        zip(sorted(centres, key=centres.__getitem__), _spaced(len(centres), spread), strict=True)
    )
    drawn = {}
    for link, height in right.items():
        box = {"boxstyle": "round,pad=0.5,rounding_size=0.6", "facecolor": "#eeeeee"}
        axes.text(1.03, height, canvas.text(links[link], 28), va="center", bbox=box)
        for name in (name for name in link if name in left):
            words, number = _ROLES.get(roles[name], ("is sampled jointly", 3))
            look = canvas.style(number)
            look["linestyle"] = ["-", "--", "-.", ":"][number]
            (drawn[words],) = axes.plot([0, 1], [left[name], height], lw=1.8, **look)
    for name, height in left.items():
        box = {"boxstyle": "square,pad=0.5", "facecolor": "white"}
        axes.text(-0.03, height, canvas.text(name, 24), va="center", ha="right", bbox=box)
    more = f" ({len(names)} of {len(roles)})" * (len(names) < len(roles))
    axes.text(0, -0.75, f"Stage one: each alone{more}", ha="right", weight="bold")
    axes.text(1, -0.75, "Stage two: shared quantities", weight="bold")
    axes.set(xlim=(-0.9, 2.1), ylim=(spread - 0.5, -1))
    axes.set_axis_off()
    figure.legend(
        list(drawn.values()), list(drawn), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


type _Structure = tuple[Mapping[str, str], dict[tuple[str, ...], str]]


def _spaced(count: int, rows: int) -> list[float]:
    return [(place + 0.5) * rows / count - 0.5 for place in range(count)]


def _of_meld(meld: Meld) -> _Structure:
    # The planned roles are the same under every rule, and this one is never refused.
    roles = Plan.make(meld.structure, ProductOfExperts()).roles
    return roles, {link.submodels: link.label for link in meld.structure.links}


def _of_fit(fit: xr.DataTree) -> _Structure:
    own = source_draws(fit)
    stored = fit["stages"].to_dataset()["role"].to_series() if "stages" in fit.children else {}
    holders: dict[str, list[str]] = {}
    for name, columns in own.items():
        for column in columns:
            holders.setdefault(column, []).append(name)
    links: dict[tuple[str, ...], list[str]] = {}
    for column, names in holders.items():
        links.setdefault(tuple(names), []).append(column)
    labels = {
        link: ", ".join(columns[:3]) + f" and {len(columns) - 3} more" * (len(columns) > 3)
        for link, columns in links.items()
    }
    return {name: stored.get(name, "") for name in own}, labels
