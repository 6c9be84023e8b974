"""A loop of the user's own never hangs in silence. These ranks end their own processes, so their output is read."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.support import shapes
from tests.support.endings import outputs
from tests.support.recipes.mishaps import compile_for
from tests.support.rig import Rig, mse

TIMEOUT_S = 4


def one_batch_short(then):
    rig = Rig(recovery={"hang_timeout_s": TIMEOUT_S})
    rig.train(3 if rig.rank == 1 else 4)
    {"barrier": dist.barrier, "verify": rig.guard.verify, "exit": lambda: os._exit(0)}[then]()


@pytest.mark.parametrize("then", ["barrier", "verify", "exit"])
def test_a_rank_with_fewer_batches_is_named(then):
    for code, text in outputs(3, one_batch_short, then, survivors=[0, 2]):
        assert code is not None and "Rank 1 has" in text and "fewer batches" in text


def spin(*_):
    while True:
        pass


def stuck_while_the_others_go_on(busy):
    rig = Rig(accumulation=2, recovery={"hang_timeout_s": TIMEOUT_S / 2})
    rig.train(2)
    rig.step(loss=mse if rig.rank else spin if busy else lambda *_: time.sleep(60))
    dist.barrier()  # the loop's own, as Lightning has after each micro-batch


@pytest.mark.parametrize("busy", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rank_that_is_stuck_in_a_step_which_the_others_have_left_ends_itself(busy):
    [(code, text)] = outputs(2, stuck_while_the_others_go_on, busy, survivors=[0])
    assert code == 1 and "Rank 0 is stuck in its step" in text


def killed_in_forward(name):
    shape = getattr(shapes, name)()
    shape.step()
    if shape.rank == 1:
        shapes.strike(shape.victim, forward=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    shape.step()


@pytest.mark.parametrize("name", ["Gan", "Contrastive", "Sharded"])
def test_the_others_end_when_a_rank_is_killed_between_collectives(name):
    [(code, text)] = outputs(2, killed_in_forward, name, survivors=[0])
    assert code is not None and "Rank 1 has left the run, or crashed" in text


def long_validation():
    rig = Rig(recovery={"hang_timeout_s": TIMEOUT_S / 2})
    rig.train(2)
    time.sleep(TIMEOUT_S * 0.6)
    rig.train(2)
    deadline = time.monotonic() + TIMEOUT_S * 0.75
    while rig.rank == 0 and time.monotonic() < deadline:
        with torch.no_grad():
            mse(rig.net, rig.batch())
    assert rig.train(2)[-1].step == 6


def test_long_validation_on_all_ranks_or_on_one_is_no_hang():
    (first, first_text), (second, text) = outputs(2, long_validation, survivors=[0, 1])
    assert (first, second, first_text) == (0, 0, "") and "Traceback" not in text


def failure_before_a_ragged_exchange():
    def loss(model, batch):
        if rig.rank == 1 and rig.drawn == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sent = [1 + rig.rank] * 2
        dist.all_to_all_single(torch.empty(3), torch.ones(sum(sent)), [1, 2], sent)
        return mse(model, batch)

    rig = Rig()
    rig.train(4, loss)


def test_a_collective_that_cannot_be_completed_ends_all_ranks_with_the_cause():
    for code, text in outputs(2, failure_before_a_ragged_exchange, survivors=[0, 1]):
        assert code == 1 and "Rank 1 met OutOfMemoryError" in text


def one_rank_compiles():
    rig = Rig(recovery={"hang_timeout_s": TIMEOUT_S / 2})
    rig.train(2)
    rig.step(loss=lambda *own: (rig.rank and compile_for(TIMEOUT_S)) or mse(*own))


@pytest.mark.slow
def test_a_rank_that_waits_for_its_compiler_has_not_hung():
    for code, text in outputs(2, one_rank_compiles, survivors=[0, 1]):
        assert code == 0 and "Traceback" not in text
