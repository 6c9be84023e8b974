"""An exponential moving average of the trained weights and of normalisation statistics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from resilient.guard.state.weights import Weights

EMA_DECAY = 0.999


class Ema:
    """Owns the averages, in fp32 at least: in bf16 they never move at a decay of 0.999. `decay=None` keeps none."""

    def __init__(self, weights: Weights, decay: float | None) -> None:
        self.weights, self.decay = weights, decay
        self.average: dict[str, torch.Tensor] = {}
        self._same_type: dict[str, torch.Tensor] = {}
        self._wider: dict[str, torch.Tensor] = {}

    def _live(self) -> dict[str, torch.Tensor]:
        weights = self.weights
        return {**weights.values(weights.trained), **weights.buffers.named(weights.buffers.statistics)}

    @torch.no_grad()
    def adopt(self) -> None:
        """Start an average for each tensor that has none. One that holds an infinite mask cannot be averaged."""
        live = self._live()
        for group in (self.average, self._same_type, self._wider):  # a layer may have been replaced
            for name in [name for name, own in group.items() if name not in live or live[name].shape != own.shape]:
                del group[name]
        for name, tensor in live.items() if self.decay is not None else ():
            if name not in self.average and not tensor.sum().isinf():
                self.average[name] = average = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
                group = self._same_type if tensor.dtype == average.dtype else self._wider
                group[name] = average

    def update(self, step: int) -> None:
        """Of what the present loss trains. `step` counts the update just made."""
        if self.decay is None or not self.average:
            return
        weights, share = self.weights, 1 - min(self.decay, (1 + step) / (10 + step))
        live = weights.values(weights.in_turn)
        if weights.buffers.statistics:
            live = {**live, **weights.buffers.named(weights.buffers.statistics)}
        with torch.no_grad():
            if names := [name for name in self._same_type if name in live]:
                torch._foreach_lerp_([self._same_type[name] for name in names], [live[name] for name in names], share)
            for name, average in self._wider.items():
                if name in live:
                    average.lerp_(live[name].to(average.dtype), share)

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
