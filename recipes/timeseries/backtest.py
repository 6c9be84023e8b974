"""The forecasts of the held-out windows, and each series' scores, as tables for the run folder."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import default_collate

from resilient import Table

from .forecast import DEFAULT_LEVELS
from .model import ForecastFunction, forecast_on_device
from .scores import window_errors
from .windows import ScoredWindows, windows_per_batch

log = logging.getLogger(__name__)

METRICS = ("mae", "naive_mae", "mse", "naive_mse", "mase", "naive_mase", "crps")


def backtest(model: nn.Module, forecast: ForecastFunction, windows: ScoredWindows) -> dict[str, Table]:
    """The scores are over all windows. Where windows overlap, forecasts are listed for those a horizon apart."""
    size = windows_per_batch(windows.context, windows.horizon, windows.covariates)
    sums = np.zeros((len(windows.parts), len(METRICS), 2))
    listed_until = [0] * len(windows.parts)
    forecasts: list[list[Any]] = []
    for first in range(0, len(windows), size):
        indices = range(first, min(first + size, len(windows)))
        batch = default_collate([windows[index] for index in indices])
        made = forecast_on_device(forecast, model, batch)
        errors, places = window_errors(made, batch), [windows.locate(index) for index in indices]
        np.add.at(
            sums, [number for number, _ in places], np.array([errors[name] for name in METRICS]).transpose(2, 0, 1)
        )
        quantiles = made.quantiles([0.5, *DEFAULT_LEVELS]).cpu().numpy()
        for (number, cut), naive, steps in zip(places, batch["naive"].numpy(), quantiles):
            if cut >= listed_until[number]:
                series, listed_until[number] = windows.parts[number].series, cut + windows.horizon
                times = series.timestamps(cut, windows.horizon)
                numbers = _plain(np.column_stack([series.values[cut : cut + windows.horizon], naive, steps]))
                forecasts += [[series.name, times[0], time, *row] for time, row in zip(times, numbers)]

    _warn_if_naive_wins(dict(zip(METRICS, sums.sum(0))))
    with np.errstate(invalid="ignore"):
        means = _plain(sums[..., 0] / sums[..., 1], np.float64)
    scores = [[part.series.name, int(n), *row] for part, n, row in zip(windows.parts, sums[:, 0, 1], means) if n]
    levels = [f"q{level:g}" for level in DEFAULT_LEVELS]
    return {
        "backtest": Table(["series", "start", "timestamp", "actual", "naive", "median", *levels], forecasts),
        "series_scores": Table(["series", "values", *METRICS], scores),
    }


def _warn_if_naive_wins(sums: dict[str, np.ndarray]) -> None:
    """`sums` has each metric's total and count."""
    (error, count), (naive_error, _) = sums["mae"], sums["naive_mae"]
    if error > naive_error:
        log.warning(
            f"The model loses to the seasonal naive forecast, which repeats the last season: its held-out MAE is "
            f"{error / count:.4g}, against {naive_error / count:.4g}. series_scores.csv compares them for each series."
        )


def _plain(table: np.ndarray, dtype: type = np.float32) -> list[list[float | None]]:
    """Python's numbers, without the digits that widening a float32 would add, and None for NaN."""
    return [[None if x != x else x for x in row] for row in table.astype(dtype).astype(str).astype(float).tolist()]
