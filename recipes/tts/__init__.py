"""Text to speech: a model writes mel spectrograms, and Griffin-Lim voices them."""

from .recipe import build

__all__ = ["build"]
