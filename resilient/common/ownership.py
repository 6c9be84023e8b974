"""Tells our files from the user's, so that we delete or overwrite only what we wrote.

A file is known by its name and its content together. No record is kept, so the answer also holds for a folder that an
earlier release wrote, that was copied, that a kill cut short, or in which other ranks are starting. Hidden names of our
own making, such as `.checkpoint-8.partial`, are ours by their name alone.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from resilient.common.storage import RowLog, optional_write, replace_text
from resilient.errors import InputError

HEAD_BYTES = 1 << 20
ROW_START = b'{"attempt": '
SNAPSHOT_FILES = r"\d+(-\d+)?\.safetensors"


def _keys(*keys: str) -> list[str]:
    return [f'"{key}": ' for key in keys]


# From the pattern of a name, to the patterns that are all found in the head of our file of that name.
SIGNATURES = {
    r"events\.jsonl": _keys("attempt", "step", "action"),
    r"(guard-)?metrics\.jsonl": _keys("attempt", "step", "applied"),
    r"vitals\.jsonl": _keys("attempt", "step", "layers"),
    r"spikes\.jsonl": _keys("attempt", "step", "last_step", "usual"),
    r"validation\.jsonl": _keys("attempt", "step"),
    r"time\.jsonl": _keys("time", "step", "seconds", "undone_by"),
    r"warnings\.json": [r'\A\{(\}|(\n "([^"\\\n]|\\.)*": ".*)+\n\})\Z'],
    r"summary\.json": _keys("format", "status", "attempts", "interventions"),
    r"report\.html": [r'<meta http-equiv="Content-Security-Policy"', ": run report</title>"],
    r"config\.yaml": [f"(?m)^{key}:" for key in ("run_dir", "prebuild", "recipe", "loss_scale", "recovery")],
    r"recipe\.json": _keys("predict", "metadata"),
    r"quarantine\.tsv": [r"(?m)index\tname\tstep\tposition\treason|^\d+\t[^\t\n]*\t\d+\t\d+\t|\A\s*\Z"],
    r"left_out\.tsv": [r"\Aname\treason\n"],
    r"index\.json": _keys("step", "items"),
    r"manifest\.json": _keys("format", "step", "score", "files"),
    r"rank-\d+\.json": _keys("why", "rank", "time"),
    SNAPSHOT_FILES: [r'(?s)\A.{8}\{"__metadata__": \{"format": "pt"\}, ', r'"(model|optimizer|ema)[/:]'],
}

# The names that each way in needs: a subfolder, if any, and a pattern after the last slash.
GUARD_NAMES = (r"events\.jsonl", r"warnings\.json")
PROTECT_NAMES = (*GUARD_NAMES, r"metrics\.jsonl", r"summary\.json", r"quarantine\.tsv")
RUN_NAMES = (
    *PROTECT_NAMES,
    r"validation\.jsonl|report\.html|config\.yaml|recipe\.json|left_out\.tsv",
    r"media/index\.json",
    r"logs/exits/rank-\d+\.json",
)
# A run does without these if the user has the name. See `optional_log`.
OPTIONAL_NAMES = (r"vitals\.jsonl", r"spikes\.jsonl", r"guard-metrics\.jsonl", r"time\.jsonl")
# Their content proves nothing. They are ours in the folder of a run, which had to be free of them when it began.
PLAIN_RUN_NAMES = (
    r"\.reserve|quarantine\.partial",
    r"media/\d\d+-[\w-]*\.(png|wav)",
    r"logs/rank-\d+\.log|restarts\.json|quarantine\.jsonl|tables\.json|(reading|assert|stack-attempt)-.*\.txt",
    r"logs/exits/(stack|frozen)-\d+\.txt",
)
LOGS = r"(events|metrics|validation)\.jsonl|warnings\.json"
CHECKPOINT_FILES = r"(model|state|shard-\d+)\.safetensors|(state|manifest)\.json|trusted"
INCIDENT_FILES = r"(inputs|weights)\.safetensors|incident\.json"


def named(folder: Path, pattern: str) -> list[Path]:
    """What the folder holds under names that match. Nothing, if there is no such folder."""
    try:
        return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def is_foreign(path: Path) -> bool:
    """Whether something that we did not write has this name, which is one of `SIGNATURES`."""
    try:
        if not path.is_file():
            return os.path.lexists(path) and not path.is_file()  # another rank may have made it just now
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except FileNotFoundError:
        return False
    except PermissionError:
        return True
    if len(head) < HEAD_BYTES and not head.strip(b"\0"):  # as a kill or a power cut leaves one
        return False
    is_torn = b"\n" not in head and not head.endswith(b"}")
    if path.suffix == ".jsonl" and is_torn and ROW_START.startswith(head[: len(ROW_START)]):
        return False
    signature = next(marks for name, marks in SIGNATURES.items() if re.fullmatch(name, path.name))
    if path.name == "summary.json" and _is_ours(path.with_name("recipe.json")):  # in a run, it may have been edited
        signature = ['"status": "(finished|stopped|interrupted)"']
    text = head.decode("latin-1")
    return not all(re.search(mark, text) for mark in signature)


def holds_checkpoint(folder: Path) -> bool:
    """Whole, damaged, emptied or behind a link that leads nowhere. Not the user's files that a pruned one left."""
    if folder.is_symlink() and not folder.exists():
        return True
    if (folder / "state.safetensors").exists() or _is_ours(folder / "manifest.json"):
        return True
    return folder.is_dir() and not named(folder, "(?s).*")


