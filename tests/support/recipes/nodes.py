"""A recipe that counts its samples and loses its node. Run as a module, it is the command with short waits.

$LOSE is a signal and a step: after that update, the launcher and its ranks get that signal. With $AFTER, the launcher
waits until another hosts that port. With $FULL_SIZE, ranks that a test has started stand for a job that has shrunk.
"""

import os
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from resilient import Recipe
from tests.support.recipes.counting import Stream
from tests.support.shapes import Gather

SIZE, BATCH, RATE = 120, 2, 0.125


class Model(nn.Module):
    """`seen` falls by the same amount for each sample of an update."""

    def __init__(self):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(SIZE))
        self.blocks = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))

    def forward(self, index):
        x, seen = (index[:, None] * torch.arange(1, 5, device=index.device)).sin(), self.seen[index]
        return (self.blocks(x)[:, 0] - x[:, 0] * x[:, 1]).square() + (seen - seen.detach())


def counts(run, samples_in_a_step):
    return (run.final()["model/seen"] * samples_in_a_step / -RATE).round(decimals=2).tolist()


def build(iterable=False, loss="mean", bad=(), dawdle=None):
    """With `dawdle`, the steps of a job on so many ranks are slow, so that a node has time to come."""

    def objective(model, batch):
        losses = model(index := batch["index"])
        for sample in bad:
            losses = losses / (index != sample)
        if loss == "gathered":
            return losses.mean() + 0 * Gather.apply(losses[:, None]).sum()
        return (losses.sum(), len(losses)) if loss == "pair" else losses.mean()

    def after_update(_, step):
        name, _, at = os.environ.get("LOSE", "").partition("@")
        if at == str(step) and not Path("lost").exists():
            Path("lost").touch()
            os.killpg(0, signal.Signals[name])
        if dawdle and dist.get_world_size() == dawdle:
            time.sleep(1)

    data = Stream(SIZE, shuffled=True) if iterable else [{"index": index} for index in range(SIZE)]
    return Recipe(
        Model(), data, objective, optimizer=lambda m: torch.optim.SGD(m.parameters(), RATE), after_update=after_update
    )


def wait_for_a_host(port):
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)


if __name__ == "__main__":
    from resilient import train
    from resilient.cli import planning
    from resilient.supervision import nodes
    from tests.support import simulated

    if not os.environ.get("USUAL_WAITS"):
        nodes.HEARTBEAT_S, nodes.LOST_S, nodes.LAST_CALL_S = 1, 6, 2
    if port := os.environ.get("AFTER"):
        wait_for_a_host(int(port))
    if size := os.environ.get("FULL_SIZE"):
        plan = planning.plan
        planning.plan = lambda *arguments: replace(plan(*arguments), full_size=int(size))
    if simulated.collectives.SURVIVORS in os.environ:
        simulated.install()
    sys.exit(train.main())
