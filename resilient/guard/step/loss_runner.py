"""Calls the user's loss function on a micro-batch, part by part, for a window and for a trial alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from resilient.guard import rng
from resilient.guard.diagnosis.observers import Denominators
from resilient.guard.state.registry import TrainState
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.losses import Loss, read_loss
from resilient.guard.step.offload import activations_on_the_host
from resilient.guard.step.originals import Keeper
from resilient.guard.torch_internals.compiler import eagerly


class Part(NamedTuple):
    positions: Sequence[int] | None
    weight: float  # in the micro-batch's loss


WHOLE_BATCH = [Part(None, 1.0)]


class LossRunner:
    """Owns the knowledge of which losses change their batches, and the last forward's precision and factor."""

    def __init__(self, model: Any, state: TrainState, device: torch.device) -> None:
        self._model, self._state, self._device = model, state, device
        self.keeper = Keeper()
        self._precision = state.precision.name
        self.factor = 0.0
        self._kept: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # by `keep_gradients`

    def forward(
        self,
        micro_batch: MicroBatch,
        positions: Sequence[int] | None,
        precision: str,
        for_good: bool = False,
        factor: float = 0.0,
    ) -> Loss:
        """`for_good` says that it is no experiment. The backward to come multiplies a scalar loss by `factor`."""
        self.factor = factor
        data = micro_batch.offer(positions, self._state.weights.smallest_batch, self.keeper if for_good else None)
        self._precision = precision
        with self._state.precision.listening(precision):
            if not micro_batch.plan.offload:
                return read_loss(micro_batch.loss(self._model, data))
            with activations_on_the_host():
                return read_loss(micro_batch.loss(self._model, data))

    def first_forward(self, micro_batch: MicroBatch) -> Loss:
        """A quicker `forward` for good, of the only loss on a whole micro-batch that has no plan."""
        precision = self._state.precision
        if (data := micro_batch.offer_if_simple()) is None:
            return self.forward(micro_batch, None, precision.name, for_good=True)
        self._precision = precision.name
        with precision.listening(precision.name):
            return read_loss(micro_batch.loss(self._model, data))

    def backward(self, loss: Loss, weight: float, loss_scale: float, accumulation: int) -> None:
        """`weight` is that of a scalar loss. A total needs none, and is only brought to the size of a mean for fp16."""
        value = loss.value / accumulation if accumulation > 1 and loss.count is None else loss.value
        factor = loss_scale * (weight if loss.count is None else 1 / self._state.counters.typical_count)
        if factor != 1:
            value = value.to(torch.promote_types(value.dtype, torch.float32)) * factor
        if self._precision == self._state.precision.usual:
            value.backward()
            return
        with self.widening():  # a checkpointed forward is run again
            value.backward()

    def widening(self) -> AbstractContextManager[Any]:
        """For a backward of the caller's own."""
        return self._state.precision.widening(self._precision)

    def keep_gradients(self) -> None:
        """Out of the memory of a CUDA graph, which the next forward overwrites. Later ones are added in place."""
        for parameter in self._state.weights.trained.values() if not self._state.weights.sharded else ():
            if parameter.grad is not None and self._kept.get(id(parameter.grad)) is not parameter.grad:
                parameter.grad = parameter.grad.clone()
                self._kept[id(parameter.grad)] = parameter.grad

    def parts(self, micro_batch: MicroBatch, positions: Sequence[int] | None, precision: str) -> list[Part]:
        """The forwards to run, weighted so that together they give the gradient of one forward on all their samples."""
        if positions is None and micro_batch.is_whole:
            return WHOLE_BATCH
        parts, plan = micro_batch.parts(positions), micro_batch.plan
        if len(parts) == 1 or plan.summed:
            return [Part(part, 1.0) for part in parts]
        if not plan.denominators:
            return list(_weighted(parts, [len(part or ()) for part in parts]))
        counts = self._count(micro_batch, parts, precision)
        ways = [list(_weighted(parts, [own[index] for own in counts])) for index in plan.denominators if counts]
        if ways and ways[0] and all(_same_weights(way, ways[0]) for way in ways):
            return ways[0]
        # The plan does not say how to weigh this batch. If it does not fit whole, a new plan is looked for.
        return [Part([position for part in parts for position in part or ()], 1.0)]

    def _count(self, micro_batch: MicroBatch, parts: list, precision: str) -> list[list[float]]:
        """Each part's denominators, from a forward that leaves no trace. Empty if they are not as the plan has them."""
        counts, rng_state = [], rng.capture(self._device)
        with torch.no_grad(), self._state.weights.buffers.preserved(), eagerly():
            for part in parts:
                with Denominators() as seen:
                    self.forward(micro_batch, part, precision)
                counts.append(seen.last_first())
        rng.restore(rng_state, self._device)
        return counts if {*map(len, counts)} <= micro_batch.plan.lengths else []


def _weighted(parts: list, counts: Sequence[float]) -> Iterator[Part]:
    """A part with nothing to count is left out, since its own mean is 0 / 0."""
    return (Part(part, count / sum(counts)) for part, count in zip(parts, counts) if count > 0)


def _same_weights(a: list[Part], b: list[Part]) -> bool:
    return len(a) == len(b) and all(math.isclose(x.weight, y.weight, rel_tol=1e-4) for x, y in zip(a, b))
