"""Pieces of network that both models use."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch,) to (batch, size), true where a position is not padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Averages (batch, time, ...) over the times that `mask` (batch, time) keeps, in fp32. No times give zero."""
    mask = mask.view(*mask.shape, *[1] * (values.dim() - 2))
    return torch.where(mask, values.float(), 0).sum(1) / mask.sum(1).clamp(min=1)


def sinusoids(first: int, count: int, width: int, device: torch.device) -> Tensor:
    """Position encodings of shape (count, width). They are not a buffer, so no length is too long."""
    rates = torch.exp(torch.arange(0, width, 2, device=device) * (-math.log(10000) / width))
    angles = torch.arange(first, first + count, device=device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, time, width) to (batch, heads, time, width / heads)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None, past: list[Tensor] | None = None) -> Tensor:
        """Attends over (batch, time, width).

        Args:
            mask: (batch, time), true for the keys to attend to. Without one, attention is causal, and padding on
                the right needs no mask.
            past: For decoding one step at a time: the keys and values so far, which this call extends.
        """
        query, key, value = (split_heads(part, self.heads) for part in self.project(x).chunk(3, dim=2))
        if past is not None:
            if past:
                key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
            past[:] = key, value
        # A row that hides every key would be NaN in some kernels.
        visible = None if mask is None else (mask | ~mask.any(1, keepdim=True))[:, None, None]
        causal = mask is None and past is None
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, visible, is_causal=causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MaskedConv(nn.Conv1d):
    """Convolves (batch, time, channels) over time, keeping the length and reading padding as zeros."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int, groups: int = 1) -> None:
        super().__init__(inputs, outputs, kernel_size, padding=kernel_size // 2, groups=groups)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        # As a 2-D convolution the input is already channels-last, which spares two copies.
        image = torch.where(mask[..., None], x, 0).transpose(1, 2)[:, :, None]
        padding = (0, self.kernel_size[0] // 2)
        # Going through one axis gives the weight's gradient the strides that DDP expects.
        kernel = self.weight.flatten().view(self.out_channels, -1, 1, self.kernel_size[0])
        out = nn.functional.conv2d(image, kernel, self.bias, padding=padding, groups=self.groups)
        return out[:, :, 0].transpose(1, 2)
