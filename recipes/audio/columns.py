"""Which columns of an index hold the audio, the transcript and the speaker."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from resilient import InputError

from .decode import Header, read_header
from .messages import listed
from .paths import AudioFinder, has_audio_suffix
from .reading import Ambiguous, Reading
from .text import fold

Fields = dict[str, Any]

MAX_COLUMNS = 500
# In order of preference, and without underscores.
AUDIO_NAMES = (
    *("audiofilepath", "audiofile", "audiopath", "path", "filename", "audio", "wav", "file"),
    *("filepath", "wavpath", "wavfile", "wavfilename", "audiofilename"),
)
_NORMALISED_NAMES = ("normalizedtext", "normalizedtranscription", "textnormalized")
TEXT_NAMES = (*_NORMALISED_NAMES, "text", "sentence", "transcript", "transcription")
_LIKELY_TEXT_NAMES = ("wrd", "words", "word", "label", "txt", "utterance", "phrase", "prompt", "caption", "content")
_SPEAKER_NAMES = ("speaker", "speakerid", "speakername", "spk", "spkid", "clientid", "voice")
# A column with one of these words in its name holds neither a transcript nor a segment's time.
_OTHER_WORDS = re.compile(
    "id|idx|index|key|no|num|number|count|size|speaker|spk|votes|age|gender|sex|accents?|emotion|lang|language|locale|"
    "rate|sr|channels?|score|confidence|wer|cer|snr|split|date|year|take|session|chapter|duration|length|"
    "translation|notes?|comments?|description|title|source|license|phonemes|phones"
)
_PROSE = re.compile("[ \u0e00-\uffff]")  # a space, or one of the scripts that may be written without
_SAMPLED_ROWS = 20


class Columns:
    """The rows of one index, and the columns that have not been given a role yet. Unnamed columns count from "1"."""

    def __init__(self, path: Path, rows: Sequence[Fields], reading: Reading, find: AudioFinder | None = None) -> None:
        self.path, self.rows, self.reading = path, rows, reading
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"{path} has {len(self.names):,} columns, and the limit is {MAX_COLUMNS}")
        self.unnamed = all(map(str.isdigit, self.names))
        # For each column, evenly spaced cells that are filled.
        filled = {name: [row[name] for row in rows if is_filled(row.get(name))] for name in self.names}
        self.values = {name: [str(cell).strip() for cell in spaced(cells, 200)] for name, cells in filled.items()}
        ignored = [self._look_up(name) for name in reading.named("ignore_columns")]
        self.free = [name for name in self.names if filled[name] and name not in ignored]
        self.roles: dict[str, list[str]] = {}
        self.find = find or reading.finder(path, [cell for cells in self.values.values() for cell in spaced(cells, 3)])
        self._header = functools.cache(read_header)

    def cell(self, row: Fields, role: str) -> Any:
        """That of the role's first column which the row fills."""
        for name in self.roles.get(role, ()):
            if is_filled(cell := row.get(name)):
                return cell
        return ""

    def header(self, row: Fields) -> Header | None:
        return next(map(self._header, self.find.matches(str(self.cell(row, "audio")))), None)

    def mostly(self, name: str, test: Callable[[str], Any]) -> bool:
        return 2 * sum(bool(test(value)) for value in self.values[name]) > len(self.values[name])

    def varies(self, name: str) -> bool:
        return 2 * len(set(self.values[name])) > len(self.values[name])

    def called(self, wanted: Sequence[str]) -> list[str]:
        return [name for usual in wanted for name in self.free if squeezed(name) == usual]

    def unknown(self) -> list[str]:
        """The free columns of plain cells whose names do not say that they are of no account."""
        plain = (name for name in self.free if not isinstance(self.rows[0].get(name), list | dict))
        return [name for name in plain if not any(map(_OTHER_WORDS.fullmatch, name.split("_")))]

    def given(self, role: str) -> list[str]:
        """Takes the column, if any, that the user named for the role. Of a list, it is the first that is here."""
        wanted = self.reading.named(f"{role}_column")
        found = list(filter(None, map(self._look_up, wanted)))
        if wanted and not found:
            key = self.reading.key(f"{role}_column")
            raise InputError(
                f"{self.path} has no column {listed(wanted)} for {key}. Its columns are {listed(self.names)}."
            )
        return self.take(role, found[:1])

    def take(self, role: str, names: list[str]) -> list[str]:
        self.free = [name for name in self.free if name not in names]
        if names:
            self.roles[role] = names
        return names

    def require_one(self, role: str, names: Sequence[str], meaning: Callable[[str], object] = str) -> None:
        """Several columns are one reading if they mean the same in each row."""
        for row in spaced(self.rows) if len(names) > 1 else ():
            if len({meaning(str(row[name])) for name in names if is_filled(row.get(name))}) > 1:
                self.ask(role, f"each of {listed(names)} may be the {role}", Ambiguous)

    def ask(self, role: str, problem: str, kind: type[InputError] = InputError) -> NoReturn:
        raise kind(
            f"{self.path}: {problem}. Its columns are {self.shown(self.names)}. "
            f"Name the right one with {self.reading.key(f'{role}_column')}=NAME."
        )

    def shown(self, names: Sequence[str]) -> str:
        """Each name with a cell, by which the user knows an unnamed column."""
        shown = [repr(name) + "".join(f" (such as {v[:30]!r})" for v in self.values[name][:1]) for name in names[:12]]
        return ", ".join(shown) + (", ..." if len(names) > len(shown) else "")

    def _look_up(self, wanted: str) -> str | None:
        by_position = {str(position): name for position, name in enumerate(self.names, 1)}
        return (by_position | {squeezed(name): name for name in self.names}).get(squeezed(wanted))


