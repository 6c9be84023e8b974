"""Makes snapshots outlast their process, and finds the one to start again from after a death."""

from __future__ import annotations

import logging
import mmap
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from resilient.common.storage import optional_write
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import Shard
from resilient.guard.state.snapshots import Snapshot
from resilient.supervision import memory_files
from resilient.supervision.memory_files import Label, read_label, write_label
from resilient.trainer.checkpoints import sealed
from resilient.trainer.checkpoints.blocks import Blocks, Tensors
from resilient.trainer.checkpoints.files import Checkpoint
from resilient.trainer.checkpoints.sealed import Recovered

log = logging.getLogger("resilient")
SEALED_AT_ONCE = 1 << 24  # bytes; a larger snapshot is sealed beside the next steps
SENT_AT_ONCE = 1 << 26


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
                sealed.write(block, memory, label, record, checkpoint.rest, shards)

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
            sound = {part: file for part, file in held.items() if sealed.is_sound(file)}
            sizes = ranks.gather({part: os.fstat(file).st_size for part, file in sound.items()})
            if len(set().union(*sizes)) == self._parts and self._bring_to_keepers(sound, sizes, is_needed):
                self._keep_only(list(sound.values()))
                return (
                    sealed.read(self._inherited[list(sound).index(self._part)], sound[self._part])
                    if is_needed
                    else None
                )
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
        return all(ranks.gather(not lacks or (self._part in sound and sealed.is_sound(sound[self._part]))))

    def _keep_only(self, files: list[int]) -> None:
        for file in set(self._blocks.files) - set(files):
            os.ftruncate(file, 0)
        self._inherited = [mmap.mmap(file, 0) for file in files]
        for file, memory in zip(files, self._inherited):
            self._blocks.adopt(file, memory)
