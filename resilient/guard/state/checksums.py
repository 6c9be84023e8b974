"""Quick summaries of many tensors, with few reads from the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter

import torch

PARTS = 8
KIND = attrgetter("device", "dtype")
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_scalars(scalars: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """With one transfer for each device and type."""
    if len(set(map(KIND, scalars.values()))) == 1:
        return dict(zip(scalars, torch.stack(list(scalars.values())).tolist()))
    groups: dict[object, list[str]] = {}
    for name, scalar in scalars.items():
        groups.setdefault(KIND(scalar), []).append(name)
    read = {n: v for names in groups.values() for n, v in zip(names, torch.stack([scalars[n] for n in names]).tolist())}
    return {name: read[name] for name in scalars}


def checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """The wrapping sum of each tensor's bits: exact, and computed where the tensor lives."""
    sums = {}
    for name, tensor in tensors.items():
        real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        kind = INTEGERS[real.element_size()]
        sums[name] = real.view(kind).sum(dtype=kind)
    return {name: int(value) for name, value in read_scalars(sums).items()}


def non_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """A sum is ten times quicker than `isfinite`, which is needed only to rule out an overflow of the sum."""
    floats = {name: t for name, t in tensors.items() if t.is_floating_point() and t.element_size() > 1}
    with torch.no_grad():
        totals = read_scalars(dict(zip(floats, map(torch.sum, floats.values()))))
    return [name for name, total in totals.items() if total - total != 0 and count_non_finite(floats[name])]


def count_non_finite(tensor: torch.Tensor) -> int:
    return count(tensor, lambda part: ~part.isfinite())


def count(tensor: torch.Tensor, where: Callable[[torch.Tensor], torch.Tensor]) -> int:
    """In parts, since the masks of a whole weight take more memory than the weight."""
    parts = tensor.detach().chunk(PARTS, tensor.shape.index(max(tensor.shape))) if tensor.ndim else [tensor]
    return int(torch.stack([where(part).sum() for part in parts]).sum())
