"""The rows of a CSV file or a workbook, as text."""

from __future__ import annotations

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resilient import InputError

from .compression import library_errors, require_plain_file, require_size
from .text import Text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_CELLS = 10_000_000

Row = tuple[int, list[str]]  # The number of its first line, and its trimmed cells.


def csv_rows(text: Text, delimiter: str, *, quoted: bool = True, strict: bool = False) -> Iterator[Row]:
    """Each row that is not empty. Unless `quoted`, a quotation mark is a character like any other.

    With `strict`, nothing is passed over: empty rows count, and a quote that is never closed is refused.
    """
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    line, ended = 1, False

    def lines() -> Iterator[str]:
        nonlocal ended
        yield from (match[0] for match in re.finditer(r".*\n|.+", text.content))
        ended = True

    reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    try:
        for cells in reader:
            if strict and ended:
                raise InputError(f"{text.path} line {line}: a quote is never closed")
            if any(cells := [cell.strip() for cell in cells]) or strict:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{text.path} line {line} cannot be split into cells: {error}") from None


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """The rows that are not empty, for each visible sheet that has some. A formula gives its saved value."""
    import openpyxl

    require_plain_file(path)
    sheets: dict[str, list[Row]] = {}
    cells = 0
    with library_errors(path, "cannot be read as a workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions.
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs state a wrong size.
                for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
                    if (cells := cells + max(len(row), 1)) > MAX_WORKBOOK_CELLS:
                        raise InputError(f"{path} has over the limit of {MAX_WORKBOOK_CELLS:,} cells. Save it as CSV.")
                    if any(texts := [_as_text(value) for value in row]):
                        sheets.setdefault(sheet.title, []).append((number, texts))
    return sheets


def _as_text(value: object) -> str:
    if isinstance(value, datetime.timedelta):  # as 24:00 is stored
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:02.0f}"
    if isinstance(value, float) and re.search(r"\.\d{3}$", str(value)):
        return f"{value}0"  # so that its point cannot be a thousands mark
    return "" if value is None else str(value).strip()
