"""The training loop of one rank."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from resilient.errors import TrainingStopped
from resilient.guard.events import Event
from resilient.guard.guard import Report
from resilient.guard.history import Fault
from resilient.storage import RowLog
from resilient.trainer import assembly
from resilient.trainer.bad_data import BadData, ReadTrouble
from resilient.trainer.console import Progress
from resilient.trainer.evaluation import Evaluation
from resilient.trainer.loading import is_iterable, sample_namer, to_device
from resilient.trainer.quarantine import Quarantine
from resilient.trainer.saving import Saver
from resilient.trainer.settings import Job
from resilient.trainer.stream import IterableStream, Stream
from resilient.trainer.tracking import Tracker
from resilient.trainer.watchdog import Watchdog

INTERRUPT = "interrupt"


class Trainer:
    def __init__(self, job: Job, world_size: int, watchdog: Watchdog, tracker: Tracker) -> None:
        self.runner, self.watchdog, self.tracker = job.settings.runner, watchdog, tracker
        self.recipe, self.guard = recipe, guard = assembly.assemble(job, world_size)
        self.parts, self.ranks = guard.parts, guard.parts.ranks
        watchdog.ranks, first = self.ranks, self.ranks.first
        self.metrics: dict[str, float] = {}  # the latest of each, for the summary
        self.best_step: int | None = None
        self.interrupted = False
        self.in_hand: list[int] = []  # the samples of the window under way
        quarantine = Quarantine(job.folder / "quarantine.tsv" if first else None, sample_namer(recipe.train_data))
        kind = IterableStream if is_iterable(recipe.train_data) else Stream
        self.stream = kind(recipe, job.settings, self.ranks, quarantine, self.parts.passes.smallest)
        self.evaluation = Evaluation(job, recipe, guard, tracker, self.metrics, lambda: bool(watchdog.signal))
        self.rows = RowLog(job.folder / "metrics.jsonl") if first else None
        self.saver = Saver(job, guard, self.stream, self.metrics)
        self.saver.resume(self.rows.last.get("attempt", 0) if self.rows else 0)
        if first:
            assembly.describe_recipe(recipe, job.folder)
        self.bad_data = BadData(guard, self.stream, job.settings.recovery.max_bad_share)
        self.progress = Progress(self.step, self.runner.max_train_steps, shown=first)

    @property
    def step(self) -> int:
        return self.parts.clock.step

    def run(self) -> tuple[str, str | None]:
        """The status, and the reason if the run ended early."""
        try:
            self.saver.begin()
            self.bad_data.enforce_limit(0)
            while True:
                while self.step < self.runner.max_train_steps and not self.interrupted:
                    self._attend(self._attempt())
                with self._slowly():
                    sound = self.guard.verify()
                    self._settle()
                    if self.interrupted:
                        self.saver.save(now=True)
                        return "interrupted", "A signal arrived. Run the same command again to go on."
                    if sound and self._finish():
                        return "finished", None
        except TrainingStopped as stop:
            with self._slowly():
                self._settle(rewound=True)
                self.saver.save_after_stop()
            return "stopped", str(stop)

    def _attempt(self) -> Report:
        started, step, window = time.perf_counter(), self.step, self.runner.gradient_accumulation_steps
        if self.watchdog.signal:
            self.guard.announce(INTERRUPT)
        self.watchdog.slow |= self.stream.must_start_workers
        for _ in range(window):
            batch, loaded = self.stream.next()
            self.in_hand += loaded.indices
            self.bad_data.note(loaded)
            report = self.guard.step(self._loss, batch)
        self.in_hand = []
        self.watchdog.slow = False  # only now, since the first step may compile
        for news in self.guard.take_news():
            if isinstance(news, ReadTrouble):
                self.bad_data.explain(news, step)
            self.interrupted |= news == INTERRUPT
        if report.loss is not None:
            self.metrics["train/loss"] = report.loss
        if self.rows:
            row = {"attempt": report.attempt, "step": report.step, "applied": report.applied, **report.metrics()}
            row["train/samples_per_second"] = window * self.stream.stride / (time.perf_counter() - started)
            self.rows.append(row)
            self.tracker.row(row)
            self.progress.show(report.step, report.loss)
        return report

    def _loss(self, _: Any, batch: Any) -> Any:
        """Moves the batch inside the guard, where running out of memory is survived."""
        return self.recipe.loss(self.recipe.model, to_device(batch, self.ranks.device))

    def _attend(self, report: Report) -> None:
        """All that follows an attempt: its consequences, then validation and a checkpoint if they are due."""
        rewound, keeper = self._settle(report.events), self.saver.keeper
        self.bad_data.enforce_limit(self.parts.left_out)
        if self.ranks.first:
            keeper.advance(self.guard.history.snapshots.calm_updates)
        if not report.applied or rewound or self.interrupted or self.step >= self.runner.max_train_steps:
            return
        validate = self.step % self.runner.validation_steps == 0
        save = self.step % self.runner.checkpointing_steps == 0
        if validate or save:
            with self._slowly():
                if self.guard.history.check():
                    score = self.evaluation.validate().means().get(self.recipe.select_by) if validate else None
                    if save or self.ranks.share(score is not None and score < keeper.best_score):
                        self.saver.save(score)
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
            self.metrics.clear()
            with self._slowly():
                if self.ranks.first:
                    self.saver.keeper.rewind(self.step)
        return rewound

    @contextmanager
    def _slowly(self) -> Iterator[None]:
        """Work that may rightly take long. The ranks leave it together."""
        before, self.watchdog.slow = self.watchdog.slow, True
        yield
        self.ranks.gather(None)
        self.watchdog.slow = before

    def _finish(self) -> bool:
        """Validate, test and export the probed weights; False if a signal came first."""
        scores = self.evaluation.validate()
        if scores.broken:
            failed, (_, why) = len(scores.left_out), scores.left_out[0]
            fault = Fault("validation", f"validation fails on {failed} of {failed + scores.counted} samples ({why})")
            self.guard.history.stop(fault, "the model may be broken", "Check val_data, and the model in eval mode.")
        self.interrupted = not scores.complete
        if self.interrupted:
            return False
        last, best = self.saver.save(scores.means().get(self.recipe.select_by), now=True, trusted=True), None
        if last:
            self.saver.keeper.trust_all()
            best = self.saver.keeper.best()
        self.best_step = self.ranks.share(best.step if best else None)
        if self.recipe.test_data is not None:
            if earlier := self.best_step not in (None, self.step):
                self.parts.rewound.restore(best.state if best else None)
            self.interrupted = not self.evaluation.measure(self.recipe.test_data, "test").complete
            if earlier:
                self.parts.rewound.restore(last.state if last else None)
        if not self.interrupted:
            self.saver.export(last, best)
        return not self.interrupted

    def close(self) -> None:
        self.progress.close()
        self.saver.keeper.close()
