"""Wide and long tables as series."""

from __future__ import annotations

import re
from collections import Counter
from itertools import compress

import numpy as np
import pyarrow as pa

from resilient import InputError

from ..series import Collection, Frequency
from .categories import find_categories, flags_as_numbers, one_hot
from .cells import Cells, Column, as_text, listed, matches
from .grid import Rows, to_series
from .header_times import HeaderTimes, find_header_times
from .id_columns import THINGS, find_id_columns, group_rows, may_name_series
from .numbers import MAX_MAGNITUDE, mask_codes, read_numbers
from .read_options import ReadOptions
from .time_columns import drop_rows_without_time, find_time_columns, joined, read_times

# In a wide table, "value" may be one measure of several.
_TARGET_NAMES = ("y", "target", "targetvalue", "value", "values")
_COUNTERS = {"id", "index", "row", "unnamed0", "year", "quarter", "month", "week", "weekday", "day", "hour", "date"}
_SERIAL = re.compile(r"([ _.-](id|Id|ID|no|No\.?|nbr)|[a-z](Id|ID|No))$")
_TOTAL = r"(?i)\b(totals?|sum|summe|gesamt|all)\b"
_NUMBER_WITH_UNIT = r"^[+-]?[\d.,]*\d ?\D{0,8}$|^[A-Z]{3} [\d.,]+$"


def read_table(cells: Cells, options: ReadOptions, expected: Frequency | None) -> Collection:
    """One series for each value column and each combination of the id columns."""
    if not len(cells.lines) or not cells.columns:
        raise InputError(f"{cells.path} has a header but no rows")
    numbered = {column: n for n, column in enumerate(cells.columns, 1) if column.name or n == 1 or column.has_cells}
    cells.columns = list(numbered)
    header = find_header_times(cells, options)
    time_columns = header.own if header else find_time_columns(cells, options)
    found = Collection([], drop_rows_without_time(cells, time_columns), notes=cells.notes)
    for column in cells.columns[1:]:
        if not column.name and column not in time_columns and (stray := column.rows_with(r"\d")).any():
            raise InputError(
                f"{cells.place(int(stray.argmax()))}: cell {numbered[column]} has no name in the header. If the "
                "numbers hold the separator, quote them."
            )
    rows, ids, used = _across(cells, header, options, found) if header else _down(cells, time_columns, options, found)
    if listed(ids):
        cells.notes.append(f"Series are named by {listed(ids)}.")
    found.unused = [column.name for column in cells.without(*time_columns, *ids, *used) if column.name]
    cells.columns.clear()  # Their memory is needed.
    found.series = to_series(rows, options, expected)
    return found


