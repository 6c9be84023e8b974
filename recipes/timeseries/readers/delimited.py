"""A CSV file or a sheet as columns: which separator it has, and where its header is."""

from __future__ import annotations

import contextlib
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from resilient import InputError

from ...files.tables import Row, csv_rows, read_sheets
from ...files.text import Text
from .cells import Cells, Column, column_key, listed, stacked_names
from .read_options import ReadOptions
from .time_columns import TIME_NAMES
from .timestamps import looks_like_date

MAX_UNNAMED = 16_400  # A spreadsheet may save all of its 16,384 columns.
_HEAD_LINES = 100
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", ",": "commas"}
_is_number = re.compile(r"[-+($€£ ]{0,3}[\d.,]{0,30}\d([eE][+-]?\d+)?[ %€)]{0,2}").fullmatch


def delimited_cells(text: Text, options: ReadOptions) -> Cells:
    """Of the separators, the one that splits most rows alike: a wrong one is not in the header."""
    lines = [match[0] for match in islice(re.finditer(r".*\n?", text.content), _HEAD_LINES)]
    heads: dict[str, list[Row]] = {separator: [] for separator in _SEPARATORS}
    for separator, (number, line) in product(heads, enumerate(lines, 1)):
        with contextlib.suppress(InputError):  # With a wrong separator, a line may be too long for a cell.
            heads[separator] += [(number, row) for _, row in csv_rows(Text(text.path, line, ""), separator)]
    separator = max(heads, key=lambda separator: _fit(heads[separator]))
    count = text.content.count("\n") + (not text.content.endswith("\n"))
    names, above, note = _find_header(text.path, heads[separator], count, len(text.content), options)
    notes = [f"Cells are separated by {_SEPARATORS[separator]}, {note}."]
    if not any(f'{separator} "' in line for line in lines):
        body = pa.py_buffer(text.content.encode(errors="replace"))[len("".join(lines[:above]).encode()) :]
        if columns := _regular_columns(body, separator, names, count - above):
            return Cells(text.path, columns, np.arange(above + 1, count + 1, dtype=np.int32), separator, notes)
    rows = (row for row in csv_rows(text, separator, strict=True) if row[0] > above)
    return Cells(text.path, *_columns(text.path, rows, names), separator, notes)


def workbook_cells(path: Path, options: ReadOptions) -> Cells:
    """The sheet that `options` names, or the only one with several rows of numbers."""
    sheets = read_sheets(path)
    tables = [name for name, rows in sheets.items() if sum(any(map(_is_number, row)) for _, row in rows[:100]) > 2]
    chosen = [str(options.sheet)] if options.sheet is not None else tables or list(sheets)
    if len(chosen) != 1 or chosen[0] not in sheets:
        raise InputError(f"{path}: name the sheet to read with recipe.sheet. It has {listed(sheets) or 'no cells'}.")
    filled = dict(head := sheets[chosen[0]])
    names, above, note = _find_header(path, head[:_HEAD_LINES], max(filled), sum(map(len, filled.values())), options)
    rows = ((number, filled.get(number, [])) for number in range(above + 1, max(filled) + 1))
    return Cells(path, *_columns(path, rows, names), notes=[f"Read sheet {chosen[0]!r}, {note}."])


def _fit(rows: list[Row]) -> tuple[int, int]:
    alike = max(Counter(len(row) for _, row in rows if any(row[1:])).values(), default=0)
    return alike, sum(looks_like_date(cell) for _, row in rows for cell in row[:5])


def _regular_columns(body: pa.Buffer, separator: str, names: list[str], count: int) -> list[Column] | None:
    """The quick way, for a table in which each line is a full row."""
    keys = [str(n) for n in range(len(names))]
    with contextlib.suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            body,
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=1 << 23),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        return list(map(Column, names, table.columns)) if len(table) == count else None
    return None


