"""Interventions, and the log that they go to."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from resilient.common.ownership import replace_own
from resilient.common.run_folder import WARNINGS, read_json
from resilient.common.storage import RowLog, optional_write
from resilient.guard.diagnosis.origin.record import Origin

log = logging.getLogger("resilient")
SHOWN_IN_FULL = 3
ROUTINE_ACTIONS = ("retry", "drop_samples", "skip", "report")  # their repeats are summarised
INITIAL_WEIGHTS, EPS, NEGATIVE_RATE = "initial weights", "eps", "negative rate"  # warnings that may explain a stop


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
    op: str | None = None
    source: str | None = None


def as_row(event: Event) -> dict[str, Any]:
    """The fields of an Event are public, so their names are the keys of events.jsonl too."""
    return dict(vars(event))


@dataclass(frozen=True)
class Failure:
    """A diagnosed failure. It becomes an Event once a remedy has been chosen."""

    cause: str
    text: str
    ranks: Sequence[int] = ()
    module: str | None = None
    samples: Sequence[int] = ()
    incident: str | None = None
    origin: Origin | None = None
    advice: str | None = None  # for a stop, where the cause alone does not say what to try
    stop_because: str | None = None  # no remedy can help, for this reason
    rollback_helps: bool = True  # false once the trusted weights are known to fail in the same way
    rates: tuple[float, float] | None = None  # of a collapse: a learning rate that was sound, and the one that was not
    torn: bool = False  # an update was cut short, so the state must be restored
    frozen: str | None = None  # a damaged tensor that no snapshot holds

    def event(self, attempt: int, step: int, action: str, remedy: str) -> Event:
        origin = self.origin
        sentences = [f"step {step}: {self.text}.", origin and origin.detail, remedy]
        if origin and action != "stop" and origin.kind != "input":  # a stop has its own advice
            sentences.append(origin.cure)
        return Event(
            attempt, step, action, self.cause, list(self.ranks), list(self.samples), self.module,
            " ".join(sentence for sentence in sentences if isinstance(sentence, str) and sentence), self.incident,
            origin.op if origin else None, origin.source if origin else None,
        )  # fmt: skip


class EventLog:
    """Owns the events that nobody has taken yet. Every rank records the same; the first prints and writes them."""

    def __init__(self, folder: Path | None, first: bool, clock: Callable[[], tuple[int, int]] = lambda: (0, 0)) -> None:
        """`clock` gives the present attempt and step."""
        self._clock = clock
        self.counts: Counter[object] = Counter()
        self.warnings: dict[str, str] = {}  # by topic, of this process
        self._warnings_file = folder / WARNINGS if folder and first else None
        self._shown: set[object] = set()
        self._first = first
        self.untaken: list[Event] = []
        self.untaken_warnings: list[str] = []
        self._file = RowLog(folder / "events.jsonl") if folder and first else None

    def announce(
        self, action: str, failure: Failure, remedy: str, step: int | None = None, loss: str | None = None
    ) -> Event:
        """`step` is that of the failure, if it is not the present one. `loss` names the one of several that failed."""
        if loss is not None and action in ROUTINE_ACTIONS:
            failure = replace(failure, text=f"in the {loss}'s loss, {failure.text}")
        attempt, present = self._clock()
        self.record(event := failure.event(attempt, present if step is None else step, action, remedy))
        return event

    def record(self, event: Event) -> None:
        self.untaken.append(event)
        if self._file:
            self._file.append(as_row(event))
        self.counts[kind := (event.action, event.cause, event.source)] += 1
        count = self.counts[kind]
        if not self._first:
            return
        if count <= SHOWN_IN_FULL or event.action not in ROUTINE_ACTIONS:
            log.warning("%s", event.message)
        elif count == SHOWN_IN_FULL + 1 or str(count).rstrip("0") in ("1", "3"):
            log.warning("%s [%d such so far; repeats are summarised]", event.message, count)

    def warn(self, topic: str, message: str, update: bool = False) -> None:
        """A finding that needs no intervention. Each topic is logged once; `update` renews its text in the folder."""
        if topic not in self.warnings:
            self.untaken_warnings.append(message)
            if self._first:
                log.warning("%s", message)
        if topic not in self.warnings or update:
            self.warnings[topic] = message
            self._write_warning(topic, message)

    def warn_all(self, warnings: Iterable[tuple[str, str]]) -> None:
        for topic, message in warnings:
            self.warn(topic, message)

    def withdraw(self, topic: str) -> None:
        """It no longer holds, so it leaves the folder. It is not logged a second time if it comes back."""
        self._write_warning(topic, None)

    def _write_warning(self, topic: str, message: str | None) -> None:
        if (path := self._warnings_file) and (saved := read_json(path)).get(topic) != message:
            with optional_write(path):
                kept = {key: text for key, text in {**saved, topic: message}.items() if text}
                replace_own(path, json.dumps(kept, indent=1))

    def show_once(self, topic: object, text: str) -> None:
        """For what is too long for an event, such as a traceback."""
        if topic not in self._shown and self._first:
            log.warning("%s", text)
        self._shown.add(topic)

    def take(self) -> tuple[Event, ...]:
        events, self.untaken = tuple(self.untaken), []
        return events

    def take_warnings(self) -> tuple[str, ...]:
        warnings, self.untaken_warnings = tuple(self.untaken_warnings), []
        return warnings
