"""Lists a corpus's files, and finds the audio that its index names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from resilient import InputError

from .clip import ANY_AUDIO_SUFFIXES

MAX_DEPTH = 32
_SEARCH_DEPTH = 5
_AUDIO_FOLDERS = ("wavs", "clips", "wav", "audio")
_ROOT_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|\$\w+)[/\\]")  # SpeechBrain writes {data_root}/ or $data_root/


def has_audio_suffix(name: str) -> bool:
    return name.lower().endswith(ANY_AUDIO_SUFFIXES)


def files_under(folder: Path, depth: int | None = None) -> Iterator[Path]:
    """Yields the files that are not hidden, in sorted order. Follows links, and visits each folder once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        level = len(Path(parent).parts) - len(folder.parts)
        if level > MAX_DEPTH:
            raise InputError(f"{folder} has folders nested deeper than the limit of {MAX_DEPTH}")
        new = (real := Path(parent).resolve()) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if new and level != depth and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if new and not name.startswith("."))


def recordings_by_name(folder: Path) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in files_under(folder.absolute(), _SEARCH_DEPTH):
        if has_audio_suffix(path.name):
            found[path.name].append(str(path))
    return found


class AudioFinder:
    """Resolves the paths that an index file gives: from its folder, each parent, and then the working folder."""

    def __init__(self, index: Path, audio_folders: bool = False) -> None:
        index = Path(os.path.normpath(index.absolute()))
        nearby = [index.parent / name for name in _AUDIO_FOLDERS if audio_folders and (index.parent / name).is_dir()]
        folders = [*nearby, *index.parents, *Path(os.path.realpath(index)).parents, Path.cwd()]
        self._folders = list(dict.fromkeys(map(str, folders)))
        self.by_name: dict[str, list[str]] = {}  # the recordings that a bare name may also mean

    def __call__(self, written: str) -> str:
        """Gives the file that `written` names or, if there is none, the first place where it was looked for.

        Raises ValueError if it may name several.
        """
        first, *others = self.matches(written) or [os.path.join(self._folders[0], _spellings(written)[0])]  # noqa: PTH118
        if others:
            raise ValueError(f"its audio may be {first} or {others[0]}. Give its path in full.")
        return first

    def finds_any(self, cells: Iterable[str]) -> bool:
        return any(map(self.matches, cells))

    def matches(self, written: str) -> list[str]:
        names = _spellings(written)
        # os.path is several times quicker than pathlib, and this runs for every line of a corpus.
        for folder in self._folders:
            for name in names:
                if os.path.isfile(path := os.path.join(folder, name)):  # noqa: PTH113, PTH118
                    return [path]
        found = ((name, path) for name in names for path in self.by_name.get(name.rpartition("/")[2], ()))
        return [path for name, path in found if path.endswith("/" + name)]


def _spellings(written: str) -> list[str]:
    written = _ROOT_PLACEHOLDER.sub("", written.strip())
    if "\0" not in written:
        written = os.path.expanduser(written)  # noqa: PTH111
    names = list(dict.fromkeys([written, written.replace("\\", "/")]))
    if has_audio_suffix(written):
        return names
    return [names[-1] + suffix for suffix in (*ANY_AUDIO_SUFFIXES, ".WAV")] + names
