"""Kaldi data folders and LibriSpeech transcripts. Both hold lines of `id value`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from resilient import InputError

from .clip import AudioFinder, Clip, Entry, Refused
from .lines import read_lines
from .segments import parse_seconds


def read_librispeech(transcript: Path) -> Iterator[Entry]:
    find = AudioFinder(transcript)
    for key, text in _read_map(transcript).items():
        yield text if isinstance(text, Refused) else Clip(find(key), text)


def kaldi_file(folder: Path, name: str) -> Path | None:
    """Notepad adds .txt to a name, and Windows minds no letter case."""
    spellings = (folder / (stem + suffix) for suffix in ("", ".txt") for stem in (name, name.title(), name.upper()))
    return next((path for path in spellings if path.is_file()), None)


def read_kaldi(folder: Path) -> Iterator[Entry]:
    """Reads `wav.scp`, with `text` and `segments` where they exist."""
    find = AudioFinder(folder / "wav.scp")
    recordings = _read_map(kaldi_file(folder, "wav.scp") or folder / "wav.scp")
    texts = _read_map(path) if (path := kaldi_file(folder, "text")) else {}
    segments = _read_map(path) if (path := kaldi_file(folder, "segments")) else None
    if not recordings:
        raise InputError(f"{folder / 'wav.scp'} is empty")
    for key in dict.fromkeys([*(recordings if segments is None else segments), *texts]):
        try:
            text = _look_up(texts, key, "text") if key in texts else ""
            recording, start, end = (key, 0.0, None) if segments is None else _segment(segments, key)
            location = _look_up(recordings, recording, "wav.scp")
            if location.endswith("|") or location.startswith("|"):
                raise ValueError("its wav.scp entry is a pipe, which is never run. Write the audio to a file.")
            if re.search(r"\.ark:\d+$", location):
                raise ValueError("its wav.scp entry points into an archive. Write the audio to a file.")
            yield Clip(find(location.strip('"')), text, start, end)
        except ValueError as error:
            yield Refused(f"{folder}: {key}", str(error))


def _segment(segments: dict[str, str | Refused], key: str) -> tuple[str, float, float | None]:
    value = _look_up(segments, key, "segments")
    try:
        recording, start, end = value.split()
        return recording, parse_seconds(start), None if re.fullmatch(r"-1(\.0*)?", end) else parse_seconds(end)
    except ValueError:
        raise ValueError(f"its line in segments is not 'utterance recording start end': {value[:80]!r}") from None


def _look_up(values: dict[str, str | Refused], key: str, file: str) -> str:
    if key not in values:
        raise ValueError(f"{file} has no line for {key}")
    if isinstance(value := values[key], Refused):
        raise ValueError(f"{value.name} {value.reason}")
    return value


def _read_map(path: Path) -> dict[str, str | Refused]:
    values: dict[str, str | Refused] = {}
    for number, line in read_lines(path):
        key, *rest = line.split(maxsplit=1)
        value = "".join(rest).strip()
        if values.setdefault(key, value) != value:
            values[key] = Refused(f"{path}:{number}", f"repeats the id {key} with another value")
    return values
