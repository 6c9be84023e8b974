"""Where a run's wall time went: time.jsonl, and the goodput that follows from it.

A row holds the seconds since the row before, by part, and the step that the run is then at. So a kill loses only the
open row, and the time of a step that is undone later goes to whatever undid it when the file is read.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from resilient.common.ownership import is_foreign, optional_log, remove_own
from resilient.common.storage import RowLog, read_rows

NAME = "time.jsonl"
PARTS = {
    "steps": "steps that are in the model",
    "restarts": "restarts, with the steps that they undid",
    "rollbacks": "rollbacks, with the steps that they undid",
    "retries": "diagnosis, retries and skipped updates",
    "checkpoints": "checkpoints and the export",
    "validation": "validation and the test",
    "data": "waiting for data",
    "loop": "your loop between steps: data, logging, validation and saving",
}
OF_THE_TRAINER = tuple(part for part in PARTS if part != "loop")
OF_A_LOOP = ("steps", "restarts", "rollbacks", "retries", "loop")
WRITE_EVERY_S = 1.0
LONGEST_S = 1e12


class Timeline:
    """Owns a stopwatch and the open row. Each lap gives the time since the last one to a part.

    With no folder, as on all ranks but the first, it writes nothing.
    """

    def __init__(self, folder: Path | None, parts: Collection[str]) -> None:
        self._path, self._parts = folder and folder / NAME, parts
        self._log: RowLog | None = None
        self._step = 0
        self._open_s = self._usual_s = 0.0  # of the present attempt so far, and of the last healthy one
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._lapped = self._written = time.perf_counter()
        self.has_begun = False

    def begin(self, step: int, job_started: float | None) -> None:
        """Just before the first step. `job_started` is None for a run that does not go on from the folder's.

        The time since the last row was a restart, except while no job ran.
        """
        self.write()
        if self._path and job_started is None:
            remove_own(self._path)
        self._log = optional_log(self._path) if self._path else None
        self._step, self._lapped, self.has_begun = step, time.perf_counter(), True
        self._seconds = dict.fromkeys(PARTS, 0.0)
        if self._log and _is_sound(self._log.last):
            self._seconds["restarts"] = max(0.0, time.time() - max(self._log.last["time"], job_started or 0.0))
        self._append(self._parts, undone_by="restarts")

    def lap(self, part: str) -> None:
        before, self._lapped = self._lapped, time.perf_counter()
        self._seconds[part] += self._lapped - before

    def end(self, part: str) -> None:
        """A lap for work that is rare, and after which the process may well die."""
        self.lap(part)
        self.write()

    def micro_batch(self) -> None:
        """The lap of one that leaves its attempt open."""
        before, self._lapped = self._lapped, time.perf_counter()
        self._open_s += self._lapped - before

    def attempt(self, step: int, applied: bool, actions: Collection[str], data_s: float = 0.0) -> None:
        """The lap of an attempt that has left the run at `step`. It waited `data_s` for its data."""
        if step < self._step or "rollback" in actions:
            self.go_back(step)
            return
        now = time.perf_counter()
        spent, self._open_s = now - self._lapped + self._open_s, 0.0
        if spent > WRITE_EVERY_S:  # the steps of one row are taken to be equally long
            self.write()
        if data_s:
            self._seconds["data"] += (data_s := min(data_s, spent))
            spent -= data_s
        if applied and not actions:
            useful = self._usual_s = spent
        else:
            useful = min(spent, self._usual_s or spent) if applied else 0.0
            self._seconds["retries"] += spent - useful
        self._seconds["steps"] += useful
        self._step, self._lapped = step, now
        if now - self._written > WRITE_EVERY_S:
            self.write()

    def go_back(self, step: int) -> None:
        """The lap of a rollback."""
        self.write()
        self.lap("rollbacks")
        self._seconds["rollbacks"] += self._open_s
        self._step, self._open_s = step, 0.0
        self._append(["rollbacks"], undone_by="rollbacks")

    def write(self) -> None:
        """Call it at each step that a later process may go on from."""
        if parts := [part for part, seconds in self._seconds.items() if seconds]:
            self._append(parts)

    def _append(self, parts: Iterable[str], **more: str) -> None:
        if self._log:
            ended = time.time() - (time.perf_counter() - self._lapped)
            seconds = {part: round(self._seconds[part], 6) for part in parts}
            self._log.append({"time": round(ended, 6), "step": self._step, "seconds": seconds, **more})
        self._seconds, self._written = dict.fromkeys(PARTS, 0.0), self._lapped


def start_of_a_scripts_job() -> float:
    """As far as `Timeline.begin` needs it: a script that its agent has restarted is still in the same job."""
    return 0.0 if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" else time.time()


def end_in_a_restart(folder: Path, step: int, job_started: float) -> None:
    """For a job that stops before its ranks have got back to training."""
    if (folder / NAME).exists():
        Timeline(folder, OF_THE_TRAINER).begin(step, job_started)


def _is_sound(row: Mapping[str, Any]) -> bool:
    if not isinstance(seconds := row.get("seconds"), dict) or not seconds.keys() <= PARTS.keys():
        return False
    numbers = row.get("time"), row.get("step"), *seconds.values()
    return all(isinstance(number, (int, float)) and 0 <= number < LONGEST_S for number in numbers)


class Stretch(NamedTuple):
    """Steps that nothing has undone so far."""

    first: float  # the step before them
    last: float
    steps_s: float
    data_s: float


def add_up(rows: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The seconds of each part that the rows know of. A damaged row is passed over."""
    totals: dict[str, float] = defaultdict(float)
    kept: list[Stretch] = []
    at = 0
    for row in filter(_is_sound, rows):
        step, seconds = row["step"], row["seconds"]
        if step < at:
            totals["restarts" if row.get("undone_by") == "restarts" else "rollbacks"] += _cut(kept, step)
        kept.append(Stretch(min(at, step), step, seconds.get("steps", 0.0), seconds.get("data", 0.0)))
        for part, spent in seconds.items():
            totals[part] += spent
        at = step
    standing = {"steps": sum(own.steps_s for own in kept), "data": sum(own.data_s for own in kept)}
    return {part: standing.get(part, totals[part]) for part in PARTS if part in totals}


def _cut(kept: list[Stretch], step: float) -> float:
    """Take out what lies after `step`, and return its seconds."""
    undone = 0.0
    while kept and kept[-1].last > step:
        first, last, steps_s, data_s = kept.pop()
        share = (step - first) / (last - first) if first < step else 0.0
        if share:
            kept.append(Stretch(first, step, share * steps_s, share * data_s))
        undone += (1 - share) * (steps_s + data_s)
    return undone


def time_spent(path: Path | None) -> dict[str, Any]:
    """`goodput` and `seconds`, as the summary gives them. Empty for a run with no record of its time."""
    seconds = add_up(read_rows(path)) if path and not is_foreign(path) else {}
    if not (total := sum(seconds.values())):
        return {}
    rounded = {part: round(spent, 3) for part, spent in seconds.items()}
    return {"goodput": round(seconds.get("steps", 0.0) / total, 4), "seconds": rounded}
