"""The `recipe.*` options of speech recognition."""

from __future__ import annotations

from dataclasses import dataclass

from resilient import InputError

from ..audio.options import CorpusOptions, SpeechOptions, at_least_zero, one_of


@dataclass(frozen=True)
class Options(SpeechOptions, CorpusOptions):
    FIXED = (
        *SpeechOptions.FIXED,
        "mixer",
        "layers",
        "subsampling",
        "subsampling_channels",
        "gating_width",
        "kernel_size",
    )

    fold_text: bool = False
    select_by: str = one_of("soft_error", "loss", "wer", "cer")
    mixer: str = one_of("summary", "attention")
    layers: int = 3
    subsampling: int = one_of(4, 2)
    subsampling_channels: int = 16
    gating_width: int = 192
    kernel_size: int = 15
    time_stretch: float = at_least_zero(0.1, below=1)
    edge_trim: float = at_least_zero(0.0, below=0.5)
    frequency_warp: float = at_least_zero(0.04, below=1)
    equaliser: float = at_least_zero(0.15)
    frequency_masks: int = at_least_zero(2)
    frequency_mask_share: float = at_least_zero(0.15, below=1)
    time_masks: int = at_least_zero(2)
    time_mask_share: float = at_least_zero(0.05, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_size % 2 == 0:
            raise InputError(f"recipe.kernel_size must be odd, not {self.kernel_size}")
