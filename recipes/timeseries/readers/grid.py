"""Putting timestamped rows on a regular grid: sorted, with gaps as NaN and repeats named."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from resilient import InputError

from ..series import DAY, Frequency, Series, to_wall_clock
from .read_options import ReadOptions
from .spacing import first_stray, infer_frequency, rows_in_period, to_periods
from .timestamps import Times, choose_clock

log = logging.getLogger(__name__)

MAX_GRID_VALUES = 200_000_000
MAX_EXPANSION = 100
ALWAYS_ALLOWED_POINTS = 1_000_000


class Rows(NamedTuple):
    """A table's rows: the number of each one's group, its time, and its `values` (columns, rows).

    `names[group][column]` is the name of a series. Any further columns are the covariates of the group's series.
    `place(row)` gives a row's file and line.
    """

    groups: np.ndarray
    times: Times
    values: np.ndarray
    names: list[list[str]]
    place: Callable[[int], str]


def to_series(rows: Rows, options: ReadOptions, expected: Frequency | None) -> list[Series]:
    """A group's series end at its last row with a value. Later rows are the future, and give only covariates.

    `expected` is the frequency to take when the rows are too few to show their own.
    """
    clock = _on_one_clock(rows.times, rows.groups, options, rows.place)
    order, groups, stated = _sorted(rows.groups, clock.values)
    values = rows.values if order is None else rows.values.take(order, 1)
    opens = np.concatenate([[True], groups[1:] != groups[:-1]])
    firsts, lasts, targets = np.flatnonzero(opens), np.flatnonzero(np.roll(opens, -1)), len(rows.names[0])

    def place(row: int) -> str:
        return rows.place(row if order is None else order[row])

    if clock.dated and options.frequency:
        offset = 0 if clock.wall is None else int((clock.wall - clock.values)[0 if order is None else order[0]])
        if rows.times.ending and (own := infer_frequency(stated, opens, True, None)).days < min(
            1, options.frequency.days
        ):
            stated = stated - own.count  # The hour that ends at 24:00 is the last of its day.
        frequency, times = to_periods(stated, opens, options.frequency, options, offset)
    else:
        frequency, times = _own_frequency(stated, opens, clock.dated, expected, place), stated

    ordinals = frequency.ordinals(times)
    positions = ordinals[firsts].repeat(lasts + 1 - firsts)
    np.floor_divide(np.subtract(ordinals, positions, out=positions), frequency.count, out=positions)
    filled = ~np.isnan(values[:targets]).all(0)
    ends = positions[lasts] + 1 if filled[lasts].all() else np.maximum.reduceat((positions + 1) * filled, firsts)
    if options.gaps == "zero" and filled.any():
        # An item that was not sold lately has no late rows, but the table still covers those days.
        ends = np.where(ends > 0, (ordinals[filled].max() - ordinals[firsts]) // frequency.count + 1, 0)
    lengths = np.maximum(positions[lasts] + 1, ends)
    _check_size(lengths, positions, len(values), frequency, place)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    slots = offsets[:-1].repeat(lasts + 1 - firsts)
    slots += positions

    grid = np.full((len(values), offsets[-1]), np.nan, np.float32)
    tables = [grid[:, begin:end] for begin, end in zip(offsets, offsets[1:])]
    by_group = [
        [Series(name, table[n, :end], start, frequency, clock.zone, table[targets:]) for n, name in enumerate(names)]
        for names, table, end, start in zip(rows.names, tables, ends, times[firsts].tolist())
    ]
    repeats = np.flatnonzero(slots[1:] == slots[:-1])
    if len(repeats) and options.repeats == "refuse":
        row = int(repeats[0])
        raise _repeat_error(by_group[groups[row]][0], positions[row], place(row), place(row + 1), len(repeats))
    if len(repeats):
        slots, values = _merged(slots, values, targets, options.repeats)
    with np.errstate(over="ignore"):
        grid[:, slots if len(slots) < offsets[-1] else slice(None)] = values
    if options.gaps == "zero":
        for table, end in zip(tables, ends):
            table[:targets, :end][np.isnan(table[:targets, :end])] = 0.0
    if options.repeats == "sum" and clock.dated and options.frequency and filled.any():
        _mask_partial_sums(by_group, groups[filled], stated[filled], options.gaps == "zero")
    return [one for series in by_group for one in series]


def _sorted(groups: np.ndarray, times: np.ndarray) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The order by group, then time, then row, or None if it is the rows' own; and the groups and times in it."""
    if (groups[1:] >= groups[:-1]).all() and ((times[1:] >= times[:-1]) | (groups[1:] > groups[:-1])).all():
        return None, groups, times
    (ranks, distinct), sizes = pd.factorize(times, size_hint=1 << 10), np.bincount(groups)
    ranks, distinct = distinct.argsort().argsort()[ranks], np.sort(distinct)
    row_bits, time_bits = len(times).bit_length(), len(distinct).bit_length()
    if row_bits + time_bits + len(sizes).bit_length() > 63:
        order = np.lexsort((times, groups))
        return order, groups[order], times[order]
    # Sorting one packed integer takes a fraction of the time of `lexsort`.
    packed = np.left_shift(groups, time_bits, dtype=np.int64)
    packed |= ranks
    packed <<= row_bits
    packed |= np.arange(len(times), dtype=np.uint32)
    packed.sort()
    order = np.bitwise_and(packed, (1 << row_bits) - 1, out=ranks)
    packed >>= row_bits
    packed &= (1 << time_bits) - 1
    return order, np.arange(len(sizes), dtype=np.int32).repeat(sizes), distinct[packed]


