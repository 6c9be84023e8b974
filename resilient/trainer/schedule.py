"""The learning rate as a function of the step, so that a resume follows the present config."""

from __future__ import annotations

import math
from typing import Any

import torch

from resilient.trainer.settings import Runner


def rate_factor(kind: str, step: int, warmup: int, total: int) -> float:
    """For the update that follows `step` earlier ones."""
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total - warmup))
    if kind == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    if kind == "inverse_sqrt":
        return math.sqrt(max(warmup, 1) / (step + 1))
    return 1 - done if kind == "linear" else 1.0


class Schedule:
    def __init__(self, optimizer: torch.optim.Optimizer, runner: Runner) -> None:
        self.optimizer, self.runner = optimizer, runner
        self._configured = [{key: group[key] for key in optimizer.defaults} for group in optimizer.param_groups]
        self._go_to(0)

    def _go_to(self, step: int) -> None:
        self.steps, runner = step, self.runner
        factor = rate_factor(runner.lr_scheduler, step, runner.lr_warmup_steps, runner.max_train_steps)
        for group, configured in zip(self.optimizer.param_groups, self._configured):
            group["lr"] = configured["lr"] * factor

    def step(self) -> None:
        self._go_to(self.steps + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loading the optimizer has just brought its old options back."""
        for group, configured in zip(self.optimizer.param_groups, self._configured):
            group.update(
                {key: configured[key] for key in ("betas", "eps", "weight_decay", "momentum") if key in configured}
            )
        self._go_to(state["step"])
