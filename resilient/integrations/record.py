"""What a protected run leaves in the host's output folder, and the guard's part of the host's checkpoints."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from resilient.common.ownership import (
    INCIDENT_FILES,
    OPTIONAL_NAMES,
    PROTECT_NAMES,
    check_folder,
    is_foreign,
    named,
    remove_files,
    remove_own,
)
from resilient.common.pytree import Packed, from_json, pack, to_json
from resilient.common.run_folder import set_aside, write_summary
from resilient.common.storage import RowLog, optional_write
from resilient.common.timeline import OF_A_LOOP, Timeline, start_of_a_scripts_job
from resilient.errors import InputError, TrainingStopped
from resilient.guard.events import Event
from resilient.guard.report import Report
from resilient.integrations.users_wandb import UsersWandb
from resilient.reporting.page import write_closing_report

# Uploads to the Hugging Face Hub leave out such names. Incidents hold training data, and checkpoints are large.
OWN_FOLDER, ABANDONED = "_resilient", "_abandoned"


class Record:
    """Owns metrics.jsonl, the summary and the report, and the counts that go to the host's loggers."""

    def __init__(
        self,
        output: Path | None,
        folder: str | os.PathLike[str] | None,
        first: bool,
        resumed: bool,
        uploaded: bool = False,
    ) -> None:
        """`output` is the host's folder, and `folder` the one that the user chose for the guard's files.

        If the output is `uploaded` to the Hub, nothing of ours goes with it.
        """
        self._report_folder, self._first = None if uploaded else output, first
        self.folder = Path(folder) if folder else output and output / OWN_FOLDER
        if uploaded and output and folder:
            _refuse_upload(Path(folder), output)
        self._rows: RowLog | None = None
        self.timeline = Timeline(self.folder if first else None, OF_A_LOOP)
        self._job_started = start_of_a_scripts_job() if resumed else None
        self._wandb = UsersWandb()
        self._counts: Counter[str] = Counter()
        self._has_news = False
        self._abandoned: list[Path] = []  # with what each held then, innermost first
        self.last_loss: float | None = None
        if self.folder:
            check_folder(self.folder, PROTECT_NAMES)  # on every rank, so that all refuse it
        if first and self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not (resumed or folder):
                _remove_earlier_run(self.folder)
            remove_own(self.folder / "summary.json")
            self._rows = RowLog(self.folder / "metrics.jsonl")

    @property
    def last_attempt(self) -> int:
        return self._rows.last.get("attempt", 0) if self._rows else 0

    def before_step(self, step: int) -> None:
        if not self.timeline.has_begun:
            self.timeline.begin(step, self._job_started if step else None)
        self.timeline.lap("loop")

    def add_row(self, report: Report, step: int) -> None:
        if not self.timeline.has_begun:  # the passes of compiled code are not seen to start
            self.timeline.begin(step, None)
        self.timeline.attempt(step, report.applied, [event.action for event in report.events])
        self.last_loss = report.loss if report.applied else self.last_loss
        if self._rows:
            self._rows.append({"attempt": report.attempt, "step": step, "applied": report.applied, **report.metrics()})
        if self._first:
            self._wandb.send(report)

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            self._counts[event.action] += 1
            self._has_news = True

    def take_news(self) -> dict[str, float]:
        """The counts so far, if they have changed. Only numbers, since that is all that every logger takes."""
        if not self._has_news:
            return {}
        self._has_news = False
        return {"guard/interventions": self._counts.total(), **{f"guard/{k}": n for k, n in self._counts.items()}}

    def abandon(self, checkpoint: Path) -> None:
        """It is no longer this run's history, so a resume must not find it. It stays until the run has finished."""
        with optional_write(checkpoint):
            path = set_aside(checkpoint, ABANDONED)
            inside = [] if path.is_symlink() else sorted(path.rglob("*"), reverse=True)
            self._abandoned += [*inside, path]

    def close(self, error: BaseException | None, step: int, attempts: int, world_size: int) -> None:
        for path in self._abandoned if error is None else []:
            _remove(path)
        if not (self._first and self.folder):
            return
        self.timeline.write()
        status = "finished" if error is None else "stopped" if isinstance(error, Exception) else "interrupted"
        reason = error and (str(error) if isinstance(error, TrainingStopped) else f"{type(error).__name__}: {error}")
        metrics = {} if error or self.last_loss is None else {"train/loss": self.last_loss}
        with optional_write(self.folder / "summary.json"):
            write_summary(self.folder, status, step, attempts, world_size, metrics, reason=reason)
        page = (self._report_folder or self.folder) / "report.html"
        with optional_write(page):
            page.parent.mkdir(parents=True, exist_ok=True)
            write_closing_report(self.folder, None if is_foreign(page) else page, running=False)


def _refuse_upload(folder: Path, output: Path) -> None:
    place, root = folder.resolve(), output.resolve()
    if place.is_relative_to(root) and not str(place.relative_to(root)).startswith("_"):
        raise InputError(
            f"push_to_hub would upload folder={folder}, whose incidents hold training data; "
            f"choose a folder outside {output}, or one in it whose name starts with _"
        )


def _remove_earlier_run(folder: Path) -> None:
    for path in named(folder, "|".join([*PROTECT_NAMES, *OPTIONAL_NAMES, r"report\.html"])):
        remove_own(path)
    remove_files(folder / "logs", r"quarantine\.jsonl")
    for incident in named(folder / "incidents", r"\.?attempt-\d+-rank-\d+"):
        if not incident.is_symlink():
            remove_files(incident, INCIDENT_FILES)


def _remove(path: Path) -> None:
    """A folder stays if it still holds something."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        else:
            path.unlink()


def as_data(state: Mapping[str, Any]) -> dict[str, Any]:
    """Text and tensors only, which load without pickle."""
    packed = pack(state)
    return {"json": json.dumps(to_json(packed.skeleton)), "tensors": packed.tensors}


def from_data(data: Mapping[str, Any], where: object) -> dict[str, Any]:
    try:
        return dict(Packed(from_json(json.loads(data["json"])), data["tensors"]).unpack())
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"the guard's state in {where} is damaged; remove it to resume without it") from error
