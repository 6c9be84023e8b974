"""How much of the data the run has left out, and at which lines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from resilient.guard.events import Failure

MEMORY = 5000  # attempts, over which the share is taken
FEWEST_SAMPLES, FEWEST_ATTEMPTS = 1000, 100  # a share is taken of at least so much, so that early bad luck stops nobody
MANY, MANY_ATTEMPTS = 20, 3  # different samples or whole batches, in different attempts, that cast doubt on a line
TRACE = 0.001


@dataclass
class Line:
    """The samples that have failed in one way."""

    failure: Failure
    offered_before: int
    samples: int = 0
    attempts: int = 0
    different: set[int] = field(default_factory=set)  # the first few fingerprints


class LostSamples:
    """Owns the counts of samples that were offered and left out, and the drop-in's quarantine."""

    def __init__(self) -> None:
        self.offered = self.lost = 0  # in the whole run
        self.quarantine: set[int] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        """After a stop, whoever goes on has changed something."""
        self._recent_offered = self._recent_bad = self._last_offered = 0.0
        self._lines: dict[object, Line] = {}

    def count(self, offered: int, bad: int, skipped: int = 0) -> None:
        """An attempt has left out `bad` samples for their own sake, and `skipped` for another reason."""
        self.offered, self.lost = self.offered + offered, self.lost + bad + skipped
        self._last_offered = offered or self._last_offered
        self._recent_offered = self._recent_offered * (1 - 1 / MEMORY) + offered
        self._recent_bad = self._recent_bad * (1 - 1 / MEMORY) + bad

    def note(self, failure: Failure, samples: int, fingerprints: Sequence[int]) -> None:
        key = failure.origin and (failure.origin.kind, failure.origin.op, failure.origin.source)
        line = self._lines.setdefault(key, Line(failure, self.offered))
        line.samples, line.attempts = line.samples + samples, line.attempts + 1
        line.different.update(fingerprints[: max(0, 2 * MANY - len(line.different))])

    def share_of(self, line: Line) -> float:
        """Since it first failed."""
        return min(1.0, line.samples / max(1, self.offered - line.offered_before))

    def suspects(self) -> list[Line]:
        """The lines that keep failing on many different samples whose inputs are sound."""
        return [
            line
            for line in self._lines.values()
            if line.failure.origin and line.failure.origin.kind != "input"
            and len(line.different) >= MANY and line.attempts >= MANY_ATTEMPTS and self.share_of(line) > TRACE
        ]  # fmt: skip

    def commonest(self) -> Line | None:
        return max(self._lines.values(), key=lambda line: line.samples, default=None)

    def exceeds(self, share: float) -> bool:
        return self._recent_bad > share * max(
            self._recent_offered, FEWEST_SAMPLES, FEWEST_ATTEMPTS * self._last_offered
        )

    @property
    def recent(self) -> tuple[int, int]:
        """The bad samples, and all."""
        return round(self._recent_bad), round(self._recent_offered)

    def state_dict(self) -> dict[str, Any]:
        return {
            "offered": self.offered, "lost": self.lost, "quarantine": sorted(self.quarantine),
            "recent_offered": self._recent_offered, "recent_bad": self._recent_bad,
        }  # fmt: skip

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.offered, self.lost, self.quarantine = state["offered"], state["lost"], set(state["quarantine"])
        self._recent_offered, self._recent_bad = state["recent_offered"], state["recent_bad"]


def is_more_than_a_trace(lost: int, total: int) -> bool:
    return lost >= 5 and lost > TRACE * total
