"""The toy recipe, with frozen weights and state of each rank's own, and deaths that harm its snapshots."""

import itertools
import os
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from resilient.supervision import memory_files
from resilient.trainer.checkpoints import lasting, sealed
from tests.support.recipes import toy
from tests.support.recipes.counting import Tally


def own_memory_files():
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:resilient" in str(path.readlink()):
                yield int(path.name)


def _die_once():
    if not (mark := Path("died")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def build(
    frozen=False,
    tally=False,
    flip_after=None,
    die_sealing=None,
    die_again_at=None,
    die_with_a_signal=None,
    beside=False,
    **options,
):
    """The last rank dies once: when it has flipped a bit of its snapshot, is sealing one, or repeats a step."""
    recipe, own, visits = toy.build(**options), Tally(), itertools.count()
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    if frozen:
        with torch.no_grad():
            recipe.model.embed.requires_grad_(False).weight.mul_(1 + Path("died").exists())  # a restart builds others
    if beside:
        lasting.SEALED_AT_ONCE = 0

    def loss(model, batch):
        if model.training:
            own.total = 0.9 * own.total + batch["x"].mean().cpu()
        return recipe.loss(model, batch)["loss"] * (1 + 0.1 * own.total.tanh().item() * model.training)

    def after_update(_, step):
        if step == die_with_a_signal and is_last:
            os.killpg(0, signal.SIGTERM)
            _die_once()
        if step == die_again_at and next(visits):
            _die_once()
        if step == flip_after and is_last and not Path("died").exists():
            labelled = [(label, file) for file in own_memory_files() if (label := memory_files.read_label(file))]
            file, at = max(labelled)[1], memory_files.LABEL_BYTES + 1
            os.pwrite(file, bytes([os.pread(file, 1, at)[0] ^ 1]), at)
            _die_once()

    def write_label(file, label):
        if label and label.step == die_sealing and is_last:
            _die_once()
        memory_files.write_label(file, label)

    sealed.write_label = write_label
    changes = {"loss": loss, "state": {"tally": own}} if tally else {}
    return replace(recipe, after_update=after_update, **changes)
