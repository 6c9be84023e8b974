"""A loop under `Guard` or `watch`, with a short timeout."""

import sys

import torch
import torch.distributed as dist

import resilient
from tests.support.scripts import faults

way, *kinds = sys.argv[1:]
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer, recovery = torch.optim.SGD(model.parameters(), lr=0.01), {"hang_timeout_s": 3}


def loss(model, batch):
    if step == 2:
        faults.strike(kinds)
    return model(batch).square().mean() * (torch.nan if "nan" in kinds else 1)


guard = resilient.Guard(model, optimizer, recovery=recovery) if way == "guard" else None
if not guard:
    resilient.watch(model, optimizer, recovery=recovery)
for step in range(100):  # noqa: B007 (the loss reads it)
    if guard:
        guard.step(loss, torch.randn(4, 2))
    else:
        optimizer.zero_grad()
        loss(model, torch.randn(4, 2)).backward()
        optimizer.step()
print(f"rank {faults.RANK} finished\n", end="")
