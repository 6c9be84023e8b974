"""Drives the guard's engine from inside a host's loop. Only this file and its verdicts know the engine."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from resilient.errors import InputError, TrainingStopped
from resilient.guard.batches import Batch, LossFunction, MicroBatch
from resilient.guard.build import build_engine
from resilient.guard.compatibility import unwrap_model, unwrap_optimizer
from resilient.guard.events import Failure
from resilient.guard.guard import FORMAT
from resilient.guard.hangs import HangWatch
from resilient.guard.report import Report
from resilient.guard.state.registry import is_guards_own
from resilient.guard.trials import Outcome, Trial
from resilient.integrations.hooks import replaced
from resilient.integrations.options import Options
from resilient.integrations.record import Record
from resilient.integrations.tallies import Place, Tallies, Values
from resilient.integrations.verdicts import Verdicts

SCHEDULED = ("lr", "momentum", "betas", "weight_decay")  # of a parameter group


class RolledBack(BaseException):
    """Leaves the host's loop, which is then entered again at the earlier step. No `except Exception` may catch it."""


class Samples(NamedTuple):
    """Of a batch that cannot simply be cut along an axis."""

    size: int
    take: Callable[[Sequence[int]], Any]  # makes a batch of those at these positions


class Host(Protocol):
    def tallies(self) -> Iterable[Place]:
        """Where its training step may count things."""

    def bookmark(self) -> Callable[[], None]:
        """A function that brings its loop back to where it is now, at the start of a window."""

    def before_redo(self, kept: list[tuple[Any, bool]], correction: float) -> None:
        """Each micro-batch's remaining samples, and whether any remain. The guard will multiply the gradient by
        `correction`, for the micro-batches that are left out whole. Collective."""

    def update(self) -> None:
        """Clip and step, with its own hooks. The gradients have passed the vote."""


