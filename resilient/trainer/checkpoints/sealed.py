"""A sealed snapshot, which is a checkpoint in one of the agent's memory files.

The file holds a label, the snapshot's tensors, a few more tensors, and a record like a checkpoint's state.json.
Only the processes of one job read it, so this format may change freely.
"""

from __future__ import annotations

import json
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from resilient.common import run_folder
from resilient.common.pytree import Packed, from_json, to_json
from resilient.common.storage import CHUNK, checksum_of, optional_write
from resilient.errors import InputError
from resilient.guard.parallel.shards import Shard
from resilient.guard.state.registry import MODEL
from resilient.supervision import memory_files
from resilient.supervision.memory_files import LABEL_BYTES, Label, read_label, write_label
from resilient.trainer.checkpoints import files, validity
from resilient.trainer.checkpoints.blocks import Block, Place, Tensors, lay_out, tensors_at
from resilient.trainer.checkpoints.files import Checkpoint
from resilient.trainer.checkpoints.split import Split, whole

OWN = 1  # among the parts of a sharded tensor, as it is read


class Recovered(NamedTuple):
    checkpoint: Checkpoint
    lacking: list[str]  # the frozen weights, which no snapshot holds
    started_at: int  # the step at which its process began; they have not changed since

    def completed_by(self, saved: Checkpoint | None) -> Checkpoint | None:
        """None if that checkpoint is newer, or cannot give what this one lacks."""
        own = self.checkpoint
        if saved and saved.step > own.step:
            return None
        if not self.lacking:
            return own
        if not saved or saved.step < self.started_at or not saved.state.tensors.keys() >= set(self.lacking):
            return None
        tensors = own.state.tensors | {name: saved.state.tensors[name] for name in self.lacking}
        return replace(own, state=Packed(own.state.skeleton, tensors))


def write(
    block: Block, memory: Any, label: Label, record: dict[str, Any], rest: Tensors, shards: Mapping[str, Shard]
) -> None:
    places, size = lay_out(rest, start=0)
    more = bytearray(size + 1)
    for name, tensor in tensors_at(more, places).items():
        tensor.copy_(rest[name].to_dense())
    parts = {name: own for name, own in shards.items() if name in block.places}
    text = json.dumps([to_json(record), block.places, places, parts]).encode()
    write_label(block.file, None)
    with open(block.file, "wb", closefd=False) as file:
        file.seek(block.size)
        file.write(more + text)
    with memoryview(memory) as tensors:
        checksum = _checksum([tensors[LABEL_BYTES:], more, text])
    write_label(block.file, label._replace(sizes=[block.size - LABEL_BYTES, len(more), len(text)], checksum=checksum))


def _checksum(sections: list[Any]) -> str:
    return checksum_of(own[start : start + CHUNK] for own in sections for start in range(0, len(own), CHUNK))


def is_sound(file: int) -> bool:
    """By the checks of a checkpoint's files."""
    with suppress(OSError, ValueError):
        memory = mmap.mmap(file, 0)
        if (label := read_label(file)) and label.checksum == _checksum(_sections(memory, label)):
            checkpoint, lacking, _ = read(memory, file)
            named = Packed(
                checkpoint.state.skeleton, dict.fromkeys([*lacking, *checkpoint.state.tensors], torch.empty(0))
            )
            return not validity.wrong_contents(named, checkpoint.keys, checkpoint.kept, label.step)
    return False


def _sections(memory: mmap.mmap, label: Label) -> list[memoryview]:
    sections, start = [], LABEL_BYTES
    for size in label.sizes:
        sections.append(memoryview(memory)[start : start + size])
        start += size
    return sections


def read(memory: mmap.mmap, file: int) -> Recovered:
    label = read_label(file)
    assert label is not None
    _, more, text = _sections(memory, label)
    spelled, places, of_the_rest, shards = json.loads(bytes(text))
    record = from_json(spelled)
    tensors: dict[str, Any] = tensors_at(memory, {name: Place(*own) for name, own in places.items()})
    tensors |= {name: _as_a_part(tensors[name], Shard(*own)) for name, own in shards.items()}
    rest = tensors_at(bytearray(more), {name: Place(*own) for name, own in of_the_rest.items()})
    state = Packed(record["state"], tensors)
    checkpoint = Checkpoint(label.step, state, record["keys"], rest, record["kept"], trusted=record["trusted"])
    return Recovered(checkpoint, record["lacking"], record["started_at"])


def _as_a_part(tensor: torch.Tensor, shard: Shard) -> Split:
    """The other ranks' parts are never read here, and only give the whole its shape."""

    def absent(length: int) -> torch.Tensor:
        return tensor.new_zeros(()).expand(*shard.shape[: shard.dim], length, *shard.shape[shard.dim + 1 :])

    return Split(shard.dim, [absent(shard.start), tensor, absent(shard.shape[shard.dim] - shard.start - shard.length)])


def save_newest(memory: Sequence[int], run: Path) -> None:
    """As a checkpoint, if this agent has all its parts. For a job that ends when its ranks can no longer save."""
    labels = {file: label for file in memory if (label := read_label(file))}
    newest = max(labels.values(), default=None)
    on_disk = files.steps_in(run)[:1]
    for moment in memory_files.complete(list(labels.values()), newest.parts) if newest else ():
        if on_disk and moment[1] <= on_disk[0]:
            return
        held = {label.part: file for file, label in labels.items() if label[:2] == moment}
        if all(map(is_sound, held.values())):
            parts = [read(mmap.mmap(held[part], 0), held[part]) for part in sorted(held)]
            with suppress(InputError), optional_write(f"checkpoint-{moment[1]}"), run_folder.lock(run, "rank"):
                _save(parts, run)
            return


def _save(parts: list[Recovered], run: Path) -> None:
    first, newest = parts[0].checkpoint, max(files.steps_in(run), default=-1)
    if newest >= first.step:  # another node has been quicker
        return
    saved = files.read(files.folder_of(run, newest)) if parts[0].lacking and newest >= 0 else None
    if (checkpoint := parts[0].completed_by(saved)) is None:
        return
    tensors: dict[str, Any] = {name: whole(checkpoint.state.tensors[name]) for name in parts[0].lacking}
    splits = [own.checkpoint.splits() for own in parts]
    tensors |= {name: Split(one.dim, [own[name].parts[OWN] for own in splits]) for name, one in splits[0].items()}
    state = Packed(checkpoint.state.skeleton, checkpoint.state.tensors | tensors)
    frozen = frozenset(name for name in (saved.frozen if saved else ()) if MODEL + name in parts[0].lacking)
    files.write(replace(checkpoint, state=state, frozen=frozen), files.folder_of(run, checkpoint.step))
