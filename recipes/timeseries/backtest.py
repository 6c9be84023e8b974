"""The forecasts of the held-out windows, and each series' scores, as tables for the run folder."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import default_collate

from resilient import Table

from .forecast import DEFAULT_LEVELS, POINTS_PER_BATCH
from .model import Forecaster, forecast_batch
from .scores import window_errors
from .windows import ScoredWindows

METRICS = ("mae", "naive_mae", "mse", "naive_mse", "mase", "naive_mase", "crps")


def backtest(model: Forecaster, windows: ScoredWindows) -> dict[str, Table]:
    """The scores are over all windows. Where windows overlap, forecasts are listed for those a horizon apart."""
    device, size = next(model.parameters()).device, max(1, POINTS_PER_BATCH // windows.horizon)
    sums = np.zeros((len(windows.parts), len(METRICS), 2))
    listed_until = [0] * len(windows.parts)
    forecasts: list[list[Any]] = []
    for first in range(0, len(windows), size):
        indices = range(first, min(first + size, len(windows)))
        batch = default_collate([windows[index] for index in indices])
        forecast = forecast_batch(model, batch, device)
        errors, places = window_errors(forecast, batch), [windows.locate(index) for index in indices]
        np.add.at(
            sums, [number for number, _ in places], np.array([errors[name] for name in METRICS]).transpose(2, 0, 1)
        )
        quantiles = forecast.quantiles([0.5, *DEFAULT_LEVELS]).cpu().numpy()
        for (number, cut), naive, steps in zip(places, batch["naive"].numpy(), quantiles):
            if cut >= listed_until[number]:
                series, listed_until[number] = windows.parts[number].series, cut + windows.horizon
                times = series.timestamps(cut, windows.horizon)
                numbers = _plain(np.column_stack([series.values[cut : cut + windows.horizon], naive, steps]))
                forecasts += [[series.name, times[0], time, *row] for time, row in zip(times, numbers)]

    with np.errstate(invalid="ignore"):
        means = _plain(sums[..., 0] / sums[..., 1], np.float64)
    scores = [[part.series.name, int(n), *row] for part, n, row in zip(windows.parts, sums[:, 0, 1], means) if n]
    levels = [f"q{level:g}" for level in DEFAULT_LEVELS]
    return {
        "backtest": Table(["series", "start", "timestamp", "actual", "naive", "median", *levels], forecasts),
        "series_scores": Table(["series", "values", *METRICS], scores),
    }


def _plain(table: np.ndarray, dtype: type = np.float32) -> list[list[float | None]]:
    """Python's numbers, without the digits that widening a float32 would add, and None for NaN."""
    return [[None if x != x else x for x in row] for row in table.astype(dtype).astype(str).astype(float).tolist()]
