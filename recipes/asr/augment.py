"""SpecAugment (Park et al., 2019), with a change of tempo in place of its time warp."""

from __future__ import annotations

import torch
from torch import Tensor

from resilient.recipes.asr.options import Options


def spec_augment(mel: Tensor, lengths: Tensor, options: Options) -> Tensor:
    """Zeroes random bands and spans of (batch, frames, n_mels). A span is a share of its utterance's own length."""
    _, frames, n_mels = mel.shape
    bands = _spans(torch.full_like(lengths, n_mels), n_mels, options.frequency_masks, options.frequency_mask_share)
    times = _spans(lengths, frames, options.time_masks, options.time_mask_share)
    return mel.masked_fill(bands[:, None, :] | times[:, :, None], 0)


def _spans(lengths: Tensor, size: int, count: int, share: float) -> Tensor:
    """Shape (batch, size), true within `count` random spans."""
    draws = torch.rand(2, len(lengths), count, 1, device=lengths.device)
    widths = (draws[0] * share * lengths[:, None, None]).round()
    starts = (draws[1] * (lengths[:, None, None] - widths + 1)).floor()
    positions = torch.arange(size, device=lengths.device)
    return ((positions >= starts) & (positions < starts + widths)).any(1)


def stretch(mel: Tensor, lengths: Tensor, shortest: Tensor, amount: float) -> tuple[Tensor, Tensor]:
    """Resamples each utterance of (batch, frames, n_mels) to within `amount` of its length, and at least `shortest`."""
    factors = 1 + amount * (2 * torch.rand(len(lengths), device=lengths.device) - 1)
    stretched = torch.maximum((lengths * factors).round().long(), shortest)
    # The size comes from the shape, so that nothing is read back from the device.
    steps = torch.arange(round(mel.shape[1] * (1 + amount)) + 1, device=mel.device)
    last = (lengths - 1).clamp(min=0)[:, None]
    positions = torch.minimum(steps * (last / (stretched - 1).clamp(min=1)[:, None]), last)[..., None]
    before, after = (
        mel.gather(1, p.long().expand(-1, -1, mel.shape[2])) for p in (positions.floor(), positions.ceil())
    )
    return torch.lerp(before, after, positions.frac().to(mel.dtype)), stretched.clamp(max=len(steps))
