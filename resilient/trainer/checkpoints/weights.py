"""Reads weights alone, from a run, a checkpoint or a file. Nothing that is read can run code."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import torch

from resilient.common.run_folder import read_json
from resilient.errors import InputError
from resilient.trainer.checkpoints import files, frozen
from resilient.trainer.checkpoints.export import LAST, Tensors

log = logging.getLogger("resilient")
NESTED_UNDER = ("state_dict", "model_state_dict", "model")  # in the files of Lightning and of common training loops


def read_weights(source: Path, which: str | None = None) -> Tensors:
    """From a checkpoint, from a run's final/, or else from its newest whole checkpoint."""
    if (final := source / "final").is_dir():
        name = which or ("best" if (final / "best.safetensors").exists() else "ema")
        if name == "model" and (final / f"{LAST}.safetensors").exists():
            name = LAST
        return frozen_of(final) | read_file(final / f"{name}.safetensors")
    if which == "best":
        raise InputError(f"{source} is no finished run, so it has no best weights; name one of its checkpoints")
    if (source / "manifest.json").exists():
        return files.read(source).weights(ema=which != "model")
    for step in files.steps_in(source):
        try:
            weights = files.read(files.folder_of(source, step)).weights(ema=which != "model")
        except files.Damaged as error:
            log.warning("%s", error)
        else:
            log.warning("%s has not finished; using checkpoint-%d", source, step)
            return weights
    raise InputError(f"{source} holds no weights yet")


def frozen_of(final: Path) -> Tensors:
    """The weights that the files of a final/ leave out."""
    if not (path := final / frozen.RECORD).exists():
        return {}
    record = read_json(path)
    try:
        keys, tensors = record["keys"].items(), files.read_frozen(final, record["frozen"])
        return {key: tensors[name] for key, name in keys}
    except (KeyError, AttributeError, TypeError):
        raise InputError(f"{path} is damaged") from None


def read_file(path: Path) -> Tensors:
    """A safetensors file, or one that `torch.save` wrote."""
    try:
        return files.map_tensors(path)
    except (OSError, ValueError) as error:
        if path.suffix == ".safetensors" or not path.is_file():
            raise InputError(f"{path} is missing or damaged") from error
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many kinds
        raise InputError(
            f"{path} is neither a safetensors file nor a torch file of tensors and plain values; "
            "save the model's state_dict() alone"
        ) from error
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in NESTED_UNDER if isinstance(saved.get(key), Mapping)), saved)
        if tensors := {str(key): value for key, value in saved.items() if isinstance(value, torch.Tensor)}:
            return tensors
    raise InputError(f"{path} holds no state dict, neither at its top nor under {', '.join(NESTED_UNDER)}")
