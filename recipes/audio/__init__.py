"""What the speech recipes share: corpora, decoding, log-mel features and text. Only `load_corpus` is public."""

from .waveforms import load_corpus

__all__ = ["load_corpus"]
