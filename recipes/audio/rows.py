"""Turns rows of named cells into clips. Manifests, tables, Parquet files and sidecars all end here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .clip import AudioFinder, Clip, Entry, Refused
from .columns import Columns, Fields, audio_columns, is_filled, text_columns
from .messages import counted, listed
from .reading import Reading, split_of
from .segments import Segments

Row = tuple[str, Fields] | Refused  # A row comes with its place in the file.

_SPLIT_NAMES = ("split", "set", "subset", "partition")


def read_rows(path: Path, rows: Sequence[Row], find: AudioFinder, reading: Reading) -> list[tuple[int, Entry]]:
    """Gives each entry with the index of its row. Raises InputError if the columns can be read in two ways."""
    filled = [row[1] for row in rows if not isinstance(row, Refused)]
    if not filled:
        return [(index, row) for index, row in enumerate(rows) if isinstance(row, Refused)]
    columns = Columns(path, filled, find, reading)
    split_column = _split_column(columns)
    audio_names = audio_columns(columns)
    segments = Segments(columns, lambda fields: find(str(_first(fields, audio_names) or "")))
    text_names = text_columns(columns, audio_names[0])

    def entries() -> Iterator[tuple[int, Entry]]:
        for index, row in enumerate(rows):
            if isinstance(row, Refused):
                yield index, row
            elif not split_column or split_of(str(row[1].get(split_column))) in (reading.split, None):
                try:
                    audio, text = _audio_and_text(row[1], audio_names, text_names)
                    yield index, segments.clip(row[1], find(audio), text)
                except ValueError as error:
                    yield index, Refused(row[0], str(error))

    found = list(entries())
    segments.check_nothing_is_overlooked([entry for _, entry in found if isinstance(entry, Clip)])
    roles = ", ".join(f"{role} from {name!r}" for role, name in columns.roles.items())
    unused = f"; not used: {listed(columns.free)}" if columns.free else ""
    reading.notes.append(f"Columns of {path}: {roles}{unused}.")
    return found


def _split_column(columns: Columns) -> str | None:
    """The column, if any, that says which rows are for training and which are not."""
    reading = columns.reading
    for name in (name for name in columns.free if name in _SPLIT_NAMES):
        splits = [split_of(str(row.get(name))) for row in columns.rows]
        if reading.split and reading.split in splits and (others := set(splits) - {reading.split, None}):
            reading.warnings.append(
                f"{columns.path}: {counted(sum(split in others for split in splits), 'row')} that the column {name!r} "
                f"gives to another split than {reading.split} will not be used for it. "
                f"To use them, add {reading.key('ignore_columns')}={name}."
            )
            return columns.take("split", [name])[0]
    return None


def _audio_and_text(fields: Fields, audio_names: Sequence[str], text_names: Sequence[str]) -> tuple[str, str]:
    audio, text = _first(fields, audio_names), _first(fields, text_names)
    if type(audio) not in (str, int):
        raise ValueError(f"names no audio file ({audio_names[0]})")
    if isinstance(text, bool | list | dict | bytes):
        raise ValueError("has a text that is not a string")
    audio, text = str(audio), "" if text is None else str(text).strip()
    try:
        (audio + text).encode()
    except UnicodeError:
        raise ValueError("holds half of a surrogate pair") from None
    return audio, text


def _first(fields: Fields, names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if is_filled(fields.get(name))), None)
