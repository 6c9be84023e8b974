"""When checkpoints are written, trusted and pruned. They are written in the background."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from resilient.common.ownership import holds_checkpoint
from resilient.common.pytree import Packed
from resilient.common.run_folder import set_aside
from resilient.common.storage import optional_write
from resilient.errors import InputError
from resilient.guard.state.snapshots import Snapshot
from resilient.guard.state.trust import Probation, Trust
from resilient.trainer.checkpoints import fallback_disk, files, frozen
from resilient.trainer.checkpoints.files import Checkpoint, Damaged
from resilient.trainer.checkpoints.writers import Writers

log = logging.getLogger("resilient")


class _Offer(NamedTuple):
    checkpoint: Checkpoint
    source: Snapshot | None
    probation: Probation


def _without_ema(state: Packed) -> Packed:
    """Before the first update it equals the weights, from which a missing one is started."""
    tensors = {name: tensor for name, tensor in state.tensors.items() if not name.startswith("ema/")}
    return Packed({**state.skeleton, "ema": {}}, tensors)


class CheckpointStore:
    """Owns the run's checkpoint folders. One is written after one healthy update, and trusted as a snapshot is.

    Each of the `writers` has a store, and they call the same methods in the same order. The first tends the folders.
    """

    def __init__(self, run: Path, keep: int, trust: Trust, sign: float = 1.0, writers: Writers | None = None) -> None:
        """The best score is the lowest, once multiplied by `sign`."""
        self.run, self.keep, self.trust, self._sign = run, keep, trust, sign
        self.writers = writers or Writers()
        self.longest_save_s = 0.0
        self._waiting: _Offer | None = None
        self._on_probation: dict[int, Probation] = {}  # by step
        self._scores: dict[int, float] = {}
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._jobs: list[Future[None]] = []
        self.unlinked: Path | None = None  # a checkpoint on another disk, to which the run folder has no link yet

    def open(self) -> None:
        """Take stock of what an earlier process left."""
        self.writers.on_first(self._take_stock)

    def _take_stock(self) -> None:
        files.clear_leftovers(self.run)
        fallback_disk.bring_back(self.run)
        for step in files.steps_in(self.run):
            try:
                if (score := files.read_manifest(files.folder_of(self.run, step))["score"]) is not None:
                    self._scores[step] = score
            except Damaged:
                continue
            if not files.is_trusted(files.folder_of(self.run, step)):
                self._on_probation[step] = self.trust.probation()

    def steps(self) -> list[int]:
        """Of the checkpoints on disk, newest first. It waits for a run folder that is away. Not collective."""
        return self.writers.patiently(partial(files.steps_in, self.run))

    def _trusted_steps(self) -> list[int]:
        return [step for step in files.steps_in(self.run) if files.is_trusted(files.folder_of(self.run, step))]

    def set_aside(self, step: int, word: str) -> None:
        """Out of the run's history, but not deleted."""
        if self.writers.first:
            set_aside(files.folder_of(self.run, step), word)
        self._forget(step)

    def _forget(self, step: int) -> None:
        self._scores.pop(step, None)
        self._on_probation.pop(step, None)

    def newest(self, steps: list[int]) -> Checkpoint | None:
        """The first of `steps` that is whole. Damaged ones on the way are named and set aside, if one is."""
        damaged = []
        for step in self.writers.share(steps):
            try:
                found = self.writers.read(files.folder_of(self.run, step))
            except Damaged as error:
                log.warning("%s; trying the one before it", error)
                damaged.append(step)
                continue
            for bad in damaged:
                self.set_aside(bad, "damaged")
            return found
        return None

    def resume_point(self) -> Checkpoint | None:
        steps, started = files.steps_in(self.run), time.monotonic()
        if (found := self.newest(steps)) is None and self.writers.share(steps):
            raise InputError(f"every checkpoint in {self.run} is damaged; restore one, or use another run_dir")
        self.longest_save_s = time.monotonic() - started  # the best guess until one has been written
        return found

    def trusted_before(self, step: int) -> Checkpoint | None:
        self.wait()
        return self.newest([earlier for earlier in self.writers.patiently(self._trusted_steps) if earlier < step])

    def beats_all(self, score: float) -> bool:
        return all(self._sign * score < self._sign * other for other in self._scores.values())

    def best(self) -> Checkpoint | None:
        self.wait()
        on_disk = set(self.steps())
        return self.newest([step for step in self._best_first() if step in on_disk])

    def _best_first(self) -> list[int]:
        """Of equal scores the later wins, but the starting weights have to be beaten."""
        return sorted(self._scores, key=lambda step: (self._sign * self._scores[step], step > 0, -step))

    def offer(self, checkpoint: Checkpoint, source: Snapshot | None, now: bool = False) -> None:
        """`source` lends its memory to the checkpoint."""
        self._withdraw()
        if source:
            source.lent = True
        if checkpoint.score is None:
            checkpoint.score = self._scores.get(checkpoint.step)
        if checkpoint.step == 0:
            checkpoint.state = _without_ema(checkpoint.state)
        self._waiting = _Offer(checkpoint, source, self.trust.probation())
        if now:
            self._submit_waiting()

    def _withdraw(self) -> None:
        if self._waiting and self._waiting.source:
            self._waiting.source.lent = False
        self._waiting = None

    def _submit_waiting(self) -> None:
        assert self._waiting is not None
        (checkpoint, source, probation), self._waiting = self._waiting, None
        if checkpoint.score is not None:
            self._scores[checkpoint.step] = checkpoint.score
        self._on_probation[checkpoint.step] = probation
        write_own_part = self.writers.writing(checkpoint, folder := files.folder_of(self.run, checkpoint.step))

        def write() -> None:
            started = time.monotonic()
            try:
                if source:
                    source.wait()
                with optional_write(folder):
                    write_own_part()
            finally:
                self.longest_save_s = max(self.longest_save_s, time.monotonic() - started)
                if source:
                    source.lent = False

        self._submit(write)
        if checkpoint.trusted:
            self._trust([checkpoint.step])

    def ensure_written(self, checkpoint: Checkpoint) -> None:
        """For the last checkpoint of a process, after `offer`. Raises OSError if the run folder does not lead to it."""
        self.wait()
        folder = files.folder_of(self.run, checkpoint.step)
        if self.writers.on_first(lambda: folder.exists() and holds_checkpoint(folder)):
            return
        if self.unlinked is None:
            try:
                self.writers.write_now(checkpoint, folder)
                return
            except OSError:
                if (target := fallback_disk.write(checkpoint, self.writers)) is None:
                    raise
            self.unlinked = target
            log.warning("%s was saved in %s instead", folder.name, target.parent)
        self.writers.on_first(partial(fallback_disk.link, folder, self.unlinked))
        self.unlinked = None

    def advance(self) -> None:
        """Call it after each attempt."""
        if self._waiting and self._waiting.probation.healthy_updates:
            self._submit_waiting()
        if earned := [step for step, probation in self._on_probation.items() if probation.passed]:
            self._trust(earned)

    def trust_all(self) -> None:
        """The weights that followed from them have been probed."""
        self._trust(list(self._on_probation))

    def _trust(self, steps: list[int]) -> None:
        for step in steps:
            del self._on_probation[step]
        ranking = self._best_first()
        write_follows = self._waiting is not None  # another rank's frozen file may then be there before its manifest

        @optional_write(f"which checkpoints in {self.run} are trusted")
        def mark_and_prune() -> None:
            for folder in [files.folder_of(self.run, step) for step in steps]:
                if holds_checkpoint(folder):
                    with optional_write(folder / "trusted"):
                        (folder / "trusted").touch()
            trusted = self._trusted_steps()
            best = next((step for step in ranking if step in trusted), None)
            at_home = [s for s in trusted if not files.lies_elsewhere(files.folder_of(self.run, s))]
            for step in at_home[self.keep :]:
                if step != best:
                    self._remove(step)
            for step in files.steps_in(self.run, "abandoned-"):
                if trusted and step <= trusted[0]:
                    self._remove(step, "abandoned-")
            if not write_follows:
                frozen.prune(self.run)

        if self.writers.first:
            self._submit(mark_and_prune)

    def _remove(self, step: int, prefix: str = "") -> None:
        with optional_write(f"the removal of {prefix}checkpoint-{step}"):
            files.remove(files.folder_of(self.run, step, prefix))

    def rewind(self, step: int) -> None:
        """What came after `step` is no longer this run's history. Trusted work stays until the run passes it."""
        if self._waiting and self._waiting.checkpoint.step > step:
            self._withdraw()
        self.wait()
        for later in sorted({*self.steps(), *self._scores, *self._on_probation}, reverse=True):
            if later <= step:
                break
            if self.writers.first:
                self.writers.patiently(partial(self._abandon, later))
            self._forget(later)

    def _abandon(self, step: int) -> None:
        if files.is_users_link(folder := files.folder_of(self.run, step)):
            with optional_write(folder):
                set_aside(folder, "abandoned")
        elif files.is_trusted(folder):
            with optional_write(abandoned := files.folder_of(self.run, step, "abandoned-")):
                files.remove(abandoned)
                folder.rename(abandoned)
        self._remove(step)

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(self._writer.submit(job))

    def wait(self) -> None:
        jobs, self._jobs = self._jobs, []
        self.writers.first_last(lambda: [job.result() for job in jobs])

    def close(self) -> None:
        """Not collective."""
        self.writers.close()
        self._writer.shutdown()
