"""What every reader is given: the user's options, the split that is wanted, and a place for what it has to say.

A reader follows an option, or else a documented name. Where neither decides, it tries each candidate, takes the only
one that gives a sensible corpus, and raises `Ambiguous` if several do.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resilient import InputError

from ..files.text import Text, read_text
from .paths import AudioFinder, recordings_by_name
from .speech_options import CorpusOptions

_SPLITS = {"train": "train|training", "validation": "val|valid|validation|dev|development", "test": "test|testing|eval"}
SPLIT_KEYS = {"train": "data", "validation": "val_data", "test": "test_data"}


class Ambiguous(InputError):
    """There are several sensible readings. The message names the key that picks one."""


@dataclass(frozen=True)
class Reading:
    """Without a `split`, the clips are to be transcribed: all are wanted, and they need no text.

    `root` is the folder that the user named, if any.
    """

    options: CorpusOptions = field(default_factory=CorpusOptions)
    split: str | None = "train"
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    root: Path | None = None
    recordings: Callable[[Path], dict[str, list[str]]] = field(
        default_factory=lambda: functools.cache(recordings_by_name)
    )

    def key(self, option: str) -> str:
        """The option as the user types it."""
        return self.options.prefix + option

    def named(self, option: str) -> list[str]:
        """The columns that an option names."""
        given = getattr(self.options, option)
        names = [] if given is None else given if isinstance(given, list | tuple) else [given]
        return [field_name(str(name)) for name in names]

    def text(self, path: Path) -> Text:
        return read_text(path, self.options.encoding, key=self.key("encoding"))

    def finder(self, index: Path, cells: Sequence[str], audio_folders: bool = False) -> AudioFinder:
        """If none of the index's first `cells` is a path, they may be names of recordings in any folder below."""
        find = AudioFinder(index, audio_folders)
        for folder in (index.parent, self.root):
            if not folder or find.finds_any(cells):
                break
            find.by_name = self.recordings(folder)
        return find


def field_name(written: str) -> str:
    """Gives `start_time_ms` for "Start time (ms)" and for "startTimeMs"."""
    words = re.split(r"""[\s_\-.:/#()\[\]"']+""", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written).lower())
    return "_".join(filter(None, words)).replace("normalised", "normalized")


@functools.lru_cache(1024)
def split_of(name: str) -> str | None:
    """The one split that a file, a folder or a cell is named after."""
    words = re.split("[^a-z]+", name.lower())
    found = [split for split, pattern in _SPLITS.items() if any(re.fullmatch(pattern, word) for word in words)]
    return found[0] if len(found) == 1 else None
