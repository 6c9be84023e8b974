"""The short way through a step on one rank, for as long as nothing is due and nothing stands out.

It does what the general way would, bit for bit. It only spares the host the ballot, and the questions whose answers
are known ahead. A pass that turns out to be unusual is handed to the general way before its vote.

A step runs with cold caches, where each call here costs about 0.2% of a tiny model's step. So it has few.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from resilient.guard.health import thresholds
from resilient.guard.health.trend import REFRESH
from resilient.guard.insight.inspector import Inspector
from resilient.guard.insight.spikes import highest_usual
from resilient.guard.options import RecoveryOptions
from resilient.guard.recovery import policy
from resilient.guard.recovery.interventions import Interventions
from resilient.guard.recovery.probes import Probes
from resilient.guard.report import Report
from resilient.guard.rng import Draws
from resilient.guard.step.batches import Batch, LossFunction, MicroBatch
from resilient.guard.step.forward_backward import ForwardBackward
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.losses import Loss
from resilient.guard.step.update import Update, apply_update
from resilient.guard.step.vote import MAX_TERMS, Flags, Vote
from resilient.guard.torch_internals.names import backward_of_a_scalar
from resilient.guard.updater import Updater


class Routine:
    """Owns the number of steps that may yet take the short way, and the bounds within which they must stay.

    All that is saved is up to date after each step. The judges that only count the steps hear of them at the `end`.
    """

    def __init__(
        self, passes: tuple[LossRunner, ForwardBackward], probes: Probes, updater: Updater,
        interventions: Interventions, inspector: Inspector, draws: Draws, options: RecoveryOptions,
    ) -> None:  # fmt: skip
        self._strategy, self._interventions, self._inspector = probes.strategy, interventions, inspector
        self._state, self._objective, self._history = probes.state, probes.objective, probes.history
        self._outliers, self._checks, self._draws, self._options = updater.outliers, updater.checks, draws, options
        self._runner, self._local = passes
        self._recent, self._watched = probes.recent, probes.state.weights.buffers.watched()
        self.window: list[MicroBatch] = []  # of the step that is under way
        self._left = self._taken = 0
        self._lowest_rate = self._highest_rate = self._highest_loss = self._highest_peak = math.nan
        self._was_in_vain = False  # the last plan, as with a model that changes its attributes in each step

    def plan(self) -> None:
        """After a general step that has made an update."""
        objective, step, snapshot_steps = self._objective, self._state.step, self._options.snapshot_steps
        if (self._was_in_vain and step % REFRESH) or not self._is_calm():
            return
        self._left = min(
            (-1 - objective.trend.count) % thresholds.INTERVAL,
            (-1 - step) % snapshot_steps,
            self._outliers.quiet_updates(),
            self._checks.quiet_updates(),
            self._inspector.quiet_attempts(objective),
        )
        self._lowest_rate, self._highest_rate = self._inspector.quiet_rates(objective)
        self._was_in_vain, self._watched = False, self._state.weights.buffers.watched()
        self._set_bounds()

    def _is_calm(self) -> bool:
        state, history, trend = self._state, self._history, self._objective.trend
        counters, precision, buffers = state.counters, state.precision, state.weights.buffers
        is_recovering = counters.failed_attempts or counters.skips or counters.escalation or history.failed_update
        has_remedies = counters.rate_ceiling is not None or self._interventions.memory_plans
        devices = state.weights.devices | {own.device for own in buffers.watched().means}
        return not (
            trend.count < thresholds.YOUNG or trend.streak or trend.onset or is_recovering or has_remedies
            or state.step < self._interventions.trace_updates_until or history.awaits_an_attempt
            or precision.name != precision.usual or precision.name in precision.scaled
            or buffers.need_review() or devices != {self._local.zero.device}
        )  # fmt: skip

    def _set_bounds(self) -> None:
        """They hold until the trend renews its statistics."""
        trend = self._objective.trend
        absurd = trend.center + trend.limits().scale * thresholds.ABSURD_BATCH
        self._highest_loss = min(trend.ceiling, highest_usual(trend), absurd)
        self._highest_peak = trend.tolerance * thresholds.PEAK_JUMP

    def end(self) -> None:
        """Before the engine does anything else."""
        self._was_in_vain |= self._left > 0 and not self._taken
        taken, self._taken, self._left, self.window = self._taken, 0, 0, []
        if taken:
            self._checks.pass_over(taken)
            self._inspector.pass_over(self._objective, taken)
            self._interventions.skips.pass_over(taken)
            self._history.snapshots.retire_the_oldest()

    def step(self, loss_function: LossFunction, batch: Batch) -> Report | Update | None:
        """With that batch alone. Returns the update if it has failed.

        None leaves the step to the general way: all of it, or what follows the pass if there is a `window`.
        """
        state, objective, history = self._state, self._objective, self._history
        weights, trend, self.window = state.weights, objective.trend, []
        if not (self._left > 0 and batch.filled == 1) or batch.suspect or state.lost_samples.quarantine.entries:
            return None
        if weights.is_outdated() or not self._lowest_rate <= objective.total_rate <= self._highest_rate:
            return None
        if not weights.buffers.save_again():
            return None

        state.counters = state.counters.next_attempt()
        history.edits.before_step(state.step)
        rng_state = self._draws.before_pass() if batch.seed is None else {"seed": batch.seed}
        self.window = window = [micro_batch := MicroBatch(loss_function, batch, rng_state)]
        if not (loss := self._run(micro_batch)):
            return None
        vote, value, norm, peak, terms = self._measure(loss)
        is_usual = -math.inf < value < self._highest_loss and peak < self._highest_peak
        if not (is_usual and norm < self._outliers.largest_usual):
            self._local.take_over(objective, micro_batch, loss, None if vote else norm)
            return None

        state.lost_samples.count(micro_batch.size, 0)
        if vote:
            self._strategy.commit(vote)
        else:
            weights.buffers.others.commit()
        if not self._taken:
            history.snapshots.before_state_changes()
        rate, step = objective.learning_rate * state.counters.lr_scale, state.step + 1
        self._outliers.learn(window, norm)
        update = apply_update(state, objective, norm, value)
        if update.failure:
            return update

        if vote and vote.total.counted:
            state.counters = policy.after_update(state.counters, step, self._options, vote.weight)
        else:
            state.counters = state.counters.at_step(step)
        history.edits.after_update()
        trend.observe_judged(value, peak, rate, step, False, False)
        if trend.count % REFRESH == 0:
            self._set_bounds()
        self._recent.keep(micro_batch, False, state.step % thresholds.INTERVAL == 0)
        if not micro_batch.spoilt:
            self._recent.healthy_batch = micro_batch
        weights.clear_gradients()
        state.step, self.window, self._left, self._taken = step, [], self._left - 1, self._taken + 1
        state.trust.healthy_updates += 1
        attempt, precision = state.counters.attempt, state.precision.name
        return Report(True, step, attempt, precision, value, norm, update.clip_limit, 1.0, rate, terms)

    def _run(self, micro_batch: MicroBatch) -> Loss | None:
        """Forward and backward. None if either has raised."""
        runner, loss = self._runner, None
        self._state.weights.clear_gradients()
        try:
            loss = runner.first_forward(micro_batch)
            if loss.count is None:
                backward_of_a_scalar(loss.value)
            else:
                runner.backward(loss, 1.0, 1.0, 1)
            micro_batch.tell(runner.keeper)
        except Exception as error:
            self._local.take_over(self._objective, micro_batch, loss)
            self._local.failed(error)
            loss = None
        if self._draws.is_looking:
            self._draws.after_pass()
        return loss

    def _measure(self, loss: Loss) -> tuple[Vote | None, float, float, float, dict[str, float]]:
        """A vote if it takes one, the loss, the gradient's norm, the peak and the terms."""
        local, weights, terms = self._local, self._state.weights, loss.terms and _plain_terms(loss.terms)
        if loss.count is not None or terms is None or self._state.precision.news():
            local.take_over(self._objective, self.window[0], loss)
            vote = self._strategy.vote(Flags())
            is_sound = vote.sound and not vote.total.review_buffers
            return vote, vote.loss if is_sound else math.nan, vote.grad_norm, vote.first_peak, vote.terms
        norm, peak = weights.unscaled_norm(self._objective, 1.0), self._watched.peak()
        zero, value = local.zero, local.scalar(loss.value.detach())
        scalars = [value, zero if norm is None else norm, zero if peak is None else peak]
        if terms:
            scalars += map(local.scalar, terms.values())
        numbers = torch.stack(scalars).tolist()
        return None, numbers[0], numbers[1], numbers[2], dict(zip(terms, numbers[3:])) if terms else {}


def _plain_terms(terms: Mapping[str, Any]) -> dict[str, torch.Tensor] | None:
    """None unless each is a scalar tensor."""
    names = [name for name, own in terms.items() if type(own) is torch.Tensor and not own.ndim]
    if not len(names) == len(terms) <= MAX_TERMS:
        return None
    return {name: terms[name].detach() for name in sorted(names) if name != "loss"}
