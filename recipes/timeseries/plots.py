"""Pictures of validation forecasts."""

from __future__ import annotations

import io
import warnings

import numpy as np
from torch import nn
from torch.utils.data import default_collate

from resilient import Image

from .model import ForecastFunction, forecast_on_device
from .windows import ScoredWindows

PANELS = 6


def preview(model: nn.Module, forecast: ForecastFunction, windows: ScoredWindows) -> dict[str, Image]:
    """The same few windows every time, spread evenly over the set."""
    from matplotlib.figure import Figure

    indices = np.unique(np.linspace(0, len(windows) - 1, PANELS).astype(int)).tolist()
    batch = default_collate([windows[index] for index in indices])
    made = forecast_on_device(forecast, model, batch)
    quantiles = made.quantiles([0.05, 0.25, 0.5, 0.75, 0.95]).detach().cpu().numpy()
    past, future = np.arange(-min(windows.context, 3 * windows.horizon + 24), 0), np.arange(windows.horizon)
    context, target = (np.where(batch[f"{key}_observed"], batch[key], np.nan) for key in ("context", "target"))

    columns = min(2, len(indices))
    rows = -(-len(indices) // columns)
    figure = Figure(figsize=(11, 0.5 + 2.2 * rows), layout="constrained")
    for n, index in enumerate(indices):
        axes = figure.add_subplot(rows, columns, n + 1)
        low, lower, median, upper, high = quantiles[n].T
        actual = np.concatenate([context[n, past], target[n]])
        axes.fill_between(future, low, high, color="C0", alpha=0.15, linewidth=0, label="90% interval")
        axes.fill_between(future, lower, upper, color="C0", alpha=0.3, linewidth=0, label="50% interval")
        axes.plot(np.concatenate([past, future]), actual, ".-", color="0.15", lw=1, ms=2, label="actual")
        axes.plot(future, batch["naive"][n].numpy(), "--", color="C1", lw=1, label="seasonal naive")
        axes.plot(future, median, ".-", color="C0", lw=1.6, ms=2, label="median")
        axes.set_title(windows.sample_name(index)[-70:], fontsize=10, parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("steps from the start of the forecast", fontsize=10)

    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(png, format="png", dpi=90)
    return {"forecasts": Image(png.getvalue(), "Validation forecasts beside seasonal naive")}
