"""All of a forecasting recipe but its model: the series, their windows, and how they are scored."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from resilient import InputError, Recipe
from resilient.common.schema import BOOLEAN, Kind, maybe, one_of, require, whole_number

from . import overview, scores
from .backtest import backtest
from .covariates import Covariates, choose_calendar, clock_of
from .forecast import load, predict
from .layout import columns_of
from .model import ForecastFunction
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
_Sets = tuple[Windows, ScoredWindows, ScoredWindows]
_HORIZON_BY_SEASON = {4: 8, 5: 10, 7: 14, 12: 12, 52: 8}


def _is_a_split(ends: Any) -> bool:
    is_three = isinstance(ends, Sequence) and len(ends) == 3 and all(map(whole_number(1).fits, ends))
    return is_three and ends[0] < ends[1] <= ends[2]


_SPLIT = Kind("where training, validation and test end, as in [70,85,100]", _is_a_split)


@dataclass(frozen=True)
class Scoring:
    """The options that say which windows are held out, and how they are judged."""

    val_data: str | Path | None
    split: Sequence[int] | None
    stride: int | None
    standardize: bool
    select_by: str

    def __post_init__(self) -> None:
        check_sizes(stride=self.stride)
        require(self.standardize, BOOLEAN, "recipe.standardize")
        require(self.select_by, one_of("loss", "mse", "mae", "mase", "crps"), "recipe.select_by")
        require(self.split, maybe(_SPLIT), "recipe.split")
        if self.split is not None and self.val_data is not None:
            raise InputError(
                "recipe.split and recipe.val_data both choose the validation set. Set one of them to null."
            )


class Task:
    """Owns the windows of the series that were `found` in `data`. `window` has their context, horizon and patch."""

    def __init__(
        self,
        data: str | Path | None,
        found: Collection,
        reading: ReadOptions,
        scoring: Scoring,
        window: Mapping[str, int],
        season: int,
        calendar: bool | Sequence[str] | str | None,
    ) -> None:
        if found.unused and reading.value_columns is None:
            log.warning(
                f"{data}: these columns are not used: {listed(found.unused)}. Name any that matter in "
                "recipe.value_columns, recipe.known_covariates or recipe.past_covariates."
            )
        frequency = found.series[0].frequency
        features = choose_calendar(calendar, frequency, typical_length(found.series))
        self.covariates = covariates = Covariates(
            reading.expanded(reading.known_covariates), reading.expanded(reading.past_covariates), features
        )

        held_out = None if scoring.val_data is None else read("val_data", scoring.val_data, reading)
        cut = partial(_windows, sizes=window, covariates=covariates, season=season, scoring=scoring)
        self.train, self.val, self.test = sets = _split(found, held_out, scoring.split, window, cut)
        if scoring.select_by == "mase" and not any(self.val.mase_scales):
            raise InputError("recipe.select_by=mase is undefined, since no series changes during training. Use loss.")
        if held_out:
            overview.warn_of_shared_values(self.train, self.val)
        overview.warn_of_giveaways(found.series, covariates, reading.gaps == "zero")

        used = {part.series.name for one in sets for part, count in zip(one.parts, one.counts) if count}
        reason = f"too short or sparse for a window with recipe.horizon={self.train.horizon}"
        self._left_out = found.left_out + (held_out.left_out if held_out else [])
        self._left_out += [(one.name, reason) for one in found.series if one.name not in used]
        self._overview = overview.describe(data or "Tourism monthly", found, covariates, sets, season)
        self._select_by = scoring.select_by
        self._metadata = {
            "reading": asdict(reading),
            "columns": columns_of(found),
            "frequency": [frequency.unit, frequency.count],
            "window": dict(window),
            "covariates": asdict(covariates),
            "clock": clock_of(found.series[0], covariates),
        }

    def recipe(self, model: nn.Module, forecast: ForecastFunction, metadata: Mapping[str, Any], **more: Any) -> Recipe:
        """`metadata` describes the model, and `more` are further fields of the recipe."""
        return Recipe(
            model=model,
            train_data=self.train,
            loss=partial(scores.loss, forecast=forecast),
            val_data=self.val,
            evaluate=partial(scores.evaluate, forecast=forecast),
            test_data=self.test if len(self.test) else None,
            select_by=self._select_by,
            preview=partial(preview, forecast=forecast, windows=self.val),
            predict=predict,
            metadata={**metadata, **self._metadata},
            left_out=self._left_out,
            load=load,
            overview=self._overview,
            meaning=("frequency", "window", "covariates", "clock"),
            results=partial(backtest, forecast=forecast, windows=self.test if len(self.test) else self.val),
            **more,
        )


def read(key: str, path: str | Path | None, reading: ReadOptions) -> Collection:
    if path is None:
        refuse_covariates("Tourism monthly", reading)
        return tourism_monthly()
    file = Path(str(path)).expanduser()
    if not str(path) or not file.exists():
        raise InputError(f"recipe.{key}: {str(path)!r} does not exist")
    return read_series(file, reading)


def season_of(found: Collection) -> int:
    return found.season or found.series[0].frequency.season


def default_horizon(found: Collection, season: int) -> int:
    return found.horizon or max(1, min(_HORIZON_BY_SEASON.get(season, 24), typical_length(found.series) // 5))


def _windows(splits: Splits, sizes: Mapping[str, int], covariates: Covariates, season: int, scoring: Scoring) -> _Sets:
    train, val, test = standardized(splits) if scoring.standardize else splits
    shape = sizes["context"], sizes["horizon"], covariates
    scored = partial(ScoredWindows, stride=scoring.stride or sizes["horizon"], season=season)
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
