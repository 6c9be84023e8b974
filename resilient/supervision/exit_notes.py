"""What a rank leaves behind, so that the next group can tell how it ended.

A note goes to the store of the rank's agent, which outlives the rank and needs no disk. It also goes to the run folder,
because not every launcher has such a store.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch.distributed as dist

from resilient.common.ownership import named
from resilient.common.run_folder import read_json
from resilient.common.storage import replace_text

DUMP_SIGNAL = signal.SIGVTALRM  # a rank writes its stacks and dies; schedulers and users take SIGUSR1 and SIGUSR2
OWN_FILES = r"(stack|frozen)-\d+\.txt|rank-\d+\.json|reported"
FROZEN = "Timeout: the process was frozen\n"


class AgentMemory:
    """JSON values in the agent's store, under one rank's `slot`. With no store to reach, it remembers nothing."""

    def __init__(self, store: dist.Store | None, slot: int) -> None:
        self._store, self._slot = store, slot

    def get(self, name: str) -> dict[str, Any]:
        with suppress(RuntimeError):
            if self._store and self._store.check([key := f"resilient/{name}/{self._slot}"]):
                return json.loads(self._store.get(key))
        return {}

    def set(self, name: str, value: dict[str, Any]) -> None:
        with suppress(RuntimeError):
            if self._store:
                self._store.set(key := f"resilient/{name}/{self._slot}", json.dumps(value))
                self._store.check([key])  # `set` does not wait for an answer, and the process may be about to exit

    def claim(self, name: str) -> bool:
        """False if another rank has claimed `name`."""
        with suppress(RuntimeError):
            if self._store:
                return self._store.add(f"resilient/{name}", 1) == 1
        return True


@dataclass(frozen=True)
class Exits:
    """How a group ended, by rank."""

    notes: list[dict[str, Any]]  # empty for a rank that left none
    dumps: list[str]  # what its fault handler wrote
    dumped_at: list[float]


def final_code(notes: Iterable[dict[str, Any]]) -> int | None:
    """The exit code, if a rank has noted the end of the whole run."""
    return max((note["code"] for note in notes if note.get("why") == "ended"), default=None)


class ExitNotes:
    """Owns one rank's note and its file of stacks."""

    def __init__(self, run: Path, rank: int, memory: AgentMemory) -> None:
        self.folder, self.rank, self.memory = run / "logs" / "exits", rank, memory
        self._begun = False
        self._stacks: IO[str] | None = None

    def stack_files(self, rank: int) -> tuple[Path, Path]:
        """The rank's file of stacks, and the name that the sentinel gives it when the rank is frozen."""
        return self.folder / f"stack-{rank}.txt", self.folder / f"frozen-{rank}.txt"

    def read(self, world_size: int, remembered: list[dict[str, Any]], from_files: bool = True) -> Exits:
        """The last group's notes. `remembered` holds those that the ranks have found in their agents' stores."""
        by_rank = {note["rank"]: note for note in remembered if note}
        exits = Exits([], [], [])
        for rank in range(world_size):
            note = by_rank.get(rank) or (read_json(self.folder / f"rank-{rank}.json") if from_files else {})
            path, frozen = self.stack_files(rank)
            dump, when = "", 0.0
            if os.path.exists(frozen):  # noqa: PTH110 - it does not raise if the folder is away
                path, dump = frozen, FROZEN
                note = note if note.get("why") == "ended" else {}
            with suppress(OSError):
                dump, when = dump + path.read_text(errors="replace"), path.stat().st_mtime
            exits.notes.append(note)
            exits.dumps.append(dump)
            exits.dumped_at.append(when)
        return exits

    def clear_files(self) -> None:
        """The folder stays, because a full disk might not give it back."""
        for path in named(self.folder, OWN_FILES):
            with suppress(OSError):
                path.unlink()

    def begin(self) -> None:
        """The last group's notes have been read. From now on a crash in native code leaves its stack too."""
        self.memory.set("note", {})
        self._begun, target = True, sys.stderr.fileno()
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self.stack_files(self.rank)[0]
            path.write_text("\n")  # fails on a full disk, and the stacks then go to the console
            self._stacks = path.open("w")
            target = self._stacks.fileno()
        faulthandler.enable(target)
        faulthandler.register(DUMP_SIGNAL, target, chain=True)

    def write(self, why: str, **more: Any) -> None:
        """Until `begin`, only the end of the whole run may replace the last group's note."""
        if not self._begun and why != "ended":
            return
        note = {"why": why, "rank": self.rank, "time": time.time(), **more}
        self.memory.set("note", note)
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_text(self.folder / f"rank-{self.rank}.json", json.dumps(note))

    def first_to_report(self) -> bool:
        """True on one rank only, so that a bug which strikes several is shown once."""
        if not self.memory.claim("reported"):
            return False
        try:
            (self.folder / "reported").touch(exist_ok=False)
        except OSError as error:
            return not (self._begun and isinstance(error, FileExistsError))
        return True
