"""How far apart the rows of a table are. `times` are sorted within each series, whose first row `opens` marks."""

from __future__ import annotations

import numpy as np

from ..series import DAY, Frequency


def is_month_end(times: np.ndarray) -> np.ndarray:
    return _day_of_month(times + DAY) == 1


def _day_of_month(times: np.ndarray) -> np.ndarray:
    days = (times // DAY).astype("M8[D]")
    return (days - days.astype("M8[M]")).astype(np.int64) + 1


def gaps_between(ordinals: np.ndarray, opens: np.ndarray) -> np.ndarray:
    gaps = np.diff(ordinals)[~opens[1:]]
    return gaps[gaps > 0]


def _spacing(gaps: np.ndarray) -> int:
    """The smallest gap that is common, so that one stray row cannot make the grid finer."""
    sizes, counts = np.unique(gaps, return_counts=True)
    return int(sizes[counts * 5 >= counts.max()][0]) if len(sizes) else 1


def infer_frequency(times: np.ndarray, opens: np.ndarray, dated: bool, expected: Frequency | None) -> Frequency:
    gaps = gaps_between(times, opens)
    spacing = _spacing(gaps)
    if not dated:
        return Frequency("step", spacing)
    if not len(gaps):
        return expected or Frequency("microsecond", DAY)
    if spacing >= 26 * DAY:
        days, ends = _day_of_month(times), is_month_end(times)
        if ends.all() or np.ptp(days) == 0 or (gaps % spacing).any():
            months = _spacing(gaps_between(Frequency("month").ordinals(times), opens))
            at_end = ends.all() or (days.min() >= 26 and days.max() == 31)
            return Frequency("month end" if at_end else "month", months)
    if spacing == DAY and np.is_busday((times // DAY).astype("M8[D]")).all() and not (gaps % DAY).any():
        weekends = np.count_nonzero(gaps == 3 * DAY)
        if weekends >= 2 or expected == Frequency("weekday"):
            return Frequency("weekday")
    return Frequency("microsecond", spacing)


def first_stray(times: np.ndarray, opens: np.ndarray, frequency: Frequency) -> int | None:
    off = np.concatenate([[False], np.diff(frequency.ordinals(times)) % frequency.count != 0]) & ~opens
    if frequency.unit == "month":
        # The first or last working day of a month moves by a few days.
        days = _day_of_month(times)
        off |= np.concatenate([[False], np.abs(np.diff(days)) > 4]) & ~opens
    if not off.any():
        return None
    row = int(off.argmax())
    first_row_is_the_stray = opens[row - 1] and row + 1 < len(off) and not off[row + 1] and not opens[row + 1]
    return row - 1 if first_row_is_the_stray else row