def _columns(path: Path, rows: Iterator[Row], names: list[str]) -> tuple[list[Column], np.ndarray]:
    """The columns and the rows' numbers. Rows are taken in batches, as Python's strings take 60 bytes each."""
    width, batches, numbers = len(names), [], array("q")
    while batch := list(islice(rows, 100 + 1_000_000 // width)):
        for number, row in batch:
            if len(row) > width and re.search(r"\d", "".join(row[width:])) and not row[0].startswith("#"):
                raise InputError(f"{path} line {number}: it has more cells than the header")
            numbers.append(number)
        columns = zip_longest(names, *(row[:width] for _, row in batch))
        batches.append([pa.array([cell or None for cell in column[1:]], pa.string()) for column in columns])
    return list(map(Column, names, map(pa.chunked_array, zip(*batches)))), np.array(numbers)


def _find_header(
    path: Path, head: list[Row], count: int, size: int, options: ReadOptions
) -> tuple[list[str], int, str]:
    """A name for each column, the lines above the data, and a note. The file has `count` lines and that `size`."""
    time_names, rows = {*TIME_NAMES, *map(column_key, options.time_column or [])}, [row for _, row in head]
    names, start = _stacked_header(rows, time_names) or _plain_header(rows, time_names)
    if not names and not rows[start:]:
        raise InputError(f"{path} has no table in its first {_HEAD_LINES} lines")
    above, used = head[start - 1][0] if start else 0, [any(column) for column in zip_longest(*rows[start:])]
    note = f"with the header in line {above}" if names else "with no header"
    names = names or [f"column{n}" * filled for n, filled in enumerate(used, 1)]
    names = [names[0].lstrip("# "), *names[1:], *[""] * (len(used) - len(names))]
    # Every row is filled up to the longest, so one long line could make a small file take much time and memory.
    if names.count("") > MAX_UNNAMED or len(names) * count > 20 * size + (1 << 20):
        line = max(head, key=lambda row: len(row[1]))[0]
        raise InputError(f"{path} line {line} has {len(names):,} cells, far more than the table fills")
    return names, above, note


def _stacked_header(rows: list[list[str]], time_names: set[str]) -> tuple[list[str], int] | None:
    """pandas writes a row for each level of the columns' names, and then the name of the time column alone."""
    for start, (row, below) in enumerate(zip(rows, rows[1:]), 1):
        if column_key(row[0]) in time_names and not any(row[1:]) and looks_like_date(below[0]):
            above = [level[1:] for level in rows[:start] if len(level) >= len(below) and not looks_like_date(level[0])]
            fullest = max((sum(map(bool, level)) for level in above), default=0)
            levels = [level for level in above if sum(map(bool, level)) == fullest]
            return ([row[0], *stacked_names(levels)], start) if fullest else None
    return None


def _plain_header(rows: list[list[str]], time_names: set[str]) -> tuple[list[str], int]:
    """The fullest row above the data that names a time column; else the fullest one; else there is none."""
    usual = max(Counter(sum(map(bool, row)) for row in rows).most_common(1), default=(0, 0))[0]
    candidates, first_data = [], len(rows)
    for index, row in enumerate(rows):
        filled, cells = sum(map(bool, row)), [cell for cell in row[:50] + row[50:][-50:] if cell]
        dates, numbers = sum(map(looks_like_date, cells)), sum(bool(_is_number(cell)) for cell in cells)
        if filled < min(2, usual) and row[0]:  # A title, unlike the header over an index that has no name.
            continue
        if not dates and any(column_key(cell) in time_names for cell in row):
            candidates.append((True, filled, index))
        elif row[0].startswith("#") and (dates or numbers):
            continue
        elif dates >= max(len(cells) / 2, 3) and not (numbers or looks_like_date(row[0])):
            if not any(named for named, *_ in candidates):
                return row, index + 1
        elif numbers and candidates:
            break
        elif (dates and (numbers or filled >= usual)) or (numbers == len(row) and not _counts(row)):
            first_data = min(first_data, index)
        elif not dates and filled >= usual - 1 and (first_data == len(rows) or index < first_data + 3):
            candidates.append((False, filled, index))
    if not candidates:
        return [], first_data
    return rows[max(candidates)[2]], max(candidates)[2] + 1


def _counts(row: list[str]) -> bool:
    """Numbers that are names: those that pandas gives, or years."""
    first = int(row[0]) if re.fullmatch(r"0|[12][0-9]{3}", row[0]) and (len(row) > 2 or row[0] == "0") else None
    return first is not None and row == [str(first + n) for n in range(len(row))]
