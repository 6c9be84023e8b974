"""Frozen weights, which a run writes once: frozen/CHECKSUM.safetensors. Checkpoints and final/ name that checksum."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from resilient.run_folder import read_json
from resilient.storage import checksum, checksum_of_tensors, publish, write_tensors

FOLDER = "frozen"
RECORD = "frozen.json"  # in final/
WORTH_SHARING = 0.1  # of the model's bytes; with less, a checkpoint that stands alone is worth more
CHECKSUM = re.compile("[0-9a-f]{32}")


def worth_sharing(frozen: Mapping[str, torch.Tensor], model: Mapping[str, torch.Tensor]) -> bool:
    def size(tensors: Mapping[str, torch.Tensor]) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())

    return size(frozen) > WORTH_SHARING * size(model)


def find(digest: object, runs: Iterable[Path]) -> Path | None:
    """The file with that checksum, if one of the runs has it whole."""
    if not isinstance(digest, str) or not CHECKSUM.fullmatch(digest):
        return None
    paths = dict.fromkeys(_path(run.resolve(), digest) for run in runs)
    return next((path for path in paths if path.is_file() and checksum(path) == digest), None)


def write(tensors: Mapping[str, torch.Tensor], run: Path, only_as: str | None = None) -> str:
    """Their checksum. They are written unless the run has them already, or their checksum is not `only_as`."""
    ordered = dict(sorted(tensors.items()))
    digest = checksum_of_tensors(ordered)
    if only_as not in (None, digest) or find(digest, [run]):
        return digest
    partial = run / ".frozen.partial"
    try:
        (run / FOLDER).mkdir(exist_ok=True)
        digest = write_tensors(partial, ordered)
        publish(partial, _path(run, digest))
    finally:
        partial.unlink(missing_ok=True)
    return digest


def prune(run: Path) -> None:
    """Remove the files that nothing names any more, as after a layer has been unfrozen."""
    if not (paths := list((run / FOLDER).glob("*.safetensors"))):
        return
    records = [read_json(path) for name in ("manifest.json", RECORD) for path in run.glob(f"*/{name}")]
    named = [record.get("frozen") for record in records]
    for path in paths:
        if all(records) and CHECKSUM.fullmatch(path.stem) and path.stem not in named:
            with suppress(OSError):
                path.unlink()


def _path(run: Path, digest: str) -> Path:
    return run / FOLDER / f"{digest}.safetensors"
