"""The real W&B client: offline with its records read back, and online with a server on loopback."""

import json
import os
import struct
import subprocess
import sys

import pytest
import torch
import wandb
from accelerate import Accelerator
from wandb.proto.wandb_internal_pb2 import Record

from resilient import Guard
from resilient.guard.report import Report
from resilient.integrations.users_wandb import UsersWandb
from resilient.trainer.settings import Settings, Wandb
from resilient.trainer.tracking.catching_up import EarlierRows, latest_on_disk
from resilient.trainer.tracking.fan_out import Tracker
from tests.support.agent import SHORT
from tests.support.commands import Run
from tests.support.ranks import on_ranks
from tests.support.rig import Net, draw, mse
from tests.support.wandb_server import Server

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


@pytest.fixture
def server():
    with Server() as server:
        yield server
        server.shutdown()


@pytest.fixture
def env(server, tmp_path):
    return server.environment(tmp_path)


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


@pytest.mark.smoke
def test_without_a_login_one_offline_run_holds_every_row_across_a_rollback_and_a_resume(tmp_path, env):
    plan = ["faults.wrecked_update=[32]", "++recipe.plan={at60:SIGTERM}", f"++recipe.scratch={tmp_path}"]
    run = Run(tmp_path / "run", "runner=2cpus", "wandb.mode=online", "++recipe.media=true", *plan)
    assert run.train(code=143, env=env).count("logs offline") == 1
    run.train(env=env)
    starts, rows, alerts = read_back(run.folder)
    assert len({start.run_id for start in starts}) == 1
    assert "runner" in [item.key for item in starts[0].config.update]
    logged = [(row["attempt"], row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert logged == [(row["attempt"], row["step"], row["train/loss"]) for row in run.rows("metrics") if row["applied"]]
    assert len(logged) > 80 and [alert.title for alert in alerts] == ["rollback: diverged"]
    keys = {key.partition(".")[0] for row in rows for key in row}
    assert keys >= {"mel", "voice", "words", "interventions", "val/loss", "vitals/gradient_max"}
    assert keys >= {f"train/{name}" for name in ("grad_norm", "clip_limit", "loss_scale", "samples_per_second")}
    files = sorted(run.folder.glob("wandb/offline-*/*.wandb"))
    updates = [item for record in records(files[-1]) for item in record.summary.update]
    ending = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in updates}
    assert 0 < ending["goodput"] == run.summary["goodput"] < 1
    assert ending["seconds/rollbacks"] == run.summary["seconds"]["rollbacks"] > 0


def test_a_sweep_on_two_ranks_gives_each_job_a_folder_and_a_run(tmp_path, env):
    run = Run(tmp_path / "sweep", "runner=2cpus", "wandb.mode=offline", "runner.max_train_steps=5")
    run.train("seed=1,2", "--multirun", env=env)
    jobs = [read_back(run.folder / name) for name in "01"]
    assert len({start.run_id for starts, _, _ in jobs for start in starts}) == 2
    losses = [[row["train/loss"] for row in rows if "train/loss" in row] for _, rows, _ in jobs]
    assert len(losses[0]) == len(losses[1]) == 5 and losses[0] != losses[1]


def test_a_failure_of_wandb_does_not_stop_training(tmp_path, env):
    run = Run(tmp_path / "run", "wandb.mode=offline", "wandb.project=no/slashes")
    assert "W&B could not start" in run.train(env=env)
    assert run.summary["status"] == "finished"


def own_loop_that_logs_each_epoch(folder, env):
    os.environ.update(env, WANDB_MODE="offline", WANDB_DIR=str(folder))
    accelerator, net = Accelerator(cpu=True, log_with="wandb"), Net()
    accelerator.init_trackers("project")
    guard = Guard(accelerator, net, torch.optim.SGD(net.parameters(), 0.01))
    for epoch in range(3):
        for seed in range(5):
            guard.step(mse, draw(seed))
        accelerator.log({"epoch": epoch}, step=epoch)
    accelerator.end_training()
    wandb.teardown()


def test_the_drop_in_costs_the_caller_no_row(tmp_path, env):
    on_ranks(1, own_loop_that_logs_each_epoch, tmp_path, env)
    rows = [row for row in read_back(tmp_path)[1] if "epoch" in row]
    assert [row["epoch"] for row in rows] == [0, 1, 2] and "guard/loss" in rows[0]


def steps_of(rows):
    return [(row["attempt"], row.get("train/loss"), row.get("val/loss")) for row in rows if "step" in row]


def once(steps):
    return list(dict.fromkeys(steps))


def steps_in(run):
    rows = sorted(run.rows("metrics") + run.rows("validation"), key=lambda row: row["attempt"])
    return steps_of(rows)


def test_online_a_resumed_run_gets_every_row_after_a_kill_with_the_table_and_warnings(tmp_path, server, env):
    server.log_in(tmp_path)
    plan = ["++recipe.plan={at10:die}", f"++recipe.scratch={tmp_path}", "++recipe.bad=[5,6,7,8,9,10]"]
    run = Run(tmp_path / "run", "wandb.mode=null", "runner.max_train_steps=12", "runner.validation_steps=4", *plan)
    run.train("runner.max_train_steps=4", env=env)
    assert steps_of(server.history) == steps_in(run)
    (run.folder / "summary.json").unlink()
    last = server.summary.pop("attempts")  # as after a kill between a row's summary and the row
    server.history[:] = [row for row in server.history if row["attempt"] < last]
    (run.folder / "warnings.json").write_text('{"topic": "A sentence."}')
    assert "W&B" not in run.train(env=env)
    arrived = steps_of(server.history)
    assert once(arrived) == once(steps_in(run)) and len(server.ids) == 1
    assert len(arrived) <= len(steps_in(run)) + 5
    assert (steps := [row["_step"] for row in server.history]) == sorted(set(steps))
    assert (server.run["project"], server.run["displayName"]) == ("resilient", "run")
    assert server.summary["status"] == "finished" and "A sentence." in server.summary["warnings"]
    listed = [[row[key] for key in ("action", "op", "source")] for row in server.table("interventions")]
    assert listed == [[row[key] or "" for key in ("action", "op", "source")] for row in run.rows("events")]
    assert any(row["op"] and row["source"] for row in server.table("interventions"))
    assert "restart: killed" in server.alerts


def test_offline_every_row_is_there_after_a_rank_is_aborted(tmp_path, env):
    run = Run(tmp_path / "run", *SHORT, "wandb.mode=offline", "++recipe.ranks=[[abort]]", "++recipe.once=true")
    run.train(env=env)
    assert run.actions() == ["restart"] and once(steps_of(read_back(run.folder)[1])) == once(steps_in(run))


def test_of_the_last_attempt_that_arrived_only_the_rows_that_did_not_are_sent(tmp_path):
    train = [{"attempt": attempt, "train/loss": 0.5, "train/grad_norm": None} for attempt in (1, 2, 3)]
    validation = {"attempt": 2, "val/loss": 0.25}
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in train) + '{"attem')
    (tmp_path / "validation.jsonl").write_text(json.dumps(validation) + "\n")
    earlier = EarlierRows(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"attempt": 4}\n')
    assert list(earlier.missing({"attempt": 2, "train/loss": 0.5, "val/loss": 9})) == [validation, train[2]]


