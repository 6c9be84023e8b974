"""A run of the soak under the trainer's own command."""

from __future__ import annotations

import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from resilient import Recipe
from resilient.trainer.losses import wrap_losses
from tests.support import simulated
from tools.soak import workload
from tools.soak.disk import Disk
from tools.soak.ledger import Ledger
from tools.soak.plan import LONG_HANG_S, SAVE_STEPS, Plan
from tools.soak.saboteur import Saboteur, SpoiltSamples
from tools.soak.snapshots import strike_snapshots


def command(plan: Plan, folder: Path) -> list[str]:
    setting = plan.setting
    runner = {
        "num_processes": plan.ranks, "train_batch_size": plan.batch_size, "max_train_steps": plan.steps,
        "gradient_accumulation_steps": plan.accumulation, "checkpointing_steps": SAVE_STEPS,
        "validation_steps": 3 * SAVE_STEPS, "strategy": "fsdp" if setting.sharded else "ddp",
        "shard_size": setting.shard_size or "null", "num_workers": setting.workers,
    }  # fmt: skip
    if setting.nodes:
        runner |= {"num_processes": 1, "num_nodes": plan.ranks, "min_nodes": 2}
    return [
        __name__ if setting.simulated else "resilient.train", f"run_dir={folder / 'run'}", f"seed={plan.seed}",
        f"++recipe._target_={__name__}.build", f"++recipe.folder={folder}", "wandb.mode=disabled", "ema.decay=0.9",
        f"precision={setting.precision}", *(f"runner.{key}={value}" for key, value in runner.items()),
        *(f"recovery.{key}={value}" for key, value in plan.recovery.items()),
        f"recovery.slow_timeout_s={LONG_HANG_S}",  # which holds for a hang in the first step
    ]  # fmt: skip


def build(folder: str) -> Recipe:
    ledger = Ledger(Path(folder), dist.get_rank())
    kind, disk = ledger.plan.setting.loss, Disk(ledger, Path(folder, "run"))
    model = workload.model_for(kind)
    saboteur = Saboteur(ledger, model)
    strike_snapshots(ledger)

    def optimizer(model: Any) -> Any:
        saboteur.parameters = list(model.parameters())
        make = partial(torch.optim.AdamW, lr=workload.RATE, fused=True)
        return (
            {name: make(part.parameters()) for name, part in model.items()}
            if kind == "gan"
            else make(model.parameters())
        )

    def after_update(_: Any, step: int) -> None:
        ledger.reached(step)
        disk.advance()

    recipe = Recipe(
        model, SpoiltSamples(ledger), workload.LOSSES[kind], val_data=workload.Samples(48, 1),
        evaluate=lambda model, batch: {"loss": workload.squared_error(model, batch)}, optimizer=optimizer,
        after_update=after_update,
    )  # fmt: skip
    return replace(recipe, loss=wrap_losses(recipe, lambda loss: partial(saboteur, loss)))


if __name__ == "__main__":  # the command on the simulated device, with one for each rank
    simulated.DeviceModule.device_count = lambda _: 4
    simulated.install()
    runpy.run_module("resilient.train", run_name="__main__", alter_sys=True)
