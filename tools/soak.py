"""A seeded storm of faults on three ranks with accumulation, some during a recovery or a save.

Passes when the run finishes in time, with a held-out loss within 1.10x of a fault-free run's.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from bench import workloads
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from resilient import Recipe
from resilient.faults import Faults, inject
from resilient.storage import read_rows

RANKS, STEPS, TOLERANCE, TIME_LIMIT_S = 3, 3000, 1.10, 1800
SINGLE = {
    "nan_gradient": 45,
    "oom_forward": 30,
    "oom_backward": 30,
    "nan_weight": 20,
    "drifted_weight": 15,
    "killed_rank": 3,
}
IN_RECOVERY = (
    ["oom_forward"] * 6
    + ["oom_backward"] * 6
    + ["nan_gradient"] * 6
    + ["nan_weight"] * 4
    + ["killed_rank"] * 3
    + ["hung_rank"]
)
KILLS_IN_A_SAVE = 3


def storm(seed: int, scratch: str) -> Recipe:
    """Every rank draws the same plan, and carries out its own part."""
    dice, rank, folder = random.Random(seed), dist.get_rank(), Path(scratch)
    step, calls, in_recovery = [0], [0], [0]

    def moment() -> int:
        return dice.randrange(5, STEPS)

    def own(strikes: list[tuple[str, int]]) -> dict[str, Any]:
        mine = [strike for strike in strikes if dice.randrange(RANKS) == rank]
        return {kind: [when for other, when in mine if other == kind] for kind, _ in mine}

    def after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        step[0], calls[0] = int(next(iter(optimizer.state.values()))["step"]), 0

    register_optimizer_step_post_hook(after_update)
    samples = dice.sample(range(4096), 50)
    first = Faults(
        rank, nan_samples=samples[:30], unreadable_samples=samples[30:], wrecked_update=[moment() for _ in range(8)],
        **own([(kind, moment()) for kind, count in {**SINGLE, "hung_rank": 1}.items() for _ in range(count)]),
    )  # fmt: skip
    second = Faults(rank, **own([(kind, dice.randrange(5, STEPS - 300)) for kind in IN_RECOVERY]))
    recipe = inject(first, STEPS, folder, workloads.mlp(), lambda: step[0])
    (folder / "recovery").mkdir(exist_ok=True)
    recipe = inject(second, STEPS, folder / "recovery", recipe, lambda: in_recovery[0])

    def loss(model: Any, batch: Any) -> Any:
        calls[0] += 1
        in_recovery[0] = step[0] if calls[0] > 2 else 0  # a healthy window has two calls
        return recipe.loss(model, batch)

    if rank == 0:
        moments = [dice.randrange(5, STEPS - 100) for _ in range(KILLS_IN_A_SAVE)]
        threading.Thread(target=kill_in_a_save, args=(folder, moments, step), daemon=True).start()
    return replace(recipe, loss=loss)


def kill_in_a_save(folder: Path, moments: list[int], step: list[int]) -> None:
    for moment in sorted(moments):
        if not (mark := folder / "faults" / f"killed_in_a_save-{moment}-rank-0").exists():
            while step[0] < moment or not any((folder / "storm").glob(".checkpoint-*.partial")):
                time.sleep(0.05 if step[0] < moment else 0.001)
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder: Path, seed: int, *recipe: str) -> list[float]:
    """The held-out losses of the weights and the EMA."""
    command = [
        sys.executable, "-m", "resilient.train", f"run_dir={folder}", f"seed={seed}", "wandb.mode=disabled", *recipe,
        f"runner.num_processes={RANKS}", "runner.gradient_accumulation_steps=2", "runner.train_batch_size=8",
        f"runner.max_train_steps={STEPS}", "runner.learning_rate=0.005", "runner.checkpointing_steps=25",
        "ema.decay=0.99", "recovery.hang_timeout_s=8",
    ]  # fmt: skip
    with folder.with_suffix(".log").open("w") as log:
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parent)}
        done = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=TIME_LIMIT_S)
    if done.returncode:
        return [math.inf]
    return [workloads.held_out_loss(load_file(folder / f"final/{name}.safetensors")) for name in ("model", "ema")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed, folder = parser.parse_args().seed, Path(tempfile.mkdtemp(prefix="soak-"))
    clean = train(folder / "clean", seed, "++recipe._target_=bench.workloads.mlp")
    stormy = train(
        folder / "storm", seed, "++recipe._target_=soak.storm", f"++recipe.seed={seed}", f"++recipe.scratch={folder}"
    )
    events = list(read_rows(folder / "storm/events.jsonl"))
    marks = {mark.name.partition("-rank")[0] if "wreck" in mark.name else mark.name for mark in folder.glob("faults/*")}
    fired = Counter(name.partition("-")[0] for name in marks)
    fired["during a recovery"] = len(list(folder.glob("recovery/faults/*")))
    blamed, bad = (
        {index for event in events for index in event["samples"]},
        set(random.Random(seed).sample(range(4096), 50)),
    )
    fired["bad samples found"] = len(blamed & bad)
    ratios = [loss / reference for loss, reference in zip(stormy, clean)]
    print(f"{fired.total()} faults: {dict(fired)}\nevents: {dict(Counter(event['action'] for event in events))}")
    print(f"innocent samples blamed: {len(blamed - bad)}")
    print(
        f"held-out loss of weights and EMA / fault-free: {', '.join(f'{r:.3f}' for r in ratios)}\nruns are in {folder}"
    )
    return int(not (max(ratios) <= TOLERANCE and fired.total() >= 200 and blamed <= bad))


if __name__ == "__main__":
    sys.exit(main())
