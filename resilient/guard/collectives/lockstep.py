"""Keeps the collectives inside forward and backward matched, whatever becomes of one rank's pass.

A healthy window calls them directly, and a rank that fails follows the others with zeros. Where the ranks do different
work, as in a trial or a window that is run again, they take turns: before each call, all say what they are about to do.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils._python_dispatch import _disable_current_modes

from resilient.guard.batches import MicroBatch
from resilient.guard.collectives.calls import POINT_TO_POINT, Call, Form, form_of, imitate
from resilient.guard.collectives.following import END, CallList, Publisher
from resilient.guard.collectives.listening import Listening
from resilient.guard.exceptions import describe
from resilient.guard.forward_backward import ForwardBackward
from resilient.guard.ranks import Ranks, raise_if_peer_lost

DONE, FAILED = "done", "failed"


class Coupling(IntEnum):
    """What a loss does with collectives of its own."""

    NONE = 0
    SOME = 1
    AMONG_GRADIENTS = 2  # also when some gradients are ready to be reduced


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
        self._in_a_window, self._in_a_trial = Listening(ranks, self._hear), Listening(ranks, self._hear_in_a_trial)
        self._received: dict[Form, torch.Tensor] = {}
        self._together = self._alone = self._split = self._even = False
        self.begin(Coupling.NONE, uneven=False)
        self.end()

    # A window

    def begin(self, coupling: Coupling | None, uneven: bool) -> None:
        """`coupling` is None until a window has shown it. `uneven` says that the ranks' work may differ."""
        self._coupled = coupling != Coupling.NONE
        needed = self._coupled or self._shards is not None
        self.takes_turns = needed and uneven
        self.heard, self.out_of_step = Coupling.NONE, False
        self._count = 0
        self._sent: list[tuple[int, torch.Tensor]] = []  # the sum of each call's inputs
        self._raised_at = math.inf
        self._windows += 1
        self._calls = CallList(self._ranks, f"{self._key}/{self._windows}") if needed and not uneven else None
        self._publisher.look_after(self._calls)

    def end(self) -> None:
        """All ranks have voted."""
        self._publisher.look_after(None)

    def run(self, micro_batch: MicroBatch, local: ForwardBackward, before_last: Callable[[bool], None] | None) -> None:
        """The micro-batch's passes, and the collectives of whatever more the other ranks do for theirs."""
        was_sound = local.error is None
        if self.takes_turns:
            work = self._ranks.gather((round(micro_batch.filled, 9), micro_batch.plan.splits))
            self._split, self._even = any(splits > 1 for _, splits in work), len(set(work)) == 1
        elif self._calls and was_sound and (micro_batch.filled < 1 if self._coupled else not micro_batch.filled):
            local.failed(self._break_off())  # its calls might have other sizes than those of the others
        with self._in_a_window:
            local.run(micro_batch, before_last)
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

    def _hear(self, call: Call) -> Any:
        if self._shards and self._shards.request:
            if self._shards.is_first_call(call) and self.takes_turns and not self._take_turn(self._shards.request):
                raise self._break_off()
        else:
            self._note(call)
            in_step = self._even if call.method in POINT_TO_POINT else None
            if self.takes_turns and not (self._take_turn(call.outline()) if in_step is None else in_step):
                if self._split:  # which is done only where the loss does not depend on what comes back
                    return imitate(call, self._received)
                raise self._break_off()
        self._count += 1
        if self._calls:
            self._ranks.collectives_entered += 1
            self._calls.add(call.outline())
        return call.run()

    def _note(self, call: Call) -> None:
        if not self.heard:
            self._received = {}
        self.heard = max(self.heard, Coupling.AMONG_GRADIENTS if self._gradients_ready() else Coupling.SOME)
        inputs = call.inputs()
        self._sent += [(self._count, t.detach().sum(dtype=torch.float32)) for t in inputs if t.is_floating_point()]
        if not inputs:
            self._received.update({form_of(tensor): tensor.detach() for tensor in call.outputs()})

    def _break_off(self) -> OutOfStep:
        self.out_of_step = True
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

    def trial(self, alone: bool) -> Listening:
        self._alone = alone
        return self._in_a_trial

    def _hear_in_a_trial(self, call: Call) -> Any:
        if self._shards and (request := self._shards.request):
            is_real = request.gathers and self._take_turn(request)
        else:
            is_real = self._together and call.method not in POINT_TO_POINT and self._take_turn(call.outline())
        return call.run() if is_real else imitate(call, self._received, self._alone)

    def _take_turn(self, request: object) -> bool:
        """Serve the other ranks until all will join in this request, or it is clear that they will not."""
        with _disable_current_modes():
            while True:
                requests = self._ranks.gather(request)
                wanted = Counter(own for own in requests if isinstance(own, ShardRequest))
                if wanted and FAILED not in requests and self._shards:
                    if (chosen := wanted.most_common(1)[0][0]) == request:
                        return True
                    self._ranks.wait(self._shards.serve, chosen)
                elif request not in (DONE, FAILED) or all(own in (DONE, FAILED) for own in requests):
                    return all(own == request for own in requests)
