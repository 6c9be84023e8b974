"""The toy recipe with known delays."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch.distributed as dist
from torch.utils.data import default_collate

from tests.support.recipes import toy


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def build(step_s=0.0, compute_s=0.0, read_s=0.0, validate_s=0.0, slow_rank=0, **options):
    """Every rank's loss takes `step_s`. The slow rank takes `compute_s` more, and `read_s` for each batch."""
    recipe = toy.build(**options)

    def loss(model, batch):
        time.sleep(step_s + compute_s * (rank() == slow_rank))
        return recipe.loss(model, batch)

    def collate(samples):
        time.sleep(read_s * (rank() == slow_rank and len(samples) > 1))
        return default_collate(samples)

    def evaluate(model, batch):
        time.sleep(validate_s * (36 in batch["index"]))
        return recipe.evaluate(model, batch)

    return replace(recipe, loss=loss, collate=collate, evaluate=evaluate)


def preempted(scratch):
    """Once, after ten passes, the launcher and the rank get the signal with which submitit announces a preemption."""
    recipe, mark, passes = toy.build(), Path(scratch, "preempted"), []

    def loss(model, batch):
        passes.append(None)
        if len(passes) == 10 and not mark.exists():
            mark.touch()
            for pid in (psutil.Process().parent().ppid(), os.getpid()):
                os.kill(pid, signal.SIGUSR2)
            while not list(Path(scratch).glob("*/0/logs/exits/rank-0.json")):  # until the launcher has passed it on
                time.sleep(0.02)
        return recipe.loss(model, batch)

    return replace(recipe, loss=loss)
