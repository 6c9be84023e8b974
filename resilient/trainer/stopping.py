"""When training ends: after its steps or epochs, when validation stops improving, or before its time is up."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sized

from resilient.errors import InputError
from resilient.recipe import Recipe
from resilient.trainer.selection import Selection
from resilient.trainer.settings import Runner

OUT_OF_TIME = 124  # the exit code, as of the command `timeout`
CLOSING_S = 20.0  # for the report, the trackers and the end of the processes; at most a fifth of the limit


class Stopping:
    """Owns the run's last step, and the rule for ending before it."""

    def __init__(self, runner: Runner, recipe: Recipe, selection: Selection, world_size: int) -> None:
        self.selection, self.patience = selection, runner.early_stopping_patience
        self.last_step = runner.max_train_steps
        if runner.num_train_epochs is not None:
            data = recipe.train_data
            if not isinstance(data, Sized) or getattr(data, "sharded", False):
                raise InputError(
                    "runner.num_train_epochs needs train_data that has a length and is not sharded; "
                    "set runner.max_train_steps instead"
                )
            batch = runner.train_batch_size * runner.gradient_accumulation_steps * world_size
            self.last_step = max(1, math.ceil(round(runner.num_train_epochs * len(data) / batch, 6)))
        if self.patience is not None and recipe.val_data is None:
            raise InputError("runner.early_stopping_patience needs a recipe with val_data")

    def is_over(self, step: int) -> bool:
        return step >= self.last_step or self.early_reason(step) is not None

    def early_reason(self, step: int) -> str | None:
        if self.patience is None or step >= self.last_step:
            return None
        if (waited := self.selection.validations_since_best()) < self.patience:
            return None
        return (
            f"Early stopping: val/{self.selection.metric} has not improved in {waited} validation{'s' * (waited > 1)}."
        )


class TimeLimit:
    """Owns the estimate of how long the run needs to save and end. Each rank has its own, and any may call time."""

    def __init__(self, limit_s: float | None, started: float) -> None:
        self._deadline = math.inf if limit_s is None else started + limit_s
        self._closing_s = min(CLOSING_S, (limit_s or 0) / 5)
        self._steps_s: deque[float] = deque(maxlen=8)
        self._step_s = 0.0
        self._reached = False

    def note_step(self, seconds: float) -> None:
        """The first is not counted: it may have compiled, or started the loader's workers."""
        self._steps_s.append(seconds if self._steps_s else 0.0)
        self._step_s = max(self._steps_s)

    def reached(self, save_s: float) -> bool:
        """Up to two steps follow, then a probe of the weights, and a save that may have to wait for the one before."""
        self._reached |= time.time() + 4 * self._step_s + 3 * save_s + self._closing_s >= self._deadline
        return self._reached
