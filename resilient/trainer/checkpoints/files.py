"""The checkpoint format. Nothing in it is pickled.

model.safetensors   the model's `state_dict()`
state.safetensors   every other tensor: optimizer, EMA, buffers that the state dict leaves out
state.json          the nest that those tensors stood in, and all plain values
manifest.json       the format version, the step, the validation score, a checksum of each file and of itself
trusted             an empty file, added once healthy steps have followed

Format 2 leaves the frozen weights out. Its manifest has the checksum of the file in the run's frozen/ that holds them.
A checkpoint with none to leave out is written in format 1.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file

from resilient.errors import InputError
from resilient.guard.state.registry import MODEL
from resilient.packing import Packed, from_json, to_json
from resilient.storage import checksum, publish, write_chunks, write_tensors
from resilient.trainer.checkpoints import frozen

FORMAT = 2
ELSEWHERE_PREFIX = "resilient-checkpoint-"  # of the folder on another disk that holds one checkpoint


class Damaged(InputError):
    """A checkpoint is incomplete, or does not match its checksums."""


@dataclass
class Checkpoint:
    step: int
    state: Packed  # what a rollback rewinds, with frozen weights too
    keys: dict[str, str]  # from a key of the model's state dict to its tensor's name
    rest: dict[str, torch.Tensor]  # entries of the state dict that belong to no shared tensor
    kept: dict[str, Any]  # what a rollback keeps
    score: float | None = None
    trusted: bool = False
    frozen: frozenset[str] = frozenset()  # the names of the model's tensors that are written apart

    def frozen_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.state.tensors[MODEL + name] for name in self.frozen}

    def weights(self, ema: bool = False) -> dict[str, torch.Tensor]:
        """Keyed like the model's own `state_dict()`."""
        tensors = self.state.tensors
        raw = {key: tensors[MODEL + name] for key, name in self.keys.items()}
        averaged = {key: tensors[f"ema/{name}"] for key, name in self.keys.items() if ema and f"ema/{name}" in tensors}
        return {**raw, **averaged, **self.rest}


def folder_of(run: Path, step: int, prefix: str = "") -> Path:
    return run / f"{prefix}checkpoint-{step}"


def steps_in(run: Path, prefix: str = "") -> list[int]:
    """Newest first."""
    names = [path.name.removeprefix(f"{prefix}checkpoint-") for path in run.glob(f"{prefix}checkpoint-*")]
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def _sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    body = {key: value for key, value in manifest.items() if key != "checksum"}
    return {**body, "checksum": xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())}


def write(checkpoint: Checkpoint, folder: Path) -> None:
    """Under a hidden name until every byte is on disk."""
    exported = {MODEL + name for name in (*checkpoint.keys.values(), *checkpoint.frozen)}
    weights = {key: t for key, t in checkpoint.weights().items() if checkpoint.keys.get(key) not in checkpoint.frozen}
    others = {name: tensor for name, tensor in checkpoint.state.tensors.items() if name not in exported}
    record = {"state": checkpoint.state.skeleton, "keys": checkpoint.keys, "kept": checkpoint.kept}
    partial = folder.with_name(f".{folder.name}.partial")
    replaced = folder.with_name(f".{folder.name}.partial-replaced")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        files = {
            "state.json": write_chunks(partial / "state.json", [json.dumps(to_json(record)).encode()]),
            "model.safetensors": write_tensors(partial / "model.safetensors", weights),
            "state.safetensors": write_tensors(partial / "state.safetensors", others),
        }
        manifest: dict[str, Any] = {"format": 1, "step": checkpoint.step, "score": checkpoint.score, "files": files}
        if checkpoint.frozen:
            manifest |= {"format": 2, "frozen": frozen.write(checkpoint.frozen_tensors(), folder.parent)}
        write_chunks(partial / "manifest.json", [json.dumps(_sealed(manifest), indent=1).encode()])
        if checkpoint.trusted or is_trusted(folder):
            (partial / "trusted").touch()
        if folder.exists():
            folder.rename(replaced)
        publish(partial, folder)
    finally:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
        delete(partial)
        delete(replaced)


def lies_elsewhere(folder: Path) -> bool:
    return folder.is_symlink() and folder.readlink().parent.name.startswith(ELSEWHERE_PREFIX)


def delete(folder: Path) -> None:
    """A link is followed only if the run made it."""
    if lies_elsewhere(folder):
        shutil.rmtree(folder.readlink().parent, ignore_errors=True)
    if folder.is_symlink() or folder.is_file():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def remove(folder: Path) -> None:
    """Renamed first, so that a kill leaves no half of a checkpoint under a real name."""
    doomed = folder.with_name(f".{folder.name}.partial-removal")
    delete(doomed)
    if folder.exists():
        delete(folder.rename(doomed))


def is_trusted(folder: Path) -> bool:
    return (folder / "trusted").exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        raise Damaged(f"{folder} is damaged: manifest.json cannot be read ({type(error).__name__})") from error
    if not isinstance(manifest, dict) or manifest != _sealed(manifest):
        raise Damaged(f"{folder} is damaged: manifest.json does not match its checksum")
    if manifest["format"] > FORMAT:
        raise InputError(f"{folder} has checkpoint format {manifest['format']}; upgrade resilient to read it")
    return manifest


def read(folder: Path, other_run: Path | None = None) -> Checkpoint:
    """`other_run` may hold the same frozen weights."""
    manifest = read_manifest(folder)
    for name in ("state.json", "model.safetensors", "state.safetensors"):
        if not (folder / name).is_file() or checksum(folder / name) != manifest["files"][name]:
            raise Damaged(f"{folder} is damaged: {name} is missing or does not match its checksum")
    record = from_json(json.loads((folder / "state.json").read_bytes()))
    weights, keys = load_file(folder / "model.safetensors"), record["keys"]
    apart = read_frozen(folder, manifest["frozen"], [other_run] if other_run else []) if "frozen" in manifest else {}
    own = {name: weights[key] for key, name in keys.items() if name not in apart}
    tensors = {MODEL + name: tensor for name, tensor in (own | apart).items()} | load_file(folder / "state.safetensors")
    rest = {key: tensor for key, tensor in weights.items() if key not in keys}
    state = Packed(record["state"], tensors)
    return Checkpoint(
        manifest["step"], state, keys, rest, record["kept"], manifest["score"], is_trusted(folder), frozenset(apart)
    )


def read_frozen(folder: Path, digest: object, other_runs: Sequence[Path] = ()) -> dict[str, torch.Tensor]:
    """Those that a checkpoint or a final/ names. The folder may be a link."""
    if (path := frozen.find(digest, [folder.resolve().parent, folder.absolute().parent, *other_runs])) is None:
        raise Damaged(
            f"{folder} is damaged: its frozen weights, {frozen.FOLDER}/{digest}.safetensors beside it, are missing or "
            "do not match their checksum"
        )
    return load_file(path)
