"""A speech corpus as waveforms and texts, for a recipe of one's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from resilient import InputError
from resilient.common.schema import finite_number, require

from .dataset import Paths, SpeechDataset, load_splits
from .decode import BadAudio, decode, resample
from .speech_options import CorpusOptions, SpeechOptions
from .text import tidy

_KEYS = ("val_share", "max_seconds", *(option.name for option in fields(CorpusOptions)))


class Clips:
    """Samples of {"waveform": (samples,), "text": str, "speaker": str}. Audio is read when asked for."""

    def __init__(self, checked: SpeechDataset, sample_rate: int, max_seconds: float) -> None:
        self._clips, self._max_seconds, self.sample_rate = checked.clips, max_seconds, sample_rate
        self.lengths = checked.lengths  # in hundredths of a second
        self.texts, self.speakers = [clip.text for clip in self._clips], [clip.speaker for clip in self._clips]

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self._clips[index]
        return {"waveform": torch.from_numpy(self.read(index)), "text": clip.text, "speaker": clip.speaker}

    def read(self, index: int, change: Callable[[np.ndarray, int], np.ndarray] | None = None) -> np.ndarray:
        """`change` works at the clip's own rate, so that it fills no band that the corpus leaves empty."""
        clip = self._clips[index]
        try:
            samples, rate = decode(clip, self._max_seconds)
        except BadAudio as error:
            raise BadAudio(f"{clip.name}: {error}") from None
        return resample(change(samples, rate) if change else samples, rate, self.sample_rate)

    def sample_name(self, index: int) -> str:
        return self._clips[index].name


@dataclass(frozen=True)
class Corpus:
    train: Clips
    val: Clips | None
    test: Clips | None
    overview: Sequence[str]
    left_out: Sequence[tuple[str, str]]


def load_corpus(
    data: Paths, val_data: Paths | None = None, test_data: Paths | None = None, *, sample_rate: int = 16000, **keys: Any
) -> Corpus:
    """Reads and checks the corpora as the speech recipes do. `keys` are theirs too, without `recipe.`."""
    require(sample_rate, finite_number(1000), "sample_rate")
    if unknown := [key for key in keys if key not in _KEYS]:
        raise InputError(f"load_corpus has no key {unknown[0]}. Its keys are {', '.join(_KEYS)}.")
    options = SpeechOptions.parse(keys)
    splits = load_splits(data, val_data, test_data, options, tidy, lambda text, frames: None)
    val, test = (Clips(part, sample_rate, options.max_seconds) if part else None for part in (splits.val, splits.test))
    return Corpus(Clips(splits.train, sample_rate, options.max_seconds), val, test, splits.overview, splits.left_out)
