"""The thread in a rank that answers the agent's questions about where the script is."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from resilient.common.agent_link import AgentLink

STATUS, NOTE = "status", "note"  # the questions
BARRIERS = ("barrier", "monitored_barrier")


class Status(NamedTuple):
    progress: int = 0  # any change is progress
    waits: bool = False  # in a collective
    is_due: bool = False  # it is in a step, or waits for a rank that should be; at a barrier, a wait is meant
    timeout_s: float | None = None  # the guard's


def format_stack(frames: traceback.StackSummary) -> str:
    """From the script's first frame on."""
    ours = (str(Path(__file__).parent), "<frozen ")
    scripts = dropwhile(lambda frame: frame.filename.startswith(ours) or frame.filename.endswith("runpy.py"), frames)
    return "".join(traceback.format_list(list(scripts)))


class Reporter:
    """Owns that thread. If the agent goes, it ends the rank with all that the rank has started."""

    def __init__(self, link: AgentLink) -> None:
        self._link, self._main = link, threading.get_ident()
        self._answering, self._has_ended = threading.Lock(), False
        self._entered, self._settled = 0, 0  # collectives; at the latter count, all were seen to have finished
        threading.Thread(target=self._run, name="resilient.run", daemon=True).start()

    def end(self, note: dict[str, Any]) -> None:
        """A thread that comes back from torch into a dying interpreter aborts the process, so this one stays out."""
        self._has_ended = True
        self._link.send(note=note)
        self._answering.acquire(timeout=5)

    def _run(self) -> None:
        while question := self._link.receive():
            if not self._has_ended and self._answering.acquire(blocking=False):
                self._answer(question)
                self._answering.release()
        os.killpg(0, signal.SIGKILL)

    def _answer(self, question: str) -> None:
        progress, waits, is_due, calls = 0, False, False, {}
        with suppress(Exception):  # the script may be importing torch, or destroying its group
            if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
                progress, waits, is_due = self._look(closely=question == NOTE)
                calls = self._last_calls() if question == NOTE else {}
            for watch in self._link.hang_watches:
                progress, is_due = progress + watch.steps, is_due or watch.inside
        self._link.send(status=Status(progress, waits, is_due, self._link.hang_timeout_s))
        if question == NOTE and not self._has_ended:
            stack = format_stack(traceback.extract_stack(sys._current_frames()[self._main]))
            note = {"why": "running", "entered": self._entered, "waits": waits, "stack": stack}
            self._link.send(sighting=note | calls)

    def _look(self, closely: bool) -> tuple[int, bool, bool]:
        """The start of a `Status`. The flight recorder is slow to read, and is left alone while the rank gets on."""
        from resilient.guard.parallel import last_calls
        from resilient.guard.torch_internals.activity import collectives_begun, stack_of

        before, self._entered = self._entered, collectives_begun()
        stack = last_calls.up_to_its_call(stack_of(self._main))
        calls = [frame.function for frame in stack if frame.file.endswith(last_calls.C10D)]
        if not closely and (before != self._entered or (self._settled == self._entered and not calls)):
            return self._entered, False, False
        if not last_calls.is_waiting(stack):
            self._settled = self._entered
            return self._entered, False, False
        return hash((self._entered, *stack)), True, not any(name in BARRIERS for name in calls)

    def _last_calls(self) -> dict[str, Any]:
        from resilient.guard.parallel.last_calls import last_calls
        from resilient.guard.torch_internals.activity import stack_of

        return {"calls": last_calls(stack_of(self._main))}