def blocks_checkpoint(folder: Path) -> bool:
    """Whether a checkpoint of this name would take the place of something of the user's."""
    is_taken = folder.is_file() or folder.is_symlink() or bool(named(folder, CHECKPOINT_FILES))
    return is_taken and not holds_checkpoint(folder) and os.path.lexists(folder)


def holds_final_weights(folder: Path) -> bool:
    return bool(named(folder, r"(ema|best)\.safetensors"))


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0 and not is_foreign(path)


def _is_run(folder: Path) -> bool:
    """A job takes a lock before it writes anything else. A copy of its folder may lack the hidden files."""
    has_lock = bool(named(folder, r"\.(job|rank)\.lock"))
    return has_lock or _is_ours(folder / "config.yaml") or _is_ours(folder / "recipe.json")


def _under(folder: Path, names: Iterable[str]) -> list[Path]:
    places = (name.rpartition("/") for name in names)
    return [path for parent, _, pattern in places for path in named(folder / parent, pattern)]


def _foreign(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """A run makes its logs before its recipe.json. Beside that they are its own, and no damage bars a resume."""
    logs = named(folder, LOGS) if _is_ours(folder / "recipe.json") else []
    return (path for path in _under(folder, names) if path not in logs and is_foreign(path))


def _in_the_way_of_a_run(folder: Path) -> Iterator[Path]:
    plain, checkpoints = _under(folder, PLAIN_RUN_NAMES), named(folder, r"checkpoint-\d+")
    finals = named(folder, "final")
    yield from _foreign(folder, RUN_NAMES)
    if _is_run(folder):  # asked after the listing, since another node may be starting
        yield from filter(blocks_checkpoint, checkpoints)
        yield from (path for path in finals if not holds_final_weights(path) and path.exists())
    else:
        yield from (path for path in checkpoints if not _is_ours(path / "manifest.json"))
        yield from plain + finals


def check_folder(folder: Path, names: Iterable[str]) -> None:
    """Raises InputError if the guard's folder holds something of the user's under one of those names."""
    _refuse(_foreign(folder, names), "folder", folder)


def check_run_folder(folder: Path) -> None:
    """Likewise, for all that the training command writes."""
    _refuse(_in_the_way_of_a_run(folder), "run_dir", folder)


def _refuse(paths: Iterator[Path], option: str, folder: Path) -> None:
    if path := next(paths, None):
        what = "is not a plain file" if path.suffix and not path.is_file() else "resilient did not write, or is damaged"
        raise InputError(
            f"{option}={folder} holds {path.relative_to(folder)}, which {what}. "
            f"The run needs that name: move it, or choose another {option}"
        )


def replace_own(path: Path, text: str) -> None:
    """Like `replace_text`. Raises FileExistsError if the user has taken the name since the folder was checked."""
    if is_foreign(path):
        raise taken(path)
    replace_text(path, text)


def optional_log(path: Path) -> RowLog | None:
    """The log under one of `OPTIONAL_NAMES`. None, with a warning, if that file is the user's."""
    with optional_write(path):
        if is_foreign(path):
            raise taken(path)
        return RowLog(path)
    return None


def taken(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "resilient did not write what has that name", str(path))


def remove_own(path: Path) -> None:
    with suppress(OSError):
        if not is_foreign(path):
            path.unlink()


def remove_files(folder: Path, pattern: str) -> None:
    """Delete the files that match, and the folder if it holds nothing else."""
    with suppress(OSError):
        for path in named(folder, pattern):
            with suppress(OSError):
                path.unlink()
        folder.rmdir()


def numbered(stem: Path, suffix: str = "") -> Iterator[Path]:
    """NAME, NAME-2, NAME-3 and so on, each with the suffix."""
    return (stem.with_name(f"{stem.name}{f'-{n}' * (n > 1)}{suffix}") for n in itertools.count(1))
