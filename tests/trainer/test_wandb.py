"""The real W&B client, offline, with its records read back."""

import json
import os
import struct

import torch
import wandb
from accelerate import Accelerator
from commands import Run
from ranks import on_ranks
from rig import Net, draw, mse
from wandb.proto.wandb_internal_pb2 import Record

from resilient import Guard

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


def records(file):
    """A .wandb file is protobuf records in LevelDB's log framing."""
    data, offset, pending = file.read_bytes(), HEADER, b""
    while offset + HEADER <= len(data):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        length, kind = struct.unpack_from("<HB", data, offset + 4)
        pending += data[offset + HEADER : offset + HEADER + length]
        offset += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def read_back(folder):
    found = [record for file in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in records(file)]
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    return [r.run for r in found if r.HasField("run")], rows, [r.alert for r in found if r.HasField("alert")]


def test_without_a_login_one_offline_run_holds_every_row_across_a_rollback_and_a_resume(tmp_path):
    plan = ["faults.wrecked_update=[32]", "++recipe.plan={at60:SIGTERM}", f"++recipe.scratch={tmp_path}"]
    run = Run(tmp_path / "run", "runner=2cpus", "wandb.mode=online", "++recipe.media=true", *plan)
    nobody = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none")}
    assert run.train(code=143, env=nobody).count("logs offline") == 1
    run.train(env=nobody)
    starts, rows, alerts = read_back(run.folder)
    assert len({start.run_id for start in starts}) == 1
    assert "runner" in [item.key for item in starts[0].config.update]
    logged = [(row["attempt"], row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert logged == [(row["attempt"], row["step"], row["train/loss"]) for row in run.rows("metrics") if row["applied"]]
    assert len(logged) > 80 and [alert.title for alert in alerts] == ["rollback: diverged"]
    keys = {key.partition(".")[0] for row in rows for key in row}
    assert keys >= {"mel", "voice", "words", "interventions", "val/loss"}
    assert keys >= {f"train/{name}" for name in ("grad_norm", "clip_limit", "loss_scale", "samples_per_second")}


def test_a_sweep_on_two_ranks_gives_each_job_a_folder_and_a_run(tmp_path):
    run = Run(tmp_path / "sweep", "runner=2cpus", "wandb.mode=offline", "runner.max_train_steps=5")
    run.train("seed=1,2", "--multirun")
    jobs = [read_back(run.folder / name) for name in "01"]
    assert len({start.run_id for starts, _, _ in jobs for start in starts}) == 2
    losses = [[row["train/loss"] for row in rows if "train/loss" in row] for _, rows, _ in jobs]
    assert len(losses[0]) == len(losses[1]) == 5 and losses[0] != losses[1]


def test_a_failure_of_wandb_does_not_stop_training(tmp_path):
    run = Run(tmp_path / "run", "wandb.mode=offline", "wandb.project=no/slashes")
    assert "W&B could not start" in run.train()
    assert run.summary["status"] == "finished"


def own_loop_that_logs_each_epoch(folder):
    os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(folder), WANDB_ERROR_REPORTING="false")
    accelerator, net = Accelerator(cpu=True, log_with="wandb"), Net()
    accelerator.init_trackers("project")
    guard = Guard(accelerator, net, torch.optim.SGD(net.parameters(), 0.01))
    for epoch in range(3):
        for seed in range(5):
            guard.step(mse, draw(seed))
        accelerator.log({"epoch": epoch}, step=epoch)
    accelerator.end_training()
    wandb.teardown()


def test_the_drop_in_costs_the_caller_no_row(tmp_path):
    on_ranks(1, own_loop_that_logs_each_epoch, tmp_path)
    rows = [row for row in read_back(tmp_path)[1] if "epoch" in row]
    assert [row["epoch"] for row in rows] == [0, 1, 2] and "guard/loss" in rows[0]
