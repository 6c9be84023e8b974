"""Makes a snapshot a checkpoint in the agent's memory, from which the ranks start again after a death.

A memory file holds a label, the snapshot's tensors, a few more tensors, and a record like a checkpoint's state.json.
Only the ranks of one job read it, so its format may change freely.
"""

from __future__ import annotations

import json
import logging
import mmap
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import xxhash

from resilient.common.pytree import Packed, from_json, to_json
from resilient.common.storage import CHUNK, optional_write
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import Shard
from resilient.guard.state.snapshots import Snapshot
from resilient.supervision import memory_files
from resilient.supervision.memory_files import LABEL_BYTES, Label, read_label, write_label
from resilient.trainer.checkpoints import validity
from resilient.trainer.checkpoints.blocks import Block, Blocks, Place, Tensors, lay_out, tensors_at
from resilient.trainer.checkpoints.files import Checkpoint
from resilient.trainer.checkpoints.split import Split

log = logging.getLogger("resilient")
SEALED_AT_ONCE = 1 << 24  # bytes; a larger snapshot is sealed beside the next steps
SENT_AT_ONCE = 1 << 26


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


class LastingSnapshots:
    """Owns the labels of this rank's memory files, and the snapshot that it has inherited."""

    def __init__(self, files: Sequence[int], ranks: Ranks, parts: int) -> None:
        """The state is sharded into so many `parts`."""
        self._blocks, self._ranks, self._parts, self._part = Blocks(files), ranks, parts, ranks.rank % parts
        self._sealer = ThreadPoolExecutor(1, "snapshots")
        self._sealing: Future[None] | None = None
        self._inherited: list[mmap.mmap] = []
        self._seals = 0

    # In training. None of this is collective.

    def memory_for(self, live: Tensors, spare: Tensors) -> Tensors | None:
        self._wait()
        return self._blocks.memory_for(live, spare)

    def seal(
        self, held: tuple[Snapshot, Checkpoint] | None, shards: Mapping[str, Shard], attempt: int, started_at: int
    ) -> None:
        """A keeper gives its snapshot, and the checkpoint that it would write from it."""
        self._wait()
        self._seals += 1
        if self._seals > 1:  # by now, every rank has sealed its part of a newer one
            self._inherited = []
        if held is None or (block := self._blocks.block_of(held[0].arriving.tensors)) is None:
            return
        (snapshot, checkpoint), memory = held, block.memory()
        record = {
            "state": checkpoint.state.skeleton, "keys": checkpoint.keys, "kept": checkpoint.kept,
            "trusted": snapshot.trusted, "started_at": started_at,
            "lacking": sorted(checkpoint.state.tensors.keys() - block.places.keys()),
        }  # fmt: skip
        label = Label(attempt, checkpoint.step, self._part, self._parts, [], "")

        def write() -> None:
            with optional_write(f"the snapshot of step {label.step} for a restart"):
                snapshot.wait()
                _write(block, memory, label, record, checkpoint.rest, shards)

        if block.size <= SEALED_AT_ONCE:
            write()
        else:
            self._sealing = self._sealer.submit(write)

    def rewind(self, step: int) -> None:
        """Later ones are no longer this run's history."""
        self._wait()
        for file in self._blocks.files:
            if (label := read_label(file)) and label.step > step:
                write_label(file, None)

    def _wait(self) -> None:
        if sealing := self._sealing:
            self._sealing = None
            sealing.result()

    def close(self) -> None:
        self._blocks.leave()
        self._sealer.shutdown()

    # After a restart

    def recover(self, is_needed: bool) -> Recovered | None:
        """The newest sound one, on the ranks where it `is_needed`. All others are freed. Collective."""
        ranks, labels = self._ranks, {file: read_label(file) for file in self._blocks.files}
        offered = [label for own in ranks.gather([*filter(None, labels.values())]) for label in own]
        for moment in memory_files.complete(offered, self._parts):
            held = {own.part: file for file, own in labels.items() if own and own[:2] == moment}
            sound = {part: file for part, file in held.items() if _is_sound(file)}
            sizes = ranks.gather({part: os.fstat(file).st_size for part, file in sound.items()})
            if len(set().union(*sizes)) == self._parts and self._bring_to_keepers(sound, sizes, is_needed):
                self._keep_only(list(sound.values()))
                return _read(self._inherited[list(sound).index(self._part)], sound[self._part]) if is_needed else None
            if ranks.first:
                log.warning("The snapshot of step %d is damaged; trying the state before it", moment[1])
        self._keep_only([])
        return None

    def _bring_to_keepers(self, sound: dict[int, int], sizes: list[dict[int, int]], is_needed: bool) -> bool:
        """Ranks may have other numbers than before. `sizes` are those of each rank's parts. Adds to `sound`."""
        ranks, lacks = self._ranks, is_needed and self._part not in sound
        for part in sorted({own for own in ranks.gather(self._part if lacks else None) if own is not None}):
            source = next(rank for rank, own in enumerate(sizes) if part in own)
            size, memory = sizes[source][part], None
            if ranks.rank == source:
                memory = mmap.mmap(sound[part], size)
            elif lacks and part == self._part and (made := self._blocks.make(size)):
                sound[part], memory = made
            flat = torch.frombuffer(memory, dtype=torch.uint8) if memory else None
            for start in range(0, size, SENT_AT_ONCE):
                count = min(SENT_AT_ONCE, size - start)
                ranks.broadcast(
                    [torch.empty(count, dtype=torch.uint8) if flat is None else flat[start:][:count]], source
                )
        return all(ranks.gather(not lacks or (self._part in sound and _is_sound(sound[self._part]))))

    def _keep_only(self, files: list[int]) -> None:
        for file in set(self._blocks.files) - set(files):
            os.ftruncate(file, 0)
        self._inherited = [mmap.mmap(file, 0) for file in files]
        for file, memory in zip(files, self._inherited):
            self._blocks.adopt(file, memory)


def _write(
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
    digest = xxhash.xxh3_128()
    for section in sections:
        for start in range(0, len(section), CHUNK):
            digest.update(section[start : start + CHUNK])
    return digest.hexdigest()


def _is_sound(file: int) -> bool:
    """By the checks of a checkpoint's files."""
    with suppress(OSError, ValueError):
        memory = mmap.mmap(file, 0)
        if (label := read_label(file)) and label.checksum == _checksum(_sections(memory, label)):
            checkpoint, lacking, _ = _read(memory, file)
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


def _read(memory: mmap.mmap, file: int) -> Recovered:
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
