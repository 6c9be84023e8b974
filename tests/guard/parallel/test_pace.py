"""Slow ranks. Each rank has a clock that only the test turns, so a busy machine changes nothing."""

import types

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import resilient
from resilient.guard.parallel import pace
from resilient.guard.parallel.pace import BETWEEN, COMPUTING, Pace, slow_ranks
from tests.support.ranks import on_ranks
from tests.support.rig import Net, draw, mse


def times(reading, computing, micro_batches=None, between=0.0, noise=0.0, seed=0, blocks=5):
    """Each argument has a value for each rank."""
    jitter = np.random.default_rng(seed).exponential(noise, (2, blocks, len(reading)))
    reading, computing = np.array(reading) + jitter[0], np.array(computing) + jitter[1]
    counts = np.ones_like(reading) * (micro_batches or 1)
    return np.stack([reading, computing, reading + computing + between, counts])


def named(*arguments, knows_reading=True, leeway=1.0, **options):
    found = slow_ranks(times(*arguments, **options), knows_reading, leeway)
    return {verb: list(late) for verb, late in found.items()}


def test_it_says_which_ranks_read_and_which_compute_slowly():
    assert named([0, 0], [0.1, 0.13]) == {"computes": [1]}
    assert named([0.03, 0, 0], [0.1] * 3, noise=0.002) == {"reads": [0]}
    assert named([0, 0, 0, 0.1], [0.2, 0.1, 0.1, 0.1]) == {"reads": [3], "computes": [0]}
    assert named([0] * 16, [0.1] * 8 + [0.2] * 8) == {"computes": list(range(8, 16))}


def test_a_small_difference_is_not_worth_a_warning():
    assert named([0, 0], [1.0, 1.1]) == named([0, 0.004], [0.001, 0.004]) == {}
    assert named([0.1, 0.19], [0.1, 0.19], leeway=pace.SHARED_CORES) == {}


def test_a_rank_may_take_longer_for_one_more_micro_batch_but_not_for_one_fewer():
    assert named([0.04, 0.02, 0.02], [0.2, 0.1, 0.1], [2, 1, 1]) == named([0, 0], [0.15, 0.1], [2, 1]) == {}
    assert named([0, 0], [0.1, 0.001], [1, 0]) == {}
    assert named([0, 0], [0.3, 0.1], [2, 1]) == {"computes": [0]}


def test_the_first_ranks_logging_is_no_slow_reading_nor_is_the_wait_for_it_slow_computing():
    assert named([0.1, 0], [0.1, 0.1], knows_reading=False) == {}
    assert named([0, 0], [0.1, 0.2], between=np.array([0.1, 0])) == {}


def test_noise_as_large_as_a_step_names_nobody():
    assert not any(named([0, 0], [0.05, 0.05], noise=0.05, seed=seed, blocks=10) for seed in range(300))


def test_a_device_is_timed_on_its_own_clock_and_a_read_beside_its_work_costs_nothing(monkeypatch):
    device = types.SimpleNamespace(now_ms=0.0, is_idle=False)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = device.now_ms

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(query=lambda: device.is_idle))
    own = Pace(torch.device("cuda"), 1, 2)
    own.knows_reading = True
    own.read(own.arrive(), 0)
    own.enter(BETWEEN)
    for device.is_idle in (False, True):
        own.has_read(0.5)
    device.now_ms += 250
    own.enter(COMPUTING, 1)
    device.now_ms += 750
    own.read(own.arrive(), 0)
    assert own.take_longest_read() == 0.5
    assert own.arrive()[1::2] == [0, 0.25, 0.75, 1, 1]


def warnings_of(way, slow, folder):
    clock, is_slow = types.SimpleNamespace(now=0.0), dist.get_rank() == 1
    pace.time = types.SimpleNamespace(perf_counter=lambda: clock.now)

    def turn(what):
        clock.now += 0.05 * (1 + 2 * (is_slow and what == slow))

    model = Net()
    model.head.register_forward_pre_hook(lambda *_: turn("computes"))
    model = fully_shard(model) if way == "fsdp" else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    guard = (resilient.watch if way == "watch" else resilient.Guard)(model, optimizer, folder=folder)
    for step in range(44):
        turn("reads")
        batch = draw(2 * step + is_slow)
        if way == "watch":
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        else:
            guard.step(mse, batch)
    return "" if is_slow else (folder / "warnings.json").read_text()


def in_each_way(folder):
    cases = [("ddp", "computes"), ("fsdp", "reads"), ("watch", "computes"), ("watch", "reads")]
    return [(slow, warnings_of(way, slow, folder / f"{way}-{slow}")) for way, slow in cases]


def test_the_slow_rank_is_named_under_ddp_fsdp_and_watch(tmp_path):
    for slow, text in on_ranks(2, in_each_way, tmp_path)[0]:
        assert f"Rank 1 {slow} slowly: 100 ms more in each step" in text and text.count("slowly:") == 1
