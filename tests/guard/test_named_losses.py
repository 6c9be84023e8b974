"""The rules that differ where several losses take turns."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from shapes import Gan, strike

from resilient import InputError, TrainingStopped
from resilient.guard.spikes import SwingingLoss


@given(st.lists(st.floats(-500, 500), min_size=1, max_size=200))
def test_a_loss_that_swings_is_never_high(losses):
    detector = SwingingLoss(1.0)
    assert all(detector.observe(loss, 0.0) for loss in losses)


@given(st.floats(2, 1000), st.integers(1, 60))
def test_an_explosion_cannot_raise_its_own_ceiling(growth, calm):
    detector = SwingingLoss(1.0)
    for loss in [1.0] * calm + [growth**step for step in range(1, 25)]:
        detector.observe(loss, 0.0)
    assert detector.streak >= 10


def generator_always_fails():
    shape = Gan()
    for _ in range(4):
        shape.step()
    strike(shape.victim, backward=lambda gradient: gradient * math.nan, times=-1)
    with pytest.raises(TrainingStopped) as stop:
        for _ in range(200):
            shape.step()
    errors = []
    for loss in (shape.critic_loss, {"critique": shape.critic_loss}):
        with pytest.raises(InputError) as error:
            shape.guard.step(loss, shape.batch())
        errors.append(str(error.value))
    return str(stop.value), errors


def test_a_sound_critic_does_not_hide_a_generator_that_always_fails_and_a_wrong_name_is_refused():
    [(reason, (unnamed, misspelt))] = on_ranks(1, generator_always_fails)
    assert "non-finite gradient" in reason and "Stopped" in reason
    assert "must be a dict" in unnamed and "did you mean critic" in misspelt
