"""Finding the time of each row of a table."""

from __future__ import annotations

import re
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

from .cells import Cells, Column, as_text, listed, matches, pair_codes
from .id_columns import may_name_series
from .read_options import ReadOptions
from .timestamps import DATE, Times, parse_times

# In order of preference.
TIME_NAMES = (
    *("timestamp", "datetime", "date", "ds", "time", "period", "datum", "fecha", "dt", "ts", "timeidx", "timeindex"),
    *("timestep", "step", "t", "year", "quarter", "month", "week", "day", "hour"),
)
_OTHER_NAMES = "isoyear|(year|yr|cal|iso)(week|wk|month)|(yy)?yy(mm|ww|mmdd)"
CLOCK = r"^\d\d?:\d\d"
_NOT_DATA = r"(?i)^(#|```|(grand )?totals?\b|sum\b|summe\b|average\b|mean\b|source\b|notes?\b)"
_CALENDARS = [("year", "month", "day", "hour", "minute"), ("year", "quarter"), ("year", "week")]
_SPELLINGS = {
    "year": "isoyear",
    "month": "mo|mon|mnth|monthno|monthnum",
    "quarter": "qtr",
    "week": "wk|weekno|weeknum|weeknumber|weekofyear|isoweek",
    "day": "dy|dayofmonth",
    "hour": "hr|he|hourofday|hourending|hourbeginning|stunde|heure|hora",
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split("|")}
_MIDNIGHT = r"(?i)[ T](0?0:00(:00(\.0+)?)?|12:00(:00)? ?am)$"
_INTERVAL = r"^(\d\d?:\d\d) ?[-–] ?(\d\d?:\d\d)$"


class NoTimeColumn(InputError):
    """The rows have no time, though the header may."""


def role_of(column: Column) -> str:
    """The part of a time that a column's name stands for, or else the name."""
    return _ROLES.get(column.key, column.key)


def find_time_columns(cells: Cells, options: ReadOptions) -> list[Column]:
    """One column; or a date and a time of day; or year, month and so on; or none, if the rows are the steps."""
    if options.rows_are_steps:
        return []
    named = cells.find(options.time_column, "time_column")
    if len(named) > 1:
        return named
    main = named[0] if named else _main_column(cells, options)
    roles = {role_of(column): column for column in cells.columns[::-1]}
    if role_of(main) == "year":
        runs = [next((parts[:n] for n, part in enumerate(parts) if part not in roles), parts) for parts in _CALENDARS]
        return [roles[part] for part in max(runs, key=len)]
    if main.share(DATE) <= 0.5 or _has_clock(main):
        return [main]
    others = cells.without(main, *cells.find(options.id_columns, "id_columns"))
    for column in others:
        if role_of(column) in ("time", "zeit", "uhrzeit", "hour") and column.share(CLOCK) > 0.5:
            return [main, column]
        hours = role_of(column) == "hour" and column.share(r"^(1?\d|0\d|2[0-5])(\.0)?$") == 1
        if hours and (column.key == "hour" or len(main.texts) < len(cells.lines)):
            return [main, column, roles["minute"]] if "minute" in roles else [main, column]
    clocks = [column for column in others if column.share(CLOCK) > 0.5]
    if not clocks or not _repeats(cells, main, clocks, options):
        return [main]
    if len(clocks) > 1:
        raise InputError(
            f"{cells.path}: any of {listed(clocks)} may be the time of day. Name one after the date, as in "
            f"recipe.time_column=[{main},{clocks[0]}]."
        )
    return [main, *clocks]


def _has_clock(column: Column) -> bool:
    return column.share(":") > column.share(_MIDNIGHT)


def _repeats(cells: Cells, time: Column, rivals: list[Column], options: ReadOptions) -> bool:
    """Whether many rows share a time, and also all the labels that might tell their series apart."""
    labels = cells.find(options.id_columns, "id_columns") + list(filter(may_name_series, cells.without(time, *rivals)))
    codes = reduce(pair_codes, (column.codes for column in labels), time.codes)
    return codes.max() + 1 <= 0.9 * len(codes)


def _main_column(cells: Cells, options: ReadOptions) -> Column:
    keys = {column.key: column for column in cells.columns[::-1]}
    named = [keys[name] for name in TIME_NAMES if name in keys]
    candidates = (column for column in dict.fromkeys([*named, *cells.columns]) if column.cells.type != pa.float64())
    if dated := [column for column in candidates if column.share(DATE) > 0.5]:
        return _among_dates(cells, dated, options) if len(dated) > 1 else dated[0]
    named += [column for column in cells.columns if re.fullmatch(_OTHER_NAMES, column.key)]
    index = cells.columns[0]  # as pandas writes it
    if named or (not index.name and index.share(r"^\d+(\.0)?$") > 0.5):
        return [*named, index][0]
    raise NoTimeColumn(
        f"{cells.path} has no column of dates among {listed(cells.columns)}. Name it with recipe.time_column; or set "
        "recipe.time_column=none if each row is the next step, or recipe.times_in_header=true if each column is."
    )


