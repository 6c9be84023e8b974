"""Turns reduced gradients into new weights."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from resilient.guard.diagnosis.origin.record import Origin
from resilient.guard.diagnosis.origin.tracer import OriginTracer
from resilient.guard.exceptions import is_out_of_memory
from resilient.guard.parallel.shards import local
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState

OUT_OF_MEMORY = "memory ran out in the optimizer's step"


class Update(NamedTuple):
    clip_limit: float | None = None
    failure: str | None = None  # why it was cut short on this rank
    origin: Origin | None = None  # of the non-finite values that a traced update has written


def apply_update(
    state: TrainState, objective: Objective, norm: float, loss: float, cap: float = 1.0, traced: bool = False
) -> Update:
    """Clip, step and average."""
    weights = state.weights
    if not math.isfinite(norm):
        return Update(failure="the gradient was spoilt between the ranks")
    trained, origin = list(weights.trained_by[objective].values()), None
    try:
        limit = objective.clip_gradients(weights.module, trained, norm, loss, cap)
        if traced:
            origin = _traced_step(state, objective, trained)
        else:
            objective.step(state.counters.lr_scale)
        state.ema.update(objective, state.step + 1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Update(failure=OUT_OF_MEMORY)
    return tuple.__new__(Update, (limit, None, origin))


def _traced_step(state: TrainState, objective: Objective, trained: list[nn.Parameter]) -> Origin | None:
    tracer = OriginTracer(state.weights.module_names, state.weights.shared())
    with tracer.tracing():
        objective.step(state.counters.lr_scale)
    origin = tracer.origin_of(map(local, trained))
    return origin and replace(origin, phase="update")
