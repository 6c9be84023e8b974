"""JSON manifests: lines as NeMo writes them, an array, SpeechBrain's object of ids, or Lhotse's."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resilient import InputError

from ..files.json_values import parse_json
from . import lhotse
from .clip import Entry, Refused
from .columns import AUDIO_NAMES, TEXT_NAMES, Fields, squeezed
from .paths import AudioFinder
from .reading import Reading, field_name
from .rows import Row, read_rows

_name = functools.lru_cache(1024)(field_name)


def read_manifest(path: Path, reading: Reading) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Yields each entry with the object that it came from, which is empty for a broken line and for Lhotse's."""
    objects = list(_rows(path, reading))
    first = next((row for _, row in objects if isinstance(row, dict)), {})
    if (lhotse.is_cut(first) or lhotse.is_supervision(first)) and not _has(first, AUDIO_NAMES):
        yield from ((entry, {}) for entry in _read_lhotse(path, objects, reading, cuts=lhotse.is_cut(first)))
        return
    objects = [item for place, row in objects for item in _unwrapped(place, row)]
    rows: list[Row] = [
        (place, flattened(row)) if isinstance(row, dict) else _broken(place, row) for place, row in objects
    ]
    for index, entry in read_rows(path, rows, reading, "JSON"):
        yield entry, row if isinstance(row := objects[index][1], dict) else {}


def flattened(row: dict[str, Any]) -> Fields:
    """Makes `audio_path` of {"audio": {"path": ...}}."""
    fields: Fields = {}
    for key, value in row.items():
        if isinstance(value, dict) and squeezed(_name(key)) not in TEXT_NAMES:
            fields = {_name(f"{key}_{inner}"): item for inner, item in value.items()} | fields
        else:
            fields[_name(key)] = value
    return fields


def _broken(place: str, row: Any) -> Refused:
    return Refused(place, str(row) if isinstance(row, ValueError) else "is not a JSON object")


def _has(row: Any, names: tuple[str, ...]) -> bool:
    return any(squeezed(_name(key)) in names for key in row)


def _unwrapped(place: str, row: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """An object without a text of its own may hold the rows: under their ids, or in a list such as `segments`."""
    if not isinstance(row, dict) or not row or depth > 2 or _has(row, TEXT_NAMES):
        yield place, row
        return
    has_audio = _has(row, AUDIO_NAMES)
    lists = [key for key, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if not has_audio and all(isinstance(value, dict) for value in row.values()):
        for key, value in row.items():
            yield from _unwrapped(f"{place}, {key}", {"id": key, **value}, depth + 1)
    elif len(lists) == 1 and (not has_audio or lists[0] in ("segments", "utterances")):
        shared = {key: value for key, value in row.items() if key != lists[0]}
        for number, item in enumerate(row[lists[0]], 1):
            inner = shared | item if isinstance(item, dict) else item
            yield from _unwrapped(f"{place}, {lists[0]} {number}", inner, depth + 1)
    else:
        yield place, row


def _read_lhotse(path: Path, objects: list[tuple[str, Any]], reading: Reading, cuts: bool) -> Iterator[Entry]:
    reading.notes.append(f"{path} was read as Lhotse's {'cuts' if cuts else 'supervisions'}.")
    find, recordings = AudioFinder(path), {}
    if not cuts:
        beside = path.with_name(path.name.replace("supervisions", "recordings"))
        if beside == path or not beside.exists():
            raise InputError(
                f"{path} holds Lhotse's supervisions, which name no audio files. Keep their recordings beside them, "
                "such as recordings.jsonl beside supervisions.jsonl, or give a manifest of cuts."
            )
        recordings = {str(row.get("id")): row for _, row in _rows(beside, reading) if isinstance(row, dict)}
    for place, row in objects:
        if not isinstance(row, dict):
            yield _broken(place, row)
        elif cuts:
            yield from lhotse.read_cut(place, row, find)
        else:
            yield lhotse.read_supervision(place, row, recordings.get(str(row.get("recording_id"))), find)


def _rows(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """Yields (place, value), where the value of a broken line is a ValueError."""
    text = reading.text(path)
    if re.match(r"\s*(\{[ \t]*\n|\[\s*[{\]])", text.content):  # an array, or indented objects that follow one another
        joined = re.sub(r"(?m)^([}\]])(?=[ \t]*\n\s*[{\[])", r"\1,", text.content.replace("\t", " "))
        values = parse_json(f"[{joined}]", str(path))
        rows = (row for value in values for row in (value if isinstance(value, list) else [value]))
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))
        return
    for number, line in text.lines():
        try:
            if not line.lstrip().startswith(("#", "//")):
                yield f"{path}:{number}", parse_json(line.replace("\t", " ").strip(" ,"), f"line {number}")
        except InputError as error:
            yield f"{path}:{number}", ValueError(str(error))
