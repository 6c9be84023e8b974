"""Turns rows of named cells into clips. Manifests, tables, Parquet files and sidecars all end here."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from .clip import Clip, Entry, Refused
from .columns import Columns, Fields, take_audio, take_speaker, take_text
from .messages import counted, listed
from .paths import AudioFinder
from .reading import Reading, split_of
from .segments import (
    Times,
    channels,
    checked_times,
    named_times,
    require_no_other_times,
    require_no_spoken_number,
    unit_of,
)

Row = tuple[str, Fields] | Refused  # A row comes with its place in the file.

_SPLIT_NAMES = ("split", "set", "subset", "partition")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_rows(
    path: Path,
    rows: Sequence[Row],
    reading: Reading,
    form: str,
    find: AudioFinder | None = None,
    cut_at_spaces: bool = False,
) -> list[tuple[int, Entry]]:
    """Gives each entry with the index of its row. `form` says how the file was cut into rows."""
    filled = [row[1] for row in rows if not isinstance(row, Refused)]
    if not filled:
        return [(index, row) for index, row in enumerate(rows) if isinstance(row, Refused)]
    columns = Columns(path, filled, reading, find)
    _take_split(columns)
    columns.given("speaker")
    if not columns.given("audio"):
        take_audio(columns)
    times, sides = named_times(columns), channels(columns)
    if not columns.given("text"):
        take_text(columns)
    has_ends = times.end or times.duration
    times = checked_times(columns, times)
    if "speaker" not in columns.roles:
        take_speaker(columns)
    found = [
        (index, row if isinstance(row, Refused) else _entry(*row, columns, times, sides))
        for index, row in enumerate(rows)
        if isinstance(row, Refused) or split_of(str(columns.cell(row[1], "split"))) in (reading.split, None)
    ]
    if not has_ends:
        require_no_other_times(columns, times.start, [entry for _, entry in found if isinstance(entry, Clip)])
    if cut_at_spaces and reading.split:
        require_no_spoken_number(columns)
    said = [", ".join(f"{role} from {names[0]!r}" for role, names in columns.roles.items())]
    said += [f"times in {unit_of(times.start) or times.unit}"] if times.start else []
    said += ["the audio was found by its name"] if columns.find.by_name else []
    said += [f"not used: {listed(columns.free)}"] if columns.free else []
    reading.notes.append(f"{path} was read as {form}: {'; '.join(said)}.")
    return found


def _take_split(columns: Columns) -> None:
    """A column may say which rows are for training and which are not."""
    reading = columns.reading
    for name in columns.called(_SPLIT_NAMES):
        splits = [split_of(str(row.get(name))) for row in columns.rows]
        if reading.split and reading.split in splits and (others := set(splits) - {reading.split, None}):
            reading.warnings.append(
                f"{columns.path}: {counted(sum(split in others for split in splits), 'row')} that the column {name!r} "
                f"gives to another split than {reading.split} will not be used for it. "
                f"To use them, add {reading.key('ignore_columns')}={name}."
            )
            columns.take("split", [name])
            return


def _entry(place: str, row: Fields, columns: Columns, times: Times, sides: dict[str, int]) -> Entry:
    audio, text, speaker = (columns.cell(row, role) for role in ("audio", "text", "speaker"))
    if type(audio) not in (str, int) or audio == "":
        return Refused(place, f"names no audio file ({columns.roles['audio'][0]})")
    if isinstance(text, bool | list | dict | bytes):
        return Refused(place, "has a text that is not a string")
    if _SURROGATE.search(f"{audio}{text}{speaker}"):
        return Refused(place, "holds half of a surrogate pair")
    try:
        path, (start, end) = columns.find(str(audio)), times.span(row, lambda: columns.header(row))
    except ValueError as error:
        return Refused(place, str(error))
    loose_end = start == 0 and end is not None and not times.end
    return Clip(
        path, str(text).strip(), start, end, loose_end, sides.get(str(row.get("channel"))), speaker=str(speaker)
    )
