"""One self-contained page about a meld's fits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jinja2
import xarray as xr

from melding import plots
from melding.diagnosis import diagnose
from melding.errors import SpecificationError
from melding.report.images import embedded
from melding.results import summary

if TYPE_CHECKING:
    from melding.meld import Meld

MOST_ROWS = 300


def to_html(fits: xr.DataTree | Mapping[str, xr.DataTree], *, title: str = "Melded fit") -> str:
    """A report on a fit, or on a mapping from labels to fits. It loads nothing from elsewhere."""
    fits = {"melded": fits} if isinstance(fits, xr.DataTree) else fits
    sections = [_section(label, fit) for label, fit in fits.items()]
    accepted = {label: fit for label, fit in fits.items() if "refused" not in fit.attrs}
    first = next(iter((accepted or fits).values()))
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        sections=sections,
        attrs=first.attrs,
        graph=embedded(plots.graph, first),
        forest=len(accepted) > 1 and embedded(plots.forest, accepted),
    )


def meld_html(meld: Meld) -> str:
    """A Meld as a notebook shows it. Nothing is fitted."""
    try:
        plan = str(meld.plan())
    except SpecificationError as error:
        plan = str(error)
    return _TEMPLATES.get_template("meld.html").render(
        meld=meld, graph=embedded(plots.graph, meld), plan=plan
    )


def _section(label: str, fit: xr.DataTree) -> dict[str, Any]:
    diagnosis, table = diagnose(fit), summary(fit)
    own = table.index.str.contains("::", regex=False)
    return {
        "label": label,
        "attrs": fit.attrs,
        "diagnosis": diagnosis,
        "shared": table[~own],
        "own": table[own],
        "sources": embedded(plots.sources, fit),
    }


def _rounded(value: float, sd: float) -> str:
    """To the third digit of the sd, so that a narrow posterior far from 0 keeps its detail."""
    if not (math.isfinite(value) and 0 < sd < math.inf):
        return f"{value:.4g}"
    decimals = 2 - math.floor(math.log10(sd))
    if -6 <= decimals <= 8:
        return f"{value:z,.{max(decimals, 0)}f}"
    return f"{value:.{3 + max(0, math.ceil(math.log10(abs(value) / sd or 1)))}g}"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("melding.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["rounded"] = _rounded
_TEMPLATES.globals["most_rows"] = MOST_ROWS
