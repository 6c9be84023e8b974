"""Showing what was read, and warning of what would flatter the scores."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from .covariates import Covariates, giveaways
from .readers.cells import listed
from .series import Collection, Series
from .windows import Part, Windows

log = logging.getLogger(__name__)

SERIES_SHOWN = 12


def describe(
    source: object, found: Collection, covariates: Covariates, sets: Sequence[Windows], season: int
) -> list[str]:
    """The first three lines sum it up. `sets` are the training, validation and test windows."""
    series, (train, val, test) = found.series, sets
    gaps = _gap_share(series)
    advice = " They are masked; if they stand for zeros, as in a list of sales, set recipe.gaps=zero." * (gaps > 0)
    lines = [
        f"{source}: {len(series):,} series ({listed(one.name for one in series)}), with values {series[0].frequency} "
        f"apart, from {_range([Part(one, *one.span) for one in series])}.",
        f"Gaps: {_percent(gaps)} of the times.{advice} Covariates: {covariates}.",
        f"Season {season}, context {train.context}, horizon {train.horizon}. "
        f"Windows: {len(train):,} train, {len(val):,} val, {len(test):,} test.",
    ]
    for name, windows in zip(("Training", "Validation", "Test"), sets):
        if len(windows):
            lines.append(f"{name} targets: {_range([p for p, count in zip(windows.parts, windows.counts) if count])}.")
    lines += found.notes
    if found.unused:
        lines.append(f"Columns not used: {listed(found.unused)}.")
    for one in series[:SERIES_SHOWN]:
        first, end = one.span
        lines.append(
            f"  {one.name[:60]!r}: {end - first:,} times from {_range([Part(one, first, end)])}, "
            f"{_percent(_gap_share([one]))} gaps, values from {np.nanmin(one.values):g} to {np.nanmax(one.values):g}"
        )
    return lines + [f"  and {len(series) - SERIES_SHOWN:,} more"] * (len(series) > SERIES_SHOWN)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share == 0 or share >= 0.001 else "under 0.1%"


def _gap_share(series: Sequence[Series]) -> float:
    """Between each series' first value and its last."""
    spans = [one.values[slice(*one.span)] for one in series]
    return sum(int(np.isnan(values).sum()) for values in spans) / sum(map(len, spans))


def _range(parts: Sequence[Part]) -> str:
    frequency = parts[0].series.frequency
    times = np.array([frequency.advance(one.start, np.array([begin, end - 1])) for one, begin, end in parts])
    first, last = parts[int(times[:, 0].argmin())], parts[int(times[:, 1].argmax())]
    dates = f"{first.series.timestamps(first.begin, 1)[0]} to {last.series.timestamps(last.end - 1, 1)[0]}"
    return "step " * (frequency.unit == "step") + dates


def describe_longest_gap(series: Sequence[Series]) -> tuple[int, str]:
    """Its length, and where it is."""
    length, begin, one = 0, 0, series[0]
    for other in series:
        seen = np.flatnonzero(~np.isnan(other.values))
        if len(seen) > 1 and (steps := np.diff(seen)).max() - 1 > length:
            length, begin, one = int(steps.max()) - 1, int(seen[steps.argmax()]) + 1, other
    return length, f"{one.name!r} has no values from {_range([Part(one, begin, begin + length)])}"


def warn_of_shared_values(train: Windows, val: Windows) -> None:
    if shared := _seen_in_training(train.parts, val.parts):
        log.warning(
            "%d validation series hold values that are also trained on, so their scores will look too good: %s. "
            "Keep the two files apart, or leave recipe.val_data out to validate on the end of recipe.data.",
            *(len(shared), listed(shared)),
        )


def warn_of_giveaways(series: Sequence[Series], covariates: Covariates, gaps_are_zero: bool) -> None:
    """Columns that are called known in advance, but betray the target."""
    known = (one.covariates_between(0, len(one.values))[: len(covariates.known)] for one in series)
    if gaps_are_zero and any(np.isnan(table).any() for table in known):
        log.warning(
            "With recipe.gaps=zero, a time without a row has a zero target and no covariates. The model will learn to "
            "tell the zeros by that, and forecast too much. Give recipe.known_covariates a value at every time."
        )
    for one in series[:SERIES_SHOWN]:
        if columns := giveaways(one, covariates.known):
            log.warning(
                "%r is a weighted sum of %s. Unless those are really known in advance, the scores will look too good: "
                "move them to recipe.past_covariates.",
                *(one.name, listed(columns)),
            )
            break


def _seen_in_training(train: Sequence[Part], val: Sequence[Part]) -> list[str]:
    """Series whose first scored values are trained on too: at the same times and name, or at the same positions."""
    by_name = {part.series.name: part for part in train}
    by_start = {_opening(part.series): part for part in train}
    shared = []
    for one, begin, end in val:
        scored = one.values[begin:end]
        places = [(by_start[_opening(one)], begin)] if _opening(one) in by_start and _varies(scored) else []
        if part := by_name.get(one.name):
            times = one.frequency.ordinals(np.array([part.series.start, one.start]))
            places.append((part, int(times[1] - times[0]) // one.frequency.count + begin))
        for part, position in places:
            trained = part.series.values[: part.end][max(position, 0) : max(position + len(scored), 0)]
            same = scored[max(-position, 0) :][: len(trained)]
            if not np.isnan(trained).all() and np.array_equal(trained, same, equal_nan=True):
                shared.append(one.name)
                break
    return shared


def _opening(series: Series) -> bytes:
    return series.values[:16].tobytes()


def _varies(values: np.ndarray) -> bool:
    return len(np.unique(values)) > 2
