"""Lays snapshots out in the agent's memory files, a block each, so that outlasting the process takes no copy."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from resilient.guard.state.transfer import can_overlap
from resilient.supervision.memory_files import LABEL_BYTES, write_label

ALIGNMENT = 64
Tensors = Mapping[str, torch.Tensor]


class Place(NamedTuple):
    """Of a tensor in a block."""

    offset: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]


def lay_out(tensors: Tensors, start: int = LABEL_BYTES) -> tuple[dict[str, Place], int]:
    """The places, and where the last one ends. Other strides than a tensor's own would take a copy on its device."""
    places, end = {}, start
    for name, tensor in tensors.items():
        is_plain = tensor.is_sparse or tensor.is_contiguous()
        dense = torch.empty(tensor.shape, device="meta") if is_plain else torch.empty_like(tensor, device="meta")
        places[name] = Place(end, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), dense.stride())
        end += -(-tensor.numel() * tensor.element_size() // ALIGNMENT) * ALIGNMENT
    return places, end


def tensors_at(memory: Any, places: Mapping[str, Place]) -> dict[str, torch.Tensor]:
    """Views, which keep `memory` alive."""
    flat, tensors = torch.frombuffer(memory, dtype=torch.uint8), {}
    for name, (offset, kind, shape, strides) in places.items():
        dtype = getattr(torch, kind)
        tensors[name] = flat[offset:][: math.prod(shape) * dtype.itemsize].view(dtype).as_strided(shape, strides)
    return tensors


class Block:
    """A file, mapped. It is emptied once no tensor uses it."""

    def __init__(self, file: int, memory: mmap.mmap, places: dict[str, Place], pin_for: torch.device | None) -> None:
        self.file, self.memory, self.places, self.size = file, weakref.ref(memory), places, len(memory)
        self.address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        self._pinned_for = pin_for if pin_for and _pin(self.address, self.size, pin_for) else None
        self._process = os.getpid()
        self.release = weakref.finalize(memory, self._empty)
        self.release.atexit = False

    def _empty(self) -> None:
        if os.getpid() != self._process:  # a loader's worker has a copy of this object
            return
        if self._pinned_for:
            module: Any = torch.get_device_module(self._pinned_for)
            module.synchronize(self._pinned_for)  # a copy may still be on its way
            module.cudart().cudaHostUnregister(self.address)
        os.ftruncate(self.file, 0)

    def holds(self, tensors: Tensors) -> bool:
        return bool(tensors) and next(iter(tensors.values())).untyped_storage().data_ptr() == self.address


def _pin(address: int, size: int, device: torch.device) -> bool:
    """Whether it has worked. If not, copies into it are made at once, and not beside the next step."""
    module: Any = torch.get_device_module(device)
    if not hasattr(module, "cudart"):
        return False
    if failed := int(module.cudart().cudaHostRegister(address, size, 0)):
        with suppress(RuntimeError):  # CUDA reports the failure again, once, to whoever next starts a kernel
            torch.ones(1, device=device)
    return not failed


class Blocks:
    """Owns the knowledge of which of this rank's memory files are in use."""

    def __init__(self, files: Sequence[int]) -> None:
        self.files = files
        self._blocks: list[Block] = []

    def memory_for(self, live: Tensors, spare: Tensors) -> Tensors | None:
        """For a snapshot of `live`: the `spare` tensors of an earlier one, if they fit. None if there is no room."""
        if (block := self.block_of(spare)) and _forms(spare) == _forms(live):
            write_label(block.file, None)
            return spare
        places, size = lay_out(live)
        if (made := self.make(size)) is None:
            return None
        file, memory = made
        pin_for = next((own.device for own in live.values() if can_overlap(own)), None)
        self._blocks.append(Block(file, memory, places, pin_for))
        return tensors_at(memory, places)

    def make(self, size: int) -> tuple[int, mmap.mmap] | None:
        """Takes an empty file, if there is one."""
        self._blocks = [own for own in self._blocks if own.release.alive]
        for file in self.files:
            if not os.fstat(file).st_size:
                try:
                    os.ftruncate(file, size)
                    return file, mmap.mmap(file, size)
                except OSError:  # as under a limit on the size of files
                    os.ftruncate(file, 0)
                    return None
        return None

    def adopt(self, file: int, memory: mmap.mmap) -> None:
        """One that an earlier process has filled."""
        self._blocks.append(Block(file, memory, {}, None))

    def block_of(self, tensors: Tensors) -> Block | None:
        return next((own for own in self._blocks if own.release.alive and own.holds(tensors)), None)

    def leave(self) -> None:
        """To the next process, as they are."""
        for block in self._blocks:
            block.release.detach()


def _forms(tensors: Tensors) -> list[tuple[str, torch.Size, torch.dtype]]:
    return [(name, tensor.shape, tensor.dtype) for name, tensor in tensors.items()]
