"""The collectives that the guard uses. Every rank must make the same calls in the same order."""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from resilient.common import torch_errors
from resilient.guard.parallel.pace import Pace
from resilient.guard.torch_internals.names import (
    broadcast_coalesced,
    live_groups,
)

T = TypeVar("T")
BROADCAST_BYTES = 1 << 20  # smaller tensors are sent together, in a copy; a larger one is sent as it is
ROLL_CALL_S = 2.0


class PeerLost(RuntimeError):
    """A collective failed, because another rank has gone."""


def raise_if_peer_lost(error: Exception) -> None:
    """For an error from the user's forward or backward, which may hold collectives."""
    if isinstance(error, PeerLost) or torch_errors.lost_a_peer(error):
        raise PeerLost(str(error)) from error


def _stop_gloo_preempting() -> None:
    """Gloo's socket thread spins while the thread that it has just pre-empted holds its lock.

    With no idle core, that makes a small collective three times as slow. A batch thread does not pre-empt.
    """
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if (thread / "comm").read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


class Ranks:
    """The process group, or one process on its own. The hang watch reads the counters from its own thread."""

    def __init__(self, device: torch.device, alone: bool = False, group: Any = None) -> None:
        self.device = torch.device("cpu") if device.type == "cpu" else device  # a move to "cpu:0" would copy
        self.alone = alone or not dist.is_initialized()
        self.rank, self.size = (0, 1) if self.alone else (dist.get_rank(group), dist.get_world_size(group))
        self.group: Any = None if self.alone else group or dist.group.WORLD
        self.calling = False  # one of the guard's own collectives, as against one in the user's forward
        self.collectives_entered = 0  # a rank that has stalled has entered fewer collectives than those waiting for it
        self.heartbeats = 0  # signs of life between collectives
        self.patient = False  # waiting for the disk, or for ranks that may be busy with experiments
        self.pace = Pace(self.device, self.rank, self.size)
        if self.size > 1 and sys.platform == "linux":
            _stop_gloo_preempting()

    @property
    def first(self) -> bool:
        return self.rank == 0

    @property
    def is_connected(self) -> bool:
        return self.group in live_groups()

    @property
    def store(self) -> Any:
        """The group's, for what must reach ranks that are not in a collective, or are in another one."""
        return self.group.get_group_store()

    def unique_key(self) -> str:
        """To begin keys in the store with, which may still hold those from before a restart. Collective."""
        return self.share(f"resilient/{uuid.uuid4().hex}")

    @contextmanager
    def patiently(self) -> Iterator[None]:
        before, self.patient = self.patient, True
        try:
            yield
        finally:
            self.heartbeats += 1
            self.patient = before

    def call(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.collectives_entered += 1
        return self.wait(collective, *arguments, **options)

    def wait(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        before, self.calling = self.calling, True
        try:
            return None if self.alone else collective(*arguments, **options)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or torch_errors.is_from_cuda(error):
                raise  # this rank's own fault, which surfaces late
            raise PeerLost(str(error)) from error
        finally:
            self.calling = before

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Returns the work to wait for. SUM is the only reduction used, because gloo's MAX and MIN can drop a NaN."""
        return self.call(self.group.allreduce, [tensor])  # the checks in `dist.all_reduce` take as long as a small sum

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with self.patiently():
            self.call(dist.all_gather_object, values, value, self.group)
        return values

    def share(self, value: T, source: int = 0) -> T:
        """The value of `source`. As in `gather`, no rank goes on until all have come."""
        values = [value]
        with self.patiently():
            self.call(dist.all_reduce, torch.zeros(1, device=self.device), group=self.group)
            self.call(dist.broadcast_object_list, values, group=self.group, group_src=source)
        return values[0]

    def all_came(self, key: str) -> bool:
        """Whether every rank calls this within a moment. Those that call it get the same answer, and no other waits.

        It goes through the store, since a collective would need the ranks that have no reason to call it.
        """
        if self.size == 1:
            return True
        store = self.store
        deadline, count = time.monotonic() + ROLL_CALL_S, store.add(key, 1)
        while count < self.size and time.monotonic() < deadline:
            time.sleep(0.01)
            count = store.add(key, 0)
        return store.compare_set(f"{key}/answer", "", "all" if count == self.size else "some") == b"all"

    def broadcast(self, tensors: list[torch.Tensor], source: int = 0) -> None:
        if self.size == 1 or not tensors:
            return
        group: list[torch.Tensor] = []
        size = 0
        for tensor in tensors:
            if group and size + tensor.nbytes > BROADCAST_BYTES:
                self._broadcast_together(group, source)
                group, size = [], 0
            group.append(tensor.detach() if tensor.requires_grad else tensor)
            size += tensor.nbytes
        self._broadcast_together(group, source)

    def _broadcast_together(self, tensors: list[torch.Tensor], source: int) -> None:
        staged = [tensor.to(self.device) for tensor in tensors]  # NCCL cannot send host memory
        self.call(broadcast_coalesced, self.group, staged, BROADCAST_BYTES, source)
        for tensor, copy in zip(tensors, staged):
            if copy is not tensor:
                tensor.copy_(copy)
