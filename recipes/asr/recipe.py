"""Puts the model, data, loss and metrics of speech recognition together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from resilient import Recipe, Table

from ..audio.dataset import Batch, Paths, Splits, collate, load_splits
from ..audio.fine_tuning import add_letter_rows, inherit_options
from ..audio.text import Vocabulary, fold, tidy
from .asr_options import Options
from .augment import stretch
from .ctc import ctc_loss, greedy_decode, steps_needed, too_few_steps
from .metadata import clip_lengths
from .model import Recogniser
from .predict import load, predict, transcribe
from .scores import PREVIEWED, scores, transcripts_table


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
    normalise = (lambda text: fold(tidy(text))) if settings.fold_text else tidy
    objection = partial(_too_long, settings.subsampling)
    splits = load_splits(data, val_data, test_data, settings, normalise, objection, previous)
    model = Recogniser(len(splits.vocabulary), settings)
    seconds = [frames * settings.hop_length / settings.sample_rate for frames in splits.train.lengths]
    return Recipe(
        model=model,
        train_data=splits.train,
        loss=partial(_loss, settings),
        collate=_collate,
        val_data=splits.val,
        evaluate=partial(_evaluate, splits.vocabulary),
        test_data=splits.test,
        select_by=settings.select_by,
        lengths=splits.train.lengths,
        preview=partial(_preview, splits),
        predict=predict,
        load=load,
        metadata=splits.metadata(settings) | {"clip_lengths": clip_lengths(seconds, previous)},
        left_out=splits.left_out,
        overview=splits.overview,
        meaning=splits.meaning(settings),
        adapt=partial(add_letter_rows, model, ("head.weight", "head.bias"), previous),
    )


def _too_long(subsampling: int, text: str, frames: int) -> str | None:
    return too_few_steps(text, -(-frames // subsampling))


def _collate(samples: Sequence[Batch]) -> Batch:
    """CTC needs the lengths on the host, and an array stays there when the batch moves to a device."""
    batch = collate(samples)
    return {**batch, "sizes": _sizes(batch).numpy()}


def _sizes(batch: Batch) -> Tensor:
    """Shape (batch, 3): each utterance's frames, its characters, and the steps that it takes to spell them."""
    characters = batch["token_lengths"]
    return torch.stack([batch["mel_lengths"], characters, steps_needed(batch["tokens"], characters)], 1).cpu()


def _loss(options: Options, model: nn.Module, batch: Batch) -> Tensor:
    sizes = torch.from_numpy(batch["sizes"]) if "sizes" in batch else _sizes(batch)  # older incidents lack them
    mel, (lengths, characters, needed) = batch["mel"], sizes.T.contiguous()
    if model.training:
        mel, lengths = stretch(mel, lengths, (needed - 1) * options.subsampling + 1, options)
    log_probs, _ = model(mel, lengths.to(mel.device, non_blocking=True))
    steps = (lengths + options.subsampling - 1) // options.subsampling
    return ctc_loss(log_probs, steps, batch["tokens"], characters).mean()


def _evaluate(vocabulary: Vocabulary, model: nn.Module, batch: Batch) -> dict[str, Any]:
    log_probs, lengths = model(batch["mel"], batch["mel_lengths"])
    heard = greedy_decode(log_probs, lengths, vocabulary)
    losses = ctc_loss(log_probs, lengths, batch["tokens"], batch["token_lengths"])
    return scores(losses, batch["text"], heard)


def _preview(splits: Splits, model: Recogniser) -> dict[str, Table]:
    samples = (splits.val or splits.train).some(PREVIEWED)
    rows = [[sample["text"], transcribe(model, splits.vocabulary, sample["mel"])] for sample in samples]
    return transcripts_table(rows, splits.synthetic)
