"""What a loss has been, and so what counts as high or absurd. Plain numbers only; it decides nothing."""

from __future__ import annotations

import math
import statistics
from copy import copy
from typing import Any, NamedTuple

from resilient.guard.health import thresholds as t

HISTORY, REFRESH = 100, 10  # the losses that are kept, and how often their statistics are renewed
# The keys are in users' checkpoints and never change. The attributes may be renamed.
SAVED_KEYS = {"start": "untrained", "history": "losses", "hard": "hard_batches", "hard_loss": "tail"} | {
    key: key for key in ("rates", "count", "streak", "center", "deviation", "peak", "distance")
}
INTERVALS = ("best_interval", "onset", "before_edit")


class Limits(NamedTuple):
    """The bounds between a hard batch and an absurd one."""

    center: float = 0.0
    scale: float = math.inf
    peak: float = math.inf

    def exceeded(self, loss: float, samples: int, peak: float) -> bool:
        return loss - self.center > self.scale * max(t.ABSURD / max(samples, 1), t.ABSURD_BATCH) or peak > self.peak

    def around(self, loss: float, peak: float) -> Limits:
        """Widened, so that `loss` and `peak` are ordinary."""
        return Limits(max(self.center, loss), max(self.scale, abs(loss)), max(self.peak, t.PEAK_JUMP * peak))


class Interval(NamedTuple):
    step: int  # at its end, like the last two
    loss: float  # the median
    noise: float  # the standard error of that
    rate: float
    distance: float  # the sum of the run's rates so far


