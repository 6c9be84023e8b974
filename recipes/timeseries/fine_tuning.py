"""Starting from another run: keeping its settings, and fitting its weights to a new window and new covariates."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from resilient import InputError

from .covariates import Covariates
from .model import Forecaster
from .readers import ReadOptions
from .readers.cells import MissingColumn, column_key
from .series import Collection

log = logging.getLogger(__name__)

# These fix the shapes of the weights. The context and the horizon may change, since only one matrix depends on them.
ARCHITECTURE = ("patch", "width", "layers", "head")


def inherited_settings(
    previous: Mapping[str, Any], asked: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings of the model to train: those that were `asked` for, where the old weights allow them."""
    old = previous.get("model")
    if not isinstance(old, Mapping) or not {*ARCHITECTURE, "context", "horizon"} <= set(old):
        raise InputError("init_from names a run that is not a forecaster's. Name a run of +exp=timeseries.")
    for key in ARCHITECTURE:
        if asked[key] not in (old[key], defaults[key]):
            log.warning(
                "recipe.%s=%s is passed over, since the weights of init_from have %s.", key, asked[key], old[key]
            )
    return {key: old[key] if key in ARCHITECTURE or value is None else value for key, value in asked.items()}


def read_with_inherited(
    read: Callable[[ReadOptions], Collection], options: ReadOptions, old: Covariates
) -> tuple[ReadOptions, Collection]:
    """Read with the old run's covariates too, as far as the table has them and the options give them no other role."""
    named = [*options.covariates, *(options.value_columns or []), *(options.id_columns or [])]
    inherited = {name for name in old.columns if column_key(name) not in map(column_key, named)}
    while True:
        known = sorted([*(options.known_covariates or []), *inherited.intersection(old.known)])
        past = sorted([*(options.past_covariates or []), *inherited.intersection(old.past)])
        extended = replace(options, known_covariates=known, past_covariates=past)
        try:
            found = read(extended)
            return replace(extended, categories=found.categories), found
        except MissingColumn as error:
            if error.column not in inherited:
                raise
            inherited.remove(error.column)
            log.warning("The covariate %r of init_from is dropped, since the data has no such column.", error.column)


def adapt(weights: dict[str, Tensor], model: Forecaster, old: Covariates, new: Covariates) -> dict[str, Tensor]:
    """Whatever the old model lacked starts with no effect, so the new one first forecasts as the old one did."""
    fresh = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    if (shortcut := weights.get("shortcut.weight")) is not None:
        horizon, context = min(len(shortcut), model.horizon), min(shortcut.shape[1], model.context)
        fresh["shortcut.weight"][:horizon, -context:] = shortcut[:horizon, -context:]
        weights["shortcut.weight"] = fresh["shortcut.weight"]
    if not new.inputs:
        return weights
    if not old.inputs:
        return {key: tensor for key, tensor in fresh.items() if key.startswith("covariates.")} | weights

    def keys(covariates: Covariates) -> dict[str, list[Any]]:
        columns = [column_key(name) for name in covariates.columns]
        inputs = [(kind, column_key(name), n) for kind, name, n in covariates.inputs]
        return {"covariates.mean": columns, "covariates.deviation": columns, "covariates.embed.weight": inputs}

    fresh["covariates.embed.weight"].zero_()
    for key, labels in keys(new).items():
        before = {label: n for n, label in enumerate(keys(old)[key])}
        for n, label in enumerate(labels):
            if label in before:
                fresh[key][..., n] = weights[key][..., before[label]]
        weights[key] = fresh[key]
    return weights
