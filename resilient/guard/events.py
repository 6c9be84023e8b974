"""Interventions, as records and as sentences."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from resilient.guard.diagnosis import Finding
from resilient.storage import RowLog

log = logging.getLogger("resilient")
SHOWN_IN_FULL, NAMED_SAMPLES = 3, 5


@dataclass(frozen=True)
class Event:
    """One intervention: a row of events.jsonl."""

    attempt: int
    step: int
    action: str
    cause: str
    ranks: list[int]
    samples: list[int]
    module: str | None
    message: str
    incident: str | None = None


class Journal:
    """Every rank records the same events; the first one prints and writes them."""

    def __init__(self, folder: Path | None, first: bool) -> None:
        self.first = first
        self.fresh: list[Event] = []
        self.counts: Counter[tuple[str, str]] = Counter()
        self._file = RowLog(folder / "events.jsonl") if folder and first else None

    def record(self, event: Event) -> None:
        self.fresh.append(event)
        if self._file:
            self._file.append(asdict(event))
        self.counts[event.action, event.cause] += 1
        count = self.counts[event.action, event.cause]
        if not self.first:
            return
        if count <= SHOWN_IN_FULL or event.action not in ("retry", "drop_samples", "skip"):
            log.warning("%s", event.message)
        elif count == SHOWN_IN_FULL + 1 or str(count).rstrip("0") in ("1", "3"):
            log.warning("%s [%d such so far; repeats are summarised]", event.message, count)

    def drain(self) -> tuple[Event, ...]:
        events, self.fresh = tuple(self.fresh), []
        return events


def on_ranks(ranks: Sequence[int]) -> str:
    return f" on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""


def name_samples(samples: Sequence[int], names: Sequence[str], positional: bool = False) -> str:
    labels = [f"{s} ({names[i]})" if names and names[i] != str(s) else str(s) for i, s in enumerate(samples)]
    more = f" and {len(labels) - NAMED_SAMPLES} more" if len(labels) > NAMED_SAMPLES else ""
    noun = "batch position" if positional else "sample"
    return f"{noun}{'s' * (len(labels) > 1)} {', '.join(labels[:NAMED_SAMPLES])}{more}"


def symptom_of(finding: Finding) -> str:
    """What went wrong and where, as a noun phrase."""
    what = {
        "memory": "out of memory",
        "error": finding.error,
        "loss": "a non-finite loss" if finding.loss - finding.loss != 0 else "non-finite running statistics",
        "gradient": "a non-finite gradient",
        "absurd": f"absurd values (loss {finding.loss:.3g})",
    }[finding.symptom]
    if finding.module:
        traced = finding.symptom in ("loss", "gradient")
        return f"{what}, first in the {finding.phase} of {finding.module}," if traced else f"{what} in {finding.module}"
    searched = finding.symptom in ("loss", "gradient") and finding.kind != "transient"
    return f"{what}, arising outside the model's submodules," if searched else what


ADVICE = {
    "data": "Check the data with `python -m resilient.check`.",
    "memory": "Lower the batch size and raise gradient accumulation, or shorten the samples.",
    "state": "Try a lower learning rate or a larger optimizer eps; if it is always one rank, test that device.",
    "diverged": "Try a lower learning rate, a longer warm-up or clip=norm. If this loss is meant to rise, raise "
    "recovery.spike_tolerance.",
    "unknown": "Neither the samples, the precision nor the weights explain it, so look at the loss function and at "
    "what changes with the step; `python -m resilient.replay` shows an incident module by module.",
}
