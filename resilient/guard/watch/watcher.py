"""Decides about each update of a loop that is not ours. All ranks call the same methods in the same order."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from resilient.common.text import listed
from resilient.guard.diagnosis.origin.live import LiveTracer
from resilient.guard.diagnosis.origin.record import Origin, foremost
from resilient.guard.environment import Hooks
from resilient.guard.events import EventLog, Failure
from resilient.guard.health.learning import LearningChecks
from resilient.guard.health.sizes import SizeChecks
from resilient.guard.health.soundness import Soundness
from resilient.guard.insight.inspector import Inspector, Outside
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.pace import BETWEEN
from resilient.guard.recovery import explanations, policy
from resilient.guard.recovery.history import History
from resilient.guard.recovery.interventions import Interventions
from resilient.guard.recovery.policy import PATIENCE
from resilient.guard.report import Report
from resilient.guard.state.checksums import count_non_finite, non_finite
from resilient.guard.state.forward.buffers import Buffers
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.state.weights import squared_total
from resilient.guard.torch_internals.names import with_versions_kept
from resilient.guard.watch.keeper import Keeper
from resilient.guard.watch.passes import Recording, Replay, Tracing
from resilient.guard.watch.sampling import Sampling

RECENT = 100  # attempts, of which most must not fail
ONLY_REPORTED = "Nothing was changed, since act=False."
WILL_TRACE = "The next steps are traced, to name the line if it comes again."
UNEXPLAINED = (
    "Look at the loss, at what the loop does to the gradient, and at the rate. `resilient.Guard` can test them."
)


@dataclass(frozen=True)
class Proposal:
    """An update that the loop is about to make."""

    objective: Objective
    gradients: list[torch.Tensor]  # this rank's, as plain tensors
    loss_scale: Callable[[], float] | None = None  # of a scaler that skips overflows, over the lowest that it takes
    scaled_by: torch.Tensor | float | None = None  # if the gradients have yet to be unscaled
    skipped: bool = False  # the scaler has already refused it
    loss_scaled_by: torch.Tensor | float = 1.0


class Look(NamedTuple):
    """What one rank sees, when the vote has shown something that is not finite."""

    gradient_fails: bool
    spoilt_buffers: list[str]


class Watcher:
    """Owns the present attempt, which ends when one of its optimizers comes again. It advances `state.step`."""

    def __init__(
        self,
        state: TrainState,
        keeper: Keeper,
        buffers: Buffers,
        recording: Recording,
        options: RecoveryOptions,
        folder: Path | None,
        *,
        act: bool,
        can_replay: bool,
        is_compiled: bool,
        outside: Outside,
        on_report: Callable[[Report], None],
    ) -> None:
        """`buffers` has a copy from before the present forward passes. `on_report` hears of each attempt."""
        self.state, self.ranks, self.act, weights = state, keeper.ranks, act, state.weights
        self.events = EventLog(folder, self.ranks.first, clock=lambda: (state.counters.attempt, state.step))
        self.ranks.pace.warn_in(self.events)
        self._keeper, self._buffers, self._recording = keeper, buffers, recording
        self._options, self._on_report, self._key = options, on_report, self.ranks.unique_key()
        self._history = history = History(state, keeper, options, folder, Hooks())
        self.snapshots = history.snapshots
        self._inspector = inspector = Inspector(state, self.ranks, self.events, folder, options.vitals_steps, outside)
        # The loop goes on to other batches by itself, and its ranks may rely on drawing the same numbers.
        self._interventions = Interventions(
            state, history, {}, self.events, self.ranks, options, inspector.before_rollback, reseeds=False
        )
        self._soundness = Soundness(state, history, {}, self._interventions, self.ranks, options)
        # On sharded weights they are collective, and need the same parameters on all ranks, which a pipeline lacks.
        alike = not weights.sharded or len(set(self.ranks.gather(tuple(weights.trained)))) == 1
        self._checks = {own: LearningChecks(weights, own, self.ranks) for own in state.objectives if alike}
        self._sizes = SizeChecks(weights, self.ranks)
        self._replay = Replay(weights, self.ranks) if can_replay else None
        inside_the_model = not (can_replay or is_compiled)
        self.tracing = Tracing(
            lambda: LiveTracer(weights.module_names, weights.shared(), recording.is_spoilt), inside_the_model
        )
        self.sampling = Sampling(inspector, recording, self._replay)
        self.started = False
        self._proposed = set(state.objectives)  # in the present attempt
        self._updated = self._failed = False  # that attempt
        self._failures: deque[bool] = deque(maxlen=RECENT)
        self._grad_norm, self._ended = 0.0, 0
        self._loss: float | None = None  # the mean over the ranks of what the loop ran backward from
        self._borrowed = ExitStack()  # gives the buffers their spoilt values back
        self._is_broken = False  # with act=False, the weights are not finite, and that has been said

    # Around an update

    def allows(self, proposal: Proposal) -> bool:
        """Whether the update is to be made. If so, call `after_update`. Raises TrainingStopped."""
        self.tracing.pause()
        self.sampling.pause()
        if proposal.objective in self._proposed:
            self._begin_attempt()
        self._proposed.add(proposal.objective)
        sound = False
        try:
            with self._borrowed:
                sound = self._is_sound(proposal)
        finally:
            if not sound:
                self._end_update()
        if sound:
            if checks := self._checks.get(proposal.objective):
                checks.count_update(proposal.objective.total_rate)
                self.events.warn_all(checks.before_update() if checks.due else ())
            self.sampling.before_update(proposal.objective, proposal.scaled_by, proposal.loss_scale and self._grad_norm)
            self._history.snapshots.before_state_changes()
        return sound

    def after_update(self, objective: Objective) -> None:
        state, checks = self.state, self._checks.get(objective)
        if checks and checks.due:
            self.events.warn_all(checks.after_update(self._parameters_read, self._inspector.held_back))
        if self._buffers.need_review():
            self._buffers.review([self._buffers.changes()])
        self.sampling.after_update(objective, self._loss, state.step + (not self._updated))
        if first := not self._updated:
            self._updated, self._is_broken, state.step = True, False, state.step + 1
            state.counters = policy.after_update(state.counters, state.step, self._options)
        try:
            if len(self._proposed) == len(state.objectives):
                self.sampling.end_attempt()
            if first and state.step % self._options.snapshot_steps == 0:
                self.events.warn_all(self._sizes.of_the_weights(state.step))
            if first and self.act:
                with self._graphs_kept_valid():
                    self._soundness.after_attempt(updated=True)
        finally:
            self._end_update(objective)

    def after_refusal(self, proposal: Proposal) -> None:
        """In place of `after_update`, if the loop's own check has skipped the update on all ranks."""
        try:
            with self._borrowed:
                self._after_failure(proposal, list(range(self.ranks.size)))
        finally:
            self._end_update()

    def _begin_attempt(self) -> None:
        state = self.state
        self._failures.append(self._failed)
        if self._updated and len(self._proposed) < len(state.objectives):  # as in a critic's extra updates
            self.sampling.end_attempt()
        self._proposed, self._updated, self._failed = set(), False, False
        state.counters = state.counters.next_attempt()
        self.started &= not state.weights.refresh()

    def _end_update(self, objective: Objective | None = None) -> None:
        """`objective` is the one that has made an update, if any."""
        state, applied = self.state, objective is not None
        self._ended += 1
        self.tracing.end_update()
        self._recording.clear()
        self._buffers.save()
        report = Report(applied, state.step, state.counters.attempt, state.precision.name, events=self.events.take())
        report = replace(report, warnings=self.events.take_warnings(), vitals=self._inspector.take_vitals())
        if objective:
            norm = self._grad_norm if self._keeper.replicated else None
            rate = objective.learning_rate * state.counters.lr_scale
            report = replace(report, loss=self._loss, grad_norm=norm, learning_rate=rate)
        else:
            self.sampling.begin_attempt()
        self._on_report(report)
        self.ranks.pace.enter(BETWEEN)

    def _is_sound(self, proposal: Proposal) -> bool:
        squares, buffers_are_finite = self._vote(proposal)
        looks = [] if math.isfinite(sum(squares)) and buffers_are_finite else self._look_closely(proposal)
        if not self.started:
            self._start()
        failing = [rank for rank, look in enumerate(looks) if look.gradient_fails]
        spoilt = sorted({name for look in looks for name in look.spoilt_buffers})
        if spoilt and not (failing and self.act):  # a skip puts them back as a matter of course
            remedy = "They were put back." if self.act else ONLY_REPORTED
            message = f"By step {self.state.step}, a forward pass had made {listed(spoilt, 4)} non-finite. {remedy}"
            self.events.warn("spoilt buffers", message)
        if failing:
            self._after_failure(proposal, failing)
            return False
        self._grad_norm = math.sqrt(max(squares) if self._keeper.replicated else sum(squares))
        self.events.warn_all(self._sizes.of_the_gradient(proposal.objective, self._grad_norm, self.state.step))
        return True

    @torch.no_grad()
    def _vote(self, proposal: Proposal) -> tuple[list[float], bool]:
        """Each rank's squared gradient, and whether all buffers are finite: one collective, and one read.

        It also tells all ranks to start afresh if one must, since one may have loaded weights on its own.
        """
        ranks, device = self.ranks, self.ranks.device
        square = squared_total(proposal.gradients, device)
        if proposal.skipped:
            square = square + math.inf
        elif proposal.scaled_by is not None:
            scale = proposal.scaled_by  # a scaler keeps it on the device of the loss
            square = square / (scale := scale.to(device) if isinstance(scale, torch.Tensor) else scale) / scale
        loss = self._recording.loss
        loss = torch.full_like(square, math.nan) if loss is None else loss.to(device) / proposal.loss_scaled_by
        table = torch.stack(
            [square.reshape(()), squared_total(self._buffers.watched().floats, device), loss.reshape(())]
        )
        if ranks.size > 1:
            own, table = table, table.new_zeros(ranks.size + 3)
            table[ranks.rank], table[ranks.size : -1] = own[0], own[1:]
            if not self.started:
                table[-1:].fill_(1)
            if times := ranks.pace.arrive():
                table = torch.cat([table, torch.tensor(times).to(table, non_blocking=True)])
            ranks.wait(ranks.start_sum(table).wait)
        numbers = table.tolist()
        if ranks.size > 1:
            ranks.pace.read(numbers, ranks.size + 3)
        squares, (buffers, losses, *restarts) = numbers[: ranks.size], numbers[ranks.size : ranks.size + 3]
        self._loss = losses / ranks.size if math.isfinite(losses) else None
        self.started &= not any(restarts)
        return squares, math.isfinite(buffers)

    def _look_closely(self, proposal: Proposal) -> list[Look]:
        """A sum of squares may overflow though each value is finite. It also puts spoilt buffers back."""
        fails = proposal.skipped or any(map(count_non_finite, proposal.gradients))
        return self.ranks.gather(Look(fails, self._mend_buffers()))

    def _mend_buffers(self) -> list[str]:
        """With act=False, only for as long as it takes to find the cause, which they would hide."""
        if spoilt := self._buffers.spoilt():
            for own in () if self.act else self._buffers.watched().tensors.values():
                self._borrowed.callback(own.data.copy_, own.detach().clone())
            self._buffers.put_values_back()
        return spoilt

    def _start(self) -> None:
        """The state is now what the loop has loaded, and is the first one to go back to."""
        self.started = True
        if self.act and (damage := self._history.find_damage()) and damage.source is not None:
            self._repair()  # before it is taken for a fault of the initialisation
        for checks in self._checks.values():
            self.events.warn_all(checks.at_start())
        self._sizes.start()
        if self.act:
            self._soundness.start_history()

    # After a failure

    def _after_failure(self, proposal: Proposal, failing: list[int]) -> None:
        if self._failed or self._is_broken or self._repair():
            return
        origins = self.ranks.gather(self._origin(proposal.gradients))
        in_backward = all(own is None or (own.kind, own.phase) == ("overflow", "backward") for own in origins)
        if proposal.loss_scale and in_backward and min(self.ranks.gather(proposal.loss_scale())) > 1:
            return  # that is how a scaler finds its scale
        self._give_up("a non-finite gradient", origins, failing)

    def _origin(self, gradients: Sequence[torch.Tensor]) -> Origin | None:
        calls = self._recording.calls
        if self._replay and (origin := self._replay.origin(calls)):
            return origin
        if origin := self.tracing.origin(gradients):
            self.tracing.arm()
            return origin
        if not self._replay and any(own.isnan().any() for call in calls for own in call.tensors()):
            return Origin("input", None, "input", None, None, "The batch held NaN.")
        return None

    def _repair(self) -> bool:
        """Whether the weights or the optimizer's state were damaged, which explains the failure."""
        if (damage := self._history.find_damage(failing=True)) is None:
            return False
        failure = explanations.damage_of(damage, self.state.weights.frozen())
        self._failed = True
        if not self.act:
            self._is_broken = True
            self.events.announce("report", failure, ONLY_REPORTED)
        elif damage.source is None:
            with self._graphs_kept_valid():
                self._interventions.give_up(failure)
        else:
            with self._graphs_kept_valid():
                self._history.resync(damage.source, damage.ranks)
            self.events.announce("resync", failure, explanations.RESYNCED.format(damage.source))
        return True

    def _give_up(self, symptom: str, origins: list[Origin | None], failing: list[int]) -> None:
        self._failed = True
        if found := [own for own in origins if own]:
            origin = foremost(found)
            ranks = [rank for rank, own in enumerate(origins) if own and own.site == origin.site]
            cause = "data" if origin.kind == "input" else "code" if origin.is_in_code else "unknown"
            text = explanations.with_origin(symptom, origin) + explanations.on_ranks(ranks)
            failure = Failure(cause, text, ranks, origin.module, origin=origin, advice=origin.cure or None)
        else:
            text = symptom + explanations.on_ranks(failing) + f". {WILL_TRACE[:-1]}" * self.tracing.arm()
            failure = Failure("unknown", text, failing, advice=UNEXPLAINED)
        if not self.act:
            self.events.announce("report", failure, ONLY_REPORTED)
            return
        if (why := self._reason_to_stop()) and failure.cause == "data":  # the weights are not to blame, and stay
            self._history.snapshot(trusted=True)
        with self._graphs_kept_valid():
            self._interventions.give_up(replace(failure, stop_because=why))

    def _reason_to_stop(self) -> str | None:
        """The policy skips bad data for long, since other callers count the samples that it costs."""
        failures, streak = [*self._failures, True], PATIENCE * self._options.max_skips
        if self._options.max_bad_share < 1 and len(failures) >= streak and all(failures[-streak:]):
            why = f"{streak} attempts in a row failed"
        elif len(failures) > RECENT and sum(failures) > max(0.5, self._options.max_bad_share) * len(failures):
            why = f"{sum(failures)} of the last {len(failures)} attempts failed"
        else:
            return None
        self._failures.clear()
        return why

    # Between updates

    def after_many_passes(self) -> None:
        """The loop may be skipping by itself, since it has not come to its optimizer. A rank may call it alone."""
        occasion = f"{self._key}/{self._ended}/{self._recording.count}"
        if self._is_broken or not self.ranks.all_came(occasion):
            return
        with self._borrowed:
            if self._is_finite_between_updates() and any(origins := self._why_the_loop_has_skipped()):
                self._begin_attempt()
                self._proposed = set(self.state.objectives)
                try:
                    self._give_up("the loop has made no update from a non-finite value", origins, [])
                finally:
                    self._end_update()

    def _why_the_loop_has_skipped(self) -> list[Origin | None]:
        """Nothing if sound gradients are waiting, since this is then just a longer accumulation."""
        weights = self.state.weights
        gradients = [own for objective in self.state.objectives for own in weights.gradients(objective)]
        if all(self.ranks.gather(0 < float(squared_total(gradients, self.ranks.device)) < math.inf)):
            return []
        return self.ranks.gather(self._replay.origin(self._recording.calls) if self._replay else None)

    def verify(self) -> bool:
        """Whether the state was finite. If not, it is repaired."""
        with self._borrowed:
            return self._is_finite_between_updates()

    def _is_finite_between_updates(self) -> bool:
        self.tracing.pause()
        self.sampling.pause()
        self._mend_buffers()
        damaged = True
        try:
            damaged = self._repair()
        finally:
            if damaged:
                self._end_update()
        return not damaged

    def non_finite_weights(self) -> list[str]:
        """On this rank. Not collective."""
        trained = self.state.weights.values(self.state.weights.trained)
        return [name for name in non_finite(trained) if trained[name].isnan().any()]

    def close(self) -> None:
        self.tracing.pause()
        self._inspector.drop_sample()
        if self._keeper.keeps_snapshots:
            self._history.snapshots.clear()

    def _parameters_read(self) -> set[str]:
        """On this rank, since the ranks' gradients may differ, and only some may ask."""
        return self._replay.parameters_read(self._recording.calls) if self._replay else set()

    def _graphs_kept_valid(self) -> AbstractContextManager[None]:
        """The loop may still run backward through a graph from before a rollback, as a GAN's does."""
        return with_versions_kept(tuple(self.state.weights.shared().values()))
