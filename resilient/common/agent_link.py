"""A script's line to the agent of `python -m resilient.run`. Under any other launcher, `current()` is None."""

from __future__ import annotations

import json
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

TO_BE_ENDED_S = 10.0
_links: dict[int, AgentLink] = {}  # by process, since a loader's worker has a copy


class AgentLink:
    """Owns the rank's end of the socket, on which each message is a line of JSON."""

    def __init__(self, descriptor: int) -> None:
        self._socket, self._sending = socket.socket(fileno=descriptor), threading.Lock()
        self._socket.set_inheritable(False)
        self._lines = self._socket.makefile("rb")
        self.memory: dict[str, Any] = self.receive()  # what the last group's rank asked the agent to keep
        self.hang_timeout_s: float | None = None  # that the script has given to the guard
        self.hang_watches: weakref.WeakSet[Any] = weakref.WeakSet()
        _links[os.getpid()] = self

    def receive(self) -> Any:
        """None once the agent has gone."""
        with suppress(OSError, ValueError):
            return json.loads(self._lines.readline())
        return None

    def send(self, **message: Any) -> None:
        with self._sending, suppress(OSError):
            self._socket.sendall(f"{json.dumps(message)}\n".encode())


def current() -> AgentLink | None:
    return _links.get(os.getpid())


def share_hang_watch(timeout_s: float, watch: object = None) -> None:
    if link := current():
        link.hang_timeout_s = timeout_s
        if watch:
            link.hang_watches.add(watch)


def report_stall() -> None:
    """The agent ends all ranks, once it has their stacks. If this one ended first, the others would only miss it."""
    if link := current():
        link.send(gave_up=True)
        time.sleep(TO_BE_ENDED_S)
