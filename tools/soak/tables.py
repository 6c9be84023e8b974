"""The soak's results, by setting and by kind of fault, as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tools.soak.judge import Result
from tools.soak.plan import RATES, SETTINGS

WORDS = {
    "nan_sample": "A sample holds NaN", "raising_sample": "A sample makes the loss raise",
    "unreadable_sample": "A sample cannot be read", "nan_gradient": "NaN gradient", "nan_activation": "NaN activation",
    "oom_forward": "Out of memory in forward", "oom_backward": "Out of memory in backward",
    "batch_too_large": "A batch never fits whole", "nan_weight": "NaN weight", "drifted_weight": "Drifted weight",
    "wrecked_update": "Wrecked update", "killed_rank": "Killed rank", "hung_rank": "Hung rank",
    "killed_in_a_save": "Rank killed in a save", "data_outage": "Outage of the data",
    "killed_in_a_snapshot": "Rank killed in a snapshot",
    "folder_outage": "Outage of the run folder", "full_disk": "Full disk",
    "absurd_sample": "A sample is finite but absurd", "killed_node": "Killed node", "frozen_node": "Frozen node",
    "fatal_sample": "A sample kills its loader worker", "hanging_sample": "A sample hangs its loader worker",
    "forward_overflow": "fp16 overflow in forward", "backward_overflow": "fp16 overflow in backward",
    "oom_in_an_update": "Out of memory in the optimizer", "nan_moment": "NaN in the optimizer's state",
}  # fmt: skip


def faults_in(results: Iterable[Result]) -> int:
    return sum(sum(result.fired.values()) for result in results)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def by_setting(results: list[Result]) -> str:
    groups = {name: [result for result in results if result.name == name] for name in SETTINGS} | {"All": results}
    header = ["Setting", "Ranks", "Runs", "Faults", "Rollbacks", "Restarts", "Checkpoints loaded"]
    rows = [
        [
            name, ", ".join(map(str, sorted({result.ranks for result in own}))), len(own), faults_in(own),
            *(sum(getattr(result, key) for result in own) for key in ("rollbacks", "restarts", "checkpoints")),
            f"{max(result.ratio for result in own):.3f}", sum(bool(result.problems) for result in own),
        ]
        for name, own in groups.items()
        if own
    ]  # fmt: skip
    return _table([*header, "Worst loss / fault-free", "Failed runs"], rows)


def by_kind(results: list[Result]) -> str:
    rows = [
        [WORDS[kind], *(sum(getattr(own, key).get(kind, 0) for own in results) for key in ("fired", "in_a_recovery"))]
        for kind in RATES
    ]
    total = ["All", *(sum(row[column] for row in rows) for column in (1, 2))]
    return _table(["Fault", "Fired", "Of those, during a recovery"], [*rows, total])
