"""Putting timestamped rows on a regular grid: sorted, with gaps as NaN and repeats named."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from resilient import InputError

from ..series import DAY, Frequency, Series, to_wall_clock
from .read_options import ReadOptions
from .spacing import infer_frequency, off_grid, rows_in_period, to_periods
from .timestamps import Describe, Times, choose_clock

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
    place: Describe


def to_series(rows: Rows, options: ReadOptions, expected: Frequency | None) -> list[Series]:
    """A group's series end at its last row with a value. Later rows are the future, and give only covariates.

    `expected` is the frequency to take when the rows are too few to show their own.
    """
    clock = _on_one_clock(rows.times, rows.groups, options, rows.place)
    order, groups, stated = _sorted(rows.groups, clock.values)
    values, targets = rows.values[:, order], len(rows.names[0])
    opens = np.append(True, groups[1:] != groups[:-1])
    filled = ~np.isnan(values[:targets]).all(0)

    def place(row: int) -> str:
        return rows.place(np.arange(len(groups))[order][row])

    wanted = options.frequency if clock.dated else None
    if wanted:
        if rows.times.ending and (own := infer_frequency(stated, opens)).days < min(1, wanted.days):
            stated = stated - own.count  # The hour that ends at 24:00 is the last of its day.
        offset = 0 if clock.wall is None else int((clock.wall - clock.values)[order][0])
        frequency, times = to_periods(stated, opens, wanted, options, offset)
    else:
        frequency, times = infer_frequency(stated, opens, clock.dated, expected), stated
        if (strays := off_grid(times, opens, frequency)).any():
            raise InputError(
                f"{place(int(strays.argmax()))}: the time is off the grid of {frequency} that the one before it is on. "
                "Correct it, or set recipe.freq (as in 15min, h, D or M) to move each row to its slot in that grid."
            )

    ordinals, firsts = frequency.ordinals(times), np.flatnonzero(opens)
    slots = (ordinals - ordinals[firsts][groups]) // frequency.count if frequency.unit == "weekday" else ordinals
    repeated = np.append(False, slots[1:] == slots[:-1]) & ~opens
    if repeated.any() and options.repeats == "refuse":
        row = int(repeated.argmax())
        at = Series(rows.names[groups[row]][0], values[0], int(times[row]), frequency, clock.zone)
        raise InputError(
            f"{place(row)} repeats the timestamp {at.timestamps(0, 1)[0]} of series {at.name!r}, from "
            f"{place(row - 1)} ({repeated.sum():,} repeated in all). Merge them with recipe.repeats=first, last, mean "
            "or sum, or tell them apart with recipe.id_columns, recipe.time_column or, if the clocks went back, "
            "recipe.time_zone."
        )
    if repeated.any():
        values = _merged(values, repeated, targets, options.repeats)
    # An item that was not sold lately has no late rows, but a ledger still covers those days.
    ledger_end = ordinals[filled].max() if options.gaps == "zero" and filled.any() else None
    _check_size(ordinals, firsts, ledger_end, len(values), frequency, place)

    by_group = []
    for names, first, stop in zip(rows.names, firsts, [*firsts[1:], len(groups)]):
        positions = (ordinals[first:stop] - ordinals[first]) // frequency.count
        end = positions.max(where=filled[first:stop], initial=-1) + 1
        if end and ledger_end is not None:
            end = (ledger_end - ordinals[first]) // frequency.count + 1
        table = np.full((len(values), max(positions[-1] + 1, end)), np.nan, np.float32)
        with np.errstate(over="ignore"):
            table[:, positions] = values[:, first:stop]
        known, covariates, start = table[:targets, :end], table[targets:], int(times[first])
        if ledger_end is not None:
            known[np.isnan(known)] = 0.0
        series = [Series(name, own, start, frequency, clock.zone, covariates) for name, own in zip(names, known)]
        by_group.append(series)
    if wanted and options.repeats == "sum" and filled.any():
        _mask_partial_sums(by_group, groups[filled], stated[filled], options.gaps == "zero")
    return [one for series in by_group for one in series]


def _sorted(groups: np.ndarray, times: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray, np.ndarray]:
    """The order by group, then time, then row; and the groups and times in it."""
    if (groups[1:] >= groups[:-1]).all() and ((times[1:] >= times[:-1]) | (groups[1:] > groups[:-1])).all():
        return slice(None), groups, times
    ranks, distinct = pd.factorize(times, sort=True, size_hint=1 << 10)
    row_bits, time_bits = len(times).bit_length(), len(distinct).bit_length()
    if row_bits + time_bits + int(groups.max()).bit_length() > 63:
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
    groups = np.right_shift(packed, time_bits, out=np.empty_like(groups), casting="unsafe")
    packed &= (1 << time_bits) - 1
    return order, groups, distinct[packed]


def _check_size(
    ordinals: np.ndarray, firsts: np.ndarray, until: int | None, columns: int, frequency: Frequency, place: Describe
) -> None:
    """Each series runs to its last row, or `until` if that is later."""
    ends = np.maximum.reduceat(ordinals, firsts).clip(min=ordinals[firsts] if until is None else until)
    points = ((ends - ordinals[firsts]) // frequency.count + 1).sum(dtype=np.float64)
    limit = min(max(ALWAYS_ALLOWED_POINTS, MAX_EXPANSION * len(ordinals)), MAX_GRID_VALUES // columns)
    if points > limit:
        gaps = np.diff(ordinals, prepend=0)
        gaps[firsts] = 0
        raise InputError(
            f"{place(int(gaps.argmax()))} follows the longest gap of a table whose {len(ordinals):,} rows would fill a "
            f"grid of {points:,.0f} times, {frequency} apart; the limit for it is {limit:,}. Correct the time, or set "
            "a coarser recipe.freq."
        )


def _merged(values: np.ndarray, repeated: np.ndarray, targets: int, rule: str) -> np.ndarray:
    """Rows of one time all get the merged value. Where series are summed, covariates such as prices are averaged."""
    grouped = pd.DataFrame(values.T).groupby(np.cumsum(~repeated))
    merged = grouped.transform("mean" if rule == "sum" else rule)
    if rule == "sum":
        merged.iloc[:, :targets] = grouped.transform("sum", min_count=1).iloc[:, :targets]
    return merged.to_numpy().T


def _mask_partial_sums(by_group: list[list[Series]], groups: np.ndarray, times: np.ndarray, ledger: bool) -> None:
    """A period that the rows enter late or leave early would look like a slump. A ledger covers all its groups alike.

    `groups` and `times` are those of the rows with a value. Sparse or irregular rows do not show what they cover.
    """
    opens = np.concatenate([[True], groups[1:] != groups[:-1]])
    source = infer_frequency(times, opens)
    if source.days >= by_group[0][0].frequency.days:
        return
    absent = (np.diff(source.ordinals(times))[~opens[1:]] // source.count - 1).clip(0).sum()
    regular = absent < len(times) and not off_grid(times, opens, source).any()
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


def _on_one_clock(times: Times, groups: np.ndarray, options: ReadOptions, place: Describe) -> Times:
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


def _to_utc(wall: np.ndarray, groups: np.ndarray, zone: str, place: Describe) -> np.ndarray:
    """In the hour that the clocks repeat, the order of a series' rows tells which pass a row belongs to."""
    local = pd.DatetimeIndex(wall.astype("M8[us]"))
    summer, winter = (local.tz_localize(zone, np.full(len(wall), dst), "NaT").tz_convert(None) for dst in (True, False))
    if summer.hasnans:
        row = int(summer.isna().argmax())
        raise InputError(
            f"{place(row)}: the clocks of {zone} skipped {local[row]}. Correct the time, or remove recipe.time_zone if "
            "the file's clock never changes."
        )
    early, late = np.sort([times.as_unit("us").asi8 for times in (summer, winter)], axis=0)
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
