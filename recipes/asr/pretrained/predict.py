"""Opens a pretrained recogniser, or the one that a run has made of it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from resilient.common.device import default_device

from ..metadata import FILES
from ..predict import transcribe_all
from ..transcriber import Transcriber
from . import library
from .family import Family
from .wav2vec2 import Ctc
from .whisper import Whisper


def open_named(name: str) -> Family:
    place = library.place_of(name)
    with library.opening(f"recipe.pretrained={name}"):
        return _family(place, *library.read_model(place, library.read_config(place)))


def open_recorded(metadata: Mapping[str, Any], weights: Mapping[str, Tensor] | None) -> Family:
    with library.opening("the model in the run's recipe.json"), library.unpacked(metadata[FILES]) as place:
        return _family(place, library.new_model(library.read_config(place), weights), has_head=True)


def _family(place: str, model: Any, has_head: bool) -> Family:
    return (Whisper if model.config.model_type == "whisper" else Ctc).open(place, model, has_head)


def load(weights: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Transcriber:
    """What `resilient.load` returns."""
    family = open_recorded(metadata, weights)
    family.model.to(default_device()).eval()
    return Transcriber(family, bool(metadata.get("spaced")), **metadata.get("clip_lengths", {}))


def predict(weights: Mapping[str, Tensor], metadata: Mapping[str, Any], source: Path, out: Path, **given: Any) -> None:
    transcribe_all(partial(load, weights, metadata), source, out, given)
