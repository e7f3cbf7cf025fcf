"""Read CODA, the output of JAGS and BUGS: an index of variables, and a file for each chain."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import islice
from pathlib import Path

import numpy as np
import xarray as xr

from ..errors import SpecificationError
from .assemble import assemble
from .cells import Table, clean, to_number, written_as_integer
from .lines import numbered_lines
from .paths import CODA_INDEX_LINE, Kind, describe, in_natural_order


def read_coda(files: Mapping[Path, Kind]) -> xr.DataTree:
    index, chains = _pair_up(files)
    names, lengths = _read_index(index)
    for path in chains:
        if (n_lines := sum(1 for _ in numbered_lines(path))) != sum(lengths):
            raise SpecificationError(
                f"{path}: {index} promises {sum(lengths)} lines but this chain has {n_lines}, so "
                "it is cut short or from another run. Write the CODA files again."
            )
    # Monitors may start at different times or thin differently. Only joint draws are of use.
    blocks = _blocks(chains[0], lengths if len(set(lengths)) > 1 else lengths[:1])
    common = reduce(np.intersect1d, (iterations for iterations, _, _ in blocks))
    table = Table.allocate(describe(chains), names, [len(common)] * len(chains))
    rows = np.arange(len(table.values)).reshape(len(chains), len(common))
    for path, chain_rows in zip(chains, rows, strict=True):
        for column, (iterations, values, is_integer) in enumerate(_blocks(path, lengths)):
            keep = np.isin(iterations, common)
            if len(common) < 2 or keep.sum() != len(common):
                raise SpecificationError(
                    f"{path}: {names[column]!r} has too few iterations in common with the other "
                    "variables and chains. Monitor all over the same iterations of one run."
                )
            table.values[chain_rows, column] = values[keep]
            if is_integer:
                table.is_integer[chain_rows, column] = True
    return assemble(table, rows, {name: j for j, name in enumerate(names)}, dots=False)


def _pair_up(files: Mapping[Path, Kind]) -> tuple[Path, list[Path]]:
    """Look beside the given files for whichever half is missing."""
    indexes = [path for path, kind in files.items() if kind == Kind.CODA_INDEX]
    chains = [path for path, kind in files.items() if kind == Kind.CODA_CHAIN]
    if not chains:
        chains = _siblings(indexes[0], "index", r"(?:chain)?\d+")
    elif not indexes:
        indexes = _siblings(chains[0], r"(?:chain)?\d+(?=\.\w+$)", "index")
    if len(indexes) != 1 or not chains:
        raise SpecificationError(
            f"{describe(list(files))}: CODA output needs one index file and its chain files, but "
            f"these make {len(indexes)} and {len(chains)}. List the index and the chains of one "
            "run. If this is a table, put a row of names above it."
        )
    return indexes[0], chains


def _siblings(path: Path, own_part: str, their_part: str) -> list[Path]:
    parts = re.split(own_part, path.name, flags=re.I)
    pattern = re.compile(their_part.join(map(re.escape, parts)), re.I)
    others = (other for other in path.parent.iterdir() if other != path)
    return in_natural_order(other for other in others if pattern.fullmatch(other.name))


def _read_index(path: Path) -> tuple[list[str], list[int]]:
    names, lengths, end = [], [], 0
    for number, line in numbered_lines(path):
        match = CODA_INDEX_LINE.match(line)
        if not match or int(match[2]) != end + 1 or int(match[3]) <= end:
            raise SpecificationError(
                f"{path}, line {number}: expected a name, then {end + 1}, then the variable's "
                "last line in each chain file. Write the CODA files again."
            )
        names.append(clean(match[1].strip('"')))
        lengths.append(int(match[3]) - end)
        end = int(match[3])
    if not names:
        raise SpecificationError(f"{path}: the index is empty. Write the CODA files again.")
    return names, lengths


def _blocks(path: Path, lengths: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
    """Yield each variable's iterations and values, and whether they are written as integers."""
    lines = numbered_lines(path)
    for length in lengths:
        block = list(islice(lines, length))
        text = [line for _, line in block]
        try:
            pairs = np.loadtxt(text, comments=None, ndmin=2).reshape(length, 2)
        except ValueError:
            pairs = np.array([_pair(path, number, line) for number, line in block])
        iterations, values = pairs.T
        if not (iterations[1:] > iterations[:-1]).all():
            raise SpecificationError(
                f"{path}: the iterations on lines {block[0][0]} to {block[-1][0]} do not rise, so "
                "the index does not describe this chain. Give the files of one run only."
            )
        is_integer = np.array_equal(values, np.round(values)) and bool(
            written_as_integer(np.array([line.split()[1] for line in text])).all()
        )
        yield iterations, values, is_integer


def _pair(path: Path, number: int, line: str) -> list[float | None]:
    pair = [to_number(cell) for cell in line.split()]
    if len(pair) != 2 or None in pair:
        raise SpecificationError(
            f"{path}, line {number}: {line.strip()[:40]!r} is not an iteration and a value. "
            "Write the CODA files again."
        )
    return pair
