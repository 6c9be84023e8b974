"""Judges weights that have jumped in one step.

The loss alone may not show the damage: a wrecked classifier can be right on one batch, and is never far above chance.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from resilient.guard.batches import MicroBatch
from resilient.guard.events import Failure
from resilient.guard.recovery.probes import Probes
from resilient.guard.state.registry import TrainState


def harmful_jump(state: TrainState, probes: Probes, batches: Sequence[MicroBatch]) -> Failure | None:
    """A failure if the weights have jumped, and now do worse on `batches` than at the start. Collective."""
    if (failure := probes.jumped_weights()) is None or probes.caller_edited_weights():
        return None
    state.weights.buffers.save()
    now, spikes = probes._mean_loss(batches), state.objective.spikes
    if now is None or (first := spikes.first_loss) is None:
        return None
    usual = min(first, spikes.bounds()[0])  # a young run's level may be that of the wrecked weights already
    if now <= usual + max(abs(usual), abs(first)):
        return None
    return replace(failure, text=f"{failure.text}, and the loss has gone from {usual:.3g} to {now:.3g}")
