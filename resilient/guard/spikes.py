"""What the loss has been lately, and so what counts as high or absurd. Plain numbers only."""

from __future__ import annotations

import math
import statistics
from copy import copy
from typing import Any, NamedTuple

HISTORY, YOUNG, REFRESH = 100, 20, 10
OPENING = range(40, 50)  # the healthy updates at which an early spike must have passed
ABSURD = 1e8  # one sample's loss, in typical losses
SMALLEST_SCALE = 0.01  # a converged model's loss is near zero, and its hard samples are not absurd
ABSURD_BATCH = 10.0  # a large batch must still stand out by this much
WILD = 1e8  # a whole batch so far out is left out, until it proves to be the new level
PEAK_JUMP, FIRST_PEAK = 1e7, 1e8  # a running statistic: against its last value, and when it has none
HARD_MEMORY = 1000  # updates
SWING = 1e3  # times the largest that an adversarial loss has been
RAISED = 1.5  # times the rate
# The keys are in users' checkpoints and never change. The attributes may be renamed.
SAVED_KEYS = {
    "first": "first_loss",
    "start": "early_median",
    "history": "losses",
    "best": "best_median",
    "opening_ceiling": "opening_ceiling",
    "center": "center",
    "deviation": "deviation",
    "peak": "peak",
    "count": "count",
    "streak": "streak",
    "center_rate": "center_rate",
    "best_rate": "best_rate",
    "rates": "rates",
    "hard": "hard_batches",
    "hard_loss": "hard_loss",
}


class Limits(NamedTuple):
    """The bounds between a hard batch and an absurd one."""

    center: float = 0.0
    scale: float = math.inf
    peak: float = math.inf

    def exceeded(self, loss: float, samples: int, peak: float) -> bool:
        return loss - self.center > self.scale * max(ABSURD / max(samples, 1), ABSURD_BATCH) or peak > self.peak

    def around(self, loss: float, peak: float) -> Limits:
        """Widened, so that `loss` and `peak` are ordinary."""
        return Limits(max(self.center, loss), max(self.scale, abs(loss)), max(self.peak, PEAK_JUMP * peak))


