"""The recovery policy: a pure function from what was found and the counters to what is done."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from resilient.options import above, at_least, between

REPEATS, REPEAT_WINDOW = 3, 100  # a remedy that is needed this often within so many attempts is kept for good
LOWEST_RATE = 1 / 64
MEMORY_PATIENCE = 5  # in streaks of skips: another process may give the memory back


@dataclass(frozen=True)
class Recovery:
    """The guard's `recovery.*` keys; docs/reference.md explains each."""

    snapshot_steps: int = at_least(1, 50)
    trust_steps: int = at_least(1, 10)
    snapshot_memory_gb: float | None = at_least(0, None)
    max_skips: int = at_least(1, 5)
    spike_tolerance: float | None = above(0, 1.0)
    spike_steps: int = at_least(1, 10)
    max_rollbacks: int = at_least(0, 5)
    refill_steps: int = at_least(1, 100)
    lr_cut: float = between(0.01, 1, 0.5)
    max_failed_attempts: int = at_least(1, 500)
    allow_bf16: bool = True
    incident_disk_gb: float = at_least(0, 2.0)


class Ledger(NamedTuple):
    """The counters that a rollback does not rewind."""

    attempt: int = 0
    best_step: int = 0
    failed: int = 0  # attempts without an update since `best_step` last rose
    skips: int = 0  # unexplained skips in a row
    rollbacks: int = 0
    escalation: int = 0  # rollbacks since the budget was last refilled
    failure_step: int = 0
    lr_scale: float = 1.0
    parts: int = 1  # every micro-batch is run in this many parts
    overflows: tuple[int, ...] = ()  # the attempts of recent redos in a wider precision
    splits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Decision:
    action: Literal["skip", "rollback", "stop"]
    further_back: bool = False
    cut: bool = False
    why: str = ""


def after_update(ledger: Ledger, step: int, options: Recovery) -> Ledger:
    refilled = step >= ledger.failure_step + options.refill_steps
    return ledger._replace(
        attempt=ledger.attempt + 1,
        best_step=max(step, ledger.best_step),
        failed=0 if step > ledger.best_step else ledger.failed,
        skips=0,
        escalation=0 if refilled else ledger.escalation,
    )


def after_failure(ledger: Ledger, cause: str, step: int, options: Recovery) -> tuple[Decision, Ledger]:
    """Decide about a failure that no redo could mend.

    Bad data and a lack of memory are skipped without a rollback, because the weights are not to blame. Rollbacks
    escalate: the newest trusted state, one further back, then a lower rate each time, then a stop.
    """
    ledger = ledger._replace(failed=ledger.failed + 1)
    if ledger.failed >= options.max_failed_attempts:
        return Decision("stop", why=f"{ledger.failed} attempts failed without passing step {ledger.best_step}"), ledger
    if cause == "data":
        return Decision("skip"), ledger
    patience = {"state": 1, "diverged": 1, "memory": MEMORY_PATIENCE * options.max_skips}.get(cause, options.max_skips)
    if ledger.skips + 1 < patience:
        return Decision("skip"), ledger._replace(skips=ledger.skips + 1)
    if cause == "memory":
        return Decision("stop", why=f"{patience} attempts in a row failed"), ledger
    level = ledger.escalation
    if level >= options.max_rollbacks:
        return Decision("stop", why=f"{level} rollbacks did not help" if level else "no rollback is allowed"), ledger
    lr_scale = max(ledger.lr_scale * options.lr_cut, LOWEST_RATE) if level >= 2 else ledger.lr_scale
    further_back = level == 1 if cause == "unknown" else level % 2 == 1  # there, the trusted weights fail as well
    return Decision("rollback", further_back=further_back, cut=lr_scale < ledger.lr_scale), ledger._replace(
        skips=0,
        rollbacks=ledger.rollbacks + 1,
        escalation=level + 1,
        failure_step=max(step, ledger.failure_step),
        lr_scale=lr_scale,
    )


def repeated(attempts: tuple[int, ...], attempt: int) -> tuple[bool, tuple[int, ...]]:
    """Note one more use of a remedy: whether it should now be kept for good, and the uses to remember."""
    recent = (*(earlier for earlier in attempts if attempt - earlier < REPEAT_WINDOW), attempt)
    return (True, ()) if len(recent) >= REPEATS else (False, recent)