def is_filled(value: Any) -> bool:
    return value is not None and value != ""


def is_number(cell: str) -> bool:
    """Times such as 1:02.5 count too."""
    return re.fullmatch(r"[-+]?[.,]?\d[\d.,:]*(e[-+]?\d+)?\s?(m?s)?", cell, re.IGNORECASE) is not None


def squeezed(name: str) -> str:
    return name.replace("_", "")


def spaced(items: Sequence[Any], count: int = _SAMPLED_ROWS) -> Sequence[Any]:
    return items[:: max(1, -(-len(items) // count))]


def take_audio(columns: Columns) -> None:
    usual = columns.called(AUDIO_NAMES)
    others = [name for name in columns.free if squeezed(name) not in TEXT_NAMES]
    suffixed = [name for name in others if columns.mostly(name, has_audio_suffix)]
    for candidates in (columns.called(["1"]) + usual, suffixed, others):
        if found := [name for name in candidates if columns.find.finds_any(spaced(columns.values[name]))]:
            # Data sets often have a recording's path beside a copy of it.
            columns.require_one("audio", found, lambda cell: tuple(map(_beginning, columns.find.matches(cell))))
            columns.take("audio", found + [name for name in usual if name not in found])
            return
    # No file is there, and each is reported as missing.
    if not columns.take("audio", usual or suffixed[:1] or columns.called(["id", "1"])):
        columns.ask("audio", "no column names audio files")


def take_text(columns: Columns) -> None:
    chosen = columns.called(TEXT_NAMES)
    rivals = columns.called(_NORMALISED_NAMES) or chosen
    is_empty = not columns.reading.named("ignore_columns") and any(squeezed(n) in TEXT_NAMES for n in columns.names)
    if not chosen and not is_empty:
        chosen = rivals = _unnamed_texts(columns) if columns.unnamed else _named_texts(columns)
        if columns.unnamed and len(chosen) == 2 and _normalises(columns, *chosen):
            chosen, rivals = chosen[::-1], []
        if not chosen and columns.free and columns.reading.split:
            columns.ask("text", "it is not clear which column holds the transcripts")
    if columns.reading.split:
        columns.require_one("text", rivals, fold)
    columns.take("text", chosen if columns.reading.split or len(rivals) < 2 else columns.called(TEXT_NAMES))


def take_speaker(columns: Columns) -> None:
    """A list without a header has its speakers in the only column that is left, unless that measures the clips."""
    left = columns.free if columns.unnamed and len(columns.free) == 1 else []
    labels = [name for name in left if not (columns.varies(name) and columns.mostly(name, re.compile(r"\W*\d").match))]
    columns.take("speaker", columns.called(_SPEAKER_NAMES)[:1] or labels)


def _named_texts(columns: Columns) -> list[str]:
    """Columns of sentences may be transcripts. So may single words, under a name that says so, if nothing else can."""
    worded = [name for name in columns.unknown() if not columns.mostly(name, is_number)]
    likely = [name for name in worded or columns.unknown() if squeezed(name) in _LIKELY_TEXT_NAMES]
    spaced_out = [name for name in columns.free if columns.mostly(name, lambda cell: " " in cell)]
    if set(spaced_out) & set(worded):
        return [name for name in worded if name in likely + spaced_out]
    return [] if spaced_out or len(worded) > 1 else likely


def _unnamed_texts(columns: Columns) -> list[str]:
    """Words are likelier than numbers and ids, and sentences likelier than labels."""
    names = [name for name in columns.free if not columns.mostly(name, is_number)]
    names = names or [name for name in columns.free if columns.mostly(name, str.isdigit)]
    names = [name for name in names if not columns.mostly(name, _is_id)] or names
    prose = [name for name in names if columns.varies(name) and columns.mostly(name, _PROSE.search)]
    cells = {cell for name in prose for cell in columns.values[name]}
    return [name for name in names if not prose or any(" " in cell or cell in cells for cell in columns.values[name])]


def _normalises(columns: Columns, raw: str, normalised: str) -> bool:
    """Whether the second column spells out the first, as in LJSpeech. In its very form, one row may differ."""
    pairs = spaced([(row[raw], row[normalised]) for row in columns.rows if row.get(raw) and row.get(normalised)])
    alike = sum(
        difflib.SequenceMatcher(None, fold(a[:150]), fold(b[:150])).ratio() > 0.6
        or (any(map(str.isdigit, a)) and len(b) > len(a))
        for a, b in pairs
    )
    is_ljspeech = len(columns.names) == 3 and not columns.mostly("1", has_audio_suffix)
    return len(pairs) - alike <= max(alike, is_ljspeech)


def _beginning(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(1 << 18)


def _is_id(cell: str) -> bool:
    return cell.isascii() and " " not in cell and re.search(r"[\d_/]", cell) is not None