class SpikeDetector:
    """Owns the statistics of one loss.

    A loss is high when it passes the recent median by a margin, or has crept far above the best median.

    The margin is the largest of five deviations, half the median, a part of the progress since the start, and what
    rare hard batches add to the mean. The last two keep the jumps of a loss that is mostly near zero from counting.
    A run that diverges at once has no sound median,
    so its opening is also held against the first loss. `tolerance` multiplies every bound.
    """

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = math.inf if tolerance is None else tolerance
        self.first_loss: float | None = None
        self.early_median: float | None = None  # the median of the first steps
        self.reset()

    def reset(self) -> None:
        """Accept whatever comes next as the level."""
        self.losses: list[float] = []
        self.best_median = self.opening_ceiling = math.inf
        self.center, self.deviation, self.peak = 0.0, 0.0, 0.0
        self.count = self.streak = 0
        self.hard_batches: list[tuple[int, float]] = []  # (count, excess) of high losses with a healthy one before
        self.hard_loss = 0.0  # what those that recur add to the mean loss
        self.rates: list[float] = []  # the schedule's, at every `REFRESH`th of the losses
        self.center_rate = self.best_rate = math.inf  # the lowest under which those medians were measured

    def _margin(self, center: float) -> float:
        progress = max(0.0, (center if self.early_median is None else self.early_median) - center)
        earned = min(0.25 * progress, max(10 * abs(center), 0.01 * progress))
        return max(5 * self.deviation, 0.5 * abs(center), earned, self.hard_loss) or 1.0

    def bounds(self) -> tuple[float, float]:
        """The ordinary loss, and the ceiling above which a loss is high."""
        if self.count < YOUNG:
            return self.center, self.center + 10 * self.limits().scale if self.count else math.inf
        if self.count in OPENING and self.center > self.opening_ceiling:
            return self.first_loss or 0.0, self.opening_ceiling
        sudden = self.center + self.tolerance * self._margin(self.center)
        creeping = self._creeping_ceiling()
        return (self.center, sudden) if sudden <= creeping else (self.best_median, creeping)

    def _creeping_ceiling(self) -> float:
        return self.best_median + 4 * self.tolerance * self._margin(self.best_median)

    def explained_by_rate(self, loss: float, rate: float) -> bool:
        """Whether a high loss may be the price of a rate that the schedule has raised, as in a warm restart.

        That undoes some progress. A loss far above the untrained model's has blown up, whatever the rate.
        """
        rate_then = self.center_rate if self.bounds()[0] == self.center else self.best_rate
        untrained = self.first_loss or 0.0
        return rate > RAISED * rate_then and loss <= untrained + self.tolerance * max(2 * abs(untrained), 1.0)

    @property
    def settled(self) -> bool:
        """Whether the last healthy update speaks for the weights before it."""
        return not self.streak and (self.count >= OPENING.stop or self.losses[-1] <= self.opening_ceiling)

    def limits(self) -> Limits:
        scale = max(abs(self.center), self.deviation, 0.1 * ((self.early_median or 0.0) - self.center))
        scale = max(scale, 1.0 if self.count < YOUNG or not scale else SMALLEST_SCALE)
        peak = PEAK_JUMP * (self.peak + 1) if self.count else FIRST_PEAK
        return Limits(self.center, self.tolerance * scale, self.tolerance * peak)

    def observe(self, loss: float, peak: float, doubtful: bool = False, rate: float = 0.0) -> bool:
        """Take in an applied update; whether it was healthy. High ones raise `streak` and stay out of the history."""
        if doubtful or loss > self.bounds()[1]:
            if not self.streak:
                self.hard_batches = [*self.hard_batches[1 - HISTORY :], (self.count, loss - self.center)]
            self.streak += 1
            self.peak = self.peak if doubtful else peak
            return False
        self.streak, self.count, self.peak = max(0, self.streak - 1), self.count + 1, peak
        self.losses.append(loss)
        if self.first_loss is None:
            self.first_loss, self.opening_ceiling = loss, loss + self.tolerance * max(2 * abs(loss), 1.0)
        if self.count <= YOUNG or self.count % REFRESH == 0:
            del self.losses[:-HISTORY]
            ordered = sorted(self.losses)
            self.center = ordered[(len(ordered) - 1) // 2]
            self.hard_batches = [hard for hard in self.hard_batches if hard[0] > self.count - HARD_MEMORY]
            recurring = sorted(excess for _, excess in self.hard_batches)[:-1]
            self.hard_loss = sum(recurring) / (self.count - self.hard_batches[0][0] + REFRESH) if recurring else 0.0
            self.rates = [*self.rates[1 - HISTORY // REFRESH :], rate]
            self.center_rate = min(self.rates[: len(self.rates) // 2 + 1])
            if self.count >= YOUNG:
                self.deviation = _deviation(self.losses)
                # Only healthy losses move the median. If it is over the ceiling, that has come down, as the noise has.
                if self.center < self.best_median or self.center > self._creeping_ceiling():
                    self.best_median, self.best_rate = self.center, self.center_rate
                self.early_median = self.center if self.early_median is None else self.early_median
        return True

    def left_out_a_high_loss(self, update_follows: bool) -> None:
        """It counts towards the streak. A healthy update from the rest of its window would take one off again."""
        self.streak += 2 if update_follows else 1

    def state_dict(self) -> dict[str, Any]:
        return {key: copy(getattr(self, attribute)) for key, attribute in SAVED_KEYS.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, attribute in SAVED_KEYS.items():
            if key in state:  # format 1 began with fewer
                saved = state[key]
                setattr(self, attribute, list(saved) if isinstance(saved, (list, tuple)) else saved)


class SwingingLoss(SpikeDetector):
    """For a loss whose target other losses move, as in a GAN. It is high only far outside all that it has been.

    A size counts once it is `REFRESH` updates old, so that an explosion cannot raise its own ceiling.
    """

    def reset(self) -> None:
        super().reset()
        self.reach = 1.0

    def bounds(self) -> tuple[float, float]:
        reach = max(self.reach, abs(self.first_loss or 0.0))
        return self.center, self.tolerance * SWING * reach if self.count else math.inf

    @property
    def settled(self) -> bool:
        return not self.streak

    def limits(self) -> Limits:
        limits = super().limits()
        return limits._replace(scale=max(limits.scale, self.tolerance * self.reach))

    def observe(self, loss: float, peak: float, doubtful: bool = False, rate: float = 0.0) -> bool:
        healthy = super().observe(loss, peak, doubtful, rate)
        if len(self.losses) > REFRESH:
            self.reach = max(self.reach, abs(self.losses[-REFRESH - 1]))
        return healthy

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "reach": self.reach}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.reach = state["reach"]


def _deviation(history: list[float]) -> float:
    """From the differences of neighbours, so that a falling loss does not pass for a noisy one."""
    jumps = sorted(abs(b - a) for a, b in zip(history, history[1:]))
    return jumps[int(0.8 * len(jumps))] / 1.81  # the 80th percentile of |difference| for Gaussian noise


def recent_loss(state: dict[str, Any]) -> float | None:
    """The loss of the weights that a saved `SpikeDetector` belongs to."""
    return statistics.median(state["history"][-5:]) if state["history"] else None
