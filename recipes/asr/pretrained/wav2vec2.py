"""wav2vec 2.0, and the other encoders with a CTC head for characters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resilient import InputError

from ...audio.dataset import Batch
from ...audio.layers import length_mask
from ...audio.waveforms import Clips
from ..ctc import ctc_loss, too_few_steps
from ..spelling import Word, spell_greedily
from .alphabet import fit_alphabet, letters_of
from .family import Family
from .internals import output_length
from .library import transformers
from .pretrained_options import Options

_HEAD = ("lm_head.weight", "lm_head.bias")
_FBANK_HOP, _FBANK_WINDOW = 160, 400  # samples, of the models that take filter banks


class Ctc(Family):
    most_seconds = math.inf
    learning_rate = 1e-4

    @classmethod
    def open(cls, place: str, model: Any, has_head: bool) -> Ctc:
        library = transformers()
        takes_samples = model.main_input_name == "input_values"
        extractor = library.Wav2Vec2FeatureExtractor if takes_samples else library.SeamlessM4TFeatureExtractor
        tokenizer = library.Wav2Vec2CTCTokenizer.from_pretrained(place) if has_head else None
        return cls(model, extractor.from_pretrained(place), tokenizer)

    @cached_property
    def _letters(self) -> list[str]:
        return letters_of(self.tokenizer)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {letter: row for row, letter in enumerate(self._letters)}

    def _steps(self, samples: int) -> int:
        if self.model.main_input_name != "input_values":
            samples = (1 + (samples - _FBANK_WINDOW) // _FBANK_HOP) // self.extractor.stride
        return max(0, output_length(self.model, samples))

    def objection(self, options: Options, text: str, seconds: float) -> str | None:
        return too_few_steps(text, self._steps(int(seconds * self.sample_rate)))

    def fit(self, options: Options, corpus: Clips) -> str:
        if options.language or options.window_seconds:
            raise InputError("recipe.language and recipe.window_seconds are only for Whisper")
        model, old = self.model, self.model.lm_head
        self.tokenizer, self._kept = fit_alphabet(self.tokenizer, old.out_features, corpus.texts)
        self._old_outputs, model.lm_head = old.out_features, nn.Linear(old.in_features, len(self.tokenizer))
        model.load_state_dict(self.adapt(dict(zip(_HEAD, (old.weight, old.bias)))), strict=False)
        ids = {f"{kind}_token_id": getattr(self.tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
        # The model's own masks are 10 steps long, and at least two: more than a short clip has.
        model.config.update({**ids, "vocab_size": len(self.tokenizer), "apply_spec_augment": False, "layerdrop": 0.0})
        if hasattr(model.base_model, "masked_spec_embed"):
            model.base_model.masked_spec_embed.requires_grad_(False)
        if hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()
        if not self._kept:
            return "It gets a new head for this alphabet."
        new = "".join(self._letters[len(self._kept) :])
        return f'Its head gets new outputs for "{new[:120]}".' if new else "Its head writes this alphabet already."

    def adapt(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A new output starts as the mean of the old ones, so it changes no transcript until it has been trained."""
        adapted, own = dict(weights), self.model.state_dict()
        for key in _HEAD:
            if key in weights and len(weights[key]) == self._old_outputs:
                kept = weights[key][self._kept]
                new = kept.mean(0).expand_as(own[key][len(kept) :])
                adapted[key] = torch.cat([kept, new]) if self._kept else own[key]
        return adapted

    def meaning(self) -> list[str]:
        return self._letters

    def parts(self) -> list[Any]:
        library, takes_samples = transformers(), self.model.main_input_name == "input_values"
        processor = library.Wav2Vec2Processor if takes_samples else library.Wav2Vec2BertProcessor
        return [self.model.config, processor(self.extractor, self.tokenizer)]

    def features(self, samples: np.ndarray) -> Tensor:
        made = self.extractor(samples, sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="pt")
        return made[self.model.main_input_name][0, : int(made["attention_mask"].sum())].float()

    def tokens(self, text: str) -> list[int]:
        """Skips the characters that it does not know."""
        return [self._rows[character] for character in text if character in self._rows]

    def _losses(self, logits: Tensor, batch: Batch) -> Tensor:
        steps = torch.tensor([output_length(self.model, length) for length in batch["input_lengths"].tolist()])
        blank = self.tokenizer.pad_token_id
        return ctc_loss(logits.float().log_softmax(2), steps, batch["tokens"], batch["token_lengths"].cpu(), blank)

    def losses(self, model: Any, batch: Batch) -> Tensor:
        """A model that was pretrained without a mask is padded with zeros, and told nothing of them."""
        inputs = batch["inputs"]
        mask = length_mask(batch["input_lengths"], inputs.shape[1]).long()
        return self._losses(model(inputs, mask if self.extractor.return_attention_mask else None).logits, batch)

    def hear(self, model: Any, batch: Batch) -> tuple[Tensor, list[str]]:
        """Each clip alone, as in prediction, since padding changes what some of these models hear."""
        clips = zip(batch["inputs"], batch["input_lengths"].tolist())
        logits = [model(inputs[None, :length]).logits[0] for inputs, length in clips]
        heard = ["".join(letter.text for letter in spell_greedily(own, self._letters)) for own in logits]
        return self._losses(nn.utils.rnn.pad_sequence(logits, batch_first=True), batch), heard

    def spell(self, samples: np.ndarray) -> list[Word]:
        logits = self.model(self.features(samples)[None].to(self.model.device)).logits[0]
        return spell_greedily(logits, self._letters, len(samples) / self.sample_rate / len(logits))
