"""After the elastic agent has restarted the ranks: whose fault was it, and may the run go on?"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from resilient.common.run_folder import read_json
from resilient.common.storage import RowLog, replace_text
from resilient.guard.events import Event, EventLog
from resilient.guard.parallel import last_calls
from resilient.guard.recovery.explanations import on_ranks
from resilient.supervision.exit_notes import Exits

ADVICE = {
    "hung": "Look at that rank's stack; if a step is merely slow, raise recovery.hang_timeout_s.",
    "crashed": "If it is always the same step, a sample may be crashing the device or a loader worker: run "
    "`python -m resilient.check` on the CPU.",
    "connection": "Check the network and /dev/shm. On GPUs, NCCL_DEBUG=INFO says more.",
}
SHOWN_LINES = 12


@dataclass(frozen=True)
class Blame:
    cause: str
    ranks: list[int]
    text: str
    stack: str = ""


def blame(
    notes: list[dict[str, Any]], dumps: list[str], dumped_at: Sequence[float] = (), disk_full: bool = False
) -> Blame:
    """From each rank's note (empty if it left none) and what its fault handler dumped.

    The agent's own verdict is not used: it may name a survivor that lost its connection.
    """
    stalled = [note for note in notes if note.get("why") == "stalled"]
    crashed = [rank for rank, note in enumerate(notes) if note.get("why") == "crashed"]
    waited = f" for {stalled[0]['seconds']} s" if stalled else ""
    # NCCL aborts a rank whose peer has gone. So an abort is the cause only if nothing else is, and only the first.
    aborted = [rank for rank, note in enumerate(notes) if not note and "Fatal Python error: Aborted" in dumps[rank]]
    silent = [rank for rank, note in enumerate(notes) if not note and rank not in aborted]
    if aborted and not (silent or crashed or stalled):
        silent = [min(aborted, key=lambda rank: dumped_at[rank] if dumped_at else rank)]
    if silent:
        frozen = [rank for rank in silent if dumps[rank].startswith("Timeout")]
        if hung := frozen or (silent if stalled else []):
            return Blame("hung", hung, f"no progress{waited}: the process was frozen{on_ranks(hung)}", dumps[hung[0]])
        dump = dumps[silent[0]]
        guess = "the disk is too full to record why" if disk_full else "killed, perhaps for lack of host memory"
        how = dump.partition("Fatal Python error: ")[2].partition("\n")[0] or guess
        return Blame("killed", silent, f"the process died{on_ranks(silent)} ({how})", dump)
    if crashed:
        note = notes[crashed[0]]
        return Blame("crashed", crashed, f"{note['error']}{on_ranks(crashed)}", note["stack"])
    if not stalled:
        if first := min((note for note in notes if "error" in note), key=lambda note: note["time"], default=None):
            return Blame("connection", [], f"the ranks' connection failed ({first['error']})", first["stack"])
        return Blame("connection", [], "the ranks lost their connection")
    fewest = min(note["entered"] for note in notes if note)
    behind = [rank for rank, note in enumerate(notes) if note.get("entered") == fewest]
    stack = notes[behind[0]]["stack"]
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', stack)
    where = f", in {frames[-1][2]} ({Path(frames[-1][0]).name}:{frames[-1][1]})" if frames else ""
    return Blame("hung", behind, f"no progress{waited}{on_ranks(behind)}{where}", stack)


class Members(NamedTuple):
    """The nodes of a group of ranks. Each rank keeps them in its agent's store, for the next group."""

    number: int  # it rises with each group
    nodes: list[str]  # by rank, the name of its launcher

    @staticmethod
    def latest(remembered: Sequence[dict[str, Any]]) -> Members | None:
        return max((Members(**own) for own in remembered if own), default=None)


@dataclass(frozen=True)
class Change:
    """Of the nodes, from one group to the next. Each list gives the name of each rank's launcher."""

    before: Sequence[str] = ()
    now: Sequence[str] = ()

    @property
    def lost(self) -> list[int]:
        """Ranks, as the last group numbered them."""
        present = set(self.now)
        return [rank for rank, node in enumerate(self.before) if node not in present]

    def blame(self, notes: list[dict[str, Any]]) -> Blame | None:
        """None if the nodes are not why the last group ended."""
        if lost := self.lost:
            hosts = [node.partition("/")[0] for node in dict.fromkeys(self.before[rank] for rank in lost)]
            which = "a node" if len(hosts) == 1 else f"{len(hosts)} nodes"
            ranks = on_ranks(lost).removeprefix(" on ")
            return Blame("killed", lost, f"the run lost {which} ({', '.join(hosts)}), with {ranks}")
        if any(note.get("why") == "regrouped" for note in notes):
            why = "a node has come" if len(self.now) > len(self.before) else "the nodes had to meet anew"
            return Blame("regrouped", [], f"{why}, so the ranks saved and left")
        return None

    def describe(self) -> str:
        before, now = len(set(self.before)), len(set(self.now))
        return f" The run goes on with {now} node{'s' * (now > 1)} in place of {before}." if now != before else ""


