"""What the recipe needs of each kind of pretrained model."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...audio.dataset import Batch
from ...audio.waveforms import Clips
from ..spelling import Word
from .library import quietly
from .pretrained_options import Options

_ENCODER_LAYER = re.compile(r"encoder\.layers?\.(\d+)\.")


class Family(ABC):
    """Owns a model of transformers with its feature extractor and tokenizer. It is a `Speller`."""

    most_seconds: float
    learning_rate: float

    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        self.model, self.extractor, self.tokenizer = model, extractor, tokenizer
        self.sample_rate: int = extractor.sampling_rate

    @abstractmethod
    def objection(self, options: Options, text: str, seconds: float) -> str | None:
        """Why the model cannot learn that text from a clip of that length."""

    @abstractmethod
    def fit(self, options: Options, corpus: Clips) -> str:
        """Makes the model ready for that corpus, and says how."""

    @abstractmethod
    def adapt(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Changes a state dict as `fit` changed the model."""

    @abstractmethod
    def meaning(self) -> Any:
        """What must stay the same for a run to resume."""

    @abstractmethod
    def features(self, samples: np.ndarray) -> Tensor: ...

    @abstractmethod
    def tokens(self, text: str) -> list[int]: ...

    @abstractmethod
    def losses(self, model: Any, batch: Batch) -> Tensor:
        """Each clip's loss for a token, of shape (batch,)."""

    @abstractmethod
    def hear(self, model: Any, batch: Batch) -> tuple[Tensor, list[str]]:
        """Each clip's loss and transcript."""

    @abstractmethod
    def spell(self, samples: np.ndarray) -> list[Word]: ...

    @abstractmethod
    def parts(self) -> list[Any]:
        """All that has a `save_pretrained`, but for the model."""

    def freeze(self, share: float) -> None:
        """That share of the encoder's layers, from the lowest, and all that comes before them."""
        parameters = dict(self.model.named_parameters())
        layers = {name: int(found[1]) for name in parameters if (found := _ENCODER_LAYER.search(name))}
        if not (frozen := round(share * (max(layers.values()) + 1))):
            return
        names = list(parameters)
        below = [name for name, layer in layers.items() if layer < frozen]
        for name in names[: names.index(next(iter(layers)))] + below:
            parameters[name].requires_grad_(False)

    def export(self, weights: dict[str, Tensor], folder: Path) -> None:
        with quietly():
            for part in self.parts():
                part.save_pretrained(folder)
            # Under the model's own keys, so that one file serves the library and us.
            self.model.save_pretrained(folder, state_dict=weights, save_original_format=False)
