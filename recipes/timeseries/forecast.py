"""Forecasting with trained weights, from a file or from data in memory."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import default_collate

from resilient import InputError
from resilient.common.schema import WHOLE, Kind, require, unknown

from . import chronos
from .covariates import Covariates, clock_of
from .layout import read_as_in_training
from .model import Forecaster, ForecastFunction, forecast_batch, forecast_on_device
from .readers import ReadOptions, read_frame, read_series
from .series import Collection, Frequency, Series
from .windows import inputs_at, windows_per_batch

log = logging.getLogger(__name__)

DEFAULT_LEVELS = (0.05, 0.1, 0.25, 0.75, 0.9, 0.95)
_READING = [key for key in ReadOptions.__dataclass_fields__ if not key.endswith(("_covariates", "categories"))]


class TrainedForecaster:
    """Owns a trained model, and how its run read its data."""

    def __init__(self, weights: Mapping[str, torch.Tensor], metadata: Mapping[str, Any]) -> None:
        self._metadata, self._covariates = metadata, Covariates.of_run(metadata)
        sizes = metadata["window" if "chronos" in metadata else "model"]
        self._context, self._horizon = sizes["context"], sizes["horizon"]
        self._forecast: ForecastFunction
        with torch.random.fork_rng([]):  # The caller's random numbers are not ours to use up.
            if "chronos" in metadata:
                self.model = chronos.assemble(metadata["chronos"], weights)
                self._forecast = chronos.forecast_function(metadata["chronos"], self._horizon)
            else:
                self.model, self._forecast = Forecaster(**sizes, covariates=self._covariates), forecast_batch
                self.model.load_state_dict(weights)
        self.model.eval()

    def forecast(
        self, data: Any, horizon: int | None = None, quantiles: Sequence[float] = DEFAULT_LEVELS, **reading: Any
    ) -> pd.DataFrame:
        """The steps after each series' last value, with the columns series, timestamp, median, q0.05 and so on.

        Args:
            data: A data frame laid out as a file would be, a pandas Series, an array, or the path of a file. An array
                is one series, or has a column for each.
            horizon: The number of steps, up to the run's `recipe.horizon`, which is the default.
            quantiles: The levels to give beside the median.
            reading: The recipe's reading options, such as `freq`, where they differ from the run's.
        """
        table, example = self._table(data, horizon, quantiles, reading)
        if example.frequency.unit == "step":
            return table.astype({"timestamp": np.int64})
        times = pd.to_datetime(table["timestamp"], format="ISO8601", utc=bool(example.zone))
        return table.assign(timestamp=times.dt.tz_convert(example.zone) if example.zone else times)

    def _table(self, data: Any, horizon: Any, quantiles: Any, reading: dict[str, Any]) -> tuple[pd.DataFrame, Series]:
        """The forecasts, with their times as text, and one of the series that were read."""
        context, longest, levels = self._context, self._horizon, _levels(quantiles)
        horizon = longest if horizon is None else horizon
        wanted = f"from 1 to {longest}, the run's recipe.horizon"
        require(horizon, Kind(wanted, lambda steps: WHOLE.fits(steps) and 1 <= steps <= longest), "horizon")
        horizon, found = int(horizon), self._read(data, reading)
        for name, reason in found.left_out:
            log.warning("%s: %s", name, reason)
        series = self._covariates.with_future(found.series, horizon, longest)

        size, pieces = windows_per_batch(context, longest, self._covariates), []
        for first in range(0, len(series), size):
            some = series[first : first + size]
            windows = [inputs_at(one, len(one.values), context, longest, self._covariates) for one in some]
            with torch.no_grad():
                forecast = forecast_on_device(self._forecast, self.model, default_collate(windows))
            pieces.append(forecast.quantiles([0.5, *levels])[:, :horizon].flatten(0, 1).cpu().numpy())
        table = pd.DataFrame(np.concatenate(pieces), columns=["median", *(f"q{level:g}" for level in levels)])
        table.insert(0, "series", pd.Series([one.name for one in series for _ in range(horizon)], dtype=object))
        table.insert(1, "timestamp", [time for one in series for time in one.timestamps(len(one.values), horizon)])
        return table, series[0]

    def _read(self, data: Any, options: dict[str, Any]) -> Collection:
        if odd := sorted(set(options) - set(_READING)):
            raise unknown("option", odd[0], ["horizon", "quantiles", *_READING])
        trained = Frequency(*self._metadata["frequency"])
        expected = None if trained.unit == "step" else trained
        source, read, implied = _reader(data)
        found = read_as_in_training(lambda reading: read(reading, expected), source, self._metadata, implied | options)

        frequency, clock = found.series[0].frequency, self._metadata.get("clock")
        if frequency.unit == "step" and self._covariates.calendar:
            raise InputError(f"{source} has no dates, but the model was trained with recipe.calendar. Give it dates.")
        if clock not in (None, clock_of(found.series[0], self._covariates)):
            raise InputError(
                f"The model learnt its calendar in {clock} time, which {source} is not in. Name the zone of "
                + ("its clocks, as in time_zone=Europe/Berlin." if clock == "local" else "training, time_zone=UTC.")
            )
        if frequency.unit == "step" and isinstance(source, Path):
            log.warning("%s has no dates or no frequency, so the timestamps are step numbers.", source)
        elif expected and frequency.unit != "step" and str(frequency) != str(expected):
            log.warning("%s has values %s apart, but in training they were %s apart.", source, frequency, expected)
        return found


def load(weights: Mapping[str, torch.Tensor], metadata: Mapping[str, Any]) -> TrainedForecaster:
    """What `resilient.load` returns for a forecasting run."""
    return TrainedForecaster(weights, metadata)


def predict(
    weights: Mapping[str, torch.Tensor], metadata: Mapping[str, Any], source: Path, out: Path, **options: Any
) -> None:
    """Write a CSV row for each series and future time. Options: `horizon`, `quantiles`, and those of `ReadOptions`."""
    # The readers' messages name options as they are spelled in training.
    options = {key.removeprefix("recipe."): value for key, value in options.items()}
    source, out = Path(source), Path(out)
    if out.resolve() == source.resolve():
        raise InputError(f"--out {out} would overwrite the input")
    horizon, quantiles = options.pop("horizon", None), options.pop("quantiles", DEFAULT_LEVELS)
    table, _ = load(weights, metadata)._table(source, horizon, quantiles, options)
    # A spreadsheet would run a name that starts like a formula.
    table["series"] = table["series"].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", errors="replace", newline="") as file:
            table.to_csv(file, index=False, lineterminator="\n")
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None


def _levels(quantiles: Any) -> list[float]:
    levels = list(quantiles) if isinstance(quantiles, (Sequence, np.ndarray)) else [quantiles]
    wanted = "from 0.001 to 0.999, as in quantiles=[0.1,0.9]"
    require(levels, [Kind(wanted, lambda level: isinstance(level, float) and 0.001 <= level <= 0.999)], "quantiles")
    return sorted(set(levels))


def _reader(data: Any) -> tuple[Path | str, Callable[[ReadOptions, Frequency | None], Collection], dict[str, Any]]:
    """What messages call the data, a function that reads it, and the options that its type implies."""
    if isinstance(data, (str, os.PathLike)):
        return Path(data), partial(read_series, Path(data).expanduser()), {}
    if isinstance(data, pd.DataFrame):
        return "the data frame", partial(read_frame, data), {}
    if isinstance(data, pd.Series):
        name = "value" if data.name is None else str(data.name)
        return "the Series", partial(read_frame, data.to_frame(name)), {"value_columns": [name]}
    try:
        array = np.ma.filled(np.ma.asarray(data.detach().cpu() if torch.is_tensor(data) else data, np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"forecast takes a data frame, a pandas Series or an array of numbers ({error})") from None
    if array.ndim not in (1, 2) or not array.size or array.size > len(array) ** 2:
        raise InputError(
            f"The array has the shape {array.shape}. Give one series, or a row for each step and a column for each "
            "series. With more series than steps, put it in a data frame."
        )
    frame = pd.DataFrame({"value": array} if array.ndim == 1 else array)
    implied = {"time_column": "none", "id_columns": [], "value_columns": list(frame), "times_in_header": False}
    return "the array", partial(read_frame, frame), implied
