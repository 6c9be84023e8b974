"""Puts batches to the present and to the trusted weights, to learn whether the model is to blame. All collective."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from resilient.guard.batches import MicroBatch
from resilient.guard.events import Failure
from resilient.guard.history import History
from resilient.guard.incidents import Incidents
from resilient.guard.recovery.divergence import Standing, model_is_to_blame
from resilient.guard.spikes import Limits
from resilient.guard.state.registry import TrainState
from resilient.guard.strategy import Strategy
from resilient.guard.trials import Outcome, RunTrial, Trial

FAR_ABOVE = 10  # times the loss of the untrained weights


class Probes:
    """Owns nothing, and leaves the state as it was."""

    def __init__(self, state: TrainState, strategy: Strategy, history: History, incidents: Incidents) -> None:
        self._state, self._strategy, self._history, self._incidents = state, strategy, history, incidents

    def only_present_weights_fail(self, own: Sequence[MicroBatch], precision: str, loss_scale: float) -> bool:
        """Whether each rank's `own` micro-batches pass on the trusted weights, and still fail on the present ones."""
        with self._history.trusted_weights() as loss_then, self._strategy.trials() as run:
            passed = loss_then is not None and not any(
                run(Trial(batch, precision, loss_scale=1.0)).symptom(Limits()) for batch in own
            )
        with self._strategy.trials() as run:
            proven = passed and all(run(Trial(b, precision, loss_scale=loss_scale)).symptom(Limits()) for b in own)
        return all(self._strategy.ranks.gather(proven))

    def divergence(self, batches: Sequence[MicroBatch]) -> Failure | None:
        """A failure if the loss on `batches` is high through the model's own fault."""
        state, healthy = self._state, self._history.recent.healthy_batch
        base, ceiling = state.objective.spikes.bounds()
        state.weights.buffers.save()
        now = self._mean_loss(batches)
        if now is None or (now <= ceiling and math.isfinite(now)):
            return None
        if failure := self.wrecked_frozen(base, now):
            return failure
        if math.isfinite(now) and state.objective.spikes.explained_by_rate(now, state.objective.total_rate):
            return None
        if math.isfinite(now) and self.caller_edited_weights():
            return None
        on_healthy = self._mean_loss([healthy] if healthy else [])
        with self._history.trusted_weights() as then:
            trusted = None if then is None else self._mean_loss(batches)
        if trusted is None or then is None:
            return None
        if not model_is_to_blame(now, on_healthy, trusted, then, base, min(ceiling, 1e300)):
            return None
        at_rate = f" at a learning rate of {state.objective.learning_rate * state.counters.lr_scale:.3g}"
        text = (
            f"the loss has blown up from {base:.3g} to {now:.3g}{at_rate}, "
            f"where the last trusted weights give {trusted:.3g}"
        )
        incident = self._incidents.save("diverged", 0, batches[-1], text, state.precision.name, 1.0)
        return Failure("diverged", text, incident=incident)

    def wrecked_from_the_start(self) -> Failure | None:
        """Damage that comes before the first loss would pass for the level that training starts from."""
        if not any(self._strategy.ranks.gather(self._history.edits.have_doubled_since_the_start())):
            return None
        for objective in self._state.objectives:
            self._state.take_turn(objective)
            if (first := objective.spikes.first_loss) is None:
                continue
            with self._history.trusted_weights() as then:
                trusted = None if then is None else self._mean_loss(self._history.recent.last_window)
            if trusted is not None and first - trusted > FAR_ABOVE * objective.spikes.tolerance * max(abs(trusted), 1):
                text = f"the weights grew in the first step, and gave a loss of {first:.3g}"
                return Failure("diverged", f"{text}, where those that the run began with give {trusted:.3g}")
        return None

    def jumped_weights(self) -> Failure | None:
        """Where the losses swing, they cannot show a wrecked update, but the weights can."""
        names = self._strategy.ranks.gather(self._history.edits.jumped())
        if (name := next(filter(None, names), None)) is None:
            return None
        text = f"{name} has changed far more in one step than it does in training"
        return Failure("diverged", text, module=name.rpartition(".")[0] or None)

    def harmful_jump(self, batches: Sequence[MicroBatch]) -> Failure | None:
        """A failure if the weights have jumped, and now do worse on `batches` than at the start.

        The loss alone may not show it: a wrecked classifier can be right on one batch, and is never far above chance.
        """
        if (failure := self.jumped_weights()) is None or self.caller_edited_weights():
            return None
        self._state.weights.buffers.save()
        now, spikes = self._mean_loss(batches), self._state.objective.spikes
        if now is None or (first := spikes.first_loss) is None:
            return None
        usual = min(first, spikes.bounds()[0])  # a young run's level may be that of the wrecked weights already
        if now <= usual + max(abs(usual), abs(first)):
            return None
        return replace(failure, text=f"{failure.text}, and the loss has gone from {usual:.3g} to {now:.3g}")

    def wrecked_frozen(self, usual_loss: float, loss: float) -> Failure | None:
        if (name := self._history.wrecked_frozen()) is None:
            return None
        text = f"the frozen {name} has been overwritten, and the loss has gone from {usual_loss:.3g} to {loss:.3g}"
        return Failure("state", text, module=name.rpartition(".")[0] or None, frozen=name)

    def loss_after_rollback(self) -> tuple[float, float] | None:
        """If the restored weights do not give the loss that they once gave: what they give, and what they gave."""
        spikes, healthy = self._state.objective.spikes, self._history.recent.healthy_batch
        self._state.weights.buffers.save()
        now, (base, ceiling) = self._mean_loss([healthy] if healthy else []), spikes.bounds()
        return (now, base) if now is not None and now > ceiling else None

    def against_the_best(self) -> tuple[Standing, Standing] | None:
        """The present weights and those of the best stretch, on the same recent batches."""
        history = self._history
        batches = list(history.recent.batches or history.recent.last_window)
        self._state.weights.buffers.save()
        now = self._standing(batches)
        with history.trusted_weights("best") as then:
            best = None if then is None else self._standing(batches)
        return (now, best) if now and best else None

    def _standing(self, batches: Sequence[MicroBatch]) -> Standing | None:
        with self._strategy.trials(together=True) as run:
            outcomes = [self._comparable(batch, run) for batch in batches if batch.share]
        own = [(outcome.loss, outcome.spread) for outcome in outcomes if outcome.sound]
        pairs = [pair for ranks_own in self._strategy.ranks.gather(own) for pair in ranks_own]
        return Standing(*map(statistics.median, zip(*pairs))) if pairs else None

    def _comparable(self, batch: MicroBatch, run: RunTrial) -> Outcome:
        trial = Trial(batch, self._state.precision.name, batch.kept if batch.dropped else None, comparable=True)
        outcome = run(trial)
        return run(replace(trial, loss_scale=1.0)) if outcome.error else outcome  # the loss may take gradients itself

    def parameters_read(self) -> set[str]:
        """Those that the last window's forward uses on any rank."""
        self._state.weights.buffers.save()
        with self._strategy.trials() as run:
            outcomes = [self._comparable(batch, run) for batch in self._history.recent.last_window[:1] if batch.share]
        return set().union(*self._strategy.ranks.gather({name for own in outcomes for name in own.parameters_read}))

    def looks_blown_up(self) -> bool:
        """Whether the weights have been getting worse or larger, so that a lower rate might help."""
        return self._state.objective.spikes.streak > 1 or any(
            self._strategy.ranks.gather(self._history.edits.have_grown())
        )

    def caller_edited_weights(self) -> bool:
        return any(self._strategy.ranks.gather(self._history.edits.recent()))

    def _mean_loss(self, batches: Sequence[MicroBatch]) -> float | None:
        """Over all ranks."""
        with self._strategy.trials(together=True) as run:
            own = [self._loss(batch, run) for batch in batches if batch.share]
        losses = [loss for ranks_own in self._strategy.ranks.gather(own) for loss in ranks_own if loss is not None]
        return sum(losses) / len(losses) if losses else None

    def _loss(self, batch: MicroBatch, run: RunTrial) -> float | None:
        """Infinite when the pass fails twice, the second time in the widest precision.

        A lack of memory says nothing about the weights, so fewer samples are tried. None if even that does not fit.
        """
        precision, rows = self._state.precision, batch.kept
        for name in (precision.name, [precision.name, *precision.wider()][-1]):
            outcome = run(Trial(batch, name))
            while outcome.symptom(Limits()) == "memory" and batch.can_be_cut and len(rows) > 1:
                outcome = run(Trial(batch, name, rows := rows[: len(rows) // 2]))
            if outcome.error is None and math.isfinite(outcome.loss):
                return outcome.loss
        return None if outcome.symptom(Limits()) == "memory" else math.inf
