"""One entry of a corpus, and where its audio lies."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".sph")
# Formats that cannot be decoded count too, so that their files are reported and never passed over.
ANY_AUDIO_SUFFIXES = (*AUDIO_SUFFIXES, ".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr")
_ROOT_PLACEHOLDER = re.compile(r"^(\$?\{\w+\}|\$\w+)[/\\]")  # SpeechBrain writes {data_root}/ or $data_root/


@dataclass(frozen=True, slots=True)
class Clip:
    """A recording, or the part of it from `start` to `end` seconds, and its transcript.

    With `loose_end`, an `end` past the end of the file is taken as a wrong duration and not as missing audio.
    `channel` counts from 0; without one, the channels are mixed. `label` names audio that was copied out of a table.
    """

    path: str
    text: str = ""
    start: float = 0.0
    end: float | None = None
    loose_end: bool = False
    channel: int | None = None
    label: str = ""

    @property
    def name(self) -> str:
        name = (self.label or self.path) + ("" if self.channel is None else f"[channel {self.channel}]")
        if not self.start and self.end is None:
            return name
        return f"{name}[{self.start:.10g}:{'' if self.end is None else format(self.end, '.10g')}]"


@dataclass(frozen=True, slots=True)
class Refused:
    """An entry of a corpus that names no usable clip."""

    name: str
    reason: str


Entry = Clip | Refused


class AudioFinder:
    """Resolves the paths that an index file gives: from its folder, each parent, and then the working folder."""

    def __init__(self, index: Path, subfolders: Sequence[str] = ()) -> None:
        index = Path(os.path.normpath(index.absolute()))
        nearby = [index.parent / name for name in subfolders if (index.parent / name).is_dir()]
        folders = [*nearby, *index.parents, *Path(os.path.realpath(index)).parents, Path.cwd()]
        self._folders = list(dict.fromkeys(map(str, folders)))

    def __call__(self, written: str) -> str:
        """Gives the file that `written` names or, if there is none, the first place where it was looked for."""
        return self.existing(written) or os.path.join(self._folders[0], _spellings(written)[0])  # noqa: PTH118

    def existing(self, written: str) -> str | None:
        names = _spellings(written)
        # os.path is several times quicker than pathlib, and this runs for every line of a corpus.
        for folder in self._folders:
            for name in names:
                if os.path.isfile(path := os.path.join(folder, name)):  # noqa: PTH113, PTH118
                    return path
        return None


def _spellings(written: str) -> list[str]:
    written = _ROOT_PLACEHOLDER.sub("", written.strip())
    if "\0" not in written:
        written = os.path.expanduser(written)  # noqa: PTH111
    names = list(dict.fromkeys([written, written.replace("\\", "/")]))
    if written.lower().endswith(ANY_AUDIO_SUFFIXES):
        return names
    return [names[-1] + suffix for suffix in (*ANY_AUDIO_SUFFIXES, ".WAV")] + names
