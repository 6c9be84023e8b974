"""Decides when a finite loss is to be questioned, and what the answer means. Every method is collective."""

from __future__ import annotations

from resilient.guard.events import EventLog, Failure
from resilient.guard.history import History
from resilient.guard.objective import Objective
from resilient.guard.progress import Stretch
from resilient.guard.recovery.divergence import is_due, judge_rise
from resilient.guard.recovery.probes import Probes
from resilient.guard.state.registry import TrainState

DEEPEST_CUT = 1 / 8
ABOVE_ITS_BEST = "above its best"


class LossWatch:
    """Owns nothing. It tells the objective's statistics when a rise has turned out to be no fault."""

    def __init__(self, state: TrainState, history: History, probes: Probes, events: EventLog) -> None:
        self._state, self._history, self._probes, self._events = state, history, probes, events

    @property
    def _objective(self) -> Objective:
        return self._state.objective

    def divergence(self) -> Failure | None:
        """Judge the present streak of high losses, or else the last window."""
        recent = self._history.recent
        windows = [*recent.high_windows] or [recent.last_window]
        recent.high_windows.clear()
        return self._probes.divergence([micro_batch for window in windows for micro_batch in window])

    def after_stretch(self) -> Failure | None:
        """A collapse, if the stretch that has just ended shows one."""
        progress = self._objective.progress
        if self._objective.swings:
            return None
        if progress.at_its_best:
            self._history.snapshots.mark_best()
        if progress.first_above is None or progress.last is None:
            return None
        if self._probes.caller_edited_weights():
            progress.forget()
            return None
        return self._collapse(progress.last, final=False) if is_due(progress, progress.last) else None

    def at_the_end(self) -> Failure | None:
        progress = self._objective.progress
        stretch = progress.present(self._state.step, self._objective.learning_rate * self._state.counters.lr_scale)
        if stretch is None or self._objective.swings:
            return None
        self._events.withdraw(ABOVE_ITS_BEST)
        if message := self._doubt_after_rollbacks(stretch):
            self._events.warn(ABOVE_ITS_BEST, message, update=True)
        if progress.is_above(stretch) and not self._probes.caller_edited_weights():
            return self._collapse(stretch, final=True)
        if progress.before_edit and progress.is_far_above_the_best_before_an_edit(stretch):
            message = (
                f"The loss is {stretch.loss:.3g}, far above the {progress.before_edit.loss:.3g} of step "
                f"{progress.before_edit.step}. The weights were changed between two steps after that."
            )
            self._events.warn(ABOVE_ITS_BEST, message, update=True)
        return None

    def _doubt_after_rollbacks(self, stretch: Stretch) -> str | None:
        counters, best = self._state.counters, self._objective.progress.best
        if not counters.rollbacks or best is None:
            return None
        first = self._objective.spikes.first_loss or 0.0
        above_its_best = best.step <= counters.failure_step and stretch.loss > best.loss + 4 * best.noise
        if above_its_best or stretch.loss > first + max(abs(first), 1.0):
            levels = f"its loss is {stretch.loss:.3g}, and has been {min(first, best.loss):.3g}"
            return f"The run has not recovered from its rollbacks: {levels}."
        if counters.rollbacks > 2 and counters.escalation:
            times = f"{counters.rollbacks} times, last at step {counters.failure_step}"
            return f"The run was rolled back {times}, so its last weights may be poor."
        return None

    def rise_accepted(self) -> bool:
        """A streak of high losses has turned out to be no fault. Returns whether the caller's edit is behind it."""
        self._objective.spikes.reset()
        self._name_changed_frozen()
        if edited := self._probes.caller_edited_weights():
            self._objective.progress.forget()
        return edited

    def _name_changed_frozen(self) -> None:
        if changed := self._history.frozen.changed():
            message = f"The frozen {changed[0]} has changed, and the loss has risen. No rollback can undo that."
            self._events.warn("frozen weights", message)

    def _collapse(self, stretch: Stretch, final: bool) -> Failure | None:
        progress = self._objective.progress
        if failure := self._probes.wrecked_frozen(progress.best.loss if progress.best else 0.0, stretch.loss):
            return failure
        assert progress.best is not None
        best, standings = progress.best, self._probes.against_the_best()
        verdict = judge_rise(progress, stretch, *standings, final) if standings else "worse"
        rise = f"from {best.loss:.3g} at step {best.step} to {stretch.loss:.3g}"
        if verdict == "new level" and standings:
            self._name_changed_frozen()
            progress.rebase(min(standings[1].loss, stretch.loss))
        elif verdict == "worse" and final and progress.is_far_above(stretch):
            shown = f" On the same batches, the weights of then give {standings[1].loss:.3g}." if standings else ""
            rate = f"at a learning rate of {stretch.rate:.3g}"
            message = f"At step {stretch.step} the loss is far above its best: it has risen {rise}, {rate}.{shown}"
            self._events.warn(ABOVE_ITS_BEST, message, update=True)
        elif verdict in ("same answer", "unlearnt") and standings:
            sign = (
                "gives every sample much the same answer"
                if verdict == "same answer"
                else "has lost much of what it had learnt"
            )
            onset = progress.first_above or stretch
            rates = f"the learning rate went from {best.rate:.3g} to {onset.rate:.3g}"
            text = (
                f"the loss has collapsed {rise} while {rates}. The model {sign}, and on the same batches the weights "
                f"of its best stretch give {standings[1].loss:.3g}"
            )
            sound_rate = max(best.rate, DEEPEST_CUT * onset.rate)
            return Failure("collapsed", text, rates=(sound_rate, onset.rate) if onset.rate > 0 else None)
        return None
