"""The guard calls `backward` on a loss. These make losses of a host's step that runs backward in its own way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn


class _Delegated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, run: Callable[[torch.Tensor], object]) -> torch.Tensor:
        ctx.run = run
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[None, None]:
        with torch.enable_grad():
            vars(ctx).pop("run")(factor)
        return None, None


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, gradients: list[Any], scale: float | None, *_: Any) -> torch.Tensor:
        ctx.gradients, ctx.scale = gradients, scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")
        if ctx.scale is not None:
            for gradient in gradients:
                gradient.mul_((factor / ctx.scale).to(gradient.device))
        return None, None, None, *gradients


def without_gradient(value: torch.Tensor) -> torch.Tensor:
    return value.detach().requires_grad_()


def with_backward(loss: torch.Tensor, backward: Callable[[torch.Tensor], object]) -> torch.Tensor:
    """`loss`, whose backward is left to the host's function."""
    return _Delegated.apply(without_gradient(loss), lambda factor: backward(loss * factor))


def take_gradients(parameters: Sequence[nn.Parameter], copy: bool) -> dict[nn.Parameter, torch.Tensor]:
    """`copy` is for gradients that may be views of DDP's buckets, which the next backward writes into."""
    taken = {p: p.grad.clone() if copy else p.grad for p in parameters if p.grad is not None}
    for parameter in taken:
        parameter.grad = None
    return taken


def with_gradients(
    value: torch.Tensor, gradients: dict[nn.Parameter, torch.Tensor], scale: float | None
) -> torch.Tensor:
    """A loss whose `gradients` are known already, at the loss scale `scale`; with None, at their final size."""
    return _Computed.apply(without_gradient(value), [*gradients.values()], scale, *gradients)
