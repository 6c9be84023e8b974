"""Takes the data back with the weights, so that a rollback loses none of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from resilient.common.detours import FOLLOWED, LEFT_OUT, PASSED_OVER
from resilient.guard.engine import Engine
from resilient.guard.events import Failure
from resilient.trainer.data.stream import Place, Stream


class Rewinder:
    """Owns the stream's place at each state that the run can return to."""

    def __init__(self, engine: Engine, stream: Stream) -> None:
        self._engine, self._stream = engine, stream
        self._places: dict[int, Place] = {}  # by step
        self._on_disk: dict[int, Mapping[str, Any]] = {}  # by step, on the ranks that read checkpoints
        self._opened: tuple[int, Place] | None = None  # the step and the place at which the last attempt began
        engine.hooks.after_snapshot = self._after_snapshot

    def before_attempt(self) -> Place:
        """The engine may take a snapshot of this step after it has been handed the next batch."""
        self._opened = self._engine.state.step, self._stream.place()
        return self._opened[1]

    def _after_snapshot(self, held: set[int]) -> None:
        engine, step = self._engine, self._engine.state.step
        if engine.state.counters.rollbacks == self._stream.rollbacks:  # else the stream has yet to follow
            opened = self._opened
            self._places.setdefault(step, opened[1] if opened and opened[0] == step else self._stream.place())
        self._places = {kept: place for kept, place in self._places.items() if kept in held}

    def has_snapshot(self, step: int) -> bool:
        """The answer is the same on all ranks."""
        return step in self._places

    def note_checkpoint(self, step: int, stream_state: Mapping[str, Any]) -> None:
        """The engine has been offered it to go back to. Not collective."""
        self._on_disk[step] = stream_state

    def follow(self, last_step: int, stopped: bool) -> None:
        """Go to where the stream was at the step that the engine has gone back to. Collective."""
        engine, stream = self._engine, self._stream
        step, failure = engine.state.step, stream.slot
        self._opened = None
        stream.reseed(engine.state.counters.rollbacks)
        if engine.state.rewound_to != step:  # a stop with nothing to go back to
            return
        self._places = {earlier: place for earlier, place in self._places.items() if earlier <= step}
        if (place := self._places.get(step)) is None:
            saved = engine.ranks.share(self._on_disk.get(step))
            assert saved is not None
            place = stream.saved_place(saved)
        if stopped:  # a new process will open the data
            stream.go_to(place)
        elif passed_over := stream.go_back(place):
            engine.events.warn(f"passed over {stream.rollbacks}", PASSED_OVER.format(step, f"{passed_over} samples"))
        else:
            for batch in stream.avoid_failure(failure, last_step - step):
                engine.events.announce("skip", Failure("data", FOLLOWED.format(stream.describe(batch))), LEFT_OUT)
