"""What torch's c10d rendezvous knows of the nodes. Its handler tells only how many are waiting."""

from __future__ import annotations

from typing import NamedTuple

from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler

from resilient.guard.torch_internals.names import TORCH


class Round(NamedTuple):
    number: int
    complete: bool
    members: int  # nodes that have neither left nor fallen silent
    waiting: int  # for the next round


def last_seen(handler: DynamicRendezvousHandler) -> Round:
    """It does not ask the store."""
    state = handler._state_holder.state
    return Round(state.round, state.complete, len(state.participants), len(state.wait_list))


def check(handler: DynamicRendezvousHandler) -> None:
    names = ("round", "complete", "participants", "wait_list")
    TORCH.require(handler, "DynamicRendezvousHandler", [f"_state_holder.state.{name}" for name in names])
