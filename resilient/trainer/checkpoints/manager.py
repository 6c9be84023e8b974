"""Moves a run's state between the ranks and its folder: resume, checkpoint, export. Every method is collective."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

from resilient.common.run_folder import release_room, run_of
from resilient.errors import InputError, TrainingStopped
from resilient.guard.engine import Engine
from resilient.guard.events import Failure
from resilient.guard.parallel.shards import is_sharded
from resilient.guard.recovery.quarantine import read_entries
from resilient.guard.state.snapshots import Snapshot, SnapshotStore
from resilient.recipe import Recipe
from resilient.trainer.checkpoints import contents, fallback_disk, files, frozen
from resilient.trainer.checkpoints.export import write_final
from resilient.trainer.checkpoints.files import Checkpoint
from resilient.trainer.checkpoints.lasting import LastingSnapshots
from resilient.trainer.checkpoints.resuming import ResumeSource, changes_of_meaning, meaning_of
from resilient.trainer.checkpoints.sealed import Recovered
from resilient.trainer.checkpoints.store import CheckpointStore
from resilient.trainer.checkpoints.writers import Writers
from resilient.trainer.data.rewinding import Rewinder
from resilient.trainer.data.stream import Stream
from resilient.trainer.folder_outages import Patience
from resilient.trainer.settings import Job
from resilient.trainer.stopping import Stopping

log = logging.getLogger("resilient")
WAIT_AFTER_SIGNAL_S = 20.0  # schedulers and torchrun commonly kill 30 s after their SIGTERM


class CheckpointManager:
    """Owns the checkpoint store, and what the trainer saves beside the engine's state."""

    def __init__(
        self, job: Job, recipe: Recipe, engine: Engine, stream: Stream, metrics: dict[str, float], stopping: Stopping,
        grouping: list[list[str]] | None, signalled: Callable[[], bool], memory_files: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.folder, self.engine, self.stream, self.metrics = job.folder, engine, stream, metrics
        self.rewinder = Rewinder(engine, stream)
        self.ranks, runner = engine.ranks, job.settings.runner
        self._recipe, self._stopping, self._selection = recipe, stopping, stopping.selection
        trust, sharded = engine.state.trust, engine.state.weights.sharded
        self.is_writer = self.ranks.first or sharded
        patience = Patience(job.folder, job.settings.recovery.outage_timeout_s, signalled)
        self._writers = Writers(self.ranks, runner.shard_size, patience) if sharded else Writers(patience=patience)
        self.store = CheckpointStore(job.folder, runner.keep_checkpoints, trust, self._selection.sign, self._writers)
        asked = job.settings.resume_from_checkpoint
        self._origin = None if asked in (None, "latest") else ResumeSource(str(asked))
        self._origin_record: dict[str, Any] = {"origin": None}
        self._signalled, options = signalled, job.settings.recovery
        self._wait_s, self._waited_s = min(options.disk_wait_s, options.slow_timeout_s), 0.0
        self._holds_live_tensors = False  # the last checkpoint, if there was no room for a snapshot
        self.disk_full = False  # whether that stopped the run
        self._batch = {"ranks": stream.parts, "samples": stream.stride * runner.gradient_accumulation_steps}
        self._meaning, self._grouping = meaning_of(recipe), grouping
        self._trusted, self._saved = True, False  # of the state that the run starts from
        self._lasting = LastingSnapshots(memory_files, self.ranks, runner.shards(self.ranks.size))
        self._snapshots: SnapshotStore | None = None  # if they outlast the process
        if all(self.ranks.gather(bool(memory_files))):
            has_second_node = not sharded and runner.num_processes < self.ranks.size
            spare_holder = runner.num_processes if has_second_node else None
            self._snapshots = engine.keep_snapshots_in(self._lasting.memory_for, spare_holder)
        self._started_at, self._sealed = 0, (0, 0)  # the latter is a step and a count of rollbacks

    def resume(self, last_attempt: int) -> None:
        """Load the snapshot or the checkpoint to go on from, if there is one, and what the run has learnt since."""
        engine, ranks, step = self.engine, self.ranks, 0
        recovered = self._lasting.recover(is_needed=self.is_writer)
        checkpoint, own = self._find(recovered) if self.is_writer else (None, False)
        self._origin_record = ranks.share(self._origin_record)
        selection = ranks.share(checkpoint.kept["selection"] if checkpoint else None)
        self._selection.settle(selection)
        self._selection.load_state_dict(selection or {})
        if refusal := ranks.share(checkpoint and self._refusal(checkpoint, own)):
            raise InputError(refusal)
        if (trusted := ranks.share(checkpoint.trusted if checkpoint else None)) is not None:
            kept, step = contents.load(engine, checkpoint), engine.state.step
            self.stream.load_state_dict(kept["stream"], engine.state.counters.rollbacks)
            self.metrics.update(kept["metrics"])
            on_disk = ranks.share(bool(checkpoint and checkpoint.folder))
            self._trusted, self._saved = trusted, ranks.share(own) and on_disk
            log.info("Resuming at step %d%s.", step, "" if on_disk else ", from a snapshot")
            if (before := kept["batch"]) != self._batch:
                log.warning(
                    f"It was saved on {before['ranks']} ranks and goes on with {ranks.size}: "
                    f"the global batch changes from {before['samples']} to {self._batch['samples']} samples."
                )
        if ranks.first:
            for later in [other for other in files.steps_in(self.folder) if other > step]:
                self.store.set_aside(later, "replaced")
        if self.is_writer:
            engine.hooks.checkpoint_before = self._trusted_before
        entries, attempt = ranks.share(
            (read_entries(self.folder / "quarantine.tsv") if ranks.first else [], last_attempt)
        )
        engine.state.counters = engine.state.counters.resumed(attempt)
        self._started_at, self._sealed = step, (step, engine.state.counters.rollbacks)
        if stale := self.stream.quarantine.adopt(entries, self.stream.size):
            log.warning("%d quarantined samples are no longer at their index, and were let go", stale)

    def _trusted_before(self, step: int) -> Snapshot | None:
        if (found := self.store.trusted_before(step)) is None:
            return None
        self.rewinder.note_checkpoint(found.step, found.kept["stream"])
        parts = contents.own_parts(self.engine.state, found)
        return Snapshot(found.step, parts, self.store.trust.probation(passed=True))

    def _refusal(self, checkpoint: Checkpoint, own: bool) -> str | None:
        """Why the run must not go on from `checkpoint`."""
        source = self.folder if own or self._origin is None else self._origin.path
        fine_tune = f"To train its weights anew, use init_from={source}, with a new run_dir"
        fine_tune += "" if own else " and no resume_from_checkpoint"
        if changed := changes_of_meaning(self._meaning, checkpoint.kept["meaning"], run_of(source)):
            listed = "; ".join(changed[:5])
            return f"{source} cannot be resumed, since its weights would change meaning: {listed}. {fine_tune}"
        if checkpoint.kept["grouping"] != self._grouping:
            return f"{source} cannot be resumed, since parameter_groups now makes other groups. {fine_tune}"
        ranks, place = checkpoint.kept.get("batch", self._batch)["ranks"], checkpoint.kept.get("stream")
        if place and ranks != self.ranks.size and not self.stream.fits_any_ranks(place):
            return (
                f"{source} cannot be resumed on {self.ranks.size} rank{'s' * (self.ranks.size > 1)}, since its "
                f"train_data is sharded over {ranks}, and samples would be lost or repeated. Set "
                f"runner.num_processes and runner.num_nodes to give {ranks} in all. {fine_tune}"
            )
        # Such a run may have ended for lack of room, with only its export left to do.
        same_run = self.folder in (source, source.parent) or source.parent.name.startswith(files.ELSEWHERE_PREFIX)
        if self._stopping.is_over(checkpoint.step) and not same_run:
            why = self._stopping.early_reason(checkpoint.step) or f"This run ends at step {self._stopping.last_step}."
            return (
                f"{source} is at step {checkpoint.step}, with no step left to make. {why} {fine_tune}; "
                "to go on where it was, raise the steps, epochs or patience"
            )
        return None

    def _find(self, recovered: Recovered | None) -> tuple[Checkpoint | None, bool]:
        """The state to go on from, and whether it is the run's own. The disk is read only if a snapshot needs it."""
        self.store.open()
        newest = self._writers.share(max(files.steps_in(self.folder), default=0))
        is_enough = recovered and not recovered.lacking and recovered.checkpoint.step >= newest
        checkpoint, own = (None, True) if is_enough else self._find_on_disk()
        if recovered and (completed := recovered.completed_by(checkpoint)):
            self._origin_record = {key: value for key, value in completed.kept.items() if key.startswith("origin")}
            return completed, True
        return checkpoint, own

    def _find_on_disk(self) -> tuple[Checkpoint | None, bool]:
        """The run's newest checkpoint, unless `resume_from_checkpoint` names one that it has not yet started from."""
        self._mend_frozen()
        own, origin = self.store.resume_point(), self._origin
        if origin is None or origin.path == self.folder:
            self._origin_record = origin.record(None) if origin else self._origin_record
            return own, True
        if own and self._writers.share(origin.was_used(self.folder, own.kept)):
            if str(origin.path) != own.kept["origin"]:
                log.warning(
                    "This run started from %s, which resume_from_checkpoint is taken to mean, so it goes on from its "
                    "own checkpoint. To start again from there, use a new run_dir.",
                    own.kept["origin"],
                )
            self._origin_record = origin.record(own.kept["origin_weights"])
            return own, True
        checkpoint, weights = origin.read(self.folder, self._writers)
        self._origin_record = origin.record(weights)
        return checkpoint, False

    def _mend_frozen(self) -> None:
        """If the file of frozen weights is lost or damaged, the recipe may have just built the very same ones."""
        weights, rank = self.engine.state.weights, self.ranks.rank
        unmoved = weights.frozen()
        parts = {name: unmoved.pop(name) for name in list(unmoved) if is_sharded(weights.parameters[name])}
        own = [files.folder_of(self.folder, step) for step in files.steps_in(self.folder)]
        for folder in own[:1] + (self._origin.folders()[:1] if self._origin else []):
            with suppress(InputError, OSError):
                manifest = files.read_manifest(folder)
                entries = [(manifest, unmoved)] if self.ranks.first else []
                entries += [(shard, parts) for shard in manifest.get("shards", [])[rank : rank + 1]]
                for entry, tensors in entries:
                    digest = entry.get("frozen")
                    if digest and not frozen.find(digest, [folder.resolve().parent, self.folder]):
                        frozen.write(tensors, self.folder, only_as=digest)

    def begin(self, newly_scored: bool) -> None:
        """Make the starting state the first one to go back to, in memory and on disk."""
        self.engine.start(self._trusted)
        if not self._saved or newly_scored:
            self.save(self._selection.scores.get(self._started_at), now=True, trusted=self._trusted)

    def save(self, score: float | None = None, now: bool = False, trusted: bool = False) -> Checkpoint | None:
        """The checkpoint, on the writers. Unless `now`, it is written after the next healthy update."""
        if self.is_writer:
            self.store.wait()  # one write at a time bounds the memory that is lent
        own, source = self._trainers_own(), self.engine.snapshot()
        if not self.is_writer:
            return None
        checkpoint = replace(contents.capture(self.engine, source, own), score=score, trusted=trusted)
        self.store.offer(checkpoint, source, now or source is None)
        self._holds_live_tensors = source is None
        if self._holds_live_tensors:
            self.store.wait()
        return checkpoint

    def _trainers_own(self) -> dict[str, Any]:
        own: dict[str, Any] = {"stream": self.stream.state_dict(), "batch": self._batch, **self._origin_record}
        own |= {"metrics": dict(self.metrics), "selection": self._selection.state_dict()}
        return own | {"meaning": self._meaning, "grouping": self._grouping}

    def seal_snapshot(self) -> bool:
        """Once all that is due at a step is done. Whether it has a snapshot, from which a restart can now begin."""
        state = self.engine.state
        if self._snapshots is None or (now := (state.step, state.counters.rollbacks)) == self._sealed:
            return False
        if now[1] != self._sealed[1]:
            self._lasting.rewind(state.step)
        self._sealed = now
        if not self.rewinder.has_snapshot(state.step):
            return False
        own, snapshot = self._trainers_own(), next((s for s in self._snapshots.held if s.step == state.step), None)
        held = (snapshot, contents.capture(self.engine, snapshot, own)) if snapshot else None
        self._lasting.seal(
            held, state.shards() if state.weights.sharded else {}, state.counters.attempt, self._started_at
        )
        return True

    def close(self) -> None:
        """Not collective."""
        self._lasting.close()
        self.store.close()

    def save_at_end(self, score: float | None) -> Checkpoint | None:
        """The checkpoint, on the writers. If it cannot be written, there may still be room for `export`."""
        checkpoint = self.save(score, now=True, trusted=True)
        unwritten = self._ensure_written(checkpoint)
        sharded = self.engine.state.weights.sharded
        if sharded and unwritten:  # the shards come together only on disk
            self._stop(f"the last checkpoint could not be written ({unwritten})")
        if checkpoint and (sharded or self._holds_live_tensors):  # the test may load the best weights into live ones
            folder = files.folder_of(self.folder, checkpoint.step)
            return deepcopy(checkpoint) if unwritten else self._writers.read(folder)
        return checkpoint

    def save_after_signal(self) -> None:
        if reason := self._ensure_written(self.save(now=True)):
            self._stop(f"the run was interrupted, and the checkpoint could not be written ({reason})")

    def save_after_stop(self) -> None:
        state = self.engine.state
        if self.is_writer:
            self.store.wait()
        if state.rewound_to == state.step and not self.disk_full and not self.engine.is_damaged():
            state.counters = state.counters.refilled()
            self._ensure_written(self.save(now=True, trusted=True))

    def export(self, last: Checkpoint | None, best: Checkpoint | None) -> None:
        def write(checkpoint: Checkpoint) -> None:
            write_final(self.folder, self._recipe, checkpoint, best, self.engine.events.warn)

        if self.is_writer:
            self.store.wait()
        if reason := self._retry("final/", last if self.ranks.first else None, write):
            self._stop(f"final/ could not be written ({reason})")
        if self.ranks.first:
            with suppress(OSError):
                fallback_disk.bring_back(self.folder)

    def _ensure_written(self, checkpoint: Checkpoint | None) -> str | None:
        return self._retry(f"checkpoint-{self.engine.state.step}", checkpoint, self.store.ensure_written)

    def _retry(self, name: str, checkpoint: Checkpoint | None, write: Callable[[Checkpoint], None]) -> str | None:
        """Write where there is a checkpoint, until it works or the time is used up. The reason, if it never worked."""
        announced = False
        while True:
            started, reason = time.monotonic(), None
            try:
                if checkpoint:
                    write(checkpoint)
            except OSError as error:
                reason = error.strerror or str(error)
            states = self.ranks.gather((reason, self._waited_s, self._signalled()))
            reason, waited_s, _ = states[0]
            limit_s = min(self._wait_s, WAIT_AFTER_SIGNAL_S) if any(state[2] for state in states) else self._wait_s
            if reason is None or waited_s >= limit_s:
                return reason
            if not announced:
                announced = True
                log.warning(
                    f"{name} cannot be written ({reason}). "
                    f"Waiting up to {limit_s - waited_s:.0f} s for room in {self.folder}."
                )
            time.sleep(min(limit_s - waited_s, 0.25 + waited_s / 10, 5))
            self._waited_s += time.monotonic() - started

    def _stop(self, text: str) -> NoReturn:
        self.disk_full, remedy = True, None
        if self.ranks.first:
            release_room(self.folder)
            if self.store.unlinked:
                remedy = f"Make room, and go on with resume_from_checkpoint={self.store.unlinked}"
            else:
                newest = max(self.store.steps(), default=0)
                remedy = f"Make room, and run the same command again: it goes on from step {newest}."
        raise TrainingStopped(
            self.engine.events.announce("stop", Failure("disk", text), str(self.ranks.share(remedy))).message
        )
