"""A job goes on with fewer nodes and takes them back, and its updates stay what they were."""

import contextlib
import os
import signal
import time

import pytest
import torch

from resilient import InputError
from resilient.cli.planning import plan
from resilient.supervision.exit_notes import Exits
from resilient.supervision.rendezvous import host_store
from resilient.supervision.restarts import Change, RestartBudget
from resilient.trainer.settings import Runner, Settings
from tests.support.agent import train
from tests.support.commands import Command, Run, free_port
from tests.support.recipes.nodes import BATCH, RATE, SIZE, counts
from tests.support.simulated.collectives import SURVIVORS

MODULE = "tests.support.recipes.nodes"
SETTINGS = [
    f"++recipe._target_={MODULE}.build", "clip=none", f"runner.train_batch_size={BATCH}", "precision=fp32",
    f"runner.learning_rate={RATE}", "runner.lr_scheduler=constant", "runner.checkpointing_steps=10",
    "runner.max_train_steps=40", "recovery.max_restarts=0",
]  # fmt: skip
SNAPSHOTS = "recovery.snapshot_steps=4"


def on_ranks(folder, ranks, *more):
    """Of a job of three."""
    folder.mkdir()
    run = Run(folder / "run", *SETTINGS, *more)
    train(run, ranks=ranks, prepare=MODULE, env={"FULL_SIZE": "3"})
    return run


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return on_ranks(tmp_path_factory.mktemp("undisturbed") / "job", 3)


def assert_same_model(run, reference):
    assert run.summary["status"] == "finished" and run.summary["step"] == reference.summary["step"]
    torch.testing.assert_close(run.final(), reference.final(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "more",
    [
        ["runner.strategy=fsdp", "++recipe.loss=pair"],
        ["++recipe.loss=gathered"],
        pytest.param(["runner.num_workers=1"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_two_ranks_make_the_updates_of_three(tmp_path, undisturbed, more):
    run = on_ranks(tmp_path / "job", 2, *more)
    assert counts(run, 3 * BATCH) == [2] * SIZE and not run.actions()
    assert_same_model(run, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "window", "iterable", "strategy"), [(2, 3, True, "fsdp"), (2, 2, False, "ddp"), (1, 2, True, "ddp")]
)
def test_so_they_do_with_accumulation_and_from_a_stream(tmp_path, ranks, window, iterable, strategy):
    more = [f"runner.gradient_accumulation_steps={window}", f"++recipe.iterable={iterable}"]
    more += ["runner.max_train_steps=20"]
    run = on_ranks(tmp_path / "fewer", ranks, *more, f"runner.strategy={strategy}")
    assert counts(run, 3 * window * BATCH) == [window] * SIZE
    assert_same_model(run, on_ranks(tmp_path / "all", 3, *more))


@pytest.mark.slow
@pytest.mark.parametrize("more", ["runner.strategy=ddp", "runner.strategy=fsdp", "++recipe.loss=gathered"])
def test_a_bad_sample_beside_an_idle_rank_costs_no_step(tmp_path, more):
    run = on_ranks(tmp_path / "job", 2, more, "++recipe.bad=[3,50,77,101]")
    missed = {index for index, count in enumerate(counts(run, 3 * BATCH)) if count < 2}
    assert set(run.actions()) == {"drop_samples"} and run.summary["attempts"] == run.summary["step"]
    assert missed >= {3, 50, 77, 101} and len(missed) <= (12 if "gathered" in more else 4)


def test_shrinks_and_regrowths_are_free_and_a_node_that_keeps_being_replaced_is_not(tmp_path):
    (tmp_path / "logs").mkdir()
    budget = RestartBudget(tmp_path, 1, [])

    def spend(before, now, why="lost a peer"):
        exits = Exits([{"why": why}] * len(before), [""] * len(before), [0] * len(before))
        event = budget.spend(exits, 0, 0, Change(before, now))
        return event.action, event.cause, event.ranks

    for _ in range(3):
        assert spend("aabbcc", "aacc") == ("restart", "killed", [2, 3])
        assert spend("aacc", "aabbcc", "regrouped") == ("restart", "regrouped", [])
    assert spend("aabbcc", "bbccdd") == ("restart", "killed", [0, 1])
    assert spend("bbccdd", "bbccee") == ("stop", "killed", [4, 5])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"min_nodes": 5}, "min_nodes=5 is more than runner.num_nodes=4"),
        ({"min_nodes": 2, "strategy": "fsdp", "shard_size": 4}, "shard_size=4 must divide the ranks of one node"),
    ],
)
def test_a_job_that_could_not_shrink_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        plan(Settings(runner=Runner(num_nodes=4, num_processes=2, rendezvous="127.0.0.1:1", **keys)), tmp_path)


def test_so_is_data_that_is_sharded_by_rank(tmp_path):
    recipe = ["_target_=tests.support.recipes.counting.recipe", "size=8", "scratch=.", "kind=shards"]
    run = Run(tmp_path / "run", *(f"++recipe.{key}" for key in recipe))
    assert "runner.min_nodes needs train_data" in train(run, prepare=MODULE, env={"FULL_SIZE": "3"}, code=2)


