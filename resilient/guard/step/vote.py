"""What the ranks tell each other at the end of a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from resilient.guard.health.trend import Limits
from resilient.guard.step.batches import MicroBatch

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
    own_autocast: float  # the loss has opened one that the run does not know yet, as in `precision.NEWS`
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
                size = micro_batch.size
                offered, used = offered + size, used + size - len(micro_batch.dropped)
                if ranks > 1 or len(window) > 1:  # alone in the update, a micro-batch's weight cancels out
                    unweighed |= micro_batch.sample_mean is None and 0 < micro_batch.filled < 1
        return tuple.__new__(Flags, (failed_update, has_messages, offered, used, unweighed))


WIDTH = len(Ballot._fields)
COLUMNS = {name: position for position, name in enumerate(Ballot._fields)}


class Vote:
    """What every rank knows about a window. All branches are taken on these values.

    A healthy window is judged from the sums over the ranks, so that its cost hardly grows with their number.
    """

    def __init__(
        self, rows: Sequence[float], micro_batches: int, precision: str, loss_scale: float, reduced_norm: float,
        typical_count: float,
    ) -> None:  # fmt: skip
        """`rows` holds each rank's ballot, one after the other.

        Each rank measures the same bits of `reduced_norm`, so it is not voted. No collective may depend on it.
        """
        self._rows, self.precision, self.loss_scale = rows, precision, loss_scale
        ranks = len(rows) // WIDTH
        self.total = total = tuple.__new__(Ballot, rows if ranks == 1 else self._added_up())
        self.weight = weight = total.summed_count if total.counted else total.share
        # Backward has divided by what each rank was expected to weigh. This factor puts in what they did weigh.
        expected = ranks * (typical_count if total.counted else micro_batches)
        self.correction = expected / weight if weight > 0 else 0.0
        self.loss = total.loss / weight if weight > 0 else math.nan
        self.grad_norm = reduced_norm * self.correction
        self.largest_gradient = total.own_gradient * self.correction  # of any rank; it is voted, unlike the norm
        self.first_peak = rows[COLUMNS["peak"]]  # the first rank's, whose running statistics all ranks go on with
        self.terms: dict[str, float] = {}

    def _added_up(self) -> list[float]:
        """A ballot that fails whenever that of a rank does. Losses may be negative, so the worst is not a sum."""
        sums = [sum(self._rows[position::WIDTH]) for position in range(WIDTH)]
        sums[COLUMNS["worst_loss"]] = max(self.column("worst_loss"))
        return sums

    def column(self, field: str) -> Sequence[float]:
        """One field of every rank's ballot."""
        return self._rows[COLUMNS[field] :: WIDTH]

    @cached_property
    def ballots(self) -> list[Ballot]:
        return [Ballot(*self._rows[start : start + WIDTH]) for start in range(0, len(self._rows), WIDTH)]

    def samples(self) -> tuple[int, int]:
        """Those offered on all ranks, and those used."""
        return int(self.total.offered), int(self.total.used)

    def set_terms(self, sums: dict[str, float], rank: int) -> None:
        """The sums are by position, so they mean something only if all ranks with samples have this rank's terms."""
        names = self.column("term_names")
        if set(compress(names, self.column("share"))) <= {names[rank]}:
            counts = {name: sums.get(f"{COUNT_OF}{name}", self.weight) for name in sums if COUNT_OF not in str(name)}
            self.terms = {name: sums[name] / count for name, count in counts.items() if count}

    def suspects(self, limits: Limits) -> list[int]:
        return [rank for rank, ballot in enumerate(self.ballots) if ballot.fails(limits)]

    @property
    def out_of_step(self) -> bool:
        return bool(self.total.out_of_step)

    @property
    def sound(self) -> bool:
        return self.passes(Limits())

    def passes(self, limits: Limits) -> bool:
        total = self.total
        if not self.weight > 0 or total.unweighed or total.out_of_step or total.own_autocast:
            return False
        return not (total.fails(limits) and self.suspects(limits))
