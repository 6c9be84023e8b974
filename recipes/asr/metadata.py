"""Checks what a run recorded, before a model is built from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from resilient import InputError

from ..audio.metadata import check_speech
from .options import Options


def check(metadata: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    check_speech(Options, metadata, weights)
    lengths = metadata.get("clip_lengths", {})
    known = isinstance(lengths, Mapping) and lengths.keys() <= {"typical_seconds", "longest_seconds"}
    if not known or not all(isinstance(seconds, int | float) and 0 < seconds < 1e6 for seconds in lengths.values()):
        raise InputError("its clip_lengths are not two numbers of seconds")
