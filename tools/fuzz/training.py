"""The runs of tests/fixtures as samples, and the trainer in this process, which goes on from them for a few steps."""

from __future__ import annotations

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from resilient import Recipe
from resilient.cli.planning import plan
from resilient.common import run_folder
from resilient.common.schema import parse
from resilient.guard.parallel.hangs import HangWatch
from resilient.trainer.loop import Trainer
from resilient.trainer.settings import Settings
from resilient.trainer.tracking.console import closing_lines
from resilient.trainer.tracking.fan_out import Tracker
from tools.fuzz.cases import FIXTURES, files_in

FORMAT1, FORMAT2 = (SimpleNamespace(**runpy.run_path(str(FIXTURES / f"format{n}/format{n}_recipe.py"))) for n in (1, 2))
PROJECT = FIXTURES / "format1/project"


def format1(bad: tuple[int, ...] = ()) -> Recipe:
    """The fixture's own function adds a global hook each time that it is called."""
    return Recipe(FORMAT1.network(), FORMAT1.Samples(1, 96, bad=bad), FORMAT1.mse)


def format2() -> Recipe:
    return FORMAT2.build()


def interrupted_run() -> dict[str, bytes]:
    """In format 1, at step 56, with incidents and a quarantine."""
    (folder,) = PROJECT.glob("runs/format1_recipe-*")
    files = files_in(folder, "run/")
    files["run/config.yaml"] = files["run/config.yaml"].replace(b"format1_recipe.build", b"tools.fuzz.training.format1")
    return files


def settings_of(recipe: str, steps: int, /, **more: Any) -> Settings:
    runner = {"device": "cpu", "train_batch_size": 4, "max_train_steps": steps}
    values = {"recipe": {"_target_": f"tools.fuzz.training.{recipe}"}, "runner": runner, "wandb": {"mode": "disabled"}}
    return parse(Settings, values | {"clip": {"name": "zclip"} if recipe == "format1" else {}} | more)


def train(settings: Settings, folder: Path) -> None:
    """What a rank does, without its signals and its exit."""
    job, supervisor = (
        plan(settings, folder),
        SimpleNamespace(signal=0, slow=False, must_regroup=False, hang_timeout_s=60, watch=HangWatch(None, 60)),
    )
    folder.mkdir(exist_ok=True)
    if (folder / "final").exists():
        run_folder.set_aside(folder / "final", "replaced")
    trainer = Trainer(job, 1, supervisor, Tracker(job.settings, folder, active=True), memory_files=[])
    try:
        status, reason = trainer.run()
    finally:
        trainer.close()
    summary = run_folder.write_summary(folder, status, trainer.step, trainer.attempt, 1, trainer.metrics, reason=reason)
    closing_lines(folder, summary)
