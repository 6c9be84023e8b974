"""Ends a rank that stalls or gets a signal, and leaves a note of how it went.

The rank that dies is the one that leaves no note. The rank that stalls has entered the fewest collectives.
The hang watch's thread needs the GIL, so a sentinel process watches it in turn.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import psutil

from resilient.guard.parallel.hangs import HangWatch, exit_now
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.torch_internals.activity import is_compiling
from resilient.supervision import sentinel
from resilient.supervision.exit_notes import DUMP_SIGNAL, ExitNotes
from resilient.supervision.forkserver import STOP_SIGNALS

BEAT_S = 0.25
SENTINEL_LEAD_S = 1.0  # a frozen rank is marked as such before those that wait for it give up
RESTART_ME = 75


class Supervisor:
    """Owns the rank's signals and its sentinel, and tells its hang watch the limits and what to do on a stall."""

    def __init__(self, notes: ExitNotes, hang_timeout_s: float, slow_timeout_s: float, launcher: int | None) -> None:
        self.notes = notes
        self.hang_timeout_s, self.slow_timeout_s = hang_timeout_s, max(slow_timeout_s, hang_timeout_s)
        self._slow = True
        self.can_save = False  # until then, a signal ends the rank at once
        self.signal = 0
        self.may_regroup = self.must_regroup = False  # the latter when the agent asks it to save and leave
        self._launcher = psutil.Process(launcher) if launcher else None
        self._neighbours: list[psutil.Process] = []
        self._leaving = False
        self._compilations, self._compiled_until_s = 0, 0.0  # the latter on the watch's idle clock
        self._beat_lock = threading.Lock()
        self._sentinel, self._beats = _start_sentinel(notes)
        # Python runs a handler only between bytecodes, and the main thread may be blocked in a collective.
        self._wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # respects nohup
                signal.signal(number, self._heard)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self.watch = HangWatch(None, self.slow_timeout_s)
        self.watch.start(BEAT_S, self._on_beat, self._sleep)

    @property
    def slow(self) -> bool:
        """Whether the rank is in start-up, validation or saving."""
        return self._slow

    @slow.setter
    def slow(self, slow: bool) -> None:
        if slow != self._slow:
            self._slow, self.watch.inside = slow, not slow  # which is progress also where the two limits are equal
            self.watch.timeout_s = self.slow_timeout_s if slow or self._leaving else self.hang_timeout_s
            self._tell_sentinel()  # at once, because the next call may hold the GIL

    def _tell_sentinel(self) -> None:
        """A rank that waits for the disk or for its peers does not hold the GIL, so it gets no more time here."""
        with self._beat_lock, suppress(OSError):
            os.write(self._beats, f"{self.watch.timeout_s}\n".encode())

    def _heard(self, number: int, _: object = None) -> None:
        self.signal = self.signal or number

    def meet(self, ranks: Ranks) -> None:
        """Find the ranks that run on this machine. Collective."""
        for pid, born in ranks.gather((os.getpid(), psutil.Process().create_time())):
            with suppress(psutil.Error):
                if abs((process := psutil.Process(pid)).create_time() - born) < 1e-3:
                    self._neighbours.append(process)

    def note(self, why: str, **more: Any) -> None:
        """The main thread's note is final."""
        if threading.current_thread() is threading.main_thread():
            self._leaving, self.watch.timeout_s = True, self.slow_timeout_s
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        entered = self.watch.ranks.collectives_entered if self.watch.ranks else 0
        facts = {"entered": entered, "stack": stack, **more}
        self.notes.write(why, **facts)
        inquiry, failed = self.watch.inquiry, why == "lost a peer"
        if inquiry and (failed or why == "stalled" or self.watch.idle_s > self.hang_timeout_s / 2):
            self.notes.write(why, **facts, calls=inquiry.own_calls(failed))  # only now, since it asks the device

    def _sleep(self, seconds: float) -> None:
        """On the watch's thread, which hears of signals meanwhile."""
        self._tell_sentinel()
        while select.select([self._wakeup], [], [], seconds)[0]:
            self._signalled([number for number in os.read(self._wakeup, 64) if number in STOP_SIGNALS])
            self._tell_sentinel()

    def _on_beat(self, watch: HangWatch) -> None:
        if self._launcher and not _alive(self._launcher):
            exit_now(RESTART_ME)
        if self.may_regroup and self.notes.memory.get("group is").get("changing"):
            self.must_regroup = True
        if self.signal and watch.idle_beats > 1 and not self._leaving and not all(map(_alive, self._neighbours)):
            exit_now(RESTART_ME)  # NCCL gives no error when a peer dies, and there is nobody left to save with
        limit_s = self.slow_timeout_s if watch.seen.patient else watch.seen.timeout_s
        limit_s = min(self.slow_timeout_s, limit_s + self._time_spent_compiling(watch))
        if watch.idle_s > limit_s + SENTINEL_LEAD_S:
            if not self._leaving:
                self.note("stalled", seconds=round(limit_s))
            exit_now(RESTART_ME)

    def _time_spent_compiling(self, watch: HangWatch) -> float:
        """The part of the present standstill up to the last moment at which any rank was compiling."""
        before, self._compilations = self._compilations, watch.inquiry.compilations if watch.inquiry else 0
        if not watch.idle_beats or self._compilations != before or (watch.idle_s >= 1 and is_compiling()):
            self._compiled_until_s = watch.idle_s
        return self._compiled_until_s

    def _signalled(self, numbers: list[int]) -> None:
        if numbers and not self._leaving:
            self._heard(numbers[0])
            self.note("signalled")
            if not self.can_save or self.notes.memory.get("group is").get("broken"):
                exit_now(128 + numbers[0])


def _start_sentinel(notes: ExitNotes) -> tuple[subprocess.Popen[bytes], int]:
    """The process, and the pipe to it. It inherits blocked signals, so that those sent to the whole job spare it."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    arguments = [sentinel.__file__, os.getpid(), int(DUMP_SIGNAL), *notes.stack_files(notes.rank)]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        command, nowhere = [sys.executable, "-I", "-S", *map(str, arguments)], subprocess.DEVNULL
        return subprocess.Popen(command, stdin=reader, stdout=nowhere, stderr=nowhere), writer
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        os.close(reader)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
