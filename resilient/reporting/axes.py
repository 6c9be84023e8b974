"""Chooses an axis for some values: its range, its spacing and its ticks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

LOG_FROM = 20  # the ratio of the range to its typical part at which even spacing hides the curve
MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    spread: Callable[[np.ndarray], np.ndarray]
    low: float  # both after `spread`
    high: float
    ticks: list[float]
    kind: str = ""

    def place(self, values: np.ndarray | list[float]) -> np.ndarray:
        """From 0 at the low end to 1 at the high end; outside that for a value that is off the axis."""
        return (self.spread(np.asarray(values, dtype=float)) - self.low) / (self.high - self.low)


def round_ticks(low: float, high: float, most: int = 5, smallest: float = 0.0) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    gap = max(smallest, next(unit * k for k in (1, 2, 5, 10, 20) if (high - low) / (unit * k) <= most))
    return [k * gap for k in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def attempt_axis(last: float) -> Axis:
    last = max(last, 1.0)
    return Axis(np.asarray, 0.0, last * 1.01, round_ticks(0, last, smallest=1.0))


def value_axis(kept: np.ndarray, abandoned: np.ndarray, spacing: str = "auto") -> Axis:
    """Fits all that was kept. What was abandoned widens it by half at most, so a blow-up does not flatten the rest.

    `spacing` is "auto", "even" or "powers of two".
    """
    kept = kept if kept.size else abandoned
    low, high = float(kept.min()), float(kept.max())
    if low > 0 and (spacing == "powers of two" or (spacing == "auto" and high > LOG_FROM * low)):
        base = 10.0 if spacing == "auto" else 2.0

        def logarithm(values: np.ndarray) -> np.ndarray:
            return np.log(np.maximum(values, 1e-300)) / math.log(base)

        start, end = _fit(logarithm, low, high, abandoned)
        powers = [base**power for power in round_ticks(start, min(end, 300), smallest=1.0)]
        if base == 10 and end - start < 2.5:
            powers = [k * 10.0**power for power in range(math.floor(start), math.ceil(end)) for k in (1, 3)]
            powers = [tick for tick in powers if start <= math.log10(tick) <= end]
        return Axis(logarithm, start, end, powers or [low], "log scale" if high > low else "")
    typical = float(np.percentile(np.abs(kept), 90))
    if spacing == "auto" and max(-low, high) > LOG_FROM * typical > 0:
        unit = 10.0 ** max(-6, math.floor(math.log10(typical)))

        def signed_logarithm(values: np.ndarray) -> np.ndarray:
            return np.arcsinh(values / unit) / math.log(10)

        start, end = _fit(signed_logarithm, low, high, abandoned)
        powers = round_ticks(start, end, smallest=1.0)
        sizes = [unit * 10.0 ** min(abs(power), 290) / 2 for power in powers]  # asinh(x) is close to log(2 x)
        ticks = [math.copysign(size, power) if power else 0.0 for size, power in zip(sizes, powers)]
        return Axis(signed_logarithm, start, end, ticks, "signed log scale")
    start, end = _fit(np.asarray, low, high, abandoned)
    return Axis(np.asarray, start, end, round_ticks(start, end, most=5 if spacing == "auto" else 4))


def _fit(
    spread: Callable[[np.ndarray], np.ndarray], low: float, high: float, abandoned: np.ndarray
) -> tuple[float, float]:
    low, high = map(float, spread(np.array([low, high])))
    if high - low <= max(1e-6 * abs(high), 1e-100):
        half = max(abs(high) / 2, 1e-100) if high and spread is np.asarray else 1.0
        low, high = low - half, high + half
    span = high - low
    if abandoned.size:
        least, most = map(float, spread(np.array([abandoned.min(), abandoned.max()])))
        low, high = max(min(low, least), low - span / 2), min(max(high, most), high + span / 2)
    return low - MARGIN * span, high + MARGIN * span
