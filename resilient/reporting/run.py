"""What a run folder holds, read as far as it goes: the job may be running, killed, or a drop-in guard's."""

from __future__ import annotations

import csv
import heapq
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resilient.common import timeline
from resilient.common.ownership import is_foreign
from resilient.common.run_folder import GUARD_METRICS, read_json
from resilient.common.storage import read_line, read_rows
from resilient.reporting.vitals import Vitals, collect

CURVES = ("train/loss", "train/grad_norm", "train/clip_limit", "train/loss_scale", "train/learning_rate")
MOST_SPIKES = 100
BLOCK = 1 << 22
WORTH_ARROW = 1 << 20  # below this, importing it takes longer than parsing in Python


class Intervention(NamedTuple):
    attempt: float
    step: float
    action: str
    cause: str
    message: str


class Spike(NamedTuple):
    attempt: float
    step: float
    last_step: float
    loss: float
    usual: float
    samples: list[str]
    message: str


@dataclass
class Run:
    folder: Path
    is_guards: bool  # which writes no summary
    summary: dict[str, Any]
    events: list[Intervention]
    rows: dict[str, np.ndarray]  # of metrics.jsonl, with "abandoned"
    validation: dict[str, np.ndarray]  # of validation.jsonl, likewise
    selected: str  # the column of the metric that picks the best weights
    higher_is_better: bool
    vitals: Vitals
    spikes: list[Spike]  # the highest, in their order
    spike_count: int
    time_spent: dict[str, Any]  # `goodput` and `seconds`, if the run has a record of its time

    def is_abandoned(self, attempts: np.ndarray) -> np.ndarray:
        return _abandoned_at(self.rows, attempts)


def inside(folder: Path, name: str | Path) -> Path | None:
    """The plain file of that name, unless the name or a link leads out of the folder: reports get passed on."""
    try:
        path = (folder / name).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


def read_record(folder: Path, name: str | Path) -> dict[str, Any]:
    path = inside(folder, name)
    return read_json(path) if path else {}


def read_list(folder: Path, name: str, columns: list[str], most: int) -> tuple[list[list[str]], int]:
    """Some columns of the first rows of a TSV file, and the number of all its rows."""
    if not (path := inside(folder, name)):
        return [], 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in file if line.strip())
        cells = [next(csv.reader([line[:10_000]], delimiter="\t")) for line in islice(lines, most + 1)]
        rest = sum(1 for _ in lines)
    # The writer puts an apostrophe before a cell that a spreadsheet would take for a formula.
    rows = [dict(zip(cells[0], (cell.removeprefix("'") for cell in row))) for row in cells[1:]]
    return [[row.get(column, "") for column in columns] for row in rows], len(rows) + rest


def read_run(folder: Path) -> Run:
    is_guards = _is_guards(folder)
    summary = {} if is_guards else read_record(folder, "summary.json")
    events = [_intervention(row) for row in _rows(folder, "events.jsonl")]
    metrics = inside(folder, GUARD_METRICS if is_guards else "metrics.jsonl")
    rows = _one_for_each_attempt(_in_order(read_columns(metrics, ["attempt", "step", *CURVES])))
    rows["abandoned"] = find_abandoned(rows, events, number(summary.get("step")))
    recipe = read_record(folder, "recipe.json")
    selected = f"val/{recipe.get('select_by', 'loss')}"
    columns = list(dict.fromkeys(["attempt", "step", "val/loss", selected]))
    validation = _in_order(read_columns(inside(folder, "validation.jsonl"), columns))
    validation["abandoned"] = _abandoned_at(rows, validation["attempt"])
    spikes = [own for own in map(_spike, _rows(folder, "spikes.jsonl")) if math.isfinite(own.attempt + own.loss)]
    highest = heapq.nlargest(MOST_SPIKES, spikes, key=lambda own: np.nan_to_num(own.loss - own.usual))
    return Run(
        folder=folder,
        is_guards=is_guards,
        summary=summary,
        events=events,
        rows=rows,
        validation=validation,
        selected=selected,
        higher_is_better=recipe.get("higher_is_better") is True,
        vitals=collect(_rows(folder, "vitals.jsonl")),
        spikes=sorted((_at_its_peak(own, rows) for own in highest), key=lambda own: own.attempt),
        spike_count=len(spikes),
        time_spent=timeline.time_spent(inside(folder, timeline.NAME)),
    )


def _is_guards(folder: Path) -> bool:
    """Whether a `Guard` was the last to write metrics there. The user's own metrics.jsonl does not count."""
    guards, others = inside(folder, GUARD_METRICS), inside(folder, "metrics.jsonl")
    if not guards or not others or is_foreign(folder / "metrics.jsonl"):
        return bool(guards)
    return guards.stat().st_mtime >= others.stat().st_mtime


