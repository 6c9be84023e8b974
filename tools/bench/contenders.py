"""The same training in plain Accelerate, Lightning, the transformers Trainer and this project.

Each has fused AdamW, a cosine schedule, norm clipping, an EMA, and checkpoints that it resumes after a restart.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from safetensors.torch import save_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, RandomSampler

from bench import workloads
from bench.ranks import CUDA, DEVICE, on_ranks
from bench.turns import Turns
from resilient import Recipe, factory
from resilient.faults import Faults, inject
from resilient.guard.losses import read_loss
from resilient.guard.shards import local
from resilient.options import parse
from resilient.trainer.launch.agent import launch
from resilient.trainer.schedule import rate_factor
from resilient.trainer.settings import Job, Settings

NAMES = ("accelerate", "lightning", "transformers", "resilient")
DECAY, WARMUP, RESTARTS = 0.95, 10, 3


@dataclass(frozen=True)
class Trial:
    workload: str
    folder: Path
    steps: int
    ranks: int = 1
    seed: int = 0
    rate: float = 1e-3
    save_steps: int = 10**9
    hang_s: float = 600
    faults: Faults = field(default_factory=Faults)
    options: dict[str, Any] = field(default_factory=dict)  # of the workload
    batch: int | None = None
    turns: Turns | None = None

    @property
    def batch_size(self) -> int:
        return self.batch or workloads.BATCH[self.workload]

    def update_times(self) -> list[float]:
        """When each update ended, in this and every restarted process."""
        path = self.folder / "updates.txt"
        return [float(line) for line in path.read_text().split()] if path.exists() else []


def observed_recipe(trial: Trial) -> Recipe:
    """The workload with its faults, and a hook that times the updates of whichever trainer runs it."""
    torch.manual_seed(trial.seed)
    recipe, step = workloads.build(trial.workload, **trial.options), [0]
    log = (trial.folder / "updates.txt").open("a", buffering=1) if os.environ.get("RANK", "0") == "0" else None

    def after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if type(optimizer) is torch.optim.AdamW:
            if trial.faults.planned():
                step[0] = int(next(iter(optimizer.state.values()))["step"])
            if log:
                print(time.time(), file=log)
            if trial.turns:
                trial.turns.after_update()

    register_optimizer_step_post_hook(after_update)
    return (
        inject(trial.faults, trial.steps, trial.folder, recipe, lambda: step[0]) if trial.faults.planned() else recipe
    )


def optimise(model: nn.Module, trial: Trial) -> tuple[Any, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), trial.rate, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, partial(rate_factor, "cosine", warmup=WARMUP, total=trial.steps)
    )


class Average:
    """The quickest EMA that torch offers."""

    def __init__(self, model: nn.Module) -> None:
        self.live = [local(parameter).detach() for parameter in model.parameters()]
        self.kept = [tensor.clone() for tensor in self.live]

    def update(self) -> None:
        torch._foreach_lerp_(self.kept, self.live, 1 - DECAY)


def scalar(result: Any) -> torch.Tensor:
    return read_loss(result).mean()


def export(model: nn.Module, trial: Trial) -> None:
    if os.environ.get("RANK", "0") == "0":
        (trial.folder / "final").mkdir(exist_ok=True)
        save_file(
            {key: value.cpu().clone() for key, value in model.state_dict().items()},
            trial.folder / "final/model.safetensors",
        )


def tuned_accelerator() -> Accelerator:
    return Accelerator(cpu=not CUDA, kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)])


def with_accelerate(trial: Trial) -> None:
    accelerator, recipe = tuned_accelerator(), observed_recipe(trial)
    sampler = RandomSampler(recipe.train_data, num_samples=trial.steps * trial.batch_size * trial.ranks)
    loader = DataLoader(recipe.train_data, trial.batch_size, sampler=sampler, collate_fn=recipe.collate)
    model, loader = accelerator.prepare(recipe.model, loader)
    optimizer, scheduler = optimise(model, trial)
    optimizer, average = accelerator.prepare(optimizer), Average(model)
    accelerator.register_for_checkpointing(scheduler)
    if saved := sorted(trial.folder.glob("state-*"), key=lambda path: int(path.name[6:])):
        accelerator.load_state(str(saved[-1]))
    for step, batch in zip(range(scheduler.last_epoch + 1, trial.steps + 1), loader):
        accelerator.backward(scalar(recipe.loss(model, batch)))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        average.update()
        if step % trial.save_steps == 0:
            accelerator.save_state(str(trial.folder / f"state-{step}"))
    export(recipe.model, trial)


def with_lightning(trial: Trial) -> None:
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    recipe, faulty = observed_recipe(trial), trial.save_steps <= trial.steps

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = recipe.model

        def on_train_start(self) -> None:
            self.average = Average(self.model)

        def training_step(self, batch: Any, _: int) -> torch.Tensor:
            loss = scalar(recipe.loss(self.model, batch))
            if faulty:
                self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            self.average.update()

        def configure_optimizers(self) -> Any:
            optimizer, scheduler = optimise(self.model, trial)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saver = ModelCheckpoint(trial.folder, every_n_train_steps=trial.save_steps, save_last=True)
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=trial.ranks, max_steps=trial.steps, gradient_clip_val=1.0, logger=False,
        strategy=DDPStrategy(gradient_as_bucket_view=True) if trial.ranks > 1 else "auto",
        callbacks=[saver, EarlyStopping("loss", patience=10**9, check_finite=True)] if faulty else [],
        enable_checkpointing=faulty, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    last = trial.folder / "last.ckpt"
    loader = DataLoader(recipe.train_data, trial.batch_size, shuffle=True, collate_fn=recipe.collate, drop_last=True)
    trainer.fit(Module(), loader, ckpt_path=last if last.exists() else None)
    export(recipe.model, trial)


def with_transformers(trial: Trial) -> None:
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    transformers.logging.set_verbosity_error()
    arguments = transformers.TrainingArguments(
        str(trial.folder), max_steps=trial.steps, per_device_train_batch_size=trial.batch_size, max_grad_norm=1.0,
        save_steps=trial.save_steps, save_strategy="steps" if trial.save_steps <= trial.steps else "no",
        logging_strategy="no", logging_nan_inf_filter=True, report_to=[], disable_tqdm=True, use_cpu=not CUDA,
        remove_unused_columns=False, ddp_find_unused_parameters=False, dataloader_drop_last=True, seed=trial.seed,
        dataloader_pin_memory=CUDA,
    )  # fmt: skip
    recipe = observed_recipe(trial)
    recipe.model.to(arguments.device)
    average = Average(recipe.model)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: nn.Module, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
            return scalar(recipe.loss(model, inputs))

    class Averaging(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            average.update()

    trainer = Trainer(
        recipe.model, arguments, recipe.collate or torch.utils.data.default_collate, recipe.train_data,
        optimizers=optimise(recipe.model, trial), callbacks=[Averaging()],
    )  # fmt: skip
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(resume_from_checkpoint=get_last_checkpoint(str(trial.folder)))
    export(recipe.model, trial)


def _quietly(name: str, trial: Trial) -> None:
    warnings.simplefilter("ignore")
    {"accelerate": with_accelerate, "lightning": with_lightning, "transformers": with_transformers}[name](trial)


def _our_recipe(trial: Trial) -> Recipe:
    logging.getLogger("resilient").handlers[0].setLevel(logging.ERROR)
    return observed_recipe(trial)


def our_job(trial: Trial, clip: str = "zclip", **more: Any) -> Job:
    runner = {
        "num_processes": trial.ranks, "train_batch_size": trial.batch_size, "max_train_steps": trial.steps,
        "learning_rate": trial.rate, "lr_warmup_steps": WARMUP, "checkpointing_steps": trial.save_steps, **more,
    }  # fmt: skip
    values = {"seed": trial.seed, "runner": runner, "clip": {"name": clip}, "ema": {"decay": DECAY}}
    settings = parse(Settings, {**values, "recovery": {"hang_timeout_s": trial.hang_s}, "wandb": {"mode": "disabled"}})
    optimizer = partial(factory.build_optimizer, settings.optimizer)
    return Job(settings, trial.folder, DEVICE, partial(_our_recipe, trial), optimizer)


def train(name: str, trial: Trial, clip: str = "zclip") -> bool:
    """Whether it ended with exit code 0."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    trial.folder.mkdir(parents=True)
    if name == "resilient":
        return launch(our_job(trial, clip)) == 0
    try:
        on_ranks(
            trial.ranks, _quietly, name, trial, restarts=RESTARTS * bool(trial.faults.planned()), timeout_s=trial.hang_s
        )
    except ChildFailedError:
        if not trial.faults.planned():
            raise
        return False
    return True
