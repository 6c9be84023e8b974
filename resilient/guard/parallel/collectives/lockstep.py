"""Keeps the collectives inside forward and backward matched, whatever becomes of one rank's pass.

A healthy window calls them directly, and a rank that fails follows the others with zeros. Where the ranks do different
work, as in a trial or a window that is run again, they take turns: before each call, all say what they are about to do.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch

from resilient.guard.exceptions import describe
from resilient.guard.parallel.collectives.calls import POINT_TO_POINT, Call, Form, form_of, imitate
from resilient.guard.parallel.collectives.interceptor import CollectiveInterceptor
from resilient.guard.parallel.collectives.zero_filler import END, CallList, Publisher
from resilient.guard.parallel.pace import BETWEEN, COMPUTING, WAITING
from resilient.guard.parallel.ranks import Ranks, raise_if_peer_lost
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.forward_backward import ForwardBackward
from resilient.guard.step.update import Update
from resilient.guard.step.vote import BROKE_OFF, SENT_ZEROS
from resilient.guard.torch_internals.names import (
    without_dispatch_modes,
)

DONE, FAILED = "done", "failed"


class Coupling(IntEnum):
    """What a loss does with collectives of its own."""

    NONE = 0
    SOME = 1
    AMONG_GRADIENTS = 2  # also when some gradients are ready to be reduced
    RAGGED = 3  # also some whose sizes differ from rank to rank, which no other rank can follow


class OutOfStep(RuntimeError):
    """This rank's pass was broken off through no fault of its own."""


class ShardRequest(NamedTuple):
    """One of FSDP's collectives, which the other ranks can join without running the model."""

    gathers: bool  # weights; otherwise it reduces gradients
    unit: int
    parameters: tuple[tuple[int, torch.dtype], ...]


class ShardServer(Protocol):
    request: ShardRequest | None  # that FSDP is making now

    def is_first_call(self, call: Call) -> bool:
        """Of the present request, which takes two under hybrid sharding."""

    def serve(self, request: ShardRequest) -> None: ...

    def reset(self) -> None:
        """After a pass that was cut short."""


