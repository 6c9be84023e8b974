"""Finds out what the ranks are doing when they stand still, and warns of a deadlock. It never ends a process.

A thread of each rank looks at a counter. Only when the rank has begun no collective for some seconds does it turn to
the store, where a rank that has waited for long asks the others for their last calls.
"""

from __future__ import annotations

import faulthandler
import json
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist

from resilient.common import agent_link
from resilient.guard.parallel import last_calls, work_clock
from resilient.guard.parallel.last_calls import LastCalls
from resilient.guard.parallel.ranks import ROLL_CALL_S, Ranks
from resilient.guard.torch_internals.activity import Frame, collectives_begun, group_timeout_s, is_compiling, stack_of

log = logging.getLogger("resilient")
PATIENCE_S = 30.0  # before a deadlock is looked for; at most a third of any timeout
QUIET_S = 5.0  # before a rank listens for questions; at most half of the patience
BEAT_S = 0.5
TIMED_OUT = "If a rank was rightly busy for so long, raise the timeout of the process group."
FINAL = 2**62  # an answer with this number holds for all later questions
_said: set[str] = set()  # a process may have several inquiries


def warn_of_deadlocks(stack: ExitStack, timeout_s: float) -> bool:
    """Until `stack` is closed, where no guard keeps watch. Not collective. False if there are no other ranks yet."""
    agent_link.share_hang_watch(timeout_s)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    inquiry = Inquiry(Ranks(torch.device("cpu")), "resilient/inquiry", timeout_s)
    stack.callback(inquiry.close)
    return True