def _rows(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    return read_rows(path) if (path := inside(folder, name)) else iter(())


def _abandoned_at(rows: dict[str, np.ndarray], attempts: np.ndarray) -> np.ndarray:
    return np.append(rows["abandoned"], False)[np.searchsorted(rows["attempt"], attempts)]


def _spike(row: dict[str, Any]) -> Spike:
    attempt, step, last_step, loss, usual = (number(row.get(key)) for key in Spike._fields[:5])
    indices, names = listed(row.get("samples")), listed(row.get("names"))
    if len(indices) == len(names):
        samples = [f"{index}: {name}" if name else str(index) for index, name in zip(indices, names)]
    else:
        samples = [str(sample) for sample in (*indices, *names)]
    return Spike(attempt, step, last_step, loss, usual, samples, str(row.get("message") or ""))


def _at_its_peak(spike: Spike, rows: dict[str, np.ndarray]) -> Spike:
    """A spike is logged at the attempt in which it has passed."""
    within = (rows["attempt"] <= spike.attempt) & (spike.step <= rows["step"]) & (rows["step"] <= spike.last_step)
    own = np.flatnonzero(within & np.isfinite(rows["train/loss"]))
    if not own.size:
        return spike
    own = own[-int(spike.last_step - spike.step + 1) :]  # earlier ones were rolled back
    return spike._replace(attempt=float(rows["attempt"][own[rows["train/loss"][own].argmax()]]))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _intervention(row: dict[str, Any]) -> Intervention:
    words = [str(row.get(key) or "") for key in ("action", "cause", "message")]
    return Intervention(number(row.get("attempt")), number(row.get("step")), *words)


def _in_order(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    placed = np.flatnonzero(np.isfinite(columns["attempt"] + columns["step"]))
    order = placed[np.argsort(columns["attempt"][placed], kind="stable")]
    return {name: values[order] for name, values in columns.items()}


def _one_for_each_attempt(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`watch` logs a row for each optimizer. Like named losses, they give their sum and their joint norm."""
    starts = np.flatnonzero(np.diff(rows["attempt"], prepend=-math.inf))
    if len(starts) == len(rows["attempt"]):
        return rows
    merged = {name: values[np.append(starts[1:], len(values)) - 1] for name, values in rows.items()}
    for name, join in (("train/loss", np.add), ("train/grad_norm", np.hypot)):
        is_known = np.logical_or.reduceat(np.isfinite(rows[name]), starts)
        merged[name] = np.where(is_known, join.reduceat(np.nan_to_num(rows[name]), starts), np.nan)
    return merged


def find_abandoned(rows: dict[str, np.ndarray], events: list[Intervention], last_step: float) -> np.ndarray:
    """Whether each attempt was undone: a later one started from an earlier step, or the run ended on one."""
    attempt, step, applied = rows["attempt"], rows["step"], np.isfinite(rows["train/loss"])
    # An attempt that ends in a rollback logs the step that it went back to; its event has the step that it reached.
    undone = np.zeros(len(step), dtype=bool)
    for event in events:
        if event.action == "rollback" and (row := np.searchsorted(attempt, event.attempt)) < len(step):
            undone[row] |= attempt[row] == event.attempt and step[row] < event.step
    start = np.append(step - (applied & ~undone), math.inf if math.isnan(last_step) else last_step)
    lowest_later = np.minimum.accumulate(start[::-1])[::-1][1:]
    return undone | (step > lowest_later)


def number(value: Any) -> float:
    """NaN for whatever is not a finite number."""
    return float(value) if isinstance(value, (int, float)) and abs(value) < 1e300 else math.nan


def read_columns(path: Path | None, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Of a JSON-lines log of up to millions of rows. NaN stands for a missing value. A damaged line is passed over."""
    blocks = [np.empty((len(names), 0))]
    if path:
        large = path.stat().st_size > WORTH_ARROW
        with path.open("rb") as file:
            while block := file.read(BLOCK) + read_line(file):
                parsed = _with_arrow(block, names) if large else None
                blocks.append(_line_by_line(block, names) if parsed is None else parsed)
    return dict(zip(names, np.concatenate(blocks, axis=1)))


def _line_by_line(block: bytes, names: Sequence[str]) -> np.ndarray:
    rows = []
    for line in block.decode(errors="replace").split("\n"):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            rows.append([number(row.get(name)) for name in names])
    return np.array(rows).reshape(-1, len(names)).T


def _with_arrow(block: bytes, names: Sequence[str]) -> np.ndarray | None:
    """None when any line of the block is not as the trainer writes it."""
    import pyarrow as pa
    import pyarrow.json

    if not block.startswith(b"{"):
        return None
    schema = pa.schema([(name, pa.float64()) for name in names])
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    values = np.array(table.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True)).T
    return np.where(np.abs(values) < 1e300, values, np.nan)
