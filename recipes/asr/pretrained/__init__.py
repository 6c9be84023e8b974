"""Speech recognition from a pretrained model of transformers: one with a CTC head, or Whisper."""

from .recipe import build

__all__ = ["build"]
