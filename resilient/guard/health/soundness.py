"""Asks between two windows whether the state is still sound, and takes the snapshots. All methods are collective."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter

from resilient.guard.events import Failure
from resilient.guard.exceptions import is_out_of_memory
from resilient.guard.health.monitor import HealthMonitor
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.recovery import explanations
from resilient.guard.recovery.history import History
from resilient.guard.recovery.interventions import Interventions
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState

STREAK = attrgetter("trend.streak")  # of high losses


class Soundness:
    """Owns nothing. A method that returns False has rolled the run back."""

    def __init__(
        self,
        state: TrainState,
        history: History,
        monitors: Mapping[Objective, HealthMonitor],
        interventions: Interventions,
        ranks: Ranks,
        options: RecoveryOptions,
    ) -> None:
        self._state, self._history, self._monitors, self._interventions = state, history, monitors, interventions
        self._ranks, self._options, self._key = ranks, options, ranks.unique_key()

    def start_history(self, trusted: bool = True) -> None:
        self._history.start()
        self.check()
        self._state.ema.adopt()
        self._history.snapshot(trusted)

    def after_attempt(self, updated: bool) -> None:
        state, history = self._state, self._history
        is_due = any(map(HealthMonitor.is_due, self._monitors.values()))
        if updated and not any(map(STREAK, state.objectives)):
            history.snapshots.count_healthy_update()
        if is_due and not self._each_loss_passes(lambda monitor: monitor.after_attempt(updated, self.check)):
            return
        if history.is_outdated:
            self.start_history()
        if updated and state.step % self._options.snapshot_steps == 0:
            self.snapshot_if_due()

    def snapshot_if_due(self) -> None:
        if not self.check():
            return
        store = self._history.snapshots
        due, replaces_the_only_one = self._ranks.share((store.due(self._state.step), store.room_for_one))
        if due and not replaces_the_only_one:
            self._history.snapshot()
        elif due and not any(map(STREAK, self._state.objectives)) and self._verify(final=False):
            self._history.snapshot(trusted=True)  # it cannot wait for trust

    def check(self) -> bool:
        """Look for damage to the state, and repair it."""
        state, history = self._state, self._history
        if history.checked_at != state.counters.attempt and (damage := history.find_damage()):
            failure = explanations.damage_of(damage, state.weights.frozen())
            if damage.source is None:
                self._interventions.give_up(failure)
                return False
            history.resync(damage.source, damage.ranks)
            self._interventions.events.announce("resync", failure, explanations.RESYNCED.format(damage.source))
        history.checked_at = state.counters.attempt
        return True

    def verify_on_request(self, final: bool) -> bool:
        """The caller may have changed the weights since the last step."""
        if final and (failure := self._interventions.skips.reason_to_stop(self._options)):
            self._interventions.give_up(failure)
        self._history.checked_at = None
        self._history.edits.before_step(self._state.step)
        return self._verify(final)

    def _verify(self, final: bool) -> bool:
        sound = self.check() and self._each_loss_passes(lambda monitor: monitor.verify(final))
        if final:  # also of the weights that a rollback has just brought back
            sound &= self._each_loss_passes(HealthMonitor.at_the_end)
        return sound

    def _each_loss_passes(self, question: Callable[[HealthMonitor], Failure | None]) -> bool:
        rollbacks = self._state.counters.rollbacks
        for objective, monitor in self._monitors.items():
            if failure := self._answer(question, monitor):
                self._interventions.give_up(failure, objective)
            if failure or self._state.counters.rollbacks != rollbacks:
                return False
        return True

    def _answer(self, question: Callable[[HealthMonitor], Failure | None], monitor: HealthMonitor) -> Failure | None:
        try:
            return question(monitor)
        except Exception as error:
            if not (is_out_of_memory(error) and self._ranks.all_came(f"{self._key}/{self._state.counters.attempt}")):
                raise
        return explanations.NO_ROOM_TO_TEST
