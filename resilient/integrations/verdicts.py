"""What a host's run must pass before its weights are used, beyond the engine's own checks."""

from __future__ import annotations

from collections import deque

from resilient.guard.batches import MicroBatch
from resilient.guard.engine import Engine
from resilient.guard.events import Event, Failure
from resilient.guard.history import EVIDENCE

SMALL_BYTES = 2**22  # a larger batch is not kept, and holds enough samples to be judged alone


class Verdicts:
    """Owns the counts of skipped updates, and a few recent batches."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._windows = self._skipped = self._skipped_in_a_row = 0
        self.recent: deque[MicroBatch] = deque(maxlen=EVIDENCE)

    def note(self, window: list[MicroBatch], applied: bool) -> None:
        self._windows += 1
        if applied:
            self._skipped_in_a_row = 0
            if window[0].nbytes > SMALL_BYTES:
                self.recent.clear()
            self.recent.append(window[0])
        elif self._engine.rewound_to is None:
            self._skipped, self._skipped_in_a_row = self._skipped + 1, self._skipped_in_a_row + 1

    def stop_if_hardly_trained(self, event: Event | None) -> None:
        """Skipped updates count as steps, so the host may end before the guard's patience does. Collective."""
        mostly, in_a_row = 2 * self._skipped > self._windows, self._skipped_in_a_row
        if event and (mostly or in_a_row >= self._engine.options.max_skips):
            text = f"{self._skipped} of {self._windows} updates were skipped, the last {in_a_row} in a row"
            failure = Failure(event.cause, text, event.ranks, event.module)
            self._engine.stop(failure, "the run would end without them", f"The last event was at {event.message}")
