"""A corpus as waveforms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from ...audio.dataset import SpeechDataset
from ...audio.decode import BadAudio, load
from .pretrained_options import FRAME_SECONDS


class Waveforms:
    """Audio is read when asked for."""

    def __init__(self, checked: SpeechDataset, sample_rate: int, max_seconds: float) -> None:
        self.clips, self.lengths, self._reading = checked.clips, checked.lengths, (sample_rate, max_seconds)
        self.texts = [clip.text for clip in self.clips]
        self.longest_seconds = max(self.lengths) * FRAME_SECONDS

    def read(self, index: int) -> np.ndarray:
        try:
            return load(self.clips[index], *self._reading)
        except BadAudio as error:
            raise BadAudio(f"{self.clips[index].name}: {error}") from None

    def longest(self, count: int) -> Iterator[np.ndarray]:
        for index in np.argsort(self.lengths, kind="stable")[-count:]:
            with contextlib.suppress(BadAudio):
                yield self.read(index)
