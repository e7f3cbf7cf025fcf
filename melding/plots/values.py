"""The draws to plot, by element name, from what a fit stores."""

from collections.abc import Iterable, Sequence

import numpy as np
import xarray as xr

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.quantities import unknown_name
from melding.sources.datasets import load_group, named_variables

type Names = str | Sequence[str] | None


def elements(fit: xr.DataTree) -> dict[str, Array]:
    """The draws of each number in the posterior, labelled as in ``summary``."""
    found: dict[str, Array] = {}
    for name, (layout, values) in named_variables(load_group("fit", fit, "posterior")[1]).items():
        if values.dtype.kind in "fiub" and layout.size:
            columns = values.reshape(len(values), -1).T
            found |= zip(layout.element_names(name), columns, strict=True)
    return found


def source_draws(fit: xr.DataTree) -> dict[str, dict[str, Array]]:
    """Each sub-model's own posterior draws of each element that it shares."""
    if "stage_one" not in fit.children:
        raise SpecificationError("This fit has no stage_one group. Give a fit from Meld.sample.")
    stored = fit["stage_one"].to_dataset()
    found: dict[str, dict[str, Array]] = {}
    entries = stored["submodel"].values, stored["column"].values, stored["value"].values.T
    for submodel, column, values in zip(*entries, strict=True):
        found.setdefault(str(submodel), {})[str(column)] = values
    return found


def chosen(available: Iterable[str], var_names: Names) -> list[str]:
    """The elements that the names stand for; by default, the shared ones."""
    available = list(dict.fromkeys(available))
    if var_names is None or not len(var_names):
        return [name for name in available if "::" not in name] or available
    found = []
    for name in [var_names] if isinstance(var_names, str) else var_names:
        own = [each for each in available if each == name or each.startswith(f"{name}[")]
        if not own:
            raise unknown_name("There is nothing to plot called", name, available)
        found += own
    return list(dict.fromkeys(found))


def grid_along(graph: Graph, column: int, low: float, high: float, count: int) -> Array:
    """Evenly spaced values that the column can take, from a little below to a little above."""
    margin = 0.05 * (high - low) or 1.0
    low = max(low - margin, graph.support.lower[column])
    high = min(high + margin, graph.support.upper[column])
    if graph.support.integer[column]:
        return np.arange(np.ceil(low), high + 1e-9, np.ceil((high - low) / count))
    return low + (np.arange(count) + 0.5) * (high - low) / count
