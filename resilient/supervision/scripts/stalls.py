"""Tells a hang from slow work, in a script that does not say when it makes a step.

Preparing data, evaluating and compiling all take a core or move bytes. So a job hangs only while no rank does either.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.hangs import BUSY, BUSY_BYTES, LONGEST_WORK

LOST_S = 30.0  # of an agent's silence; NCCL gives no error when a node vanishes
NOISE_S = 0.1  # of CPU time, which is counted in ticks


class Activity:
    """Of a process with its children, such as loader workers and compilers. It is seen from outside, past the GIL."""

    def __init__(self, pid: int) -> None:
        self._process, self._since, self._seconds = psutil.Process(pid), time.monotonic(), 0.0

    def has_worked(self) -> bool:
        """Since this was last true."""
        now, seconds = time.monotonic(), self._seconds_of_work()
        if has_worked := abs(seconds - self._seconds) > NOISE_S + BUSY * (now - self._since):
            self._since, self._seconds = now, seconds
        return has_worked

    def _seconds_of_work(self) -> float:
        """`BUSY_BYTES` that are read or written count as a second."""
        seconds = 0.0
        with suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)):
                with suppress(psutil.Error, AttributeError, ValueError):  # only Linux counts the bytes
                    seconds += sum(process.cpu_times()[:4])
                    counters = process.io_counters()
                    seconds += (counters.read_chars + counters.write_chars) / BUSY_BYTES
        return seconds


class Pulse(NamedTuple):
    """Of one node."""

    work: int = 0  # rises while any of its ranks works or gets on
    is_due: bool = False  # of any rank
    all_wait: bool = False
    timeout_s: float | None = None  # the guard's
    beats: int = 0  # of its agent


class StallWatch:
    """Owns the clock of how long the whole job has stood still."""

    def __init__(self, timeout_s: float | None) -> None:
        """Of the launcher's `timeout_s` and the guard's, the shorter holds."""
        self._timeout_s = timeout_s
        self._seen: list[int] = []
        self._heard: dict[int, tuple[int, float]] = {}  # by node, its last beat and the seconds since
        self.idle_s = 0.0  # beats are added up, so that a suspended job has not hung when it wakes

    def timeout_s(self, pulses: Sequence[Pulse]) -> float:
        given = [self._timeout_s, *(pulse.timeout_s for pulse in pulses)]
        return min(filter(None, given), default=RecoveryOptions.hang_timeout_s)

    def has_lost_a_node(self, pulses: Sequence[Pulse], beat_s: float) -> bool:
        """One that has had no beat yet is still starting its ranks."""
        for node, pulse in enumerate(pulses):
            beats, silent_s = self._heard.get(node, (0, 0.0))
            self._heard[node] = pulse.beats, silent_s + beat_s if pulse.beats == beats > 0 else 0.0
        return any(silent_s > LOST_S for _, silent_s in self._heard.values())

    def has_stalled(self, pulses: Sequence[Pulse], beat_s: float) -> bool:
        is_due = any(pulse.is_due for pulse in pulses) or all(pulse.all_wait for pulse in pulses)
        before, self._seen = self._seen, [is_due, *(pulse.work for pulse in pulses)]
        self.idle_s = self.idle_s + beat_s if self._seen == before else 0.0
        limit_s = self.timeout_s(pulses)
        if not is_due:
            limit_s = LONGEST_WORK * (self._timeout_s or max(limit_s, RecoveryOptions.hang_timeout_s))
        return self.idle_s > limit_s
