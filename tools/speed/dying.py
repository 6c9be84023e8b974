"""The ranks that deaths.py kills: one model and one set of data, as a recipe, under torchrun and under torchft."""

from __future__ import annotations

import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from resilient import Recipe

FOLDER, STEP_S = "DEATHS_FOLDER", "DEATHS_STEP_S"  # in the environment
BATCH, SAMPLES, FEATURES, WIDTH = 8, 1 << 16, 16, 2048
LOOPBACK = "127.0.0.1"


class Row(NamedTuple):
    """A rank writes one after each update."""

    time: float
    rank: int
    pid: int
    samples: int  # of all ranks, that its model has been trained on


def write_row(rank: int, samples: int) -> None:
    with Path(os.environ[FOLDER], "rows.txt").open("a") as file:
        file.write(f"{time.time()} {rank} {os.getpid()} {samples}\n")


def read_rows(folder: Path) -> list[Row]:
    lines = (folder / "rows.txt").read_text().split("\n")[:-1] if (folder / "rows.txt").exists() else []
    return [Row(float(when), *map(int, others)) for when, *others in map(str.split, lines)]


def model_and_data() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, FEATURES)
    layers = [nn.Linear(FEATURES, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)]
    return nn.Sequential(*layers), TensorDataset(x, x.sin().mean(1, keepdim=True) + torch.randn(SAMPLES, 1) / 4)


def loss(model: nn.Module, batch: Any) -> torch.Tensor:
    time.sleep(float(os.environ[STEP_S]))
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def recipe() -> Recipe:
    def after_update(_: nn.Module, step: int) -> None:
        write_row(int(os.environ.get("RANK", 0)), step * BATCH * int(os.environ.get("WORLD_SIZE", 1)))

    return Recipe(*model_and_data(), loss, after_update=after_update)


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def batches(data: TensorDataset, rank: int, size: int, step: int) -> Iterator[Any]:
    """From that step on."""
    sampler = DistributedSampler(data, size, rank, drop_last=True)
    first_epoch, skipped = divmod(step, len(sampler) // BATCH)
    for epoch in itertools.count(first_epoch):
        sampler.set_epoch(epoch)
        yield from DataLoader(data, BATCH, sampler=list(sampler)[skipped * BATCH :], drop_last=True)
        skipped = 0


def torchrun(period: str) -> None:
    """It saves sqrt(2 * cost * period) seconds after its last save, by the costs that it has measured."""
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)  # which holds the last group's keys
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model, data = model_and_data()
    optimizer, path, done, costs = adam(model), Path(os.environ[FOLDER], "checkpoint.pt"), 0, []
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done, costs = saved["step"], saved["costs"]
    wrapped, saved_at = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), time.monotonic()
    for step, batch in enumerate(batches(data, rank, size, done), done + 1):
        optimizer.zero_grad()
        loss(wrapped, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        write_row(rank, step * BATCH * size)
        interval_s = math.sqrt(2 * (sum(costs) / len(costs) if costs else 0.01) * float(period))
        if rank == 0 and (began := time.monotonic()) - saved_at >= interval_s:
            with path.with_suffix(".part").open("wb") as file:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"step": step, "costs": costs}, file)
                file.flush()
                os.fsync(file.fileno())
            path.with_suffix(".part").replace(path)
            costs.append((saved_at := time.monotonic()) - began)


def lighthouse(port: str) -> None:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(
        f"{LOOPBACK}:{port}", min_replicas=1, join_timeout_ms=500, quorum_tick_ms=10, heartbeat_timeout_ms=500
    )
    signal.pause()
    server.shutdown()


def torchft(port: str, replica: str, replicas: str) -> None:
    """A replica that comes back goes on in its own data from the step that it is given."""
    import torchft as ft

    model, data = model_and_data()
    inner, timeout = adam(model), timedelta(seconds=5)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    manager = ft.Manager(
        ft.ProcessGroupGloo(timeout), load, lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=1, timeout=timeout, rank=0, world_size=1, store_addr=LOOPBACK, store_port=store.port,
        lighthouse_addr=f"http://{LOOPBACK}:{port}", replica_id=f"replica_{replica}", hostname=LOOPBACK,
        init_sync=False,
    )  # fmt: skip
    # torchft 0.2's DDP fails an assertion when a peer dies during a sum, so the gradients go through the manager.
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, part in zip(model.parameters(), (gradients := torch.zeros(sum(sizes))).split(sizes)):
        parameter.grad = part.view_as(parameter)
    optimizer, place, stream = ft.Optimizer(manager, inner), None, iter(())
    while True:
        if (step := manager.current_step()) != place:
            stream = batches(data, int(replica), int(replicas), step)
        optimizer.zero_grad(set_to_none=False)
        loss(model, next(stream)).backward()
        manager.allreduce(gradients).wait()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        place = step + 1
        if manager.current_step() > step:
            write_row(int(replica), manager.batches_committed() * BATCH)


if __name__ == "__main__":
    {own.__name__: own for own in (torchrun, lighthouse, torchft)}[sys.argv[1]](*sys.argv[2:])
