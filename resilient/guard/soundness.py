"""Asks between two windows whether the state is still sound, and takes the snapshots. All methods are collective."""

from __future__ import annotations

from collections.abc import Sequence

from resilient.guard.batches import MicroBatch
from resilient.guard.events import EventLog, Failure
from resilient.guard.history import History
from resilient.guard.interventions import Interventions
from resilient.guard.objective import Objective
from resilient.guard.options import RecoveryOptions
from resilient.guard.ranks import Ranks
from resilient.guard.recovery import explanations
from resilient.guard.recovery.loss_watch import LossWatch
from resilient.guard.recovery.probes import Probes
from resilient.guard.report import Turn
from resilient.guard.state.registry import TrainState

JUMP_STEPS = 10  # how often the weights of swinging losses are looked at


class Soundness:
    """Owns the watch over the loss. A method that returns False has rolled the run back."""

    def __init__(
        self, state: TrainState, history: History, probes: Probes, interventions: Interventions, events: EventLog,
        ranks: Ranks, options: RecoveryOptions,
    ) -> None:  # fmt: skip
        self._state, self._history, self._probes, self._interventions = state, history, probes, interventions
        self._ranks, self._options = ranks, options
        self._watch = LossWatch(state, history, probes, events)

    def start_history(self, trusted: bool = True) -> None:
        self._history.start()
        self.check()
        self._state.ema.adopt()
        self._history.snapshot(trusted)

    def after_attempt(self, turns: Sequence[Turn]) -> None:
        state = self._state
        healthy, ended = bool(turns), []
        for turn in turns:
            healthy &= turn.settled
            ended += [turn.name] * turn.ends_a_stretch
        high = [objective for objective in state.objectives if objective.spikes.streak]
        if healthy and not high:
            self._history.snapshots.count_healthy_update()
        state.take_turn(state.objectives[-1])
        if (high or ended) and not all(self._loss_is_sound(own, own.name in ended) for own in state.objectives):
            return
        if turns and state.step == 1 and not self._survives(self._probes.wrecked_from_the_start()):
            return
        if turns and state.step % self._options.snapshot_steps == 0:
            self.snapshot_if_due()
        elif turns and state.objective.swings and state.step % JUMP_STEPS == 0:
            self._survives(self._probes.jumped_weights())

    def _loss_is_sound(self, objective: Objective, stretch_ended: bool) -> bool:
        """Question a loss that stays high, or that has collapsed."""
        self._state.take_turn(objective)
        if objective.spikes.streak >= self._options.spike_steps:
            if not self._probe():
                return False
            if self._watch.rise_accepted():
                self.start_history()  # a later rollback must not undo the edit
        return not stretch_ended or self._survives(self._watch.after_stretch())

    def snapshot_if_due(self) -> None:
        if not self.check():
            return
        store = self._history.snapshots
        due, replaces_the_only_one = self._ranks.share((store.due(self._state.step), store.room_for_one))
        if due and not replaces_the_only_one:
            self._history.snapshot()
        elif due and not self._state.objective.spikes.streak and self._probe():  # it cannot wait to earn trust
            self._history.snapshot(trusted=True)

    def check(self) -> bool:
        """Look for damage to the state, and repair it."""
        state, history = self._state, self._history
        if history.checked_at != state.counters.attempt and (damage := history.find_damage()):
            failure = explanations.damage_of(damage, state.weights.frozen())
            if damage.source is None:
                return self._survives(failure)
            history.resync(damage.source)
            self._interventions.announce("resync", failure, explanations.RESYNCED.format(damage.source))
        history.checked_at = state.counters.attempt
        return not state.objective.swings or self._survives(self._probes.jumped_weights())

    def verify(self, final: bool) -> bool:
        self._history.checked_at = None
        self._history.edits.before_step()
        sound = True
        for objective in self._state.objectives:
            self._state.take_turn(objective)
            sound = sound and self._probe()
        if final:  # also of the weights that a rollback has just brought back
            sound &= self._survives(self._watch.at_the_end())
        return sound

    def no_harmful_jump(self, recent: Sequence[MicroBatch]) -> bool:
        return self._survives(self._probes.harmful_jump(recent))

    def _probe(self) -> bool:
        return self.check() and self._survives(self._watch.divergence())

    def _survives(self, failure: Failure | None) -> bool:
        if failure:
            self._interventions.give_up(failure)
        return failure is None
