"""An edit between two steps shows in the samples, also if it keeps the sum of the entries' bits."""

import pytest
import torch

from resilient.guard.state.weight_samples import WeightSamples


def swap(a, b):
    first = a.clone()
    a.copy_(b)
    b.copy_(first)


@pytest.mark.parametrize(("edit", "unchanged"), [(swap, False), (lambda a, b: a.neg_(), False), (lambda a, b: a, True)])
def test_a_swap_or_a_change_of_sign_is_an_edit(edit, unchanged):
    samples, weights = WeightSamples(), {"a": torch.arange(1.0, 17.0), "b": torch.arange(17.0, 33.0)}
    samples.before_step(weights)
    samples.after_update()
    edit(*weights.values())
    samples.before_step(weights)
    assert samples.is_unchanged_between_steps() is unchanged
