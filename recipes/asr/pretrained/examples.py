"""The samples and batches that a pretrained recogniser trains on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from ...audio.dataset import Batch
from ...audio.waveforms import Clips
from .family import Family
from .perturb import perturb
from .pretrained_options import Options


class Examples:
    """Samples of {"inputs": the model's features, "seconds": float, "tokens": (tokens,), "text": str}."""

    def __init__(self, corpus: Clips, family: Family, options: Options, augment: bool = False) -> None:
        self._corpus, self._family, self._options, self._augment = corpus, family, options, augment

    def __len__(self) -> int:
        return len(self._corpus)

    def __getitem__(self, index: int) -> Batch:
        family, text = self._family, self._corpus.texts[index]
        samples = self._corpus.read(index, partial(perturb, self._options) if self._augment else None)
        if self._augment and family.objection(self._options, text, len(samples) / family.sample_rate):
            samples = self._corpus.read(index)
        tokens, seconds = torch.tensor(family.tokens(text), dtype=torch.long), len(samples) / family.sample_rate
        return {"inputs": family.features(samples), "seconds": seconds, "tokens": tokens, "text": text}

    def sample_name(self, index: int) -> str:
        return self._corpus.sample_name(index)


def collate(samples: Sequence[Batch]) -> Batch:
    """Pads with zeros on the right, and adds "input_lengths" and "token_lengths" of shape (batch,)."""
    return {
        "inputs": pad_sequence([sample["inputs"] for sample in samples], batch_first=True),
        "input_lengths": torch.tensor([len(sample["inputs"]) for sample in samples]),
        "seconds": torch.tensor([sample["seconds"] for sample in samples]),
        "tokens": pad_sequence([sample["tokens"] for sample in samples], batch_first=True),
        "token_lengths": torch.tensor([len(sample["tokens"]) for sample in samples]),
        "text": [sample["text"] for sample in samples],
    }
