"""What a transcriber needs of a model: the characters of a short piece of audio, with their times."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..audio.text import Vocabulary
from .model import Recogniser


@dataclass(frozen=True)
class Word:
    """`start` and `end` are in seconds from the start of the recording."""

    text: str
    start: float
    end: float


class Speller(Protocol):
    sample_rate: int
    most_seconds: float  # that the model can hear at once

    @property
    def model(self) -> nn.Module: ...

    def spell(self, samples: np.ndarray) -> list[Word]:
        """One `Word` for each character, spaces too."""


class MelSpeller:
    """Of our own model."""

    most_seconds = math.inf

    def __init__(self, model: Recogniser, vocabulary: Vocabulary) -> None:
        self.model, self._letters, self._mel = model, ["", *vocabulary.characters], model.options.mel()
        self.sample_rate = self._mel.sample_rate

    def spell(self, samples: np.ndarray) -> list[Word]:
        mel, device = self._mel(samples), self.model.head.weight.device
        log_probs, _ = self.model(mel[None].to(device), torch.tensor([len(mel)], device=device))
        step = self.model.options.subsampling * self._mel.hop_length / self.sample_rate
        return spell_greedily(log_probs[0], self._letters, step, -step / 2)  # A step is centred on its first frame.


def spell_greedily(scores: Tensor, letters: Sequence[str], step: float = 0, start: float = 0) -> list[Word]:
    """Decodes CTC's (steps, tokens). A character lasts for the steps at which it is the likeliest token."""
    tokens, counts = scores.argmax(1).cpu().unique_consecutive(return_counts=True)
    times = (start + step * np.append(0, counts.cumsum(0).numpy())).tolist()
    return [Word(letters[token], *span) for token, *span in zip(tokens.tolist(), times, times[1:]) if letters[token]]
