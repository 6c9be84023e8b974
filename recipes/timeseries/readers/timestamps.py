"""Dates and times as people and programs write them: each possible reading is parsed, and one must stand out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

from ..series import DAY, SECOND
from .cells import Column, matches
from .read_options import ReadOptions
from .spacing import count_gaps

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?"
_SHAPES = [
    r"(?:\d\d?|\d{4})[-/.年] ?\d\d?[-/.月] ?(?:\d\d?|\d{4})[日.]?",
    rf"(?:\d{{1,4}}(?:st|nd|rd|th|\.)?[-/ ]?)?{_MONTH}[.,]?[-/ ]?(?:\d\d?(?:st|nd|rd|th)?[-/, ]+)?(?:\d\d?|\d{{4}})",
    rf"\d{{4}}(?:[-/ ]{_MONTH}|(?:[-/年]|[- ]?[mw])\d\d?月?|[- ]?q[1-4])|(?:\d\d?[-/]|q[1-4][- /]?)\d{{4}}",
]
_CLOCK = r"\d\d?[:-]\d\d(?:[:-]\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)?"
ISO = r"^\d{4}-\d\d-\d\d([T ][\d:.]+)?$"
_WEEKDAY = "(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
DATE = rf"(?i)^{_WEEKDAY}(?P<date>{'|'.join(_SHAPES)})(?:(?:t|,? +)(?P<clock>{_CLOCK}))?$"
# Layouts of a date's words. These can be read in one way only; the others depend on the order.
_CLEAR = ["%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y %b", "%b %Y", "%Y %m", "%m %Y", "%G w %V %u"]
_ORDERS = {
    "day first": ["%d %m %Y", "%d %m %y", "%d %b %y", "%b %y"],
    "month first": ["%m %d %Y", "%m %d %y", "%b %d %y", "%d %b %y", "%b %y"],
    "year first": ["%y %m %d", "%y %b %d"],
    "no year": ["%b %d"],
}
# Dates that are written as one number, by its digits. The first that fits is the usual one, if it has a whole year.
_COMPACT = {
    6: ["%Y%m", "%G%V", "%y%m%d", "%d%m%y", "%m%d%y"],
    8: ["%Y%m%d", "%d%m%Y", "%m%d%Y"],
    **{size: ["%Y%m%d%H%M%S"[: size - 2]] for size in (10, 12, 14)},
}
_YEAR_AND_WEEK = r"^((?:19|20)\d\d)(?:[-/._ ]?([0-4]\d|5[0-3])|[-/_ ](\d))(?:\.0)?$"
_COMPACT_YEARS = np.array(["1850", "2200"], "M8[us]").view(np.int64)
_NO_TIME = np.iinfo(np.int64).min
_ADVICE = "give its layout, as in recipe.date_format=%y-%m-%d."

Describe = Callable[[int], str]


class Times(NamedTuple):
    """`values` are microseconds since 1970 if `dated`, else step numbers.

    With a `zone` they are counted in UTC, and `wall` has the local times if those differ. With `ending`, a time is
    the end of its row's interval, as 24:00 is. `reading` names the reading that was taken, where there are several.
    """

    values: np.ndarray
    dated: bool = True
    zone: str | None = None
    wall: np.ndarray | None = None
    ending: bool = False
    reading: str = ""

    def take(self, rows: np.ndarray) -> Times:
        return self._replace(values=self.values[rows], wall=None if self.wall is None else self.wall[rows])


def looks_like_date(text: str) -> bool:
    return bool(re.match(DATE, text[:100]))


def parse_times(column: Column, options: ReadOptions, place: Describe) -> Times:
    """Read a column with no blank cell. Its name tells what plain numbers stand for."""
    if column.is_text and options.date_format is None and column.share(ISO) == 1:
        with contextlib.suppress(pa.ArrowInvalid):  # The slow way names the impossible date.
            column = Column(column.name, column.cells.cast(pa.timestamp("us")))
    if pa.types.is_timestamp(column.cells.type):
        instants = column.cells.cast(pa.int64()).to_numpy()
        if column.cells.type.tz is None:
            return Times(instants)
        return choose_clock(pc.local_timestamp(column.cells).cast(pa.int64()).to_numpy(), instants)

    def describe(index: int) -> str:
        return f"{place(int((column.codes == index).argmax()))}: {column.texts[index].as_py()[:60]!r}"

    if options.date_format is not None:
        layout = str(options.date_format)
        wall, offsets = _each(column.texts, lambda text: datetime.strptime(text, layout), describe)
        return _in_zone(wall, offsets, describe)._replace(reading=layout).take(column.codes)
    texts = _with_period_marks(pc.utf8_lower(pc.utf8_normalize(column.texts, "NFKC")), column.key)
    numeric = matches(texts, r"^-?\d{1,19}(\.\d*)?$")
    if numeric.mean() <= 0.5:
        return _from_texts(texts, options, describe).take(column.codes)
    if not numeric.all():
        raise InputError(f"{describe(int(numeric.argmin()))} is not a number like the other times")
    return _from_numbers(texts.cast(pa.float64()).to_numpy(), column.key, describe).take(column.codes)


def _only_regular(
    readings: dict[str, Times], describe: Describe, usual: str | None = None, heed_order: bool = False
) -> Times:
    """The reading that has far fewer gaps than each other one, or far fewer steps back, and not far more of either."""
    faults: dict[str, np.ndarray] = {}
    for name, times in readings.items():
        if not any(np.array_equal(times.values, readings[other].values) for other in faults):
            steps = np.diff(times.values)
            turns = min((steps > 0).sum(), (steps < 0).sum()) * heed_order
            faults[name] = np.array([count_gaps(times.values, times.dated), turns], float)
    for name, own in faults.items():
        rivals = [theirs for other, theirs in faults.items() if other != name]
        if all((theirs > 4 * own + 3).any() and not (own > 4 * theirs + 3).any() for theirs in rivals):
            return readings[name]._replace(reading=name + ", the only regular reading" * bool(rivals))
    if usual in readings:
        return readings[usual]._replace(reading=usual)
    settles = "recipe.dayfirst=true or false" if "step numbers" not in faults else "recipe.time_column=none for steps"
    first, second, *_ = (readings[name].values for name in faults)
    raise InputError(
        f"{describe(int((first != second).argmax()))} is ambiguous: it may be read as {' or '.join(faults)}, and the "
        f"other times do not decide. Set {settles}, or {_ADVICE}"
    )


def _strptime(texts: np.ndarray, layouts: list[str]) -> np.ndarray:
    """Each text by the first layout that fits it, or else _NO_TIME."""
    times = np.full(len(texts), _NO_TIME)
    for layout in layouts:
        if (rest := times == _NO_TIME).any():
            times[rest] = pd.to_datetime(texts[rest], format=layout, errors="coerce").as_unit("us").asi8
    return times


def _each(texts: pa.Array, parse: Callable[[str], datetime], describe: Describe) -> np.ndarray:
    """The wall-clock times, and their offsets from UTC or else _NO_TIME."""
    distinct, wall, offsets = texts.dictionary_encode(), [], []
    for text in distinct.dictionary.to_pylist():
        try:
            moment = parse(text)
            offsets.append(moment.utcoffset())
        except (ValueError, re.error) as error:
            where = describe(pc.index(texts, text).as_py())
            raise InputError(f"{where} is not a date ({str(error)[:100]}). Correct it, or {_ADVICE}") from None
        wall.append(moment.replace(tzinfo=None))
    columns = np.array(wall, "M8[us]"), np.array(offsets, "m8[us]")
    return np.array([column.view(np.int64) for column in columns])[:, distinct.indices]


def _from_texts(texts: pa.Array, options: ReadOptions, describe: Describe) -> Times:
    dates, clocks = (part.fill_null("") for part in pc.extract_regex(texts, DATE).flatten())
    ends_day = matches(clocks, r"^24:00(:00(\.0+)?)?([^:.\d]|$)")
    clocks = pc.if_else(ends_day, pc.utf8_replace_slice(clocks, 0, 2, "00"), clocks)
    clock, offsets = _each(clocks, _time_of_day, describe)
    distinct = dates.dictionary_encode()
    words = np.array([_words(date) for date in distinct.dictionary.to_pylist()], object)
    clear, days = _strptime(words, _CLEAR), {}
    for order in _ORDERS if options.dayfirst is None else ["day first" if options.dayfirst else "month first"]:
        days[order] = clear.copy()
        days[order][clear == _NO_TIME] = _strptime(words[clear == _NO_TIME], _ORDERS[order])
    readings = {
        order: _in_zone(day[distinct.indices] + clock + DAY * ends_day, offsets, describe)
        for order, day in days.items()
        if _NO_TIME not in day
    }
    if not readings:
        unread = max(((day == _NO_TIME)[distinct.indices] for day in days.values()), key=np.argmax)
        raise InputError(f"{describe(int(unread.argmax()))} is not a date like the others. Correct it, or {_ADVICE}")
    usual = "day first" if matches(distinct.dictionary, _MONTH).all() else None  # 13-Jan-24, as spreadsheets write
    # Rows that were sorted as text seem to be in order if the year is taken to come first.
    times = _only_regular(readings, describe, usual, heed_order=list(words) != sorted(words))
    if times.reading.startswith("no year") and _NO_TIME in clear:
        raise InputError(f"{describe(0)} seems to be a month and a day. Add the year, or {_ADVICE}")
    if np.ptp(times.values) > 80 * 365 * DAY and not matches(dates, r"\d{4}").all():
        latest = describe(int(times.values.argmax()))
        raise InputError(f"{latest} has a two-digit year of unclear century. Write years with four digits.")
    return times._replace(ending=bool(ends_day.any()), reading=times.reading * (_NO_TIME in clear))


def _time_of_day(clock: str) -> datetime:
    clock = re.sub(r"^(\d+)-(\d+)-?(?=(\d)?)", lambda m: f"{m[1]}:{m[2]}" + ":" * bool(m[3]), clock).replace(",", ".")
    return pd.Timestamp(f"1970-01-01 {clock.upper()}".strip()).to_pydatetime(warn=False)


def _words(date: str) -> str:
    """A date's numbers and month, with nothing but spaces between them."""
    date = re.sub(r"q([1-4])", lambda quarter: ("jan", "apr", "jul", "oct")[int(quarter[1]) - 1], date)
    words = [word if word.isdigit() else word[:3] for word in re.findall(rf"\d+|{_MONTH}|w", date)]
    return " ".join(words + ["1"] * ("w" in words))


