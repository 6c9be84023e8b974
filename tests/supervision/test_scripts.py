"""The rules by which a script's agent judges its ranks."""

import signal
import sys

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from resilient import InputError, TrainingStopped
from resilient.guard.exceptions import FailedElsewhere
from resilient.supervision.scripts.forking import may_preload
from resilient.supervision.scripts.rank import note_of
from resilient.supervision.scripts.stalls import Pulse, StallWatch
from resilient.supervision.scripts.verdict import Fate, judge

CLOSED = RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")
STACK = '  File "train.py", line 3, in load\n'


def after(cause, error):
    error.__context__ = cause
    return error


def running(waits):
    return Fate(None, {"why": "running", "entered": 5, "waits": waits, "stack": STACK}, waited=waits, still_s=600)


SURVIVORS = st.lists(
    st.sampled_from(
        [
            running(waits=True),
            Fate(1, note_of(CLOSED)),
            Fate(1, note_of(after(CLOSED, SystemExit(1)))),
            Fate(-signal.SIGABRT, {}, "Fatal Python error: Aborted\n", waited=True),
        ]
    ),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize(
    ("error", "why", "code"),
    [
        (None, "finished", 0),
        (SystemExit(), "finished", 0),
        (SystemExit("no data"), "ended", 1),
        (InputError("no such key"), "ended", 2),
        (TrainingStopped("no remedy"), "stopped", 3),
        (after(KeyboardInterrupt(), SystemExit(1)), "signalled", 130),
        (RuntimeError("Distributed package doesn't have NCCL built in"), "ended", 1),
        (RuntimeError("CUDA error: invalid device ordinal"), "ended", 1),
        (ValueError("Caught ValueError in DataLoader worker process 0"), "ended", 1),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed"), "crashed", 1),
        (dist.DistBackendError("NCCL error: CUDA error: uncorrectable ECC error"), "crashed", 1),
        (dist.DistBackendError("NCCL communicator was aborted"), "lost a peer", 1),
        (FailedElsewhere("rank 1 raised"), "lost a peer", 1),
        (after(CLOSED, AttributeError("in the script's clean-up")), "lost a peer", 1),
    ],
)
def test_a_note_tells_a_bug_from_a_fault(error, why, code):
    note = note_of(error)
    assert (note["why"], note["code"]) == (why, code)


@pytest.mark.parametrize(
    ("culprit", "code", "words"),
    [
        (Fate(-signal.SIGKILL, {}), None, "died on rank {} (killed"),
        (Fate(9, {}), None, "died on rank {} (exit code 9)"),
        (Fate(-signal.SIGABRT, {}), None, "died on rank {} (Aborted)"),
        (running(waits=False), None, "no progress for 600 s on rank {}, in load (train.py:3)"),
        (Fate(None, {}, "Timeout: the process was frozen\n"), None, "frozen on rank {}"),
        (Fate(1, note_of(KeyError("x"))), 1, "on rank {} with KeyError"),
        (Fate(1, note_of(TrainingStopped("no remedy"))), 3, "on rank {} with"),
        (Fate(-signal.SIGTERM, {}), 143, "rank {} got SIGTERM"),
        (Fate(0, note_of(None)), 1, "ended on rank {}, and other ranks still needed it"),
    ],
)
@given(before=SURVIVORS, behind=SURVIVORS)
def test_no_survivor_is_blamed(culprit, code, words, before, behind):
    verdict = judge([*before, culprit, *behind])
    assert verdict.code == code and words.format(len(before)) in verdict.text


def test_a_failed_network_has_no_culprit():
    verdict = judge([Fate(1, note_of(CLOSED)), running(waits=True)])
    assert verdict.code is None and verdict.text.startswith("the ranks' connection failed")


@pytest.mark.parametrize(
    ("option", "pulses", "seconds"),
    [
        (None, [Pulse(is_due=True), Pulse()], 300),
        (None, [Pulse(all_wait=True), Pulse(all_wait=True)], 300),
        (None, [Pulse(all_wait=True), Pulse()], 3600),
        (None, [Pulse(is_due=True, timeout_s=900)], 900),
        (None, [Pulse(timeout_s=5)], 3600),
        (20, [Pulse(is_due=True, timeout_s=900)], 20),
        (20, [Pulse()], 240),
    ],
)
def test_a_stall_is_counted_from_the_last_work(option, pulses, seconds):
    watch = StallWatch(option)
    for work in range(2):
        pulses[-1] = pulses[-1]._replace(work=work)
        assert not any(watch.has_stalled(pulses, 1) for _ in range(seconds + 1))
    assert watch.has_stalled(pulses, 1)


def test_a_node_is_lost_when_its_beats_stop_but_not_before_they_begin():
    watch = StallWatch(None)
    assert not any(watch.has_lost_a_node([Pulse(beats=n), Pulse()], 1) for n in range(100))
    lost = [watch.has_lost_a_node([Pulse(beats=n), Pulse(beats=1)], 1) for n in range(100)]
    assert lost.index(True) == 31


@pytest.mark.parametrize(
    ("source", "safe"),
    [
        ('"""Trains."""\nimport os\nimport numpy, resilient\nfrom torch import nn\nos.environ["A"] = "b"', True),
        ('import os\nos.environ["OMP_NUM_THREADS"] = "4"\nimport torch', False),
        ("import settings\nimport torch", False),
        ('import os, torch\nos.environ["TORCHDYNAMO_VERBOSE"] = "1"', False),
        ("import os", False),
        ("import torch\n(", False),
    ],
)
def test_torch_is_preloaded_only_where_the_script_cannot_tell(tmp_path, monkeypatch, source, safe):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.py").touch()
    (tmp_path / "train.py").write_text(source)
    assert may_preload(["train.py"]) == may_preload(["-m", "train"]) == (safe and sys.platform == "linux")
