"""Send each kind of file to its reader."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike

import xarray as xr

from ..errors import SpecificationError
from .coda import read_coda
from .delimited import read_table, survey
from .paths import Kind, describe, find_files
from .stan import read_stan
from .stores import read_stores
from .tables import arrange


def read_draws(path_or_paths: str | PathLike[str] | Iterable[str | PathLike[str]]) -> xr.DataTree:
    """Read the draws of one fit into memory, without warm-up.

    Parameters
    ----------
    path_or_paths
        A file, a folder, a glob pattern, or a list of these. Files may be netCDF, Zarr, Stan
        CSV, CODA, or tables in delimited text or ``.xlsx``. Several files are further chains.

    Returns
    -------
    xarray.DataTree
        Variables in ``posterior`` are shaped (chain, draw, ...), and the sampler's own columns
        are in ``sample_stats``. ``posterior.attrs["method"]`` is ``"variational"`` for
        approximate draws. Convergence is not judged here.

    Raises
    ------
    SpecificationError
        If the files are not the complete draws of one fit.
    """
    try:
        files = find_files(path_or_paths)
        paths, kinds = list(files), set(files.values())
        if kinds <= {Kind.NETCDF, Kind.ZARR}:
            return read_stores(files)
        if kinds <= {Kind.CODA_INDEX, Kind.CODA_CHAIN}:
            return read_coda(files)
        if kinds == {Kind.STAN}:
            return read_stan(paths)
        if kinds == {Kind.TABLE}:
            return arrange(read_table([survey(path) for path in paths]))
    except OSError as error:
        raise SpecificationError(
            f"{error.filename or path_or_paths}: cannot be opened ({error.strerror or error}). "
            "Check the path and its permissions."
        ) from error
    raise SpecificationError(
        f"{describe(paths)}: these files are of different kinds "
        f"({', '.join(sorted(kinds))}). Give the files of one fit only."
    )
