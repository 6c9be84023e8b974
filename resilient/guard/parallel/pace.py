"""Names a rank that is steadily slower than the others. The ranks' times travel with the vote.

A whole step takes as long on every rank, since the quick ones wait in a collective. So each rank times only its own
work, on its device's clock, because the host runs ahead of that.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from resilient.common.text import listed
from resilient.guard.events import EventLog

BETWEEN, COMPUTING, UPDATING, WAITING = range(4)  # between steps; forward and backward; the update; for other ranks
FIELDS = 4  # of a timed window: the seconds of reading, of computing and of all own work, and the micro-batches
BLOCK, FEWEST_BLOCKS, MOST_BLOCKS = 8, 5, 10  # a block evens out a loader whose workers deliver in bursts
ALL_TIMED, THEN_EVERY = BLOCK * MOST_BLOCKS + 2, 7  # windows; a prime, so as not to follow a period of the loop's
LEAST_SHARE, LEAST_S = 0.2, 0.005  # of a usual rank's work, and in seconds, that a slow rank must add in every block
LEAST_ERRORS = 6.0  # standard errors of that
SHARED_CORES = 2.0  # on the CPU, a rank takes up to so many times as long while another process shares its core
NEVER_S = 1e9  # for a micro-batch on a rank that has had none, and so is no measure for the others
NOTHING = nullcontext()
ADVICE = {
    "reads": "Look at its storage and its loader's workers.",
    "computes": "Look at its device's clock and temperature, at what else runs there, and at the size of its batches.",
}


class Pace:
    """Owns this rank's marks in the present window, and all ranks' times in recent ones.

    Some windows are `timed`. Their marks are read once the vote has waited for the device, and go with the next vote.
    """

    def __init__(self, device: torch.device, rank: int, size: int) -> None:
        self._device, self._rank, self._size = device, rank, size
        module: Any = getattr(torch, device.type, None)
        has_a_clock = hasattr(module, "current_stream") and hasattr(getattr(module, "Event", None), "elapsed_time")
        self._module = module if has_a_clock else None
        self.timed = False
        self.knows_reading = False  # on all ranks, the caller says with `has_read` how long each batch took
        self.is_disturbed: Callable[[], bool] = bool  # by work of the caller's that is no part of training
        self._votes, self._phase, self._micro_batches = 0, WAITING, 0.0
        self._marks: list[tuple[int, Any]] = []
        self._read_s = self._longest_read_s = 0.0
        self._unsent: list[float] = []
        self._block: list[Sequence[float]] = []
        self._blocks: deque[list[float]] = deque(maxlen=MOST_BLOCKS)
        self._events: Callable[[], EventLog | None] = lambda: None

    def warn_in(self, events: EventLog) -> None:
        self._events = weakref.ref(events)

    # Within a window

    def enter(self, phase: int, micro_batches: float = 0.0) -> None:
        if self.timed:
            self._micro_batches += micro_batches
            if phase != self._phase:
                self._phase = phase
                self._marks.append((phase, self._now()))

    def blocked(self) -> AbstractContextManager[None]:
        """For a collective inside the passes. On a device it holds up a stream, and not the host that calls it."""
        return self._waiting() if self.timed and not self._module else NOTHING

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        before = self._phase
        self.enter(WAITING)
        try:
            yield
        finally:
            self.enter(before)

    def _now(self) -> Any:
        if not self._module:
            return time.perf_counter()
        event = self._module.Event(enable_timing=True)
        event.record(self._module.current_stream(self._device))
        return event

    def has_read(self, seconds: float) -> None:
        """The caller has waited so long for a batch. That cost nothing if the device is still at work."""
        if not (seconds > LEAST_S and self._module and not self._module.current_stream(self._device).query()):
            self._read_s += seconds

    def take_longest_read(self) -> float:
        """Of any rank, in the votes since the last call. All ranks have waited for that one."""
        longest, self._longest_read_s, self._read_s = self._longest_read_s + self._read_s, 0.0, 0.0
        return longest

    # Around the vote, which all ranks have at once

    def arrive(self) -> Sequence[float]:
        """The numbers to add to the vote, field by field. The other ranks' places are zeros, for a sum."""
        self.enter(WAITING)
        if not (own := [self._read_s, *self._unsent] if self.knows_reading else self._unsent):
            return ()
        numbers = [0.0] * (len(own) * self._size)
        numbers[self._rank :: self._size] = own
        return numbers

    def read(self, numbers: Sequence[float], at: int) -> None:
        """`at` is where those numbers begin, now summed over the ranks."""
        if self.knows_reading:
            self._longest_read_s += max(numbers[at : at + self._size])
            at += self._size
        if self._unsent:
            self._collect(numbers[at : at + FIELDS * self._size])
        self._unsent = self._own_times() if self.timed else []
        self._votes, self._read_s = self._votes + 1, 0.0
        self.timed = self._size > 1 and (self._votes < ALL_TIMED or self._votes % THEN_EVERY == 0)
        self.enter(UPDATING)

    def _own_times(self) -> list[float]:
        seconds = [0.0] * (WAITING + 1)
        for (phase, start), (_, end) in pairwise(self._marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if self._module else end - start
        count, self._marks, self._micro_batches = self._micro_batches, [], 0.0
        if not seconds[COMPUTING]:  # the passes were not seen, so they lie in the time between steps
            return [math.nan] * FIELDS
        reading = min(seconds[BETWEEN], self._read_s) if self.knows_reading else seconds[BETWEEN]
        return [reading, math.nan if self.is_disturbed() else seconds[COMPUTING], sum(seconds[:WAITING]), count]

    def _collect(self, times: Sequence[float]) -> None:
        self._block.append(times)
        if len(self._block) < BLOCK:
            return
        self._blocks.append(means := [sum(own) / BLOCK for own in zip(*self._block)])
        self._block = []
        reading, computing = means[: self._size], means[self._size : 2 * self._size]
        ranks_differ = any(max(own) - min(own) >= LEAST_S for own in (reading, computing))
        if ranks_differ and len(self._blocks) >= FEWEST_BLOCKS and (events := self._events()):
            blocks = np.reshape(self._blocks, (-1, FIELDS, self._size)).swapaxes(0, 1)
            for verb, late in slow_ranks(blocks, self.knows_reading, 1.0 if self._module else SHARED_CORES).items():
                events.warn(f"a rank {verb} slowly", self._message(verb, late), update=True)

    def _message(self, verb: str, late: dict[int, float]) -> str:
        names = listed([str(rank) for rank in late], 8)
        who = f"Rank {names} {verb} slowly:" if len(late) == 1 else f"Ranks {names} {verb[:-1]} slowly: up to"
        where = " That is the time in your loop between two steps." * (verb == "reads" and not self.knows_reading)
        delay = f"{max(late.values()) * 1000:,.0f} ms more in each step than the others, which have to wait."
        return f"{who} {delay}{where} {ADVICE[verb]}"


def slow_ranks(times: np.ndarray, knows_reading: bool, leeway: float) -> dict[str, dict[int, float]]:
    """`times` is by field, block and rank. Gives the seconds that each slow rank adds, under "reads" or "computes"."""
    reading, computing, work, micro_batches = times
    least = max(LEAST_S, LEAST_SHARE * float(np.min(_usual(work))))
    reads = _excess(reading, micro_batches, leeway)
    if not knows_reading:
        reads[:, 0] = 0  # the first rank logs and saves there
    # A collective inside the passes makes a quick rank seem to compute for long, but never to work longer in all.
    computes = np.minimum(_excess(computing, micro_batches, leeway), _excess(work, micro_batches, 1.0))
    found = {"reads": _steadily(reads, least), "computes": _steadily(computes, least)}
    return {verb: late for verb, late in found.items() if late}


def _usual(seconds: np.ndarray) -> np.ndarray:
    """The lower median of the ranks, in each block. It is NaN if any rank's time is."""
    return np.quantile(seconds, 0.5, axis=1, method="lower", keepdims=True)


def _excess(seconds: np.ndarray, micro_batches: np.ndarray, leeway: float) -> np.ndarray:
    """Zero within `leeway` times the usual. A rank with more micro-batches may take that much longer."""
    each = np.divide(seconds, micro_batches, out=np.full_like(seconds, NEVER_S), where=micro_batches > 0)
    expected = np.maximum(_usual(seconds), _usual(each) * micro_batches)
    return np.where(seconds > leeway * expected, seconds - expected, 0.0)


def _steadily(excess: np.ndarray, least: float) -> dict[int, float]:
    if not (is_late := (excess >= least).all(axis=0)).any():
        return {}
    mean, error = excess.mean(axis=0), excess.std(axis=0, ddof=1) / math.sqrt(len(excess))
    return {int(rank): float(mean[rank]) for rank in np.flatnonzero(is_late & (mean >= LEAST_ERRORS * error))}