class Inquiry:
    """Owns the thread that answers for this rank. On the first rank, it also asks."""

    def __init__(self, ranks: Ranks, key: str, timeout_s: float, steps: Callable[[], int] = int) -> None:
        """`key` begins its keys in the store, and must be new if `ask` is ever told of a failure."""
        self._ranks, self._key, self._world_size = ranks, key, dist.get_world_size()
        self._steps = steps
        self.verdict: str | None = None  # the first rank's message about a deadlock
        self.thread = threading.get_ident()  # that trains
        self.compilations = 0  # rises while any rank holds the others up by compiling
        patience_s = min(PATIENCE_S, timeout_s / 3, group_timeout_s(ranks.group) / 3)
        self._beat_s = min(BEAT_S, patience_s / 4)
        self._patience = round(patience_s / self._beat_s)  # in beats, as are the counts below
        self._listens_after = min(round(QUIET_S / self._beat_s), self._patience // 2)
        self._begun, self._quiet = -1, 0
        self._stack: list[Frame] = []
        self._still = 0
        self._answered, self._answering = 0, threading.Lock()
        self._has_warned = False
        closed = threading.Event()
        thread = threading.Thread(
            target=_run, args=(weakref.ref(self), closed, self._beat_s), name="inquiry", daemon=True
        )
        self._stop = weakref.finalize(self, _stop, closed, thread)
        thread.start()
        if not faulthandler.is_enabled():  # gloo aborts a rank that receives more than it expects, and names no line
            with suppress(OSError, RuntimeError, ValueError, AttributeError):  # stderr is no file
                faulthandler.enable()

    def close(self) -> None:
        """The thread ends. It does so too when the inquiry is freed."""
        self._stop()

    def beat(self) -> None:
        ranks, begun = self._ranks, collectives_begun() + self._ranks.collectives_entered
        self._quiet, self._begun = self._quiet + 1 if begun == self._begun else 0, begun
        before, self._stack = self._stack, last_calls.up_to_its_call(stack_of(self.thread)) if self._quiet else []
        self._still = self._still + 1 if self._quiet and self._stack == before else 0
        if self._quiet < self._listens_after:
            return
        if not ranks.is_connected:
            self.close()
            return
        self.compilations = ranks.store.add(f"{self._key}/compiling", int(is_compiling()))
        self._answer()
        is_due = self._still >= self._patience and self._still % self._patience == 0
        if is_due and ranks.first and not self._has_warned and (message := self.deadlock()):
            self._has_warned = True
            ranks.store.set(f"{self._key}/verdict/{self._answered}", message)
            if (finding := message.rpartition("\n")[0]) not in _said:  # without the advice, which may differ
                _said.add(finding)
                log.warning("%s", message)
        if self._answered and ranks.store.check([key := f"{self._key}/verdict/{self._answered}"]):
            self.verdict = ranks.store.get(key).decode()

    @property
    def still_s(self) -> float:
        """For how long the rank has been at one line."""
        return self._still * self._beat_s

    def deadlock(self) -> str | None:
        """The message, if all ranks wait for each other."""
        size = self._world_size  # the ranks of a smaller group may all be waiting for others
        if self._ranks.size < size or not last_calls.is_waiting(stack_of(self.thread)):
            return None
        # Ranks that have just begun to wait, or answer at different moments, may yet get on.
        if not last_calls.is_deadlock(calls := self.ask(), size) or self.ask() != calls:
            return None
        last = min(calls, key=lambda rank: calls[rank].steps)
        behind = last if any(own.steps > calls[last].steps for own in calls.values()) else None
        advice = f"Rank {last} has made fewer steps. " * (behind is not None) + last_calls.advice(calls, behind)
        table = last_calls.table(calls)
        return f"The ranks wait for each other in different collectives, so none can go on:{table}\n{advice}".rstrip()

    def why_it_failed(self, calls: Mapping[int, LastCalls]) -> str | None:
        """Of a collective that has raised. None if a rank has not answered, and may have gone."""
        if len(calls) < self._ranks.size:
            return None
        advice = last_calls.advice(calls) if last_calls.have_parted(calls) else TIMED_OUT
        return f"A collective has failed, though no rank has died:{last_calls.table(calls)}\n{advice}"

    def ask(self, failed: bool = False) -> dict[int, LastCalls]:
        """Of the ranks that answer. With `failed`, a collective of this rank's has raised, so it answers for good."""
        ranks, own = self._ranks, self.own_calls(failed)
        answers = {ranks.rank: own}
        # An error that comes at once is a rank's death, and its launcher leaves no time to wait for answers.
        deadline = time.monotonic() + ROLL_CALL_S * (not failed or self._quiet >= self._listens_after)
        with suppress(RuntimeError):  # the store has gone with the first rank
            question = ranks.store.add(f"{self._key}/questions", 1)
            self._publish(FINAL if failed else question, own)
            while True:
                answers |= self._answers(question, [rank for rank in range(ranks.size) if rank not in answers])
                if len(answers) == ranks.size or time.monotonic() >= deadline:
                    break
                time.sleep(self._beat_s / 4)
                self._answer()
        return answers

    def own_calls(self, failed: bool = False) -> LastCalls:
        return last_calls.last_calls([] if failed else stack_of(self.thread))._replace(steps=self._steps())

    def _answers(self, question: int, ranks: list[int]) -> dict[int, LastCalls]:
        store, keys = self._ranks.store, {rank: f"{self._key}/{rank}" for rank in ranks}
        found = {rank: json.loads(store.get(key)) for rank, key in keys.items() if store.check([key])}
        return {rank: LastCalls.from_json(calls) for rank, (number, calls) in found.items() if number >= question}

    def _answer(self) -> None:
        if (question := self._ranks.store.add(f"{self._key}/questions", 0)) > self._answered:
            self._publish(question, self.own_calls())

    def _publish(self, question: int, calls: LastCalls) -> None:
        with self._answering:
            if question > self._answered:
                self._answered = question
                self._ranks.store.set(f"{self._key}/{self._ranks.rank}", json.dumps([question, calls]))


def _run(owner: weakref.ref[Inquiry], closed: threading.Event, beat_s: float) -> None:
    with suppress(RuntimeError):  # the store has gone with the first rank
        while not closed.wait(beat_s) and (inquiry := owner()) is not None:
            inquiry.beat()
            work_clock.count_as_watching()
            del inquiry


def _stop(closed: threading.Event, thread: threading.Thread) -> None:
    """Also at exit, since a thread that comes back from torch into a dying interpreter aborts the process."""
    closed.set()
    if thread is not threading.current_thread():
        thread.join(ROLL_CALL_S)
