"""What the engine needs from a way of distributing a model. `single`, `ddp` and `fsdp` implement it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from resilient.common.pytree import Packed
from resilient.guard.diagnosis.trials import Outcome, RunTrial
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.state.objective import Objective
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.forward_backward import ForwardBackward
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.update import Update
from resilient.guard.step.vote import Flags, Vote

TrustedTensor = Callable[[str], torch.Tensor | None]  # a weight's value in the last trusted state
OwnForward = Callable[[bool], AbstractContextManager[None]]


@dataclass(frozen=True)
class Damage:
    """State that is not finite, or that differs between ranks that should agree."""

    what: str
    tensor: str  # its name in the model
    ranks: list[int]
    source: int | None  # a rank to copy from

    @property
    def module(self) -> str | None:
        return self.tensor.rpartition(".")[0] or None


class StateKeeper(Protocol):
    """Knows which ranks hold which state. All ranks call each method in the same order."""

    ranks: Ranks
    replicated: bool  # all ranks hold the same, so the first one's snapshots serve all

    def check(self, failing: bool, failed_update: str | None, trusted: TrustedTensor) -> Damage | None:
        """Look for damage, and learn which tensors change. `failing` says that a window has just failed."""

    def state_replaced(self) -> None:
        """The state has been changed on purpose, so what `check` remembers of it is out of date."""

    @property
    def keeps_snapshots(self) -> bool:
        """Whether this rank holds copies of the state."""

    def receive(self, saved: Packed | None, live: Mapping[str, torch.Tensor], source: int | None = None) -> Packed:
        """Bring a copy to every rank, into the `live` tensors where they fit.

        It comes from the ranks that keep snapshots, or else from `source` and the rest of its replica.
        """


class Strategy(StateKeeper, Protocol):
    """Runs backward, the trials, and every collective on tensors.

    All ranks call each method in the same order, unless it says otherwise.
    """

    def is_coupled(self, objective: Objective) -> bool:
        """Whether its loss may call collectives of its own."""

    @property
    def has_raised(self) -> bool:
        """Whether a micro-batch of the open window has raised on this rank, so that the later ones are not run."""

    @property
    def loss_factor(self) -> float:
        """By which backward will multiply the loss that is now being computed. 0 if no backward follows."""

    def prepare(self) -> None:
        """Get ready for the parameters that are now trained."""

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        """Start a window. `uneven` says that the ranks may run their micro-batches in different ways."""

    def backward(self, micro_batch: MicroBatch, last: bool) -> None:
        """Add a micro-batch's gradients. An exception is kept for the vote."""

    def lend_passes(self) -> tuple[LossRunner, ForwardBackward] | None:
        """To a caller that would run a pass itself, in place of `begin` and `backward`. None if it may not."""

    def cut_short(self) -> None:
        """In place of a `last` micro-batch. The vote then gives the mean over those that have come."""

    def window_set_aside(self) -> AbstractContextManager[None]:
        """Experiments within it leave the open window as it was."""

    def vote(self, flags: Flags) -> Vote:
        """Close the window. After a vote that passes, the gradients are reduced and unscaled."""

    def gradient(self, objective: Objective, micro_batch: MicroBatch, precision: str) -> Vote:
        """An experiment: a window of this one micro-batch, which leaves its reduced gradients and no other trace."""

    def own_outcome(self, vote: Vote) -> Outcome:
        """How the window went on this rank, with its exception. Not collective."""

    def commit(self, vote: Vote) -> None:
        """Keep what the window's forwards did to the buffers, and give the gradients their final size."""

    def update(self, objective: Objective, apply: Callable[[], Update]) -> Update:
        """Have the optimizers step. On sharded weights, some call collectives."""

    def trials(self, objective: Objective, together: bool = False) -> AbstractContextManager[RunTrial]:
        """Within it, each rank may run as many trials as it needs, or none.

        The loss's own collectives are imitated, so that a NaN stays on its rank and a batch may have any size. They
        are real if all ranks run the same trials `together`. Under FSDP, the idle ranks serve their shards.
        """

    def own_forwards(self) -> AbstractContextManager[OwnForward]:
        """Within it, each rank may run as many forwards as it needs, or none, each inside `own_forward(together)`.

        With `together`, a collective of the user's is real if all ranks call the same one. Otherwise it is imitated.
        """
