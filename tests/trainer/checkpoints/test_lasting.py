"""With checkpoints far apart, a death costs the steps since the last snapshot, and changes no bit of the result."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient.supervision import memory_files
from resilient.supervision.memory_files import Label
from resilient.trainer.checkpoints.blocks import Blocks
from tests.support.commands import Run
from tests.support.rig import same

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memory files")
FAR_APART = [
    "++recipe._target_=tests.support.recipes.deaths.build", "runner.max_train_steps=40", "recovery.snapshot_steps=10",
    "runner.checkpointing_steps=1000", "runner.validation_steps=1000", "runner.num_processes=2",
]  # fmt: skip
slow = pytest.mark.slow


def start(tmp_path, name, *more):
    (tmp_path / name).mkdir()
    return Run(tmp_path / name / "run", *FAR_APART, *more)


def resumed_at(output):
    return [int(step) for step in re.findall(r"Resuming at step (\d+), from a snapshot", output)]


def restarts(run):
    return [event["message"] for event in run.rows("events") if event["action"] == "restart"]


FSDP, ALONE, HUNG = "runner.strategy=fsdp", "runner.num_processes=1", "faults.hung_rank=[25] recovery.hang_timeout_s=5"
QUICK = [
    ("++recipe.tally=true", "faults.rank=0 faults.killed_rank=[14,30]", [10, 30]),
    (f"{FSDP} ++recipe.frozen=true", "++recipe.die_sealing=30", [20]),
]
SLOW = [
    (FSDP, "faults.rank=0 faults.killed_rank=[14,19,39]", [10, 10, 30]),
    ("++recipe.iterable=true", HUNG, [20]),
    (FSDP, HUNG, [20]),
    (f"{ALONE} ++recipe.frozen=true", "++recipe.die_sealing=30 ++recipe.beside=true", [20]),
    ("runner.validation_steps=10 runner.num_workers=1", "faults.killed_rank=[20]", [20]),
    (f"{ALONE} faults.nan_weight=[24]", "++recipe.die_again_at=13", [10]),
]


@pytest.mark.parametrize(("keys", "death", "steps"), [*QUICK, *(pytest.param(*row, marks=slow) for row in SLOW)])
def test_a_restart_begins_at_the_newest_snapshot(tmp_path, keys, death, steps):
    whole, run = start(tmp_path, "whole", *keys.split()), start(tmp_path, "struck", *keys.split(), *death.split())
    whole.train()
    assert resumed_at(run.train()) == steps
    assert all(f"restarted from step {step}." in text for step, text in zip(steps, restarts(run), strict=True))
    assert same(whole.final(), run.final()) and whole.summary["metrics"] == run.summary["metrics"]


@pytest.mark.parametrize(
    "keys", [["runner.num_processes=1"], pytest.param(["runner.strategy=fsdp"], marks=slow)], ids=" ".join
)
def test_a_damaged_snapshot_is_passed_over_and_nothing_is_left_behind(tmp_path, keys):
    shared = set(Path("/dev/shm").glob("*resilient*"))
    run = start(tmp_path, "struck", *keys, "++recipe.flip_after=35")
    output = run.train()
    assert "snapshot of step 30 is damaged" in output and resumed_at(output) == [20]
    assert run.summary["status"] == "finished" and not (run.folder / "snapshots").exists()
    assert set(Path("/dev/shm").glob("*resilient*")) == shared


@slow
def test_a_run_that_keeps_dying_leaves_its_newest_snapshot_as_a_checkpoint(tmp_path):
    keys = ["runner.num_processes=1", "recovery.max_restarts=2", "++recipe.plan={at27:die}"]
    run = start(tmp_path, "struck", *keys)
    assert resumed_at(run.train(code=3)) == [20, 20]
    assert run.checkpoints() == [0, 20]


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_after_a_signal_that_finds_a_rank_dead_the_launcher_saves_the_snapshot(tmp_path, strategy):
    keys = [f"runner.strategy={strategy}", "++recipe.frozen=true", "++recipe.tally=true"]
    whole, run = start(tmp_path, "whole", *keys), start(tmp_path, "struck", *keys)
    whole.train()
    assert "The newest checkpoint is of step 20" in run.train("++recipe.die_with_a_signal=25", code=143)
    assert "Resuming at step 20." in run.train()
    assert strategy == "fsdp" or same(whole.final(), run.final())  # under FSDP, the first rank's tally is saved
    assert run.summary["status"] == "finished"


def test_a_block_is_used_again_and_is_freed_with_its_last_tensor():
    live = {
        "a": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "b": torch.zeros(0),
        "c": torch.tensor(True),
    }
    with memory_files.held_for(1) as (files,):
        blocks = Blocks(files[:1])
        first = blocks.memory_for(live, {})
        assert (
            all(first[name].copy_(own).equal(own) for name, own in live.items())
            and first["a"].stride() == live["a"].stride()
        )
        assert blocks.memory_for(live, {}) is None and blocks.memory_for(live, first) is first
        kept = first["c"]
        del first
        assert os.fstat(files[0]).st_size and kept
        del kept
        assert not os.fstat(files[0]).st_size


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(1, 3))), st.integers(1, 3))
def test_a_snapshot_counts_only_with_all_its_parts(held, parts):
    labels = [Label(attempt, 10 - attempt, part % of, of, [], "") for attempt, part, of in held]
    whole = [at for at in (3, 2, 1, 0) if all(Label(at, 10 - at, n, parts, [], "") in labels for n in range(parts))]
    assert memory_files.complete(labels, parts) == [(at, 10 - at) for at in whole]
