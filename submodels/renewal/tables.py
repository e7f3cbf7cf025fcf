"""Turn dated pandas data into checked rows of whole days."""

from __future__ import annotations

import datetime
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from melding import SpecificationError

Covers = Literal["day", "week_ending", "week_starting", "since_previous"]
type Table = pd.Series | pd.DataFrame

_EPOCH = datetime.date(1970, 1, 1)
_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)([T ][\d:.]+(Z|[+-][\d:]+)?)?")


def label(days: Any, dated: bool) -> np.ndarray:
    """Day numbers as the user wrote them: dates, or the numbers themselves."""
    return np.asarray(days).astype("datetime64[D]") if dated else np.asarray(days)


def day_number(value: Any, where: str) -> tuple[int, bool]:
    """The day of one date or day number, and whether it was a date."""
    if pd.isna(value):
        raise SpecificationError(f"{where} has no date. Fill it in or drop the row.")
    if isinstance(value, str) and (match := _YEAR_FIRST.fullmatch(value.strip())):
        try:
            value = datetime.date(*map(int, match.group(1, 2, 3)))
        except ValueError as error:
            raise SpecificationError(f"{where}: {value!r} is not a date ({error}).") from None
    if isinstance(value, datetime.date | np.datetime64):
        return (pd.Timestamp(value).date() - _EPOCH).days, True
    # Larger numbers are dates in disguise, such as 20210301 or a spreadsheet's 44256.
    if isinstance(value, numbers.Real) and abs(float(value)) < 20_000 and value % 1 == 0:
        return int(float(value)), False
    raise SpecificationError(
        f"{where}: the date {str(value)!r} is ambiguous. Write dates as YYYY-MM-DD, convert them "
        "with pandas.to_datetime(..., format=...), or number the days 1, 2, 3 and so on."
    )


@dataclass(frozen=True)
class Rows:
    """Measurements in date order. Row i covers the days ``first[i]`` to ``last[i]``."""

    owner: str
    first: np.ndarray
    last: np.ndarray
    values: np.ndarray  # (row, column)
    columns: tuple[str, ...]
    dated: bool

    @property
    def widths(self) -> np.ndarray:
        return self.last - self.first + 1

    def select(self, which: np.ndarray) -> Rows:
        return replace(
            self, first=self.first[which], last=self.last[which], values=self.values[which]
        )

    def require(self, holds: np.ndarray, rule: str) -> None:
        """Refuse the first row for which ``holds`` is false."""
        if not holds.all():
            row = np.argmin(holds)
            shown = ", ".join(f"{value:.12g}" for value in self.values[row])
            raise SpecificationError(
                f"{self.owner}: the row for {self.when(row)} holds {shown}, but {rule}. "
                "Correct it, or leave it empty to make it a gap."
            )

    def require_counts(self) -> None:
        self.require((self.values >= 0).all(axis=1), "counts cannot be negative")
        self.require((self.values % 1 == 0).all(axis=1), "counts are whole numbers")

    def when(self, row: Any) -> str:
        return f"{'' if self.dated else 'day '}{label(self.last[row], self.dated)}"

    def continued_to(self, day: int) -> Rows:
        """Add copies of the last row, end to end, for as long as they finish by ``day``."""
        width = self.widths[-1]
        ends = np.arange(self.last[-1] + width, day + 1, width)
        return replace(
            self,
            first=np.r_[self.first, ends - width + 1],
            last=np.r_[self.last, ends],
            values=np.vstack([self.values, np.tile(self.values[-1], (len(ends), 1))]),
        )


