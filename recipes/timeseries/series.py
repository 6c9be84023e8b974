"""Series on a regular grid of time, as every reader returns them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from resilient import InputError

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

Unit = Literal["step", "microsecond", "weekday", "month", "month end"]

# pandas' aliases, old and new, and the words of the Monash archive.
_ALIASES: dict[str, tuple[Unit, int]] = {
    alias: (unit, count)  # type: ignore[misc]
    for aliases, unit, count in [
        ("l milliseconds", "microsecond", 1000),
        ("s sec second seconds secondly", "microsecond", SECOND),
        ("t min minute minutes minutely", "microsecond", 60 * SECOND),
        ("half_hourly", "microsecond", HOUR // 2),
        ("h hour hours hourly", "microsecond", HOUR),
        ("d day days daily", "microsecond", DAY),
        ("w week weeks weekly", "microsecond", 7 * DAY),
        ("b", "weekday", 1),
        ("m me ms month months monthly", "month", 1),
        ("q qe qs quarter quarters quarterly", "month", 3),
        ("a as y ye ys year years yearly annual", "month", 12),
    ]
    for alias in aliases.split()
}


@dataclass(frozen=True)
class Frequency:
    """The distance between two values. The unit "step" is for series that are numbered and not dated."""

    unit: Unit
    count: int = 1

    @classmethod
    def parse(cls, text: object, where: str) -> Frequency:
        """Read an alias such as "15min", "W-SUN" or "monthly". `where` names its origin in the error."""
        match = re.fullmatch(r"([1-9]\d{0,3})?[ _]?([A-Za-z_]+)(-[A-Za-z]{3})?", str(text).strip())
        alias = "" if not match else "l" if match[2] == "ms" else match[2].lower()
        if not match or alias not in _ALIASES:
            raise InputError(f"{where}: {text!r} is not a frequency. Examples: 15min, h, D, B, W, M, Q, Y.")
        unit, count = _ALIASES[alias]
        return cls(unit, count * int(match[1] or 1))

    def __str__(self) -> str:
        unit, count = str(self.unit).removesuffix(" end"), self.count
        if unit == "microsecond":
            sizes = {"week": 7 * DAY, "day": DAY, "hour": HOUR, "minute": 60 * SECOND, "second": SECOND, unit: 1}
            unit, count = next((name, count // size) for name, size in sizes.items() if count % size == 0)
        return f"{count} {unit}{'s' * (count > 1)}"

    @property
    def days(self) -> float:
        """The usual distance in days, for dated series."""
        return self.count * {"microsecond": 1 / DAY, "weekday": 1.4}.get(self.unit, 30.44)

    @property
    def season(self) -> int:
        """The values in the usual cycle: an hour for seconds, a day below daily, a week for days, else a year."""
        if self.unit == "microsecond":
            if self.count >= DAY:
                return {DAY: 7, 7 * DAY: 52}.get(self.count, 1)
            cycle = HOUR if self.count < 60 * SECOND else DAY
        else:
            cycle = {"step": 1, "weekday": 5}.get(self.unit, 12)
        return cycle // self.count if cycle % self.count == 0 and self.count * 3600 >= cycle else 1

    def ordinals(self, times: np.ndarray) -> np.ndarray:
        """Times counted in this frequency's unit."""
        if self.unit in ("step", "microsecond"):
            return times
        days = (times // DAY).astype("M8[D]")
        if self.unit == "weekday":
            return np.busday_count(np.datetime64("1900-01-01"), days)
        return days.astype("M8[M]").astype(np.int64)

    def advance(self, start: int, steps: np.ndarray) -> np.ndarray:
        """The times that lie `steps` after `start`. Times are step numbers, or microseconds since 1970."""
        distance = steps.astype(np.int64) * self.count
        if self.unit in ("step", "microsecond"):
            return start + distance
        day, time_of_day = np.datetime64(start // DAY, "D"), start % DAY
        if self.unit == "weekday":
            days = np.busday_offset(day, distance, roll="forward")
        else:
            month = day.astype("M8[M]")
            months = month + distance.astype("m8[M]")
            days = (months + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
            if self.unit == "month":
                days = np.minimum(days, months.astype("M8[D]") + (day - month))
        return days.astype(np.int64) * DAY + time_of_day


@dataclass(frozen=True)
class Series:
    """`values` is float32 with NaN for a gap. `start` is a time as in `Frequency.advance`.

    With a `zone`, times are counted in UTC and shown in that zone. `covariates` (columns, time) starts with `values`,
    and may reach further into the future.
    """

    name: str
    values: np.ndarray
    start: int = 0
    frequency: Frequency = Frequency("step")
    zone: str | None = None
    covariates: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    @cached_property
    def span(self) -> tuple[int, int]:
        """The position of the first value, and the position after the last."""
        missing = np.isnan(self.values)
        return int(missing.argmin()), len(missing) - int(missing[::-1].argmin())

    def without_long_tail(self, horizon: int) -> Series:
        """A gap of a horizon or more at the end means that the series stopped. A shorter one is an ordinary gap."""
        end = self.span[1]
        return replace(self, values=self.values[:end]) if len(self.values) - end >= horizon else self

    def covariates_between(self, begin: int, end: int) -> np.ndarray:
        """A copy (columns, end - begin), with NaN at the positions that the table does not have."""
        window = np.full((len(self.covariates), end - begin), np.nan, np.float32)
        held = self.covariates[:, max(begin, 0) : max(end, 0)]
        window[:, max(-begin, 0) :][:, : held.shape[1]] = held
        return window

    def wall_clock(self, first: int, count: int) -> np.ndarray:
        """The local times of `count` positions from `first`."""
        times = self.frequency.advance(self.start, np.arange(first, first + count))
        return times if self.zone in (None, "UTC") else to_wall_clock(times, str(self.zone))

    def timestamps(self, first: int, count: int) -> list[str]:
        """The times of `count` positions from `first`, which may lie past the end, in ISO 8601."""
        times = self.frequency.advance(self.start, np.arange(first, first + count))
        if self.frequency.unit == "step":
            return [str(time) for time in times]
        if self.zone not in (None, "UTC"):
            return [str(time) for time in pd.DatetimeIndex(times.astype("M8[us]"), tz="UTC").tz_convert(self.zone)]
        spacing = self.frequency.count if self.frequency.unit == "microsecond" else DAY
        finest = np.gcd(self.start, spacing)
        unit: Literal["D", "s", "us"] = "D" if finest % DAY == 0 and not self.zone else "us" if finest % SECOND else "s"
        texts = np.datetime_as_string(times.astype("M8[us]"), unit)
        return [str(text).replace("T", " ") + "+00:00" * bool(self.zone) for text in texts]


def to_wall_clock(instants: np.ndarray, zone: str) -> np.ndarray:
    """What the clocks of a zone show at the given times of UTC. Both are microseconds since 1970."""
    local = pd.DatetimeIndex(instants.astype("M8[us]"), tz="UTC").tz_convert(zone).tz_localize(None)
    return local.to_numpy().astype("M8[us]").astype(np.int64)


@dataclass
class Collection:
    """What a file holds: series of one frequency, what was refused, and the horizon and season if it states them.

    `id_columns` and `value_columns` are those of a table with a row for each time.
    `unused` names the columns of a table that were given no role, and `categories` are those of its text covariates.
    `notes` say how the file was read.
    """

    series: list[Series]
    left_out: list[tuple[str, str]] = field(default_factory=list)
    horizon: int | None = None
    season: int | None = None
    id_columns: list[str] = field(default_factory=list)
    value_columns: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    categories: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
