"""DDP with no word of resilient."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.scripts import faults

dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", 600))))
print(f"group {faults.GROUP} of {dist.get_world_size()} draws {torch.rand(1).item()}\n", end="")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for step in range(4):
    if step == 2:
        faults.strike(sys.argv[1:])
    model(torch.ones(1, 2)).sum().backward()
del model
dist.destroy_process_group()
print(f"rank {faults.RANK} finished\n", end="")
