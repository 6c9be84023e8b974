"""`init_from`: a new run that starts from other weights."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from resilient.common.run_folder import read_json, read_recipe, run_of
from resilient.common.text import listed
from resilient.errors import InputError
from resilient.guard.torch_internals.names import COMPILED_MODULE
from resilient.recipe import Recipe
from resilient.trainer.checkpoints import files
from resilient.trainer.checkpoints.export import LAST
from resilient.trainer.checkpoints.weights import Tensors, frozen_of, read_file, read_weights
from resilient.trainer.settings import Settings

log = logging.getLogger("resilient")
WRAPPERS = ("module", COMPILED_MODULE)  # what DDP and torch.compile put before a key
SHOWN = 8  # keys of each kind on the console; the log has all


@dataclass(frozen=True)
class Start:
    """How a run began. recipe.json keeps it, so that a run that goes on has no need of the source."""

    init_from: str | None = None
    previous: dict[str, Any] | None = None  # the source's metadata
    is_new: bool = False  # no checkpoint holds the weights yet, so they are still to be taken from the source

    def recipe(self, build: Callable[..., Recipe]) -> Recipe:
        recipe = build() if self.previous is None else build(self.previous)
        if self.is_new:
            take_weights(recipe, str(self.init_from))
        return recipe

    def record(self) -> dict[str, Any]:
        return {"init_from": self.init_from, "previous": self.previous}


def find_start(settings: Settings, folder: Path) -> Start:
    typed, continued = settings.init_from, folder if files.steps_in(folder) else None
    if continued is None and settings.resume_from_checkpoint not in (None, "latest"):
        continued = run_of(Path(str(settings.resume_from_checkpoint)).expanduser())
    if continued is None:
        if typed is None:
            return Start()
        if not (source := Path(typed).expanduser()).exists():
            raise InputError(f"init_from={typed} does not exist{_advice_for_a_hub_name(typed)}")
        return Start(typed, read_recipe(run_of(source)).get("metadata"), is_new=True)
    record = read_recipe(continued)
    if typed is not None and record.get("init_from") is None:
        raise InputError(
            f"init_from starts a new run, but this command resumes {continued}, which began without it; "
            "use a new run_dir, and no resume_from_checkpoint"
        )
    return Start(record.get("init_from"), record.get("previous"))


def _advice_for_a_hub_name(typed: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", typed) or Path(typed).parent.exists():
        return ""
    return (
        f". It takes a run or a file of weights. For a model on the Hugging Face Hub, use recipe.pretrained={typed} "
        "with +exp=asr_pretrained or +exp=timeseries_pretrained"
    )


def take_weights(recipe: Recipe, typed: str) -> None:
    """Load into the recipe's model what fits, and list the rest."""
    weights: Mapping[str, Any] = _unwrapped(read_source(Path(typed).expanduser()), recipe.model)
    for key, tensor in weights.items():
        if tensor.is_meta:
            raise InputError(f"init_from={typed} is broken: {key} was saved without its values, from the meta device")
    if recipe.adapt:
        weights = recipe.adapt(dict(weights))
    own = {key: t for key, t in recipe.model.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
    fitting = {key: tensor for key, tensor in weights.items() if key in own and tensor.shape == own[key].shape}
    loaded = {id(own[key]) for key in fitting}  # a file holds tied weights once
    misfits = {
        "missing from the source": [key for key in own if key not in weights and id(own[key]) not in loaded],
        "unexpected, since the model has no such key": [key for key in weights if key not in own],
        "of the wrong shape": [
            f"{key} ({list(weights[key].shape)} there, {list(own[key].shape)} here)"
            for key in own
            if key in weights and key not in fitting
        ],
    }
    lines = [f"{len(keys)} {kind}: {listed(keys, SHOWN)}" for kind, keys in misfits.items() if keys]
    if not any(isinstance(own[key], nn.Parameter) for key in fitting):
        raise InputError(f"no weight of init_from={typed} fits the model; {'; '.join(lines)}")
    for key, tensor in fitting.items():
        if (tensor.layout, tensor.is_quantized) != (own[key].layout, own[key].is_quantized):
            raise InputError(f"init_from={typed} holds {key} in another layout than the model, such as a sparse one")
        if isinstance(own[key], nn.Parameter) and tensor.isnan().any():
            raise InputError(f"init_from={typed} is broken: {key} holds NaN")
    recipe.model.load_state_dict(fitting, strict=False)
    log.info("Took %d of the model's %d tensors from %s.", len(loaded), len(set(map(id, own.values()))), typed)
    if lines:
        log.warning("Not loaded:\n  %s", "\n  ".join(lines))
        log.debug("All that was not loaded: %s", misfits)


def read_source(source: Path) -> Tensors:
    if source.name == "model.safetensors" and read_json(source.parent / "manifest.json").get("format") == 2:
        return read_weights(source.parent, "model")  # the file lacks what is sharded or frozen
    if source.is_file():
        is_export = source.stem in ("best", "ema", LAST) and source.parent.name == "final"
        return (frozen_of(source.parent) if is_export else {}) | read_file(source)
    if source.name == "final" and (source / "ema.safetensors").exists():
        return read_weights(source.parent)
    if (source / "model.safetensors").exists() and not (source / "manifest.json").exists():
        return read_file(source / "model.safetensors")
    return read_weights(source)


def _unwrapped(weights: Tensors, model: nn.Module) -> Tensors:
    def bare(key: str) -> str:
        return ".".join(part for part in key.split(".") if part not in WRAPPERS)

    keys = model.state_dict().keys()
    own = {bare(key): key for key in keys}
    return {key if key in keys else own.get(bare(key), key): tensor for key, tensor in weights.items()}
