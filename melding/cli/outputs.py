"""The netCDF and CSV files of a run."""

import csv
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from melding.plots.values import elements
from melding.results import summary


def write_fits(folder: Path, fits: Mapping[str, xr.DataTree]) -> None:
    """A refused fit is kept for diagnosis only, so none of its numbers reach a table."""
    for stem, fit in zip(file_stems(fits), fits.values(), strict=True):
        if "refused" in fit.attrs:
            fit.to_netcdf(folder / f"refused-{stem}.nc")
        else:
            fit.to_netcdf(folder / f"fit-{stem}.nc")
            write_table(folder / f"draws-{stem}.csv", _draws(fit))
    if accepted := {label: fit for label, fit in fits.items() if "refused" not in fit.attrs}:
        table = summary(accepted).rename_axis(["pooling", "variable"])
        write_table(folder / "summary.csv", table.reset_index())


def file_stems(labels: Iterable[str]) -> list[str]:
    """Names that are safe, and distinct, on any file system."""
    stems: list[str] = []
    for label in labels:
        stem = re.sub(r"[^a-z0-9_]+", "-", label.lower()).strip("-")[:60] or "pooling"
        while stem in stems:
            stem += f"-{len(stems) + 1}"
        stems.append(stem)
    return stems


def write_table(path: Path, table: pd.DataFrame) -> None:
    texts = table.select_dtypes(exclude=["number", "bool"])
    table = table.assign(**{name: texts[name].map(as_text) for name in texts})
    table.rename(columns=as_text).to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)


def as_text(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from taking text for a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _draws(fit: xr.DataTree) -> pd.DataFrame:
    """A row for each draw, as R's posterior package lays them out."""
    sizes = fit["posterior"].sizes
    chain, iteration = np.indices((sizes["chain"], sizes["draw"])).reshape(2, -1) + 1
    place = {".chain": chain, ".iteration": iteration, ".draw": np.arange(len(chain)) + 1}
    return pd.DataFrame(place | elements(fit))
