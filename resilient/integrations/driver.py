"""Drives the guard's engine from inside a host's loop. The hosts' adapters know the engine only through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from resilient.common.detours import ENDLESS
from resilient.common.schema import maybe, mismatch
from resilient.errors import InputError, TrainingStopped
from resilient.guard.build import build_engine
from resilient.guard.compatibility import unwrap_model
from resilient.guard.environment import Environment
from resilient.guard.events import Failure
from resilient.guard.parallel.strategy import Strategy
from resilient.guard.report import Report
from resilient.guard.step.batches import Batch, LossFunction, MicroBatch
from resilient.guard.torch_internals.names import (
    DDP_LOGGING,
    SCALER_CLEAN_STEPS,
)
from resilient.integrations import bad_samples, feed
from resilient.integrations.hooks import replaced
from resilient.integrations.host import Host, RolledBack, Samples
from resilient.integrations.loop_position import LoopPositions
from resilient.integrations.protect_options import Options
from resilient.integrations.record import Record
from resilient.integrations.reruns import Followed, Reruns


class Driver:
    """Owns the engine, and knows whether the present weights have been verified.

    The host steps its own schedulers, and counts a skipped update as a step, as it does after an overflow in fp16.
    The engine's step follows the host's.
    """

    def __init__(
        self,
        host: Host,
        environment: Environment,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        options: Options,
        record: Record,
        step: int,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._host, self.record, self.optimizer = host, record, optimizer
        self._ddp, self._scaler = unwrap_model(model)[1], environment.scaler
        if self._ddp is not None and self._ddp.reducer is None:  # an earlier run's guard has taken it over
            ddp = self._ddp
            type(ddp).__init__(ddp, ddp.module, ddp.device_ids, process_group=ddp.process_group)
        self._bookmarks = LoopPositions(host)
        self._engine = engine = build_engine(
            replace(environment, keeps_no_sync=True),
            model,
            optimizer,
            precision=options.precision,
            clip=options.clip or "none",
            ema_decay=options.ema_decay,
            loss_scale=options.loss_scale,
            recovery=options.recovery,
            folder=record.folder,
            state=options.state,
            wrap_strategy=self._follow,
        )
        if self._ddp is not None:  # Lightning asks for it at the end, and the wrapper now has no reducer
            vars(self._ddp)[DDP_LOGGING] = dict
        self.ranks, self._state = engine.ranks, engine.state
        (self._objective,) = engine.state.objectives
        self._bad_samples = bad_samples.BadSamples(engine, options.recovery)
        self.feed = feed.Feed(engine, self._bad_samples)
        engine.hooks.after_snapshot = self._bookmarks.snapshot_taken
        self._closed: list[MicroBatch] = []  # the last window
        self._in_step = self._stopped = False
        self._verified: bool | None = False  # since the last micro-batch: None if not, else whether finally
        self._load(step, saved)

    def _load(self, step: int, saved: Mapping[str, Any] | None) -> None:
        if saved:
            self._engine.load_state_dict(saved)
            if problem := mismatch(saved, {"data?": maybe(feed.FORM), "quarantined?": bad_samples.FORM}):
                raise InputError(f"this guard state is damaged: {problem}")
            self.feed.saved = saved.get("data")
        self._bad_samples.start(self.record.folder, (saved or {}).get("quarantined", []))
        counters = self._state.counters.resumed(self.ranks.share(self.record.last_attempt))
        self._state.counters = counters.refilled() if saved and saved.get("stopped") else counters
        self._state.step = step

    # What the engine does

    def _follow(self, strategy: Strategy) -> Any:
        self.reruns = Reruns(self._host, strategy, lambda: self._bookmarks.make_if_due(self._state.step))
        return Followed(strategy, self.reruns)

    def _on_update(self, *_: Any) -> None:
        if self.reruns.in_loss:
            raise InputError("the training step calls optimizer.step() itself, which cannot be protected")
        if self.reruns.redone:
            self.reruns.settle_tallies()
        with replaced(self.optimizer, step=self._optimizer_step):
            self._host.update()

    # What the host asks for

    def step(
        self,
        loss: LossFunction,
        data: Any,
        last: bool,
        accumulation: int = 1,
        samples: Samples | None = None,
        slot: int | None = None,
    ) -> Report:
        """`data` is the feed's batch of that `slot`, if one is given.

        Raises RolledBack or TrainingStopped, and then the host calls `go_back`.
        """
        batch = Batch(data) if samples is None else Batch.of_samples(range(samples.size), samples.take, None)
        if slot is not None and (label := self.feed.labels.pop(slot, None)):
            batch = self._bad_samples.identified(batch, label)
        self.record.before_step(self._state.step)
        reruns = self.reruns
        reruns.before_step()
        self._optimizer_step = self.optimizer.step
        self._verified = None  # a forward can change the weights too
        step = self._state.step
        with self._events_followed(), replaced(self, _in_step=True), replaced(self.optimizer, step=self._on_update):
            report = self._engine.step(partial(reruns.loss, loss), batch, last, accumulation)
            if not last:
                reruns.note_tallies()  # before the host's hooks change anything
                self.record.timeline.micro_batch()
                return report
            self._closed, reruns.window = reruns.window, []
            self.record.add_events(report.events)
            if not report.applied:
                reruns.undo_tallies()
                reruns.settle_tallies()
                if self._state.rewound_to is None:
                    self._state.step += 1
            self.record.add_row(report, self._state.step)
            self._bad_samples.take_in(step)
        return report

    def leave_out(self) -> None:
        """In place of the steps of a window that the feed has left out. It counts as a skipped update does."""
        self._bookmarks.make_if_due(self._state.step)
        self._state.step += 1

    @contextmanager
    def _events_followed(self) -> Iterator[None]:
        try:
            yield
        except TrainingStopped:
            self._stopped = True
            raise
        finally:
            self.record.add_events(self._engine.events.take())
        if self._state.rewound_to is not None:
            raise RolledBack

    def verify(self, final: bool) -> None:
        """Before the weights are evaluated, saved or handed over. It raises as `step` does. Collective."""
        if self._stopped or self._in_step:
            return
        with self._events_followed():
            if self._verified is None or (final and not self._verified):
                # With a snapshot, a rollback need not abandon what is saved now.
                snapshot = not (final or self.reruns.window or self._bookmarks.due)
                self._engine.verify("final" if final else "loss", snapshot)
                self._verified = final

    def before_using_the_weights(self) -> None:
        """For work of the host's that belongs to the next window, and that a rollback to this step must take back."""
        with self._events_followed():
            self._engine.verify("loss")
        self._bookmarks.make_if_due(self._state.step)

    def expect_a_surrogate_loss(self) -> None:
        self._objective.is_surrogate = True

    def fit_to_save(self) -> bool:
        """For a save that the user's code may make on one rank alone, so that the ranks cannot verify together."""
        if self.ranks.size == 1 or self.is_sharded:  # shards can be saved only by all ranks together
            self.verify(final=False)
            return True
        return self._verified is not None or all(bool(p.isfinite().all()) for p in self.parameters)

    def go_back(self, reached: int, window: int, last_step: int | None) -> bool:
        """Bring the host and its data to the step that the engine has gone back to. False if it has gone nowhere.

        The host has `reached` that slot of its epoch, and makes an update from `window` batches.
        """
        step, self._state.rewound_to = self._state.rewound_to, None
        if step is None:
            return False
        self.reruns.window, self._verified = [], False
        self._state.weights.clear_gradients()
        assert self.feed.epoch is not None
        epoch, slot = self._bookmarks.go_back(step) or (self.feed.epoch, reached)
        steps_left = None if self._stopped else ENDLESS if last_step is None else last_step - step
        self.feed.go_back(epoch, slot, reached, window, steps_left)
        self.record.add_events(self._engine.events.take())
        self.record.timeline.go_back(step)
        return True

    def skip_if_spoilt(self) -> None:
        """For hooks that may change the gradients after the vote. Several ranks could not agree on this here, so they
        rely on the checks of the next step."""
        norm = self._state.weights.unscaled_norm(self._objective, 1.0) if self.ranks.size == 1 else None
        if norm is not None and not norm.isfinite():
            self._state.weights.clear_gradients()
            failure = Failure("code", "the gradient was finite after backward, and is not after the trainer's hooks")
            self._engine.events.announce("skip", failure, "The update was skipped.")

    def set_max_norm(self, max_norm: float) -> None:
        vars(self._objective.clip).update(max_norm=max_norm)

    def count_if_split(self, count: Callable[[Any], int]) -> int | None:
        """A sum over what all ranks have just trained on, if one ran its part in pieces. The step's own collectives
        were then imitated, so it cannot have counted right. Collective."""
        if self.ranks.size == 1 or not (self.reruns.redone or self.reruns.uneven):
            return None
        total = sum(count(own.select(own.kept)) for own in self._closed if own.share)
        totals, splits = zip(*self.ranks.gather((total, max(own.plan.splits for own in self._closed))))
        return sum(totals) if max(splits) > 1 else None

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._state.weights.parameters.values() if parameter.requires_grad]

    @property
    def is_distributed(self) -> bool:
        return self._ddp is not None

    @property
    def is_sharded(self) -> bool:
        return self._state.weights.sharded

    @property
    def rollbacks(self) -> int:
        return self._state.counters.rollbacks

    @property
    def lr_scale(self) -> float:
        return self._state.counters.lr_scale

    @property
    def ema_weights(self) -> Any:
        return self._state.ema.applied

    def state_dict(self) -> dict[str, Any]:
        """It also brings the host's idle scaler up to date, for a resume without the guard. Collective if sharded."""
        self.record.timeline.write()
        scale = self._state.loss_scale
        if self._scaler and (saved := self._scaler.state_dict()):
            self._scaler.load_state_dict({**saved, "scale": scale.value, SCALER_CLEAN_STEPS: scale.clean})
        own = {"stopped": self._stopped, "data": self.feed.state_dict(), "quarantined": self._bad_samples.rows()}
        return {**self._engine.state_dict(), **own}

    def close(self, error: BaseException | None) -> None:
        self._engine.lost_device.report(error)
        self._engine.close()
        self.record.timeline.lap("loop")
        self.record.close(error, self._state.step, self._state.counters.attempt, self.ranks.size)
