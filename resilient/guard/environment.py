"""What a caller tells the engine: where it runs, and when it wants to be called back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from resilient.guard.state.snapshots import Snapshot
from resilient.guard.step.precision import BakedAutocast


@dataclass(frozen=True)
class Environment:
    """The device, ranks and precision that a script or its framework has set up."""

    device: torch.device
    world_size: int = 1
    mixed_precision: str = "fp32"  # it holds unless the guard is given a precision, or FSDP's policy sets one
    baked_autocast: BakedAutocast | None = None  # that the framework has put into the models' forward
    scaler: torch.amp.GradScaler | None = None  # the guard's own loss scale starts where this one is
    supervised: bool = False  # the caller owns the process, and watches for hangs itself
    wrapped_model: Any = None  # what the loss is given, if the framework has a wrapper of its own around the model
    keeps_no_sync: bool = False  # FSDP follows the caller's `no_sync`, which must end with each window's last batch
    has_idle_ranks: bool = False  # the last batch of each window is `idle` on some ranks


@dataclass
class Hooks:
    """For a caller that keeps state of its own in step with the engine's."""

    after_update: Callable[[], None] | None = None  # its changes are in the snapshot of that step
    after_snapshot: Callable[[set[int]], None] | None = None  # gets the steps that snapshots are now held of
    # The newest trusted checkpoint before a step, where no snapshot will do. Only keepers of snapshots call it.
    checkpoint_before: Callable[[int], Snapshot | None] = lambda step: None
