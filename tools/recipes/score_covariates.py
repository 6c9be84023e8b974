"""Measure what covariates gain on the hourly Bike Sharing set, against the same model without them.

The test set is the last tenth of the rows, and the validation set the tenth before. A forecast of 24 hours starts at
every hour of the test set. Each run is the ordinary training command, and a finished run is not repeated.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pandas as pd

WEATHER = "weathersit,temp,hum,windspeed"
# casual and registered add up to the target, so they can only be known for the past.
ARMS = {
    "none": [],
    "weather-ahead": [
        f"recipe.known_covariates=[holiday,workingday,{WEATHER}]",
        "recipe.past_covariates=[casual,registered]",
        "recipe.calendar=true",
    ],
    "weather-past": [
        "recipe.known_covariates=[holiday,workingday]",
        f"recipe.past_covariates=[casual,registered,{WEATHER}]",
        "recipe.calendar=true",
    ],
}


def borders(data: Path) -> list[int]:
    """Where eight, nine and ten tenths of the rows end, in hours from the first. Some hours have no row."""
    table = pd.read_csv(data)
    times = pd.to_datetime(table["dteday"]) + pd.to_timedelta(table["hr"], unit="h")
    hours = (times - times[0]) // pd.Timedelta(hours=1)
    return [int(hours[len(table) * tenths // 10 - 1]) + 1 for tenths in (8, 9, 10)]


def protocol(data: Path) -> list[str]:
    path = json.dumps(str(data.resolve()))
    return [f"recipe.data={path}", "recipe.value_columns=cnt", "recipe.horizon=24", f"recipe.split={borders(data)}"]


def train(folder: Path, options: list[str]) -> dict[str, float]:
    summary = folder / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        command = [sys.executable, "-m", "resilient.train", "wandb.mode=disabled", f"run_dir={json.dumps(str(folder))}"]
        subprocess.run([*command, *options], check=True, stdout=sys.stderr)
    metrics: dict[str, float] = json.loads(summary.read_text())["metrics"]
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recipes.score_covariates", description=__doc__)
    parser.add_argument("data", type=Path, help="hour.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/covariates"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--arms", nargs="+", choices=list(ARMS)[1:], default=list(ARMS)[1:])
    arguments = parser.parse_args()

    common = ["+exp=timeseries", *protocol(arguments.data), "recipe.stride=1"]
    errors: dict[str, list[float]] = {}
    print(f"{'covariates':<15}{'seed':>5}{'MAE':>8}{'CRPS':>8}{'naive MAE':>11}")
    for seed in arguments.seeds:
        for arm in ["none", *arguments.arms]:
            scores = train(arguments.out / f"{arm}-{seed}", [*common, f"seed={seed}", *ARMS[arm]])
            errors.setdefault(arm, []).append(scores["test/mae"])
            numbers = f"{scores['test/mae']:>8.2f}{scores['test/crps']:>8.2f}{scores['test/naive_mae']:>11.2f}"
            print(f"{arm:<15}{seed:>5}{numbers}", flush=True)
    for arm in arguments.arms:
        print(f"{arm}: the mean MAE is {1 - mean(errors[arm]) / mean(errors['none']):.1%} lower than with none")


if __name__ == "__main__":
    main()
