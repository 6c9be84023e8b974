"""The `recipe.*` options of speech recognition."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from resilient import InputError
from resilient.common.schema import at_least

from ..audio.speech_options import SpeechOptions
from .scores import Metric


@dataclass(frozen=True)
class Options(SpeechOptions):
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
    select_by: Metric = "soft_error"
    mixer: Literal["summary", "attention"] = "summary"
    layers: int = at_least(1, 3)
    subsampling: Literal[4, 2] = 4
    subsampling_channels: int = at_least(1, 16)
    gating_width: int = at_least(1, 192)
    kernel_size: int = at_least(1, 15)
    time_stretch: float = at_least(0, 0.1, below=1)
    edge_trim: float = at_least(0, 0.0, below=0.5)
    frequency_warp: float = at_least(0, 0.04, below=1)
    equaliser: float = at_least(0, 0.15)
    frequency_masks: int = at_least(0, 2)
    frequency_mask_share: float = at_least(0, 0.15, below=1)
    time_masks: int = at_least(0, 2)
    time_mask_share: float = at_least(0, 0.05, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_size % 2 == 0:
            raise InputError(f"recipe.kernel_size must be odd, not {self.kernel_size}")
