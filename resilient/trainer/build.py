"""Builds a rank's accelerator, model, optimizer and engine."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.build import build_engine
from resilient.guard.engine import Engine
from resilient.recipe import Recipe
from resilient.storage import optional_write, replace_text
from resilient.trainer.data.quarantine import as_tsv
from resilient.trainer.schedule import Schedule
from resilient.trainer.settings import Job

log = logging.getLogger("resilient")
OVERVIEW_LINES = 3


def build(job: Job, world_size: int, build_recipe: Callable[[], Recipe]) -> tuple[Recipe, Engine]:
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
    if job.drill:
        recipe = job.drill(recipe, lambda: engine.state.step)
    model = accelerator.prepare(recipe.model)
    optimizer = job.build_optimizer(list(recipe.model.parameters()), settings.runner.learning_rate)
    engine = build_engine(
        accelerator, model, optimizer, Schedule(optimizer, settings.runner), settings.precision, clip=settings.clip,
        ema_decay=settings.ema.decay, loss_scale=asdict(settings.loss_scale), recovery=settings.recovery.for_guard(),
        folder=job.folder,
    )  # fmt: skip
    return recipe, engine


def describe_recipe(recipe: Recipe, start: Mapping[str, Any], folder: Path) -> None:
    """Write what `predict`, `load`, `replay` and a resume need, and list the samples that the recipe refused."""
    functions = {"predict": recipe.predict, "load": recipe.load}
    record: dict[str, Any] = {name: f and f"{f.__module__}.{f.__qualname__}" for name, f in functions.items()}
    record |= {"metadata": dict(recipe.metadata), "working_directory": str(Path.cwd()), **start}
    with optional_write(folder / "recipe.json"):
        replace_text(folder / "recipe.json", json.dumps(record))
    if recipe.left_out:
        shown = "; ".join(f"{name}: {reason}" for name, reason in recipe.left_out[:3])
        log.warning(
            "%d left out when the data was read (%s); see %s", len(recipe.left_out), shown, folder / "left_out.tsv"
        )
        with optional_write(folder / "left_out.tsv"):
            replace_text(folder / "left_out.tsv", as_tsv([("name", "reason"), *recipe.left_out]))
