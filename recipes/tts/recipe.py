"""Puts the model, data and loss of text to speech together."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from resilient import Recipe

from ..audio.dataset import Paths, SpeechDataset, collate, load_splits
from ..audio.fine_tuning import add_letter_rows, inherit_options
from ..audio.messages import listed, warn
from .loss import evaluate, tts_loss
from .model import TransformerTTS
from .parallel import ParallelTTS
from .predict import load, predict
from .preview import preview
from .text import MAX_CHARACTERS, normalise
from .tts_options import Options
from .voice import MODELS

_CLIPS_FOR_STATISTICS = 200

log = logging.getLogger(__name__)


def build(
    data: Paths | None = None,
    val_data: Paths | None = None,
    test_data: Paths | None = None,
    previous: Mapping[str, Any] | None = None,
    **options: Any,
) -> Recipe:
    """Builds the recipe. Without `data` it uses the synthetic corpus. `options` are the fields of `Options`.

    `previous` is the metadata of the run that `init_from` names.
    """
    settings = inherit_options(Options, options, previous)
    splits = load_splits(
        data, val_data, test_data, settings, partial(normalise, settings), partial(_objection, settings), previous
    )
    if any(map(str.isdecimal, splits.vocabulary.characters)) and not settings.spell_numbers:
        warn(log, "The transcripts hold digits, which are hard to learn. For English, set recipe.spell_numbers=true.")
    if len(speakers := sorted({clip.speaker for clip in splits.train.clips} - {""})) > 1:
        warn(
            log,
            f"recipe.data names {len(speakers):,} speakers ({listed(speakers[:3])}), and the model has one voice, "
            "which will be a blend of theirs. Train it on the clips of one.",
        )
    model = MODELS[settings.model](len(splits.vocabulary), settings)
    _set_statistics(model, splits.train)
    return Recipe(
        model=model,
        train_data=splits.train,
        loss=partial(tts_loss, settings),
        collate=collate,
        val_data=splits.val,
        test_data=splits.test,
        evaluate=partial(evaluate, settings) if settings.select_by == "mcd" else None,
        select_by="relative_mcd" if settings.select_by == "mcd" else "mel",
        lengths=splits.train.lengths,
        preview=partial(preview, splits),
        predict=predict,
        load=load,
        metadata=splits.metadata(settings),
        left_out=splits.left_out,
        overview=splits.overview,
        meaning=splits.meaning(settings),
        adapt=partial(add_letter_rows, model, ("embedding.weight",), previous),
    )


def _objection(options: Options, text: str, frames: int) -> str | None:
    if len(text) > MAX_CHARACTERS:
        return f"the transcript has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
    if options.model == "parallel" and len(text) + 2 > frames:
        return f"the transcript has {len(text):,} characters for {frames:,} frames, and each needs a frame of its own"
    return None


def _set_statistics(model: TransformerTTS | ParallelTTS, data: SpeechDataset) -> None:
    # NumPy's sums do not depend on the number of threads, so every rank gets the same bits.
    mels = (sample["mel"].numpy().astype(np.float64) for sample in data.some(_CLIPS_FOR_STATISTICS))
    if moments := [(mel.mean(0), np.square(mel).mean(0)) for mel in mels]:
        mean, square = np.mean(moments, axis=0)
        model.mel_mean.copy_(torch.from_numpy(mean))
        model.mel_std.fill_(max(float(np.mean(square - mean**2)), 0.25) ** 0.5)
