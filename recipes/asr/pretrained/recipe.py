"""Puts a pretrained recogniser together with the data and metrics of speech recognition."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from resilient import InputError, Recipe, Table

from ...audio.dataset import Batch, Paths, load_splits
from ...audio.decode import BadAudio
from ...audio.text import fold, tidy
from ...audio.waveforms import Clips
from ..metadata import FILES, clip_lengths
from ..scores import PREVIEWED, scores, transcripts_table
from .examples import Examples, collate
from .family import Family
from .library import EXAMPLES, as_files
from .predict import load, open_named, open_recorded, predict
from .pretrained_options import FRAME_SECONDS, Options


def build(
    data: Paths | None = None,
    val_data: Paths | None = None,
    test_data: Paths | None = None,
    previous: Mapping[str, Any] | None = None,
    **options: Any,
) -> Recipe:
    """Builds the recipe. Without `data` it uses the synthetic corpus. `options` are the fields of `Options`.

    `previous` is the metadata of the run that `init_from` names, whose model then takes the place of `pretrained`.
    """
    settings = Options.parse(options)
    family = _open(settings, previous)
    normalise = (lambda text: fold(tidy(text))) if settings.fold_text else tidy

    def objection(text: str, frames: int) -> str | None:
        return family.objection(settings, text, (frames - 1) * FRAME_SECONDS)

    splits = load_splits(data, val_data, test_data, settings.for_reading(), normalise, objection)
    train = Clips(splits.train, family.sample_rate, settings.max_seconds)
    val, test = (
        part and Examples(Clips(part, family.sample_rate, settings.max_seconds), family, settings)
        for part in (splits.val, splits.test)
    )
    fitted = f"Fine-tuning a {type(family.model).__name__}. {family.fit(settings, train)}"
    family.freeze(settings.frozen_share)
    return Recipe(
        model=family.model.train(),
        train_data=Examples(train, family, settings, augment=True),
        loss=partial(_loss, family),
        collate=collate,
        val_data=val,
        evaluate=partial(_evaluate, family, normalise),
        test_data=test,
        select_by=settings.select_by,
        lengths=train.lengths,
        preview=partial(_preview, family, val or Examples(train, family, settings), splits.synthetic),
        predict=predict,
        load=load,
        metadata={
            "writes": family.meaning(),
            "spaced": " " in splits.vocabulary.characters,
            "clip_lengths": clip_lengths([frames * FRAME_SECONDS for frames in train.lengths], previous),
            FILES: as_files(*family.parts()),
        },
        left_out=splits.left_out,
        overview=[*splits.overview[:2], fitted, *splits.overview[2:]],
        meaning=("writes",),
        adapt=family.adapt,
        pretrained=True,
        learning_rate=family.learning_rate,
        export=family.export,
    )


def _open(options: Options, previous: Mapping[str, Any] | None) -> Family:
    if previous is not None:
        if FILES not in previous:
            raise InputError("init_from names a run of another recipe, whose weights do not fit this model")
        return open_recorded(previous, None)
    if not options.pretrained:
        raise InputError(f"add recipe.pretrained=NAME: a folder, or a model on the Hugging Face Hub, {EXAMPLES}")
    return open_named(options.pretrained)


def _loss(family: Family, model: Any, batch: Batch) -> Tensor:
    return family.losses(model, batch).mean()


def _evaluate(family: Family, normalise: Callable[[str], str], model: Any, batch: Batch) -> dict[str, Any]:
    losses, heard = family.hear(model, batch)
    return scores(losses, batch["text"], [normalise(text) for text in heard])


def _preview(family: Family, examples: Examples, synthetic: bool, model: Any) -> dict[str, Table]:
    rows = []
    for index in range(0, len(examples), -(-len(examples) // PREVIEWED)):
        with contextlib.suppress(BadAudio):  # which is left for the trainer to report
            batch = collate([examples[index]])
            batch = {key: value if key == "text" else value.to(model.device) for key, value in batch.items()}
            rows.append([batch["text"][0], tidy(family.hear(model, batch)[1][0])])
    return transcripts_table(rows, synthetic)