class Job:
    """Three launchers on loopback. Their ranks are in the order in which they were started."""

    def __init__(self, folder):
        self.run, self.port, self.nodes = Run(folder / "run", *SETTINGS), free_port(), []

    def start(self, *more, host=0, lose=(None, ""), env=None):
        self.more, self.env = ["runner.num_nodes=3", "runner.min_nodes=2", *more], env or {}
        for number in range(3):
            self.add(AFTER="" if number == host else str(self.port), LOSE=lose[1] * (number == lose[0]))
        return self.nodes

    def add(self, **env):
        arguments = self.run.arguments(f"runner.rendezvous=127.0.0.1:{self.port}", *self.more)
        arguments[arguments.index("runner.max_train_steps=40")] = "runner.num_train_epochs=2"
        self.nodes.append(Command(MODULE, *arguments, cwd=self.run.folder.parent, env=self.env | env))
        return self.nodes[-1]

    def wait_for_a_restart(self):
        deadline, events = time.monotonic() + 120, self.run.folder / "events.jsonl"
        while not (events.exists() and '"restart"' in events.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def outcomes(self):
        return [(event["action"], event["cause"], event["ranks"]) for event in self.run.rows("events")]


@pytest.fixture
def job(tmp_path):
    yield (job := Job(tmp_path))
    for node in job.nodes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(node.process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "how", "survivors", "strategy"),
    [
        (2, "SIGKILL", None, "ddp"),
        (0, "SIGSTOP", None, "fsdp"),
        (0, "SIGKILL", "block", "ddp"),
        (2, "SIGKILL", "abort", "fsdp"),
    ],
)
def test_three_nodes_lose_one_and_finish_on_two(job, undisturbed, request, lost, how, survivors, strategy):
    if survivors:
        request.getfixturevalue("simulated_device")
    env = {SURVIVORS: survivors} if survivors else {}
    nodes = job.start(f"runner.strategy={strategy}", SNAPSHOTS, host=1, lose=(lost, f"{how}@15"), env=env)
    for node in nodes[:lost] + nodes[lost + 1 :]:
        node.wait()
    assert job.outcomes() == [("restart", "killed", [lost])] and job.run.summary["world_size"] == 2
    assert f"restarted from step {10 if strategy == 'fsdp' else 12}." in job.run.rows("events")[0]["message"]
    assert counts(job.run, 3 * BATCH) == [2] * SIZE
    if not survivors:  # the simulated device has a generator of its own
        assert_same_model(job.run, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "strategy"), [("SIGKILL", "fsdp"), ("SIGSTOP", "ddp")])
def test_a_node_that_comes_back_is_taken_in_and_no_step_is_lost(job, undisturbed, how, strategy):
    first, *others = job.start(f"runner.strategy={strategy}", "++recipe.dawdle=2", host=1, lose=(0, f"{how}@3"))
    job.wait_for_a_restart()
    if how == "SIGSTOP":
        os.killpg(first.process.pid, signal.SIGCONT)
    for node in [*others, first if how == "SIGSTOP" else job.add()]:
        node.wait()
    assert job.outcomes() == [("restart", "killed", [0]), ("restart", "regrouped", [])]
    regrowth = job.run.rows("events")[1]
    assert f"from step {regrowth['step']}. The run goes on with 3 nodes in place of 2." in regrowth["message"]
    assert counts(job.run, 3 * BATCH) == [2] * SIZE
    assert_same_model(job.run, undisturbed)


@pytest.mark.slow
def test_a_node_that_is_preempted_leaves_and_no_step_is_lost(job):
    for node, code in zip(job.start(lose=(2, "SIGTERM@15")), [0, 0, 128 + signal.SIGTERM]):
        node.wait(code)
    assert job.outcomes() == [("restart", "killed", [2])] and job.run.summary["attempts"] == 40
    assert counts(job.run, 3 * BATCH) == [2] * SIZE


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_without_the_host_of_the_rendezvous_the_others_end_and_say_why(job, how):
    for node in job.start(SNAPSHOTS, lose=(0, f"{how}@15"))[1:]:
        assert "The host of the rendezvous" in node.wait(code=3)
    assert job.run.summary["status"] == "interrupted" and f"{job.port}, has gone" in job.run.summary["reason"]
    assert job.run.checkpoints()[-1] == (12 if how == "SIGKILL" else 10)  # a frozen node still holds the folder


@pytest.mark.slow
def test_under_hybrid_sharding_a_new_node_gets_its_shards_from_another(job):
    job.more = ["runner.num_nodes=2", "runner.num_processes=2", "runner.strategy=fsdp", "runner.shard_size=2"]
    job.more, job.env = [*job.more, SNAPSHOTS, "recovery.max_restarts=1"], {}
    host, lost = job.add(), job.add(AFTER=str(job.port), LOSE="SIGKILL@15")
    lost.wait(-signal.SIGKILL)
    new = job.add()
    assert "Resuming at step 12, from a snapshot" in host.wait() + new.wait()
    assert counts(job.run, 4 * BATCH) == [2] * SIZE


@pytest.mark.slow
def test_with_the_rendezvous_hosted_apart_the_first_node_can_be_lost(job):
    store = host_store()
    job.port = store.port
    for node in job.start(lose=(0, "SIGKILL@15"))[1:]:
        node.wait()
    assert job.outcomes() == [("restart", "killed", [0])] and job.run.summary["status"] == "finished"


@pytest.mark.slow
def test_with_too_few_nodes_left_the_job_waits_and_then_ends(job):
    for node in job.start("runner.min_nodes=3", "recovery.outage_timeout_s=1", lose=(2, "SIGKILL@15"))[:2]:
        assert "fewer than the 3 nodes that the job needs to go on" in node.wait(code=3)
    assert job.run.summary["status"] == "interrupted" and job.run.summary["checkpoint"]


@pytest.mark.slow
def test_at_its_start_a_job_waits_for_all_nodes(job):
    job.more, job.env = ["runner.num_nodes=2", "runner.min_nodes=1", "recovery.slow_timeout_s=6"], {}
    assert "fewer than the 2 nodes that the job needs to start" in job.add().wait(code=3)
    assert not (job.run.folder / "metrics.jsonl").exists()