class Driver:
    """Owns the engine, and the host's bookmark for each snapshot.

    The host steps its own schedulers, and counts a skipped update as a step, as it does after an overflow in fp16.
    The engine's step follows the host's.
    """

    def __init__(
        self, host: Host, accelerator: Any, model: nn.Module, optimizer: Any, precision: str | None, options: Options,
        record: Record, step: int, saved: Mapping[str, Any] | None,
    ) -> None:  # fmt: skip
        self._host, self.record, self.optimizer = host, record, unwrap_optimizer(optimizer)
        self._ddp, self._scaler = unwrap_model(model)[1], accelerator.scaler
        if self._ddp is not None and self._ddp.reducer is None:  # an earlier run's guard has taken it over
            ddp = self._ddp
            type(ddp).__init__(ddp, ddp.module, ddp.device_ids, process_group=ddp.process_group)
        self._engine = engine = build_engine(
            accelerator, model, optimizer, None, options.precision or precision, options.clip or "none",
            options.ema_decay, options.loss_scale, options.recovery, record.folder, options.state,
        )  # fmt: skip
        if self._ddp is not None:  # Lightning asks for it at the end, and the wrapper now has no reducer
            vars(self._ddp).update(_get_ddp_logging_data=dict)
        self.ranks, self._state = engine.ranks, engine.state
        self._watch = HangWatch(self.ranks, engine.options.hang_timeout_s)
        self.experimenting = self.traced = False
        self.redone = False  # the present window, or else the last
        self.loss_scale, self.plain = 1.0, True  # of the backward to come; plain if nothing else weighs it
        self.weighted_loss: Any = None  # of the last micro-batch, if it was not plain: its parts' sum
        self.given_count: Any = None  # that the host has told its last step to divide by
        self._window: list[MicroBatch] = []
        self._closed: list[MicroBatch] = []
        self._tallies = Tallies()
        self._before: Values | None = None  # the steps that have not been noted in the tallies yet
        self._bookmarks: dict[int, Callable[[], None]] = {}
        self._bookmark_due = self._in_step = self._in_loss = self._stopped = False
        self._verified: bool | None = False  # since the last update: None if not, else whether finally
        self._verdicts = Verdicts(engine)
        self._load(step, saved)
        self._follow_the_engine()

    def _load(self, step: int, saved: Mapping[str, Any] | None) -> None:
        if saved:
            if saved["format"] > FORMAT:
                raise InputError(f"this guard state has format {saved['format']}; upgrade resilient to read it")
            self._state.load(is_guards_own, saved)
            if saved.get("stopped"):
                self._engine.refill_budgets()
        self._state.step = step
        self._engine.state_loaded(self.ranks.share(self.record.last_attempt))

    def _follow_the_engine(self) -> None:
        strategy, history = self._engine.strategy, self._engine.history
        self._begin, self._backward, self._trials = strategy.begin, strategy.backward, strategy.trials
        self._snapshot = history.snapshot
        vars(strategy).update(begin=self._on_begin, backward=self._on_backward, trials=self._on_trials)
        vars(history).update(snapshot=self._on_snapshot)

    # What the engine does

    def _on_begin(self, precision: str, loss_scale: float, *more: Any, **options: Any) -> None:
        self.loss_scale = loss_scale
        if self._window:
            self._undo_tallies()
            self.redone = True
            shares = sum(self.ranks.gather(sum(own.share for own in self._window)))
            kept = [(own.select(own.kept if own.share else None), bool(own.share)) for own in self._window]
            self._host.before_redo(kept, self.ranks.size * len(kept) / (shares or 1))
        elif self._bookmark_due:
            self._bookmarks[self._state.step], self._bookmark_due = self._bookmark(), False
        self._begin(precision, loss_scale, *more, **options)

    def _bookmark(self) -> Callable[[], None]:
        gathered, host_back = Values(self._host.tallies(), whole=True), self._host.bookmark()

        def go_back() -> None:
            gathered.put_back_outputs()
            host_back()

        return go_back

    def _on_backward(self, micro_batch: MicroBatch, *more: Any, **options: Any) -> None:
        if not self.redone:
            self._window.append(micro_batch)
        self.plain = micro_batch.plan.splits == 1 and not micro_batch.dropped
        self.weighted_loss = None
        self._before = self._before or Values(self._host.tallies())
        self._in_loss = True
        try:
            self._backward(micro_batch, *more, **options)
        finally:
            self._in_loss = False

    def _loss(self, loss: LossFunction, model: nn.Module, batch: Any) -> torch.Tensor:
        if self.plain or self.experimenting:
            return loss(model, batch)
        if not torch.is_grad_enabled():  # the guard only counts what a part's loss divides by
            with self._experiments():
                return loss(model, batch)
        value = loss(model, batch)
        value.register_hook(partial(self._add_part, value.detach()))
        return value

    def _add_part(self, value: torch.Tensor, factor: torch.Tensor) -> None:
        self.weighted_loss = (self.weighted_loss or 0) + value * (factor / self.loss_scale)

    def _undo_tallies(self) -> None:
        self._note_tallies()
        self._tallies.undo()

    def _note_tallies(self) -> None:
        if self._before:
            self._tallies.note(self._before)
        self._before = None

    @contextmanager
    def _on_trials(self, *arguments: Any, **options: Any) -> Iterator[Callable[[Trial], Outcome]]:
        def run_trial(trial: Trial) -> Outcome:
            with replaced(self, traced=trial.traced, loss_scale=trial.loss_scale or 1.0):
                outcome = run(trial)
            if self.given_count is not None:  # it is no count of this batch's, so a way to split it suits others too
                outcome.computed -= {at for at, count in enumerate(outcome.denominators) if count == self.given_count}
            return outcome

        with self._experiments(), self._trials(*arguments, **options) as run:
            yield run_trial

    @contextmanager
    def _experiments(self) -> Iterator[None]:
        before = Values(self._host.tallies())
        try:
            with replaced(self, experimenting=True, plain=False, _in_loss=True):
                yield
        finally:
            before.put_back()

    def _on_snapshot(self, *arguments: Any, **options: Any) -> Any:
        """The host has yet to finish this step, so its bookmark is made when the next window opens."""
        taken, self._bookmark_due = self._snapshot(*arguments, **options), True
        held = self.ranks.share(self._engine.history.snapshots.steps)
        self._bookmarks = {step: back for step, back in self._bookmarks.items() if step in held}
        return taken

    def _on_update(self, *_: Any) -> None:
        if self._in_loss:
            raise InputError("the training step calls optimizer.step() itself, which cannot be protected")
        if self.redone:
            self._settle_tallies()
        with replaced(self.optimizer, step=self._optimizer_step):
            self._host.update()

    def _settle_tallies(self) -> None:
        self._tallies.settle()
        self._tallies, self._before = Tallies(), None

    # What the host asks for

    def step(
        self, loss: LossFunction, data: Any, last: bool, accumulation: int = 1, samples: Samples | None = None
    ) -> Report:
        """Raises RolledBack or TrainingStopped, and then the host calls `go_back`."""
        batch = Batch(data) if samples is None else Batch.of_samples(range(samples.size), samples.take, None)
        if not self._window:
            self.redone, self._tallies, self._before = False, Tallies(), None
        self._optimizer_step = self.optimizer.step
        self._watch.steps += 1
        with self._events_followed(), replaced(self, _in_step=True), replaced(self.optimizer, step=self._on_update):
            report = self._engine.step(partial(self._loss, loss), batch, last, accumulation)
            if not last:
                self._note_tallies()  # before the host's hooks change anything
                return report
            self._closed, self._window = self._window, []
            self._verdicts.note(self._closed, report.applied)
            self.record.add_events(report.events)
            if report.applied:
                self._verified = None
            else:
                self._undo_tallies()
                self._settle_tallies()
                if self._engine.rewound_to is None:
                    self._state.step += 1
            self.record.add_row(report, self._state.step)
        return report

    @contextmanager
    def _events_followed(self) -> Iterator[None]:
        try:
            with self._watch:
                yield
        except TrainingStopped:
            self._stopped = True
            raise
        finally:
            self.record.add_events(self._engine.events.take())
        if self._engine.rewound_to is not None:
            raise RolledBack

    def verify(self, final: bool) -> None:
        """Before the weights are evaluated, saved or handed over. It raises as `step` does. Collective."""
        if self._stopped or self._in_step:
            return
        with self._events_followed():
            if final:
                self._verdicts.stop_if_hardly_trained(self.record.last_event)
            if self._verified is None or (final and not self._verified):
                with self._window_set_aside():
                    sound = self._engine.verify(final) and self._verdicts.survives_a_jump()
                if sound and not (final or self._window or self._bookmark_due):
                    self._engine._snapshot_if_due()  # so that a rollback need not abandon what is saved now
                self._verified = final

    @contextmanager
    def _window_set_aside(self) -> Iterator[None]:
        """Lightning may validate between two micro-batches, and a probe clears the gradients."""
        gradients = {p: p.grad.clone() for p in self.parameters if p.grad is not None} if self._window else {}
        with replaced(self._engine, _window=[]):
            yield
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def go_back(self) -> bool:
        """Bring the host to the step that the engine has gone back to. False if it has gone nowhere."""
        step, self._engine.rewound_to = self._engine.rewound_to, None
        if step is None:
            return False
        self._window, self._engine._window, self._verified = [], [], False
        self._state.weights.clear_gradients()
        if step in self._bookmarks:  # else no window has opened since, so the host is there
            self._bookmarks[step]()
            self._bookmark_due = False
        return True

    def skip_if_spoilt(self) -> None:
        """For hooks that may change the gradients after the vote. Several ranks could not agree on this here, so they
        rely on the checks of the next step."""
        norm = self._state.weights.unscaled_norm(1.0) if self.ranks.size == 1 else None
        if norm is not None and not norm.isfinite():
            self._state.weights.clear_gradients()
            failure = Failure("code", "the gradient was finite after backward, and is not after the trainer's hooks")
            self._engine.announce("skip", failure, "The update was skipped.")

    def set_max_norm(self, max_norm: float) -> None:
        vars(self._state.objective.clip).update(max_norm=max_norm)

    def count_if_split(self, count: Callable[[Any], int]) -> int | None:
        """A sum over what all ranks have just trained on, if one ran its part in pieces. The step's own collectives
        were then imitated, so it cannot have counted right. Collective."""
        if self.ranks.size == 1 or not (self.redone or self._engine._uneven):
            return None
        total = sum(count(own.select(own.kept)) for own in self._closed if own.share)
        totals, splits = zip(*self.ranks.gather((total, max(own.plan.splits for own in self._closed))))
        return sum(totals) if max(splits) > 1 else None

    @property
    def window_is_open(self) -> bool:
        return bool(self._window)

    @property
    def has_raised(self) -> bool:
        """Whether a micro-batch of the open window has raised on this rank, so that the later ones were not run."""
        return self._engine.strategy._local.error is not None  # type: ignore[attr-defined]

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._state.weights.parameters.values() if parameter.requires_grad]

    @property
    def is_distributed(self) -> bool:
        return self._ddp is not None

    @property
    def lr_scale(self) -> float:
        return self._state.counters.lr_scale

    @property
    def ema_weights(self) -> Any:
        return self._state.ema.applied

    def schedule_bookmark(self, schedulers: Iterable[Any]) -> Callable[[], None]:
        saved = [(scheduler, copy.deepcopy(scheduler.state_dict())) for scheduler in schedulers]
        groups = [{key: group[key] for key in SCHEDULED if key in group} for group in self.optimizer.param_groups]
        groups = copy.deepcopy(groups)  # a rate may be a tensor

        def go_back() -> None:
            for scheduler, state in saved:
                scheduler.load_state_dict(copy.deepcopy(state))
            for group, values in zip(self.optimizer.param_groups, copy.deepcopy(groups)):
                group.update(values)

        return go_back

    def state_dict(self) -> dict[str, Any]:
        """It also brings the host's idle scaler up to date, for a resume without the guard."""
        scale = self._state.loss_scale
        if self._scaler and (saved := self._scaler.state_dict()):
            self._scaler.load_state_dict({**saved, "scale": scale.value, "_growth_tracker": scale.clean})
        return {"format": FORMAT, "stopped": self._stopped, **self._state.save(is_guards_own)}

    def close(self, error: BaseException | None) -> None:
        if self.ranks.first:
            self._engine.history.snapshots.clear()
        self._watch.close()
        self.record.close(error, self._state.step, self._state.counters.attempt, self.ranks.size)


def finite_or(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Without a read from the device."""
    return torch.where(value.isfinite(), value, other.to(value))
