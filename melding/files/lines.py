"""The lines of a text file, or of a spreadsheet as if it were saved as CSV."""

from __future__ import annotations

import csv
import gzip
import io
import re
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import IO

from ..errors import SpecificationError

_EMPTY_ROW = re.compile(r'[\s,;"]*$|```')


def numbered_lines(path: Path) -> Generator[tuple[int, str]]:
    """Yield each line that holds something, with its number counted from 1."""
    try:
        with _open(path) as file:
            for number, line in enumerate(file, start=1):
                if not _EMPTY_ROW.match(line):
                    yield number, line
    except UnicodeDecodeError as error:
        raise SpecificationError(
            f"{path}: this is not UTF-8 text, netCDF or .xlsx. Save it as 'CSV UTF-8'."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise SpecificationError(
            f"{path}: the compressed file is damaged ({error}). Copy it again."
        ) from error


def _open(path: Path) -> IO[str]:
    match path.suffix.lower():
        case ".xlsx":
            return _sheet_as_csv(path)
        case ".gz":
            return gzip.open(path, "rt", encoding="utf-8-sig")
        case _:
            return path.open(encoding="utf-8-sig")


def _sheet_as_csv(path: Path) -> IO[str]:
    import pandas as pd

    try:
        # Formulas give their saved values; nothing is calculated.
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl"
        )
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own
        raise SpecificationError(
            f"{path}: cannot be read as a workbook ({error}). Save it as CSV."
        ) from error
    filled = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(filled) > 1:
        raise SpecificationError(
            f"{path}: several sheets hold something ({', '.join(filled)}). "
            "Save the sheet of draws as a file of its own."
        )
    text = io.StringIO()
    for sheet in filled.values():
        csv.writer(text, lineterminator="\n").writerows(sheet.to_numpy())
    text.seek(0)
    return text
