"""Read netCDF files and Zarr stores, as ArviZ and xarray write them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..errors import SpecificationError
from .assemble import check_chains_differ
from .paths import Kind, describe

_PER_DRAW_GROUPS = ("posterior", "sample_stats", "log_likelihood", "posterior_predictive")
# A store names its own decoders, and one that Zarr knows is pickle, which runs code.
_SAFE_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "adler32", "crc32", "crc32c"),
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8", "vlen-bytes", "fletcher32"),
    *("shuffle", "delta", "bitround", "quantize", "fixedscaleoffset", "packbits"),
}


def read_stores(files: Mapping[Path, Kind]) -> xr.DataTree:
    source = describe(list(files))
    try:
        with ExitStack() as stack:
            fits = [
                _groups(path, stack.enter_context(_open(path, kind)))
                for path, kind in files.items()
            ]
            groups = fits[0] if len(fits) == 1 else _join_chains(source, fits)
            return xr.DataTree.from_dict({name: group.load() for name, group in groups.items()})
    except (SpecificationError, MemoryError):
        raise
    except Exception as error:  # HDF5, Zarr and their codecs each have their own
        raise SpecificationError(
            f"{source}: damaged, or not written by ArviZ or xarray ({error}). "
            "Save the fit again with to_netcdf."
        ) from error


def _open(path: Path, kind: Kind) -> xr.DataTree:
    if kind == Kind.ZARR:
        _check_codecs(path)
        return xr.open_datatree(path, engine="zarr", consolidated=False, cache=False)
    with path.open("rb") as file:
        is_classic = file.read(3) == b"CDF"
    if is_classic:
        return xr.DataTree(xr.load_dataset(path, engine="scipy"))
    return xr.open_datatree(path, engine="h5netcdf", cache=False)


def _check_codecs(path: Path) -> None:
    for folder, _, names in path.walk(follow_symlinks=True):
        for name in {"zarr.json", ".zarray", ".zmetadata"}.intersection(names):
            metadata = json.loads((folder / name).read_bytes())
            if unknown := set(_codec_names(metadata)) - _SAFE_CODECS:
                raise SpecificationError(
                    f"{folder}: stored with the codec {min(unknown)!r}, which could run code "
                    "from the file. If you trust it, open it yourself and save it as netCDF."
                )


def _codec_names(metadata: Any, is_codec: bool = False) -> Iterator[str]:
    if isinstance(metadata, str) and is_codec:
        yield metadata.removeprefix("numcodecs.")
    elif isinstance(metadata, list):
        for entry in metadata:
            yield from _codec_names(entry, is_codec)
    elif isinstance(metadata, dict):
        for key, entry in metadata.items():
            holds_codecs = key in ("filters", "compressor", "codecs", "index_codecs")
            yield from _codec_names(entry, holds_codecs or (is_codec and key in ("id", "name")))


def _groups(path: Path, tree: xr.DataTree) -> dict[str, xr.Dataset]:
    groups = {name.strip("/") or "/": group for name, group in tree.to_dict().items()}
    if not tree.children and tree.data_vars:
        groups = {"posterior": groups["/"]}
    if not groups.keys() & {"posterior", "prior"}:
        raise SpecificationError(
            f"{path}: there is no posterior or prior group, only {sorted(tree.children)}. "
            "Save the fit after sampling."
        )
    for name in groups.keys() & {"posterior", "prior"}:
        if not {"chain", "draw"} <= set(groups[name].dims):
            raise SpecificationError(
                f"{path}: the {name} has dimensions {list(groups[name].dims)}, without both "
                "'chain' and 'draw'. Rename or unstack them and save it again."
            )
        groups[name] = groups[name].transpose("chain", "draw", ...)
    return groups


def _join_chains(source: str, fits: list[dict[str, xr.Dataset]]) -> dict[str, xr.Dataset]:
    """Stack the groups that go draw by draw with the posterior. The rest are the first file's."""
    groups = dict(fits[0])
    main = "posterior" if "posterior" in groups else "prior"
    for name in ("observed_data", "constant_data"):
        held = [fit[name] for fit in fits if name in fit]
        if not all(group.equals(held[0]) for group in held[1:]):
            raise SpecificationError(
                f"{source}: the {name} groups differ, so these are not chains of one fit. "
                "Make a sub-model of each."
            )
    for name in _PER_DRAW_GROUPS if main == "posterior" else (main,):
        if any(name in fit for fit in fits):
            groups[name] = _stack(source, name, [fit.get(name, xr.Dataset()) for fit in fits])
    draws = [array.values for array in groups[main].values() if array.dims[:2] == ("chain", "draw")]
    check_chains_differ(source, draws)
    return groups


def _stack(source: str, name: str, parts: list[xr.Dataset]) -> xr.Dataset:
    def layout(part: xr.Dataset) -> tuple[object, ...]:
        return (
            {key: array.dims for key, array in part.data_vars.items()},
            {dim: size for dim, size in part.sizes.items() if dim != "chain"},
            {
                dim: list(index)
                for dim, index in part.indexes.items()
                if dim not in ("chain", "draw")
            },
            part.attrs.get("method"),
        )

    first = parts[0]
    if any(layout(part) != layout(first) for part in parts[1:]):
        raise SpecificationError(
            f"{source}: the {name} groups differ in their variables, labels, method or number of "
            "draws, so these are not chains of one fit. Give the files of one fit only."
        )
    ends = np.cumsum([part.sizes["chain"] for part in parts])
    stacked = first.drop_dims("chain").assign_coords(chain=np.arange(ends[-1]))
    for key, array in first.data_vars.items():
        if "chain" in array.dims:
            # xarray.concat would hold every file and the result at once.
            dims = ("chain", *(dim for dim in array.dims if dim != "chain"))
            dtype = np.result_type(*(part[key].dtype for part in parts))
            values = np.empty((ends[-1], *(first.sizes[dim] for dim in dims[1:])), dtype)
            for part, end in zip(parts, ends, strict=True):
                values[end - part.sizes["chain"] : end] = part[key].transpose(*dims).values
            stacked[key] = (dims, values, array.attrs)
    return stacked