def track(folder, env, cases):
    """For each case, a folder of that name is logged to, with these keys and variables."""
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    before = dict(os.environ)
    for name, keys, variables, rows in cases:
        os.environ.clear()
        os.environ.update(before | env | variables)
        (folder / name).mkdir()
        tracker = Tracker(Settings(wandb=Wandb(**keys)), folder / name, active=True)
        for attempt in range(1, rows + 1):
            tracker.row({"attempt": attempt, "text": "x" * 50_000})
        tracker.close({}, 100)
        wandb.teardown()


def own_settings(folder, **values):
    """As `wandb offline` and `wandb login --host` write them."""
    (folder / "wandb").mkdir(exist_ok=True)
    (folder / "wandb/settings").write_text("[default]\n" + "".join(f"{key} = {v}\n" for key, v in values.items()))


def test_wandbs_own_settings_hold_unless_a_key_overrides_them(tmp_path, server, env):
    server.log_in(tmp_path)
    own_settings(tmp_path, mode="offline")
    variables = {"WANDB_PROJECT": "theirs", "WANDB_NAME": "named", "WANDB_RUN_ID": "chosen"}
    cases = [("own", {}, variables, 30), ("off", {}, {"WANDB_MODE": "disabled"}, 1)]
    on_ranks(1, track, tmp_path, env, cases)
    start = read_back(tmp_path / "own")[0][0]
    assert (start.project, start.display_name, start.run_id) == ("theirs", "named", "chosen")
    assert not server.requests and not list((tmp_path / "off").iterdir())

    (file,) = tmp_path.glob("own/wandb/offline-*/*.wandb")
    assert latest_on_disk([file])["attempt"] == 30
    os.truncate(file, file.stat().st_size - 25_000)
    assert latest_on_disk([file])["attempt"] == 29