def _with_period_marks(texts: pa.Array, key: str) -> pa.Array:
    """202107, 2021-07 and 07/2021 are weeks, and 20213 is a quarter, if the column's name says so."""
    if re.search("quarter|qtr", key):
        return pc.replace_substring_regex(texts, r"^(\d{4})[-/. ]?0?([1-4])$", r"\1q\2")
    if re.search("week|wk|woche|kw$", key):
        weeks = pc.replace_substring_regex(texts, r"^(\d\d?)[-/.]((?:19|20)\d\d)$", r"\2-\1")
        if matches(weeks, _YEAR_AND_WEEK).all():
            return pc.replace_substring_regex(weeks, _YEAR_AND_WEEK, r"\1w\2\3")
    return texts


def _compact_dates(numbers: np.ndarray) -> dict[str, Times]:
    size, readings = (len(str(int(numbers.max()))) + 1) // 2 * 2, {}  # A spreadsheet drops a leading zero.
    for layout in _COMPACT.get(size, []):
        weeks = layout == "%G%V"
        for some in (numbers[:100], numbers):  # A few rows rule out most layouts quickly.
            digits = np.array([f"{number:0{size}.0f}" + "1" * weeks for number in some], object)
            times = _strptime(digits, [layout + "%u" * weeks])
            if not (_COMPACT_YEARS[0] <= times.min() and times.max() < _COMPACT_YEARS[1]):
                break
        else:
            readings[layout] = Times(times)
    return readings


