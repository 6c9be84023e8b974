"""Turns reduced gradients into new weights."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from resilient.guard.exceptions import is_out_of_memory
from resilient.guard.origin import Origin
from resilient.guard.origin_tracer import OriginTracer
from resilient.guard.shards import local
from resilient.guard.state.registry import TrainState
from resilient.guard.vote import Vote

OUT_OF_MEMORY = "memory ran out in the optimizer's step"


class Update(NamedTuple):
    clip_limit: float | None = None
    failure: str | None = None  # why it was cut short on this rank
    origin: Origin | None = None  # of the non-finite values that a traced update has written


def apply_update(state: TrainState, vote: Vote, traced: bool) -> Update:
    """Clip, step and average."""
    weights, objective = state.weights, state.objective
    if not math.isfinite(vote.grad_norm):
        return Update(failure="the gradient was spoilt between the ranks")
    trained = list(weights.in_turn.values())
    tracer = OriginTracer(weights.module_names, weights.shared()) if traced else None
    try:
        limit = objective.clip_gradients(weights.module, trained, vote.grad_norm, vote.loss)
        with tracer.tracing() if tracer else nullcontext():
            objective.step(state.counters.lr_scale)
        state.ema.update(state.step + 1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return Update(failure=OUT_OF_MEMORY)
    origin = tracer.origin_of(map(local, trained)) if tracer else None
    return Update(limit, origin=origin and replace(origin, phase="update"))
