"""Checks what a run recorded, before a model is built from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_args

from torch import Tensor

from resilient import InputError
from resilient.common.schema import ANYTHING, TEXT, mismatch, whole_number

from . import chronos
from .covariates import CALENDAR, Covariates
from .readers import ReadOptions
from .recipe import check_model
from .series import Unit
from .task import LIMITS, check_sizes

_MODEL = {"context", "horizon", "patch", "width", "layers", "dropout", "head"}
_WINDOW = {key: whole_number(1, LIMITS[key]) for key in ("context", "horizon")}
_NAMES = {ANYTHING: [TEXT]}


def check(metadata: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    covariates = _check_covariates(metadata.get("covariates") or {})
    if "chronos" in metadata:
        _check_chronos(metadata, covariates)
    else:
        _check_own_model(metadata, covariates, weights)
    reading = metadata.get("reading")
    if not isinstance(reading, Mapping) or not reading.keys() <= ReadOptions.__dataclass_fields__.keys():
        raise InputError("its reading options are not those of this recipe")
    if mismatch(reading.get("categories") or {}, _NAMES):
        raise InputError("its categories are not lists of names")
    if mismatch(metadata.get("columns") or {}, _NAMES):
        raise InputError("its columns are not lists of names")
    options = ReadOptions(**reading)
    if any(
        (reading.get(key) or []) != (getattr(options, key) or []) for key in ("known_covariates", "past_covariates")
    ):
        raise InputError("its covariates are not lists of names")
    match metadata.get("frequency"):
        case [unit, int(count)] if unit in get_args(Unit) and 0 < count < 2**62:
            return
    raise InputError("its frequency is not a unit and a count")


def _check_covariates(saved: Any) -> Covariates:
    if mismatch(saved, _NAMES) or not saved.keys() <= {"known", "past", "calendar"}:
        raise InputError("its covariates are not lists of names")
    covariates = Covariates(**saved)
    if not CALENDAR.keys() >= set(covariates.calendar):
        raise InputError(f"its calendar features are not among {', '.join(CALENDAR)}")
    return covariates


def _check_chronos(metadata: Mapping[str, Any], covariates: Covariates) -> None:
    if problem := mismatch(metadata, {"chronos": chronos.config_form, "window": _WINDOW}):
        raise InputError(problem)
    chronos.check_window(metadata["chronos"], metadata["window"], covariates)


def _check_own_model(metadata: Mapping[str, Any], covariates: Covariates, weights: Mapping[str, Tensor]) -> None:
    model = metadata.get("model")
    if not isinstance(model, Mapping) or model.keys() != _MODEL:
        raise InputError("it describes a run that is not a forecaster's. Name a run of +exp=timeseries.")
    check_sizes(**{key: model[key] or 0 for key in ("context", "horizon", "patch")})
    check_model(model["head"], model["width"], model["layers"], model["dropout"])
    # This keeps the memory that building takes in proportion to the file of weights.
    least = model["width"] * (model["layers"] * model["width"] + model["patch"]) + model["context"] * model["horizon"]
    if least > 2**20 + sum(tensor.numel() for tensor in weights.values()):
        raise InputError("it describes a model that is far larger than the run's weights")
    sizes = {
        "embed.weight": len(covariates.inputs),
        "mean": len(covariates.columns),
        "deviation": len(covariates.columns),
    }
    for name, size in sizes.items() if covariates.inputs else ():
        if f"covariates.{name}" not in weights or weights[f"covariates.{name}"].shape[-1:] != (size,):
            raise InputError("its covariates are not those of the run's weights")
