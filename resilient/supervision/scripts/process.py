"""A rank as its agent sees it."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import psutil

from resilient.supervision.exit_notes import DUMP_SIGNAL, FROZEN
from resilient.supervision.scripts import forking
from resilient.supervision.scripts.reporter import NOTE, STATUS, Status
from resilient.supervision.scripts.stalls import Activity
from resilient.supervision.scripts.verdict import Fate
from resilient.supervision.sentinel import DUMP_S

ANSWER_S = 2.0
RELEASE_S = 60.0  # for a killed rank to give back its memory and its device
TIDY_UP_S = 2.0  # for what a rank has started, such as multiprocessing's tracker of semaphores

ON_THEIR_WAY_OUT = ("finished", "ended", "stopped")  # of their own accord, so their exit handlers may run


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


class Rank:
    """Owns the process, the line to it and its file of stacks, which has no name. To torch it is a `Popen`."""

    def __init__(self, memory: dict[str, Any]) -> None:
        self.memory, self.status, self.has_given_up = memory, Status(), False
        self.note: dict[str, Any] = {}  # of how the script ended
        self.ended_at: float | None = None
        self._sighting: dict[str, Any] = {}
        self._line, self._ranks_end = socket.socketpair()
        self._unread, self._is_asked, self._moved_at = b"", False, time.monotonic()
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        self._code: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._is_python = True

    def start(
        self,
        line: Sequence[str],
        command: Sequence[str] | None,
        environment: dict[str, str],
        streams: Sequence[int],
        server: forking.ForkServer | None,
    ) -> None:
        """torchrun would run `line`. It ends with Python's `command`, unless that is None."""
        descriptors, self._is_python = [self._ranks_end.fileno(), self._dump.fileno()], command is not None
        with self._ranks_end:
            pid = server and server.fork(environment, [*streams, *descriptors])
            if not pid:
                if command is not None:
                    line = [*line[: -len(command) - 2], *forking.command_line(forking.RANK, descriptors, command)]
                self._popen = subprocess.Popen(
                    line, env=environment, stdout=streams[0], stderr=streams[1], start_new_session=True,
                    pass_fds=descriptors if self._is_python else (),
                )  # fmt: skip
                pid = self._popen.pid
        self.pid, self._activity = pid, Activity(pid)
        self._send(self.memory)
        self._send(DUMP_SIGNAL)

    def poll(self) -> int | None:
        """Also takes in what the rank has sent."""
        if self._popen:
            self._code = self._popen.poll()
        elif self._code is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(found[1])
        with suppress(OSError):
            while chunk := self._line.recv(1 << 16, socket.MSG_DONTWAIT):
                self._unread += chunk
        *lines, self._unread = self._unread.split(b"\n")
        for message in map(json.loads, lines):
            self._take(message)
        if self.ended_at is None and (self.note or self._code is not None):
            self.ended_at = time.time()
        return self._code

    def wait(self, timeout: float | None = None) -> int | None:
        if not wait_until(lambda: self.poll() is not None, float("inf") if timeout is None else timeout):
            raise subprocess.TimeoutExpired("the rank", timeout or 0)
        return self._code

    def _take(self, message: dict[str, Any]) -> None:
        if "status" in message:
            before, self.status, self._is_asked = self.status, Status(*message["status"]), False
            if self.status.progress != before.progress and not self.status.waits:
                self._moved_at = time.monotonic()
        self.note, self.memory = message.get("note", self.note), message.get("memory", self.memory)
        self._sighting = message.get("sighting", self._sighting)
        self.has_given_up |= "gave_up" in message

    def _send(self, message: Any) -> None:
        with suppress(OSError):
            self._line.sendall(f"{json.dumps(message)}\n".encode())

    def ask_status(self) -> None:
        if not self._is_asked:
            self._is_asked = True
            self._send(STATUS)

    @property
    def is_running(self) -> bool:
        """The script, as against its process."""
        return self.poll() is None and not self.note

    @property
    def waits(self) -> bool:
        return self.is_running and self.status.waits and not self._is_asked

    @property
    def is_due(self) -> bool:
        """Nor may a rank be idle for long that cannot answer."""
        return self.is_running and (self.status.is_due or (self._is_python and self._is_asked))

    def is_working(self) -> bool:
        """A rank that waits for a GPU's collective takes a core too."""
        return self._code is None and not self.waits and self._activity.has_worked()

    def fate(self) -> Fate:
        note = self.note or (self._sighting if self._code is None else {})
        if not note and self._code is not None and (self._code == 0 or (not self._is_python and 0 < self._code < 128)):
            note = {"why": "ended" if self._code else "finished", "code": self._code, "time": self.ended_at}
        elif not note and self._code is None and not self._is_python:
            note = {"why": "running", "entered": 0, "waits": False, "stack": ""}
        file = os.fstat(self._dump.fileno())
        dump = os.pread(self._dump.fileno(), file.st_size, 0).decode(errors="replace")
        when = file.st_mtime if dump else self.ended_at or time.time()
        return Fate(self._code, note, dump, when, self.status.waits, time.monotonic() - self._moved_at)

    def signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def _signal_main_thread(self, number: int) -> None:
        """In a stopped process any thread might take it, while the main one moves on."""
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
        if not tgkill or tgkill(self.pid, self.pid, int(number)):
            self.signal(number)

    def close(self) -> None:
        self._line.close()
        self._dump.close()

    @staticmethod
    def fates(ranks: Sequence[Rank]) -> list[Fate]:
        """Asks those that still run where they are. One that cannot answer dies, as it writes its stacks."""
        for rank in ranks:
            rank._send(NOTE)
        wait_until(lambda: not any(rank._is_silent() for rank in ranks), ANSWER_S)
        fates = [rank.fate() for rank in ranks]
        if frozen := {index: rank for index, rank in enumerate(ranks) if rank._is_silent()}:
            for rank in frozen.values():
                rank._signal_main_thread(DUMP_SIGNAL)
                rank.signal(signal.SIGCONT)
            wait_until(lambda: all(rank.poll() is not None for rank in frozen.values()), DUMP_S)
            for index, rank in frozen.items():
                fates[index] = fates[index]._replace(dump=FROZEN + rank.fate().dump)
                rank.signal(signal.SIGKILL)
        return fates

    def _is_silent(self) -> bool:
        return self._is_python and self.is_running and not self._sighting


def end_all(ranks: Sequence[Rank], seconds: float, number: int = signal.SIGTERM, broken: bool = True) -> None:
    """A script may save when it gets the signal, but not while it waits in a collective of a `broken` group."""

    def have_ended() -> bool:
        for rank in ranks if broken else ():
            if rank.waits:
                rank.signal(signal.SIGKILL)
            rank.ask_status()
        return all(rank.poll() is not None for rank in ranks)

    groups = {rank.pid for rank in ranks}
    try:
        _signal_groups([rank.pid for rank in ranks if rank.note.get("why") not in ON_THEIR_WAY_OUT], number)
        wait_until(have_ended, seconds)
    finally:
        for rank in ranks:
            rank.signal(signal.SIGKILL)
        _signal_groups(groups, signal.SIGTERM)
        wait_until(lambda: not _has_members(groups), TIDY_UP_S)
        _signal_groups(groups, signal.SIGKILL)
        wait_until(lambda: all(rank.poll() is not None for rank in ranks), RELEASE_S)


def _signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)


def _has_members(groups: set[int]) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
