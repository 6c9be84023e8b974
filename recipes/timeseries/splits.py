"""Splitting each series by time into training, validation and test parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from resilient import InputError

from .series import Series
from .windows import Part

# Longer series are scored on more than one window, until a split has about this many.
HELD_OUT_WINDOWS = 1000


class Splits(NamedTuple):
    train: list[Part]
    val: list[Part]
    test: list[Part]


def typical_length(series: Sequence[Series]) -> int:
    """The median length, from a series' first value to its last."""
    return int(np.median([end - first for first, end in (one.span for one in series)]))


def _held_out(series: Sequence[Series], horizon: int) -> int:
    """The same number of values for every series, so that aligned series are cut at the same time."""
    return horizon * max(1, min(typical_length(series) // (10 * horizon), HELD_OUT_WINDOWS // len(series)))


def _training_part(series: Series, end: int, warm_up: int) -> Part:
    """The first few values serve as context only: a scale taken from one or two values is noise."""
    first = min(series.span[0], end)
    return Part(series, first + min(warm_up, (end - first) // 2), end)


def split_by_time(series: Sequence[Series], horizon: int, warm_up: int, borders: Sequence[int] | None) -> Splits:
    """Test on the end of each series, and validate on what comes before it. `borders` fixes where each part ends."""
    size, splits = _held_out(series, horizon), Splits([], [], [])
    for one in series:
        length = len(one.values)
        ends = borders or (length - 2 * size, length - size, length)
        train_end, val_end, test_end = (min(max(end, 0), length) for end in ends)
        splits.train.append(_training_part(one, train_end, warm_up))
        splits.val.append(Part(one, train_end, val_end))
        splits.test.append(Part(one, val_end, test_end))
    if borders and all(part.end < borders[-1] for part in splits.test):
        longest = max(len(one.values) for one in series)
        raise InputError(
            f"recipe.split ends at position {borders[-1]:,}, but the longest series has {longest:,} values"
        )
    return splits


def before_outage(splits: Splits, horizon: int, warm_up: int) -> Splits:
    """Move each validation part back until its last window has a value at its end, and one just before its start."""
    moved = Splits([], [], splits.test)
    for train, (one, begin, end) in zip(splits.train, splits.val):
        seen = ~np.isnan(one.values[:end])
        ends = np.flatnonzero(seen[horizon:] & seen[:-horizon]) + horizon + 1
        shift = end - int(ends[-1]) if len(ends) else 0
        moved.train.append(_training_part(one, max(begin - shift, 0), warm_up) if shift else train)
        moved.val.append(Part(one, max(begin - shift, 0), end - shift))
    return moved


def split_by_file(train: Sequence[Series], val: Sequence[Series], horizon: int, warm_up: int, context: int) -> Splits:
    """Train on all of `train`. A series of `val` that continues one of them is scored whole; any other, at its end."""
    size, earlier = _held_out(val, horizon), {one.name: one for one in train}
    parts = []
    for one in val:
        continued = _continuation(earlier[one.name], one, context) if one.name in earlier else None
        parts.append(continued or Part(one, max(len(one.values) - size, 0), len(one.values)))
    return Splits([_training_part(one, len(one.values), warm_up) for one in train], parts, [])


def _continuation(earlier: Series, later: Series, context: int) -> Part | None:
    following = earlier.frequency.advance(earlier.start, len(earlier.values) + np.arange(context))
    gaps = np.flatnonzero(following == later.start)
    if not len(gaps):
        return None
    values = np.concatenate([earlier.values, np.full(gaps[0], np.nan, np.float32), later.values])
    begin = len(values) - len(later.values)
    covariates = np.concatenate([earlier.covariates_between(0, begin), later.covariates], axis=1)
    return Part(replace(earlier, values=values, covariates=covariates), begin, len(values))


def standardized(splits: Splits) -> Splits:
    """Every series in units of the mean and population deviation of its training part, as some benchmarks ask."""
    statistics = {}
    for series, _, end in splits.train:
        seen = series.values[:end][~np.isnan(series.values[:end])].astype(np.float64)
        if len(seen):
            statistics[series.name] = (seen.mean(), seen.std() or 1.0)

    def rescaled(part: Part) -> Part:
        if part.series.name not in statistics:
            raise InputError(f"recipe.standardize: series {part.series.name!r} has no training values to scale by")
        mean, deviation = statistics[part.series.name]
        return part._replace(series=replace(part.series, values=((part.series.values - mean) / deviation).astype("f4")))

    return Splits(*([rescaled(part) for part in parts] for parts in splits))
