"""How far apart the rows of a table are, and moving them to the grid that `recipe.freq` asks for.

`times` are sorted within each series, whose first row `opens` marks.
"""

from __future__ import annotations

import numpy as np

from ..series import DAY, Frequency
from .read_options import ReadOptions

_WEEKDAYS = ["MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"]
_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_FIRST_MONDAY = 4 * DAY


def is_month_end(times: np.ndarray) -> np.ndarray:
    return _day_of_month(times + DAY) == 1


def _day_of_month(times: np.ndarray) -> np.ndarray:
    days = (times // DAY).astype("M8[D]")
    return (days - days.astype("M8[M]")).astype(np.int64) + 1


def _gaps(ordinals: np.ndarray, opens: np.ndarray) -> dict[int, int]:
    """How often each distance occurs between the rows of a series. Counting whole runs is quick."""
    gaps = np.diff(ordinals)
    gaps[opens[1:]] = 0
    runs = np.flatnonzero(np.append(gaps[1:] != gaps[:-1], True)[: len(gaps)])
    sizes, which = np.unique(gaps[runs], return_inverse=True)
    counts = np.bincount(which, np.diff(runs, prepend=-1)).astype(np.int64)
    return {size: count for size, count in zip(sizes.tolist(), counts.tolist()) if size > 0}


def _spacing(gaps: dict[int, int]) -> int:
    """The smallest gap that is common, so that one stray row cannot make the grid finer."""
    most = max(gaps.values(), default=0)
    return next((size for size, count in gaps.items() if 5 * count >= most), 1)


def infer_frequency(
    times: np.ndarray, opens: np.ndarray, dated: bool = True, expected: Frequency | None = None
) -> Frequency:
    gaps = _gaps(times, opens)
    spacing = _spacing(gaps)
    if not dated:
        return Frequency("step", spacing)
    if not gaps:
        return expected or Frequency("microsecond", DAY)
    uneven = any(size % spacing for size in gaps)
    if spacing >= 26 * DAY:
        days, ends = _day_of_month(times), is_month_end(times)
        if ends.all() or np.ptp(days) == 0 or uneven:
            months = _spacing(_gaps(Frequency("month").ordinals(times), opens))
            at_end = ends.all() or (days.min() >= 26 and days.max() == 31)
            return Frequency("month end" if at_end else "month", months)
    weekends = spacing == DAY and not uneven and (gaps.get(3 * DAY, 0) >= 2 or expected == Frequency("weekday"))
    if weekends and np.is_busday((times // DAY).astype("M8[D]")).all():
        return Frequency("weekday")
    return Frequency("microsecond", spacing)


def count_gaps(times: np.ndarray, dated: bool) -> int:
    """How many times a regular grid through all of them would lack. They may be in any order."""
    times = np.unique(times)
    opens = np.arange(len(times)) == 0
    frequency = infer_frequency(times, opens, dated)
    if off_grid(times, opens, frequency).any():
        frequency = Frequency("step", int(np.gcd.reduce(np.diff(times))))
    return int(np.ptp(frequency.ordinals(times))) // frequency.count + 1 - len(times)


def off_grid(times: np.ndarray, opens: np.ndarray, frequency: Frequency) -> np.ndarray:
    """The rows that are not a whole number of steps after the row before."""
    gaps = np.diff(frequency.ordinals(times))
    off = gaps != frequency.count
    off[off] = gaps[off] % frequency.count != 0
    if frequency.unit == "month":  # The first or last working day of a month moves by a few days.
        off |= np.abs(np.diff(_day_of_month(times))) > 4
    return np.append(False, off) & ~opens


def to_periods(
    times: np.ndarray, opens: np.ndarray, frequency: Frequency, options: ReadOptions, offset: int
) -> tuple[Frequency, np.ndarray]:
    """Rows that lie on a grid of this frequency keep their times. Others take the start of the period they are in.

    `offset` is how far the wall clock is ahead of `times`.
    """
    size = frequency.count
    if frequency.unit == "microsecond" and size % DAY:
        if not np.ptp(times % size):
            return frequency, times
        past = (times + offset) % size
        # Readings that all lie near the slots are a clock's jitter, so one that is a little early belongs to the next.
        if options.repeats != "sum" and np.mean(np.minimum(past, size - past) < size / 4) > 0.9:
            return frequency, times - past + size * (past > 3 * size / 4)
        return frequency, times - past

    days = times // DAY * DAY if np.ptp(times % DAY) else times
    one_day_a_slot = sum(_gaps(days, opens).values()) == sum(_gaps(frequency.ordinals(days), opens).values())
    if frequency.unit == "weekday" or (one_day_a_slot and not off_grid(days, opens, frequency).any()):
        at_end = frequency.unit == "month" and is_month_end(days).all()
        return Frequency("month end", size) if at_end else frequency, days

    # As in pandas, W-SAT and Q-MAR name where a period ends, and QS-APR where it starts.
    alias, _, anchor = str(options.freq).upper().partition("-")
    if frequency.unit == "month":
        first = _MONTHS.index(anchor) + (not alias.endswith("S")) if anchor in _MONTHS else 0
        months = frequency.ordinals(days)
        return frequency, (months - (months - first) % size).astype("M8[M]").astype("M8[us]").astype(np.int64)
    origin = days.min() // DAY * DAY
    if size % (7 * DAY) == 0:
        weekday = _WEEKDAYS.index(anchor) + 1 if anchor in _WEEKDAYS else 0
        origin -= (origin - _FIRST_MONDAY - weekday * DAY) % (7 * DAY)
    return frequency, days - (days - origin) % size


def rows_in_period(start: int, position: int, frequency: Frequency, source: Frequency, time: int) -> tuple[int, int]:
    """How many times of a `source` grid through `time` lie before it, and after it, in its period of a series."""
    begin, end = frequency.advance(start, np.array([position, position + 1]))
    first, own, following = source.ordinals(np.array([begin, time, end]))
    return int(own - first) // source.count, int(following - own - 1) // source.count
