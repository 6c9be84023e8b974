"""Cutting series into windows of context and target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .covariates import Covariates
from .series import Series

TARGETS_PER_BATCH = 4096
INPUTS_PER_BATCH = 2**18


class Part(NamedTuple):
    """Targets come from `series.values[begin:end]`. Contexts may reach back before `begin`."""

    series: Series
    begin: int
    end: int


def inputs_at(series: Series, cut: int, context: int, horizon: int, covariates: Covariates) -> dict[str, Tensor]:
    """All that the model is given to forecast from position `cut`. The context is padded on the left."""
    window = np.full(context, np.nan, np.float32)
    window[max(context - cut, 0) :] = series.values[max(cut - context, 0) : cut]
    others = covariates.window(series, cut, context, horizon)
    return _masked("context", window) | {key: torch.from_numpy(array) for key, array in others.items()}


def windows_per_batch(context: int, horizon: int, covariates: Covariates) -> int:
    """How many to forecast at once, outside the trainer's loop."""
    inputs = (context + horizon) * (1 + len(covariates.inputs))
    return max(1, min(TARGETS_PER_BATCH // horizon, INPUTS_PER_BATCH // inputs))


def _masked(key: str, window: np.ndarray) -> dict[str, Tensor]:
    missing = np.isnan(window)
    window[missing] = 0.0
    return {key: torch.from_numpy(window), f"{key}_observed": torch.from_numpy(~missing)}


class Windows:
    """Every window of the parts that has something observed on both sides. A target is masked past its part's end."""

    def __init__(self, parts: Sequence[Part], context: int, horizon: int, covariates: Covariates) -> None:
        self.parts, self.context, self.horizon, self.covariates = parts, context, horizon, covariates
        cuts = [self._usable_cuts(part) for part in parts]
        self.counts = np.array([len(found) for found in cuts], np.int64)
        self._ends = np.cumsum(self.counts)
        self._cuts = np.concatenate([np.zeros(0, np.int32), *cuts])

    def _candidates(self, part: Part) -> np.ndarray:
        return np.arange(part.begin, part.end, dtype=np.int32)

    def _usable_cuts(self, part: Part) -> np.ndarray:
        cuts = self._candidates(part)
        observed = ~np.isnan(part.series.values[: part.end])
        if observed.all():
            return cuts[cuts > 0]
        seen = np.concatenate([[0], np.cumsum(observed)])
        has_context = seen[cuts] > seen[np.maximum(cuts - self.context, 0)]
        has_target = seen[np.minimum(cuts + self.horizon, part.end)] > seen[cuts]
        return cuts[has_context & has_target]

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the window's part, and the position in its series of the first target value."""
        cut = int(self._cuts[index])
        return int(self._ends.searchsorted(index % len(self), side="right")), cut

    def sample_name(self, index: int) -> str:
        number, cut = self.locate(index)
        series = self.parts[number].series
        return f"{series.name} from {series.timestamps(cut, 1)[0]}"

    def __len__(self) -> int:
        return len(self._cuts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number, cut = self.locate(index)
        series, _, end = self.parts[number]
        known = series.values[cut : min(cut + self.horizon, end)]
        target = np.full(self.horizon, np.nan, np.float32)
        target[: len(known)] = known
        return inputs_at(series, cut, self.context, self.horizon, self.covariates) | _masked("target", target)


class ScoredWindows(Windows):
    """Whole held-out windows, `stride` apart, with the seasonal naive forecast and the denominator of MASE."""

    def __init__(
        self, parts: Sequence[Part], context: int, horizon: int, covariates: Covariates, stride: int, season: int
    ) -> None:
        self.stride, self.season = stride, season
        super().__init__(parts, context, horizon, covariates)
        self.mase_scales = [mase_scale(part.series.values[: part.begin], season) for part in parts]

    def _candidates(self, part: Part) -> np.ndarray:
        return np.arange(part.end - self.horizon, part.begin - 1, -self.stride, dtype=np.int32)[::-1]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        number, cut = self.locate(index)
        history = self.parts[number].series.values[max(cut - max(self.context, 2 * self.season), 0) : cut]
        return super().__getitem__(index) | {
            "naive": torch.from_numpy(seasonal_naive(history, self.horizon, self.season)),
            "mase_scale": torch.tensor(self.mase_scales[number]),
        }


def seasonal_naive(history: np.ndarray, horizon: int, season: int) -> np.ndarray:
    """The latest value observed at the same point of the season; where there is none, the latest value of all."""
    seen = np.flatnonzero(~np.isnan(history))
    latest = np.full(season, -1)
    np.maximum.at(latest, (seen - len(history)) % season, seen)
    latest[latest < 0] = seen[-1]
    return history[latest[np.arange(horizon) % season]]


def mase_scale(history: np.ndarray, season: int) -> float:
    """The mean absolute change over a season, or over one step in a shorter history. 0 if there is no change."""
    for lag in (season, 1):
        changes = np.abs(history[lag:] - history[:-lag])
        changes = changes[~np.isnan(changes)]
        if len(changes):
            return float(changes.mean(dtype=np.float64))
    return 0.0