def _among_dates(cells: Cells, dated: list[Column], options: ReadOptions) -> Column:
    """The first, unless its rows repeat and another divides its periods. With no usual name, all must agree with it."""
    main, finest = dated[0], max(dated, key=lambda column: len(column.texts))
    if _has_clock(finest) and finest is not main and _repeats(cells, main, dated, options):
        rows = np.flatnonzero(finest.rows_with(DATE))
        times = parse_times(Column("", finest.cells.take(rows)), options, lambda n: cells.place(rows[n]))
        if np.count_nonzero(np.diff(main.codes[rows[times.values.argsort()]])) < len(main.texts):
            return finest
    if main.key not in TIME_NAMES and any(pair_codes(main.codes, c.codes).max() >= len(main.texts) for c in dated):
        raise InputError(f"{cells.path}: any of {listed(dated)} may be the time. Name it in recipe.time_column.")
    return main


def drop_rows_without_time(cells: Cells, columns: list[Column]) -> list[tuple[str, str]]:
    """Pass over empty rows, units, comments and totals, and list the rows that have values but no time."""
    if not columns:  # An empty line among the rows may be a missing value, so only those at the end go.
        filled = np.any([matches(as_text(column.cells), ".") for column in cells.columns], axis=0)
        cells.keep(np.logical_or.accumulate(filled[::-1])[::-1])
        return []
    time = columns[0]
    timeless = (
        time.rows_with(r"^\D*$|" + _NOT_DATA) if time.is_text else time.cells.is_null(nan_is_null=True).to_numpy()
    )
    if not len(rows := np.flatnonzero(timeless)):
        return []
    flat = pa.concat_arrays([as_text(column.cells.take(rows)).combine_chunks() for column in cells.columns])
    numbers, labelled = (matches(flat, pattern).reshape(-1, len(rows)).any(0) for pattern in (r"^[+-]?\d", _NOT_DATA))
    worded = matches(as_text(time.cells.take(rows)), ".")  # It is a month's name, or else a fault to be named.
    timeless[rows[numbers & ~labelled & worded]] = False
    left_out = [(cells.place(row), "it has values but no time") for row in rows[numbers & ~labelled & ~worded]]
    cells.keep(~timeless)
    return left_out


def read_times(cells: Cells, columns: list[Column], options: ReadOptions) -> Times:
    if not columns:
        return Times(np.arange(len(cells.lines)), dated=False)
    times = parse_times(joined(columns), options, cells.place)
    first = times.values[0].astype("M8[us]").item() if times.dated else f"step {times.values[0]}"
    how = f" ({times.reading}: {columns[0].sample[0][:40]!r} is {first}{' UTC' * bool(times.zone)})"
    cells.notes.append(f"Times are from {listed(columns) or 'the first column'}{how * bool(times.reading)}.")
    named_as_end = re.search("ending|^he$|(interval|period|hour)end", columns[-1].key)
    return times._replace(ending=times.ending or bool(named_as_end))


def joined(columns: list[Column]) -> Column:
    """The parts of a time as one column."""
    return reduce(lambda time, part: join_time(time, part, role_of(part)), columns)


def join_time(coarse: Column, fine: Column, role: str) -> Column:
    """Write the next finer part after each time. Unless `role` names the part, it follows from the two."""
    time, part = (pc.replace_substring_regex(column.texts, r"^(\d+)\.0$", r"\1") for column in (coarse, fine))
    if role == "minute":
        time, joint, part = pc.replace_substring_regex(time, ":00$", ""), ":", pc.utf8_lpad(part, 2, "0")
    elif coarse.share(r"^\d{4}(\.0)?$") > 0.5:
        joint = {"month": "-", "quarter": "Q", "week": "W"}.get(role) or {4: "Q", 52: "W", 53: "W"}.get(len(part), "-")
        part = pc.replace_substring_regex(part, r"^[MmQqWw](\d+)$", r"\1")
    elif coarse.share(r"^\d{4}-\w+$") > 0.5:
        joint = "-"
    else:
        time, joint, part = pc.replace_substring_regex(time, _MIDNIGHT, ""), " ", _as_clock(part, role)
    return Column("", pc.binary_join_element_wise(time.take(coarse.codes), part.take(fine.codes), joint))


def _as_clock(part: pa.Array, role: str) -> pa.Array:
    """Times of day from intervals such as 09:00-09:15, from hours, from 915, or from the numbered slots of a day."""
    if matches(part, _INTERVAL).all() and len(pc.unique(pc.replace_substring_regex(part, _INTERVAL, r"\2"))) > 2:
        return pc.replace_substring_regex(part, _INTERVAL, r"\1")  # With one or two endings, those are zones.
    if not matches(part, r"^\d{1,4}$").all():
        return pc.replace_substring_regex(part, r"(?i)^(\d\d?) ?([ap]m)$", r"\1:00 \2")
    numbers = part.cast(pa.int64()).to_numpy()
    if role == "hour" or numbers.max() <= 25:
        minutes = 60 * numbers
    elif numbers.max() > 300:
        minutes = numbers // 100 * 60 + numbers % 100
    else:
        slots = min((48, 96, 144, 288), key=lambda count: abs(count - numbers.max()))
        minutes = (numbers - min(numbers.min(), 1)) * (24 * 60 // slots)
    return pa.array([f"{minute // 60}:{minute % 60:02}" for minute in minutes])
