"""The training loss, and the metrics beside those of the seasonal naive forecast."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import Tensor, nn

from .model import Forecast, ForecastFunction, forecast_batch

# The midpoints of 25 equal bins of probability. Twice the mean pinball loss over them is the CRPS by the midpoint rule.
LEVELS = [(n + 0.5) / 25 for n in range(25)]


def loss(
    model: nn.Module, batch: Mapping[str, Tensor], forecast: ForecastFunction = forecast_batch
) -> tuple[Tensor, Tensor]:
    """The total and the count, so that a window with no observed target does not dilute the mean."""
    observed = batch["target_observed"]
    count = (observed & batch["target"].isfinite()).any(1).sum()
    return forecast(model, batch).loss(batch["target"], observed).sum(), count


def evaluate(
    model: nn.Module, batch: Mapping[str, Tensor], forecast: ForecastFunction = forecast_batch
) -> dict[str, float | tuple[float, int]]:
    made = forecast(model, batch)
    losses = made.loss(batch["target"], batch["target_observed"])
    errors = {name: (totals.sum(), int(counts.sum())) for name, (totals, counts) in window_errors(made, batch).items()}
    return {"loss": losses.mean().item(), **errors}


def window_errors(forecast: Forecast, batch: Mapping[str, Tensor]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each metric's total and count in each window. The point forecast is the median.

    MASE passes over series that never changed, since it would divide by zero.
    """

    def on_host(tensor: Tensor) -> np.ndarray:
        # Squares of large values need float64, which some accelerators lack.
        return tensor.detach().cpu().numpy().astype(np.float64)

    target, scale = on_host(batch["target"]), on_host(batch["mase_scale"])
    observed = batch["target_observed"].cpu().numpy() & np.isfinite(target)
    counts, scaled = observed.sum(1), (scale > 0) & observed.any(1)
    misses = np.where(observed[..., None], target[..., None] - on_host(forecast.quantiles(LEVELS)), 0.0)
    naive_misses = np.where(observed, target - on_host(batch["naive"]), 0.0)
    pinball = misses * (np.array(LEVELS) - (misses < 0))

    metrics = {"crps": (2 * pinball.mean(-1).sum(1), counts), "naive_crps": (np.abs(naive_misses).sum(1), counts)}
    for prefix, errors in [("", np.abs(misses[..., len(LEVELS) // 2])), ("naive_", np.abs(naive_misses))]:
        metrics[f"{prefix}mse"] = (np.square(errors).sum(1), counts)
        metrics[f"{prefix}mae"] = (errors.sum(1), counts)
        metrics[f"{prefix}mase"] = (errors.sum(1) / np.where(scaled, counts * scale, np.inf), scaled)
    return metrics
