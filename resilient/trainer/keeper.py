"""When checkpoints are written, trusted and pruned. It runs on the first rank, and writes in the background."""

from __future__ import annotations

import logging
import math
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from resilient.errors import InputError
from resilient.guard.snapshots import Snapshot
from resilient.storage import optional_write
from resilient.trainer import checkpoint as files
from resilient.trainer.checkpoint import Checkpoint, Damaged
from resilient.trainer.run_folder import set_aside

log = logging.getLogger("resilient")


class Keeper:
    """A checkpoint reaches the disk once one calm update has followed it, and is trusted after `trust_steps`."""

    def __init__(self, run: Path, keep: int, trust_steps: int) -> None:
        self.run, self.keep, self.trust_steps = run, keep, trust_steps
        self._waiting: tuple[Checkpoint, Snapshot | None, int] | None = None
        self._on_probation: dict[int, int] = {}  # step -> the count of calm updates when it was taken
        self._scores: dict[int, float] = {}
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._jobs: list[Future[None]] = []

    def open(self) -> None:
        """Take stock of what an earlier process left."""
        for leftover in self.run.glob(".*.partial*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for step in files.steps_in(self.run):
            try:
                if (score := files.read_manifest(files.folder_of(self.run, step))["score"]) is not None:
                    self._scores[step] = score
            except Damaged:
                continue
            if not files.is_trusted(files.folder_of(self.run, step)):
                self._on_probation[step] = 0

    def set_aside(self, step: int, word: str) -> None:
        """Out of the run's history, but not deleted."""
        set_aside(files.folder_of(self.run, step), word)
        self._forget(step)

    def _forget(self, step: int) -> None:
        self._scores.pop(step, None)
        self._on_probation.pop(step, None)

    def newest(self, steps: list[int]) -> Checkpoint | None:
        """The first of `steps` that is whole. Damaged ones on the way are named and set aside, if one is."""
        damaged = []
        for step in steps:
            try:
                found = files.read(files.folder_of(self.run, step))
            except Damaged as error:
                log.warning("%s; trying the one before it", error)
                damaged.append(step)
                continue
            for bad in damaged:
                self.set_aside(bad, "damaged")
            return found
        return None

    def resume_point(self) -> Checkpoint | None:
        steps = files.steps_in(self.run)
        if (found := self.newest(steps)) is None and steps:
            raise InputError(f"every checkpoint in {self.run} is damaged; restore one, or use another run_dir")
        return found

    def trusted_before(self, step: int) -> Snapshot | None:
        self.wait()
        steps = [s for s in files.steps_in(self.run) if s < step and files.is_trusted(files.folder_of(self.run, s))]
        found = self.newest(steps)
        return Snapshot(found.step, found.state, trusted=True) if found else None

    @property
    def best_score(self) -> float:
        return min(self._scores.values(), default=math.inf)

    def best(self) -> Checkpoint | None:
        self.wait()
        on_disk = set(files.steps_in(self.run))
        return self.newest(sorted(on_disk & self._scores.keys(), key=lambda step: (self._scores[step], -step)))

    def offer(self, checkpoint: Checkpoint, source: Snapshot | None, calm_updates: int, now: bool = False) -> None:
        """`source` lends its memory to the checkpoint."""
        self._withdraw()
        if source:
            source.lent = True
        if checkpoint.score is None:
            checkpoint.score = self._scores.get(checkpoint.step)
        self._waiting = checkpoint, source, calm_updates
        if now:
            self._submit_waiting()

    def _withdraw(self) -> None:
        if self._waiting and self._waiting[1]:
            self._waiting[1].lent = False
        self._waiting = None

    def _submit_waiting(self) -> None:
        assert self._waiting is not None
        (checkpoint, source, calm_updates), self._waiting = self._waiting, None
        if checkpoint.score is not None:
            self._scores[checkpoint.step] = checkpoint.score
        self._on_probation[checkpoint.step] = calm_updates

        def write() -> None:
            try:
                with optional_write(folder := files.folder_of(self.run, checkpoint.step)):
                    files.write(checkpoint, folder)
            finally:
                if source:
                    source.lent = False

        self._submit(write)
        if checkpoint.trusted:
            self._trust([checkpoint.step])

    def advance(self, calm_updates: int) -> None:
        if self._waiting and calm_updates > self._waiting[2]:
            self._submit_waiting()
        if self._on_probation and (
            earned := [step for step, since in self._on_probation.items() if calm_updates - since >= self.trust_steps]
        ):
            self._trust(earned)

    def trust_all(self) -> None:
        """The weights that followed from them have been probed."""
        self._trust(list(self._on_probation))

    def _trust(self, steps: list[int]) -> None:
        for step in steps:
            del self._on_probation[step]
        scores = dict(self._scores)

        def mark_and_prune() -> None:
            for folder in [files.folder_of(self.run, step) for step in steps]:
                if folder.exists():
                    with optional_write(folder / "trusted"):
                        (folder / "trusted").touch()
            trusted = [s for s in files.steps_in(self.run) if files.is_trusted(files.folder_of(self.run, s))]
            best = min((s for s in trusted if s in scores), key=scores.__getitem__, default=None)
            for step in trusted[self.keep :]:
                if step != best:
                    self._remove(step)
            for step in files.steps_in(self.run, "abandoned-"):
                if trusted and step <= trusted[0]:
                    self._remove(step, "abandoned-")

        self._submit(mark_and_prune)

    def _remove(self, step: int, prefix: str = "") -> None:
        with optional_write(f"the removal of {prefix}checkpoint-{step}"):
            files.remove(files.folder_of(self.run, step, prefix))

    def rewind(self, step: int) -> None:
        """What came after `step` is no longer this run's history. Trusted work stays until the run passes it."""
        if self._waiting and self._waiting[0].step > step:
            self._withdraw()
        self.wait()
        for later in sorted({*files.steps_in(self.run), *self._scores, *self._on_probation}, reverse=True):
            if later <= step:
                break
            if files.is_trusted(folder := files.folder_of(self.run, later)):
                with optional_write(abandoned := files.folder_of(self.run, later, "abandoned-")):
                    files.remove(abandoned)
                    folder.rename(abandoned)
            self._remove(later)
            self._forget(later)

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(self._writer.submit(job))

    def wait(self) -> None:
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.result()

    def close(self) -> None:
        self._writer.shutdown()
