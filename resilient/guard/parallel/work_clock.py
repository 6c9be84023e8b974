"""The CPU time of this process without that of the threads which watch it, or a hung rank would seem to be busy."""

from __future__ import annotations

import threading
import time

_watching_s: dict[threading.Thread, float] = {}


def count_as_watching() -> None:
    """All that the calling thread has done so far."""
    _watching_s[threading.current_thread()] = time.thread_time()


def seconds_of_work() -> float:
    return time.process_time() - sum(list(_watching_s.values()))
