"""The run folder's lock, its summary and the room kept for that. Nothing here needs torch."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from resilient.common import timeline
from resilient.common.ownership import named, numbered, replace_own
from resilient.common.schema import PATH, Kind, maybe, mismatch, parse_json
from resilient.common.storage import check_size, optional_write, read_rows, strict
from resilient.errors import InputError

log = logging.getLogger("resilient")
FORMAT = 1
START = "start/"  # before the name of a metric of the starting weights
WARNINGS = "warnings.json"  # from a topic to its sentence
GUARD_METRICS = "guard-metrics.jsonl"  # the metrics.jsonl of a `Guard`
LOCK_WAIT_S = 2.0  # for a job that has just been killed to let go
RESERVE_BYTES = 1 << 18
LARGEST_FILE = 1 << 28  # that is read whole
FUNCTION = Kind("a function's name", lambda value: PATH.fits(value) and re.fullmatch(r"[\w<>-]+(\.[\w<>]+)*", value))
RECIPE = {
    "predict?": maybe(FUNCTION), "load?": maybe(FUNCTION), "metadata?": {}, "previous?": maybe({}),
    "init_from?": maybe(PATH), "working_directory?": PATH,
}  # fmt: skip


def lock(folder: Path, name: str) -> IO[str]:
    """Held while the file stays open. The system frees it when the process dies, and children do not inherit it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / f".{name}.lock").open("a")
    except OSError as error:
        raise InputError(f"run_dir={folder} cannot be written: {error.strerror}") from error
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                log.warning(
                    "%s cannot be locked (%s), so a second job there would go unnoticed", folder, error.strerror
                )
                return file
            if time.monotonic() > deadline:
                file.close()
                raise InputError(f"run_dir={folder} is in use by another job; wait for it, or choose another") from None
            time.sleep(0.05)


def break_locks(folder: Path) -> None:
    """For a job that has lost the node which held them. A machine that has frozen or lost power frees nothing."""
    for path in named(folder, r"\.(job|rank)\.lock"):
        with suppress(OSError):
            path.unlink()


def check_sizes(folder: Path) -> None:
    """Of the files that a run reads whole, some of them only when it ends. Raises InputError."""
    for path in named(folder, r"(summary|warnings|recipe)\.json|config\.yaml|(quarantine|left_out)\.tsv"):
        with suppress(OSError):
            check_size(path, LARGEST_FILE)


def set_aside(path: Path, word: str) -> Path:
    """Returns its new name, which nothing had."""
    names = numbered(path.with_name(f"{word}-{path.name}"))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def reserve_room(folder: Path) -> None:
    """Hold a little of the disk, so that the run can still say how it ended when the rest is full."""
    with suppress(OSError):
        (folder / ".reserve").write_bytes(os.urandom(RESERVE_BYTES))  # zeros might be compressed


def release_room(folder: Path) -> None:
    with suppress(OSError):
        (folder / ".reserve").unlink()


def read_plain_file(path: Path) -> bytes:
    """Raises OSError, or InputError if too large. A pipe or a device, which might never end, counts as missing."""
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
    check_size(path, LARGEST_FILE)
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    """Empty when the file is missing or unreadable. Raises InputError if it is too large."""
    try:
        value = parse_json(read_plain_file(path))
    except InputError:
        raise
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_recipe(run: Path) -> dict[str, Any]:
    """What the run recorded of its recipe. Empty when the file is missing or unreadable."""
    if problem := mismatch(record := read_json(run / "recipe.json"), RECIPE):
        raise InputError(f"{run / 'recipe.json'} is damaged: {problem}")
    return record


class BadFile(InputError):
    """Its message names the file."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """For work on values that came from a file: an InputError then says which file."""
    try:
        yield
    except BadFile:
        raise
    except InputError as error:
        raise BadFile(f"{path}: {error}") from error.__cause__


def run_of(path: Path) -> Path:
    """The run folder that a checkpoint, a final/ or a file in either belongs to. Any other folder is itself."""
    folder = path.absolute().parent if path.is_file() else path
    is_export = folder.name == "final" and not (folder / "recipe.json").exists()  # a run may have that name too
    return folder.absolute().parent if is_export or (folder / "manifest.json").exists() else folder


def read_summary(folder: Path) -> dict[str, Any]:
    return read_json(folder / "summary.json")


def write_summary(
    folder: Path, status: str, step: int, attempts: int, world_size: int, metrics: Mapping[str, float], **more: Any
) -> dict[str, Any]:
    counts = Counter(str(row.get("action")) for row in read_rows(folder / "events.jsonl"))
    summary = {
        "format": FORMAT, "status": status, "step": step, "attempts": attempts, "world_size": world_size,
        "metrics": {name: value for name, value in strict(dict(metrics)).items() if value is not None},
        "interventions": dict(counts), "reason": None, "warnings": list(read_json(folder / WARNINGS).values()),
        **more, **timeline.time_spent(folder / timeline.NAME),
    }  # fmt: skip
    release_room(folder)
    with optional_write(folder / "summary.json"):
        replace_own(folder / "summary.json", json.dumps(summary, indent=1) + "\n")
    return summary
