"""One process with the whole model."""

from __future__ import annotations

from resilient.guard.parallel.base import BaseStrategy
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.forward_backward import ForwardBackward
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.vote import COLUMNS, ON_DEVICE, Flags, Vote


class Single(BaseStrategy):
    """A `Strategy` with nothing to reduce."""

    def lend_passes(self) -> tuple[LossRunner, ForwardBackward] | None:
        return self._runner, self._local

    def prepare(self) -> None:
        pass

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        self.ranks.heartbeats += 1
        self._local.run(micro_batch)

    def vote(self, flags: Flags) -> Vote:
        local = self._local
        on_device, on_host, names = local.measurements(local.grad_norm(local.loss_scale))
        self.ranks.collectives_entered += 1
        numbers = on_device.tolist()  # the one read from the device in a healthy step
        row = [*numbers[:ON_DEVICE], *on_host, *flags, 0.0, 0.0]  # one process has no collectives to keep in step
        terms = dict(zip(names, numbers[ON_DEVICE:])) if names else {}
        return self._count(row, row[COLUMNS["own_gradient"]], terms)