class Lockstep:
    """Owns what the present window has called, and whether this rank has kept in step."""

    def __init__(self, ranks: Ranks, gradients_ready: Callable[[], bool], shards: ShardServer | None = None) -> None:
        self._ranks, self._gradients_ready, self._shards = ranks, gradients_ready, shards
        self._key, self._windows = ranks.unique_key(), 0
        self._publisher = Publisher()
        self._in_a_window, self._in_a_trial = (
            CollectiveInterceptor(ranks, self._hear),
            CollectiveInterceptor(ranks, self._hear_in_a_trial),
        )
        self._received: dict[Form, torch.Tensor] = {}
        self._together = self._alone = self._split = self._even = False
        self.begin(Coupling.NONE, uneven=False)
        self.end()

    # A window

    def begin(self, coupling: Coupling | None, uneven: bool) -> None:
        """`coupling` is None until a window has shown it. `uneven` says that the ranks' work may differ."""
        self._coupled, self._can_follow = coupling != Coupling.NONE, coupling not in (None, Coupling.RAGGED)
        needed = self._coupled or self._shards is not None
        self.takes_turns = needed and uneven
        self.heard, self.out_of_step = Coupling.NONE, 0
        self._count = 0
        self._sent: list[tuple[int, torch.Tensor]] = []  # the sum of each call's inputs
        self._raised_at = math.inf
        self._windows += 1
        self._calls: CallList | None = None
        self._as_usual = True  # this rank's micro-batches so far are whole, and in one part
        if needed and not uneven:
            self._list_calls()

    def _list_calls(self) -> CallList:
        self._calls = CallList(self._ranks, f"{self._key}/{self._windows}")
        self._publisher.look_after(self._calls)
        return self._calls

    def end(self) -> None:
        """All ranks have voted."""
        self._publisher.look_after(None)

    def run(self, micro_batch: MicroBatch, local: ForwardBackward, before_last: Callable[[bool], None] | None) -> None:
        """The micro-batch's passes, and the collectives of whatever more the other ranks do for theirs."""
        was_sound = local.error is None
        if self.takes_turns:
            work = self._ranks.gather(
                (round(micro_batch.filled, 9), 0 if micro_batch.batch.idle else micro_batch.plan.splits)
            )
            self._split, self._even = any(parts != 1 for _, parts in work), len(set(work)) == 1
        elif self._calls and self._might_not_match(micro_batch) and was_sound:
            local.failed(self._break_off(SENT_ZEROS))
        self._as_usual &= micro_batch.filled == 1 and micro_batch.plan.splits == 1
        self._ranks.pace.enter(COMPUTING, micro_batch.batch.filled)
        with self._in_a_window:
            local.run(micro_batch, before_last)
        self._ranks.pace.enter(BETWEEN if local.micro_batches < local.accumulation else WAITING)
        if not (self._coupled or self.heard) and was_sound and (local.error or not micro_batch.filled):
            self._ranks.wait(self._ranks.store.set, f"{self._key}/{self._windows}/absent", "1")
        if local.error and was_sound:
            raise_if_peer_lost(local.error)
            self._raised_at = self._count
            if self._shards:
                self._shards.reset()
        if self.takes_turns:
            self._take_turn(FAILED if local.error else DONE)
        elif self._calls and local.error:
            self._calls.follow(f"{describe(local.error).rstrip('.')}.")
        elif self._calls:
            self._calls.add(END)

    def _might_not_match(self, micro_batch: MicroBatch) -> bool:
        """A batch that lacks samples may give collectives of other sizes. If no rank can follow, all break off."""
        if not self._coupled:
            return not micro_batch.filled
        return micro_batch.filled < 1 if self._can_follow else any(self._ranks.gather(micro_batch.filled < 1))

    def _all_come(self) -> bool:
        """To the first collective of a loss that has had none. A rank that has failed did not expect it."""
        store, key = self._ranks.store, f"{self._key}/{self._windows}"
        if not self._as_usual:
            store.set(f"{key}/absent", "1")
        count = store.add(f"{key}/came", 1)
        while not store.check([f"{key}/absent"]):
            if count == self._ranks.size:
                return bool(self._calls or self._list_calls())
            time.sleep(0.005)
            count = store.add(f"{key}/came", 0)
        return False

    def run_update(self, apply: Callable[[], Update]) -> tuple[Update, bool]:
        """Also whether it has called a collective. Call `end` once the ranks have met."""
        self._windows += 1
        calls = self._list_calls()

        def hear(call: Call) -> Any:
            calls.add(call.outline)
            return call.run()

        with CollectiveInterceptor(self._ranks, hear):
            update = apply()
        called = bool(calls.calls)
        calls.follow(f"a failure: {update.failure}.") if update.failure else calls.add(END)
        return update, called

    def _hear(self, call: Call) -> Any:
        if self._shards and self._shards.request:
            if self._shards.is_first_call(call) and self.takes_turns and not self._take_turn(self._shards.request):
                raise self._break_off()
        elif self.takes_turns and self._split and not torch.is_grad_enabled():
            return imitate(call, self._received)  # a part's counts weigh it, so they must not hold another rank's
        else:
            unexpected = not (self._coupled or self.heard or self.takes_turns)
            self._note(call)
            of_all_ranks = call.group.size() == self._ranks.size and call.method not in POINT_TO_POINT
            if unexpected and of_all_ranks and not self._ranks.wait(self._all_come):
                raise self._break_off()
            in_step = self._even if call.method in POINT_TO_POINT else None
            if self.takes_turns and not (self._take_turn(call.outline) if in_step is None else in_step):
                if self._split:  # a rank is idle, or the loss does not depend on what comes back
                    return imitate(call, self._received)
                raise self._break_off()
        self._count += 1
        if self._calls:
            self._ranks.collectives_entered += 1
            self._calls.add(call.outline)
        return call.run()

    def _note(self, call: Call) -> None:
        if not self.heard:
            self._received = {}
        self.heard = max(self.heard, Coupling.AMONG_GRADIENTS if self._gradients_ready() else Coupling.SOME)
        if call.outline.arguments is None:
            self.heard = Coupling.RAGGED
        inputs = call.inputs()
        self._sent += [(self._count, t.detach().sum(dtype=torch.float32)) for t in inputs if t.is_floating_point()]
        if not inputs:
            self._received.update({form_of(tensor): tensor.detach() for tensor in call.outputs()})

    def _break_off(self, how: int = BROKE_OFF) -> OutOfStep:
        self.out_of_step = how
        return OutOfStep("a batch that lacks samples")

    def onset(self) -> float:
        """After how many calls this rank raised, or first sent a value that is not finite. Others catch it later."""
        spoilt = next((count for count, total in self._sent if not total.isfinite()), math.inf)
        return min(spoilt, self._raised_at)

    # Trials

    @contextmanager
    def trials(self, together: bool) -> Iterator[None]:
        """The user's collectives are imitated, unless all ranks call the same one and are to do so `together`."""
        self._together = together
        yield
        if together or self._shards:
            self._take_turn(DONE)

    def trial(self, alone: bool) -> CollectiveInterceptor:
        self._alone = alone
        return self._in_a_trial

    def forward(self, together: bool) -> CollectiveInterceptor:
        """Within `trials(together=True)`, for a pass that may choose to keep its values to itself."""
        self._together = together
        return self.trial(alone=False)

    def _hear_in_a_trial(self, call: Call) -> Any:
        if self._shards and (request := self._shards.request):
            is_real = request.gathers and self._take_turn(request)
        else:
            is_real = self._together and call.method not in POINT_TO_POINT and self._take_turn(call.outline)
        return call.run() if is_real else imitate(call, self._received, self._alone)

    def _take_turn(self, request: object) -> bool:
        """Serve the other ranks until all will join in this request, or it is clear that they will not."""
        with without_dispatch_modes():
            while True:
                requests = self._ranks.gather(request)
                wanted = Counter(own for own in requests if isinstance(own, ShardRequest))
                if wanted and FAILED not in requests and self._shards:
                    if (chosen := wanted.most_common(1)[0][0]) == request:
                        return True
                    self._ranks.wait(self._shards.serve, chosen)
                elif request not in (DONE, FAILED) or all(own in (DONE, FAILED) for own in requests):
                    return all(own == request for own in requests)
