"""One process with the whole model."""

from __future__ import annotations

import torch

from resilient.guard.batches import MicroBatch
from resilient.guard.strategies.base import BaseStrategy
from resilient.guard.vote import ON_DEVICE, Ballot, Flags, Vote


class Single(BaseStrategy):
    """A `Strategy` with nothing to reduce."""

    def prepare(self) -> None:
        pass

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        self.ranks.heartbeats += 1
        self._local.run(micro_batch)

    @torch.no_grad()
    def vote(self, flags: Flags) -> Vote:
        on_device, on_host, names = self._local.measurements(self._local.grad_norm(self._local.loss_scale))
        self.ranks.collectives_entered += 1
        numbers = on_device.tolist()  # the one read from the device in a healthy step
        ballot = Ballot(*[*numbers[:ON_DEVICE], *on_host, *flags])
        return self._count([ballot], ballot.own_gradient, dict(zip(names, numbers[ON_DEVICE:])))
