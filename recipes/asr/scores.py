"""The metrics and the preview of a recogniser."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import jiwer
from torch import Tensor

from resilient import Table

Metric = Literal["soft_error", "loss", "wer", "cer"]
PREVIEWED = 8  # transcripts


def scores(losses: Tensor, texts: Sequence[str], heard: Sequence[str]) -> dict[str, Any]:
    """The error rates are against the whole transcript, with any characters that the model cannot write."""
    return {
        "loss": losses.mean(),
        # On a small set the error rates tie, and one confident mistake rules the loss. This does neither.
        "soft_error": (1 - (-losses).exp()).mean(),
        "wer": _errors(jiwer.process_words(list(texts), list(heard))),
        "cer": _errors(jiwer.process_characters(list(texts), list(heard))),
    }


def _errors(counts: Any) -> tuple[int, int]:
    wrong = counts.substitutions + counts.deletions
    return wrong + counts.insertions, wrong + counts.hits


def transcripts_table(rows: Sequence[Sequence[str]], synthetic: bool) -> dict[str, Table]:
    return {"transcripts": Table(["synthetic reference" if synthetic else "reference", "prediction"], rows)}
