"""What a run records, and its check before a model is built from it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from resilient import InputError
from resilient.common.schema import POSITIVE, TEXT, Kind, mismatch, one_of

from ..audio.metadata import check_speech
from .asr_options import Options

FILES = "library_files"  # of a pretrained model: its config and processor, by their names
_FILE_NAME = Kind("the name of a file", lambda name: re.fullmatch(r"\w{1,64}\.(json|txt|jinja)", str(name)))
_SECONDS = Kind("a clip's length", lambda value: POSITIVE.fits(value) and value < 1e6)


def clip_lengths(seconds: Sequence[float], previous: Mapping[str, Any] | None) -> dict[str, float]:
    """A long recording is cut into pieces like those that the model has learnt from."""
    ordered, longest_before = sorted(seconds), (previous or {}).get("clip_lengths", {}).get("longest_seconds", 0)
    return {"typical_seconds": ordered[len(ordered) // 2], "longest_seconds": max(ordered[-1], longest_before)}


def check(metadata: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    if FILES in metadata:
        if problem := mismatch(metadata[FILES], {_FILE_NAME: TEXT}, FILES):
            raise InputError(problem)
    else:
        check_speech(Options, metadata, weights)
    if mismatch(metadata.get("clip_lengths", {}), {one_of("typical_seconds", "longest_seconds"): _SECONDS}):
        raise InputError("its clip_lengths are not two numbers of seconds")
