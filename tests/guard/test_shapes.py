"""Every shape of training equals its plain loop, and survives every kind of fault."""

import pytest
import shapes
from ranks import on_ranks
from shape_faults import failures

CASES = [(kind.__name__, size) for kind in shapes.SHAPES for size in (2, 3)] + [("HybridSharded", 4)]


def scenarios(name):
    return failures(getattr(shapes, name))


@pytest.mark.parametrize(("name", "size"), CASES)
def test_a_shape_is_unharmed_and_survives(name, size):
    for found in on_ranks(size, scenarios, name):
        assert not found, "\n".join(f"{scenario}: {text}" for scenario, text in found.items())
