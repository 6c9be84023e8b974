"""The curves and the report that a `Guard` leaves in its folder.

The folder is often the one where the user's script keeps its own metrics.jsonl and summary.json, and may begin them at
any time. So the rows have a name of their own, and there is no summary.
"""

from __future__ import annotations

import os
import time
import weakref
from pathlib import Path

from resilient.common.ownership import OPTIONAL_NAMES, is_foreign, named, optional_log
from resilient.common.run_folder import GUARD_METRICS
from resilient.common.storage import RowLog, cut_back, optional_write
from resilient.common.timeline import OF_A_LOOP, Timeline, start_of_a_scripts_job
from resilient.guard.report import Report
from resilient.reporting.page import write_closing_report

WRITE_EVERY_S = 1.0
_records: weakref.WeakSet[GuardRecord] = weakref.WeakSet()


class GuardRecord:
    """Of the first rank. It owns the rows that are not written yet, and must not keep the guard alive."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._process = folder.absolute(), os.getpid()
        self._rows: RowLog | None = None
        self._waiting: list[Report] = []
        self.timeline = Timeline(self._folder, OF_A_LOOP)
        self._due = 0.0
        self._has_news = False  # for the page
        _records.add(self)

    def begin(self, attempt: int, step: int) -> None:
        """Before the attempt after that one. A new or resumed run uses the later numbers again, so their rows go."""
        for record in list(_records):  # an earlier guard in this folder may still be alive
            record.write_rows()
        for path in named(self._folder, "|".join(OPTIONAL_NAMES)):
            with optional_write(path):
                if not is_foreign(path):
                    cut_back(path, attempt)
        self._rows = self._rows or optional_log(self._folder / GUARD_METRICS)
        self.timeline.begin(step, start_of_a_scripts_job() if attempt else None)

    def add(self, report: Report) -> None:
        self.timeline.attempt(report.step, report.applied, [event.action for event in report.events])
        self._waiting.append(report)
        self._has_news = True
        if report.events or time.monotonic() >= self._due:
            self.write_rows()

    def write_rows(self) -> None:
        waiting, self._waiting, self._due = self._waiting, [], time.monotonic() + WRITE_EVERY_S
        if waiting and self._rows and os.getpid() == self._process:  # a loader's worker has a copy
            self.timeline.write()
            self._rows.extend(
                {"attempt": report.attempt, "step": report.step, "applied": report.applied, **report.metrics()}
                for report in waiting
            )

    def write_page(self, stopped: bool = False) -> None:
        self.write_rows()
        if not (self._has_news or stopped) or os.getpid() != self._process:
            return
        self._has_news = False
        with optional_write(page := self._folder / "report.html"):
            if self._folder.is_dir() and not is_foreign(page):
                write_closing_report(self._folder)
