"""Copies of tensors that forward may change in place, from the start of a window."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from resilient.guard.torch_internals.names import foreach_copy_


def holds_plain_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_quantized)


def is_writable(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or not holds_plain_values(tensor) or tensor.is_nested:
        return False
    return tensor.layout == torch.strided and all(step or size < 2 for step, size in zip(tensor.stride(), tensor.shape))


def _fits(copy: torch.Tensor | None, tensor: torch.Tensor) -> bool:
    return copy is not None and copy.shape == tensor.shape and copy.dtype is tensor.dtype


class Saved:
    """Owns the copies, in the memory of the `earlier` ones where those fit."""

    def __init__(
        self, tensors: Mapping[Any, torch.Tensor], earlier: Saved | None = None, device: str | None = None
    ) -> None:
        old = earlier.copies if earlier else {}
        self.tensors = tensors
        self.copies: dict[Hashable, torch.Tensor] = {
            key: old[key] if _fits(old.get(key), tensor) else torch.empty_like(tensor, device=device)
            for key, tensor in tensors.items()
        }
        self._sources, self._targets = list(tensors.values()), list(self.copies.values())
        self._addresses: list[int] = []
        self._detached: list[torch.Tensor] = []  # the sources; `no_grad` would cost more than their copy

    def still_fit(self) -> bool:
        return all(map(_fits, self._targets, self._sources))

    def renew(self) -> None:
        if not self.renew_in_place():
            self._addresses = list(map(torch.Tensor.data_ptr, self._sources))
            self._detached = [own.detach() for own in self._sources]
            foreach_copy_(self._targets, self._detached)

    def renew_in_place(self) -> bool:
        """Only if each tensor lies where it did at the last `renew`, so that its copy is known to fit."""
        is_in_place = list(map(torch.Tensor.data_ptr, self._sources)) == self._addresses
        if is_in_place and self._sources:
            foreach_copy_(self._targets, self._detached)
        return is_in_place

    def put_back(self) -> None:
        """A tensor whose `.data` was replaced may share its memory with anything, so it gets memory of its own."""
        for tensor, copy, address in zip(self._sources, self._targets, self._addresses):
            if tensor.data_ptr() == address and _fits(copy, tensor):
                tensor.data.copy_(copy)
            else:
                tensor.data = copy.to(tensor.device, copy=True)
