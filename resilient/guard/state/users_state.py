"""What was given as `state=`. Unlike the weights, it may differ between the ranks, and the caller's loop may move it.

Every method is collective. The keepers of snapshots hold the copies, as they do of the rest.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resilient.common.pytree import Packed, Slot, map_leaves, pack
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import local
from resilient.guard.state.checksums import checksums, non_finite
from resilient.guard.state.models import STATE
from resilient.guard.state.registry import TrainState
from resilient.guard.step.marks import digest_of

RANKS = "ranks"  # the key in a saved state for the entries of the ranks that differ from the first
LARGE = 2**16  # entries; a checksum is blind to their order, but is computed on the device


class UsersState:
    """Owns the knowledge of which objects differ between the ranks. They are known by their keys in a saved state."""

    def __init__(self, state: TrainState, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        self._owners = {f"{STATE}:{name}": owner for name, owner in state.weights.models.others.items()}
        self._in_one_place = ranks.size > 1 and not state.weights.sharded  # else each rank keeps its own snapshots
        self._differing: set[str] = set()

    def packed(self, keys: Collection[str]) -> Packed:
        """This rank's live tensors. Not collective."""
        self._state.weights.reshard()
        packed = pack({key: owner.state_dict() for key, owner in self._owners.items() if key in keys})
        return Packed(packed.skeleton, {name: local(tensor) for name, tensor in packed.tensors.items()})

    def digests(self) -> dict[str, dict[str, int]]:
        """For each object, one of each tensor and one of the rest. Not collective."""
        return {key: _digests_of(self.packed([key])) for key in self._owners}

    def changed_since(self, before: dict[str, dict[str, int]]) -> set[str]:
        """On any rank."""
        return set().union(*self._ranks.gather({key for key, own in self.digests().items() if own != before[key]}))

    def with_other_ranks(self, packed: Packed, holders: Collection[int] = (0,)) -> Packed:
        """On the `holders`, it becomes the first rank's, with what the other ranks hold differently."""
        ranks, keys = self._ranks, self._owners.keys() & packed.skeleton.keys()
        if not (keys and self._in_one_place):
            return packed
        everyones = ranks.gather(self.digests())
        first, own = everyones[0], everyones[ranks.rank]
        if not (differing := {key for key in keys if any(theirs[key] != first[key] for theirs in everyones)}):
            return packed
        self._differing |= differing
        live, folder = self.packed(differing), "" if ranks.first else f"{RANKS}/{ranks.rank}/"
        names = {name for key in differing for name, digest in own[key].items() if first[key].get(name) != digest}
        names = set(live.tensors) if ranks.first and len(holders) > 1 else names
        part = Packed(
            map_leaves(lambda leaf, _: _moved(leaf, names, folder), live.skeleton),
            {folder + name: tensor.to("cpu", copy=True) for name, tensor in live.tensors.items() if name in names},
        )
        parts: list[Any] = [None] * ranks.size
        with ranks.patiently():
            for holder in holders:
                room = parts if ranks.rank == holder else None
                ranks.call(dist.gather_object, part, room, group=ranks.group, group_dst=holder)
        if ranks.rank not in holders:
            return packed
        return Packed(
            {
                **packed.skeleton,
                **parts[0].skeleton,
                RANKS: {rank: parts[rank].skeleton for rank in range(1, ranks.size)},
            },
            packed.tensors | {name: tensor for theirs in parts for name, tensor in theirs.tensors.items()},
        )

    def for_this_rank(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Not collective."""
        return saved | saved.get(RANKS, {}).get(self._ranks.rank, {}) if self._in_one_place else saved

    def to_keep(self, damaged: bool) -> dict[str, Any]:
        """Copies of what this rank must not take from another in a resync. Not collective."""
        kept, buffers = {}, self._state.weights.buffers
        compared = [own for name, own in buffers.named().items() if name not in buffers.changing & buffers.beside]
        for key, owner in self._owners.items():
            if self._in_one_place and (not damaged or key in self._differing):
                if isinstance(owner, nn.Module):  # a teacher's weights may have followed the damaged ones
                    shared, own = set(map(id, [*owner.parameters(), *compared])), owner.state_dict(keep_vars=True)
                    packed = pack({name: value for name, value in own.items() if id(value) not in shared})
                else:
                    packed = pack(owner.state_dict())
                if not (damaged and non_finite(packed.tensors)):
                    kept[key] = on_the_host(packed).unpack()
        return kept

    def with_kept(self, saved: dict[str, Any], kept: dict[str, Any]) -> dict[str, Any]:
        """Not collective."""
        modules = {key for key in kept if isinstance(self._owners[key], nn.Module)}
        return saved | {key: {**saved[key], **own} if key in modules else own for key, own in kept.items()}


def on_the_host(packed: Packed) -> Packed:
    return Packed(packed.skeleton, {name: tensor.to("cpu", copy=True) for name, tensor in packed.tensors.items()})


def _moved(leaf: Any, names: set[str], folder: str) -> Any:
    return Slot(folder + leaf.name) if isinstance(leaf, Slot) and leaf.name in names else leaf


def _digests_of(packed: Packed) -> dict[str, int]:
    tensors = packed.tensors
    large = {
        n: t for n, t in tensors.items() if t.is_floating_point() and t.layout == torch.strided and t.numel() > LARGE
    }
    small = {name: digest_of([tensor, *tensor.shape]) for name, tensor in tensors.items() if name not in large}
    return {"": digest_of(packed.skeleton), **checksums(large), **small}
