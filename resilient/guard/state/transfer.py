"""Copies the state to the host: from a device with streams, into pinned memory and beside the next step."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from resilient.guard.torch_internals.names import (
    tensor_version,
)

Tensors = Mapping[str, torch.Tensor]


def can_overlap(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_sparse and hasattr(torch.get_device_module(tensor.device), "Stream")


def pinning_overhead(tensors: Iterable[torch.Tensor]) -> int:
    """In bytes. torch rounds each pinned allocation up to a power of two."""
    sizes = (own.numel() * own.element_size() for own in tensors)
    return sum((1 << (size - 1).bit_length()) - size for size in sizes if size)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class Transfer:
    """Owns one copy of the state until it has arrived. What cannot overlap is copied at once.

    The device's later work waits for the `urgent` tensors, which a forward or the caller may change. It runs beside the
    copy of the others, until `protect_sources`.
    """

    @torch.no_grad()
    def __init__(self, live: Tensors, copies: Tensors, urgent: Collection[str]) -> None:
        """`copies` is the memory to write into."""
        self.copies, self._urgent = dict(copies), urgent
        self._sources: dict[str, torch.Tensor] = {}  # held, so that their memory is not given to another tensor
        self._events: dict[torch.device, Any] = {}
        self._versions: dict[str, int] = {}  # of the sources that the device's later work does not wait for
        for name, tensor in live.items():
            if can_overlap(tensor) and copies[name].is_pinned():
                self._sources[name] = tensor
            else:
                copies[name].copy_(tensor.to_dense() if tensor.is_sparse else tensor)

    @torch.no_grad()
    def start(self) -> None:
        """Returns at once. The state must not have changed since the transfer was made."""
        if self._events:
            return
        for device in {tensor.device for tensor in self._sources.values()}:
            module, side = torch.get_device_module(device), _side_stream(device)
            main, names = module.current_stream(device), [n for n, t in self._sources.items() if t.device == device]
            self._versions |= {name: tensor_version(self._sources[name]) for name in names if name not in self._urgent}
            side.wait_stream(main)
            with module.stream(side):
                self._copy([name for name in names if name in self._urgent])
                main.wait_stream(side)
                self._copy([name for name in names if name not in self._urgent])
            self._events[device] = side.record_event()

    def _copy(self, names: list[str]) -> None:
        for name in names:
            self.copies[name].copy_(self._sources[name], non_blocking=True)

    @torch.no_grad()
    def protect_sources(self) -> None:
        """The device's later work waits for the whole copy. The host does not.

        A source that the caller has edited meanwhile is copied again, since its copy may hold part of the edit.
        """
        if self._sources:
            self.start()
            edited = [
                name for name, version in self._versions.items() if tensor_version(self._sources[name]) != version
            ]
            for device, event in self._events.items():
                main = torch.get_device_module(device).current_stream(device)
                main.wait_event(event)
                if again := [name for name in edited if self._sources[name].device == device]:
                    self._copy(again)
                    self._events[device] = main.record_event()
            self._sources = {}

    def wait(self) -> None:
        """Until then, the host must not touch the copies. After `start`, any thread may call it."""
        self.start()
        for event in self._events.values():
            event.synchronize()


def private_memory(live: Tensors, spare: Tensors, to_pin: Collection[str]) -> Tensors:
    """For a copy of `live`. It takes what fits of `spare`."""
    return {name: _target(own, spare.get(name), name in to_pin) for name, own in live.items()}


def _target(tensor: torch.Tensor, spare: torch.Tensor | None, pin: bool) -> torch.Tensor:
    if (
        spare is not None
        and spare.dtype is tensor.dtype
        and spare.shape == tensor.shape
        and (not pin or spare.is_pinned())
    ):
        return spare
    if pin:
        with suppress(RuntimeError):  # the system may limit pinned memory
            strides = torch.empty_like(tensor, device="meta").stride()  # others would take a copy on the device first
            return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, pin_memory=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype)
