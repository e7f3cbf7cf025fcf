"""Check the data tables that the built-in sub-models take."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from melding import SpecificationError

# Counts beyond this are not exact as floats, and far above any real table.
LARGEST_COUNT = 10**12


def with_plain_headers(table: pd.DataFrame, what: str) -> pd.DataFrame:
    """Copy a table with its named index as columns, lower-case headers and no blank rows."""
    if not isinstance(table, pd.DataFrame):
        raise SpecificationError(
            f"{what} must be a pandas DataFrame, not {type(table).__name__}. "
            "Read a file with pandas.read_csv."
        )
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    table = table.reset_index(levels).reset_index(drop=True).dropna(how="all")
    return table.rename(columns=lambda header: str(header).strip().lower())


def read_counts(
    table: pd.DataFrame, what: str, keys: Mapping[str, Iterable | None], counts: Sequence[str]
) -> pd.DataFrame:
    """Return the ``counts`` columns as integers, with one row for each combination of ``keys``.

    A key maps to its labels, in the order wanted, or to None for the run of integers from the
    table's smallest to its largest. Other columns are ignored. ``what`` opens each message.
    """
    table = with_plain_headers(table, what)
    for column in (*keys, *counts):
        if (found := list(table.columns).count(column)) != 1:
            raise SpecificationError(
                f"{what} has {found or 'no'} columns named {column!r}; it needs one. "
                f"Its columns are {list(table.columns)}."
            )
    if table.empty:
        raise SpecificationError(f"{what} has no rows.")

    labels = {}
    for key, wanted in keys.items():
        if wanted is None or isinstance(wanted, range):
            table[key] = _whole_numbers(table[key], what)
        else:
            table[key] = table[key].astype(str).str.strip().str.lower()
        labels[key] = _run_of(table[key]) if wanted is None else list(wanted)
    for column in counts:
        table[column] = _whole_numbers(table[column], what)

    rows = pd.MultiIndex.from_frame(table[list(keys)])
    expected = pd.MultiIndex.from_product(list(labels.values()), names=list(keys))
    for fault, bad in (
        ("more than one row", rows[rows.duplicated()]),
        ("no row", expected.difference(rows, sort=False)),
        ("an unexpected row", rows.difference(expected, sort=False)),
    ):
        if len(bad):
            needs = " and ".join(f"{key} ({_span(values)})" for key, values in labels.items())
            raise SpecificationError(
                f"{what} has {fault} for {_row_name(keys, bad[0])}. Give one row for each {needs}."
            )
    return table[list(counts)].set_axis(rows).loc[expected]


def check_at_most(table: pd.DataFrame, what: str, part: str, whole: str) -> None:
    """Refuse a table from `read_counts` in which a part exceeds its whole."""
    if len(bad := table[table[part] > table[whole]]):
        raise SpecificationError(
            f"{what} has {part} = {bad[part].iloc[0]} above {whole} = {bad[whole].iloc[0]} for "
            f"{_row_name(table.index.names, bad.index[0])}. Check that they are not swapped."
        )


def _whole_numbers(column: pd.Series, what: str) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    valid = numbers.between(0, LARGEST_COUNT) & (numbers == np.floor(numbers))
    if not valid.all():
        row = valid.idxmin()
        found = "a missing value" if pd.isna(column[row]) else f"'{column[row]}'"
        raise SpecificationError(
            f"{what} has {found} in column {column.name!r}, data row {row + 1}. "
            f"Each entry must be a whole number, not negative, up to {LARGEST_COUNT:.0e}."
        )
    return numbers.astype("int64")


def _run_of(column: pd.Series) -> list[int]:
    # A longer run must have a gap within this length, so a mistyped year allocates nothing.
    return list(range(column.min(), min(column.max(), column.min() + len(column)) + 1))


def _span(labels: list) -> str:
    return ", ".join(labels) if isinstance(labels[0], str) else f"{labels[0]} to {labels[-1]}"


def _row_name(keys: Iterable, labels: tuple) -> str:
    return ", ".join(f"{key} {label}" for key, label in zip(keys, labels, strict=True))