def test_a_self_hosted_servers_login_is_found_and_keys_win(tmp_path, server, env):
    server.log_in(tmp_path)
    own_settings(tmp_path, mode="offline", base_url=env.pop("WANDB_BASE_URL"))
    on_ranks(1, track, tmp_path, env, [("run", {"mode": "online", "project": "ours"}, {"WANDB_PROJECT": "theirs"}, 1)])
    assert server.run["project"] == "ours" and [row["attempt"] for row in server.history] == [1]


VITALS = {"layers": ["a", "b", "c", "d"], "weight": [1.0, None, 9.0, 2.0], "attention": [None, 30.0, 40.0, None]}
SENT = {"vitals/weight_min": 1, "vitals/weight_median": 2, "vitals/weight_max": 9, "vitals/attention_logit": 40}
WARNING = "The attention logits of layer c are running away. " * 3


def finding(attempt):
    return Report(True, attempt, attempt, "fp32", vitals=VITALS, warnings=(WARNING,) * (attempt == 2))


def track_twice(folder, env):
    os.environ.update(env)
    for attempt in (1, 2):
        tracker = Tracker(Settings(wandb=Wandb(mode="offline")), folder, active=True)
        tracker.row({"attempt": attempt, "train/loss": 0.5})
        tracker.findings(finding(attempt))
        tracker.close({}, 100)
        wandb.teardown()
        for number, path in enumerate(sorted(folder.glob("wandb/offline-*"))):  # else named by the second
            path.rename(path.with_name(f"offline-run-{number}"))


@pytest.mark.slow
def test_a_resumed_offline_run_syncs_to_one_rising_axis_with_vital_signs_and_alerts(tmp_path, server, env):
    on_ranks(1, track_twice, tmp_path, env)
    server.log_in(tmp_path)
    command = [sys.executable, "-m", "wandb", "sync", *sorted(tmp_path.glob("wandb/offline-*"))]
    own = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    subprocess.run(command, env=own | env, cwd=tmp_path, stdin=subprocess.DEVNULL, timeout=120, check=True)
    assert [(row["_step"], row["attempt"]) for row in server.history] == [(0, 1), (1, 1), (2, 2), (3, 2)]
    assert server.history[3].items() >= SENT.items()
    (alert,) = read_back(tmp_path)[2]
    assert alert.text == WARNING and alert.title.startswith("warning: The attention") and len(alert.title) < 64


def test_vital_signs_that_did_not_arrive_are_sent_after_a_kill(tmp_path):
    (tmp_path / "vitals.jsonl").write_text(json.dumps({"attempt": 2, "step": 2, **VITALS}) + "\n")
    assert list(EarlierRows(tmp_path).missing({"attempt": 1})) == [{"attempt": 2, **SENT}]


def log_beside_the_user(folder, env):
    os.environ.update(env)
    ours = UsersWandb()
    ours.send(finding(2))
    assert wandb.run is None
    with wandb.init(mode="offline", dir=folder) as run:
        for attempt in (1, 2, 3):
            ours.send(finding(attempt))
            run.log({"mine": attempt}, step=attempt - 1, commit=True)
    ours.send(finding(2))
    wandb.teardown()


def test_a_users_open_run_gets_vital_signs_and_alerts_on_its_own_steps(tmp_path, env):
    on_ranks(1, log_beside_the_user, tmp_path, env)
    _, rows, alerts = read_back(tmp_path)
    assert [(row["_step"], row["mine"], row["vitals/attempt"]) for row in rows] == [(0, 1, 1), (1, 2, 2), (2, 3, 3)]
    assert rows[0].items() >= SENT.items() and [alert.text for alert in alerts] == [WARNING]
