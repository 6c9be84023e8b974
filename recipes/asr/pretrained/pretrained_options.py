"""The `recipe.*` options for fine-tuning a recogniser."""

from __future__ import annotations

from dataclasses import dataclass, fields

from resilient.common.schema import above, at_least, between

from ...audio.speech_options import CorpusOptions, SpeechOptions
from ..scores import Metric


@dataclass(frozen=True)
class Options(CorpusOptions):
    pretrained: str | None = None
    language: str | None = None
    window_seconds: int | None = at_least(1, None)
    max_seconds: float = above(0, 30.0)
    val_share: float = at_least(0, 0.05, below=1)
    fold_text: bool = False
    select_by: Metric = "soft_error"
    frozen_share: float = between(0, 1, 0.0)
    trim_seconds: float = at_least(0, 0.05)
    speed_change: float = at_least(0, 0.15, below=0.5)
    equaliser_db: float = at_least(0, 4.0, below=40)
    noise_share: float = between(0, 1, 0.5)

    def for_reading(self) -> SpeechOptions:
        """With these, the corpus counts its lengths in `FRAME_SECONDS`."""
        keys = ("max_seconds", "val_share", *(option.name for option in fields(CorpusOptions)))
        return SpeechOptions(**{key: getattr(self, key) for key in keys})


FRAME_SECONDS = SpeechOptions.hop_length / SpeechOptions.sample_rate
