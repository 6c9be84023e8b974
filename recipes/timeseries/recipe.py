"""Options in, a `Recipe` out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from resilient import InputError, Recipe
from resilient.common.schema import finite_number, one_of, require

from . import fine_tuning
from .covariates import Covariates, column_statistics
from .model import HEAD_OUTPUTS, HEAD_WIDTH, Forecaster, forecast_batch
from .readers import ReadOptions
from .series import Collection
from .splits import typical_length
from .task import LIMITS, Scoring, Task, check_sizes, default_horizon, read, season_of

MAX_TOKENS = 2048
_DEFAULT_ARCHITECTURE = {"patch": None, "width": 64, "layers": 2, "head": "mixture"}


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
    check_sizes(horizon=horizon, context=context, season=season, patch=patch)
    check_model(head, width, layers, dropout)
    scoring = Scoring(val_data, split, stride, standardize, select_by)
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
    reading, found = fine_tuning.read_with_inherited(partial(read, "data", data), reading, old_columns)
    season = season or season_of(found)

    sizes: dict[str, Any] = {"context": context, "horizon": horizon, "patch": patch}
    sizes |= {"width": width, "layers": layers, "head": head}
    if previous:
        sizes = fine_tuning.inherited_settings(previous, sizes, _DEFAULT_ARCHITECTURE)
    window = _window_sizes(found, season, sizes["context"], sizes["horizon"], sizes["patch"])
    sizes |= window
    if calendar is None and found.series[0].frequency.unit != "step":
        calendar = old.calendar
    task = Task(data, found, reading, scoring, window, season, calendar)

    covariates = task.covariates
    model = Forecaster(**sizes, dropout=dropout, covariates=covariates)
    if model.covariates and covariates.columns:
        mean, deviation = column_statistics([(one, end) for one, _, end in task.train.parts], covariates.columns)
        model.covariates.mean.copy_(torch.from_numpy(mean))
        model.covariates.deviation.copy_(torch.from_numpy(deviation))
    adapt = partial(fine_tuning.adapt, model=model, old=old, new=covariates) if previous else None
    return task.recipe(model, forecast_batch, {"model": sizes | {"dropout": dropout}}, adapt=adapt)


def _window_sizes(
    found: Collection, season: int, context: int | None, horizon: int | None, patch: int | None
) -> dict[str, int]:
    length = typical_length(found.series)
    horizon = horizon or default_horizon(found, season)
    context = context or min(max(5 * horizon, min(2 * season, 512), 32), max(length, 4), LIMITS["context"])
    # A patch of one season shows the model each point of the cycle in a fixed place.
    patch = patch or max(season if 4 <= season <= 24 else 8, math.ceil(context / 32))
    check_sizes(horizon=horizon)
    if (context + horizon) / patch > MAX_TOKENS:
        raise InputError(f"recipe.patch={patch} cuts a window into more than {MAX_TOKENS} tokens. Raise it.")
    return {"context": context, "horizon": horizon, "patch": patch}


def check_model(head: str, width: int, layers: int, dropout: float) -> None:
    require(head, one_of(*HEAD_OUTPUTS), "recipe.head")
    check_sizes(width=width or 0, layers=layers or 0)
    if width % HEAD_WIDTH:
        raise InputError(f"recipe.width must be a multiple of {HEAD_WIDTH}, an attention head's width, not {width}")
    require(dropout, finite_number(0, below=1), "recipe.dropout")
