"""What all strategies share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from resilient.common.pytree import Packed
from resilient.guard import rng
from resilient.guard.diagnosis.compiled_trials import checked_then_compiled
from resilient.guard.diagnosis.own_gradients import OwnGradients
from resilient.guard.diagnosis.trial_runner import TrialRunner
from resilient.guard.diagnosis.trials import Outcome, RunTrial, Trial
from resilient.guard.parallel.integrity import ReplicaCheck
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.strategy import Damage, OwnForward, TrustedTensor
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.forward_backward import ForwardBackward
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.update import Update
from resilient.guard.step.vote import Flags, Vote
from resilient.guard.torch_internals.names import foreach_mul_


class BaseStrategy:
    """Owns this rank's forward and backward passes, and the check of its state."""

    replicated = True

    def __init__(
        self, model: Any, state: TrainState, ranks: Ranks, replicas: Ranks | None = None,
        gradients: OwnGradients | None = None,
    ) -> None:  # fmt: skip
        """`model` is what the loss is given. `replicas` are the ranks that hold the same state: by default, all."""
        self.ranks, self._replicas, self._state, self._weights = ranks, replicas or ranks, state, state.weights
        self._runner = runner = LossRunner(model, state, ranks.device)
        self._local = ForwardBackward(runner, state.weights, state.precision, ranks.device)
        self._trials = TrialRunner(runner, state.weights, gradients or OwnGradients(state.weights), ranks.device)
        self._integrity = ReplicaCheck(state, self._replicas)

    def is_coupled(self, objective: Objective) -> bool:
        return False

    @property
    def has_raised(self) -> bool:
        return self._local.error is not None

    @property
    def loss_factor(self) -> float:
        return self._runner.factor

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        self._local.begin(objective, precision, loss_scale, accumulation)

    def lend_passes(self) -> tuple[LossRunner, ForwardBackward] | None:
        return None

    def cut_short(self) -> None:
        self._local.micro_batches = self._local.accumulation  # the missing ones count as empty

    @contextmanager
    def window_set_aside(self) -> Iterator[None]:
        if self._local.has_failed():  # it will be run again, so what it did to the buffers is no damage to the model
            self._weights.buffers.put_back()
        measured = dict(vars(self._local))
        gradients = {p: None if p.grad is None else p.grad.clone() for p in self._weights.parameters.values()}
        with self._weights.buffers.set_aside():
            yield
        vars(self._local).update(measured)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def _count(self, rows: Sequence[float], reduced_norm: float, term_sums: dict[str, float]) -> Vote:
        local, typical_count = self._local, self._state.counters.typical_count
        vote = Vote(rows, local.micro_batches, local.precision, local.loss_scale, reduced_norm, typical_count)
        if term_sums:
            vote.set_terms(term_sums, self.ranks.rank)
        return vote

    def gradient(self: Any, objective: Objective, micro_batch: MicroBatch, precision: str) -> Vote:
        device, buffers = self.ranks.device, self._weights.buffers
        before = rng.capture(device)
        buffers.save()
        rng.restore(micro_batch.rng_state, device)
        self.begin(objective, precision, 1.0, 1, uneven=True)
        self.backward(replace(micro_batch, batch=replace(micro_batch.batch, suspect=True)), last=True)
        vote = self.vote(Flags())
        buffers.put_back()
        rng.restore(before, device)
        return vote

    def own_outcome(self, vote: Vote) -> Outcome:
        ballot, local = vote.ballots[self.ranks.rank], self._local
        loss = ballot.worst_loss if math.isfinite(ballot.loss) else math.nan
        return Outcome(int(ballot.samples), loss, ballot.peak, ballot.own_gradient, local.error, local.error_module)

    def commit(self, vote: Vote) -> None:
        buffers = self._weights.buffers
        buffers.others.commit()
        if vote.total.review_buffers:
            buffers.review(self.ranks.gather(buffers.changes()))
        if vote.correction != 1 and (gradients := self._weights.gradients(self._local.objective)):
            foreach_mul_(gradients, vote.correction)

    def update(self, objective: Objective, apply: Callable[[], Update]) -> Update:
        return apply()

    @contextmanager
    def trials(self, objective: Objective, together: bool = False) -> Iterator[RunTrial]:
        yield partial(checked_then_compiled, partial(self._run_trial, objective))

    def _run_trial(self, objective: Objective, trial: Trial) -> Outcome:
        self.ranks.heartbeats += 1
        return self._trials.run(objective, trial, self._local.accumulation)

    @contextmanager
    def own_forwards(self) -> Iterator[OwnForward]:
        yield self._own_forward

    def _own_forward(self, together: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def check(self, failing: bool, failed_update: str | None, trusted: TrustedTensor) -> Damage | None:
        return self._integrity.inspect(failing, failed_update, trusted)

    def state_replaced(self) -> None:
        self._integrity.forget()

    @property
    def keeps_snapshots(self) -> bool:
        return self.ranks.first or not self.replicated

    def receive(self, saved: Packed | None, live: Mapping[str, torch.Tensor], source: int | None = None) -> Packed:
        return copy_from(source or 0, saved, live, self.ranks)


@torch.no_grad()
def copy_from(source: int, saved: Packed | None, live: Mapping[str, torch.Tensor], ranks: Ranks) -> Packed:
    """What the rank `source` has `saved`, on all of `ranks`, in the `live` tensors where those fit."""
    outline: Any = (saved.skeleton, {name: _form(t) for name, t in saved.tensors.items()}) if saved else None
    skeleton, forms = ranks.share(outline, source)
    tensors = {}
    for name, form in forms.items():
        target = live.get(name)
        if target is None or _form(target) != form:
            target = torch.empty(form[0], dtype=form[1])
        if saved and ranks.rank == source and saved.tensors[name].data_ptr() != target.data_ptr():
            target.copy_(saved.tensors[name])
        tensors[name] = target
    ranks.broadcast(list(tensors.values()), source)
    return Packed(skeleton, tensors)


def _form(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.dtype
