"""The hang watch, and what it does where nobody supervises: it names the absent rank, and ends this one."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, NoReturn

import psutil

from resilient.common import agent_link
from resilient.guard.parallel import last_calls, work_clock
from resilient.guard.parallel.inquiry import Inquiry
from resilient.guard.parallel.ranks import ROLL_CALL_S, PeerLost, Ranks
from resilient.guard.torch_internals.activity import is_compiling

log = logging.getLogger("resilient")
BEATS = 16  # in a timeout
IDLE_BEATS = BEATS - 3  # almost a timeout
BUSY = 0.05  # of a core; a rank that sleeps or polls takes less
BUSY_BYTES = 2**20  # read or written in a beat, as for a checkpoint
LONGEST_WORK = 12  # timeouts that a rank may spend on other work while one waits for it
RIGHTLY_IDLE = "If it was rightly idle for so long, raise recovery.hang_timeout_s."


def exit_now(code: int) -> NoReturn:
    """From any thread. No exception reaches a rank that is blocked in a collective, and teardown would wait too."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    os._exit(code)


def end_process(message: str) -> NoReturn:
    log.error("%s", message)
    if log.hasHandlers():  # which may not lead to the console
        print(message, file=sys.stderr)
    agent_link.report_stall()
    exit_now(1)


class Reading(NamedTuple):
    """What the watch saw at a beat. Any change is progress."""

    steps: int
    inside: bool
    timeout_s: float
    patient: bool = False
    collectives: int = 0
    heartbeats: int = 0


class HangWatch:
    """Owns the thread that looks for hangs, and the clock of how long this rank has stood still.

    Given several `ranks`, it starts with a `RollCall` of them. Enter it for each collective call of the guard, and
    count each call of `step` in `steps`. A supervisor calls `start` itself, and `meet` once it has ranks.
    """

    def __init__(self, ranks: Ranks | None, timeout_s: float) -> None:
        self.ranks: Ranks | None = None
        self.inquiry: Inquiry | None = None
        self.timeout_s = timeout_s
        self.steps, self.inside, self.closed = 0, False, False
        self.stepping_thread = threading.get_ident()
        self.idle_beats = 0  # beats are counted, not seconds, so that a suspended job has not hung when it wakes
        self.seen = Reading(-1, False, timeout_s)  # what `idle_beats` holds for; the rank may have moved on since
        if ranks:
            self.meet(ranks, timeout_s)
            agent_link.share_hang_watch(timeout_s, self)
        self._roll_call = RollCall(ranks, self.inquiry) if ranks and self.inquiry else None
        if self._roll_call:
            self.start(min(timeout_s / BEATS, threading.TIMEOUT_MAX), self._roll_call.on_beat, time.sleep)

    def meet(self, ranks: Ranks, hang_timeout_s: float) -> None:
        """Collective."""
        self.ranks = ranks
        if ranks.size > 1:
            watch = weakref.ref(self)
            self.inquiry = Inquiry(ranks, ranks.unique_key(), hang_timeout_s, lambda: getattr(watch(), "steps", 0))

    def start(self, beat_s: float, on_beat: Callable[[HangWatch], None], sleep: Callable[[float], None]) -> None:
        """The thread calls `on_beat` after each `sleep`, and that decides what to do about a stall."""
        self.beat_s, self._on_beat = beat_s, on_beat
        threading.Thread(target=_run, args=(weakref.ref(self), sleep, beat_s), name="hangs", daemon=True).start()

    @property
    def idle_s(self) -> float:
        return self.idle_beats * self.beat_s

    def beat(self) -> None:
        ranks, before = self.ranks, self.seen
        of_ranks = (bool(ranks.patient), ranks.collectives_entered, ranks.heartbeats) if ranks else ()
        self.seen = Reading(self.steps, self.inside, self.timeout_s, *of_ranks)
        self.idle_beats = self.idle_beats + 1 if self.seen == before else 0
        self._on_beat(self)

    def close(self) -> None:
        """The thread ends. It does so too when the watch is freed."""
        self.closed = True
        if self.inquiry:
            self.inquiry.close()

    def __enter__(self) -> None:
        self.inside, self.stepping_thread = True, threading.get_ident()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.inside = False
        if self._roll_call and isinstance(error, PeerLost):
            raise PeerLost(self._roll_call.who_has_left()) from error


