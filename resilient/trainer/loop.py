"""The training loop of one rank."""

from __future__ import annotations

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from resilient.errors import InputError, TrainingStopped
from resilient.guard import rng
from resilient.guard.events import Event
from resilient.guard.experiments import describe
from resilient.guard.guard import Report
from resilient.guard.history import Fault
from resilient.storage import RowLog, publish, write_tensors
from resilient.trainer import assembly
from resilient.trainer import checkpoint as files
from resilient.trainer.bad_data import BadData, ReadTrouble
from resilient.trainer.checkpoint import Checkpoint
from resilient.trainer.console import Progress, format_metrics
from resilient.trainer.keeper import Keeper
from resilient.trainer.loading import is_iterable, sample_namer, to_device
from resilient.trainer.media import write_media
from resilient.trainer.quarantine import Quarantine, read_entries
from resilient.trainer.settings import Job
from resilient.trainer.stream import IterableStream, Stream
from resilient.trainer.tracking import Tracker
from resilient.trainer.validation import Scores, Validator, evaluating
from resilient.trainer.watchdog import Watchdog

log = logging.getLogger("resilient")
INTERRUPT = "interrupt"


class Trainer:
    def __init__(self, job: Job, world_size: int, watchdog: Watchdog, tracker: Tracker) -> None:
        self.job, self.runner, self.watchdog, self.tracker = job, job.settings.runner, watchdog, tracker
        self.recipe, self.guard = recipe, guard = assembly.assemble(job, world_size)
        self.parts, self.ranks = guard.parts, guard.parts.ranks
        watchdog.ranks, first = self.ranks, self.ranks.first
        quarantine = Quarantine(job.folder / "quarantine.tsv" if first else None, sample_namer(recipe.train_data))
        kind = IterableStream if is_iterable(recipe.train_data) else Stream
        self.stream = kind(recipe, job.settings, self.ranks, quarantine, self.parts.passes.smallest)
        self.validator = Validator(recipe, job.settings, self.ranks, self.parts.precision)
        self.keeper = Keeper(job.folder, self.runner.keep_checkpoints, job.settings.recovery.trust_steps)
        self.rows = RowLog(job.folder / "metrics.jsonl") if first else None
        self.metrics: dict[str, float] = {}
        self.best_step: int | None = None
        self.interrupted = False
        self._resume()
        self.bad_data = BadData(guard, self.stream, job.settings.recovery.max_bad_share)
        self.progress = Progress(self.step, self.runner.max_train_steps, shown=first)

    @property
    def step(self) -> int:
        return self.parts.clock.step

    def run(self) -> tuple[str, str | None]:
        """The status, and the reason if the run ended early."""
        try:
            self.guard.begin(self._trusted)
            self._save(now=True, trusted=self._trusted, unless_on_disk=True)
            self.bad_data.enforce_limit(0)
            while True:
                while self.step < self.runner.max_train_steps and not self.interrupted:
                    self._attend(self._attempt())
                with self._slowly():
                    if self.interrupted:
                        self.guard.verify()
                        self._settle()
                        self._save(now=True)
                        return "interrupted", "A signal arrived. Run the same command again to go on."
                    if self.guard.verify() and self._finish():
                        return "finished", None
                    self._settle()
        except TrainingStopped as stop:
            with self._slowly():
                self._settle(rewound=True)
                if self.guard.history.rewound_to == self.step:
                    books = self.parts.books  # whoever resumes has changed something, and gets a full budget
                    books.ledger = replace(books.ledger, failed=0, skips=0, escalation=0, lr_scale=1.0)
                    self._save(now=True, trusted=True, unless_on_disk=True)
            return "stopped", str(stop)

    def _attempt(self) -> Report:
        started, samples = time.perf_counter(), 0
        if self.watchdog.signal:
            self.guard.announce(INTERRUPT)
        step = self.step
        self.watchdog.slow |= self.stream.must_start_workers
        for _ in range(self.runner.gradient_accumulation_steps):
            batch, loaded = self.stream.next()
            self.bad_data.note(loaded)
            report = self.guard.step(self._loss, batch)
            samples += self.stream.stride
        self.watchdog.slow = False  # the first step may compile, or wait for loader workers
        for news in self.guard.take_news():
            if isinstance(news, ReadTrouble):
                self.bad_data.explain(news, step)
            self.interrupted |= news == INTERRUPT
        self._record(report, {"train/samples_per_second": samples / (time.perf_counter() - started)})
        return report

    def _loss(self, _: Any, batch: Any) -> Any:
        """Moves the batch inside the guard, where running out of memory is survived."""
        return self.recipe.loss(self.recipe.model, to_device(batch, self.ranks.device))

    def _record(self, report: Report, more: dict[str, float]) -> None:
        self._row = {
            "attempt": report.attempt,
            "step": report.step,
            "applied": report.applied,
            **report.metrics(),
            **more,
        }
        if report.loss is not None:
            self.metrics["train/loss"] = report.loss
        if self.rows:
            self.rows.append(self._row)
            self.tracker.row(self._row)
            self.progress.show(report.step, report.loss)

    def _attend(self, report: Report) -> None:
        """All that follows an attempt: its consequences, then validation and a checkpoint if they are due."""
        rewound = self._settle(report.events)
        self.bad_data.enforce_limit(self.parts.left_out)
        if self.ranks.first:
            self.keeper.advance(self.guard.history.snapshots.calm_updates)
        if not report.applied or rewound or self.interrupted or self.step >= self.runner.max_train_steps:
            return
        validate = self.recipe.val_data is not None and self.step % self.runner.validation_steps == 0
        save = self.step % self.runner.checkpointing_steps == 0
        if validate or save:
            with self._slowly():
                if self.guard.history.check():
                    score = self._validate().means().get(self.recipe.select_by) if validate else None
                    if save or self.ranks.share(score is not None and score < self.keeper.best_score):
                        self._save(score)
                self._settle()

    def _settle(self, events: tuple[Event, ...] = (), rewound: bool = False) -> bool:
        """Pass events on, and follow a rollback; whether there was one."""
        if events := events + self.parts.journal.drain():
            self.bad_data.take_in(events)
            for event in events:
                self.tracker.event(event)
        rollbacks = self.parts.books.ledger.rollbacks
        if rewound := rewound or rollbacks != self.stream.rollbacks:
            self.stream.reseed(rollbacks)
            self.metrics = {}
            with self._slowly():
                if self.ranks.first:
                    self.keeper.rewind(self.step)
        return rewound

    @contextmanager
    def _slowly(self) -> Iterator[None]:
        """Work that may rightly take long. The ranks leave it together."""
        before, self.watchdog.slow = self.watchdog.slow, True
        yield
        self.ranks.gather(None)
        self.watchdog.slow = before

    def _evaluate(self, dataset: Any, prefix: str) -> Scores:
        with self.guard.ema_weights():
            scores = self.validator.run(dataset, lambda: bool(self.watchdog.signal))
        if not scores.complete:
            self.interrupted = True
            return Scores(complete=False)
        if scores.left_out:
            index, reason = scores.left_out[0]
            name = sample_namer(dataset)(index)
            log.warning("%d %s samples were left out, first %s: %s", len(scores.left_out), prefix, name, reason)
        if scores.broken:
            scores.sums = {}
        metrics = {f"{prefix}/{name}": value for name, value in scores.means().items()}
        metrics.update({f"{prefix}/left_out": len(scores.left_out)} if scores.left_out else {})
        self.metrics = {
            name: value for name, value in self.metrics.items() if not name.startswith(f"{prefix}/")
        } | metrics
        log.info("step %d: %s", self.step, format_metrics(metrics))
        if self.ranks.first:
            row = {"attempt": self.parts.attempt, "step": self.step, **metrics}
            RowLog(self.job.folder / "validation.jsonl").append(row)
            self.tracker.row(row)
        return scores

    def _validate(self) -> Scores:
        scores = self._evaluate(self.recipe.val_data, "val")
        if scores.sums and self.recipe.select_by not in scores.sums and self.recipe.select_by != "loss":
            raise InputError(f"select_by={self.recipe.select_by} is not among the metrics {', '.join(scores.sums)}")
        self._preview()
        return scores

    def _preview(self) -> None:
        if not self.ranks.first or self.interrupted:
            return
        media: Any = {}
        if self.recipe.preview:
            rng.seed(self.job.settings.seed, self.ranks.device)
            try:
                with self.guard.ema_weights(), evaluating(self.recipe.model):
                    media = dict(self.recipe.preview(self.recipe.model))
                write_media(self.job.folder, self.step, media)
            except Exception as error:
                log.warning("the recipe's preview failed (%s); training goes on", describe(error), exc_info=True)
        self.tracker.media(self.parts.attempt, media)

    def _save(
        self, score: float | None = None, now: bool = False, trusted: bool = False, unless_on_disk: bool = False
    ) -> Checkpoint | None:
        if self.ranks.first:
            self.keeper.wait()  # one write at a time bounds the memory that is lent
        if unless_on_disk and self.ranks.share(self._on_disk()):
            return None
        origin = assembly.origin_of(self.job)
        own = {
            "stream": self.stream.state_dict(),
            "batch": assembly.batch_layout(self.job, self.ranks.size),
            "origin": origin and str(origin),
            "metrics": dict(self.metrics),
        }
        if (taken := self.guard.checkpoint(own)) is None:
            return None
        checkpoint, source = replace(taken[0], score=score, trusted=trusted), taken[1]
        self.keeper.offer(checkpoint, source, self.guard.history.snapshots.calm_updates, now or source is None)
        if source is None:  # it holds live tensors
            self.keeper.wait()
        return checkpoint

    def _on_disk(self) -> bool:
        return files.folder_of(self.job.folder, self.step).exists() and not self._new_origin

    def _resume(self) -> None:
        job, ranks, books = self.job, self.ranks, self.parts.books
        checkpoint = assembly.find_checkpoint(job, self.keeper) if ranks.first else None
        found = ranks.share(checkpoint and checkpoint.trusted)
        self._trusted, self._new_origin = found is not False, False
        if found is not None:
            kept = self.guard.resume(checkpoint)
            self.stream.load_state_dict(kept["stream"])
            self.metrics, origin = kept["metrics"], assembly.origin_of(job)
            self._new_origin = origin is not None and kept["origin"] != str(origin)
            before, now = kept["batch"], assembly.batch_layout(job, ranks.size)
            log.info("Resuming at step %d.", self.step)
            if before != now:
                log.warning(
                    "It was saved on %d ranks and goes on with %d: the global batch changes from %d to %d samples.",
                    before["ranks"], now["ranks"], before["samples"], now["samples"],
                )  # fmt: skip
        entries, attempt = [], 0
        if self.rows:
            for step in files.steps_in(job.folder):
                if step > self.step:
                    self.keeper.set_aside(step, "replaced")
            assembly.describe_recipe(self.recipe, job.folder)
            entries, attempt = read_entries(job.folder / "quarantine.tsv"), self.rows.last.get("attempt", 0)
            self.guard.history.snapshots.archive = self.keeper.trusted_before
        entries, attempt = ranks.share((entries, attempt))
        books.ledger = replace(books.ledger, attempt=max(attempt, books.ledger.attempt))
        self.parts.attempt, self.stream.rollbacks = books.ledger.attempt, books.ledger.rollbacks
        if stale := self.stream.quarantine.adopt(entries, self.stream.size):
            log.warning("%d quarantined samples are no longer at their index, and were let go", stale)

    def _finish(self) -> bool:
        """Validate, test and export the probed weights; False if a signal came first."""
        score = None
        if self.recipe.val_data is None:
            self._preview()
        else:
            scores = self._validate()
            if scores.broken:
                text = f"validation fails on {len(scores.left_out)} of {len(scores.left_out) + scores.counted} samples"
                advice = "Check val_data, and the model in eval mode."
                self.guard.history.stop(
                    Fault("validation", f"{text} ({scores.left_out[0][1]})"), "it may be broken", advice
                )
            score = scores.means().get(self.recipe.select_by)
        if self.interrupted:
            return False
        last, best = self._save(score, now=True, trusted=True), None
        if last:
            self.keeper.trust_all()
            best = self.keeper.best()
        self.best_step = self.ranks.share(best.step if best else None)
        if self.recipe.test_data is not None:
            self._test(best, last)
        if self.interrupted:
            return False
        if failure := self.ranks.share(self._export(last, best) if last else None):
            event = self.guard.history.report(
                "stop",
                Fault("disk", f"final/ could not be written ({failure})"),
                "Make room and run the same command again.",
            )
            raise TrainingStopped(event.message)
        return True

    def _test(self, best: Checkpoint | None, last: Checkpoint | None) -> None:
        swap = self.best_step not in (None, self.step)
        if swap:
            self.parts.rewound.restore(best.state if best else None)
        self._evaluate(self.recipe.test_data, "test")
        if swap:
            self.parts.rewound.restore(last.state if last else None)

    def _export(self, last: Checkpoint, best: Checkpoint | None) -> str | None:
        final, partial = self.job.folder / "final", self.job.folder / ".final.partial"
        try:
            partial.mkdir()
            write_tensors(partial / "model.safetensors", last.weights())
            write_tensors(partial / "ema.safetensors", last.weights(ema=True))
            if best:
                write_tensors(partial / "best.safetensors", best.weights(ema=True))
            files.remove(final)
            publish(partial, final)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            return error.strerror or str(error)
        return None

    def close(self) -> None:
        self.progress.close()
        self.keeper.close()
