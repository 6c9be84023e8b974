"""Options in, a `Recipe` out."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from resilient import InputError, Recipe
from resilient.common.schema import BOOLEAN, Kind, finite_number, maybe, one_of, require, whole_number

from . import fine_tuning, overview, scores
from .backtest import backtest
from .covariates import Covariates, choose_calendar, clock_of, column_statistics
from .forecast import load, predict
from .model import HEAD_OUTPUTS, HEAD_WIDTH, Forecaster
from .plots import preview
from .readers import ReadOptions, read_series, tourism_monthly
from .readers.cells import listed
from .readers.records import refuse_covariates
from .series import Collection
from .splits import Splits, before_outage, split_by_file, split_by_time, standardized, typical_length
from .windows import ScoredWindows, Windows

log = logging.getLogger(__name__)

LIMITS = {
    "horizon": 4096,
    "context": 16384,
    "season": 10**6,
    "patch": 1024,
    "stride": 10**6,
    "width": 8192,
    "layers": 128,
}
MAX_TOKENS = 2048
_Sets = tuple[Windows, ScoredWindows, ScoredWindows]
_DEFAULT_ARCHITECTURE = {"patch": None, "width": 64, "layers": 2, "head": "mixture"}
_HORIZON_BY_SEASON = {4: 8, 5: 10, 7: 14, 12: 12, 52: 8}


def build(
    *,
    data: str | Path | None = None,
    val_data: str | Path | None = None,
    horizon: int | None = None,
    context: int | None = None,
    season: int | None = None,
    split: Sequence[int] | None = None,
    stride: int | None = None,
    standardize: bool = False,
    select_by: str = "loss",
    head: str = "mixture",
    patch: int | None = None,
    width: int = 64,
    layers: int = 2,
    dropout: float = 0.1,
    time_column: Sequence[str] | str | None = None,
    id_columns: Sequence[str] | str | None = None,
    value_columns: Sequence[str] | str | None = None,
    freq: str | None = None,
    dayfirst: bool | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    repeats: str = "refuse",
    gaps: str = "mask",
    time_zone: str | None = None,
    times_in_header: bool | None = None,
    encoding: str | None = None,
    missing: Sequence[Any] | str | float | None = None,
    sheet: str | None = None,
    known_covariates: Sequence[str] | str | None = None,
    past_covariates: Sequence[str] | str | None = None,
    calendar: bool | Sequence[str] | str | None = None,
    previous: Mapping[str, Any] | None = None,
) -> Recipe:
    """A forecaster for the series in `data`, or for Tourism monthly. Sizes left as None follow from the data.

    `previous` is the metadata of the run that `init_from` names. Its sizes and covariates then stand in for None.
    """
    check_sizes(horizon=horizon, context=context, season=season, patch=patch, stride=stride)
    check_model(head, width, layers, dropout)
    _check_protocol(split, val_data, standardize, select_by)
    reading = ReadOptions(
        time_column=time_column,
        id_columns=id_columns,
        value_columns=value_columns,
        freq=freq,
        dayfirst=dayfirst,
        date_format=date_format,
        decimal=decimal,
        repeats=repeats,
        gaps=gaps,
        time_zone=time_zone,
        times_in_header=times_in_header,
        encoding=encoding,
        missing=missing,
        sheet=sheet,
        known_covariates=known_covariates,
        past_covariates=past_covariates,
    )
    old, read_before = Covariates.of_run(previous or {}), (previous or {}).get("reading") or {}
    old_columns = Covariates(read_before.get("known_covariates") or [], read_before.get("past_covariates") or [])
    reading, found = fine_tuning.read_with_inherited(partial(_read, "data", data), reading, old_columns)
    frequency = found.series[0].frequency
    season = season or found.season or frequency.season
    if found.unused and value_columns is None:
        log.warning(
            f"{data}: these columns are not used: {listed(found.unused)}. Name any that matter in "
            "recipe.value_columns, recipe.known_covariates or recipe.past_covariates."
        )

    sizes: dict[str, Any] = {"context": context, "horizon": horizon, "patch": patch}
    sizes |= {"width": width, "layers": layers, "head": head}
    if previous:
        sizes = fine_tuning.inherited_settings(previous, sizes, _DEFAULT_ARCHITECTURE)
    sizes |= _window_sizes(found, season, sizes["context"], sizes["horizon"], sizes["patch"])
    window = {key: sizes[key] for key in ("context", "horizon", "patch")}
    if calendar is None and frequency.unit != "step":
        calendar = old.calendar
    features = choose_calendar(calendar, frequency, typical_length(found.series))
    covariates = Covariates(
        reading.expanded(reading.known_covariates), reading.expanded(reading.past_covariates), features
    )

    held_out = None if val_data is None else _read("val_data", val_data, reading)
    cut = partial(_windows, sizes=window, covariates=covariates, stride=stride, season=season, standardize=standardize)
    train, val, test = _split(found, held_out, split, window, cut)
    used = {part.series.name for one in (train, val, test) for part, count in zip(one.parts, one.counts) if count}
    reason = f"too short or sparse for a window with recipe.horizon={train.horizon}"
    left_out = found.left_out + (held_out.left_out if held_out else [])
    left_out += [(one.name, reason) for one in found.series if one.name not in used]
    if select_by == "mase" and not any(val.mase_scales):
        raise InputError("recipe.select_by=mase is undefined, since no series changes during training. Use loss.")
    if held_out:
        overview.warn_of_shared_values(train, val)
    overview.warn_of_giveaways(found.series, covariates, gaps == "zero")

    model = Forecaster(**sizes, dropout=dropout, covariates=covariates)
    if model.covariates and covariates.columns:
        mean, deviation = column_statistics([(one, end) for one, _, end in train.parts], covariates.columns)
        model.covariates.mean.copy_(torch.from_numpy(mean))
        model.covariates.deviation.copy_(torch.from_numpy(deviation))
    return Recipe(
        model=model,
        train_data=train,
        loss=scores.loss,
        val_data=val,
        evaluate=scores.evaluate,
        test_data=test if len(test) else None,
        select_by=select_by,
        preview=partial(preview, windows=val),
        predict=predict,
        metadata={
            "model": sizes | {"dropout": dropout},
            "reading": asdict(reading),
            "frequency": [frequency.unit, frequency.count],
            "window": window,
            "covariates": asdict(covariates),
            "clock": clock_of(found.series[0], covariates),
        },
        left_out=left_out,
        load=load,
        overview=overview.describe(data or "Tourism monthly", found, covariates, (train, val, test), season),
        meaning=("frequency", "window", "covariates", "clock"),
        adapt=partial(fine_tuning.adapt, model=model, old=old, new=covariates) if previous else None,
        results=partial(backtest, windows=test if len(test) else val),
    )


def _read(key: str, path: str | Path | None, reading: ReadOptions) -> Collection:
    if path is None:
        refuse_covariates("Tourism monthly", reading)
        return tourism_monthly()
    file = Path(str(path)).expanduser()
    if not str(path) or not file.exists():
        raise InputError(f"recipe.{key}: {str(path)!r} does not exist")
    return read_series(file, reading)


def _window_sizes(
    found: Collection, season: int, context: int | None, horizon: int | None, patch: int | None
) -> dict[str, int]:
    length = typical_length(found.series)
    horizon = horizon or found.horizon or max(1, min(_HORIZON_BY_SEASON.get(season, 24), length // 5))
    context = context or min(max(5 * horizon, min(2 * season, 512), 32), max(length, 4), LIMITS["context"])
    # A patch of one season shows the model each point of the cycle in a fixed place.
    patch = patch or max(season if 4 <= season <= 24 else 8, math.ceil(context / 32))
    check_sizes(horizon=horizon)
    if (context + horizon) / patch > MAX_TOKENS:
        raise InputError(f"recipe.patch={patch} cuts a window into more than {MAX_TOKENS} tokens. Raise it.")
    return {"context": context, "horizon": horizon, "patch": patch}


def _windows(
    splits: Splits, sizes: Mapping[str, int], covariates: Covariates, stride: int | None, season: int, standardize: bool
) -> _Sets:
    train, val, test = standardized(splits) if standardize else splits
    shape = sizes["context"], sizes["horizon"], covariates
    scored = partial(ScoredWindows, stride=stride or sizes["horizon"], season=season)
    return Windows(train, *shape), scored(val, *shape), scored(test, *shape)


def _split(
    found: Collection,
    held_out: Collection | None,
    borders: Sequence[int] | None,
    sizes: Mapping[str, int],
    cut: Callable[[Splits], _Sets],
) -> _Sets:
    horizon, patch, frequency = sizes["horizon"], sizes["patch"], found.series[0].frequency
    series = [one.without_long_tail(horizon) for one in found.series]
    if held_out is None:
        splits = split_by_time(series, horizon, patch, borders)
    elif str(held_out.series[0].frequency) != str(frequency):
        raise InputError(f"recipe.val_data has values {held_out.series[0].frequency} apart, not {frequency}")
    else:
        later = [one.without_long_tail(horizon) for one in held_out.series]
        splits = split_by_file(series, later, horizon, patch, sizes["context"])
    train, val, test = cut(splits)
    if len(train) and len(val):
        return train, val, test

    length, gap = overview.describe_longest_gap(series)
    if length >= horizon and held_out is None and borders is None:
        train, val, test = cut(before_outage(splits, horizon, patch))
        if len(train) and len(val):
            log.warning("%s, so validation ends before that. recipe.split chooses other positions.", gap)
            return train, val, test
    advice = f"Also, {gap}; recipe.split chooses where the parts end." if length >= horizon else ""
    raise InputError(
        f"recipe.horizon={horizon} leaves no window to {'validate' if len(train) else 'train'} on: a typical series "
        f"has {typical_length(found.series):,} values, and one horizon each is held out for validation and test. Lower "
        f"it, or give longer series. {advice}".rstrip()
    )


def check_sizes(**sizes: object) -> None:
    require(sizes, {key: maybe(whole_number(1, LIMITS[key])) for key in sizes}, "recipe")


def check_model(head: str, width: int, layers: int, dropout: float) -> None:
    require(head, one_of(*HEAD_OUTPUTS), "recipe.head")
    check_sizes(width=width or 0, layers=layers or 0)
    if width % HEAD_WIDTH:
        raise InputError(f"recipe.width must be a multiple of {HEAD_WIDTH}, an attention head's width, not {width}")
    require(dropout, finite_number(0, below=1), "recipe.dropout")


def _is_a_split(ends: Any) -> bool:
    is_three = isinstance(ends, Sequence) and len(ends) == 3 and all(map(whole_number(1).fits, ends))
    return is_three and ends[0] < ends[1] <= ends[2]


_SPLIT = Kind("where training, validation and test end, as in [70,85,100]", _is_a_split)


def _check_protocol(split: Sequence[int] | None, val_data: object, standardize: bool, select_by: str) -> None:
    require(standardize, BOOLEAN, "recipe.standardize")
    require(select_by, one_of("loss", "mse", "mae", "mase", "crps"), "recipe.select_by")
    require(split, maybe(_SPLIT), "recipe.split")
    if split is not None and val_data is not None:
        raise InputError("recipe.split and recipe.val_data both choose the validation set. Set one of them to null.")
