"""Score Chronos before and after fine-tuning, and our own model from scratch, on the same test windows.

ETTh1 has the published splits and a horizon of 96, and Bike Sharing those of `score_covariates` and a horizon of 24.
Windows start a horizon and an hour apart, so they begin at every hour of the day. Each run is the ordinary training
command, and a finished run is not repeated. Chronos-2 gets only the few steps that one CPU core makes in minutes.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from tools.recipes.score_covariates import ARMS, protocol, train

BOLT = ["+exp=timeseries_pretrained", "recipe.pretrained=amazon/chronos-bolt-tiny"]
CHRONOS_2 = [
    "+exp=timeseries_pretrained",
    "recipe.pretrained=amazon/chronos-2",
    "runner.max_train_steps=20",
    "runner.lr_warmup_steps=3",
    "runner.learning_rate=1e-5",
]
RUNS = {
    "etth1-scratch": ["+exp=etth1"],
    "etth1-bolt": BOLT,
    "etth1-chronos2": [*CHRONOS_2, "runner.train_batch_size=8"],
    "bike-scratch": ["+exp=timeseries"],
    "bike-bolt": BOLT,
    "bike-scratch-covariates": ["+exp=timeseries", *ARMS["weather-ahead"]],
    "bike-chronos2-covariates": [
        *CHRONOS_2,
        "runner.train_batch_size=2",
        "runner.eval_batch_size=8",
        "recipe.known_covariates=[workingday,weathersit,temp,hum]",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.recipes.score_chronos", description=__doc__)
    parser.add_argument("etth1", type=Path, help="ETTh1.csv")
    parser.add_argument("bike", type=Path, help="hour.csv")
    parser.add_argument("options", nargs="*", metavar="key=value", help="for every run, as in seed=1")
    parser.add_argument("--out", type=Path, default=Path("runs/chronos"))
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    arguments = parser.parse_intermixed_args()

    etth1 = [f"recipe.data={json.dumps(str(arguments.etth1))}", "recipe.horizon=96", "recipe.split=[8640,11520,14400]"]
    datasets = {
        "etth1": ([*etth1, "recipe.stride=97", "recipe.standardize=true", "recipe.select_by=mse"], "mse"),
        "bike": ([*protocol(arguments.bike), "recipe.stride=25"], "mae"),
    }
    print(f"{'run':<26}{'metric':<11}{'before':>9}{'after':>9}{'naive':>9}")
    for name in arguments.runs:
        options, main_metric = datasets[name.partition("-")[0]]
        scores = train(arguments.out / name, [*RUNS[name], *options, *arguments.options])
        for metric in (main_metric, "crps"):
            keys = f"start/test/{metric}", f"test/{metric}", f"test/naive_{metric}"
            numbers = "".join(f"{scores[key]:>9.4g}" if key in scores else " " * 9 for key in keys)
            print(f"{name:<26}{metric:<11}{numbers}", flush=True)


if __name__ == "__main__":
    main()
