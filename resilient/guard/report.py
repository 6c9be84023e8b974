"""What a step tells its caller."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from resilient.guard.events import Event
from resilient.guard.step.vote import Vote


class Turn(NamedTuple):
    """One loss's update."""

    name: str | None
    vote: Vote
    clip_limit: float | None
    learning_rate: float


@dataclass
class Report:
    """What one call of `Guard.step` did. The numbers are None unless it made an update."""

    applied: bool
    step: int
    attempt: int
    precision: str
    loss: float | None = None
    grad_norm: float | None = None
    clip_limit: float | None = None
    loss_scale: float | None = None
    learning_rate: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    # A resumed run samples other steps, so these two are no part of what the step did.
    warnings: tuple[str, ...] = field(default=(), compare=False)  # those that are new
    vitals: Mapping[str, Any] | None = field(default=None, compare=False)  # a sampled step's row of vitals.jsonl

    def metrics(self) -> dict[str, float | None]:
        """The numbers, under the names that they have in metrics.jsonl."""
        return {
            **{f"train/{name}": value for name, value in self.terms.items()},
            "train/loss": self.loss,
            "train/grad_norm": self.grad_norm,
            "train/clip_limit": self.clip_limit,
            "train/loss_scale": self.loss_scale,
            "train/learning_rate": self.learning_rate,
        }


def report_of(turns: Sequence[Turn], step: int, attempt: int, precision: str) -> Report:
    """Of named losses, the sum, the joint norm and the last one's rate. Each one's own numbers are among the terms."""
    if not turns:
        return Report(False, step, attempt, precision)
    last, vote = turns[-1], turns[-1].vote
    if last.name is None:
        numbers = vote.loss, vote.grad_norm, last.clip_limit, vote.loss_scale, last.learning_rate
        return Report(True, step, attempt, precision, *numbers, vote.terms)
    terms: dict[str, float] = {}
    for turn in turns:
        own = {**turn.vote.terms, "loss": turn.vote.loss, "grad_norm": turn.vote.grad_norm}
        terms.update({f"{turn.name}/{key}": value for key, value in own.items()})
    loss, norm = sum(turn.vote.loss for turn in turns), math.hypot(*(turn.vote.grad_norm for turn in turns))
    return Report(True, step, attempt, precision, loss, norm, None, vote.loss_scale, last.learning_rate, terms)
