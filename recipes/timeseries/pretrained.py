"""Options in, a `Recipe` out that fine-tunes Chronos."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from resilient import Recipe
from resilient.common.schema import Kind, require, unknown

from . import chronos, scores
from .readers import ReadOptions
from .splits import typical_length
from .task import Scoring, Task, check_sizes, default_horizon, read, season_of

CONTEXT = 512
_NAME = Kind(
    f"a folder or the name of a model, {chronos.EXAMPLES}", lambda name: isinstance(name, (str, Path)) and name
)


def build(
    *,
    pretrained: str | Path = "amazon/chronos-bolt-tiny",
    data: str | Path | None = None,
    val_data: str | Path | None = None,
    horizon: int | None = None,
    context: int | None = None,
    season: int | None = None,
    split: Sequence[int] | None = None,
    stride: int | None = None,
    standardize: bool = False,
    select_by: str = "loss",
    calendar: bool | Sequence[str] | str | None = None,
    **read_options: Any,
) -> Recipe:
    """Chronos-Bolt or Chronos-2 for the series in `data`, or for Tourism monthly. See `ReadOptions` for other keys."""
    require(pretrained, _NAME, "recipe.pretrained")
    check_sizes(horizon=horizon, context=context, season=season)
    scoring = Scoring(val_data, split, stride, standardize, select_by)
    known = ReadOptions.__dataclass_fields__.keys() - {"categories"}
    if odd := sorted(read_options.keys() - known):
        raise unknown("key", f"recipe.{odd[0]}", (f"recipe.{key}" for key in known))
    reading = ReadOptions(**read_options)
    found = read("data", data, reading)
    reading = replace(reading, categories=found.categories)

    config = chronos.read_config(str(pretrained))
    longest, patch = (config["chronos_config"][key] for key in ("context_length", "input_patch_size"))
    season = season or season_of(found)
    horizon = horizon or default_horizon(found, season)
    context = context or min(max(CONTEXT, 5 * horizon), max(typical_length(found.series), patch), longest)
    check_sizes(horizon=horizon, context=context)
    window = {"context": context, "horizon": horizon, "patch": patch}
    task = Task(data, found, reading, scoring, window, season, calendar)
    chronos.check_window(config, window, task.covariates)

    model = chronos.read_model(str(pretrained), config)
    recipe = task.recipe(model, chronos.forecast_function(config, horizon), {"chronos": config}, pretrained=True)
    loss = partial(_loss, config=config, steps=min(horizon, chronos.steps_per_pass(config)))
    return replace(recipe, loss=loss, meaning=(*recipe.meaning, "chronos"))


def _loss(model: nn.Module, batch: Mapping[str, Tensor], config: chronos.Config, steps: int) -> tuple[Tensor, Tensor]:
    """Over the steps of one pass. Chronos-Bolt reaches a longer horizon by reading its own forecasts."""
    targets = {key: batch[key][:, :steps] for key in ("target", "target_observed")}
    return scores.loss(model, {**batch, **targets}, chronos.forecast_function(config, steps))