class LossTrend:
    """Owns the recent losses, the streak of high ones, and the best interval of the run."""

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = math.inf if tolerance is None else tolerance
        self.untrained = 0.0  # the loss at the start, or a higher one that the data has since given
        self.rates: list[float] = []  # the last ones
        self.distance = 0.0  # the sum of all rates
        self.best_interval: Interval | None = None
        self.onset: Interval | None = None  # the first of those in a row that have been above the best
        self.before_edit: Interval | None = None  # the best one before the caller changed the weights
        self.hard_batches: list[tuple[int, float]] = []  # (step, excess) of high losses that stood alone
        self.tail = 0.0  # what those add to the mean loss
        self.losses: list[float] = []
        self.center = self.deviation = self.peak = 0.0
        self.count = self.streak = 0

    def accept_the_streak(self) -> None:
        """Its losses are the level from now on. If all were left out, that is whatever comes next."""
        ceiling = self.ceiling
        self.losses = [loss for loss in self.losses[-self.streak :] if loss > ceiling]
        self.center = statistics.median_low(self.losses or [0.0])
        self.count, self.streak, self.deviation = len(self.losses), 0, 0.0

    @property
    def age(self) -> int:
        """The updates that it has seen, as long as they are few."""
        return len(self.rates)

    def margin(self, loss: float) -> float:
        """By how much a loss must pass this one to be clearly higher."""
        learnt = max(0.0, self.untrained - loss)
        earned = min(t.OF_WHAT_WAS_LEARNT * learnt, math.sqrt(abs(loss) * learnt))
        return self.tolerance * (max(t.DEVIATIONS * self.deviation, t.OF_THE_LOSS * abs(loss), earned, self.tail) or 1)

    @property
    def ceiling(self) -> float:
        return self.center + self.margin(self.center) if self.count else math.inf

    def is_beyond(self, factor: float, loss: float, earlier: float) -> bool:
        """Whether `loss` is `factor` times the untrained model's, and as many times an `earlier` one."""
        base = max(self.untrained, earlier)
        has_a_unit = factor < t.BLOWN_UP and base > 0 and min(self.losses, default=0) > 0  # else 0 is no landmark
        floor = min(1.0, t.WRECKED * base) if has_a_unit else 1.0
        return loss - base > self.tolerance * (factor - 1) * max(abs(base), self.deviation, self.tail, floor)

    def is_above_its_best(self, interval: Interval) -> bool:
        best = self.best_interval
        if best is None:
            return False
        least = max(t.OF_THE_MARGIN * self.margin(best.loss), self.tolerance * t.DEVIATIONS * best.noise, self.tail)
        return interval.loss - best.loss > least

    @property
    def rate_was_raised(self) -> bool:
        return bool(self.rates) and self.rates[-1] > t.RAISED * min(self.rates)

    @property
    def rate_rise(self) -> float:
        """The present rate over the usual one of the last updates, if it is higher."""
        rates = self.rates[-t.YOUNG :] or [0.0]
        return max(1.0, rates[-1] / (statistics.median_low(rates) or 1e-30))

    @property
    def steepest(self) -> float:
        """The largest change from one of the last losses to the next."""
        last = self.losses[-t.YOUNG :]
        return max((abs(b - a) for a, b in zip(last, last[1:])), default=math.inf)

    def limits(self) -> Limits:
        scale = max(abs(self.center), self.deviation, 0.1 * (self.untrained - self.center))
        scale = max(scale, 1.0 if self.count < t.YOUNG or not scale else t.SMALLEST_SCALE)
        peak = t.PEAK_JUMP * (self.peak + 1) if self.count else t.ABSURD
        return Limits(self.center, self.tolerance * scale, self.tolerance * peak)

    def observe(self, loss: float, peak: float, rate: float, step: int, doubtful: bool = False) -> None:
        """Take in an applied update. A `doubtful` one counts as high, and says nothing else."""
        self.observe_judged(loss, peak, rate, step, doubtful or loss > self.ceiling, doubtful)

    def observe_judged(self, loss: float, peak: float, rate: float, step: int, high: bool, doubtful: bool) -> None:
        self.rates.append(rate)
        self.distance += rate
        hard, excess = self.hard_batches, loss - self.center
        if high and not self.streak:
            hard.append((step, excess))
        elif hard and hard[-1][0] == step - 1 and t.OUTLIER * excess > hard[-1][1]:  # it did not stand alone
            hard.pop()
        self.streak = self.streak + 1 if high else max(0, self.streak - 1)
        if doubtful:
            return
        self.count, self.peak = self.count + 1, peak
        self.losses.append(loss)
        if self.count <= t.YOUNG or self.count % REFRESH == 0:
            self._refresh(step)

    def _refresh(self, step: int) -> None:
        del self.losses[:-HISTORY], self.rates[:-HISTORY]
        self.center = statistics.median_low(self.losses)
        self.deviation = _deviation(self.losses[: len(self.losses) - self.streak]) if self.count >= t.YOUNG else 0.0
        self.hard_batches = [hard for hard in self.hard_batches if hard[0] > step - t.TAIL_MEMORY]
        recurring = sorted(excess for _, excess in self.hard_batches)[:-1]
        self.tail = sum(recurring) / (step - self.hard_batches[0][0] + REFRESH) if recurring else 0.0
        if self.age == 1:
            self.untrained, self.best_interval = self.center, self.interval(0)

    def rate_was_cut(self, factor: float) -> None:
        """The earlier rates are cut too, or a warm-up that climbs back to them would pass for a restart."""
        self.rates = [factor * rate for rate in self.rates]

    def left_out_a_high_loss(self, update_follows: bool) -> None:
        """It counts towards the streak. A healthy update from the rest of its window would take one off again."""
        self.streak += 2 if update_follows else 1

    def interval(self, step: int, length: int = t.INTERVAL) -> Interval:
        """Of the last `length` losses, of which there must be one."""
        losses = self.losses[-length:]
        noise = _deviation(losses) / math.sqrt(len(losses))
        return Interval(step, statistics.median(losses), noise, self.rates[-1], self.distance)

    def state_dict(self) -> dict[str, Any]:
        intervals = {key: (own := getattr(self, key)) and list(own) for key in INTERVALS}
        return {key: copy(getattr(self, attribute)) for key, attribute in SAVED_KEYS.items()} | intervals

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, attribute in SAVED_KEYS.items():
            setattr(self, attribute, list(state[key]) if isinstance(state[key], (list, tuple)) else state[key])
        for key in INTERVALS:
            setattr(self, key, state[key] and Interval(*state[key]))


def _deviation(losses: list[float]) -> float:
    """From the differences of neighbours, so that a falling loss does not pass for a noisy one."""
    jumps = sorted(abs(b - a) for a, b in zip(losses, losses[1:]))
    return jumps[int(0.8 * len(jumps))] / 1.81 if jumps else 0.0  # 1.81 is that percentile for Gaussian noise
