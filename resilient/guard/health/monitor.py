"""The one judge of a finite loss. All methods are collective.

A threshold only raises a question: do earlier weights do better on the same batches? Unless the answer is plain to
see, it counts only for a loss that `descent` shows to be a sign of health.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence

from resilient.guard.diagnosis import hidden_state
from resilient.guard.events import EventLog, Failure
from resilient.guard.health import thresholds as t
from resilient.guard.health.descent import Descent
from resilient.guard.health.trend import Interval
from resilient.guard.options import RecoveryOptions
from resilient.guard.recovery import policy
from resilient.guard.recovery.explanations import NO_ROOM_TO_TEST
from resilient.guard.recovery.history import EVIDENCE, Which
from resilient.guard.recovery.probes import Probes
from resilient.guard.step.batches import MicroBatch

log = logging.getLogger("resilient")
ABOVE_ITS_BEST = "above its best"


class HealthMonitor:
    """Returns a failure where an experiment has shown one. It keeps one loss's trend up to date."""

    def __init__(self, probes: Probes, events: EventLog, options: RecoveryOptions) -> None:
        self._probes, self._descent, self._events, self._options = probes, Descent(probes), events, options
        self._state, self._history = probes.state, probes.history
        self._objective, self._trend = probes.objective, probes.objective.trend

    @property
    def _is_judged(self) -> bool:
        """Until it has turned out to be no sign of health."""
        state, name = self._state, self._objective.name
        return not (self._objective.may_rise or name in state.counters.unjudged or name in state.hidden_state)

    def is_due(self) -> bool:
        """Whether `after_attempt` may have anything to do."""
        trend = self._trend
        return bool(trend.streak or self._objective.swings or len(trend.rates) == 1 or trend.count % t.INTERVAL == 0)

    def after_attempt(self, updated: bool, check: Callable[[], bool]) -> Failure | None:
        """`check` repairs damage to the state, which would be the simpler cause. It is False if it has rolled back."""
        trend, step = self._trend, self._state.step
        lasting = trend.streak >= self._options.spike_steps
        if not (updated or lasting):
            return None
        loss = trend.losses[-1] if trend.losses else trend.center
        high = lasting or (trend.streak > 1 and trend.is_beyond(t.WRECKED, loss, trend.center))
        # A loss cannot show damage that comes before it has a level, or that another loss makes up for.
        unseen = trend.age == 1 or (self._objective.swings and step % min(self._options.trust_steps, t.YOUNG) == 0)
        if high or unseen or trend.streak == 2:
            asks = self._probes.jumped() or (high and trend.is_beyond(t.BLOWN_UP, loss, trend.center))
            if (asks or high) and not check():
                return None
            if (asks or (high and self._may_be_a_sign())) and (failure := self.blow_up(lasting=lasting)):
                return failure
        if lasting:
            self._accept_the_rise()
        return self._end_interval() if trend.count and trend.count % t.INTERVAL == 0 else None

    def verify(self, final: bool) -> Failure | None:
        """Of weights that no loss has followed yet."""
        if final:
            self._events.withdraw(ABOVE_ITS_BEST)
        if self._objective.name in self._state.hidden_state and not self._probes.jumped():
            return None
        return self.blow_up(lasting=True, final=final)

    def blow_up(self, batches: Sequence[MicroBatch] = (), lasting: bool = False, final: bool = False) -> Failure | None:
        """A failure if the loss is high on `batches`, by default the last ones, and the trusted weights do better."""
        trend, probes, jumped = self._trend, self._probes, self._probes.jumped()
        batches = batches or self._probes.recent.last(EVIDENCE if jumped else min(trend.streak, EVIDENCE))
        now = probes.mean_loss(batches)
        if now is None or (now <= trend.ceiling and math.isfinite(now) and not jumped):
            return NO_ROOM_TO_TEST if now is None and jumped and batches else None
        if failure := probes.wrecked_frozen(trend.center, now):
            return failure
        if math.isfinite(now) and probes.caller_edited_weights():
            return None
        worse_than_it_was = not (now <= trend.ceiling or (math.isfinite(now) and probes.healthy_batch_passes()))
        if not (worse_than_it_was or jumped):
            return None
        with self._history.trusted_weights() as found:
            then = probes.mean_loss(batches) if found else None
        if then is None or not math.isfinite(then):
            return None
        trusted_are_better = now - then >= max(t.MODELS_SHARE * (now - trend.center), trend.margin(then))
        if jumped and (worse_than_it_was or trusted_are_better):  # early in a run, they may not have learnt much
            return probes.diverged(now, then, batches[-1], jumped)
        if not trusted_are_better:
            return None
        plain_to_see = trend.is_beyond(t.BLOWN_UP, now, then)
        if plain_to_see or (self._is_grave(now, then, lasting, final) and self._is_a_fault("newest", now - then)):
            return probes.diverged(now, then, batches[-1], None)
        if final and self._is_judged:
            message = (
                f"At step {self._state.step} the loss is {now:.3g}, where the last trusted weights give {then:.3g}."
            )
            self._events.warn(ABOVE_ITS_BEST, message, update=True)
        return None

    def _is_grave(self, now: float, then: float, lasting: bool, final: bool) -> bool:
        """A run often comes back from a spike, above all at its start or when the schedule has raised the rate."""
        trend = self._trend
        if not lasting or trend.age < t.INTERVAL:
            return (lasting or trend.age >= t.INTERVAL) and trend.is_beyond(t.WRECKED, now, then)
        if trend.rate_was_raised:
            return trend.is_beyond(t.FAR, now, then) or (final and now > trend.untrained)
        return final or now - then > t.OF_WHAT_WAS_LEARNT * (trend.untrained - then)

    def _accept_the_rise(self) -> None:
        self._trend.accept_the_streak()
        if changed := self._history.frozen.changed():
            message = f"The frozen {changed[0]} has changed, and the loss has risen. No rollback can undo that."
            self._events.warn("frozen weights", message)
        self._follow_an_edit()

    def _follow_an_edit(self) -> bool:
        """If the caller has changed the weights, the earlier intervals say nothing, and no rollback may undo it."""
        trend = self._trend
        if edited := self._probes.caller_edited_weights():
            earlier = filter(None, [trend.before_edit, trend.best_interval])
            trend.before_edit = min(earlier, key=lambda own: own.loss, default=None)
            trend.best_interval = trend.onset = None
            self._history.is_outdated = True
        return edited

    def _end_interval(self) -> Failure | None:
        trend, step = self._trend, self._state.step
        best = trend.best_interval
        last = trend.interval(step, t.INTERVAL if best and best.step else t.INTERVAL // 2)  # at first it falls fast
        if best and not best.step:
            trend.untrained = max(trend.untrained, *sorted(trend.losses[:5])[2:3])
        if best is None or not trend.is_above_its_best(last):
            if best is None or not best.step or last.loss < best.loss:
                trend.best_interval = best = last
            if last.loss <= best.loss + 2 * best.noise and last.rate <= t.RAISED * best.rate:  # as good, and newer
                self._history.snapshots.mark_best()
            trend.onset = None
            return None
        if self._follow_an_edit() or not self._is_judged:
            return None
        trend.onset = trend.onset or last
        intervals = (step - trend.onset.step) // t.INTERVAL
        due = intervals.bit_count() <= 1 or intervals == t.LASTING // t.INTERVAL  # ever more rarely
        grave = trend.is_beyond(t.FAR, last.loss, best.loss) or intervals
        return self._collapse(last, best, final=False) if due and grave else None

    def at_the_end(self) -> Failure | None:
        """The weights are to be used, so a loss that is far above its best has no time left to come back."""
        trend = self._trend
        if not trend.losses:
            return None
        last, best = trend.interval(self._state.step, t.YOUNG), trend.best_interval
        if (edit := trend.before_edit) and last.loss - edit.loss > trend.margin(edit.loss):
            self._warn_of(last, edit, " The weights were changed between two steps after that.")
        if best is None or not (trend.onset or trend.is_above_its_best(last)):
            return None
        if trend.is_beyond(t.BLOWN_UP, last.loss, best.loss):
            self._warn_of(last, best)
        if not self._is_judged or self._probes.caller_edited_weights():
            return None
        return self._collapse(last, best, final=True)

    def _warn_of(self, last: Interval, best: Interval, more: str = "") -> None:
        rise = f"it has risen from {best.loss:.3g} at step {best.step} to {last.loss:.3g}"
        message = f"At step {last.step} the loss is far above its best: {rise}.{more}"
        self._events.warn(ABOVE_ITS_BEST, message, update=True)

    def _collapse(self, last: Interval, best: Interval, final: bool) -> Failure | None:
        """A failure if the weights of the best interval do far better, and the run is unlikely to come back."""
        trend, probes, batches = self._trend, self._probes, self._probes.recent.last(t.YOUNG)
        if failure := probes.wrecked_frozen(best.loss, last.loss):
            return failure
        if not self._may_be_a_sign():
            return None
        now = probes.standing(batches)
        with self._history.trusted_weights(best.step) as found:
            then = probes.standing(batches) if found else None
        if now is None or then is None:
            if final and last.loss - best.loss > trend.margin(best.loss):
                self._warn_of(last, best)
            return None
        lost, onset = now.loss - then.loss, trend.onset or last
        if lost <= max(0.0, t.MODELS_SHARE * (last.loss - best.loss)):  # the data has changed, or the rise has passed
            trend.best_interval, trend.onset = best._replace(loss=min(then.loss, last.loss)), None
            trend.untrained = max(trend.untrained, trend.best_interval.loss)
            return None
        lasting = final or last.step - onset.step >= t.LASTING
        learnt, margin = trend.untrained - then.loss, trend.margin(then.loss)
        blind = now.spread < (t.MUCH_THE_SAME_ANSWER if lasting else t.SAME_ANSWER) * then.spread
        far = trend.is_beyond(t.FAR, now.loss, then.loss)
        grave = blind or far or (lasting and lost > t.UNLEARNT * max(learnt, 2 * margin))
        if grave and self._is_a_fault(best.step, 0 if blind else lost):  # no design wants the same answer for all
            text = (
                f"the loss has {'blown up' if far else 'collapsed'} from {best.loss:.3g} at step {best.step} to "
                f"{last.loss:.3g} while the learning rate went from {best.rate:.3g} to {onset.rate:.3g}. The model "
                f"{'gives every sample much the same answer' if blind else 'has lost much of what it had learnt'}, "
                f"and on the same batches the weights of then give {then.loss:.3g}"
            )
            return Failure("diverged" if far else "collapsed", text, rates=(best.rate, onset.rate))
        if final and self._is_judged and lost > t.OF_WHAT_WAS_LEARNT / 2 * max(learnt, margin):
            self._warn_of(last, best, f" On the same batches, the weights of then give {then.loss:.3g}.")
        return None

    def _may_be_a_sign(self) -> bool:
        """The cheapest question comes first, since each run of a loss with hidden state changes that state."""
        kept = self._descent.state_kept(self._probes.recent.last(1)) if self._is_judged else None
        if kept == "hidden":
            self._state.hidden_state.add(self._objective.name)
            self._events.warn(*hidden_state.warning(self._objective.name))
        return self._stop_judging("it keeps state from step to step") if kept else self._is_judged

    def _is_a_fault(self, earlier: Which, rise: float) -> bool:
        """Whether it is one that the `earlier` weights do better. If it turns out not to be, the judging ends."""
        state, trend, descent = self._state, self._trend, self._descent
        batches = self._probes.recent.last(t.YOUNG)
        if not batches or not self._may_be_a_sign():
            return False
        distance = (trend.onset or trend).distance
        if policy.has_risen_again(state.counters, distance) and t.MODELS_SHARE * rise > trend.steepest:
            return self._stop_judging("it rose again, as gently and after as much training, at a lower rate")
        with self._history.trusted_weights(earlier):
            before = [descent.follows_its_gradient(batch) for batch in (batches[0], batches[-1])]
        answers = before + [descent.follows_its_gradient(batch) for batch in (batches[0], batches[-1])]
        if answers.count(False) > 1:
            return self._stop_judging("training does not follow its slope")
        if shown := True in answers and False not in answers:
            state.counters = policy.after_rise(state.counters, (trend.best_interval or trend).distance, distance)
        return shown

    def _stop_judging(self, why: str) -> bool:
        state, name = self._state, self._objective.name
        message = (
            f"The loss has risen, but that is no sign of a fault here, since {why}. Only a blow-up will be undone."
        )
        counters, state.counters = state.counters, policy.after_acquittal(state.counters, name)
        if state.counters.lr_scale > counters.lr_scale:
            self._events.warn("rise by design", f"{message} The cut of the learning rate is taken back.")
        elif self._probes.ranks.first:
            log.info("%s", message)
        return False
