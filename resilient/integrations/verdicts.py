"""What a host's weights must pass before they are used, beyond the engine's own checks. Each verdict is collective."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from resilient.guard.batches import MicroBatch
from resilient.guard.engine import Engine
from resilient.guard.events import Event, Failure
from resilient.guard.history import EVIDENCE
from resilient.packing import tensors_in

SMALL_BYTES = 2**22  # a larger batch is not kept, and holds enough samples to be judged alone


class Verdicts:
    """Owns the counts of skipped updates, and a few recent batches."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._windows = self._skipped = self._skipped_in_a_row = 0
        self._recent: deque[MicroBatch] = deque(maxlen=EVIDENCE)

    def note(self, window: list[MicroBatch], applied: bool) -> None:
        self._windows += 1
        if applied:
            self._skipped_in_a_row = 0
            if sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(window[0].batch.data)) > SMALL_BYTES:
                self._recent.clear()
            self._recent.append(window[0])
        elif self._engine.rewound_to is None:
            self._skipped, self._skipped_in_a_row = self._skipped + 1, self._skipped_in_a_row + 1

    def stop_if_hardly_trained(self, event: Event | None) -> None:
        """Skipped updates count as steps, so the host may reach its end before the guard's patience does."""
        mostly, in_a_row = 2 * self._skipped > self._windows, self._skipped_in_a_row
        if event and (mostly or in_a_row >= self._engine.options.max_skips):
            text = f"{self._skipped} of {self._windows} updates were skipped, the last {in_a_row} in a row"
            failure = Failure(event.cause, text, event.ranks, event.module)
            self._engine.stop(failure, "the run would end without them", f"The last event was at {event.message}")

    def survives_a_jump(self) -> bool:
        """False when weights that have jumped, and do worse than at the start, have been rolled back.

        The loss alone may not show it: a wrecked classifier can be right on one batch, and is never far above chance.
        """
        probes, state = self._engine._probes, self._engine.state
        if (failure := probes.jumped_weights()) is None or probes.caller_edited_weights():
            return True
        state.weights.buffers.save()
        now, spikes = probes._mean_loss([*self._recent]), state.objective.spikes
        if now is None or (first := spikes.first_loss) is None:
            return True
        usual = min(first, spikes.bounds()[0])  # a young run's level may be that of the wrecked weights already
        if now <= usual + max(abs(usual), abs(first)):
            return True
        self._engine.give_up(
            replace(failure, text=f"{failure.text}, and the loss has gone from {usual:.3g} to {now:.3g}")
        )
        return False
