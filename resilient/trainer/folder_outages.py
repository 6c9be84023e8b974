"""Waits out an outage of the run folder, for the work that cannot be left undone."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

log = logging.getLogger("resilient")
T = TypeVar("T")
LONGEST_PAUSE_S = 5.0


class FolderAway(OSError):
    """The outage has outlasted the wait."""


@dataclass(frozen=True)
class Patience:
    """There is an outage when the folder itself cannot be listed. Any other error is a file's own."""

    folder: Path
    limit_s: float = 0.0
    signalled: Callable[[], bool] = bool

    def __call__(self, action: Callable[[], T]) -> T:
        """`action` calls no collective, and can be repeated. Raises FolderAway past the limit, or after a signal."""
        deadline, tried = time.monotonic() + self.limit_s, False
        self._wait(deadline)  # since some calls take a folder that is away for an empty one
        while True:
            try:
                return action()
            except Exception as error:
                from_the_disk = isinstance(error, OSError) or isinstance(error.__cause__, OSError)
                if not from_the_disk or (not self._wait(deadline) and tried):  # it may have ended just now
                    raise
                tried = True

    def _wait(self, deadline: float) -> bool:
        """Whether the folder was away, and is back."""
        started, waited = time.monotonic(), False
        while reason := self._trouble():
            if (now := time.monotonic()) >= deadline or self.signalled():
                raise FolderAway(f"{self.folder} still cannot be read ({reason})")
            if not waited:
                log.error("%s cannot be read (%s). Waiting for up to %.0f s.", self.folder, reason, deadline - now)
            time.sleep(min(0.1 + (now - started) / 4, LONGEST_PAUSE_S, deadline - now))
            waited = True
        return waited

    def _trouble(self) -> str | None:
        try:
            os.scandir(self.folder).close()
        except OSError as error:
            return error.strerror or str(error)
        return None
