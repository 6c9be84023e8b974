"""Builds a rank's accelerator, model, optimizer and engine."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator

from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.build import build_engine
from resilient.guard.engine import Engine
from resilient.recipe import Recipe
from resilient.storage import optional_write, replace_text
from resilient.trainer.data.quarantine import as_tsv
from resilient.trainer.parameter_groups import check_rules, group_parameters
from resilient.trainer.schedule import Schedule, TorchSchedule
from resilient.trainer.selection import Selection
from resilient.trainer.settings import Job
from resilient.trainer.stopping import Stopping

log = logging.getLogger("resilient")
OVERVIEW_LINES = 3


class Built(NamedTuple):
    recipe: Recipe
    engine: Engine
    schedule: Schedule
    stopping: Stopping
    grouping: list[list[str]] | None  # the names in each parameter group, if the config chose them


def build(job: Job, world_size: int, build_recipe: Callable[[], Recipe]) -> Built:
    settings = job.settings
    os.environ["ACCELERATE_USE_CPU"] = str(job.device == "cpu")
    accelerator = Accelerator(
        cpu=job.device == "cpu",
        mixed_precision="no",  # the guard's own autocast can change in mid-run; Accelerate's cannot
    )
    if accelerator.num_processes != world_size:
        raise RuntimeError(f"Accelerate sees {accelerator.num_processes} processes, and the launcher {world_size}")
    rng.seed(settings.seed, accelerator.device)
    recipe = build_recipe()
    for line in recipe.overview[:OVERVIEW_LINES]:
        log.info("%s", line)
    if not recipe.model.training:
        recipe.model.train()
    if not any(parameter.requires_grad for parameter in recipe.model.parameters()):
        raise InputError("the recipe's model has no parameter to train")
    stopping = Stopping(settings.runner, recipe, Selection(recipe), world_size)
    if job.drill:
        recipe = job.drill(recipe=recipe, total=stopping.last_step, step=lambda: engine.state.step)
    model = accelerator.prepare(recipe.model)
    optimizer, grouping = _optimizer(job, recipe)
    schedule = _schedule(job, recipe, optimizer, stopping)
    engine: Engine = build_engine(
        accelerator, model, optimizer, schedule, settings.precision, clip=settings.clip,
        ema_decay=settings.ema.decay, loss_scale=asdict(settings.loss_scale), recovery=settings.recovery.for_guard(),
        folder=job.folder,
    )  # fmt: skip
    return Built(recipe, engine, schedule, stopping, grouping)


def _optimizer(job: Job, recipe: Recipe) -> tuple[Any, list[list[str]] | None]:
    rules, rate = job.settings.parameter_groups, job.settings.runner.learning_rate
    if not rules:
        return job.build_optimizer(list(recipe.model.parameters()), rate), None
    optimizer = job.build_optimizer(group_parameters(recipe.model, rules), rate)
    check_rules(rules, optimizer.defaults)
    names = {id(parameter): name for name, parameter in recipe.model.named_parameters()}
    grouping = [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
    for own, group in zip(grouping, optimizer.param_groups):
        options = ", ".join(f"{key} {group[key]}" for key in optimizer.defaults if any(key in rule for rule in rules))
        log.info("A group of %d parameters, such as %s, has %s.", len(own), own[0], options)
    return optimizer, grouping


def _schedule(job: Job, recipe: Recipe, optimizer: Any, stopping: Stopping) -> Schedule:
    runner = job.settings.runner
    if job.build_scheduler is None:
        return Schedule(optimizer, runner, stopping.last_step)
    schedule = TorchSchedule(optimizer, runner, stopping.last_step, job.build_scheduler, stopping.selection)
    if schedule.follows_validation and recipe.val_data is None:
        raise InputError("runner.lr_scheduler follows the validation, and the recipe has no val_data")
    return schedule


def describe_recipe(recipe: Recipe, more: Mapping[str, Any], folder: Path) -> None:
    """Write recipe.json, for the other commands and for a resume, and list the samples that the recipe refused."""
    functions = {"predict": recipe.predict, "load": recipe.load}
    record: dict[str, Any] = {name: f and f"{f.__module__}.{f.__qualname__}" for name, f in functions.items()}
    record |= {"metadata": dict(recipe.metadata), "working_directory": str(Path.cwd()), **more}
    with optional_write(folder / "recipe.json"):
        replace_text(folder / "recipe.json", json.dumps(record))
    if recipe.left_out:
        shown = "; ".join(f"{name}: {reason}" for name, reason in recipe.left_out[:3])
        log.warning(
            "%d left out when the data was read (%s); see %s", len(recipe.left_out), shown, folder / "left_out.tsv"
        )
        with optional_write(folder / "left_out.tsv"):
            replace_text(folder / "left_out.tsv", as_tsv([("name", "reason"), *recipe.left_out]))