def _run(owner: weakref.ref[HangWatch], sleep: Callable[[float], None], beat_s: float) -> None:
    while True:
        sleep(beat_s)
        if (watch := owner()) is None or watch.closed:
            return
        watch.beat()
        del watch


class Status(NamedTuple):
    steps: int = 0  # calls of `step` that the rank has begun
    collectives: int = 0
    inside: bool = False
    work: int = 0  # rises while it computes, writes or gets on


class RollCall:
    """Puts this rank's status into the store at each beat, and reads the others' while it waits in a step."""

    def __init__(self, ranks: Ranks, inquiry: Inquiry) -> None:
        self._ranks, self._inquiry, self._key = ranks, inquiry, ranks.unique_key()
        self._work = 0
        self._place: object = None
        self._cpu_s, self._bytes = work_clock.seconds_of_work(), _bytes_moved()
        self._peers: dict[int, tuple[int, int]] = {}  # each one's `work`, and the idle beat at which that last rose

    def who_has_left(self) -> str:
        if not (words := self._last_words() or self._inquiry.verdict):
            calls = self._inquiry.ask(failed=True)
            words = self._inquiry.why_it_failed(calls) or _has_left(self._missing(), calls)
        with suppress(RuntimeError):
            self._ranks.store.set(f"{self._key}/ended", words)
        return words

    def _last_words(self) -> str | None:
        """Of a rank that has ended itself, and may have been waiting for this one."""
        with suppress(RuntimeError):
            if self._ranks.store.check([f"{self._key}/ended"]):
                return self._ranks.store.get(f"{self._key}/ended").decode()
        return None

    def _missing(self) -> list[int]:
        """Those that do not answer. The rest have lost their peer too, or their thread says that they still wait."""
        others = [rank for rank in range(self._ranks.size) if rank != self._ranks.rank]
        if len(others) == 1:
            return others
        store, deadline = self._ranks.store, time.monotonic() + ROLL_CALL_S
        try:
            store.set(f"{self._key}/lost/{self._ranks.rank}", "1")
            while len(others) > 1 and time.monotonic() < deadline:
                time.sleep(0.02)
                others = [rank for rank in others if not store.check([f"{self._key}/lost/{rank}"])]
            time.sleep(0.2)  # the store may be this process's
        except RuntimeError:
            return others if len(others) == 1 or self._ranks.first else [0]  # which held the store
        return others

    def on_beat(self, watch: HangWatch) -> None:
        ranks = self._ranks
        if not ranks.is_connected:
            watch.close()
            return
        self._inquiry.thread = watch.stepping_thread
        working = self._is_working(watch) or not watch.idle_beats or is_compiling()
        self._work += working
        own = Status(watch.steps, ranks.collectives_entered, watch.inside, self._work)
        waiting = own.inside and watch.idle_beats >= 2
        # A rank that waits in the store, or under NCCL, gets no error when another has ended.
        if waiting and (self._inquiry.verdict or watch.idle_beats >= BEATS) and (words := self._last_words()):
            end_process(words)
        try:
            if own.inside or working:  # after the last step, the store may have gone with the first rank
                ranks.store.set(f"{self._key}/{ranks.rank}", json.dumps(own))
            if waiting:
                self._look_for_absent_ranks(own, watch)
            else:
                self._peers = {}
            is_due = watch.idle_beats % BEATS == 0 and self._inquiry.still_s > IDLE_BEATS * watch.beat_s
            if is_due and (message := self._inquiry.deadlock()):
                self._end(message)
        except RuntimeError:  # the store has gone with the first rank
            if waiting and watch.inside:
                end_process(self._inquiry.verdict or _has_left([0], {ranks.rank: self._inquiry.own_calls()}))

    def _is_working(self, watch: HangWatch) -> bool:
        """A rank that waits on a GPU takes a core too, but stays at one place in its code."""
        frame = sys._current_frames().get(watch.stepping_thread)
        place = []
        while frame:
            place.append((id(frame), frame.f_lasti))
            frame = frame.f_back
        moved, self._place = place != self._place, place
        work_clock.count_as_watching()
        before, self._cpu_s = self._cpu_s, work_clock.seconds_of_work()
        busy = self._cpu_s - before > BUSY * watch.beat_s
        earlier, self._bytes = self._bytes, _bytes_moved()
        return self._bytes - earlier > BUSY_BYTES or (busy and (moved or self._ranks.device.type == "cpu"))

    def _statuses(self) -> list[Status]:
        """In two requests, unless a rank has yet to put its first one into the store."""
        store, keys = self._ranks.store, [f"{self._key}/{rank}" for rank in range(self._ranks.size)]
        present = keys if store.check(keys) else [key for key in keys if store.check([key])]
        found = dict(zip(present, store.multi_get(present)))
        return [Status(*json.loads(found.get(key, "[]"))) for key in keys]

    def _look_for_absent_ranks(self, own: Status, watch: HangWatch) -> None:
        me, waited, statuses = self._ranks.rank, watch.idle_beats, self._statuses()
        for rank, status in enumerate(statuses):
            work, worked_at = self._peers.get(rank, (status.work, 0))
            self._peers[rank] = status.work, waited if status.work != work else worked_at
        idle = {rank for rank, (_, worked_at) in self._peers.items() if waited - worked_at >= IDLE_BEATS}
        behind = [rank for rank, status in enumerate(statuses) if status[:2] < own[:2]]
        absent = [rank for rank in behind if rank in idle]
        # Those that have left the step may be waiting in a collective of the caller's, where they keep no watch.
        is_overdue = waited >= LONGEST_WORK * BEATS
        if (me in idle or is_overdue) and not (behind or all(status.inside for status in statuses)):
            what = "has done nothing" if me in idle else "has not got on"
            self._give_up(f"Rank {me} is stuck in its step, and {what} for {watch.idle_s:.0f} s.")
        if behind and waited == BEATS and not (absent or self._inquiry.verdict):
            log.warning("Rank %d is waiting in a step. %s is busy with other work.", me, _listed(behind))
        if absent := absent or behind * is_overdue:
            stuck = statuses[absent[0]].steps == own.steps and statuses[absent[0]].inside
            what = "is stuck in its step" if stuck else "has stopped calling guard.step"
            message = f"{_listed(absent)} {what}, and rank {me} has waited {watch.idle_s:.0f} s for it."
            self._give_up(message, None if stuck else absent[0])

    def _give_up(self, message: str, behind: int | None = None) -> NoReturn:
        """`behind` is a rank that has not come to the step."""
        calls = self._inquiry.ask()
        advice = []
        if behind is not None or last_calls.is_deadlock(calls, self._ranks.size):
            advice.append(last_calls.advice(calls, behind))
        if behind is not None and not (behind in calls and calls[behind].waits):
            advice.append(RIGHTLY_IDLE)
        self._end(f"{message}{last_calls.table(calls)}\n{' '.join(advice).strip()}".rstrip())

    def _end(self, message: str) -> NoReturn:
        self._ranks.store.set(f"{self._key}/ended", message)
        end_process(message)


def _has_left(ranks: list[int], calls: dict[int, last_calls.LastCalls]) -> str:
    advice = last_calls.advice(calls, behind=min(ranks, default=None))
    return f"{_listed(ranks)} has left the run, or crashed.{last_calls.table(calls)}\n{advice}"


def _bytes_moved() -> int:
    with suppress(AttributeError, psutil.Error):  # only Linux counts them
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars
    return 0


def _listed(ranks: list[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks[:8]).capitalize() or "Another rank"
