"""Builds a rank's accelerator, model, optimizer and engine."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator

from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.build import build_engine
from resilient.guard.engine import Engine
from resilient.guard.environment import Environment
from resilient.recipe import Recipe
from resilient.trainer.losses import evaluation_of, place_state
from resilient.trainer.optimizers import build_optimizers
from resilient.trainer.schedule import Schedule, TorchSchedule
from resilient.trainer.settings import Job
from resilient.trainer.stopping import Selection, Stopping

log = logging.getLogger("resilient")
OVERVIEW_LINES = 3


class Built(NamedTuple):
    recipe: Recipe
    engine: Engine
    schedules: list[Schedule]  # an optimizer each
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
    full_size = job.full_size or world_size
    stopping = Stopping(settings.runner, recipe, Selection(recipe), full_size)
    recipe = replace(recipe, evaluate=evaluation_of(recipe))
    if sharded := settings.runner.strategy == "fsdp" and world_size > 1:
        from resilient.trainer import sharding  # FSDP is slow to import

        recipe = sharding.shard_recipe(recipe, accelerator.device, settings.runner.shard_size or world_size)
    if job.drill:
        recipe = job.drill(recipe=recipe, total=stopping.last_step, step=lambda: engine.state.step)
    model = recipe.model if sharded else accelerator.prepare(recipe.model)
    place_state(recipe, accelerator.device)
    optimizers, grouping = build_optimizers(job, recipe)
    schedules = {name: [_schedule(job, recipe, one, stopping) for one in own] for name, own in optimizers.items()}
    has_idle_ranks = settings.runner.gradient_accumulation_steps * full_size % world_size > 0
    engine: Engine = build_engine(
        Environment(accelerator.device, world_size, supervised=True, has_idle_ranks=has_idle_ranks),
        model,
        optimizers.get(None, optimizers),
        scheduler=schedules.get(None, schedules),
        precision=settings.precision,
        clip=settings.clip,
        ema_decay=settings.ema.decay,
        loss_scale=asdict(settings.loss_scale),
        recovery=settings.recovery.for_guard(),
        folder=job.folder,
        state=recipe.state,
    )
    built = Built(recipe, engine, [schedule for own in schedules.values() for schedule in own], stopping, grouping)
    if sharded:
        engine.ranks.broadcast(list(engine.state.weights.buffers.named().values()))
    engine.hooks.after_update = partial(_after_update, built)
    return built


def _after_update(built: Built) -> None:
    state = built.engine.state
    for schedule in built.schedules:
        schedule.catch_up(state.step)
    if state.weights.sharded:  # as under DDP, the first rank's statistics are the model's
        buffers, average = state.weights.buffers, state.ema.average
        averaged = [average[name] for name in buffers.statistics if name in average]
        built.engine.ranks.broadcast(buffers.changing_tensors() + averaged)
    if built.recipe.after_update:
        state.weights.reshard()
        with torch.no_grad():
            built.recipe.after_update(built.recipe.model, state.step)


def _schedule(job: Job, recipe: Recipe, optimizer: Any, stopping: Stopping) -> Schedule:
    runner = job.settings.runner
    if job.build_scheduler is None:
        return Schedule(optimizer, runner, stopping.last_step)
    schedule = TorchSchedule(optimizer, runner, stopping.last_step, job.build_scheduler, stopping.selection)
    if schedule.follows_validation and recipe.val_data is None:
        raise InputError("runner.lr_scheduler follows the validation, and the recipe has no val_data")
    return schedule
