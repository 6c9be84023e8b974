"""Passes a run's rows, events, warnings and previews on to each of its trackers."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resilient.guard.events import Event
from resilient.guard.report import Report
from resilient.recipe import Audio, Image, Table
from resilient.reporting.vitals import as_metrics
from resilient.trainer.settings import Settings
from resilient.trainer.tracking.other_trackers import OtherTracker
from resilient.trainer.tracking.wandb_tracker import WandbTracker


class Tracker:
    """Owns W&B and the trackers of `log_with`. On a rank that is not `active` it has none."""

    def __init__(self, settings: Settings, folder: Path, active: bool) -> None:
        self._settings, self._folder = settings, folder
        self._other_names = [name for name in dict.fromkeys(settings.log_with) if active and name != "wandb"]
        self._trackers: list[WandbTracker | OtherTracker] = []
        if active and (settings.wandb.mode or os.environ.get("WANDB_MODE")) != "disabled":
            self._trackers.append(WandbTracker(settings, folder))

    def start_others(self) -> None:
        """Those of `log_with`, which need an Accelerator."""
        self._trackers += [OtherTracker(name, self._folder, self._settings.plain()) for name in self._other_names]

    def is_starting(self) -> bool:
        """A tracker's imports hold the GIL for seconds, which slows this rank."""
        return any(tracker.thread.is_starting for tracker in self._trackers)

    def row(self, row: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.row(row)

    def findings(self, report: Report) -> None:
        """The vital signs and the warnings of an attempt, after its row."""
        if report.vitals and self._trackers:
            self.row({"attempt": report.attempt, **as_metrics(report.vitals)})
        for message in report.warnings:
            for tracker in self._trackers:
                tracker.warning(report.attempt, message)

    def event(self, event: Event, already_listed: bool = False) -> None:
        """`already_listed` says that it was in events.jsonl when the trackers started."""
        for tracker in self._trackers:
            tracker.event(event, already_listed)

    def media(self, attempt: int, media: Mapping[str, Image | Audio | Table]) -> None:
        for tracker in self._trackers:
            tracker.media(attempt, media)

    def close(self, summary: Mapping[str, Any], timeout_s: float) -> None:
        """The trackers finish side by side. Whatever comes later is dropped."""
        trackers, self._trackers, deadline = self._trackers, [], time.monotonic() + timeout_s
        for tracker in trackers:
            tracker.finish(summary)
        for tracker in trackers:
            tracker.thread.wait(max(0.0, deadline - time.monotonic()))
