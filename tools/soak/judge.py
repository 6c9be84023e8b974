"""Reads the evidence that a run has left in its folder, and says which promises were broken."""

from __future__ import annotations

import importlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from resilient.trainer.checkpoints import files
from resilient.trainer.checkpoints.split import whole
from tools.soak import workload
from tools.soak.disk import SEEN
from tools.soak.ledger import notes_in
from tools.soak.plan import PROCESS_FAULTS, SAMPLE_FAULTS, Plan
from tools.soak.running import LOG

TOLERANCE = 1.10
Notes = list[dict[str, Any]]


@dataclass
class Result:
    name: str
    ranks: int
    fired: dict[str, int]  # by kind
    in_a_recovery: dict[str, int]  # those of them that fired while the guard was dealing with another
    restarts: int
    rollbacks: int
    rollbacks_from_disk: int  # to before the step of a restart, which only a checkpoint holds
    blamed: int  # samples
    checkpoints: int  # that were loaded
    losses: list[float]  # held-out: of the weights, and of the EMA if there is one
    ratio: float  # the worst of them, to the fault-free run's
    problems: dict[str, str]  # by check


def judge(folder: Path, code: int | None, fault_free: list[float] | None) -> Result:
    """`code` is None after a hang. `fault_free` holds the losses to compare with, and is None for that run itself."""
    plan, notes = Plan.load(folder), notes_in((folder / LOG).read_text())
    fired = {note["number"]: note for note in _of(notes, "fired")}.values()
    losses = _final_losses(plan, folder / "run" / "final") if code == 0 else [math.inf]
    ratio = max(loss / reference for loss, reference in zip(losses, fault_free or losses)) if code == 0 else math.inf
    checkpoints = [*(folder / SEEN).glob("[!.]*"), *(folder / "run").glob("checkpoint-*")]
    checks = {
        "hang": ["it stopped making progress"] if code is None else _needless_restarts(notes),
        "finish": [f"it ended with exit code {code}"] if code else [],
        "blame": _innocents(plan, notes),
        "checkpoint": _unloadable(plan, checkpoints) if checkpoints else ["none was written"],
        "loss": [f"{ratio:.3f} times the fault-free run's"] if code == 0 and not ratio <= TOLERANCE else [],
    }
    events = _of(notes, "event")
    return Result(
        plan.name, plan.ranks, dict(Counter(note["kind"] for note in fired)),
        dict(Counter(note["kind"] for note in fired if note["recovering"])), max(0, len(_of(notes, "start")) - 1),
        sum(event["action"] == "rollback" for event in events), _rollbacks_from_disk(folder),
        sum(len(event["samples"]) for event in events), len(checkpoints), losses, ratio,
        {check: text for check, found in checks.items() if (text := "; ".join(found))},
    )  # fmt: skip


def _of(notes: Notes, what: str) -> Notes:
    return [note for note in notes if note["what"] == what]


def _final_losses(plan: Plan, final: Path) -> list[float]:
    names = ("model", "ema") if plan.setting.host == "trainer" else ("model",)
    try:
        return [workload.held_out_loss(plan.setting.loss, load_file(final / f"{name}.safetensors")) for name in names]
    except Exception:
        return [math.inf]


def _needless_restarts(notes: Notes) -> Iterator[str]:
    """A watchdog or a launcher would otherwise hide a deadlock or a crash. Each node that comes back explains one."""
    explained, returns = True, 0
    for note in notes:
        returns += note["what"] == "back"
        if note["what"] == "start" and not explained and returns:
            returns -= 1
        elif note["what"] == "start" and not explained:
            yield "the ranks were restarted, though none had been killed or hung"
        if note["what"] == "start" or note.get("kind") in PROCESS_FAULTS:
            explained = note["what"] != "start"


def _innocents(plan: Plan, notes: Notes) -> Iterator[str]:
    bad = plan.samples(*SAMPLE_FAULTS)
    for event in _of(notes, "event"):
        for sample in event["samples"]:
            if sample not in bad:
                yield f"{sample} is sound ({event['message']})"


def _unloadable(plan: Plan, checkpoints: list[Path]) -> Iterator[str]:
    for path in checkpoints:
        try:
            if not math.isfinite(workload.held_out_loss(plan.setting.loss, _read(plan, path))):
                yield f"{path.name} holds weights that are not finite"
        except Exception as error:
            yield f"{path.name} does not load ({type(error).__name__}: {error})"


def _read(plan: Plan, path: Path) -> dict[str, torch.Tensor]:
    if plan.setting.host != "trainer":
        return importlib.import_module(f"tools.soak.in_{plan.setting.host}").read(path)
    if path.name.startswith("final"):
        return load_file(path / "model.safetensors")
    checkpoint = files.read(path)
    if spoilt := [name for name, tensor in checkpoint.state.tensors.items() if not whole(tensor).isfinite().all()]:
        raise ValueError(f"{spoilt[0]} is not finite")
    return checkpoint.weights()


def _rollbacks_from_disk(folder: Path) -> int:
    count = resumed = 0
    for what, step in re.findall(
        r'(Resuming at|"message": "[^"]*Rolled back to) step (\d+)', (folder / LOG).read_text()
    ):
        count += what != "Resuming at" and int(step) < resumed
        resumed = int(step) if what == "Resuming at" else min(resumed, int(step))
    return count
