"""Every config key and its default. docs/reference.md explains them."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from resilient.common.schema import above, at_least, between
from resilient.guard.options import RecoveryOptions
from resilient.guard.state.ema import EMA_DECAY
from resilient.guard.step.precision import LossScale
from resilient.recipe import Recipe


@dataclass(frozen=True)
class Runner:
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    cpu_fallback: bool = True
    num_processes: int = at_least(1, 1)
    num_nodes: int = at_least(1, 1)
    min_nodes: int | None = at_least(1, None)
    rendezvous: str | None = None
    strategy: Literal["ddp", "fsdp"] = "ddp"
    shard_size: int | None = at_least(2, None)
    num_workers: int = at_least(0, 0)
    train_batch_size: int = at_least(1, 32)
    eval_batch_size: int | None = at_least(1, None)
    gradient_accumulation_steps: int = at_least(1, 1)
    max_train_steps: int = at_least(1, 1000)
    num_train_epochs: float | None = above(0, None)
    early_stopping_patience: int | None = at_least(1, None)
    time_limit_s: float | None = above(0, None)
    learning_rate: float | None = above(0, 1e-3)
    lr_scheduler: Literal["cosine", "linear", "constant", "inverse_sqrt"] | dict = "cosine"
    lr_warmup_steps: int = at_least(0, 0)
    checkpointing_steps: int = at_least(1, 500)
    keep_checkpoints: int = at_least(1, 3)
    validation_steps: int = at_least(1, 500)
    max_eval_batches: int | None = at_least(1, None)

    def shards(self, ranks: int) -> int:
        """The parts into which so many ranks divide the state."""
        return (self.shard_size or ranks) if self.strategy == "fsdp" and ranks > 1 else 1


@dataclass(frozen=True)
class TrainerRecovery(RecoveryOptions):
    """The guard's keys, and those that need the trainer's loader or launcher."""

    slow_timeout_s: float = above(0, 3600.0)
    outage_timeout_s: float = at_least(0, 600.0)
    max_restarts: int = at_least(0, 5)
    disk_wait_s: float = at_least(0, 120.0)

    def for_guard(self) -> dict[str, Any]:
        return {key.name: getattr(self, key.name) for key in fields(RecoveryOptions)}


@dataclass(frozen=True)
class EmaSettings:
    decay: float | None = between(0, 1, EMA_DECAY)


@dataclass(frozen=True)
class Wandb:
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Settings:
    seed: int = at_least(0, 0)
    run_dir: str | None = None
    resume_from_checkpoint: str | None = None
    init_from: str | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    prebuild: bool = False
    recipe: dict = field(default_factory=lambda: {"_target_": None})
    optimizer: dict = field(default_factory=lambda: {"_target_": "torch.optim.AdamW"})
    parameter_groups: list = field(default_factory=list)
    clip: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)
    runner: Runner = field(default_factory=Runner)
    ema: EmaSettings = field(default_factory=EmaSettings)
    loss_scale: LossScale = field(default_factory=LossScale)
    recovery: TrainerRecovery = field(default_factory=TrainerRecovery)
    log_with: list = field(default_factory=list)
    wandb: Wandb = field(default_factory=Wandb)

    def plain(self) -> dict[str, Any]:
        return asdict(self)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.plain(), sort_keys=False)


@dataclass(frozen=True)
class Job:
    """All that a rank needs. The functions are sent to it by name."""

    settings: Settings
    folder: Path
    device: str
    build_recipe: Callable[..., Recipe]  # given `previous`, if there is any
    build_optimizer: Callable[..., Any]
    drill: Callable[..., Recipe] | None = None  # adds faults, given the last step and a way to read the present one
    build_scheduler: Callable[..., Any] | None = None  # None for a built-in schedule
    started: float = field(default_factory=time.time)  # when the command did
    queued_s: float = 0.0  # since then, behind earlier jobs of a sweep
    full_size: int | None = None  # the ranks of all its nodes, if it may run on fewer
