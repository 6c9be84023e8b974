"""The numbers in a batch: their usual range, and which of them cannot be data."""

from __future__ import annotations

import math
from collections import deque
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from resilient.common.nests import named_arrays
from resilient.guard.health import thresholds as t

NINES = [10**digits - 1 + rest for digits in range(3, 10) for rest in (0, 0.9, 0.99)]
LIMITS = [2**bits - less for bits in (15, 16, 31, 32, 63) for less in (0, 1)] + [65504, 9.96921e36, 3.4028235e38]
MISSING_CODES = [sign * code for code in NINES + LIMITS for sign in (1, -1)] + [-99]  # 9.96921e36 is netCDF's
SAMPLED, MOST_ARRAYS = 16, 64  # batches, and arrays of each
NUMBERS = {"float64", "float32", "float16", "bfloat16", "int64", "int32", "int16"}


class Range(NamedTuple):
    low: float
    high: float

    def distance(self, value: float, least_width: float = 0.0) -> float:
        """In widths of the range."""
        outside, width = max(self.low - value, value - self.high, 0.0), max(self.high - self.low, least_width)
        return outside / width if width else math.inf if outside else 0.0


class Odd(NamedTuple):
    """An array of a batch that holds a value far outside its usual range."""

    value: float
    usual: Range
    impossible: bool  # it cannot be data
    mostly: bool = False  # most of its values are outside that range

    def describe(self, name: str) -> str:
        return f"{name} held {self.value:.6g}, and is usually from {self.usual.low:.3g} to {self.usual.high:.3g}"


class UsualRanges:
    """Owns the least and the greatest value of each array in some recent batches. They stay on its device."""

    def __init__(self) -> None:
        self._sampled: deque[dict[str, torch.Tensor]] = deque(maxlen=SAMPLED)

    def sample(self, data: Any) -> None:
        self._sampled.append({name: torch.stack(torch.aminmax(own)) for name, own in numbers_in(data).items()})

    def of(self, name: str) -> Range | None:
        """From the median of each end, so that corrupt batches among them do not widen it."""
        pairs = [(own[name].tolist(), _codes(own[name].dtype)) for own in self._sampled if name in own]
        lows, highs = (
            sorted(pair[end] for pair, codes in pairs if math.isfinite(pair[end]) and pair[end] not in codes)
            for end in (0, 1)
        )
        if not (lows and highs):
            return None
        # A batch of one number has no width, so the numbers of several batches must give it.
        low = min(lows[len(lows) // 2], highs[len(highs) // 4])
        return Range(low, max(highs[-1 - len(highs) // 2], lows[-1 - len(lows) // 4]))


def numbers_in(data: Any) -> dict[str, torch.Tensor]:
    found = {}
    for name, array in islice(named_arrays(data), MOST_ARRAYS):
        if str(array.dtype).removeprefix("torch.") in NUMBERS:
            tensor = torch.from_numpy(np.array(array)) if isinstance(array, np.ndarray) else array.detach()
            if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta) and tensor.numel():
                found[name] = tensor
    return found


@cache
def _codes(dtype: torch.dtype) -> frozenset[float]:
    """As that type rounds them. A positive whole number may be the index of a token or a class, and is none."""
    codes = torch.tensor(MISSING_CODES, dtype=torch.float64, device="cpu")
    if not dtype.is_floating_point:
        return frozenset(codes[codes < 0].tolist())
    return frozenset([*codes.to(dtype).tolist(), *codes.float().tolist()]) - {math.inf, -math.inf}


def _extremes(tensor: torch.Tensor) -> Range | None:
    """Of its finite values."""
    own = Range(*torch.stack(torch.aminmax(tensor)).tolist())
    if math.isfinite(own.low) and math.isfinite(own.high):
        return own
    return _extremes(finite) if (finite := tensor[tensor.isfinite()]).numel() else None


def range_without_codes(tensor: torch.Tensor) -> Range | None:
    return _without_codes(tensor, _extremes(tensor))


def _without_codes(tensor: torch.Tensor, own: Range | None) -> Range | None:
    """`own` are its extremes."""
    if own and (codes := [value for value in own if value in _codes(tensor.dtype)]):
        rest = tensor[tensor != codes[0]]
        return range_without_codes(rest) if rest.numel() else None
    return own


def odd_value(tensor: torch.Tensor, usual: Range | None, tolerance: float) -> Odd | None:
    """An array that is usually constant has no scale, so a large value in it is a rare event, such as a reward."""
    rest = _without_codes(tensor, extremes := _extremes(tensor))
    if extremes is None or (usual := usual or rest) is None:
        return None
    others = Range(min(usual.low, rest.low), max(usual.high, rest.high)) if rest else usual
    for value in extremes:
        is_far = others.distance(value) > tolerance and (value < 0 or others.high > others.low)
        if is_far and value in _codes(tensor.dtype):
            return Odd(value, usual, impossible=True)
    value = max(extremes, key=usual.distance)
    if not (tensor.is_floating_point() and tolerance * t.ODD < usual.distance(value) < math.inf):
        return None
    mostly = 2 * int(((tensor < usual.low) | (tensor > usual.high)).sum()) > max(tensor.numel(), 2)
    return Odd(value, usual, not mostly and usual.distance(value, 1.0) > tolerance * t.GAP, mostly)
