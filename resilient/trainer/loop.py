"""The training loop of one rank."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from resilient.common.storage import RowLog
from resilient.common.timeline import OF_THE_TRAINER, Timeline
from resilient.errors import TrainingStopped
from resilient.guard.events import Event, Failure
from resilient.guard.exceptions import FailedElsewhere, type_name
from resilient.guard.report import Report
from resilient.guard.step.batches import Batch
from resilient.guard.step.kernel_rules import REFUSALS
from resilient.supervision.supervisor import Supervisor
from resilient.trainer.build import build
from resilient.trainer.checkpoints import contents
from resilient.trainer.checkpoints.fine_tuning import find_start
from resilient.trainer.checkpoints.manager import CheckpointManager
from resilient.trainer.data.bad_data import BadData, ReadTrouble
from resilient.trainer.data.device_asserts import DeviceAsserts
from resilient.trainer.data.loading import is_iterable, to_device
from resilient.trainer.data.stream import IterableStream, Stream
from resilient.trainer.data.waiting import GaveUp, Waiter
from resilient.trainer.evaluation.evaluator import Evaluator
from resilient.trainer.losses import losses_at
from resilient.trainer.recipe_record import describe_recipe
from resilient.trainer.settings import Job
from resilient.trainer.stopping import TimeLimit
from resilient.trainer.tracking.console import Progress
from resilient.trainer.tracking.fan_out import Tracker

INTERRUPT = "interrupt"
REGROUPING = "regrouping"  # the status of ranks that have saved, so that the agents can take in a node
TIME_IS_UP = "The time of runner.time_limit_s is nearly up"


class Trainer:
    """Owns the order of things between steps: data, logs, validation and checkpoints."""

    def __init__(
        self, job: Job, world_size: int, supervisor: Supervisor, tracker: Tracker, memory_files: list[int]
    ) -> None:
        self.runner, self.supervisor, self.tracker = job.settings.runner, supervisor, tracker
        start = find_start(job.settings, job.folder)
        recipe, engine, self.schedules, self.stopping, grouping = build(
            job, world_size, lambda: start.recipe(job.build_recipe)
        )
        self.recipe, self.engine, self.selection = recipe, engine, self.stopping.selection
        self.time_limit = TimeLimit(self.runner.time_limit_s, job.started)
        self.ranks = engine.ranks
        first = self.ranks.first
        supervisor.watch.meet(self.ranks, supervisor.hang_timeout_s)
        self.metrics: dict[str, float] = {}  # the latest of each, for the summary
        self.best_step: int | None = None
        self.best_score: float | None = None
        self.interrupted = False
        self.in_hand: list[int] = []  # the samples of the window under way
        quarantine = engine.state.lost_samples.quarantine
        kind = IterableStream if is_iterable(recipe.train_data) else Stream
        self.waiter = Waiter(self.ranks, job.settings.recovery, self._must_leave)
        self.stream = kind(recipe, job, self.waiter, quarantine, engine.state.weights.smallest_batch)
        needs_score = self.stopping.patience is not None or any(own.follows_validation for own in self.schedules)
        self.evaluator = Evaluator(job, recipe, engine, tracker, self.metrics, self.waiter, needs_score)
        self.asserts = DeviceAsserts(job.folder, self.ranks)
        self.evaluator.validator.checks_indices = self.asserts.in_evaluation
        self.rows = RowLog(job.folder / "metrics.jsonl") if first else None
        self.timeline = Timeline(job.folder if first else None, OF_THE_TRAINER)
        self._job_started = min(self.ranks.gather(job.started + job.queued_s))
        self.ranks.pace.knows_reading, self.ranks.pace.is_disturbed = True, tracker.is_starting
        self.checkpoints = CheckpointManager(
            job, recipe, engine, self.stream, self.metrics, self.stopping, grouping, self._must_leave, memory_files
        )
        self.checkpoints.resume(self.rows.last.get("attempt", 0) if self.rows else 0)
        if self.selection.doubt:
            engine.events.warn("direction of select_by", self.selection.doubt)
        tracker.start_others()
        if first:
            describe_recipe(recipe, start.record() | self.selection.record(), job.folder)
        self.bad_data = BadData(engine, self.stream, job.settings.recovery.max_bad_share)
        self.progress = Progress(self.step, self.stopping.last_step, shown=first)

    @property
    def step(self) -> int:
        return self.engine.state.step

    @property
    def attempt(self) -> int:
        return self.engine.state.counters.attempt

    def run(self) -> tuple[str, str | None]:
        """The status, and the reason if the run ended before its last step."""
        try:
            self.checkpoints.begin(self._score_the_start())
            self._follow_events()
            self.bad_data.recheck()
            self.bad_data.enforce_limit()
            self.timeline.begin(self.step, self._job_started)
            while True:
                while not (self.stopping.is_over(self.step) or self.interrupted or self.waiter.agreed):
                    if report := self._attempt():
                        self._after_attempt(report)
                        if self.checkpoints.seal_snapshot():
                            self.timeline.end("checkpoints")
                with self._slowly():
                    self.interrupted |= self.waiter.agree()
                    sound = self.engine.verify("loss" if self.interrupted else "final")
                    self.bad_data.give_verdict()
                    self._follow_events()
                    self.timeline.end("checkpoints")
                    if self.interrupted:
                        self.checkpoints.save_after_signal()
                        self.timeline.end("checkpoints")
                        if reason := self.bad_data.report_outage():
                            self._follow_events()
                            return "stopped", reason
                        regroups, leaves = zip(*self.ranks.gather((self.supervisor.must_regroup, self._must_leave())))
                        if any(regroups) and not any(leaves):
                            return REGROUPING, None
                        cause = "A signal arrived" if any(self.ranks.gather(self.supervisor.signal)) else TIME_IS_UP
                        return "interrupted", f"{cause}. Run the same command again to go on."
                    if sound and self._finish():
                        return "finished", self.stopping.early_reason(self.step)
        except TrainingStopped as stop:
            self.timeline.end("checkpoints" if self.checkpoints.disk_full else "rollbacks")
            with self._slowly():
                self._follow_events(stopped=True)
                self.checkpoints.save_after_stop()
                self.timeline.end("checkpoints")
            return "stopped", str(stop)

    def _score_the_start(self) -> bool:
        """Of a pretrained model, unless the checkpoint that the run resumes from has its scores; whether it did."""
        if not self.recipe.pretrained or self.step or self.evaluator.starting_metrics():
            return False
        with self._slowly():
            scores = self.evaluator.measure_start()
        self.interrupted = not scores.complete
        self.progress.restart()
        if (score := scores.means().get(self.selection.metric)) is not None:
            self.selection.scores[0] = score
        return scores.complete

    def _must_leave(self) -> bool:
        """On this rank. A time limit ends a run as a signal does."""
        return bool(self.supervisor.signal) or self.time_limit.reached(self.checkpoints.store.longest_save_s)

    def _attempt(self) -> Report | None:
        """None if a rank gave up waiting for its data. Nothing has changed then."""
        started, step, window = time.perf_counter(), self.step, self.stream.window
        if self._must_leave() or self.supervisor.must_regroup:
            self.engine.mail.send(INTERRUPT)
        self.supervisor.slow |= self.stream.must_start
        position, place = self.stream.position, self.checkpoints.rewinder.before_attempt()
        loss = losses_at(self.recipe, step + 1, self._loss)
        try:
            for number in range(1, window + 1):
                report = self.engine.step(loss, self._next_batch(), number == window, window)
        except (GaveUp, FailedElsewhere) as error:
            if isinstance(error, FailedElsewhere) and error.error_type != type_name(GaveUp):
                raise
            self.waiter.agree()
            self.timeline.end("data")
            self.stream.position = position
            self.stream.go_to(place)
            return None
        self.in_hand = []
        actions = [event.action for event in report.events]
        self.timeline.attempt(report.step, report.applied, actions, self.ranks.pace.take_longest_read())
        self.time_limit.note_step(time.perf_counter() - started)
        self.supervisor.slow = False  # only now, since the first step may compile
        for message in self.engine.mail.take():
            if isinstance(message, ReadTrouble):
                self.bad_data.explain(message, step)
            self.interrupted |= message == INTERRUPT
        if report.loss is not None:
            self.metrics["train/loss"] = report.loss
        if self.rows:
            row = {"attempt": report.attempt, "step": report.step, "applied": report.applied, **report.metrics()}
            samples = self.runner.gradient_accumulation_steps * self.stream.stride
            row["train/samples_per_second"] = samples / (time.perf_counter() - started)
            self.rows.append(row)
            self.tracker.row(row)
            self.tracker.findings(report)
            self.progress.show(report.step, report.loss)
        return report

    def _next_batch(self) -> Batch:
        if not self.waiter.gave_up:
            if self.stream.sits_out():
                return Batch(None, [], filled=0.0, idle=True)
            with suppress(GaveUp):
                started = time.perf_counter()
                batch, loaded = self.stream.next()
                self.ranks.pace.has_read(time.perf_counter() - started)
                self.in_hand += loaded.indices
                batch.suspect = self.asserts.checks(self.step)
                self.bad_data.note(loaded)
                return batch
        return Batch(None)

    def _loss(self, loss: Callable[[Any, Any], Any], batch: Any) -> Any:
        """Moves the batch inside the guard, where running out of memory is survived."""
        if self.waiter.gave_up:  # the other ranks are in the step already, and only an exception takes them out of it
            raise GaveUp
        try:
            return loss(self.recipe.model, to_device(batch, self.ranks.device))
        except REFUSALS:
            self.asserts.caught_one(self.step)
            raise

    def _after_attempt(self, report: Report) -> None:
        """All that follows an attempt: its consequences, then validation and a checkpoint if they are due."""
        rewound, store = self._follow_events(report.events), self.checkpoints.store
        self.bad_data.enforce_limit()
        if self.checkpoints.is_writer:
            store.advance()
        if not report.applied or rewound or self.interrupted or self.step >= self.stopping.last_step:
            return
        validate = self.step % self.runner.validation_steps == 0
        save = self.step % self.runner.checkpointing_steps == 0
        if validate or save:
            with self._slowly():
                if self.engine.verify("state"):
                    score = self._validate() if validate else None
                    if save or self.ranks.share(score is not None and store.beats_all(score)):
                        self.checkpoints.save(score)
                        self.asserts.after_checkpoint(self.step)
                self._follow_events()
            self.timeline.end("checkpoints")

    def _validate(self) -> float | None:
        """The score, which early stopping and the schedule then know."""
        if (score := self.evaluator.validate().means().get(self.selection.metric)) is not None:
            self.selection.scores[self.step] = score
            for schedule in self.schedules:
                schedule.validated()
        self.timeline.end("validation")
        return score

    def _follow_events(self, events: tuple[Event, ...] = (), stopped: bool = False) -> bool:
        """Pass events on, and follow a rollback or a stop; whether there was one."""
        self._pass_on(events)
        if rewound := stopped or self.engine.state.counters.rollbacks != self.stream.rollbacks:
            self.evaluator.rewind()
            self.selection.rewind(self.step)
            with self._slowly():
                self.checkpoints.rewinder.follow(self.stopping.last_step, stopped)
                self._pass_on()
                if self.checkpoints.is_writer:
                    self.checkpoints.store.rewind(self.step)
            self.timeline.go_back(self.step)
        return rewound

    def _pass_on(self, events: tuple[Event, ...] = ()) -> None:
        if events := events + self.engine.events.take():
            self.bad_data.take_in(events)
            for event in events:
                self.tracker.event(event)

    @contextmanager
    def _slowly(self) -> Iterator[None]:
        """Work that may rightly take long. The ranks leave it together."""
        before, self.supervisor.slow = self.supervisor.slow, True
        yield
        self.ranks.gather(None)
        self.supervisor.slow = before

    def _finish(self) -> bool:
        """Validate, test and export the probed weights; False if a signal came first."""
        scores = self.evaluator.validate()
        self.timeline.end("validation")
        if scores.broken:
            failed, (_, why) = len(scores.left_out), scores.left_out[0]
            text = f"validation fails on {failed} of {failed + scores.counted} samples ({why})"
            advice = "Check val_data, and the model in eval mode."
            self.engine.give_up(Failure("validation", text, advice=advice, stop_because="the model may be broken"))
        self.interrupted = not scores.complete
        if self.interrupted:
            return False
        last, best = self.checkpoints.save_at_end(scores.means().get(self.recipe.select_by)), None
        if last:
            self.checkpoints.store.trust_all()
            best = self.checkpoints.store.best()
        self.best_step, self.best_score = self.ranks.share((best.step, best.score) if best else (None, None))
        self.timeline.end("checkpoints")
        if self.best_step == 0:
            text = f"Training never beat the starting weights on val/{self.selection.metric}, so they remain the best."
            self.engine.events.warn("no gain", f"{text} A lower learning rate or more data may help.")
        elif self.recipe.pretrained:  # a run that was made longer may have warned before
            self.engine.events.withdraw("no gain")
        if self.recipe.test_data is not None or self.recipe.results:
            if earlier := self.best_step not in (None, self.step):
                contents.restore(self.engine, best)
            if self.recipe.test_data is not None:
                self.interrupted = not self.evaluator.measure(self.recipe.test_data, "test").complete
            if not self.interrupted:
                self.evaluator.write_results()
            if earlier:
                contents.restore(self.engine, last)
            self.timeline.end("validation")
        if not self.interrupted:
            self.checkpoints.export(last, best)
            self.timeline.end("checkpoints")
        return not self.interrupted

    def close(self) -> None:
        self.timeline.write()
        self.progress.close()
        self.stream.close()
        self.checkpoints.close()
