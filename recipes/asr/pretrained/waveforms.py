"""A corpus as waveforms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from ...audio.dataset import SpeechDataset
from ...audio.decode import BadAudio, decode, resample
from .pretrained_options import FRAME_SECONDS


class Waveforms:
    """Audio is read when asked for."""

    def __init__(self, checked: SpeechDataset, sample_rate: int, max_seconds: float) -> None:
        self.clips, self.lengths = checked.clips, checked.lengths
        self._sample_rate, self._max_seconds = sample_rate, max_seconds
        self.texts = [clip.text for clip in self.clips]
        self.longest_seconds = max(self.lengths) * FRAME_SECONDS

    def read(self, index: int, change: Callable[[np.ndarray, int], np.ndarray] | None = None) -> np.ndarray:
        """`change` works at the clip's own rate, so that it fills no band that the corpus leaves empty."""
        try:
            samples, rate = decode(self.clips[index], self._max_seconds)
        except BadAudio as error:
            raise BadAudio(f"{self.clips[index].name}: {error}") from None
        return resample(change(samples, rate) if change else samples, rate, self._sample_rate)

    def longest(self, count: int) -> Iterator[np.ndarray]:
        for index in np.argsort(self.lengths, kind="stable")[-count:]:
            with contextlib.suppress(BadAudio):
                yield self.read(index)
