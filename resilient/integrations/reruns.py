"""The engine may run a host's step again, in parts, or as a trial. This follows it, so that each step counts once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from resilient.guard.diagnosis.trials import Outcome, RunTrial, Trial
from resilient.guard.parallel.strategy import Strategy
from resilient.guard.state.objective import Objective
from resilient.guard.step.batches import LossFunction, MicroBatch
from resilient.guard.step.vote import Flags, Vote
from resilient.integrations.hooks import replaced
from resilient.integrations.host import Host
from resilient.integrations.host_counters import HostCounters, Values


class Followed:
    """A `Strategy` whose methods that run the host's step go through `reruns`. All others are the wrapped one's."""

    def __init__(self, strategy: Strategy, reruns: Reruns) -> None:
        self._strategy = strategy
        self.begin, self.backward, self.trials = reruns.begin, reruns.backward, reruns.trials
        self.gradient, self.vote = reruns.gradient, reruns.vote

    def lend_passes(self) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)


class Reruns:
    """Owns the open window, the way in which it is being run, and the record of what its steps have counted."""

    def __init__(self, host: Host, strategy: Strategy, window_opens: Callable[[], None]) -> None:
        self._host, self._strategy, self._ranks, self._window_opens = host, strategy, strategy.ranks, window_opens
        self.window: list[MicroBatch] = []
        self.redone = False  # the present window, or else the last
        self.uneven = False  # in that window, the ranks may have run their batches in different ways
        self.in_loss = False  # the host's step is running
        self.experimenting = False  # it runs as a trial, whose results nobody is to see
        self.traced = False  # the trial is looking for the operation that fails
        self.loss_scale = 1.0  # of the backward to come
        self.plain = True  # nothing but the loss scale weighs that backward
        self.weighted_loss: Any = None  # of the last micro-batch, if it was not plain: its parts' sum
        self.given_count: Any = None  # that the host has told its last step to divide by
        self._tallies = HostCounters()
        self._before: Values | None = None  # the steps that have not been noted in the tallies yet

    @property
    def has_raised(self) -> bool:
        return self._strategy.has_raised

    @property
    def loss_factor(self) -> float:
        return self._strategy.loss_factor

    # The strategy's methods that run the host's step

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        self.loss_scale, self.uneven = loss_scale, uneven
        if self.window:
            self._redo()
        else:
            self._window_opens()
        self._strategy.begin(objective, precision, loss_scale, accumulation, uneven)

    def _redo(self) -> None:
        self.undo_tallies()
        self.redone = True
        shares = sum(self._ranks.gather(sum(own.share for own in self.window)))
        kept = [(own.select(own.kept if own.share else None), bool(own.share)) for own in self.window]
        self._host.before_redo(kept, self._ranks.size * len(kept) / (shares or 1))

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        if not self.redone:
            self.window.append(micro_batch)
        self.plain = micro_batch.plan.splits == 1 and not micro_batch.dropped and micro_batch.share == 1
        self.weighted_loss = None
        self._before = self._before or Values(self._host.tallies())
        self.in_loss = True
        try:
            self._strategy.backward(micro_batch, last)
        finally:
            self.in_loss = False

    def vote(self, flags: Flags) -> Vote:
        """The host has counted on samples that were left out before any failure. Only a redo lets it count again."""
        if not self.redone and any(map(self._is_miscounted, self.window)):
            flags = flags._replace(unweighed=True)
        return self._strategy.vote(flags)

    def _is_miscounted(self, micro_batch: MicroBatch) -> bool:
        if micro_batch.dropped:
            return self.given_count is not None or not micro_batch.kept
        return not micro_batch.batch.filled

    @contextmanager
    def trials(self, objective: Objective, together: bool = False) -> Iterator[RunTrial]:
        def run_trial(trial: Trial) -> Outcome:
            with replaced(self, traced=trial.traced, loss_scale=trial.loss_scale or 1.0):
                outcome = run(trial)
            if self.given_count is not None:  # it is no count of this batch's, so a way to split it suits others too
                outcome.computed -= {at for at, count in enumerate(outcome.denominators) if count == self.given_count}
            return outcome

        with self._experiments(), self._strategy.trials(objective, together) as run:
            yield run_trial

    def gradient(self, objective: Objective, micro_batch: MicroBatch, precision: str) -> Vote:
        with self._experiments(), replaced(self, loss_scale=1.0):
            return self._strategy.gradient(objective, micro_batch, precision)

    @contextmanager
    def _experiments(self) -> Iterator[None]:
        before = Values(self._host.tallies())
        try:
            with replaced(self, experimenting=True, plain=False, in_loss=True):
                yield
        finally:
            before.put_back()

    def loss(self, loss: LossFunction, model: nn.Module, batch: Any) -> torch.Tensor:
        """The host's `loss`. If it is run in parts, their sum goes into `weighted_loss`."""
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

    # The tallies

    def before_step(self) -> None:
        if not self.window:
            self.redone, self._tallies, self._before = False, HostCounters(), None

    def note_tallies(self) -> None:
        if self._before:
            self._tallies.note(self._before)
        self._before = None

    def undo_tallies(self) -> None:
        self.note_tallies()
        self._tallies.undo()

    def settle_tallies(self) -> None:
        self._tallies.settle()
        self._tallies, self._before = HostCounters(), None
