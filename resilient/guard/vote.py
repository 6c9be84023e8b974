"""What the ranks tell each other at the end of a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from resilient.guard.batches import MicroBatch
from resilient.guard.spikes import Limits

MAX_TERMS = 32  # the loss function's other scalars that fit into the vote
COUNT_OF = "count of "  # before the name of a term that is a pair (total, count)
BROKE_OFF, SENT_ZEROS = 1, 2  # with the others; or alone, so that their results mean nothing
ON_DEVICE = 5  # a ballot's first fields are measured on the device; the host knows the rest


class Ballot(NamedTuple):
    """One rank's part of the vote."""

    loss: float  # summed over the window, each forward weighted by its share or its count
    worst_loss: float  # of one forward
    summed_count: float
    own_gradient: float  # its size before the reduction: finite on every rank, it is finite after it
    peak: float  # the largest running statistic
    share: float  # of the window's samples that were used, in micro-batches
    samples: float  # in the largest forward
    counted: float  # the loss is a pair (total, count)
    raised: float
    review_buffers: float
    term_names: float  # a hash
    failed_update: float  # the last update was cut short on this rank
    has_messages: float
    offered: float  # samples in the window
    used: float
    unweighed: float  # a micro-batch lacks samples, and nobody knows yet how its loss weighs them
    collectives: float = 0.0  # the loss's own, as a `Coupling`
    out_of_step: float = 0.0  # its collectives would not have matched the others', so it stopped in one of those ways

    def fails(self, limits: Limits) -> bool:
        if self.out_of_step:
            return bool(self.failed_update)
        if (
            self.raised
            or self.failed_update
            or not math.isfinite(self.loss + self.summed_count + self.own_gradient + self.peak)
        ):
            return True
        return bool(self.share) and limits.exceeded(self.worst_loss, int(self.samples), self.peak)


class Flags(NamedTuple):
    """The fields of a ballot that the engine fills in."""

    failed_update: bool = False
    has_messages: bool = False
    offered: int = 0
    used: int = 0
    unweighed: bool = False

    @staticmethod
    def of(window: Sequence[MicroBatch], ranks: int, failed_update: bool = False, has_messages: bool = False) -> Flags:
        offered = used = 0
        unweighed = False
        for micro_batch in window:
            if micro_batch.batch.filled:
                offered, used = offered + micro_batch.size, used + micro_batch.size - len(micro_batch.dropped)
                unweighed |= micro_batch.sample_mean is None and 0 < micro_batch.filled < 1
        has_company = len(window) * ranks > 1  # alone in the update, a micro-batch's weight cancels out
        return Flags(failed_update, has_messages, offered, used, unweighed and has_company)


@dataclass
class Vote:
    """What every rank knows about a window. All branches are taken on these values."""

    ballots: list[Ballot]
    micro_batches: int
    precision: str
    loss_scale: float
    reduced_norm: float  # each rank measures the same bits, so it is not voted; no collective may depend on it
    typical_count: float
    terms: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.counted = any(ballot.counted for ballot in self.ballots)
        self.weight = sum(ballot.summed_count if self.counted else ballot.share for ballot in self.ballots)
        # Backward has divided by what each rank was expected to weigh. This factor puts in what they did weigh.
        expected = len(self.ballots) * (self.typical_count if self.counted else self.micro_batches)
        self.correction = expected / self.weight if self.weight > 0 else 0.0
        self.loss = sum(ballot.loss for ballot in self.ballots) / self.weight if self.weight > 0 else math.nan
        self.grad_norm = self.reduced_norm * self.correction

    def samples(self) -> tuple[int, int]:
        """Those offered on all ranks, and those used."""
        return int(sum(b.offered for b in self.ballots)), int(sum(b.used for b in self.ballots))

    def set_terms(self, sums: dict[str, float]) -> None:
        counts = {name: sums.get(f"{COUNT_OF}{name}", self.weight) for name in sums if COUNT_OF not in str(name)}
        self.terms = {name: sums[name] / count for name, count in counts.items() if count}

    def suspects(self, limits: Limits) -> list[int]:
        return [rank for rank, ballot in enumerate(self.ballots) if ballot.fails(limits)]

    @property
    def out_of_step(self) -> bool:
        return any(ballot.out_of_step for ballot in self.ballots)

    def passes(self, limits: Limits) -> bool:
        unsettled = any(ballot.unweighed or ballot.out_of_step for ballot in self.ballots)
        return self.weight > 0 and not unsettled and not self.suspects(limits)
