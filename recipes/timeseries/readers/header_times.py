"""Tables whose header holds the times, or a part of them: a series in each row, or a year by its months."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from resilient import InputError

from .cells import Cells, Column, listed
from .id_columns import holds_labels, may_name_series
from .read_options import ReadOptions
from .time_columns import CLOCK, NoTimeColumn, find_time_columns, join_time, joined, role_of
from .timestamps import DATE, Describe, Times, parse_times

_YEAR = r"^(1[89]|2[01])\d\d(\.0)?$"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_PART_OF_YEAR = rf"(?i)^({_MONTHS.replace(' ', '|')})[a-z]*\.?$|^q[1-4]$"
_TIME_PREFIX = "d|day|t|time|step|p|period|w|wk|week|m|month|q|qtr|quarter|y|year|h|he|hr|hour"
_NEUTRAL_PREFIX = "|v|x|f"  # R calls columns V1 and X1, and M5 its forecasts F1.
# How many parts a year, a month and a day have. A day on which the clocks go back has an hour more.
_PARTS = [(_YEAR, {4, 12, 52, 53}), (r"^\d{4}-\w+$", {31}), (r"\d[-/. ]\w+[-/. ,]+\d", {24, 25, 48, 50, 96, 100})]


class HeaderTimes(NamedTuple):
    """`labels` gives the time of each column of values. Each row's `own` columns hold the rest of the time."""

    labels: dict[Column, str]
    own: list[Column]
    header_is_coarser: bool = False

    def times(self, rows: np.ndarray, columns: np.ndarray, options: ReadOptions, place: Describe) -> Times:
        """The times of the cells in the given rows and in the given ones of `labels`."""
        name = "date" if all(column.name.isdigit() for column in self.labels) else ""  # so 45292 is a serial number
        header = Column(name, pa.array(self.labels.values(), pa.string()).take(columns))
        if not self.own:
            return parse_times(header, options, place)
        own = Column("", joined(self.own).cells.take(rows))
        if self.header_is_coarser:
            return parse_times(join_time(header, own, role_of(self.own[0])), options, place)
        role = {4: "quarter", 12: "month", 52: "week", 53: "week"}.get(len(self.labels), "")
        return parse_times(join_time(own, header, role), options, place)


def find_header_times(cells: Cells, options: ReadOptions) -> HeaderTimes | None:
    """None for a table with a row for each time, which it is taken to be if an option picks among its columns."""
    told = options.times_in_header
    picks_columns = options.rows_are_steps or options.value_columns is not None or bool(options.covariates)
    if told and picks_columns:
        raise InputError("recipe.times_in_header=true goes with no value_columns, covariates or time_column=none")
    if told is False or picks_columns:
        return None
    try:
        # The index that pandas writes has no name, and may number series as well as steps.
        own = [column for column in find_time_columns(cells, options) if column.name or column.share(r"^\d+$") < 0.5]
    except NoTimeColumn:
        own = []
    found = _whole_times(cells, own, told) or _named_parts(cells, own) or _numbered(cells, own, told)
    if told and not found:
        raise InputError(
            f"recipe.times_in_header: {cells.path} has no dates, months, times of day or numbered steps among "
            f"{listed(cells.columns)}, or they do not divide the time of a row."
        )
    return found


def _named(cells: Cells, pattern: str) -> dict[Column, str]:
    labels = {column: column.name for column in cells.columns if re.match(pattern, column.name[:100])}
    return labels if len(labels) >= 3 else {}


def _either_way(cells: Cells, doubt: str) -> InputError:
    return InputError(
        f"{cells.path}: {doubt}. Set recipe.times_in_header=false if each column is a series, or else true."
    )


def _whole_times(cells: Cells, own: list[Column], told: bool | None) -> HeaderTimes | None:
    """Dates or years in the header, perhaps with the hours or the months down a column."""
    dates = _named(cells, DATE)
    if not (labels := dates or _named(cells, r"(1[89]|2[01])\d\d(\d\d){0,2}$")):
        return None
    roles, pattern = (("hour",), CLOCK) if dates else (("month", "quarter", "week"), _PART_OF_YEAR)
    for column in cells.without(*labels):
        if column.share(pattern) > 0.5 or (role_of(column) in roles and column.share(r"^[A-Za-z]?\d\d?$") > 0.5):
            return HeaderTimes(labels, [column], header_is_coarser=True)
    if dates and own and not told:
        raise _either_way(cells, f"it has times both in its header and in the column {own[0].name!r}")
    # Beside a column of times, 2001 and 2002 are more likely the numbers of shops.
    named_rows = not own and any(map(may_name_series, cells.without(*labels)))
    return HeaderTimes(labels, []) if dates or told or named_rows else None


def _named_parts(cells: Cells, own: list[Column]) -> HeaderTimes | None:
    """Times of day beside a date, or months or quarters beside a year."""
    if own and (labels := _named(cells, CLOCK)):
        return HeaderTimes(labels, own)
    years = [column for column in own or cells.columns[:5] if column.share(_YEAR) > 0.5][:1]
    labels = {column: column.key[:3] for column in _named(cells, _PART_OF_YEAR)}
    if not years or not labels or len(own) > 1:
        return None
    if " ".join(labels.values()) not in (_MONTHS, "q1 q2 q3 q4"):
        raise InputError(
            f"{cells.path}: the columns {listed(labels)} are not a whole calendar year, in English and in order. Put "
            "a date in each row, or set recipe.times_in_header=false if each column is a series."
        )
    return HeaderTimes(labels, years)


def _numbered(cells: Cells, own: list[Column], told: bool | None) -> HeaderTimes | None:
    """Columns such as d_1, d_2 and d_3, which may count steps or series."""
    runs: dict[str, dict[Column, str]] = {}
    for column in cells.columns:
        match = re.fullmatch(r"(\D*)([0-9]{1,9})", column.key)
        if match and not (holds_labels(column) and not column.share(r"^[+-]?[\d.,]+$")):  # M4 has the names under V1.
            runs.setdefault(match[1], {})[column] = str(int(match[2]))
    prefix, labels = max(runs.items(), key=lambda run: len(run[1]), default=("", {}))
    timelike = re.fullmatch(_TIME_PREFIX, prefix)
    if len(labels) < 3 or not (told or timelike or re.fullmatch(_NEUTRAL_PREFIX, prefix)):
        return None
    if not own:
        named_rows = any(map(may_name_series if timelike else holds_labels, cells.without(*labels)))
        return HeaderTimes(labels, own) if told or named_rows else None
    time = joined(own)
    divides = any(len(labels) in counts and time.share(pattern) > 0.5 for pattern, counts in _PARTS)
    if not divides or max(map(int, labels.values())) > len(labels) or time.share(r"[1-9]\d?:|:0?[1-9]") > 0.5:
        return None
    if told or (len(prefix) > 2 and timelike):
        return HeaderTimes(labels, own)
    if timelike or not prefix:
        raise _either_way(cells, f"{listed(labels)} may be {len(labels)} series, or the parts of each {own[-1].name!r}")
    return None