def _down(
    cells: Cells, time_columns: list[Column], options: ReadOptions, found: Collection
) -> tuple[Rows, list[Column], list[Column]]:
    """The rows of a table with a row for each time, its id columns, and the columns whose values are used."""
    times = read_times(cells, time_columns, options)
    named = cells.find(options.value_columns, "value_columns")
    covariates = cells.find(options.known_covariates, "known_covariates")
    covariates += cells.find(options.past_covariates, "past_covariates")
    if twice := [column for column in covariates if (covariates + named).count(column) > 1]:
        raise InputError(
            f"{cells.path}: column {twice[0].name!r} is named more than once in recipe.known_covariates, "
            "recipe.past_covariates and recipe.value_columns. Give it one role."
        )
    ids = find_id_columns(cells, cells.without(*time_columns, *covariates), times.values, options)
    candidates = named or _likely_values(cells.without(*time_columns, *covariates, *ids), bool(ids))
    found.categories = find_categories(cells, covariates, options)
    roles = dict(zip(options.covariates, covariates))
    numeric = {name: flags_as_numbers(column) for name, column in roles.items() if name not in found.categories}
    chosen, values = _values(cells, candidates, list(numeric.values()), options, strict=bool(named))
    found.notes += mask_codes(cells.path, list(zip([*map(str, chosen), *numeric], values)), options)
    numbers, values = dict(zip(numeric, values[len(chosen) :])), values[: len(chosen)]
    groups, names = group_rows(cells, ids, times.values)
    if not named and len(chosen) > 1:
        # One number throughout is no series if it is named like `store`, or several series share it and it is not 0.
        is_id = np.array([bool(THINGS.fullmatch(column.key)) for column in chosen])
        constant = (values == values[:, :1]).all(1) & (is_id | ((values[:, 0] != 0) & (len(names) > 1)))
        if not constant.all():
            chosen, values = list(compress(chosen, ~constant)), values[~constant]
    if covariates:
        numbers = {name: np.where(np.abs(row) > MAX_MAGNITUDE, np.nan, row) for name, row in numbers.items()}
        flags = {name: one_hot(cells, roles[name], found.categories[name]) for name in roles if name not in numbers}
        values = np.vstack([values, *((numbers | flags)[name] for name in roles)])

    name, count = Counter(map(str, chosen)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{cells.path} has {count} columns named {name!r}. Give each its own name.")
    found.id_columns, found.value_columns = [column.name for column in ids], [column.name for column in chosen]
    labels = [""] if ids and len(chosen) == 1 else found.value_columns
    series_names = [["/".join(filter(None, (name, label))) for label in labels] for name in names]
    return Rows(groups, times, values, series_names, cells.place), ids, chosen + covariates


def _across(
    cells: Cells, header: HeaderTimes, options: ReadOptions, found: Collection
) -> tuple[Rows, list[Column], list[Column]]:
    """Like `_down`, with each cell under the header's times as a row."""
    columns = list(header.labels)
    filled = np.any([matches(as_text(column.cells), r"\d") for column in columns], axis=0)
    empty = np.flatnonzero(cells.columns[0].rows_with(r"^[\pL\pN]") & ~filled)
    found.left_out += [(cells.place(row), "it has no values") for row in empty.tolist()]
    cells.keep(filled)
    free, count = cells.without(*columns, *header.own), len(cells.lines)
    row_times = 1 + joined(header.own).codes if header.own else np.zeros(count, np.int64)
    if header.own or options.id_columns is not None:
        ids = find_id_columns(cells, free, row_times, options)
    else:
        ids = list(filter(may_name_series, free)) or [Column("", pa.array(np.arange(count) + 1))] * (count > 1)
        ids = [column for column in ids if len(column.texts) == count][:1] or ids
    groups, names = group_rows(cells, ids, row_times)
    _, values = _values(cells, columns, [], options, strict=True)
    found.notes.append(f"Times are from the header, {columns[0].name[:40]!r} to {columns[-1].name[:40]!r}.")
    found.notes += mask_codes(cells.path, [("the table", values)], options)

    # Blank cells go, since February has no 30th. The first column stays, so that each series has a row.
    kept = ~np.isnan(values)
    kept[0] = True
    if totals := _total_rows(values, groups, names):
        found.left_out += [(cells.place(row), "it is the total of the other rows") for row in totals]
        kept[:, totals] = False
        remaining = np.setdiff1d(groups, groups[totals])
        groups, names = remaining.searchsorted(groups), [names[group] for group in remaining]
    across, down = np.nonzero(kept)

    def place(index: int) -> str:
        return cells.place(down[index], columns[across[index]])

    times = header.times(down, across, options, place)
    return Rows(groups[down], times, values[kept][None], [[name or "value"] for name in names], place), ids, columns


def _total_rows(values: np.ndarray, groups: np.ndarray, names: list[str]) -> list[int]:
    """A series' only row, if it is named like a total and the other rows add up to it. A firm may be called Total."""
    named = matches(pa.array(names), _TOTAL)[groups]
    sums = np.nansum(values[:, ~named], 1)
    rows = np.flatnonzero(named & (np.bincount(groups)[groups] == 1) & ((~named).sum() > 1)).tolist()
    return [row for row in rows if np.allclose(np.nan_to_num(values[:, row]), sums, rtol=0.01)]


def _likely_values(free: list[Column], long: bool) -> list[Column]:
    """The columns to look for numbers in. The columns beside one that is named as the target are not series."""
    targets = [column for column in free if column.key in _TARGET_NAMES[: None if long else 3]]
    if len(targets) == 1 and not any(column.key == "x" for column in free):
        return targets
    named = [column for column in free if column.name and column.key not in _COUNTERS]
    return [column for column in named if not _SERIAL.search(column.name)] or named


def _values(
    cells: Cells, candidates: list[Column], covariates: list[Column], options: ReadOptions, strict: bool
) -> tuple[list[Column], np.ndarray]:
    """The candidates that hold numbers, and their values (columns, rows) followed by those of the covariates."""
    columns = candidates + covariates
    values, words = read_numbers(cells, columns, options)
    numeric: np.ndarray = np.logical_not(words.any(1))
    for n in np.flatnonzero(~numeric):
        column, row = columns[n], int(words[n].argmax())
        numbers = 4 * np.count_nonzero(~np.isnan(values[n])) >= words[n].sum() or column.share(_NUMBER_WITH_UNIT) > 0.5
        if strict or numbers or column in covariates:
            text = column.texts[column.codes[row]].as_py()[:60]
            raise InputError(
                f"{cells.place(row, column)}: {text!r} is not a number. Correct it, name it in recipe.missing, or "
                "choose the series with recipe.value_columns."
            )
    if not (chosen := list(compress(candidates, numeric))):
        raise InputError(f"{cells.path} has no column of numbers to forecast among {listed(cells.columns)}")
    return chosen, values if numeric.all() else values[numeric]