def _from_numbers(numbers: np.ndarray, key: str, describe: Describe) -> Times:
    low, high, whole = numbers.min(), numbers.max(), (numbers % 1 == 0) & (np.abs(numbers) < 1e15)
    readings = _compact_dates(numbers) if whole.all() else {}
    usual = next((layout for layout in readings if layout[:2] in ("%Y", "%G")), None)
    if not usual and re.search("date|datum|stamp|month|^ds$", key) and low >= 10_000 and high < 80_000:
        return Times(np.round((numbers - 25_569) * 86_400).astype(np.int64) * SECOND, reading="serial numbers")
    for per_second in (1, 1e3, 1e6, 1e9):
        if not usual and 3e8 * per_second <= low and high < 5e9 * per_second:
            return Times(np.round(numbers / per_second * 1000).astype(np.int64) * 1000, zone="UTC", reading="Unix time")
    if not whole.all():
        raise InputError(f"{describe(int(whole.argmin()))} is neither a date nor a whole step number")
    for base in (10, 100, 1000) if len(numbers) > 4 else ():
        years, parts = np.divmod(numbers, base)
        counted = 1900 <= years.min() < years.max() < 2100 and 1 <= parts.min() < parts.max() < 0.6 * base
        if counted and (not readings or (usual == "%G%V" and parts.max() == 13)):  # Some firms have 13 periods.
            raise InputError(
                f"{describe(int(parts.argmax()))} may be a step number, or a year and a part of it. Write it as in "
                "2021-W07 or 2021Q3; give its layout, as in recipe.date_format=%Y%j; or set "
                "recipe.time_column=none if each row is the next step."
            )
    return _only_regular(readings | {"step numbers": Times(numbers.astype(np.int64), dated=False)}, describe, usual)


def _in_zone(wall: np.ndarray, offsets: np.ndarray, describe: Describe) -> Times:
    zoned = offsets != _NO_TIME
    if zoned.any() and not zoned.all():
        raise InputError(f"{describe(int(zoned.argmin()))} has no time zone, though other times have one")
    return choose_clock(wall, wall - offsets) if zoned.any() else Times(wall)


def choose_clock(wall: np.ndarray, instants: np.ndarray, zone: str = "UTC") -> Times:
    """Days and months follow the wall clock across daylight saving; hours follow UTC."""
    if not (wall % DAY).any() or (np.ptp(wall % DAY) == 0 and np.ptp(instants % DAY) > 0):
        return Times(wall, zone="UTC" if zone == "UTC" and np.array_equal(wall, instants) else None)
    return Times(instants, zone=zone, wall=wall)
