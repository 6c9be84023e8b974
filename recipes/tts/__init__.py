"""Text to speech: a Transformer that writes mel spectrograms, voiced by Griffin-Lim."""

from resilient.recipes.tts.recipe import build

__all__ = ["build"]
