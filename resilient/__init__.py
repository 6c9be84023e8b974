"""Training that finishes with a good model, or stops early with a good checkpoint and the reason."""

from resilient.errors import InputError, TrainingStopped
from resilient.trainer.recipe import Audio, Image, Recipe, Table

__all__ = ["Audio", "Image", "InputError", "Recipe", "Table", "TrainingStopped"]
