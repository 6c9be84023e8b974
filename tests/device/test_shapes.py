"""The shapes of training, under the rules of CUDA and NCCL."""

import pytest
import shapes
from ranks import on_ranks
from shape_faults import failures
from simulated import DEVICE

FAULTS = ["healthy", "bad sample", "NaN gradient", "no memory in forward", "too large for backward", "weights turn NaN"]


def scenarios(name):
    return failures(getattr(shapes, name), FAULTS)


@pytest.mark.parametrize("name", ["SeveralOptimizers", "Gan", "Contrastive", "WithSyncBatchNorm", "Sharded"])
def test_a_shape_is_unharmed_and_survives(name):
    for found in on_ranks(2, scenarios, name, device=DEVICE):
        assert not found, "\n".join(f"{scenario}: {text}" for scenario, text in found.items())
