"""Kaldi data folders and LibriSpeech transcripts. Both hold lines of `id value`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from resilient import InputError

from .clip import Clip, Entry, Refused
from .columns import Columns, take_text
from .paths import AudioFinder
from .reading import Reading
from .segments import parse_seconds
from .table import split


def read_librispeech(transcript: Path, reading: Reading) -> Iterator[Entry]:
    reading.notes.append("The *.trans.txt files were read as LibriSpeech's lines of an id and its text.")
    find = AudioFinder(transcript)
    for key, text in _read_texts(transcript, reading).items():
        yield text if isinstance(text, Refused) else Clip(find(key), text)


def kaldi_file(folder: Path, name: str) -> Path | None:
    """Notepad adds .txt to a name, and Windows minds no letter case."""
    spellings = (folder / (stem + suffix) for suffix in ("", ".txt") for stem in (name, name.title(), name.upper()))
    return next((path for path in spellings if path.is_file()), None)


def read_kaldi(folder: Path, reading: Reading) -> Iterator[Entry]:
    """Reads `wav.scp`, with `text`, `segments` and `utt2spk` where they exist."""
    reading.notes.append(f"{folder} was read as Kaldi's data folder.")
    find = AudioFinder(folder / "wav.scp")
    recordings = _read_map(kaldi_file(folder, "wav.scp"), reading)
    speakers = _read_map(kaldi_file(folder, "utt2spk"), reading)
    texts = _read_texts(path, reading) if (path := kaldi_file(folder, "text")) else {}
    segments = _read_map(path, reading) if (path := kaldi_file(folder, "segments")) else None
    if not recordings:
        raise InputError(f"{folder / 'wav.scp'} is empty")
    for key in dict.fromkeys([*(recordings if segments is None else segments), *texts]):
        try:
            text = _look_up(texts, key, "text") if key in texts else ""
            recording, start, end, channel = (key, 0.0, None, None) if segments is None else _segment(segments, key)
            location = _look_up(recordings, recording, "wav.scp")
            if location.endswith("|") or location.startswith("|"):
                raise ValueError("its wav.scp entry is a pipe, which is never run. Write the audio to a file.")
            if re.search(r"\.ark:\d+$", location):
                raise ValueError("its wav.scp entry points into an archive. Write the audio to a file.")
            # Where the speakers are not known, Kaldi's advice is to make each utterance its own.
            speaker = name if isinstance(name := speakers.get(key), str) and name != key else ""
            yield Clip(find(location.strip('"')), text, start, end, channel=channel, speaker=speaker)
        except ValueError as error:
            yield Refused(f"{folder}: {key}", str(error))


def _segment(segments: dict[str, str | Refused], key: str) -> tuple[str, float, float | None, int | None]:
    value = _look_up(segments, key, "segments")
    try:
        recording, start, end, *rest = value.split()
        until = None if re.fullmatch(r"-1([.,]0*)?", end) else parse_seconds(end)
        return recording, parse_seconds(start), until, ["0", "1"].index(" ".join(rest)) if rest else None
    except ValueError:
        raise ValueError(f"its line in segments is not 'utterance recording start end': {value[:80]!r}") from None


def _look_up(values: dict[str, str | Refused], key: str, file: str) -> str:
    if key not in values:
        raise ValueError(f"{file} has no line for {key}")
    if isinstance(value := values[key], Refused):
        raise ValueError(f"{value.name} {value.reason}")
    return value


def _read_texts(path: Path, reading: Reading) -> dict[str, str | Refused]:
    """Where tabs divide most of the texts, they are the columns of a table, and only one is the transcript."""
    texts = _read_map(path, reading)
    rows = {
        key: {str(number): cell.strip() for number, cell in enumerate([key, *text.split("\t")], 1)}
        for key, text in texts.items()
        if isinstance(text, str)
    }
    if 2 * sum(len(row) > 2 for row in rows.values()) <= len(rows):
        return texts
    columns = Columns(path, list(rows.values()), reading, AudioFinder(path))
    columns.take("id", ["1"])
    if not columns.given("text"):
        take_text(columns)
    reading.notes.append(f"{path} was read as a table: text from {columns.shown(columns.roles.get('text', []))}.")
    return texts | {key: columns.cell(row, "text") for key, row in rows.items()}


def _read_map(path: Path | None, reading: Reading) -> dict[str, str | Refused]:
    """Reads lines of `id value`."""
    values: dict[str, str | Refused] = {}
    for number, cells in split(reading.text(path), "\t") if path else ():
        key, *rest = "\t".join(cells).strip().split(maxsplit=1)
        if values.setdefault(key, value := "".join(rest)) != value:
            values[key] = Refused(f"{path}:{number}", f"repeats the id {key} with another value")
    return values
