"""An exponential moving average of the trained weights and of normalisation statistics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from resilient.common.schema import Kind, maybe, require
from resilient.guard.state.objective import Objective
from resilient.guard.state.weights import Weights
from resilient.guard.torch_internals.names import foreach_lerp_, set_grad_enabled

EMA_DECAY = 0.999
Tensors = Mapping[str, torch.Tensor]


class Pairs:
    """Each average with the tensor that it follows. The lists serve for as long as those tensors are the model's."""

    def __init__(self, averages: Tensors, trained: Tensors, statistics: Tensors) -> None:
        self.trained, self.statistics = trained, statistics
        pairs = [(averages[name], tensor) for name, tensor in {**trained, **statistics}.items() if name in averages]
        self.averages = [average for average, tensor in pairs if average.dtype == tensor.dtype]
        self.sources = [tensor for average, tensor in pairs if average.dtype == tensor.dtype]
        self.narrower = [(average, tensor) for average, tensor in pairs if average.dtype != tensor.dtype]


def check_decay(decay: float | None) -> None:
    require(decay, maybe(Kind("between 0 and 1, or None", lambda value: 0 <= value <= 1)), "ema_decay")


class Ema:
    """Owns the averages, in fp32 at least: in bf16 they never move at a decay of 0.999. `decay=None` keeps none."""

    def __init__(self, weights: Weights, decay: float | None) -> None:
        self.weights, self.decay = weights, decay
        self.average: dict[str, torch.Tensor] = {}
        self._pairs: Pairs | None = None

    def _live(self) -> dict[str, torch.Tensor]:
        weights = self.weights
        return {**weights.values(weights.trained), **weights.buffers.named(weights.buffers.statistics)}

    @torch.no_grad()
    def adopt(self) -> None:
        """Start an average for each tensor that has none. One that holds an infinite mask cannot be averaged."""
        live, self._pairs = self._live(), None
        for name in [name for name, own in self.average.items() if name not in live or live[name].shape != own.shape]:
            del self.average[name]  # its layer has been replaced
        for name, tensor in live.items() if self.decay is not None else ():
            if name not in self.average and not tensor.sum().isinf():
                self.average[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)

    def update(self, objective: Objective, step: int) -> None:
        """Of what `objective` trains. `step` counts the update just made."""
        if self.decay is None or not self.average:
            return
        weights, share = self.weights, 1 - min(self.decay, (1 + step) / (10 + step))
        trained, buffers = weights.values(weights.trained_by[objective]), weights.buffers
        statistics = (buffers.last_seen or buffers.watched()).statistics
        pairs = self._pairs
        if pairs is None or pairs.trained is not trained or pairs.statistics is not statistics:
            pairs = self._pairs = Pairs(self.average, trained, statistics)
        had_gradients = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            if pairs.averages:
                foreach_lerp_(pairs.averages, pairs.sources, share)
            for average, source in pairs.narrower:
                average.lerp_(source.to(average.dtype), share)
        finally:
            set_grad_enabled(had_gradients)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model computes with the averages. Storage is swapped, but for FSDP, which gathers from its own."""
        weights, live = self.weights, self._live()
        own = {
            name: live[name].data.to("cpu", copy=True) if weights.sharded else live[name].data for name in self.average
        }

        def put(tensors: dict[str, torch.Tensor]) -> None:
            weights.reshard()
            for name, tensor in tensors.items():
                if weights.sharded:
                    live[name].data.copy_(tensor)
                else:
                    live[name].data = tensor.to(live[name].dtype)

        put(self.average)
        try:
            yield
        finally:
            put(own)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.average)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adopt()
        live = self._live()
        for name, average in self.average.items():
            source = state.get(name, live[name])
            if source.data_ptr() != average.data_ptr():
                average.copy_(source)
