"""A CSV file or a sheet as columns: which separator it has, and where its header is."""

from __future__ import annotations

import contextlib
import io
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice, product, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from resilient import InputError

from ...files.tables import Row, csv_rows, read_sheets
from ...files.text import Text
from .cells import Cells, Column, column_key, listed, stacked_names
from .id_columns import named_like_id
from .read_options import ReadOptions
from .time_columns import TIME_NAMES
from .timestamps import ISO, looks_like_date

MAX_UNNAMED = 16_400  # A spreadsheet may save all of its 16,384 columns.
_HEAD_LINES = 100
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", ",": "commas"}
# Neither 1.234, which may be thousands, nor weeks such as 2021.10 and 10.2021.
_DECIMAL = r"^(?!-?[1-9]\d{0,2}\.\d{3}$|\d{4}\.\d\d?$|\d\d?\.(19|20)\d\d$)-?\d+\.\d+$"
_NUMBER = re.compile(r"[-+($€£ ]{0,3}[\d.,]{0,30}\d([eE][+-]?\d+)?[ %€)]{0,2}")


def delimited_cells(path: Path, data: bytes, options: ReadOptions) -> Cells:
    """Of the separators, the one that splits most rows alike: a wrong one is not in the header. `data` is UTF-8."""
    lines = list(islice(io.BytesIO(data), _HEAD_LINES))
    heads: dict[str, list[Row]] = {separator: [] for separator in _SEPARATORS}
    for separator, (number, line) in product(heads, enumerate(lines, 1)):
        with contextlib.suppress(InputError):  # With a wrong separator, a line may be too long for a cell.
            heads[separator] += [(number, row) for _, row in csv_rows(Text(path, line.decode(), ""), separator)]
    separator = max(heads, key=lambda separator: _fit(heads[separator]))
    names, above, note = _find_header(path, heads[separator], options)
    start = sum(map(len, lines[:above]))
    # Counting takes time, and matters only if the table is wide or a cell may hold a line break.
    count = data.count(b"\n", 0, -1) + 1 if len(names) > 20 or data.find(b'"', start) > 0 else 0
    _refuse_sparse(path, names, heads[separator], count, len(data))
    notes = [f"Cells are separated by {_SEPARATORS[separator]}, {note}."]

    # The quick way is for a table in which each line is a full row.
    head, _ = _columns(path, (row for row in heads[separator] if row[0] > above), names)
    quick = head and not any(f'{separator} "'.encode() in line for line in lines)
    for types in [_types(head, options), [pa.string()] * len(head)] if quick else []:
        with contextlib.suppress(pa.ArrowInvalid):
            table = _read_csv(pa.py_buffer(data)[start:], separator, {str(n): kind for n, kind in enumerate(types)})
            if count in (0, above + len(table)):
                numbers = np.arange(above + 1, above + 1 + len(table), dtype=np.int32)
                return Cells(path, list(map(Column, names, table.columns)), numbers, separator, notes)
    rows = (row for row in csv_rows(Text(path, data.decode(), ""), separator, strict=True) if row[0] > above)
    return Cells(path, *_columns(path, rows, names), separator, notes)


def _read_csv(data: pa.Buffer, separator: str, types: dict[str, pa.DataType]) -> pa.Table:
    return csv.read_csv(
        data,
        csv.ReadOptions(column_names=list(types), use_threads=False, block_size=max(1 << 20, 5000 * len(types))),
        csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=types, null_values=["", "NA", "N/A", "null"], check_utf8=False),
    )


def workbook_cells(path: Path, options: ReadOptions) -> Cells:
    """The sheet that `options` names, or the only one with several rows of numbers."""
    sheets = read_sheets(path)
    tables = [name for name, rows in sheets.items() if sum(any(map(_is_number, row)) for _, row in rows[:100]) > 2]
    chosen = [str(options.sheet)] if options.sheet is not None else tables or list(sheets)
    if len(chosen) != 1 or chosen[0] not in sheets:
        raise InputError(f"{path}: name the sheet to read with recipe.sheet. It has {listed(sheets) or 'no cells'}.")
    filled = dict(head := sheets[chosen[0]])
    names, above, note = _find_header(path, head[:_HEAD_LINES], options)
    _refuse_sparse(path, names, head, max(filled), sum(map(len, filled.values())))
    rows = ((number, filled.get(number, [])) for number in range(above + 1, max(filled) + 1))
    return Cells(path, *_columns(path, rows, names), notes=[f"Read sheet {chosen[0]!r}, {note}."])


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) and not looks_like_date(cell)


def _fit(rows: list[Row]) -> tuple[int, int]:
    alike = max(Counter(len(row) for _, row in rows if any(row[1:])).values(), default=0)
    return alike, sum(looks_like_date(cell) for _, row in rows for cell in row[:5])


def _types(head: list[Column], options: ReadOptions) -> list[pa.DataType]:
    """Columns stay text, but for those whose first rows leave no doubt: ISO times, and amounts."""
    types, keyed = [], set(map(column_key, [*(options.id_columns or []), *options.covariates]))
    for column in head:
        if not column.name or column.key in keyed or named_like_id(column) or options.date_format:
            types.append(pa.string())
        elif pa.timestamp("us") not in types and column.share(ISO) == 1:
            types.append(pa.timestamp("us"))
        elif column is head[-1] and column.share(r"^(0|-?[1-9]\d*)$") == 1:
            types.append(pa.int64())
        else:
            types.append(pa.float64() if options.decimal != "comma" and column.share(_DECIMAL) else pa.string())
    return types


def _refuse_sparse(path: Path, names: list[str], head: list[Row], rows: int, size: int) -> None:
    """Every row is filled up to the longest, so one long line could make a small file take much time and memory."""
    if names.count("") > MAX_UNNAMED or len(names) * rows > 20 * size + (1 << 20):
        number, widest = max(head, key=lambda row: len(row[1]))
        raise InputError(f"{path} line {number} has {len(widest):,} cells, far more than the table fills")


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


def _find_header(path: Path, head: list[Row], options: ReadOptions) -> tuple[list[str], int, str]:
    """A name for each column, the number of lines above the data, and a note."""
    time_names, rows = {*TIME_NAMES, *map(column_key, options.time_column or [])}, [row for _, row in head]
    names, start = _stacked_header(rows, time_names) or _plain_header(rows, time_names)
    if not names and not rows[start:]:
        raise InputError(f"{path} has no table in its first {_HEAD_LINES} lines")
    above, used = head[start - 1][0] if start else 0, [any(column) for column in zip_longest(*rows[start:])]
    note = f"with the header in line {above}" if names else "with no header"
    names = names or [f"column{n}" * filled for n, filled in enumerate(used, 1)]
    return [names[0].lstrip("# "), *names[1:], *[""] * (len(used) - len(names))], above, note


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
        dates, numbers = sum(map(looks_like_date, cells)), sum(map(_is_number, cells))
        # A title or a rule, unlike the header over an index that has no name.
        if (filled < min(2, usual) and row[0]) or not any(map(column_key, cells)):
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
