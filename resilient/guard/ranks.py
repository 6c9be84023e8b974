"""The collectives that the guard uses. Every rank must make the same calls in the same order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
BROADCAST_BYTES = 1 << 26


class PeerLost(RuntimeError):
    """A collective failed, because another rank has gone."""


class Ranks:
    """The process group, or one process on its own. A watchdog may read the counters from another thread."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        self.device = torch.device("cpu") if device.type == "cpu" else device  # a move to "cpu:0" would copy
        self.rank, self.size = (
            (0, 1) if alone or not dist.is_initialized() else (dist.get_rank(), dist.get_world_size())
        )
        self.entered = 0  # a rank that has stalled has entered fewer collectives than those waiting for it
        self.beats = 0  # signs of life between collectives
        self.patient = False  # waiting for the disk, or for ranks that may be busy with experiments

    @property
    def first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def patiently(self) -> Iterator[None]:
        before, self.patient = self.patient, True
        try:
            yield
        finally:
            self.beats += 1
            self.patient = before

    def call(self, collective: Callable[..., Any], *arguments: Any) -> None:
        self.entered += 1
        self.wait(collective, *arguments)

    def wait(self, collective: Callable[..., Any], *arguments: Any) -> None:
        if self.size > 1:
            try:
                collective(*arguments)
            except RuntimeError as error:
                raise PeerLost(str(error)) from error

    def sum(self, tensor: torch.Tensor) -> None:
        """SUM is the only reduction used, because gloo's MAX and MIN can drop a NaN."""
        self.call(dist.all_reduce, tensor)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with self.patiently():
            self.call(dist.all_gather_object, values, value)
        return values

    def share(self, value: T, source: int = 0) -> T:
        return self.gather(value if self.rank == source else None)[source]  # type: ignore[return-value]

    def broadcast(self, tensors: list[torch.Tensor], source: int = 0) -> None:
        if self.size == 1 or not tensors:
            return
        group, size = [], 0
        for count, tensor in enumerate(tensors, 1):
            group.append(tensor.detach())
            size += tensor.numel() * tensor.element_size()
            if size >= BROADCAST_BYTES or count == len(tensors):
                staged = [member.to(self.device) for member in group]  # NCCL cannot send host memory
                self.call(dist._broadcast_coalesced, dist.group.WORLD, staged, BROADCAST_BYTES, source)
                for member, copy in zip(group, staged):
                    if copy is not member:
                        member.copy_(copy)
                group, size = [], 0
