"""One entry of a corpus."""

from __future__ import annotations

from dataclasses import dataclass

ANY_AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".sph"),
    *(".m4a", ".mp4", ".aac", ".wma", ".webm", ".amr"),  # These take FFmpeg.
)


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
    speaker: str = ""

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
