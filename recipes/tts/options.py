"""The `recipe.*` options of text to speech."""

from __future__ import annotations

from dataclasses import dataclass

from ..audio.options import CorpusOptions, SpeechOptions, at_least_zero, one_of


@dataclass(frozen=True)
class Options(SpeechOptions, CorpusOptions):
    FIXED = (
        *SpeechOptions.FIXED, "model", "phonemes", "reduction", "encoder_layers", "decoder_layers",
        "feed_forward_width", "prenet_width", "postnet_width", "postnet_layers",
    )  # fmt: skip

    n_fft: int = 1024
    hop_length: int = 256
    max_seconds: float = 60.0
    model: str = one_of("transformer", "parallel")
    phonemes: str | None = one_of(None, "en-us", "en", "de", "es", "fr", "it", "nl", "pl", "pt", "ru")
    spell_numbers: bool = False
    select_by: str = one_of("mcd", "mel")
    reduction: int = 4
    encoder_layers: int = 2
    decoder_layers: int = 2
    feed_forward_width: int = 256
    prenet_width: int = 64
    prenet_dropout: float = at_least_zero(0.5, below=1)
    postnet_width: int = 48
    postnet_layers: int = 3
    stop_weight: float = 5.0
    guided_attention_weight: float = at_least_zero(2.0)
    guided_attention_sigma: float = 0.2
