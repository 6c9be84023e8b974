"""From what became of each rank of a script: whose fault was it, and would a restart help?"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

from resilient.guard.recovery.explanations import on_ranks
from resilient.supervision.forkserver import STOP_SIGNALS
from resilient.supervision.restarts import blame, innermost_frames, last_collectives

BUG = 1
FATAL = "Fatal Python error: "


class Fate(NamedTuple):
    """Of one rank. It travels as JSON."""

    code: int | None  # None while the process lives
    note: dict[str, Any]  # of how the script ended, or where it is; empty if the rank could not say
    dump: str = ""  # of its fault handler
    time: float = 0.0  # of its death
    waited: bool = False  # in a collective, when it last answered
    still_s: float = 0.0  # since it was last seen to get on

    @property
    def why(self) -> str:
        """NCCL aborts a rank that has waited in vain, where gloo raises."""
        if self.code is not None and -self.code in STOP_SIGNALS and not self.note:
            return "signalled"
        if self.note.get("why") == "finished" and self.code:
            return "ended"
        if self.note or self.code is None:
            return self.note.get("why", "frozen")
        if self.code == -signal.SIGABRT:
            return "lost a peer" if self.waited else "aborted"
        return "died"

    @property
    def exit_code(self) -> int:
        """As a shell gives it."""
        code = self.note.get("code") or self.code or 0
        return code if code >= 0 else 128 - code


LOST_NODE = Fate(-signal.SIGKILL, {}, f"{FATAL}its node does not answer")


class Verdict(NamedTuple):
    code: int | None  # None if a restart may help
    text: str
    details: str = ""


def judge(fates: Sequence[Fate], stalled_s: float | None = None) -> Verdict:
    """`stalled_s` is for how long the job has stood still, if that is why it was ended; 0 if that is not known."""

    def those(*whys: str) -> list[int]:
        ranks = [rank for rank, fate in enumerate(fates) if fate.why in whys]
        return sorted(ranks, key=lambda rank: fates[rank].note.get("time", fates[rank].time))

    if on_purpose := those("signalled") or those("stopped"):
        return _final(fates[on_purpose[0]], on_purpose[0])
    if died := those("died"):  # whatever the others then raise
        return _blamed(fates, died)
    if first := those("ended", "crashed", "aborted")[:1]:
        return _final(fates[first[0]], first[0]) if first == those("ended")[:1] else _blamed(fates, first)
    absent = [rank for rank in those("running", "frozen") if not fates[rank].note.get("waits", fates[rank].waited)]
    if (finished := sorted(those("finished"))) and not absent and len(finished) < len(fates):
        return Verdict(BUG, f"the script ended{on_ranks(finished)}, and other ranks still needed it", _calls(fates))
    if not (suspects := absent or those("frozen") or (those("running") if stalled_s is not None else [])):
        if len(finished) == len(fates):
            return Verdict(BUG, "the script has finished, but its processes do not end")
        return _blamed(fates, those("lost a peer")[:1])
    seconds = round(stalled_s or min(fates[rank].still_s for rank in suspects))
    notes = [{"why": "stalled", "seconds": seconds, "entered": float("inf")} for _ in fates]
    for rank in suspects:
        notes[rank] = fates[rank].note and {**fates[rank].note, "why": "stalled", "seconds": seconds}
    found = blame(notes, _dumps(fates))
    return Verdict(None, found.text, _stack(found.stack) + _calls(fates))


def _final(fate: Fate, rank: int) -> Verdict:
    if fate.why == "signalled":
        return Verdict(fate.exit_code, f"rank {rank} got {signal.Signals(fate.exit_code - 128).name}")
    how = fate.note.get("error") or f"exit code {fate.exit_code}"
    stack = _stack(fate.note.get("stack", fate.dump)) if fate.why == "ended" else ""
    return Verdict(fate.exit_code, f"the script ended on rank {rank} with {how.rstrip('.')}", stack)


def _blamed(fates: Sequence[Fate], ranks: list[int]) -> Verdict:
    notes = [fate.note if rank in ranks else {"why": "survived"} for rank, fate in enumerate(fates)]
    found = blame(notes, _dumps(fates))
    first_seen = f", first{on_ranks(ranks)}" if ranks and not found.ranks else ""
    return Verdict(None, found.text + first_seen, _stack(found.stack))


def _dumps(fates: Sequence[Fate]) -> list[str]:
    """The script may have taken the fault handler for itself, and an exit leaves no dump."""

    def cause(code: int) -> str:
        return f"{FATAL}{signal.strsignal(-code) if code < 0 else f'exit code {code}'}\n"

    return [own.dump or (cause(own.code) if own.code and own.code != -signal.SIGKILL else "") for own in fates]


def _stack(stack: str) -> str:
    return "\n".join([" Its stack:", *lines]) if (lines := innermost_frames(stack)) else ""


def _calls(fates: Sequence[Fate]) -> str:
    return last_collectives([fate.note for fate in fates])
