"""Draws as users hold them, turned into one xarray Dataset and then into named arrays."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from melding.errors import SpecificationError
from melding.files import read_draws, table_to_draws
from melding.quantities import Layout
from melding.sources.base import Variables


def load_group(submodel: str, draws: Any, *groups: str) -> tuple[xr.DataTree, xr.Dataset]:
    """The whole tree, and the first of the groups that it has. Arrays are not copied."""
    tree = _as_tree(submodel, draws)
    for group in groups:
        if group in tree.children:
            dataset = tree[group].to_dataset()
            break
    else:
        dataset = tree.to_dataset()
    if "draw" in dataset.dims and "chain" not in dataset.dims:
        dataset = dataset.expand_dims("chain")
    names = [name for name, data in dataset.items() if {"chain", "draw"} <= set(data.dims)]
    if not names or not dataset.sizes["draw"]:
        raise SpecificationError(
            f"Sub-model {submodel!r}: found no {groups[0]} draws among the groups "
            f"{list(tree.children)}. Give variables with 'chain' and 'draw' dimensions."
        )
    return tree, dataset[names].transpose("chain", "draw", ...)


def _as_tree(submodel: str, draws: Any) -> xr.DataTree:
    if isinstance(draws, xr.DataTree):
        return draws
    if isinstance(draws, xr.Dataset):
        return xr.DataTree(draws)
    if isinstance(draws, pd.DataFrame):
        return table_to_draws(draws)
    if isinstance(draws, Mapping):
        return xr.DataTree(_from_arrays(submodel, draws))
    paths = draws if isinstance(draws, list | tuple) else [draws]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return read_draws(draws)
    raise SpecificationError(
        f"Sub-model {submodel!r}: cannot take draws from a {type(draws).__name__}. Give a "
        "DataTree, a path, or a mapping of names to arrays shaped (chain, draw, ...)."
    )


def _from_arrays(submodel: str, arrays: Mapping[str, Any]) -> xr.Dataset:
    data = {}
    for name, values in arrays.items():
        if not isinstance(values, xr.DataArray):
            values = np.atleast_2d(values)
            axes = [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)]
            values = xr.DataArray(values, dims=["chain", "draw", *axes])
        data[name] = values
    shapes = {name: (v.sizes.get("chain", 1), v.sizes.get("draw", 0)) for name, v in data.items()}
    if len(set(shapes.values())) > 1 or any(
        chains > 8 * draws for chains, draws in shapes.values()
    ):
        raise SpecificationError(
            f"Sub-model {submodel!r}: the arrays have (chain, draw) shapes {shapes}. Give every "
            "array the same two leading axes; for one chain, use values[None]."
        )
    return xr.Dataset(data)


def named_variables(dataset: xr.Dataset, like: Mapping[str, Layout] | None = None) -> Variables:
    """Each variable with its chains end to end, and its labels in the order of ``like``."""
    variables: Variables = {}
    for key, data in dataset.items():
        name, dims = str(key), tuple(map(str, data.dims[2:]))
        wanted = (like or {}).get(name)
        if wanted is not None and len(wanted.shape) == len(dims):
            if set(wanted.dims) == set(dims):
                dims = tuple(map(str, wanted.dims))
                data = data.transpose("chain", "draw", *dims)
            for axis, dim in enumerate(dims):
                labels = wanted.labels(axis)
                if labels and dim in data.indexes and set(labels) == set(data.indexes[dim]):
                    data = data.sel({dim: labels})
        coords = {dim: list(data.indexes[dim]) for dim in dims if dim in data.indexes}
        values = data.values.reshape(data.shape[0] * data.shape[1], *data.shape[2:])
        variables[name] = Layout(data.shape[2:], dims, coords), values
    return variables
