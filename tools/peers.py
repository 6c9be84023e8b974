"""Step time of the whole trainer, data loading and logs included, beside Lightning and the transformers Trainer."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from bench import workloads
from bench.contenders import Trial, train
from bench.ranks import CUDA, preload, spread, table

CONTENDERS = ("resilient", "lightning", "transformers")
WARM_UP = 10


def step_time(name: str, model: str, ranks: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(model, Path(folder, "run"), WARM_UP + steps, ranks)
        if not train(name, trial, clip="norm"):
            raise RuntimeError(f"{name} failed on {model}")
        times = trial.update_times()
    return (times[-1] - times[WARM_UP - 1]) / (len(times) - WARM_UP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", *workloads.SHIPPED, "transformer"])
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[1] if CUDA and torch.cuda.device_count() < 2 else [1, 2]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50, help="ten times as many for the MLP")
    arguments = parser.parse_args()
    preload("lightning", "transformers.trainer", "bench.contenders")
    table(["Model", "Ranks", "Our step, ms", "Lightning / ours", "Trainer / ours"], header=True)
    for model in arguments.models:
        for ranks in arguments.ranks:
            steps = arguments.steps * (10 if model == "mlp" else 1)
            rounds = []
            for turn in range(arguments.rounds):
                order = CONTENDERS[turn % 3 :] + CONTENDERS[: turn % 3]
                rounds.append({name: step_time(name, model, ranks, steps) for name in order})
            ratios = [spread([r[peer] / r["resilient"] for r in rounds], 2) for peer in CONTENDERS[1:]]
            table([model, ranks, spread([1000 * r["resilient"] for r in rounds], 2), *ratios])


if __name__ == "__main__":
    main()