def _own_frequency(
    times: np.ndarray, opens: np.ndarray, dated: bool, expected: Frequency | None, place: Callable[[int], str]
) -> Frequency:
    frequency = infer_frequency(times, opens, dated, expected)
    if (stray := first_stray(times, opens, frequency)) is not None:
        raise InputError(
            f"{place(stray)}: the time is off the table's grid of {frequency}. Correct it, or set recipe.freq (as in "
            "15min, h, D or M) to move each row to its slot in that grid."
        )
    return frequency


def _check_size(
    lengths: np.ndarray, positions: np.ndarray, columns: int, frequency: Frequency, place: Callable[[int], str]
) -> None:
    points = lengths.sum(dtype=np.float64)
    limit = min(max(ALWAYS_ALLOWED_POINTS, MAX_EXPANSION * len(positions)), MAX_GRID_VALUES // columns)
    if points > limit:
        raise InputError(
            f"{place(int(np.diff(positions, prepend=0).argmax()))} follows the longest gap of a table whose "
            f"{len(positions):,} rows would fill a grid of {points:,.0f} times, {frequency} apart; the limit for it is "
            f"{limit:,}. Correct the time, or set a coarser recipe.freq."
        )


def _repeat_error(series: Series, position: int, first: str, second: str, count: int) -> InputError:
    local = series.frequency.unit == "microsecond" and series.frequency.days < 1 and not series.zone
    return InputError(
        f"{second} repeats the timestamp {series.timestamps(position, 1)[0]} of series {series.name!r}, from {first} "
        f"({count:,} repeated in all). Merge them with recipe.repeats=first, last, mean or sum, or name the columns "
        "that tell series apart in recipe.id_columns."
        + local
        * " If the clocks went back then, name their zone, as in recipe.time_zone=Europe/Berlin."
    )


def _merged(slots: np.ndarray, values: np.ndarray, targets: int, rule: str) -> tuple[np.ndarray, np.ndarray]:
    """One row for each slot. Where the series are summed, their covariates, such as prices, are averaged."""
    grouped = pd.DataFrame(values.T).groupby(slots)
    merged = grouped.agg("mean" if rule == "sum" else rule)
    if rule == "sum":
        merged.iloc[:, :targets] = grouped.sum(min_count=1).iloc[:, :targets]
    return merged.index.to_numpy(), merged.to_numpy().T


def _mask_partial_sums(by_group: list[list[Series]], groups: np.ndarray, times: np.ndarray, ledger: bool) -> None:
    """A period that the rows enter late or leave early would look like a slump. A ledger covers all its groups alike.

    `groups` and `times` are those of the rows with a value. Sparse or irregular rows do not show what they cover.
    """
    opens = np.concatenate([[True], groups[1:] != groups[:-1]])
    source = infer_frequency(times, opens, True, None)
    if source.days >= by_group[0][0].frequency.days:
        return
    absent = (np.diff(source.ordinals(times))[~opens[1:]] // source.count - 1).clip(0).sum()
    regular = absent < len(times) and first_stray(times, opens, source) is None
    earliest, latest, partial = times.min(), times.max(), []
    for first, last in zip(np.flatnonzero(opens), np.flatnonzero(np.roll(opens, -1))):
        series = by_group[groups[first]]
        one = series[0]
        edges = [(0, earliest if ledger else times[first]), (len(one.values) - 1, latest if ledger else times[last])]
        for side, (position, time) in enumerate(edges):
            if rows_in_period(one.start, position, one.frequency, source, time)[side] > 0:
                partial.append((series, position))
    for series, position in partial if regular else []:
        for one in series:
            one.values[position] = np.nan
    if partial:
        (one, *_), position = partial[-1]
        log.warning(
            "The rows %s only part of %d first or last periods, such as %s of %r. Their sums are %s.",
            *("cover" if regular else "may cover", len(partial), one.timestamps(position, 1)[0], one.name),
            "masked as gaps" if regular else "kept, and may be too low",
        )
    if regular and absent and not ledger:
        log.warning("%d values, %s apart, are missing. A sum that lacks one counts it as zero.", absent, source)


def _on_one_clock(times: Times, groups: np.ndarray, options: ReadOptions, place: Callable[[int], str]) -> Times:
    """Apply `options.time_zone`. Periods of a day or more follow the wall clock, and shorter ones UTC."""
    zone = options.time_zone
    if not times.dated:
        return times
    if zone and times.zone:
        times = choose_clock(to_wall_clock(times.values, zone), times.values, zone)
    if options.frequency and options.frequency.days >= 1:
        return times if times.wall is None or np.array_equal(times.wall, times.values) else Times(times.wall)
    if zone and not times.zone and np.ptp(times.values % DAY):
        return Times(_to_utc(times.values, groups, zone, place), zone=zone, wall=times.values)
    return times


def _to_utc(wall: np.ndarray, groups: np.ndarray, zone: str, place: Callable[[int], str]) -> np.ndarray:
    """In the hour that the clocks repeat, the order of a series' rows tells which pass a row belongs to."""
    local = pd.DatetimeIndex(wall.astype("M8[us]"))
    summer, winter = (local.tz_localize(zone, np.full(len(wall), dst), "NaT").tz_convert(None) for dst in (True, False))
    if summer.hasnans:
        row = int(summer.isna().argmax())
        raise InputError(
            f"{place(row)}: the clocks of {zone} skipped {local[row]}. Correct the time, or remove recipe.time_zone if "
            "the file's clock never changes."
        )
    early, late = np.sort([times.to_numpy().astype("M8[us]").astype(np.int64) for times in (summer, winter)], axis=0)
    twice = np.flatnonzero(early != late)
    rows = pd.DataFrame({"group": groups, "wall": wall})
    newest_first = np.sign(rows.groupby("group")["wall"].diff()).sum() < 0
    # Several rows of one time, as in a ledger, are on the second pass only once the clock has been seen to go back.
    for _, hour in rows.iloc[twice[:: -1 if newest_first else 1]].groupby(["group", rows["wall"] // DAY]):
        steps = np.diff(hour["wall"])
        back = np.flatnonzero(steps < 0)
        second = hour.index[back[0] + 1 :] if len(back) == 1 else hour.index[hour.duplicated("wall")]
        early[second] = late[second]
    return early