def last_collectives(notes: list[dict[str, Any]]) -> str:
    """Of the ranks that have noted theirs, as the end of a message."""
    calls = {rank: last_calls.LastCalls.from_json(note["calls"]) for rank, note in enumerate(notes) if "calls" in note}
    if not calls:
        return ""
    mismatch = last_calls.have_parted(calls) or last_calls.is_deadlock(calls, len(notes))
    advice = f"\n{last_calls.advice(calls)}" if mismatch else ""
    return f"\nThe ranks' last collectives:{last_calls.table(calls)}{advice}"


def innermost_frames(stack: str) -> list[str]:
    threads = re.findall(r"^(?:Current thread|Thread) 0x.*\n(?:  .*\n)*", stack, re.M)
    if threads:  # from the fault handler, which lists the innermost frame first and the main thread last
        return next((t for t in threads if t.startswith("Current")), threads[-1]).splitlines()[:SHOWN_LINES]
    return stack.splitlines()[-SHOWN_LINES:] if 'File "' in stack else []


class RestartBudget:
    """Owns the count of restarts in a row that reached no newer checkpoint. It lives on the first rank.

    The count is kept in the run folder. The caller keeps `record` in the agents' stores too, for when the disk is full.
    """

    def __init__(self, run: Path, limit: int, remembered: list[dict[str, Any]]) -> None:
        self.run, self.limit, self._file = run, limit, run / "logs" / "restarts.json"
        self.record = max([read_json(self._file), *remembered], key=lambda record: record.get("total", 0))

    def reset(self) -> None:
        self.record = {}
        self._file.unlink(missing_ok=True)

    def spend(self, exits: Exits, agents_count: int, step: int, change: Change | None = None) -> Event:
        """Record a restart from `step`, or the stop if none are left. `agents_count` covers unrecorded restarts.

        A shrink is free, since the nodes run out first. So is a regrowth, since the ranks save for it.
        """
        change = change or Change()
        of_nodes = change.blame(exits.notes)
        is_free = of_nodes is not None and (not change.lost or len(change.now) < len(change.before))
        before = {"count": 0, "step": 0, "total": 0, **self.record}
        total = max(before["total"] + 1, agents_count)
        spent = 0 if is_free else total - before["total"]
        count = before["count"] + spent if step <= before["step"] else min(spent, 1)
        self.record, disk_full = {"count": count, "step": max(step, before["step"]), "total": total}, False
        try:
            replace_text(self._file, json.dumps(self.record))
        except OSError:
            disk_full = True
        found = of_nodes or blame(exits.notes, exits.dumps, exits.dumped_at, disk_full)
        if count <= self.limit:
            action, remedy = "restart", f"All ranks were restarted from step {step}.{change.describe()}"
        else:
            advice = ADVICE.get(found.cause, "Look at that rank's log, and at its machine's memory and network.")
            action, remedy = "stop", f"Stopped, because {self.limit} restarts brought no newer checkpoint. {advice}"
        last = RowLog(self.run / "metrics.jsonl").last
        attempt, reached = last.get("attempt", 0), last.get("step", 0)
        message = f"step {reached}: {found.text}. {remedy}{self._stack(found, attempt)}"
        if found.cause in ("hung", "connection"):
            message += last_collectives(exits.notes)
        event = Event(attempt, reached, action, found.cause, found.ranks, [], None, message)
        EventLog(self.run, first=True).record(event)
        return event

    def _stack(self, found: Blame, attempt: int) -> str:
        """Save the culprit's stack. Returns its innermost frames, as the end of the message."""
        if not (lines := innermost_frames(found.stack)):
            return ""
        name = f"logs/stack-attempt-{attempt}" + (f"-rank-{found.ranks[0]}" if found.ranks else "") + ".txt"
        heading = " Its stack:"
        with suppress(OSError):
            replace_text(self.run / name, found.stack)
            heading = f" Its stack, whole in {name}:"
        return "\n".join([heading, *lines])
