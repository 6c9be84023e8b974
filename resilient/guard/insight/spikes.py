"""Notices a finite spike of the loss that passes. Plain numbers only."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient.guard.health.thresholds import YOUNG
from resilient.guard.health.trend import LossTrend

DEVIATIONS, OF_WHAT_WAS_LEARNT = 10.0, 0.3
STEADY = 0.1  # a loss whose deviation is a smaller share of it has no heavy tail
LONGEST = 50  # updates; a longer rise is a new level


@dataclass
class Spike:
    step: int
    last_step: int
    usual: float
    loss: float  # at its peak
    windows: list[tuple[int, Any]] = field(default_factory=list)  # with their steps: the first, and the highest

    @property
    def height(self) -> float:
        return self.loss - self.usual

    def describe(self) -> str:
        when = f"step {self.step}" if self.step == self.last_step else f"steps {self.step} to {self.last_step}"
        return f"{when}: the loss rose from {self.usual:.3g} to {self.loss:.3g}, and came back."


def highest_usual(trend: LossTrend) -> float:
    return trend.center + DEVIATIONS * trend.deviation if trend.deviation else math.inf


class Spikes:
    """Owns the spike that is under way."""

    def __init__(self, trend: LossTrend) -> None:
        self._trend = trend
        self.open: Spike | None = None

    def is_usual(self, loss: float) -> bool:
        """If so, it need not be observed."""
        return self.open is None and not loss > highest_usual(self._trend)

    def observe(self, loss: float, step: int, window: Any = None) -> Spike | None:
        """Before the trend does. Returns a spike that has just passed."""
        trend, spike = self._trend, self.open
        if spike is None:
            if not self.is_usual(loss) and self._stands_out(loss):
                self.open = Spike(step, step, trend.center, loss, [(step, window)])
            return None
        if loss - spike.usual < min(spike.height / DEVIATIONS + 2 * trend.deviation, spike.height / 2):
            self.open = None
            return spike
        if loss > spike.loss:
            spike.loss, spike.windows = loss, [spike.windows[0], (step, window)]
        spike.last_step = step
        self.open = spike if step - spike.step < LONGEST else None
        return None

    def _stands_out(self, loss: float) -> bool:
        """Near zero, any hard batch is many deviations high, so it must also undo much of what was learnt."""
        trend, height = self._trend, loss - self._trend.center
        if trend.count < YOUNG or height < 2 * (max(trend.losses[-YOUNG:]) - trend.center):  # or it is still falling
            return False
        is_steady = trend.deviation < STEADY * abs(trend.center)
        return height > OF_WHAT_WAS_LEARNT * (trend.untrained - trend.center) / (DEVIATIONS if is_steady else 1)


class Carriers(NamedTuple):
    text: str = ""
    samples: Sequence[int] = ()  # in the dataset
    names: Sequence[str] = ()

    def row(self, spike: Spike) -> dict[str, Any]:
        """Of spikes.jsonl."""
        when = {"step": spike.step, "last_step": spike.last_step, "loss": spike.loss, "usual": spike.usual}
        message = f"{spike.describe()} {self.text}".rstrip()
        return when | {"samples": list(self.samples), "names": list(self.names), "message": message}
