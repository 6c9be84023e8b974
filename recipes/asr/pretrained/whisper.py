"""Whisper: an encoder for a window of fixed length, and a decoder that writes pieces of words."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resilient import InputError

from ...audio.dataset import Batch
from ...audio.decode import BadAudio
from ...audio.layers import length_mask
from ...audio.messages import warn
from ...audio.waveforms import Clips
from ..spelling import Word
from .family import Family
from .library import quietly, transformers
from .pretrained_options import FRAME_SECONDS, Options

log = logging.getLogger(__name__)

_POSITIONS = "model.encoder.embed_positions.weight"
_LONGEST_PROMPT = 4  # tokens: the start, the language, the task, and that there are no timestamps
_SPARE_TOKENS, _TOKENS_A_SECOND = 16, 40  # More than any speech needs. It ends a transcript that repeats itself.
_CLIPS_FOR_LANGUAGE = 5
_RATE_BY_WIDTH = 0.015  # The rates that Whisper's authors advise fall with the model's size.


class Whisper(Family):
    def __init__(self, model: Any, extractor: Any, tokenizer: Any) -> None:
        super().__init__(model, extractor, tokenizer)
        config, generation = model.config, model.generation_config
        self.most_seconds, self.learning_rate = extractor.chunk_length, _RATE_BY_WIDTH / config.d_model
        if not getattr(generation, "alignment_heads", None):  # for word times
            layers = range(config.decoder_layers // 2, config.decoder_layers)
            generation.alignment_heads = [[n, head] for n in layers for head in range(config.decoder_attention_heads)]

    @classmethod
    def open(cls, place: str, model: Any, has_head: bool) -> Whisper:
        library = transformers()
        model.generation_config = library.GenerationConfig.from_pretrained(place)
        extractor = library.WhisperFeatureExtractor.from_pretrained(place)
        return cls(model, extractor, library.WhisperTokenizer.from_pretrained(place))

    def objection(self, options: Options, text: str, seconds: float) -> str | None:
        if seconds > (window := options.window_seconds or self.most_seconds):
            return f"the audio lasts {seconds:.1f} s, and Whisper's window is {window} s"
        if (count := len(self.tokens(text))) > (most := self.model.config.max_target_positions - _LONGEST_PROMPT):
            return f"the transcript has {count} tokens, and Whisper writes at most {most}"
        return None

    def fit(self, options: Options, corpus: Clips) -> str:
        config, generation = self.model.config, self.model.generation_config
        self._choose_language(options.language, corpus)
        if options.window_seconds:
            self._shorten_window(options.window_seconds)
        elif 3 * (longest := max(corpus.lengths) * FRAME_SECONDS) < self.most_seconds:
            warn(
                log,
                f"Whisper pads each clip to {self.most_seconds} s, and the longest has {longest:.1f} s. "
                f"With recipe.window_seconds={int(longest) + 1}, training is several times as quick, "
                "and the model then hears no more than that at once.",
            )
        # It is kept from writing some tokens, such as quotation marks, which this corpus may need.
        used = {token for text in set(corpus.texts) for token in self.tokens(text)}
        generation.suppress_tokens = [token for token in generation.suppress_tokens or () if token not in used] or None
        generation.forced_decoder_ids = None  # an older way to give the prompt
        self.model.get_parameter(_POSITIONS).requires_grad_(False)
        config.update({"apply_spec_augment": False, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0})
        return f"Its language is {self.meaning()['language'] or 'en'}, and its window {self.most_seconds} s."

    def _choose_language(self, language: str | None, corpus: Clips) -> None:
        generation = self.model.generation_config
        known = getattr(generation, "lang_to_id", None) if getattr(generation, "is_multilingual", True) else None
        codes = {token.strip("<|>"): number for token, number in (known or {}).items()}
        if language and language not in (choices := codes or ["en"]):
            raise InputError(f"recipe.language={language} is none of this model's: {', '.join(choices)}")
        if not codes:
            return
        language = language or getattr(generation, "language", None)
        if language not in codes:
            language = self._detect_language(corpus, codes)
            warn(log, f"Whisper takes the corpus's language to be {language}. If it is not, set recipe.language.")
        generation.language, generation.task = language, "transcribe"
        self.tokenizer.init_kwargs.update(language=language, task="transcribe")

    def _detect_language(self, corpus: Clips, codes: Mapping[str, int]) -> str:
        """The model's own vote, on long clips."""
        votes: Counter[int] = Counter()
        for index in np.argsort(corpus.lengths, kind="stable")[-_CLIPS_FOR_LANGUAGE:]:
            with contextlib.suppress(BadAudio):
                votes.update(self.model.detect_language(self.features(corpus.read(index))[None]).tolist())
        return max(codes, key=lambda code: votes[codes[code]])

    def _shorten_window(self, seconds: int) -> None:
        """The config and the feature extractor change too, so the library runs the model as it was trained."""
        if seconds > self.most_seconds:
            raise InputError(f"recipe.window_seconds={seconds} is more than this model's {self.most_seconds}")
        config, encoder = self.model.config, self.model.get_encoder()
        count = config.max_source_positions * seconds // self.extractor.chunk_length
        config.max_source_positions = encoder.max_source_positions = count
        encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:count].clone())
        kept = {key: getattr(self.extractor, key) for key in ("feature_size", "sampling_rate", "hop_length", "n_fft")}
        self.extractor, self.most_seconds = type(self.extractor)(chunk_length=seconds, **kept), seconds

    def adapt(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        count = self.model.config.max_source_positions
        return {key: tensor[:count] if key == _POSITIONS else tensor for key, tensor in weights.items()}

    def meaning(self) -> dict[str, Any]:
        return {"language": getattr(self.model.generation_config, "language", None), "window": self.most_seconds}

    def parts(self) -> list[Any]:
        processor = transformers().WhisperProcessor(self.extractor, self.tokenizer)
        return [self.model.config, self.model.generation_config, processor]

    def features(self, samples: np.ndarray) -> Tensor:
        return self.extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt")["input_features"][0]

    def tokens(self, text: str) -> list[int]:
        """With a space before it, as in pretraining, and the token that ends it."""
        pieces = self.tokenizer.encode(f" {text}", add_special_tokens=False, split_special_tokens=True)
        return [*pieces, self.tokenizer.eos_token_id]

    def _prompt(self) -> list[int]:
        """The tokens that `generate` starts from."""
        generation = self.model.generation_config
        prompt = [generation.decoder_start_token_id]
        if language := getattr(generation, "language", None):
            prompt += [generation.lang_to_id[f"<|{language}|>"], generation.task_to_id["transcribe"]]
        if hasattr(generation, "no_timestamps_token_id"):
            prompt.append(generation.no_timestamps_token_id)
        return prompt

    def _forward(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The losses, and the encoder's output."""
        tokens, lengths = batch["tokens"], batch["token_lengths"]
        prompt = tokens.new_tensor(self._prompt()).expand(len(tokens), -1)
        output = model(batch["inputs"], decoder_input_ids=torch.cat([prompt, tokens[:, :-1]], 1), use_cache=False)
        losses = nn.functional.cross_entropy(output.logits[:, -tokens.shape[1] :].float().mT, tokens, reduction="none")
        return (losses * length_mask(lengths, tokens.shape[1])).sum(1) / lengths, output.encoder_last_hidden_state

    def losses(self, model: Any, batch: Batch) -> Tensor:
        return self._forward(model, batch)[0]

    def _generate(self, model: Any, seconds: float, **inputs: Any) -> Any:
        most = model.config.max_target_positions - _LONGEST_PROMPT
        count = min(most, _SPARE_TOKENS + int(_TOKENS_A_SECOND * seconds))
        with quietly():
            return model.generate(
                max_new_tokens=count, num_beams=1, return_timestamps=False, force_unique_generate_call=True, **inputs
            )

    def hear(self, model: Any, batch: Batch) -> tuple[Tensor, list[str]]:
        losses, encoded = self._forward(model, batch)
        encoder_outputs = transformers().modeling_outputs.BaseModelOutput(encoded)
        tokens = self._generate(model, float(batch["seconds"].max()), encoder_outputs=encoder_outputs)
        return losses, [self._text(row) for row in tokens.tolist()]

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def spell(self, samples: np.ndarray) -> list[Word]:
        """The times come from the decoder's attention. A character may take several tokens."""
        inputs = self.extractor(
            samples, sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="pt"
        )
        seconds = len(samples) / self.sample_rate
        output = self._generate(self.model, seconds, return_token_timestamps=True, **inputs.to(self.model.device))
        tokens, ends = output["sequences"][0].tolist(), output["token_timestamps"][0].tolist()
        characters, first = [], 0
        for last in range(1, len(tokens) + 1):
            if not (text := self._text(tokens[first:last])).endswith("\ufffd") or last == len(tokens):
                shares = np.cumsum([0, *(character != " " for character in text)])  # a space takes no time
                times = np.interp(shares, [0, max(1, shares[-1])], [ends[max(0, first - 1)], ends[last - 1]]).tolist()
                characters += [Word(*timed) for timed in zip(text, times, times[1:])]
                first = last
        return characters
