"""What the loss has been lately, and so what counts as high or absurd. Plain numbers only."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

HISTORY, YOUNG, REFRESH = 100, 20, 10
OPENING = range(40, 50)  # the calm updates at which an early spike must have passed
ABSURD = 1e4  # one sample's loss, in typical losses
SMALLEST_SCALE = 0.01  # a converged model's loss is near zero, and its hard samples are not absurd
ABSURD_BATCH = 10.0  # a large batch must still stand out by this much
WILD = 1e6  # a whole batch so far out is left out, until it proves to be the new level
PEAK_JUMP, FIRST_PEAK = 1e3, 1e6  # a running statistic: against its last value, and when it has none


@dataclass(frozen=True)
class Limits:
    """The bounds between a hard batch and an absurd one."""

    center: float = 0.0
    scale: float = math.inf
    peak: float = math.inf

    def exceeded(self, loss: float, samples: int, peak: float) -> bool:
        return loss - self.center > self.scale * max(ABSURD / max(samples, 1), ABSURD_BATCH) or peak > self.peak

    def around(self, loss: float, peak: float) -> Limits:
        """Widened, so that `loss` and `peak` are ordinary."""
        return replace(
            self,
            center=max(self.center, loss),
            scale=max(self.scale, abs(loss)),
            peak=max(self.peak, PEAK_JUMP * peak),
        )


class Level:
    """A loss is high when it passes the recent median by a margin, or has crept far above the best median.

    The margin is the largest of five deviations, half the median, and a part of the progress since the start. The
    last keeps the jumps of a loss that is near zero from counting. A run that diverges at once has no sound median,
    so its opening is also held against the first loss. `tolerance` multiplies every bound.
    """

    def __init__(self, tolerance: float | None) -> None:
        self.tolerance = math.inf if tolerance is None else tolerance
        self.first: float | None = None
        self.start: float | None = None  # the median of the first steps
        self.reset()

    def reset(self) -> None:
        """Accept whatever comes next as the level."""
        self.history: list[float] = []
        self.best = self.opening_ceiling = math.inf
        self.center, self.deviation, self.peak = 0.0, 0.0, 0.0
        self.count = self.streak = 0

    def _margin(self, center: float) -> float:
        progress = max(0.0, (center if self.start is None else self.start) - center)
        earned = min(0.25 * progress, max(10 * abs(center), 0.01 * progress))
        return max(5 * self.deviation, 0.5 * abs(center), earned) or 1.0

    def bounds(self) -> tuple[float, float]:
        """The ordinary loss, and the ceiling above which a loss is high."""
        if self.count < YOUNG:
            return self.center, self.center + 10 * self.limits().scale if self.count else math.inf
        if self.count in OPENING and self.center > self.opening_ceiling:
            return self.first or 0.0, self.opening_ceiling
        sudden = self.center + self.tolerance * self._margin(self.center)
        creeping = self.best + 4 * self.tolerance * self._margin(self.best)
        return (self.center, sudden) if sudden <= creeping else (self.best, creeping)

    @property
    def settled(self) -> bool:
        """Whether the last calm update speaks for the weights before it."""
        return not self.streak and (self.count >= OPENING.stop or self.history[-1] <= self.opening_ceiling)

    def limits(self) -> Limits:
        scale = max(abs(self.center), self.deviation, 0.1 * ((self.start or 0.0) - self.center))
        scale = max(scale, 1.0 if self.count < YOUNG or not scale else SMALLEST_SCALE)
        peak = PEAK_JUMP * (self.peak + 1) if self.count else FIRST_PEAK
        return Limits(self.center, self.tolerance * scale, self.tolerance * peak)

    def observe(self, loss: float, peak: float, doubtful: bool = False) -> bool:
        """Take in an applied update; whether it was calm. High ones raise `streak` and stay out of the history."""
        if doubtful or loss > self.bounds()[1]:
            self.streak += 1
            self.peak = self.peak if doubtful else peak
            return False
        self.streak, self.count, self.peak = max(0, self.streak - 1), self.count + 1, peak
        self.history.append(loss)
        if self.first is None:
            self.first, self.opening_ceiling = loss, loss + self.tolerance * max(2 * abs(loss), 1.0)
        if self.count <= YOUNG or self.count % REFRESH == 0:
            del self.history[:-HISTORY]
            ordered = sorted(self.history)
            self.center = ordered[(len(ordered) - 1) // 2]
            if self.count >= YOUNG:
                self.deviation = _deviation(self.history)
                self.best = min(self.best, self.center)
                self.start = self.center if self.start is None else self.start
        return True

    def state_dict(self) -> dict[str, Any]:
        return {**{key: value for key, value in vars(self).items() if key != "tolerance"}, "history": self.history[:]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in self.state_dict()}, history=list(state["history"]))


def _deviation(history: list[float]) -> float:
    """From the differences of neighbours, so that a falling loss does not pass for a noisy one."""
    jumps = sorted(abs(b - a) for a, b in zip(history, history[1:]))
    return jumps[int(0.8 * len(jumps))] / 1.81  # the 80th percentile of |difference| for Gaussian noise


def recent_loss(state: dict[str, Any]) -> float | None:
    """The loss of the weights that a saved `Level` belongs to."""
    return statistics.median(state["history"][-5:]) if state["history"] else None


def model_is_to_blame(
    now: float, control: float | None, trusted: float, trusted_then: float, base: float, ceiling: float
) -> bool:
    """Tell a loss that has blown up from one whose data or objective has changed.

    Args:
        now: The present weights on the present data.
        control: The present weights on a batch from before the rise.
        trusted: The trusted weights on the present data.
        trusted_then: The trusted weights on the data of their own time.
        base: The ordinary loss; `ceiling` is where high begins.
    """
    if now <= ceiling or not math.isfinite(trusted):
        return False
    if not math.isfinite(now):
        return True
    margin = ceiling - base
    if control is not None and control < base + 0.5 * margin:
        return False
    if trusted_then > now - 0.1 * margin:  # so early a snapshot that it was no better than this
        return trusted - trusted_then < 0.5 * (now - base)
    return now - trusted > max(0.6 * (now - trusted_then), 0.1 * margin)
