"""A whole replica on each rank, under DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from resilient.guard.diagnosis.trials import Outcome, Trial
from resilient.guard.parallel.collectives.lockstep import Coupling, Lockstep
from resilient.guard.parallel.distributed import Distributed
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.state.weights import squared_norm
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.clipping import NormClip
from resilient.guard.step.vote import Flags, Vote
from resilient.guard.torch_internals.ddp_wrappers import take_over
from resilient.guard.torch_internals.names import foreach_mul_
from resilient.guard.torch_internals.reducer import Reducer


class DataParallel(Distributed):
    """A `Strategy`. It owns a reducer for each loss."""

    def __init__(self, model: Any, wrappers: list[DistributedDataParallel], state: TrainState, ranks: Ranks) -> None:
        super().__init__(model, state, ranks)
        self._lockstep, self._couplings = Lockstep(ranks, lambda: bool(self.reducer.traffic.buckets)), {}
        cap = None if wrappers[0].bucket_bytes_cap_default else wrappers[0].bucket_bytes_cap / 2**20
        self._reducers = {objective: Reducer(ranks, cap) for objective in state.objectives}
        self._absent: list[nn.Parameter] = []  # those that no rank used in the last window
        self._buffer_sync = BufferSync(ranks)
        self._synchronised = {id(parameter) for ddp in wrappers for parameter in ddp.parameters()}
        for ddp in dict.fromkeys(wrappers):
            take_over(ddp)

    @property
    def reducer(self) -> Reducer:
        """That of the present window."""
        return self._reducers[self._local.objective]

    def prepare(self) -> None:
        """A trained parameter from outside the wrappers starts the same everywhere, as theirs do."""
        self.ranks.broadcast([p for p in self._weights.trained.values() if id(p) not in self._synchronised])
        for objective, reducer in self._reducers.items():
            reducer.rebuild(
                [p for p in self._weights.trained_by[objective].values() if p.requires_grad or objective.swings]
            )

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        super().begin(objective, precision, loss_scale, accumulation, uneven or self.has_idle_ranks)
        reducer = self.reducer
        reducer.reset()
        reducer.buckets.stop_collecting()
        # When a bucket is ready differs between the ranks, so all must come after the loss's own collectives.
        coupling = self._couplings.get(objective)
        reducer.traffic.holding = self._lockstep.takes_turns or coupling not in (Coupling.NONE, Coupling.SOME)

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        """The last backward of a window sends every bucket, whatever becomes of it."""
        local, reducer = self._local, self.reducer
        self.ranks.heartbeats += 1
        if micro_batch.plan.splits > 1:
            reducer.buckets.collect_gradients()
        self._lockstep.run(micro_batch, local, reducer.open if last else None)
        if last:
            self._send_the_rest()

    def cut_short(self) -> None:
        super().cut_short()
        if not self._local.error:
            self.reducer.open(accumulated=True)
        self._send_the_rest()

    def _send_the_rest(self) -> None:
        local, reducer = self._local, self.reducer
        if not local.error:
            try:
                reducer.close()
            except Exception as error:
                local.failed(error)
        if local.error:
            reducer.abandon()

    @contextmanager
    def window_set_aside(self) -> Iterator[None]:
        with super().window_set_aside():
            yield
        self.reducer.reset()

    def vote(self, flags: Flags) -> Vote:
        """The one collective and the one read from the device that a healthy step adds."""
        numbers, names, from_buckets = self._exchange(flags)
        norm, reducer = numbers.pop(), self.reducer
        vote = self._read(numbers, names, norm)
        if vote.total.raised:
            reducer.recover()
            return vote
        unused_on = numbers[-len(reducer.parameters) :]
        absent = [reducer.parameters[i] for i in reducer.unused if unused_on[i] == self.ranks.size]
        for parameter in absent:
            parameter.grad = None
        if not from_buckets and list(map(id, absent)) != list(map(id, self._absent)):
            # The norm was taken on the guess that the same ones were absent. Even zeros would change its rounding.
            self._absent, vote.grad_norm = absent, float(self._local.grad_norm(1.0)) * vote.correction
        return vote

    def _exchange(self, flags: Flags) -> tuple[list[float], list[str], bool]:
        """The summed table followed by the gradient's norm, the terms' names, and whether that is the buckets' norm."""
        ranks, reducer = self.ranks, self.reducer
        own_gradient = _sum(reducer.traffic.squares or [self._local.zero])
        unused = [0.0] * len(reducer.parameters)
        for position in reducer.unused:
            unused[position] = 1.0
        table, names = self._table(own_gradient, flags, more=unused)
        voting = ranks.start_sum(table)
        reducer.wait()
        buckets = self._buckets_to_measure()
        norm = self._local.scalar(self._reduced_norm(buckets))
        ranks.wait(voting.wait)
        return torch.cat([table, norm.view(1)]).tolist(), names, bool(buckets)

    def _buckets_to_measure(self) -> list[torch.Tensor]:
        """A few buckets are measured far more quickly than the many gradients in them. Empty if they will not do."""
        exact = isinstance(self._local.objective.clip, NormClip)  # it must round as `clip_grad_norm_` does
        return [] if exact else self.reducer.traffic.buckets

    def _reduced_norm(self, buckets: list[torch.Tensor]) -> torch.Tensor:
        """Unscales the gradients too."""
        scale = self._local.loss_scale
        if not buckets:
            return self._local.grad_norm(scale, self._absent)
        if scale != 1:
            foreach_mul_(buckets, 1 / scale)
        return _sum([squared_norm(flat) for flat in buckets]).sqrt()

    def commit(self, vote: Vote) -> None:
        super().commit(vote)
        self._buffer_sync.send(self._weights.buffers.changing_tensors())

    def _run_trial(self, objective: Objective, trial: Trial) -> Outcome:
        """Its gradients take the buckets' memory."""
        buckets = self._reducers[objective].buckets
        buckets.stop_collecting()
        if trial.traced:  # the tracer tells tensors apart by their storage
            with buckets.freed():
                return super()._run_trial(objective, trial)
        buckets.collect_gradients()
        try:
            return super()._run_trial(objective, trial)
        finally:
            buckets.stop_collecting()


def _sum(scalars: list[torch.Tensor]) -> torch.Tensor:
    return scalars[0] if len(scalars) == 1 else torch.stack(scalars).sum()


class BufferSync:
    """Owns views of the buffers as bytes. Those go in one collective, where DDP needs one for each type."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._addresses: list[int] = []
        self._bytes: list[torch.Tensor] = []

    def send(self, buffers: list[torch.Tensor]) -> None:
        """Collective."""
        dense = list(map(torch.Tensor.contiguous, buffers))  # each the buffer itself, as a rule
        if (addresses := list(map(torch.Tensor.data_ptr, dense))) != self._addresses:
            self._addresses = addresses
            self._bytes = [tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in dense]
        self._ranks.broadcast(self._bytes)
        for buffer, copy in zip(buffers, dense):
            if copy is not buffer:
                buffer.detach().copy_(copy)
