"""One matrix of numbers, filled from cells of text."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import SpecificationError

SWAP_DECIMAL_MARK = str.maketrans(",.", ".,")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "missing"}
_TRUTH = {"false": 0.0, "true": 1.0}
# Such as 1,234.5, (0.3) or 12%, but not a date.
_ALMOST_A_NUMBER = re.compile(r"(?!\d+[-/.]\d+[-/]\d|\d+\.\d+\.\d{4}$)\W*\d[\d\W]*(?:[eE]\W?\d+)?$")


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def to_number(cell: str, decimal_comma: bool = False) -> float | None:
    """The cell's value: NaN if it is missing, None if it is text."""
    cell = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if cell in _MISSING:
        return np.nan
    if "_" in cell:  # Python alone reads 1_2 as 12
        return None
    try:
        return float(cell.translate(SWAP_DECIMAL_MARK) if decimal_comma else cell)
    except ValueError:
        return _TRUTH.get(cell)


def written_as_integer(cells: np.ndarray) -> np.ndarray:
    """Tell 3 from 3.0. Longer integers than these would not survive as floats."""
    digits = np.strings.lstrip(np.strings.strip(cells), "+-\N{MINUS SIGN}")
    return np.strings.isdecimal(digits) & (np.strings.str_len(digits) <= 15)


@dataclass
class Table:
    """Named columns, allocated once so that a large fit is never held twice.

    A column of text holds codes into its entry of ``labels``.
    """

    source: str
    names: list[str]
    values: np.ndarray
    is_integer: np.ndarray  # for each cell
    file_of_row: np.ndarray
    labels: dict[int, dict[str, int]] = field(default_factory=dict)
    _first_text: dict[int, str] = field(default_factory=dict)

    @classmethod
    def allocate(cls, source: str, names: Sequence[str], rows_per_file: Sequence[int]) -> Table:
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise SpecificationError(
                f"{source}: the name {repeated[0]!r} appears twice. Rename or remove one."
            )
        shape = (sum(rows_per_file), len(names))
        files = np.repeat(np.arange(len(rows_per_file)), rows_per_file)
        return cls(source, list(names), np.empty(shape), np.zeros(shape, bool), files)

    def fill(
        self,
        start: int,
        column: int,
        cells: Sequence[str],
        locate: Callable[[int], str],
        decimal_comma: bool = False,
    ) -> None:
        """Store cells from row ``start`` on. ``locate`` names the place of the i-th cell."""
        rows = slice(start, start + len(cells))
        numbers = {cell: to_number(cell, decimal_comma) for cell in dict.fromkeys(cells)}
        texts = [cell for cell, number in numbers.items() if number is None]
        if texts and column not in self.labels:
            self._first_text[column] = f"{locate(cells.index(texts[0]))}: {texts[0][:40]!r}"
            if not np.isnan(self.values[:start, column]).all() or all(
                _ALMOST_A_NUMBER.match(text.strip()) for text in texts
            ):
                raise self._not_a_number(column)
            self.labels[column] = {}
        if column in self.labels:
            if any(number is not None and not np.isnan(number) for number in numbers.values()):
                raise self._not_a_number(column)
            codes = self.labels[column]
            numbers |= {text: codes.setdefault(clean(text), len(codes)) for text in texts}
        else:
            text = np.array(cells, dtype=np.dtypes.StringDType())
            is_truth = [cell.strip().lower() in _TRUTH for cell in cells]
            self.is_integer[rows, column] = written_as_integer(text) | is_truth
        self.values[rows, column] = [numbers[cell] for cell in cells]

    def _not_a_number(self, column: int) -> SpecificationError:
        return SpecificationError(
            f"{self._first_text[column]} in column {self.names[column]!r} is not a plain number. "
            "Keep one row of names, and write numbers like -1234.5, with no units or thousands "
            "separators."
        )
