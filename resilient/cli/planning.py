"""From settings to a job, with every check that can be made before a rank starts."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from resilient.cli import factory, own_code
from resilient.cli.faults import Faults, inject
from resilient.cli.metadata import check_metadata
from resilient.cli.run_names import default_folder, unfinished_runs_of_format_1
from resilient.cli.sweeps import direction_of
from resilient.common import run_folder
from resilient.common.ownership import check_run_folder, numbered
from resilient.common.schema import parse
from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.step import precision
from resilient.supervision.forkserver import launched_by_others
from resilient.trainer.checkpoints import files
from resilient.trainer.checkpoints.fine_tuning import find_start, read_source
from resilient.trainer.checkpoints.resuming import ResumeSource
from resilient.trainer.launch import devices
from resilient.trainer.optimizers import check_rules
from resilient.trainer.settings import Job, Runner, Settings
from resilient.trainer.tracking import console
from resilient.trainer.tracking.other_trackers import check_trackers

log = logging.getLogger("resilient")


def choose_folder(settings: Settings, hydra: Any, sweep_number: int | None) -> Path:
    """Without `run_dir`, the command names the folder: it resumes its unfinished run, or starts anew."""
    is_trial = sweep_number is not None and direction_of(hydra) is not None
    if not settings.run_dir:
        folder = default_folder(settings.plain(), hydra)
        return folder.with_name(f"{folder.name}-trial-{sweep_number}") if is_trial else folder
    folder = Path(settings.run_dir).expanduser().resolve()
    if sweep_number is None:
        return folder
    folders = numbered(folder / str(sweep_number))
    return next(own for own in folders if not (is_trial and _holds_another_trial(own, settings)))


def _holds_another_trial(folder: Path, settings: Settings) -> bool:
    """A search that is run again draws other values under the same numbers."""
    if not (path := folder / "config.yaml").is_file():
        return False
    return run_folder.read_plain_file(path).decode(errors="replace") != replace(settings, run_dir=str(folder)).as_yaml()


def plan(settings: Settings, folder: Path, started: float | None = None) -> Job:
    runner, external = settings.runner, launched_by_others()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if external else runner.num_processes
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        runner = replace(runner, device="cpu")
    if runner.num_nodes > 1 and not external and not runner.rendezvous:
        raise InputError("runner.num_nodes above 1 needs runner.rendezvous=HOST:PORT, naming one of the nodes")
    total = int(os.environ["WORLD_SIZE"]) if external else ranks * runner.num_nodes
    if runner.shard_size and runner.strategy != "fsdp":
        raise InputError("runner.shard_size needs runner.strategy=fsdp")
    if runner.shard_size and total > 1 and total % runner.shard_size:
        raise InputError(f"runner.shard_size={runner.shard_size} must divide the number of ranks, which is {total}")
    may_shrink = _may_shrink(runner, external)
    machine = devices.Machine(0, 0) if runner.device == "cpu" else devices.survey()
    device, warning = devices.choose_device(runner, ranks, machine)
    bf16 = device != "cuda" or machine.has_bf16(ranks)
    precision.resolve(settings.precision, device, bf16 and settings.recovery.allow_bf16)
    factory.check_optimizer(settings.optimizer, runner.learning_rate)
    scheduler = runner.lr_scheduler
    if isinstance(scheduler, dict):
        factory.check_scheduler(scheduler)
    check_rules(settings.parameter_groups)
    check_trackers(settings.log_with)
    run_folder.check_sizes(folder)
    check_run_folder(folder)
    if settings.resume_from_checkpoint not in (None, "latest") and not files.steps_in(folder):
        ResumeSource(str(settings.resume_from_checkpoint)).check()
    start = find_start(settings, folder)
    if start.is_new and start.previous:
        source = Path(str(start.init_from)).expanduser()
        target, run = settings.recipe["_target_"], run_folder.run_of(source)
        check_metadata(target, start.previous, partial(read_source, source), run)
    if not start.is_new and settings.init_from not in (None, start.init_from):
        log.warning(
            f"This run began with init_from={start.init_from}, and goes on from its checkpoint. "
            f"To start from {settings.init_from}, use a new run_dir."
        )
    if settings.prebuild and not external:
        rng.seed(settings.seed)
        logging.disable(logging.WARNING)  # the first rank will say it all again
        try:
            factory.build_recipe(settings.recipe, start.previous)
        finally:
            logging.disable(logging.NOTSET)
    if os.environ.get("RANK", "0") == "0":
        if warning:
            console.banner(warning)
        if not settings.run_dir and not files.steps_in(folder):
            for old in filter(files.steps_in, unfinished_runs_of_format_1(folder)):
                log.warning("This is a new run. To resume one of an earlier release, give its command run_dir=%s", old)
        log.info("Training on %d %s rank%s, in %s", total, device, "s" * (total > 1), folder)
    faults = parse(Faults, settings.faults, "faults.")
    drill: Any = partial(inject, faults, folder=folder) if faults.planned() else None
    return Job(
        settings=replace(settings, run_dir=str(folder)),
        folder=folder,
        device=device,
        build_recipe=partial(own_code.build_and_record, settings.recipe, folder),
        build_optimizer=partial(factory.build_optimizer, settings.optimizer),
        drill=drill,
        build_scheduler=partial(factory.build_scheduler, scheduler) if isinstance(scheduler, dict) else None,
        started=started or time.time(),
        full_size=total if may_shrink else None,
    )


def _may_shrink(runner: Runner, external: bool) -> bool:
    if runner.min_nodes is None or runner.min_nodes == runner.num_nodes:
        return False
    if external:
        raise InputError("runner.min_nodes needs our own launcher; run it without torchrun or accelerate launch")
    if runner.min_nodes > runner.num_nodes:
        raise InputError(f"runner.min_nodes={runner.min_nodes} is more than runner.num_nodes={runner.num_nodes}")
    if runner.num_processes % (runner.shard_size or 1):
        raise InputError(
            f"with runner.min_nodes, runner.shard_size={runner.shard_size} must divide the ranks of one node, "
            f"which are {runner.num_processes}"
        )
    return True
