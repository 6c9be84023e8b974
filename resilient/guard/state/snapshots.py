"""Copies of the state to roll back to. They are kept in host memory under a cap, else on disk."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import torch
from safetensors.torch import load_file

from resilient.common.ownership import SNAPSHOT_FILES, is_foreign, named, numbered, remove_own
from resilient.common.pytree import Packed
from resilient.common.storage import optional_write, write_tensors
from resilient.guard.options import RecoveryOptions
from resilient.guard.state.transfer import Tensors, Transfer, can_overlap, pinning_overhead, private_memory
from resilient.guard.state.trust import Probation, Trust

log = logging.getLogger("resilient")
KEPT_TRUSTED = 2
SLOWDOWN = 10  # routine snapshots are this much rarer when they go to disk, or replace the only one
USUALLY_HELD = KEPT_TRUSTED + 2  # with those on probation
LATEST = 2**62


@dataclass(eq=False)
class Snapshot:
    step: int
    arriving: Packed  # its tensors may not hold their values yet
    probation: Probation
    lent: bool = False  # a checkpoint is waiting to be written from it, so its memory is not reused
    file: Path | None = None
    transfer: Transfer | None = None
    nbytes: int = 0  # in host memory
    afterwards: Packed | None = None  # the objects in `state=` that the caller had moved when the next step began

    def wait(self) -> None:
        if self.transfer:
            self.transfer.wait()

    @property
    def state(self) -> Packed:
        self.wait()
        return self.arriving

    @property
    def trusted(self) -> bool:
        return self.probation.passed


class SnapshotStore:
    """Owns the snapshots, their memory and their trust. The trainer's checkpoints are its tier on disk."""

    def __init__(
        self,
        options: RecoveryOptions,
        folder: Path | None,
        keepers: int,
        trust: Trust,
        on_disk: Callable[[int], Snapshot | None],
    ) -> None:
        """The cap is for one machine, whose memory `keepers` ranks share.

        `on_disk` gives the newest trusted checkpoint before a step.
        """
        self.options, self.folder, self.trust, self.on_disk = options, folder, trust, on_disk
        gigabytes = options.snapshot_memory_gb
        self.cap = (host_memory() // 4 if gigabytes is None else int(gigabytes * 2**30)) // keepers
        self.held: list[Snapshot] = []  # oldest first
        # Memory that outlasts the process, given the live tensors and spare ones; None where there is none.
        self.lasting_memory: Callable[[Tensors, Tensors], Tensors | None] | None = None
        self.room_for_one = False  # and no disk to turn to
        self._best: Snapshot | None = None  # from the best interval of the run; it is held while there is room
        self._next_is_best = False
        self._retired: list[Snapshot] = []
        self._transfer: Transfer | None = None  # the last one, until the state is next changed
        self._warned = False

    @property
    def nbytes(self) -> int:
        return sum(own.nbytes + (own.afterwards.nbytes if own.afterwards else 0) for own in self.held + self._retired)

    @property
    def steps(self) -> set[int]:
        return {snapshot.step for snapshot in self.held}

    def become_spare(self) -> None:
        """Another rank's store has the folder, and says what does not fit."""
        self.folder, self._warned = None, True

    def keep_only(self, steps: set[int]) -> None:
        for snapshot in [s for s in self.held if s.step not in steps]:
            self._retire(snapshot)

    def clear(self) -> None:
        self.before_state_changes()
        self.held, self._retired, self._best = [], [], None
        if self.folder:
            with suppress(OSError):  # the folder may be away
                for file in named(self.folder, SNAPSHOT_FILES):
                    remove_own(file)

    def due(self, step: int) -> bool:
        rare = self.held and (self.held[-1].file or self.room_for_one)
        return not rare or step - self.held[-1].step >= self.options.snapshot_steps * SLOWDOWN

    def take(self, step: int, live: Packed, trusted: bool = False) -> Snapshot | None:
        """Call `start_copy` before the state changes in any way."""
        if self.held and self.held[-1].step == step:
            return self.held[-1]
        self.before_state_changes()
        # The oldest one on probation stays, or snapshots closer together than trust_steps would never earn trust.
        for snapshot in list(self.held) if self.room_for_one else [s for s in self.held if not s.trusted][1:]:
            self._retire(snapshot)
        overlapping = {name: own for name, own in live.tensors.items() if can_overlap(own)}
        if_pinned = live.nbytes + pinning_overhead(overlapping.values())
        pin = USUALLY_HELD * if_pinned <= self.cap  # its rounding must not cost a snapshot
        needed = if_pinned if pin and not self.lasting_memory else live.nbytes
        spare, probation = self._make_room(needed), self.trust.probation(passed=trusted)
        if self.nbytes + needed <= self.cap:
            callers = {name for name in live.tensors if name.startswith(("model/", "state:"))}  # who may change them
            lasting = self.lasting_memory(live.tensors, spare) if self.lasting_memory else None
            memory = lasting or private_memory(live.tensors, spare, overlapping if pin else ())
            pinned = () if lasting else (memory[name] for name in overlapping if memory[name].is_pinned())
            size = live.nbytes + pinning_overhead(pinned)
            self._transfer = transfer = Transfer(live.tensors, memory, urgent=callers)
            copy = Packed(live.skeleton, transfer.copies)
            taken: Snapshot | None = Snapshot(step, copy, probation, transfer=transfer, nbytes=size)
        else:
            taken = self._spill(step, live, probation)
        if taken:
            self.held.append(taken)
            if self._next_is_best or len(self.held) == 1:
                self._best, self._next_is_best = taken, False
        return taken

    def start_copy(self) -> None:
        """Apart from `take`, so that the ranks can meet before the device is busy with it."""
        if self._transfer:
            self._transfer.start()

    def before_state_changes(self) -> None:
        """The optimizer's state and the EMA are copied beside the next step, until this is called."""
        if self._transfer:
            self._transfer.protect_sources()
            self._transfer = None

    def _make_room(self, needed: int) -> dict[str, torch.Tensor]:
        """Free what is no longer needed, and return memory to write into: fresh pages cost more than the copy."""
        spare: dict[str, torch.Tensor] = {}
        while True:
            for snapshot in [s for s in self._retired if not s.lent]:
                self._retired.remove(snapshot)
                if snapshot.file:
                    remove_own(snapshot.file)
                else:
                    spare = snapshot.state.tensors
            older = sorted([s for s in self.held if s.trusted][:-1], key=lambda s: s is self._best)
            if self.nbytes + needed <= self.cap or needed > self.cap or not older:
                return spare
            self._retire(older[0])

    def _spill(self, step: int, live: Packed, probation: Probation) -> Snapshot | None:
        if self.folder is None:
            if 2 * live.nbytes > self.cap:
                self._do_without_disk(live.nbytes)
            return None
        with optional_write(f"the snapshot of step {step} in {self.folder}"):
            file = next(name for name in numbered(self.folder / str(step), ".safetensors") if not is_foreign(name))
            self._retired = [snapshot for snapshot in self._retired if snapshot.file != file]
            file.unlink(missing_ok=True)  # an abandoned one of this name may still be mapped
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                write_tensors(file, live.tensors, durable=False)
                return Snapshot(step, Packed(live.skeleton, load_file(file)), probation, file=file)
            except OSError:
                file.unlink(missing_ok=True)
                raise
        return None

    def _do_without_disk(self, needed: int) -> None:
        self.room_for_one = needed <= self.cap
        if not self.room_for_one:
            self.clear()  # a stop is better than a return to the start of a long run
        if not self._warned:
            log.warning(
                "snapshots of %.2f GB are too large for recovery.snapshot_memory_gb=%.2f, so %s; raise it, or give "
                "the guard a folder", needed / 2**30, self.cap / 2**30,
                "only one is kept, and renewed rarely" if self.room_for_one else "there is no rollback",
            )  # fmt: skip
        self._warned = True

    def _retire(self, snapshot: Snapshot) -> None:
        self.held.remove(snapshot)
        self._retired.append(snapshot)

    def count_healthy_update(self) -> None:
        self.trust.healthy_updates += 1
        self.retire_the_oldest()

    def retire_the_oldest(self) -> None:
        """Those that enough newer ones have followed into trust."""
        if len(self.held) > KEPT_TRUSTED:
            for snapshot in [s for s in self.held if s.trusted][:-KEPT_TRUSTED]:
                if snapshot is not self._best:
                    self._retire(snapshot)

    def mark_best(self) -> None:
        """The interval that has just ended, and so the newest trusted state, is as good as any."""
        self._best = next((snapshot for snapshot in reversed(self.held) if snapshot.trusted), None)
        self._next_is_best = self._best is not None and self._best.step == 0  # the untrained weights are not

    def best(self, step: int) -> Snapshot | None:
        """The marked one. After a restart, or if it had to make room, a trusted state from before `step`."""
        return self._best if self._best in self.held and self._best and self._best.trusted else self._before(step + 1)

    def target(self, further_back: bool = False) -> Snapshot | None:
        """The newest trusted state, or the one before it."""
        newest = self._before(LATEST) or next(iter(self.held), None)
        return (self._before(newest.step) or newest) if newest and further_back else newest

    def _before(self, step: int) -> Snapshot | None:
        held = [snapshot for snapshot in self.held if snapshot.trusted and snapshot.step < step]
        return held[-1] if held else self.on_disk(step)

    def rewind(self, step: int) -> None:
        self.keep_only({held for held in self.steps if held <= step})


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of a container or a job where that is less."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files(root):
        with suppress(OSError, ValueError):  # no such group here, or "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Of this process's cgroup and of all above it: SLURM sets --mem on the job, and runs each task further down."""
    groups = {"": "/", "memory": "/"}  # by controller; version 2 names none
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), group))
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = PurePosixPath(groups[controller].lstrip("/"))
        for folder in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controller / folder / name
