"""What a task hands to the trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from resilient.common.schema import require, whole_number
from resilient.errors import InputError

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    from torch import nn


@dataclass(frozen=True)
class Image:
    """A picture, as the bytes of a PNG file."""

    png: bytes
    caption: str = ""


@dataclass(frozen=True)
class Audio:
    """A mono waveform in [-1, 1], of shape (samples,)."""

    samples: np.ndarray
    sample_rate: int
    caption: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of text or numbers."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass
class Recipe:
    """A model, its data and its loss. Every rank builds its own, after the same seed has been set.

    Attributes:
        model: A module. A dict of modules becomes an `nn.ModuleDict`.
        train_data: A map-style or iterable dataset. With a method `sample_name(index) -> str`, messages and the
            quarantine list use those names.
        loss: `loss(model, batch)` gives a scalar, or a dict of scalars holding "loss". It may be called again
            on any subset of a batch's samples, and under autocast. Of a dict of such functions, each runs in
            turn on the same batch, and trains the part of the model that has its name.
        collate: Turns a list of samples into a batch. By default, torch's `default_collate`.
        evaluate: `evaluate(model, batch)` gives a dict of metrics for one validation or test batch, in eval mode
            and without gradients. A scalar is a mean over the batch's samples; a pair `(total, count)` is
            summed over the set and then divided. By default, `loss`.
        test_data: Evaluated once, at the end, with the weights that validated best.
        select_by: The validation metric that picks the best weights.
        higher_is_better: The direction of `select_by`. A well-known name, such as "accuracy" or "wer", needs none.
            For any other, lower is taken to be better, with a warning.
        lengths: The length of each training sample. When given, a batch holds samples of similar length.
        preview: `preview(model)` gives named pictures, audio and tables. It runs on the first rank at each
            validation, in eval mode and without gradients.
        predict: A module-level function `predict(weights, metadata, source, out, **options)` for
            `resilient.predict`: a state dict, the `metadata` below, two paths, and the command's `key=value` pairs.
        metadata: JSON values that `predict` needs to rebuild the model without the training data.
        left_out: `(name, reason)` for each sample that was refused while the data was read.
        load: A module-level function `load(weights, metadata)`. What it returns is what `resilient.load` returns.
        overview: Lines that show what was read. `resilient.check` prints them all, and training the first three.
        meaning: The keys of `metadata` that say what the weights mean, such as an alphabet. A run does not resume
            if one of them has changed.
        adapt: `adapt(weights)` fits the state dict that `init_from` names to this model, such as by adding rows for
            new letters. A recipe's function that has a parameter `previous` is given that run's `metadata`.
        results: `results(model)` gives named tables, which become `NAME.csv` in the run folder. It runs on the first
            rank at the end, with the weights that validated best, in eval mode and without gradients.
        optimizer: `optimizer(model)` gives an optimizer, a list of them, or for named losses a dict of either. It
            replaces the config's optimizer and rate; the config's schedule scales its rates.
        every: For a named loss, the steps from one of its updates to the next. By default, 1.
        state: Objects with `state_dict()` and `load_state_dict()`, such as a teacher, that are saved and rolled back
            with the model.
        after_update: `after_update(model, step)` is called on every rank after each step, without gradients.
        pretrained: The model has been trained before. It is then validated and tested before the first step, and
            its starting weights stay the best until a validation beats them.
        learning_rate: The rate to use if `runner.learning_rate` is null, for a recipe whose models need different ones.
        export: `export(weights, folder)` writes the best weights, a state dict, into `final/` in the format of the
            model's library. It runs on the first rank. By default, transformers and PEFT models save themselves.
    """

    model: nn.Module
    train_data: Any
    loss: Any
    collate: Callable[[list[Any]], Any] | None = None
    val_data: Any = None
    evaluate: Callable[[Any, Any], Mapping[str, Any]] | None = None
    _: KW_ONLY
    test_data: Any = None
    select_by: str = "loss"
    higher_is_better: bool | None = None
    lengths: Sequence[int] | None = None
    preview: Callable[[Any], Mapping[str, Image | Audio | Table]] | None = None
    predict: Callable[..., None] | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    left_out: Sequence[tuple[str, str]] = ()
    load: Callable[..., Any] | None = None
    overview: Sequence[str] = ()
    meaning: Sequence[str] = ()
    adapt: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    results: Callable[[Any], Mapping[str, Table]] | None = None
    optimizer: Callable[[Any], Any] | None = None
    every: Mapping[str, int] = field(default_factory=dict)
    state: Mapping[str, Any] = field(default_factory=dict)
    after_update: Callable[[Any, int], None] | None = None
    pretrained: bool = False
    learning_rate: float | None = None
    export: Callable[[dict[str, Any], Path], None] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.model, Mapping):
            from torch import nn

            self.model = nn.ModuleDict(self.model)
        if self.optimizer is not None and not callable(self.optimizer):
            raise InputError("the recipe's optimizer must be a function that is given the model and makes one")
        names = list(self.loss) if isinstance(self.loss, Mapping) else []
        for name, steps in self.every.items():
            if name not in names:
                raise InputError(f"the recipe's every names {name}, and its losses are {', '.join(names) or 'unnamed'}")
            require(steps, whole_number(1), f"the recipe's every[{name!r}]")
        if isinstance(self.loss, Mapping) and not any(self.every.get(name, 1) == 1 for name in names):
            raise InputError("at least one of the recipe's losses must run at every step")
