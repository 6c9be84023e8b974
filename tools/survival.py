"""The same faults, on two ranks, put to plain Accelerate, Lightning, the transformers Trainer and this project.

A run survives when it exits with 0, and its held-out loss is within 1.10x of the same trainer's fault-free run.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.contenders import NAMES, Trial, train
from bench.ranks import preload, table
from bench.workloads import held_out_loss
from safetensors.torch import load_file

from resilient.faults import Faults

STEPS, STRIKE, TOLERANCE = 200, 90, 1.10
ON_EVERY_RANK = {"nan_samples": [1234], "unreadable_samples": [1234], "wrecked_update": [STRIKE]}
ON_ONE_RANK = [
    "nan_gradient",
    "oom_forward",
    "oom_backward",
    "nan_weight",
    "drifted_weight",
    "killed_rank",
    "hung_rank",
]


def outcome(name: str, trial: Trial) -> tuple[float, int]:
    """The held-out loss, infinite for a run that failed, and the updates that were made twice."""
    with tempfile.TemporaryDirectory() as folder:
        trial = replace(trial, folder=Path(folder, "run"))
        loss = held_out_loss(load_file(trial.folder / "final/model.safetensors")) if train(name, trial) else math.inf
        return loss if math.isfinite(loss) else math.inf, len(trial.update_times()) - STEPS


def cell(results: list[tuple[float, int]]) -> str:
    ratio, lost = statistics.median(r for r, _ in results), [n for r, n in results if r <= TOLERANCE]
    text = f"{len(lost)}/{len(results)}, " + (f"{ratio:.2f}x" if math.isfinite(ratio) else "no model")
    return f"{text}, {statistics.median(lost):.0f} lost" if lost else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", nargs="+", default=[*ON_EVERY_RANK, *ON_ONE_RANK])
    parser.add_argument("--contenders", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    preload("lightning", "transformers.trainer", "bench.contenders")
    trials = [
        Trial("mlp", Path(), STEPS, 2, seed, rate=1e-2, save_steps=25, hang_s=6) for seed in range(arguments.seeds)
    ]
    clean = {name: [outcome(name, trial)[0] for trial in trials] for name in arguments.contenders}
    table(["Fault", *arguments.contenders], header=True)
    table(["none: held-out loss", *(f"{statistics.median(losses):.3f}" for losses in clean.values())])
    for fault in arguments.faults:
        when, ranks = ON_EVERY_RANK.get(fault, [STRIKE]), [0] if fault in ON_EVERY_RANK else [0, 1]
        cells = []
        for name in arguments.contenders:
            runs = [
                (replace(t, faults=Faults(rank, **{fault: when})), c)
                for t, c in zip(trials, clean[name])
                for rank in ranks
            ]
            cells.append(
                cell([((result := outcome(name, trial))[0] / reference, result[1]) for trial, reference in runs])
            )
        table([fault, *cells])


if __name__ == "__main__":
    main()
