"""Restores the state in a rollback, a resync or a resume. It keeps the snapshots, and batches to try them on."""

from __future__ import annotations

import socket
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import torch

from resilient.common.pytree import Packed
from resilient.guard.diagnosis.origin.record import KnownOrigin
from resilient.guard.environment import Hooks
from resilient.guard.exceptions import is_out_of_memory
from resilient.guard.health import thresholds
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.strategy import Damage, StateKeeper
from resilient.guard.state.edits import Edits
from resilient.guard.state.frozen import FrozenWatch
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import MODEL, TrainState, is_rewound
from resilient.guard.state.snapshots import LATEST, Snapshot, SnapshotStore
from resilient.guard.state.users_state import UsersState, on_the_host
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.layouts import Layout

Which = Literal["newest", "earlier"] | int  # of the trusted states; or the step of the best interval, for its state
Key = TypeVar("Key")
EVIDENCE = 6  # batches; one is too noisy to condemn the weights
HEALTHY_BYTES, SUSPECT_BYTES = 2**22, 2**28  # of the batches that are kept


class Recent:
    """One loss's batches that are kept for experiments: a few while it is healthy, and more while it is not."""

    def __init__(self) -> None:
        self.batches: deque[MicroBatch] = deque(maxlen=thresholds.YOUNG)  # the fullest of each of the last windows
        self.healthy_batch: MicroBatch | None = None  # from the last healthy update
        self._bytes = 0  # of one

    def keep(self, micro_batch: MicroBatch, suspect: bool, measure: bool) -> None:
        self.batches.append(micro_batch)
        self._bytes = max(1, micro_batch.nbytes) if measure or suspect or not self._bytes else self._bytes
        room = max(2, SUSPECT_BYTES // self._bytes) if suspect else min(EVIDENCE, HEALTHY_BYTES // self._bytes)
        while len(self.batches) > max(1, room):
            self.batches.popleft()

    def last(self, count: int) -> list[MicroBatch]:
        """At least one, if there is any."""
        return list(self.batches)[-max(1, count) :]


class History:
    """Owns the snapshots and the recent windows. It decides nothing.

    Every public method but `record` is collective.
    """

    def __init__(
        self, state: TrainState, keeper: StateKeeper, options: RecoveryOptions, folder: Path | None, hooks: Hooks
    ) -> None:
        self._state, self._keeper, self._ranks, self._hooks = state, keeper, keeper.ranks, hooks
        folder, keepers = folder and folder / "snapshots", 1
        if not keeper.replicated:  # each rank has a store of its own, and those on one machine share its memory
            folder = folder and folder / str(self._ranks.rank)
            keepers = max(Counter(self._ranks.gather(socket.gethostname())).values())
        self.snapshots = SnapshotStore(
            options, folder, keepers, state.trust, lambda step: hooks.checkpoint_before(step)
        )
        self.holders = [0]  # the ranks that take snapshots of a replicated state. A rollback uses the first one's.
        self.recent = {objective: Recent() for objective in state.objectives}
        self.origins: dict[object, KnownOrigin] = {}  # found on this rank, by what the failure looked like
        self.frozen = FrozenWatch(state.weights)
        self.layouts: dict[str, Layout] = {}  # confirmed on this rank, for a loss function's name
        self.edits = Edits(state.weights)
        self._users = UsersState(state, self._ranks)
        # The digests of `state=` as a snapshot or a rollback has left it, until the next attempt.
        self._at_snapshot: dict[str, dict[str, int]] = {}
        self._at_rollback: dict[str, dict[str, int]] = {}
        self.is_outdated = False  # the caller has changed the weights, and no rollback may undo that
        self.checked_at: int | None = None  # the attempt at which the state was last found sound
        self.failed_update: str | None = None  # why the last update was cut short on this rank

    @property
    def _takes_snapshots(self) -> bool:
        return self._keeper.keeps_snapshots or self._ranks.rank in self.holders

    def add_holder(self, rank: int) -> None:
        """Its snapshots are spare copies, which it does without if they do not fit into its memory."""
        self.holders.append(rank)
        if self._ranks.rank == rank:
            self.snapshots.become_spare()

    def start(self) -> None:
        """Forget all that came before the present state."""
        if self._takes_snapshots:
            self.snapshots.clear()
        self.frozen.start()
        self.is_outdated = False
        self._state_replaced()

    def _state_replaced(self) -> None:
        self._keeper.state_replaced()
        for recent in self.recent.values():
            recent.batches.clear()
        self.edits.forget()
        self.checked_at = self.failed_update = None
        self._at_snapshot, self._at_rollback = {}, {}

    @property
    def awaits_an_attempt(self) -> bool:
        return bool(self._at_snapshot or self._at_rollback)

    def before_attempt(self) -> None:
        """The caller's loop may move `state=` after the step in which a snapshot is taken, as it does a teacher.

        That move is kept, and is made again after a rollback unless the loop has made one of its own.
        """
        if not self.awaits_an_attempt:
            return
        users, held = self._users, next((own for own in self.snapshots.held if own.step == self._state.step), None)
        if self._at_rollback:
            moved = held.afterwards if held else None
            keys = self._at_rollback.keys() - users.changed_since(self._at_rollback)
            if keys := keys & self._ranks.share(set(moved.skeleton) if moved else set()):
                self.snapshots.before_state_changes()
                saved = users.for_this_rank(self._keeper.receive(moved, {}).unpack())
                self._state.load(lambda entry: entry.key in keys, saved)
        elif keys := users.changed_since(self._at_snapshot):
            moved = users.with_other_ranks(users.packed(keys))
            if held:
                held.afterwards = on_the_host(moved)
        self._at_snapshot, self._at_rollback = {}, {}

    def record(self, objective: Objective, window: list[MicroBatch]) -> None:
        """An update has been made from `window`. Not collective."""
        recent, trend, step = self.recent[objective], objective.trend, self._state.step
        self.edits.after_update()
        micro_batch = window[0] if window[0].filled == 1 else max(window, key=lambda own: own.filled)
        recent.keep(micro_batch, bool(trend.streak or trend.onset), measure=step % thresholds.INTERVAL == 0)
        if not trend.streak and micro_batch.filled:
            recent.healthy_batch = micro_batch

    def find_damage(self, failing: bool = False) -> Damage | None:
        return self._keeper.check(failing, self.failed_update, self._trusted_tensor)

    def snapshot(self, trusted: bool = False) -> Snapshot | None:
        """Of a state in which no damage was found. Only a rank that keeps snapshots gets one."""
        taken = None
        if not any(objective.trend.streak or objective.trend.onset for objective in self._state.objectives):
            self.frozen.all_is_well()
        self._at_snapshot = self._at_snapshot or self._users.digests()
        if self._takes_snapshots or self._at_snapshot:
            live = self._users.with_other_ranks(self._state.packed(), self.holders)
        if self._takes_snapshots:
            with self._ranks.patiently():
                taken = self.snapshots.take(self._state.step, live, trusted)
        # The others wait here, where a slow disk is not taken for a hang.
        held = self._ranks.gather(self.snapshots.steps)
        if not self._keeper.replicated:  # a snapshot is of use only if every rank has found room for its part
            self.snapshots.keep_only(set.intersection(*held))
            taken = taken if self._state.step in self.snapshots.steps else None
        self.snapshots.start_copy()
        if self._hooks.after_snapshot:
            self._hooks.after_snapshot(held[0] if self._keeper.replicated else set.intersection(*held))
        return taken if self._keeper.keeps_snapshots else None

    def restore(self, saved: Packed | None, source: int | None = None, damaged: Collection[int] = ()) -> None:
        """Load on every rank the rewound state that the keepers of snapshots hold, or else `source` and its replica.

        It serves rollback, resync and resume.
        """
        self.snapshots.before_state_changes()
        live = self._state.packed(with_frozen=True).tensors
        kept = {} if source is None else self._users.to_keep(self._ranks.rank in damaged)
        received = self._users.for_this_rank(self._keeper.receive(saved, live, source).unpack())
        self._state.load(is_rewound, self._users.with_kept(received, kept))

    def resync(self, source: int, damaged: Collection[int]) -> None:
        self.restore(self._state.packed(with_frozen=True), source, damaged)
        if self._ranks.rank in damaged:  # the others still know of a jump that came with the damage
            self.edits.forget()
        self.failed_update = None

    def rewind(self, which: Which = "newest") -> bool:
        """Go back to a trusted state; whether there is one."""
        target = self._target(which)
        if not self._ranks.share(target is not None):
            return False
        self.restore(target.state if target else None)
        self.snapshots.rewind(self._state.step)
        self._state_replaced()
        self._at_rollback = self._users.digests()
        return True

    def trusted_step(self) -> int | None:
        target = self._target()
        return self._ranks.share(target.step if target else None)

    def reload_frozen(self, damaged: str) -> bool:
        """Snapshots leave the frozen weights out, so take them from a checkpoint; whether there is a trusted one."""
        with self._ranks.patiently():
            saved = self.snapshots.on_disk(LATEST)
        if found := self._ranks.share(saved is not None):
            weights = self._state.weights
            self._load_tensors(saved, {**weights.frozen(), damaged: weights.shared()[damaged]})
        return found and self.wrecked_frozen() is None

    def masked_entries(self) -> dict[str, int]:
        """The zeros in each buffer that holds only zeros and ones, as the first rank has them."""
        buffers = self._state.weights.buffers.named().items()
        return self._ranks.share(
            {name: int((own == 0).sum()) for name, own in buffers if own.ndim > 1 and _is_a_mask(own)}
        )

    def last_edit(self) -> int | None:
        """The step after which the caller last changed the weights, as far as any rank knows."""
        self.edits.recent()
        return max((step for step in self._ranks.gather(self.edits.last_edit) if step is not None), default=None)

    def wrecked_frozen(self) -> str | None:
        return next(filter(None, self._ranks.gather(self.frozen.wrecked())), None)

    @contextmanager
    def trusted_weights(self, which: Which = "newest") -> Iterator[bool]:
        """The model holds the last trusted weights. Yields whether there are any."""
        weights, target = self._state.weights, self._target(which)
        if not self._ranks.share(target is not None):
            yield False
            return
        # A target network or a pruning mask belongs to the objective, which must be the same for both sets of weights.
        moved = self.frozen.routinely_moved()
        live = {
            name: tensor.detach()
            for name, tensor in weights.can_change().items()
            if name not in moved and (name in weights.parameters or not _is_a_mask(tensor))
        }
        present = self.copies_on_the_host(live)
        self._load_tensors(target, live)
        weights.buffers.save()
        try:
            yield True
        finally:
            for name, tensor in live.items():
                tensor.copy_(present[name])
            weights.buffers.save()

    def copies_on_the_host(self, tensors: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """If one rank has no room for them, all raise MemoryError."""
        try:
            copies = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            copies = None
        if any(self._ranks.gather(copies is None)) or copies is None:
            raise MemoryError("there is no room in host memory for a copy of the weights")
        return copies

    def _target(self, which: Which = "newest") -> Snapshot | None:
        if not self._keeper.keeps_snapshots:
            return None
        with self._ranks.patiently():
            if isinstance(which, int):
                return self.snapshots.best(which)
            return self.snapshots.target(further_back=which == "earlier")

    def _trusted_tensor(self, name: str) -> torch.Tensor | None:
        """Only some ranks ask, so a sharded checkpoint, which all must read together, is of no use."""
        if self._state.weights.sharded and not any(snapshot.trusted for snapshot in self.snapshots.held):
            return None
        target = self._target()
        return target.state.tensors.get(MODEL + name) if target else None

    def _load_tensors(self, source: Snapshot | None, tensors: dict[str, torch.Tensor]) -> None:
        live = {MODEL + name: tensor.detach() for name, tensor in tensors.items()}
        saved = Packed(None, {name: t for name, t in source.state.tensors.items() if name in live}) if source else None
        self._keeper.receive(saved, live)


def best_of(objective: Objective) -> Which:
    best = objective.trend.best_interval
    return best.step if best else "newest"


def _is_a_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())
