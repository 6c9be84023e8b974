"""A loop that counts batches may end before the guard's patience does, with most of its updates never made."""

from __future__ import annotations

from dataclasses import replace

from resilient.guard.events import Failure
from resilient.guard.options import RecoveryOptions


class Skips:
    """Owns the counts of this process's attempts, and of those that were skipped."""

    def __init__(self) -> None:
        self._attempts = self._skipped = self._in_a_row = 0
        self._last: Failure | None = None
        self._skipping = False

    def note(self, failure: Failure) -> None:
        self._skipped, self._last, self._skipping = self._skipped + 1, failure, True

    def end_attempt(self) -> None:
        self._attempts += 1
        self._in_a_row = (self._in_a_row + 1) * self._skipping
        self._skipping = False

    def pass_over(self, attempts: int) -> None:
        """In place of `end_attempt`, for so many that have made their updates."""
        self._attempts, self._in_a_row = self._attempts + attempts, 0

    def reason_to_stop(self, options: RecoveryOptions) -> Failure | None:
        """At the end of a run. A few bad batches that happen to come last are no reason."""
        if self._last is None:
            return None
        mostly = self._skipped > max(0.5, options.max_bad_share) * self._attempts
        if not (mostly or (self._in_a_row >= options.max_skips and self._last.cause != "data")):
            return None
        counts = f"{self._skipped} of {self._attempts} updates were skipped, the last {self._in_a_row} in a row"
        return replace(
            self._last, text=f"{counts}, for {self._last.text}", stop_because="the run would end without them"
        )
