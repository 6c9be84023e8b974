"""Writes final/: the weights under the model's own keys, and in the format of its library if it has one."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from resilient.common.storage import publish, write_chunks, write_tensors
from resilient.guard.exceptions import describe
from resilient.guard.state.registry import MODEL
from resilient.recipe import Recipe
from resilient.trainer.checkpoints import frozen
from resilient.trainer.checkpoints.files import Checkpoint, map_tensors

Tensors = dict[str, torch.Tensor]
LIBRARY_CLASSES = (("peft.peft_model", "PeftModel"), ("transformers.modeling_utils", "PreTrainedModel"))
LAST = "last"  # the name of the last weights where a library claims model.safetensors


def write_final(
    run: Path, recipe: Recipe, last: Checkpoint, best: Checkpoint | None, warn: Callable[[str, str], None]
) -> None:
    """Under a hidden name until it is whole. Raises OSError."""
    partial = run / ".final.partial"
    shutil.rmtree(partial, ignore_errors=True)  # of a try that an outage cut short
    try:
        partial.mkdir()
        try:
            by_library = _write_for_library(recipe, best or last, partial)
        except OSError:
            raise
        except Exception as error:
            warn("export", f"The export failed, so final/ holds only state dicts ({describe(error)}).")
            shutil.rmtree(partial)
            partial.mkdir()
            by_library = False
        chosen = {LAST if by_library else "model": last, "ema": last, **({"best": best} if best else {})}
        shared = by_library and last.frozen and (best is None or _equal(last.frozen_tensors(), best.frozen_tensors()))
        left_out = {key: name for key, name in last.keys.items() if shared and name in last.frozen}
        for name, checkpoint in chosen.items():
            _write_once(partial / f"{name}.safetensors", checkpoint.weights(ema=name in ("ema", "best")), left_out)
        if left_out:
            record = {"frozen": frozen.write(last.frozen_tensors(), run), "keys": left_out}
            write_chunks(partial / frozen.RECORD, [json.dumps(record).encode()])
        for path in partial.rglob("*.safetensors"):  # the libraries leave theirs readable by the owner alone
            with suppress(OSError):
                path.chmod(partial.stat().st_mode & 0o666)
        publish(partial, run / "final")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_once(path: Path, weights: Tensors, left_out: Collection[str]) -> None:
    """As a hard link, if a file beside it holds these very weights and the file system has links."""
    needed = {key: tensor for key, tensor in weights.items() if key not in left_out}
    for other in sorted(path.parent.glob("*.safetensors")):
        with suppress(OSError, ValueError):
            if _equal(held := map_tensors(other), weights) or _equal(held, needed):
                path.hardlink_to(other)
                return
    write_tensors(path, needed)


def _equal(ours: Tensors, theirs: Tensors) -> bool:
    return ours.keys() == theirs.keys() and all(
        tensor.dtype == theirs[key].dtype and torch.equal(tensor.cpu(), theirs[key].cpu().to_dense())
        for key, tensor in ours.items()
    )


def _write_for_library(recipe: Recipe, checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether there is one: the recipe exports its model, or that is or holds a library's model that was trained.

    Of several such models, each gets a folder of its name.
    """
    if recipe.export:
        recipe.export(_ema_in_own_types(checkpoint), folder)
        return True
    model = recipe.model
    trained = {key for key, name in checkpoint.keys.items() if f"ema/{name}" in checkpoint.state.tensors}
    trained |= {key for key, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
    found = {prefix: part for prefix, part in _library_models(model) if any(k.startswith(prefix) for k in trained)}
    averaged = _ema_in_own_types(checkpoint) if found else {}
    for prefix, part in found.items():
        weights = {key.removeprefix(prefix): t for key, t in averaged.items() if key.startswith(prefix)}
        place = folder if len(found) == 1 else folder / prefix.rstrip(".")
        part.save_pretrained(str(place), state_dict=weights)  # type: ignore[operator]
    return bool(found)


def _ema_in_own_types(checkpoint: Checkpoint) -> Tensors:
    averaged = checkpoint.weights(ema=True)
    types = {key: checkpoint.state.tensors[MODEL + name].dtype for key, name in checkpoint.keys.items()}
    cast = {id(t): t.to(types.get(key, t.dtype)) for key, t in averaged.items()}  # tied weights must stay one tensor
    return {key: cast[id(t)] for key, t in averaged.items()}


def _library_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, with what their keys start with. A library that is not imported has made none."""
    if any(home in sys.modules and isinstance(module, getattr(sys.modules[home], c)) for home, c in LIBRARY_CLASSES):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _library_models(child, f"{prefix}{name}.")
