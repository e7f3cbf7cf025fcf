"""The weights of draws, as given or as stored beside them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.sources.base import Draws


def weighted(
    submodel: str, draws: Draws, tree: xr.DataTree, shape: tuple[int, ...], weights: Any = None
) -> Draws:
    """``shape`` is (chain, draw)."""
    if weights is None:
        if "sample_stats" not in tree.children or "log_weight" not in tree["sample_stats"]:
            return draws
        logs = tree["sample_stats"].to_dataset()["log_weight"]
        weights = np.exp(logs - logs.max())
    if isinstance(weights, xr.DataArray) and set(weights.dims) == {"chain", "draw"}:
        weights = weights.transpose("chain", "draw")
    return replace(draws, log_weight=_logs(submodel, weights, shape))


def with_weight_column(submodel: str, table: pd.DataFrame, weights: Any) -> pd.DataFrame:
    """A table's rows get sorted by chain, so its weights must travel with them."""
    return table.assign(**{".log_weight": _logs(submodel, weights, (1, len(table)))})


def _logs(submodel: str, weights: Any, shape: tuple[int, ...]) -> Array:
    weights = np.asarray(weights, float)
    valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
    if weights.shape not in (shape, (shape[0] * shape[1],)) or not valid:
        raise SpecificationError(
            f"Sub-model {submodel!r}: the weights must be finite numbers, one for each draw, "
            f"shaped {shape}, none negative and not all zero. Take the exponential of log weights."
        )
    with np.errstate(divide="ignore"):
        return np.log(weights).ravel()
