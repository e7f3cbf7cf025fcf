"""Rearrange a table in place, and lay a DataTree's variables over it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import batched
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from ..errors import SpecificationError
from .cells import Table
from .names import Variable, gather_arrays

_BLOCK_CELLS = 500_000
_MAX_ABSENT_VALUES = 250_000_000
_MAX_AXES = 30
_ARVIZ_NAMES = {
    "accept_stat": "acceptance_rate",
    "divergent": "diverging",
    "n_divergent": "diverging",
    "n_leapfrog": "n_steps",
    "stepsize": "step_size",
    "treedepth": "tree_depth",
}
_PLAIN_STATISTICS = {".log_weight": "log_weight", "diverging": "diverging"}
_TURING_STATISTICS = {
    "hamiltonian_energy": "energy",
    "numerical_error": "diverging",
    **{
        name: name
        for name in (
            *("lp", "n_steps", "is_accept", "acceptance_rate", "log_density", "tree_depth"),
            *("hamiltonian_energy_error", "max_hamiltonian_energy_error"),
            *("step_size", "nom_step_size", "logprior", "loglikelihood", "logjoint"),
        )
    },
}
_APPROXIMATE_STATISTICS = {"log_g", "log_q", "lp_approx"}


def assemble(
    table: Table,
    rows: np.ndarray,
    columns: Mapping[str, int],
    dots: bool | None = None,
    attrs: Mapping[str, str] | None = None,
) -> xr.DataTree:
    """Build the tree from the table's ``rows``, shaped (chain, draw). This uses the table up."""
    statistics = _sampler_columns(columns)
    own = {name: column for name, column in columns.items() if name not in statistics}
    if not own:
        raise SpecificationError(
            f"{table.source}: no column holds draws of a variable. Export the parameters too."
        )
    if dots is None and "lp__" in columns:
        dots = True
    variables = gather_arrays(table.source, own, dots)
    _check_variables(table.source, variables, rows.size)
    stats = [Variable(new, [], {(): columns[old]}) for old, new in statistics.items()]

    order = [v.columns[position] for v in variables + stats for position in sorted(v.columns)]
    is_integer = table.is_integer.all(axis=0)[order]
    matrix = _rearrange(table.values, rows.ravel(), order).reshape(*rows.shape, len(order))
    if table.file_of_row.any():
        check_chains_differ(table.source, [matrix[..., : len(own)]])

    arrays, start = [], 0
    for variable in variables + stats:
        span = slice(start, start + len(variable.columns))
        arrays.append(_array(variable, matrix[..., span], bool(is_integer[span].all())))
        start = span.stop
    posterior = _dataset(variables, arrays[: len(variables)]).assign_attrs(attrs or {})
    if _APPROXIMATE_STATISTICS & set(statistics.values()):
        posterior.attrs["method"] = "variational"
    groups = {"posterior": posterior}
    if stats:
        groups["sample_stats"] = sample_stats = _dataset(stats, arrays[len(variables) :])
        if "diverging" in sample_stats:
            sample_stats["diverging"] = sample_stats["diverging"] > 0
    return xr.DataTree.from_dict(groups)


def check_chains_differ(source: str, arrays: list[np.ndarray]) -> None:
    """Refuse a copied chain, which would pass for agreement and for twice the draws."""
    seen: dict[bytes, int] = {}
    step = max(arrays[0].shape[1] // 200, 1)
    for chain in range(len(arrays[0])):
        samples = [array[chain, ::step] for array in arrays]
        if not any((sample != sample[:1]).any() for sample in samples):
            continue  # constants agree by right
        twin = seen.setdefault(b"".join(sample.tobytes() for sample in samples), chain)
        if twin != chain and all(a[twin].tobytes() == a[chain].tobytes() for a in arrays):
            raise SpecificationError(
                f"{source}: chains {twin + 1} and {chain + 1} hold the same draws, so one is a "
                "copy or they share a seed. Leave one out."
            )


def _sampler_columns(columns: Mapping[str, int]) -> dict[str, str]:
    """Map the sampler's own columns to their names in ``sample_stats``."""
    known = _PLAIN_STATISTICS | (_TURING_STATISTICS if "hamiltonian_energy" in columns else {})
    found = {}
    for name in columns:
        lower = name.lower()
        if lower in known:
            found[name] = known[lower]
        elif lower.endswith("__") and (stem := lower[:-2]).isidentifier():
            found[name] = name if stem in ("chain", "draw") else _ARVIZ_NAMES.get(stem, stem)
    return found


def _dims(variable: Variable) -> list[str]:
    return [f"{variable.name}_dim_{axis}" for axis in range(len(variable.axes))]


def _check_variables(source: str, variables: list[Variable], n_draws: int) -> None:
    dims = {"chain", "draw"}.union(*map(_dims, variables))
    n_absent = 0
    for variable in variables:
        if variable.name in dims:
            raise SpecificationError(
                f"{source}: the variable {variable.name!r} has the name of an axis. If it numbers "
                "chains or draws, give every row a whole number; otherwise rename it."
            )
        n_absent += (prod(variable.shape) - len(variable.columns)) * n_draws
        if n_absent > _MAX_ABSENT_VALUES or len(variable.axes) > _MAX_AXES:
            raise SpecificationError(
                f"{source}: the indices of {variable.name!r} imply an array of shape "
                f"{variable.shape}, too large for its {len(variable.columns)} columns. "
                "If they are identifiers, put a letter before each, as in x[id1234]."
            )


def _rearrange(values: np.ndarray, rows: np.ndarray, columns: list[int]) -> np.ndarray:
    """``values[rows][:, columns]``, in the memory of ``values``."""
    n_rows, n_columns = len(rows), len(columns)
    step = max(_BLOCK_CELLS // values.shape[1], 1)
    for start in range(0, len(values), step):
        block = values[start : start + step]
        block[:, :n_columns] = block[:, columns]
    if not np.array_equal(rows, np.arange(n_rows)):
        for batch in batched(range(n_columns), max(_BLOCK_CELLS // n_rows, 1)):
            span = slice(batch[0], batch[-1] + 1)
            values[:n_rows, span] = values[rows, span]
    return values[:n_rows, :n_columns]


def _array(variable: Variable, block: np.ndarray, is_integer: bool) -> np.ndarray:
    shape = (*block.shape[:2], *variable.shape)
    if block.shape[2] < prod(variable.shape):
        padded = np.full(shape, np.nan)
        padded[:, :, *np.transpose(sorted(variable.columns))] = block
        return padded
    if is_integer:
        integers = block.view(np.int64)
        step = max(_BLOCK_CELLS // block[:, 0].size, 1)
        for start in range(0, block.shape[1], step):
            draws = slice(start, start + step)
            integers[:, draws] = block[:, draws].astype(np.int64)
        block = integers
    return block.reshape(shape)


def _dataset(variables: list[Variable], arrays: list[np.ndarray]) -> xr.Dataset:
    n_chains, n_draws = arrays[0].shape[:2]
    coords: dict[str, Any] = {"chain": np.arange(n_chains), "draw": np.arange(n_draws)}
    data = {}
    for variable, array in zip(variables, arrays, strict=True):
        coords |= dict(zip(_dims(variable), map(np.array, variable.axes), strict=True))
        data[variable.name] = (["chain", "draw", *_dims(variable)], array)
    return xr.Dataset(data, coords)
