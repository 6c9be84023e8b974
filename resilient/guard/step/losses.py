"""What a loss function returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(slots=True)
class Loss:
    value: torch.Tensor  # a scalar; with a count, the total
    count: torch.Tensor | None
    terms: Mapping[str, Any]

    def mean(self) -> torch.Tensor:
        """With nothing counted, the total: 0, unless it is not finite."""
        return self.value if self.count is None else self.value / torch.where(self.count > 0, self.count, 1)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def read_loss(result: Any) -> Loss:
    if isinstance(result, torch.Tensor) and not result.ndim:
        return Loss(result, None, {})
    loss, terms = (result.get("loss"), result) if isinstance(result, Mapping) else (result, {})
    value, count = loss if isinstance(loss, tuple) and len(loss) == 2 and _is_count(loss[1]) else (loss, None)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(
            'the loss function must return a scalar tensor, a pair (total, count), or a dict with either under "loss"; '
            f"got {got}"
        )
    if isinstance(count, torch.Tensor):
        count = count.reshape(()).to(value.device, torch.float32)
    elif count is not None:
        count = torch.full((), count, dtype=torch.float32, device=value.device)
    return Loss(value.reshape(()) if value.ndim else value, count, terms)


def _is_count(value: Any) -> bool:
    """A second loss, which has a gradient, must not be taken for one."""
    return is_number(value) and not getattr(value, "requires_grad", False)
