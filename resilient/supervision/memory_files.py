"""Files in memory that the agent holds open for its ranks, so that what a rank writes there outlasts it.

They have no name, and take no room in /dev/shm. The kernel frees them with the agent, however that ends.
"""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

FILES = 10  # of each rank: for the snapshots that it holds, and those that it has inherited
LABEL_BYTES = 4096  # at the start of a file


class Label(NamedTuple):
    """Says that a file holds a whole snapshot. It is written last."""

    attempt: int  # it rises also across rollbacks, so the highest is the newest
    step: int
    part: int  # which of the shards
    parts: int
    sizes: list[int]  # of the sections that follow
    checksum: str


@contextmanager
def held_for(ranks: int) -> Iterator[list[list[int]]]:
    """The descriptors for each local rank. There are none on a system that lacks such files."""
    files: list[int] = []
    try:
        with suppress(AttributeError, OSError):
            for _ in range(ranks * FILES):
                files.append(os.memfd_create("resilient-snapshot"))
        yield [files[rank::ranks] for rank in range(ranks)]
    finally:
        for file in files:
            os.close(file)


def open_those_of(agent: int, descriptors: Sequence[int]) -> list[int]:
    """In a rank. Empty if they cannot be reached."""
    with suppress(OSError):
        return [os.open(f"/proc/{agent}/fd/{own}", os.O_RDWR) for own in descriptors]
    return []


def read_label(file: int) -> Label | None:
    with suppress(OSError, ValueError, TypeError):
        label = Label(*json.loads(os.pread(file, LABEL_BYTES, 0)))
        return label if LABEL_BYTES + sum(label.sizes) <= os.fstat(file).st_size else None
    return None


def write_label(file: int, label: Label | None) -> None:
    """Through memory, where no limit on the size of files can cut it short."""
    with mmap.mmap(file, LABEL_BYTES) as memory:
        memory[:] = json.dumps(label).encode().ljust(LABEL_BYTES)


def labels_in(files: Sequence[int]) -> list[Label]:
    return [label for file in files if (label := read_label(file))]


def complete(labels: Sequence[Label], parts: int) -> list[tuple[int, int]]:
    """The attempt and the step of each snapshot of which all `parts` are there, newest first."""
    found: dict[tuple[int, int], set[int]] = {}
    for label in labels:
        if label.parts == parts:
            found.setdefault((label.attempt, label.step), set()).add(label.part)
    return sorted((moment for moment, own in found.items() if own == set(range(parts))), reverse=True)
