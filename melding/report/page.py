"""One self-contained page about a meld's fits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd
import xarray as xr

from melding import plots
from melding.assess.conflict import LEVEL
from melding.diagnosis import diagnose, disagreement
from melding.errors import SpecificationError
from melding.plots.estimates import estimated
from melding.pooling import PoolingRule
from melding.report.images import embedded
from melding.results import summary

if TYPE_CHECKING:
    from melding.assess.sweep import Sweep
    from melding.meld import Meld

MOST_ROWS = 300


def to_html(
    fits: xr.DataTree | Mapping[str, xr.DataTree],
    meld: Meld | None = None,
    *,
    poolings: Mapping[str, PoolingRule] | None = None,
    conflict: pd.DataFrame | None = None,
    sweep: Sweep | None = None,
    shortcuts: Mapping[str, xr.DataTree] | None = None,
    title: str = "Melded fit",
    notes: Sequence[str] = (),
) -> str:
    """A report on a fit, or on a mapping from labels to fits. It loads nothing from elsewhere.

    With ``meld``, it also shows the estimated densities, and the priors with their pool under
    ``poolings``. ``conflict``, ``sweep`` and ``shortcuts`` take the results of those methods.
    """
    fits = {"melded": fits} if isinstance(fits, xr.DataTree) else fits
    if not fits:
        raise SpecificationError("A report needs a fit, or a mapping from your labels to fits.")
    sections = [_section(label, fit, meld) for label, fit in fits.items()]
    accepted = {label: fit for label, fit in fits.items() if "refused" not in fit.attrs}
    first = next(iter((accepted or fits).values()))
    compared = accepted | {f"{name} shortcut": fit for name, fit in (shortcuts or {}).items()}
    images = {"graph": embedded(plots.graph, first)}
    if len(compared) > 1:
        images["forest"] = embedded(plots.forest, compared)
    if meld is not None:
        options = {"poolings": poolings, "random_seed": int(first.attrs["random_seed"])}
        images["priors"] = embedded(plots.priors, meld, **options)
        if len(names := meld.structure.column_names) > 1:
            images["contours"] = embedded(plots.prior_contours, meld, *names[:2], **options)
    if conflict is not None:
        images["conflict"] = embedded(plots.conflict, conflict)
    if sweep is not None:
        images["sweep"] = embedded(plots.sweep, sweep)
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        notes=notes,
        sections=sections,
        attrs=first.attrs,
        images=images,
        conflict=conflict,
        doubtful_priors=[] if conflict is None else _doubtful_priors(conflict),
        disagreement=conflict is not None and disagreement(conflict),
    )


def _doubtful_priors(conflict: pd.DataFrame) -> list[str]:
    return list(conflict.index[conflict["prior_p_value"] < LEVEL / len(conflict)])


def meld_html(meld: Meld) -> str:
    """A Meld as a notebook shows it. Nothing is fitted."""
    try:
        plan = str(meld.plan())
    except SpecificationError as error:
        plan = str(error)
    return _TEMPLATES.get_template("meld.html").render(
        meld=meld, graph=embedded(plots.graph, meld), plan=plan
    )


def _section(label: str, fit: xr.DataTree, meld: Meld | None) -> dict[str, Any]:
    diagnosis, table = diagnose(fit), summary(fit)
    own = table.index.str.contains("::", regex=False)
    return {
        "label": label,
        "attrs": fit.attrs,
        "diagnosis": diagnosis,
        "shared": table[~own],
        "own": table[own],
        "sources": embedded(plots.sources, fit),
        "marginals": meld and estimated(fit) and embedded(plots.marginals, meld, fit),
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
