"""One loss's way from a window of micro-batches to an update. All ranks call the same methods in the same order."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial

from resilient.guard.diagnosis.trials import Trial
from resilient.guard.health.learning import LearningChecks
from resilient.guard.health.monitor import HealthMonitor
from resilient.guard.health.outliers import Outliers
from resilient.guard.insight.carriers import Search
from resilient.guard.insight.inspector import Inspector, Sample
from resilient.guard.options import RecoveryOptions
from resilient.guard.recovery import explanations, policy
from resilient.guard.recovery.interventions import Interventions
from resilient.guard.recovery.probes import Probes
from resilient.guard.recovery.resolution import Resolution
from resilient.guard.recovery.window import Health, WindowRecovery
from resilient.guard.report import Turn
from resilient.guard.step.batches import MicroBatch, name_of
from resilient.guard.step.update import OUT_OF_MEMORY, Update, apply_update
from resilient.guard.step.vote import Vote


class Updater:
    """Owns the judges of one objective: its health monitor, its outliers and its checks of learning."""

    def __init__(
        self, probes: Probes, interventions: Interventions, inspector: Inspector, options: RecoveryOptions
    ) -> None:
        self._probes, self._interventions, self._inspector, self._options = probes, interventions, inspector, options
        self._objective, self._state, self._strategy = probes.objective, probes.state, probes.strategy
        self._history, self._ranks, self._events = probes.history, probes.ranks, interventions.events
        self.monitor = HealthMonitor(probes, self._events, options)
        self.outliers = Outliers(probes, self._events)
        self.checks = LearningChecks(self._state.weights, self._objective, self._ranks)
        self.search = Search(probes)
        self._is_unheard = False  # the sampled window was compiled code
        self._key = self._ranks.unique_key()

    def start(self) -> None:
        self._events.warn_all(self.checks.at_start())

    def open_window(self, accumulation: int) -> None:
        state, precision = self._state, self._state.precision.name
        state.weights.buffers.save()
        scale = state.loss_scale.value if precision in state.precision.scaled else 1.0
        self._strategy.begin(self._objective, precision, scale, accumulation, self._interventions.uneven)

    def backward(self, micro_batch: MicroBatch, last: bool, first: bool) -> None:
        is_short = micro_batch.batch.filled < 1
        if is_short or self._state.lost_samples.quarantine.entries or self._interventions.memory_plans:
            self._apply_what_is_known(micro_batch)
        if not (first and (sample := self._inspector.sample)):
            self._strategy.backward(micro_batch, last)
            return
        self._is_unheard = self._inspector.is_compiled
        with nullcontext() if self._is_unheard else sample.recorder.listening():
            self._strategy.backward(micro_batch, last)

    def _finish_sample(self, sample: Sample, micro_batch: MicroBatch) -> None:
        batch, state = micro_batch.batch, self._state
        sample.data, sample.size = batch.data, None if batch.indices is None else len(batch.indices)
        if any(self._ranks.gather(self._is_unheard)) and self._objective.name not in state.hidden_state:
            state.weights.buffers.save()
            with self._strategy.trials(self._objective) as run:
                if self._is_unheard and micro_batch.share and micro_batch.is_intact():
                    with sample.recorder.listening_to_a_rerun():
                        run(Trial(micro_batch, state.precision.name))

    def _apply_what_is_known(self, micro_batch: MicroBatch) -> None:
        """Of its samples and its memory, from earlier failures."""
        state, batch, name = self._state, micro_batch.batch, name_of(micro_batch.loss)
        state.lost_samples.quarantine.leave_out(micro_batch, state.counters.attempt, self._history.layouts.get(name))
        if micro_batch.filled < 1:
            micro_batch.sample_mean = state.sample_means.get(name)
        plan = self._interventions.memory_plans.get(name)
        if plan and (plan.layout is None or plan.layout.size(batch.data)):
            micro_batch.plan, micro_batch.layout = plan, plan.layout or micro_batch.layout

    def resolve(self, window: list[MicroBatch], vote: Vote, accumulation: int) -> Resolution | None:
        """None for a healthy window, which passes as it is. Any other is diagnosed, and is mended or given up."""
        limits = self._objective.trend.limits()
        passes = vote.passes(limits)
        if not passes:
            unlimited = limits._replace(scale=math.inf)
            if vote.passes(unlimited) and self.outliers.is_a_rare_event(window):
                limits, passes = unlimited, True
        if passes and not self.outliers.need_an_experiment(window, vote):
            return None
        health = Health(self.monitor.blow_up, self.outliers.examine)
        announce = partial(self._events.announce, loss=self._objective.name)
        resolution = WindowRecovery(self._probes, health, announce, window, accumulation, limits).run(vote)
        self._events.warn_all(resolution.warnings)
        self._interventions.follow(self._objective, resolution, window)
        return resolution

    def update(self, window: list[MicroBatch], vote: Vote, doubtful: bool) -> Turn | None:
        """Apply a window that has passed its vote. None if no rank could."""
        state, objective, checks = self._state, self._objective, self.checks
        if doubtful:
            state.weights.buffers.put_back()
        self._strategy.commit(vote)
        checks.count_update(total_rate := objective.total_rate)
        if checks.due:
            self._events.warn_all(checks.before_update())
        state.counters = policy.before_update(state.counters, scheduled_rate := objective.learning_rate)
        rate = scheduled_rate * state.counters.lr_scale
        self._history.snapshots.before_state_changes()
        cap = self.outliers.before_update(window, vote)
        self._inspector.before_update(objective, total_rate)
        traced = state.step < self._interventions.trace_updates_until
        apply = partial(apply_update, state, objective, vote.grad_norm, vote.loss, cap, traced)
        update = self._strategy.update(objective, apply)
        if self.has_failed_everywhere(update):
            return None
        self._inspector.after_update(objective)
        count = vote.weight / self._ranks.size if vote.total.counted else 0.0
        state.counters = policy.after_update(state.counters, state.step + 1, self._options, count, objective.name)
        if vote.precision in state.precision.scaled:
            state.loss_scale.after_update(vote.loss_scale)
        loss = vote.loss if cap == 1 else objective.trend.center  # that of odd inputs says nothing about the model
        self._inspector.note_loss(objective, loss, window)
        objective.trend.observe(loss, vote.first_peak, rate, state.step + 1, doubtful)
        self._history.record(objective, window)
        if checks.due:
            self._events.warn_all(checks.after_update(self._probes.parameters_read, self._inspector.held_back))
        if sample := self._inspector.sample:
            self._finish_sample(sample, window[0])
        return Turn(objective.name, vote, update.clip_limit, rate)

    def has_failed_everywhere(self, update: Update) -> bool:
        """The vote is over. A failure on some ranks is left for the next one, and they then copy the others' update."""
        interventions, self._history.failed_update = self._interventions, update.failure
        interventions.update_origin = interventions.update_origin or update.origin
        if update.failure == OUT_OF_MEMORY and self._ranks.all_came(f"{self._key}/{self._state.counters.attempt}"):
            interventions.give_up(explanations.failed_update(range(self._ranks.size)), self._objective)
            return True
        return False
