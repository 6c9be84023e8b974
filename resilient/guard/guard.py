"""The guard: one object between the batch and the update."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from resilient.errors import InputError
from resilient.guard import policy, rng
from resilient.guard.batches import Batch, LossFunction, Piece
from resilient.guard.clipping import make_clip
from resilient.guard.events import Event
from resilient.guard.experiments import is_out_of_memory
from resilient.guard.history import History
from resilient.guard.parts import Parts
from resilient.guard.passes import Tally
from resilient.guard.precision import LossScale
from resilient.guard.rescue import Rescue
from resilient.guard.state import Registry
from resilient.guard.support import refuse_unsupported
from resilient.options import parse

if TYPE_CHECKING:
    from accelerate import Accelerator

FORMAT = 1
EMA_DECAY = 0.999


@dataclass(frozen=True)
class Report:
    """What one call of `Guard.step` did. The numbers are None unless it made an update."""

    applied: bool
    step: int
    attempt: int
    precision: str
    loss: float | None = None
    grad_norm: float | None = None
    clip_limit: float | None = None
    loss_scale: float | None = None
    learning_rate: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)
    events: tuple[Event, ...] = ()

    def metrics(self) -> dict[str, float | None]:
        """The numbers, under the names that they have in metrics.jsonl."""
        return {
            **{f"train/{name}": value for name, value in self.terms.items()},
            "train/loss": self.loss,
            "train/grad_norm": self.grad_norm,
            "train/clip_limit": self.clip_limit,
            "train/loss_scale": self.loss_scale,
            "train/learning_rate": self.learning_rate,
        }


class Guard:
    """Runs forward, backward, clipping, the update and the EMA, and recovers when one of them fails.

    Make it on every rank, after `accelerator.prepare()`. docs/reference.md explains the arguments.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        precision: str | None = None,
        *,
        clip: str | Mapping[str, Any] = "zclip",
        ema_decay: float | None = EMA_DECAY,
        loss_scale: Mapping[str, Any] | None = None,
        recovery: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        refuse_unsupported(accelerator, model, optimizer)
        if ema_decay is not None and not 0 <= ema_decay <= 1:
            raise InputError(f"ema_decay must be between 0 and 1, or None, not {ema_decay}")
        if scaler := accelerator.scaler:
            loss_scale = {
                "initial": scaler.get_scale(),
                "growth_steps": scaler.get_growth_interval(),
                **(loss_scale or {}),
            }
        options, scale = parse(policy.Recovery, recovery, "recovery."), parse(LossScale, loss_scale, "loss_scale.")
        path = None if folder is None else Path(folder)
        if path:
            path.mkdir(parents=True, exist_ok=True)
        self._accelerator, self._accelerator_step = accelerator, accelerator.step
        self._parts = parts = Parts(
            accelerator, model, optimizer, scheduler, precision, make_clip(clip), ema_decay, scale, options, path
        )
        self._history = History(parts)
        self._own = Registry(ema=parts.ema, clip=parts.clip, level=parts.level, clock=parts.clock, **parts.kept.parts)
        self._window: list[Piece] = []
        self._started = False
        self._outbox: list[Any] = []  # the trainer's news for the other ranks, flagged in the vote
        self._inbox: list[Any] = []
        if parts.reducer:
            parts.reducer.rebuild()
        accelerator.register_for_checkpointing(self)

    def step(self, loss: LossFunction, batch: Any, indices: Sequence[int] | None = None) -> Report:
        """Train on one micro-batch. `loss(model, batch)` may be called again, on any of the batch's samples.

        Raises:
            TrainingStopped: On every rank, when no remedy helps.
        """
        parts, closing = self._parts, self._closes_window()
        if not self._window:
            self._open_window()
        batch = batch if isinstance(batch, Batch) else Batch(batch, indices)
        dice = rng.capture(parts.ranks.device) if batch.seed is None else {"seed": batch.seed}
        self._window.append(Piece(loss, batch, dice, parts.books.ledger.parts))
        parts.passes.run(self._window[-1], closing)
        if not closing:
            return Report(False, parts.clock.step, parts.attempt, parts.precision.name)

        window, self._window = self._window, []
        tally: Tally | None = self._vote()
        if tally and (tally.suspects(parts.level.limits()) or not tally.share):
            tally = Rescue(parts, self._history, window).run(tally)
        numbers = self._update(tally, window) if tally else {}
        parts.weights.clear_gradients()
        if not tally:
            parts.books.ledger = parts.books.ledger._replace(attempt=parts.attempt)
        self._look_back(applied=tally is not None)
        report = Report(
            tally is not None, parts.clock.step, parts.attempt, parts.precision.name, **numbers,
            events=parts.journal.drain(),
        )  # fmt: skip
        if self._accelerator.trackers and self._accelerator.is_main_process:
            self._log(report)
        return report

    def verify(self) -> bool:
        """Probe the present weights, which no later step has vouched for. Call it on every rank before exporting.

        Returns False when they were broken, and have been rolled back.
        """
        self._between_windows("verify")
        self._history.checked_at = None
        return self._history.probe()

    def ema_weights(self) -> AbstractContextManager[None]:
        """A context in which the model holds the EMA, for validation or export."""
        return self._parts.ema.applied()

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state. `accelerator.save_state` stores it beside the model's and the optimizer's."""
        return {"format": FORMAT, **self._own.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise InputError(f"this guard state has format {state['format']}; upgrade resilient to read it")
        self._own.load_state_dict(state)
        self._parts.attempt, self._accelerator_step = self._parts.books.ledger.attempt, self._accelerator.step
        self._window, self._started = [], False

    def _closes_window(self) -> bool:
        accelerator = self._accelerator
        if accelerator.step == self._accelerator_step:  # else the caller's own accumulate() has counted this batch
            accelerator._do_sync()
        self._accelerator_step = accelerator.step
        return accelerator.sync_gradients

    def _between_windows(self, name: str) -> None:
        if self._window:
            raise RuntimeError(f"Guard.{name}() was called in the middle of an accumulation window")
        if not self._started:
            self._start()

    def _start(self, trusted: bool = True) -> None:
        """Take the state as it is now, after whatever the caller has loaded, as the first one to go back to."""
        parts, history = self._parts, self._history
        if parts.ranks.first:
            history.snapshots.clear()
        history.integrity.forget()
        history.checked_at, history.last_window = None, []
        history.check()
        parts.ema.adopt()
        history.snapshot(trusted)
        self._started = True

    def _open_window(self) -> None:
        parts = self._parts
        if parts.weights.refresh():
            self._started = False
            if parts.reducer:
                parts.reducer.rebuild()
        if not self._started:
            self._start()
        parts.attempt, parts.left_out = parts.books.ledger.attempt + 1, 0
        parts.buffers.save()
        mode = parts.precision.name
        scale = parts.loss_scale.value if mode == "fp16" else 1.0
        parts.passes.begin(mode, scale, self._accelerator.gradient_accumulation_steps)
        if self._history.integrity.torn:
            parts.passes.error = MemoryError()  # fails the vote, so that the ranks inspect their state

    def _vote(self) -> Tally:
        news, self._outbox = self._outbox, []
        tally = self._parts.passes.vote(bool(news))
        if any(ballot.news for ballot in tally.ballots):
            self._inbox += [item for own in self._parts.ranks.gather(news) for item in own]
        return tally

    def _update(self, tally: Tally, window: list[Piece]) -> dict[str, Any]:
        """Apply a window that has passed the vote, and keep the books."""
        parts, history = self._parts, self._history
        if tally.doubtful:
            parts.buffers.put_back()
        parts.buffers.commit(review=any(ballot.review for ballot in tally.ballots))
        parts.clock.step += 1
        rate = float(parts.optimizer.param_groups[0]["lr"]) * parts.books.ledger.lr_scale
        limit = self._apply(tally)
        if parts.passes.mode == "fp16" and parts.passes.scale == parts.loss_scale.value:
            parts.loss_scale.passed()
        history.last_window = window
        if parts.level.observe(tally.loss, tally.ballots[0].peak, tally.doubtful):
            history.control = next((piece for piece in window if piece.share), history.control)
            if parts.level.settled:
                history.snapshots.vouch()
                history.high_windows.clear()
        else:
            history.high_windows.append(window)
        parts.books.ledger = policy.after_update(parts.books.ledger, parts.clock.step, parts.options)
        return {
            "loss": tally.loss, "grad_norm": tally.grad_norm, "clip_limit": limit, "loss_scale": parts.passes.scale,
            "learning_rate": rate, "terms": tally.terms,
        }  # fmt: skip

    def _apply(self, tally: Tally) -> float | None:
        """Scale, clip, step, average; the clip limit. The vote is over, so a failure is left for the next one."""
        parts, integrity, limit = self._parts, self._history.integrity, None
        if not math.isfinite(tally.grad_norm):
            integrity.torn = "the gradient was spoilt between the ranks"
            return None
        try:
            if tally.boost != 1 and (gradients := parts.passes.gradients()):
                torch._foreach_mul_(gradients, tally.boost)
            limit = parts.clip.apply(parts.weights.module, list(parts.weights.trained.values()), tally.grad_norm)
            self._step_optimizer()
            parts.ema.update(parts.clock.step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            integrity.torn = "memory ran out in the middle of an update"
        return limit

    def _step_optimizer(self) -> None:
        """A rate cut lasts for this call alone, so that any scheduler goes on from the rate that it set."""
        parts = self._parts
        cut, groups = parts.books.ledger.lr_scale, parts.optimizer.param_groups
        rates = [group["lr"] for group in groups] if cut != 1 else []
        for group, rate in zip(groups, rates):
            group["lr"] = rate * cut
        try:
            parts.optimizer.step()
        finally:
            for group, rate in zip(groups, rates):
                group["lr"] = rate
        scheduler = getattr(parts.scheduler, "scheduler", parts.scheduler)
        if scheduler is not None and not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            parts.scheduler.step()

    def _look_back(self, applied: bool) -> None:
        """Question a loss that stays high, and take the snapshot that is due."""
        parts, history = self._parts, self._history
        if parts.level.streak >= parts.options.spike_steps:
            if not history.probe():
                return
            parts.level.reset()
        if applied and parts.clock.step % parts.options.snapshot_steps == 0:
            history.snapshot_if_due()

    def _log(self, report: Report) -> None:
        values = {name.replace("train/", "guard/", 1): value for name, value in report.metrics().items()}
        values["guard/step"], values["guard/interventions"] = report.step, sum(self._parts.journal.counts.values())
        values = {name: value for name, value in values.items() if value is not None}
        for tracker in self._accelerator.trackers:
            if tracker.name == "wandb":  # moving its step on would make it drop the caller's own rows
                tracker.log(values, commit=False)
            else:
                tracker.log(values, step=report.attempt)