def read_rows(
    owner: str, table: Table, columns: Sequence[str] | None, covers: Covers | None
) -> Rows:
    """Read ``columns`` (by default, all but the dates), leaving out rows with an empty cell."""
    if not isinstance(table, pd.Series | pd.DataFrame):
        raise SpecificationError(
            f"{owner}: expected a pandas Series or DataFrame, not {type(table).__name__}."
        )
    if covers not in (None, *get_args(Covers)):
        raise SpecificationError(f"{owner}: covers={covers!r} is not one of {get_args(Covers)}.")
    if table.empty:
        raise SpecificationError(f"{owner}: the table is empty.")
    frame = pd.DataFrame(table).copy()
    starts, ends = _take_dates(owner, frame)
    last, dated = _day_numbers(owner, ends)
    names = tuple(map(str, columns or frame.columns))
    rows = Rows(owner, last, last, _numbers(owner, frame, columns, ends), names, dated)
    if starts is not None:
        rows = replace(rows, first=_day_numbers(owner, starts)[0])
    rows = rows.select(np.argsort(last, kind="stable"))
    if (repeated := np.flatnonzero(np.diff(rows.last) == 0)).size:
        raise SpecificationError(
            f"{owner}: {rows.when(repeated[0])} is a duplicate date. Keep one row, or add them up."
        )
    if starts is None:
        rows = _widen(rows, covers)
    rows.require(rows.widths > 0, "it ends before it starts")
    rows.require(np.r_[True, rows.first[1:] > rows.last[:-1]], "it overlaps the row before")
    rows = rows.select(~np.isnan(rows.values).any(axis=1))
    if not len(rows.last):
        raise SpecificationError(f"{owner}: every row has an empty cell.")
    return rows


def _take_dates(owner: str, frame: pd.DataFrame) -> tuple[Any, Any]:
    """Remove the rows' dates from the frame: first days (if given) and last days."""
    names = {str(column).strip().lower(): column for column in frame.columns}
    if "start_date" in names and "end_date" in names:
        return frame.pop(names["start_date"]), frame.pop(names["end_date"])
    column = names.get("date", names.get("day"))
    if column is None and isinstance(frame.index, pd.RangeIndex) and frame.index.start == 0:
        # Row numbers pass for days, unless they would hide the real dates.
        for name, values in frame.items():
            if (
                values.dtype.kind == "M"
                or values.astype(str).str.match(r"\d+[-/.]\w+[-/.]\d").any()
            ):
                raise SpecificationError(
                    f"{owner}: the column {name!r} seems to hold the dates. Name it 'date', or "
                    "make it the index."
                )
    dates = frame.index if column is None else pd.Index(frame.pop(column))
    if isinstance(dates, pd.PeriodIndex):
        return dates.start_time, dates.end_time
    return None, dates


def _day_numbers(owner: str, dates: Any) -> tuple[np.ndarray, bool]:
    days, dated = zip(
        *(day_number(date, f"{owner}, row {row}") for row, date in enumerate(dates)), strict=True
    )
    if len(set(dated)) > 1:
        raise SpecificationError(
            f"{owner}, row {dated.index(not dated[0])}: dates and day numbers are mixed."
        )
    return np.array(days), dated[0]


def _numbers(
    owner: str, frame: pd.DataFrame, columns: Sequence[str] | None, dates: Any
) -> np.ndarray:
    if columns is not None:
        if missing := [column for column in columns if column not in frame]:
            raise SpecificationError(
                f"{owner}: there is no column {missing[0]!r}; the table has {list(frame.columns)}."
            )
        frame = frame[list(columns)]
    values = frame.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if (unreadable := np.argwhere(~np.isfinite(values) & frame.notna().to_numpy())).size:
        row, column = unreadable[0]
        raise SpecificationError(
            f"{owner}, row {row} ({list(dates)[row]}): {str(frame.iat[row, column])!r} in column "
            f"{frame.columns[column]!r} is not a finite number. Correct it or leave it empty."
        )
    return values


def _widen(rows: Rows, covers: Covers | None) -> Rows:
    """Give each singly dated row the days it covers."""
    spacing = np.diff(rows.last)
    if covers == "week_ending":
        return replace(rows, first=rows.last - 6)
    if covers == "week_starting":
        return replace(rows, last=rows.first + 6)
    if covers == "since_previous":
        return replace(rows, first=np.r_[rows.last[0], rows.last[:-1] + 1]).select(
            np.arange(1, len(rows.last))
        )
    sparse = spacing > 1
    three_running = sparse[:-2] & sparse[1:-1] & sparse[2:]
    if covers is None and sparse.any() and (sparse.all() or three_running.any()):
        row = np.argmax(three_running) if three_running.any() else 0
        raise SpecificationError(
            f"{rows.owner}: from {rows.when(row)} the dates are days apart, so it is ambiguous "
            f"which days each count covers. Pass covers= as one of {get_args(Covers)}, or give "
            "start_date and end_date columns."
        )
    return rows
