"""What the plots have in common: panels, colours, and names that stay text."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MOST_PANELS = 12
MOST_NAMED = 14  # lines in one panel that can still be told apart
MELD, FAINT, ALARM = "black", "#9a9a9a", "#c0392b"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c00"]
_DASHES = ["-", "--", ":", "-."]


def text(name: object, width: int = 36) -> str:
    """A name that Matplotlib will show as it is, and not read as mathematics."""
    printable = "".join(c if c.isprintable() else " " for c in str(name))
    return textwrap.fill(printable, width, max_lines=3, placeholder="…").replace("$", r"\$")


def style(number: int) -> dict[str, Any]:
    cycle, place = divmod(number, len(_COLOURS))
    return {"color": _COLOURS[place], "linestyle": _DASHES[cycle % len(_DASHES)]}


def submodel_style(label: str, number: int, crowded: bool) -> tuple[str, dict[str, Any]]:
    """A label and a look. Too many sub-models to tell apart are all drawn faintly."""
    if crowded:
        return "each sub-model", {"color": FAINT, "linestyle": "-", "lw": 0.7}
    return label, style(number)


def pool_style(number: int) -> dict[str, Any]:
    cycle, place = divmod(number, len(_DASHES))
    return {"color": [MELD, FAINT][cycle % 2], "linestyle": _DASHES[place], "lw": 2}


def panels(
    count: int, height: float = 2.7, *, total: int = 0, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A grid of ``count`` panels, which says so if they are only the first of ``total``."""
    columns = min(count, 2 if count == 4 else 3)
    rows = math.ceil(count / columns)
    size = 3.4 + 2.6 * columns, 0.3 + height * rows
    figure, grid = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    for spare in grid.flat[count:]:
        spare.remove()
    if total > count:
        figure.suptitle(f"The first {count} of {total}. Choose others with var_names.", fontsize=10)
    return figure, list(grid.flat[:count])


def legend(figure: Figure, entries: Iterable[tuple[object, Any]]) -> None:
    """One legend for all the panels, from pairs of a name and what was drawn for it."""
    named = dict(entries)
    labels = [text(name, 26) for name in named]
    figure.legend(list(named.values()), labels, loc="outside right center", frameon=False)


def footnote(figure: Figure, note: str) -> None:
    width = int(14 * figure.get_figwidth())
    figure.supxlabel(textwrap.fill(note, width), fontsize=9, color="dimgrey")
