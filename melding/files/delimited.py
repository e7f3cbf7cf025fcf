"""Parse delimited text, a block of lines at a time, into one table."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from statistics import mode

import numpy as np

from ..errors import SpecificationError
from .cells import SWAP_DECIMAL_MARK, Table, clean, to_number, written_as_integer
from .lines import numbered_lines
from .paths import describe

_SAMPLE_LINES = 50
_BLOCK_CELLS = 100_000
# Not a spreadsheet's #DIV/0! or ####, nor a first column named #.
_COMMENT = re.compile(r'"?#(?!N/A|[A-Z/0]+[!?]|#*[,;\t]+[^,;\s])')
_QUOTED_OR_BRACKETED = re.compile(r'"[^"]*"|\[[^]]*\]')
# 1,234 could have either meaning, so it is no evidence.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+(?:[eE][-+]?\d+)?$")

type Line = tuple[int, str]


@dataclass(frozen=True)
class TextFile:
    """What a first pass over a file finds."""

    path: Path
    names: list[str]
    delimiter: str
    decimal_comma: bool
    header_line: int
    n_rows: int
    comments: list[tuple[int, str]]  # each with the number of rows above it
    last_row_is_open: bool  # no line end follows it
    skip: int = 0  # leading rows that are not draws


def survey(path: Path) -> TextFile:
    """Find the header and the dialect, and count the rows."""
    sample: list[Line] = []
    comments, n_lines, last, last_comment = [], 0, "", None
    for number, line in numbered_lines(path):
        if _COMMENT.match(line):
            comments.append((n_lines, line[:200]))
            if not sample:
                last_comment = (number, line.lstrip("# "))
            continue
        n_lines, last = n_lines + 1, line
        if len(sample) < _SAMPLE_LINES:
            sample.append((number, line))
    if n_lines < 2:
        raise SpecificationError(
            f"{path}: the file holds no rows of draws. Check that the run or the export finished."
        )
    delimiter = _find_delimiter([line for _, line in sample[1:][-5:]])
    rows = [_split(path, line, delimiter) for line in sample]
    if last_comment and all(map(_is_number, rows[0])):  # numpy.savetxt comments its header out
        sample.insert(0, last_comment)
        rows.insert(0, _split(path, last_comment, delimiter))
        n_lines += 1
    header, names = _find_header(path, rows)
    return TextFile(
        path,
        names,
        delimiter,
        any(_DECIMAL_COMMA.match(cell.strip()) for row in rows[header + 1 :] for cell in row),
        sample[header][0],
        n_lines - header - 1,
        [(max(above - header - 1, 0), text) for above, text in comments],
        not last.endswith("\n"),
    )


def read_table(files: Sequence[TextFile]) -> Table:
    """Stack the rows of files that have the same columns, in any order."""
    first = files[0]
    for file in files[1:]:
        if sorted(file.names) != sorted(first.names):
            odd = sorted(set(file.names) ^ set(first.names))[:3]
            raise SpecificationError(
                f"{first.path} and {file.path} have different columns (only one has {odd}), so "
                "they are not chains of one fit. Give the files of one fit only."
            )
    source = describe([file.path for file in files])
    table = Table.allocate(source, first.names, [file.n_rows - file.skip for file in files])
    start = 0
    for file in files:
        columns = np.empty(len(file.names), int)
        columns[np.argsort(file.names, stable=True)] = np.argsort(first.names, stable=True)
        rows = islice(_rows(file), file.skip, file.n_rows)
        for block in batched(rows, max(_BLOCK_CELLS // len(columns), 20)):
            if not _fill_with_numbers(table, start, columns, file, block):
                _fill_cell_by_cell(table, start, columns, file, block)
            start += len(block)
    if start != len(table.values):
        raise SpecificationError(f"{source}: changed while being read. Wait for the run to end.")
    return table


def _rows(file: TextFile) -> Iterator[Line]:
    for number, line in numbered_lines(file.path):
        if number > file.header_line and not _COMMENT.match(line):
            yield number, line


def _find_delimiter(lines: list[str]) -> str:
    bare = [_QUOTED_OR_BRACKETED.sub("x", line) for line in lines]
    for delimiter in "\t;,| ":
        if 2 * sum(delimiter in line for line in bare) > len(bare):
            return delimiter
    return ","


def _split(path: Path, line: Line, delimiter: str) -> list[str]:
    number, text = line
    try:
        reader = csv.reader(
            [text.strip() if delimiter == " " else text], delimiter=delimiter, skipinitialspace=True
        )
        pieces = next(reader)
    except csv.Error as error:
        raise SpecificationError(
            f"{path}, line {number}: not a row of a table ({error}). Save the draws as CSV."
        ) from error
    if "[" not in text:
        return pieces
    cells: list[str] = []
    for piece in pieces:  # some writers leave Z[2,3] unquoted
        if cells and cells[-1].count("[") > cells[-1].count("]"):
            cells[-1] += delimiter + piece
        else:
            cells.append(piece)
    return cells


def _is_number(cell: str) -> bool:
    number = to_number(cell.replace(",", ""))
    return number is not None and not np.isnan(number)


def _are_numbered(rows: list[list[str]], column: int = 0) -> bool:
    """Strict, because a lone column with decimal commas also has a cell more than its header."""
    numbers = [int(row[column]) for row in rows if re.fullmatch(r"[0-9]{1,15}", row[column])]
    steps = set(np.diff(numbers))
    return len(numbers) == len(rows) and len(steps) == 1 and bool(min(steps) > 0)


def _find_header(path: Path, rows: list[list[str]]) -> tuple[int, list[str]]:
    """The header is the first row that names every column in use. Titles may lie above it."""
    width = mode(len(row) for row in rows[1:][-5:])
    body = [row for row in rows[1:][-5:] if len(row) == width]
    # The first column may hold row names, which have no heading.
    used = [j for j in range(min(1, width - 1), width) if any(row[j].strip() for row in body)]
    if len(used) > 2 and (numbered := [j for j in used if _are_numbered(body, j)]):
        used.remove(numbered[-1])  # so may a later one
    for index, row in enumerate(rows[:-1]):
        names = [clean(cell) for cell in row]
        if len(names) == width - 1 and _are_numbered(rows[index + 1 :]):  # R's write.table
            names.insert(0, "")
        while len(names) > width and not names[-1]:
            names.pop()
        if not used or len(names) <= used[-1] or not all(names[j] for j in used):
            continue
        if any(map(_is_number, names)):
            if len(names) == width > 2:
                break  # draws have begun
        else:
            return index, names
    raise SpecificationError(
        f"{path}: no row names all {width} columns (the first row has {len(rows[0])} cells). "
        "Put one row of names above the draws, with a name for each column, and write numbers "
        "with a decimal point."
    )


def _fill_with_numbers(
    table: Table, start: int, columns: np.ndarray, file: TextFile, block: Sequence[Line]
) -> bool:
    """The fast path. It declines any block that is not a full grid of numbers."""
    if table.labels or (file.decimal_comma and file.delimiter == ","):
        return False
    lines = [text.translate(SWAP_DECIMAL_MARK) if file.decimal_comma else text for _, text in block]
    delimiter = None if file.delimiter == " " else file.delimiter

    def load(dtype: type, usecols: list[int] | None = None) -> np.ndarray:
        return np.loadtxt(lines, dtype, None, delimiter, usecols=usecols, quotechar='"', ndmin=2)

    try:
        values = load(float)
    except ValueError:
        return False
    if values.shape != (len(block), len(columns)):
        return False
    rows = slice(start, start + len(block))
    table.values[rows, columns] = values
    if whole := np.flatnonzero((values == np.round(values)).all(axis=0)).tolist():
        table.is_integer[rows, columns[whole]] = written_as_integer(load(object, whole).astype(str))
    return True


def _fill_cell_by_cell(
    table: Table, start: int, columns: np.ndarray, file: TextFile, block: Sequence[Line]
) -> None:
    rows = [_split(file.path, line, file.delimiter) for line in block]
    width = len(columns)
    n_named = max(j for j, name in enumerate(file.names) if name) + 1
    for (number, _), row in zip(block, rows, strict=True):
        if len(row) < n_named or "".join(row[width:]).strip():
            raise SpecificationError(
                f"{file.path}, line {number}: {len(row)} cells under {width} column names. "
                "The file is cut short, or this line is not a draw. Remove the line or export "
                "the draws again."
            )
        row[:] = row[:width] + [""] * (width - len(row))

    def locate(row: int) -> str:
        return f"{file.path}, line {block[row][0]}"

    for column, cells in zip(columns.tolist(), zip(*rows, strict=True), strict=True):
        table.fill(start, column, cells, locate, file.decimal_comma)
