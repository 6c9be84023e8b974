"""Under `python -m resilient.run`, a protected trainer goes on from the newest whole checkpoint of its own job.

Each rank has its agent keep a list of what the job has saved. No folder is searched, so no earlier job's checkpoint is
found. A script may train several times, so each entry says to which call of `train` or `fit` it belongs.
"""

from __future__ import annotations

import json
import logging
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from resilient.common import agent_link
from resilient.supervision.rendezvous import Rendezvous

log = logging.getLogger("resilient")
KEPT = 8  # entries of each call


class Saved(NamedTuple):
    call: int
    path: str
    last_file: str | None = None  # which may still be unwritten; all else is there
    old_stamp: int | None = None  # of the file that lay in its place

    def is_whole(self) -> bool:
        if "://" in self.path:  # an object store shows no part of a file
            return True
        if self.last_file is None:
            return Path(self.path).exists()
        if stamp_of(self.last_file) in (None, self.old_stamp):
            return False
        if not self.last_file.endswith(".json"):
            return zipfile.is_zipfile(self.last_file)  # whose directory is at its end
        with suppress(OSError, ValueError):
            return bool(json.loads(Path(self.last_file).read_bytes()))
        return False


def stamp_of(path: str) -> int | None:
    with suppress(OSError):
        return Path(path).stat().st_mtime_ns
    return None


def absolute(path: str | os.PathLike[str]) -> str:
    return str(path) if "://" in str(path) else str(Path(path).absolute())


class Checkpoints:
    """Owns this rank's list, oldest first."""

    def __init__(self, memory: dict[str, Any], keep: Callable[[dict[str, Any]], None]) -> None:
        self._keep, self.call = keep, 0
        self._adopt(memory)

    def _adopt(self, memory: dict[str, Any]) -> None:
        self._version: int = memory.get("version", 0)
        self._saved = [Saved(*own) for own in memory.get("saved", [])]
        self._starts: dict[str, str | None] = memory.get("starts", {})  # by call, what the script first resumed from

    def _memory(self) -> dict[str, Any]:
        return {"version": self._version, "saved": self._saved, "starts": self._starts}

    def _changed(self) -> None:
        self._version += 1
        self._keep(self._memory())

    def begin(self, given: str | None, ranks: Rendezvous | None) -> str | None:
        """Where the next call starts, for which the script has `given` that. A node that is new has no list yet."""
        self.call += 1
        if ranks:
            self._adopt(ranks.share(max(ranks.collect(self._memory()), key=lambda own: own["version"], default=None)))
        own = [saved for saved in self._saved if saved.call == self.call]
        whole = [saved.is_whole() for saved in own]
        if ranks:
            whole = ranks.share([all(votes) for votes in zip(*ranks.collect(whole))])
        start = self._starts.setdefault(str(self.call), given)  # by now the script may find a torn one
        self._changed()
        newest = next((saved.path for saved, is_whole in zip(own[::-1], whole[::-1]) if is_whole), None)
        if (own or start != given) and os.environ.get("RANK", "0") == "0":
            found = (
                f"Resuming from {newest}." if newest else "No whole checkpoint of this job can be read by all ranks."
            )
            log.warning("%s", found)
        return newest or start

    def overwrite(self, path: str) -> None:
        """Before a save. Only a file of the same call still counts, since it is whole or not, but never a mix."""
        self._saved = [own for own in self._saved if own.path != path or (own.call, own.last_file) == (self.call, path)]
        self._changed()

    def add(self, path: str, last_file: str | None = None, old_stamp: int | None = None) -> None:
        """Once every rank has written its part, and before an older checkpoint is deleted."""
        others = [own for own in self._saved if own.call != self.call]
        earlier = [own for own in self._saved if own.call == self.call and own.path != path]
        self._saved = [*others, *earlier[1 - KEPT :], Saved(self.call, path, last_file, old_stamp)]
        self._changed()


@cache
def checkpoints() -> Checkpoints:
    link = agent_link.current()
    assert link
    return Checkpoints(link.memory, lambda memory: link.send(memory=memory))


def where_to_start(given: str | None, world_size: int) -> str | None:
    """Collective. The ranks meet in the store, since they may have no process group yet."""
    must_agree = world_size > 1 and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) > 0
    return checkpoints().begin(given, _rendezvous() if must_agree else None)


@cache
def _rendezvous() -> Rendezvous:
    return Rendezvous(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None, dist.constants.default_pg_timeout)
