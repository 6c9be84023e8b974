"""Copies the first rank's buffers to the others after each update, as DDP would before the next forward."""

from __future__ import annotations

import torch

from resilient.guard.ranks import Ranks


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
