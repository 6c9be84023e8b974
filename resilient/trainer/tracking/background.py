"""The thread on which a tracker works, so that neither its delays nor its errors reach training."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from resilient.guard.exceptions import describe

log = logging.getLogger("resilient")
BACKLOG = 100_000  # jobs; any more are dropped


class Background:
    """Owns a thread and its queue of jobs. Only the first job that fails brings a warning."""

    def __init__(self, name: str, connect: Callable[[], bool]) -> None:
        """`connect` runs on the thread first. If it raises or returns False, no job is run."""
        self._name, self.is_starting = name, True
        self._queue: queue.Queue[Callable[[], object] | None] = queue.Queue(BACKLOG)
        self._thread = threading.Thread(target=self._work, args=(connect,), name=self._name, daemon=True)
        self._thread.start()

    def _work(self, connect: Callable[[], bool]) -> None:
        try:
            if not connect():
                return
        except Exception as error:
            log.warning("%s could not start (%s); training goes on without it", self._name, describe(error))
            return
        finally:
            self.is_starting = False
        complained = False
        while job := self._queue.get():
            try:
                job()
            except Exception as error:
                if not complained:
                    log.warning("%s failed (%s); training goes on", self._name, describe(error))
                complained = True

    def later(self, job: Callable[[], object] | None) -> None:
        """None ends the thread, once the jobs before it are done."""
        if self._thread.is_alive():
            with suppress(queue.Full):
                self._queue.put_nowait(job)

    def wait(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)
