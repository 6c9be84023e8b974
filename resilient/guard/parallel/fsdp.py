"""Each rank holds a shard of the state, under FSDP2. With hybrid sharding, several replicas hold each shard."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resilient.common.pytree import Packed
from resilient.guard.diagnosis.trials import Outcome, RunTrial, Trial
from resilient.guard.parallel.base import copy_from
from resilient.guard.parallel.collectives.lockstep import Lockstep
from resilient.guard.parallel.distributed import Distributed
from resilient.guard.parallel.pace import BETWEEN
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import is_sharded, local
from resilient.guard.parallel.strategy import Damage, TrustedTensor
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.update import Update
from resilient.guard.step.vote import Flags, Vote
from resilient.guard.torch_internals.fsdp_units import Units
from resilient.guard.torch_internals.names import (
    foreach_mul_,
    foreach_norm,
)


class FullyShardedDataParallel(Distributed):
    """A `Strategy`. FSDP gathers and reduces as it always does; the guard listens, and steps in after a failure."""

    replicated = False

    def __init__(self, model: Any, state: TrainState, ranks: Ranks, keeps_no_sync: bool) -> None:
        self._keeps_no_sync = keeps_no_sync
        self._units = Units(state.weights, ranks, state.precision.asked)
        group = self._units.replica_group
        super().__init__(model, state, ranks, Ranks(ranks.device, alone=group is None, group=group), self._units.own)
        self._lockstep, self._couplings = Lockstep(ranks, lambda: False, self._units), {}
        self._silent_updates: set[Objective] = set()  # whose optimizers call no collective
        self._replica_of = ranks.gather(self._replicas.rank)

    def prepare(self) -> None:
        """A trained parameter that FSDP does not shard starts the same everywhere, as it would under DDP."""
        self.ranks.broadcast([p for p in self._weights.trained.values() if not is_sharded(p)])

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        self._units.begin(self._state.precision.around(precision))
        super().begin(objective, precision, loss_scale, accumulation, uneven)

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        self.ranks.heartbeats += 1
        self._lockstep.takes_turns |= last and self.has_idle_ranks  # which is slow, so no sooner
        with self._units.listening(may_defer=self._keeps_no_sync and not (last or self._lockstep.takes_turns)):
            self._lockstep.run(micro_batch, self._local, None)

    @contextmanager
    def window_set_aside(self) -> Iterator[None]:
        squares = self._units.squares
        with super().window_set_aside():
            yield
        self._units.squares = squares

    @torch.no_grad()
    def vote(self, flags: Flags) -> Vote:
        """The squared norm of this rank's shards travels with its ballot."""
        passes, trained = self._local, self._weights.trained_by[self._local.objective].values()
        whole = [parameter for parameter in trained if not is_sharded(parameter)]
        squares = [*self._units.squares, *(_square([p.grad]) for p in whole if p.grad is not None)]
        self._average(whole)
        if (gradients := self._weights.gradients(passes.objective)) and passes.loss_scale != 1:
            foreach_mul_(gradients, 1 / passes.loss_scale)
        shards = [local(p.grad) for p in trained if is_sharded(p) and p.grad is not None and not self._replicas.rank]
        counted = shards + [p.grad for p in whole if p.grad is not None and self.ranks.first]
        share = passes.scalar(_square(counted)) if counted else passes.zero
        own = torch.stack([passes.scalar(square) for square in squares]).sum() if squares else passes.zero
        table, names = self._table(own if self.ranks.size > 1 else share, flags, more=[0.0])
        table[-1] = share
        self.ranks.call(dist.all_reduce, table, group=self.ranks.group)
        numbers = table.tolist()
        vote = self._read(numbers, names, math.sqrt(numbers[-1]))
        if vote.total.raised:
            self._units.reset()
            self._keeps_no_sync = False  # its whole gradients may be what has used up the memory
        return vote

    def _average(self, parameters: list[nn.Parameter]) -> None:
        """The gradients that FSDP leaves alone, such as a learned temperature's."""
        if not parameters or self.ranks.size == 1:
            return
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        used = torch.tensor([p.grad is not None for p in parameters])
        flat = torch.cat([tensor.flatten().to(self.ranks.device, torch.float32) for tensor in (*own, used)])
        self.ranks.call(dist.all_reduce, flat.div_(self.ranks.size), group=self.ranks.group)
        *means, shares = flat.split([*(p.numel() for p in parameters), len(parameters)])
        for parameter, mean, share in zip(parameters, means, shares.tolist()):
            parameter.grad = mean.view_as(parameter).to(parameter) if share else None

    def update(self, objective: Objective, apply: Callable[[], Update]) -> Update:
        """Muon gathers each matrix, so a rank whose step is cut short must still complete the others' collectives."""
        if objective in self._silent_updates:
            return super().update(objective, apply)
        update, called = self._lockstep.run_update(apply)
        if not any(self.ranks.gather(called or bool(update.failure))):
            self._silent_updates.add(objective)
        self._lockstep.end()
        self.ranks.pace.enter(BETWEEN)
        return update

    @contextmanager
    def trials(self, objective: Objective, together: bool = False) -> Iterator[RunTrial]:
        with self._units.window_set_aside():
            with super().trials(objective, together) as run:
                yield run
            self._units.begin(self._state.precision.around(self._state.precision.name))

    def _run_trial(self, objective: Objective, trial: Trial) -> Outcome:
        self._units.begin(self._state.precision.around(trial.precision))
        with self._units.listening(in_a_trial=True):
            outcome = super()._run_trial(objective, trial)
        self._units.reset()
        return outcome

    @contextmanager
    def _own_forward(self, together: bool) -> Iterator[None]:
        try:
            with self._units.listening(in_a_trial=True), super()._own_forward(together):
                yield
        finally:
            self._units.reset()

    def check(self, failing: bool, failed_update: str | None, trusted: TrustedTensor) -> Damage | None:
        """The replicas of each shard are compared among themselves."""
        damage = super().check(failing, failed_update, trusted)
        if damage:
            members = (
                dist.get_process_group_ranks(self._replicas.group) if self._replicas.size > 1 else [self.ranks.rank]
            )
            source = None if damage.source is None else members[damage.source]
            damage = replace(damage, ranks=[members[number] for number in damage.ranks], source=source)
        damages, moving = zip(*self.ranks.gather((damage, self._weights.moving)))
        self._weights.moving = reduce(or_, moving)  # a frozen weight may have changed in some shards only
        if not (found := [own for own in damages if own]):
            return None
        sources = {None if own.source is None else self._replica_of[own.source] for own in found}
        ranks = sorted({rank for own in found for rank in own.ranks})
        return replace(found[0], ranks=ranks, source=found[0].source if len(sources) == 1 else None)

    def receive(self, saved: Packed | None, live: Mapping[str, torch.Tensor], source: int | None = None) -> Packed:
        self._weights.reshard()
        if source is None:
            return copy_from(0, saved, live, Ranks(self.ranks.device, alone=True))
        return copy_from(self._replica_of[source], saved, live, self._replicas)


def _square(gradients: list[Any]) -> torch.Tensor:
    norms = foreach_norm(gradients, 2, dtype=torch.promote_types(gradients[0].dtype, torch.float32))
    return torch.stack(norms).square().sum()
