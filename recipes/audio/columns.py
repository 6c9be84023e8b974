"""Which columns of an index hold the audio and the transcript.

The user's option comes first, then a usual name, then what the cells hold. If that leaves a choice, the user is asked.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from resilient import InputError

from .clip import ANY_AUDIO_SUFFIXES, AudioFinder
from .messages import listed
from .reading import Reading
from .text import fold

Fields = dict[str, Any]

# In order of preference, and without underscores.
AUDIO_NAMES = (
    *("audiofilepath", "audiofile", "audiopath", "path", "filename", "audio", "wav", "file"),
    *("filepath", "wavpath", "wavfile", "wavfilename", "audiofilename"),
)
_NORMALISED_NAMES = ("normalizedtext", "normalizedtranscription", "textnormalized")
TEXT_NAMES = (*_NORMALISED_NAMES, "text", "sentence", "transcript", "transcription")
_LIKELY_TEXT_NAMES = ("wrd", "words", "word", "label", "txt", "utterance", "phrase", "prompt", "caption", "content")
# A column with one of these words in its name holds neither a transcript nor a segment's time.
_OTHER_WORDS = re.compile(
    "id|idx|index|key|no|num|number|count|size|speaker|spk|votes|age|gender|sex|accents?|emotion|lang|language|locale|"
    "rate|sr|channels?|score|confidence|wer|cer|snr|split|date|year|take|session|chapter|duration|length|"
    "translation|notes?|comments?|description|title|source|license|phonemes|phones"
)
_SAMPLED_ROWS = 20
_MOST_COMPARED = 20  # of the unnamed columns that may hold the text, since each is compared with every other


class Columns:
    """The rows of one index, and the columns that have not been given a role yet. Unnamed columns count from "1"."""

    def __init__(self, path: Path, rows: Sequence[Fields], find: AudioFinder, reading: Reading) -> None:
        self.path, self.rows, self.find, self.reading = path, rows, find, reading
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        ignored = [self._look_up(name) for name in reading.named("ignore_columns")]
        filled = {name for row in rows for name, value in row.items() if is_filled(value)}
        self.free = [name for name in self.names if name in filled and name not in ignored]
        self.roles: dict[str, str] = {}

    def values(self, name: str) -> list[str]:
        """Evenly spaced cells that are filled, and that are not lists or objects."""
        cells = [row[name] for row in self.rows if is_filled(row.get(name)) and not isinstance(row[name], list | dict)]
        return [str(cell).strip() for cell in spaced(cells, 10 * _SAMPLED_ROWS)]

    def mostly(self, name: str, test: Callable[[str], Any]) -> bool:
        values = self.values(name)
        return 2 * sum(bool(test(value)) for value in values) > len(values)

    def unknown(self) -> list[str]:
        """The free columns whose names do not say that they are of no account."""
        return [name for name in self.free if not any(map(_OTHER_WORDS.fullmatch, name.split("_")))]

    def given(self, role: str) -> str | None:
        """The column that the user named for the role. Of a list, it is the first that this index has."""
        wanted = self.reading.named(f"{role}_column")
        if not wanted:
            return None
        for name in filter(None, map(self._look_up, wanted)):
            return self.take(role, [name])[0]
        key = self.reading.key(f"{role}_column")
        raise InputError(f"{self.path} has no column {listed(wanted)} for {key}. Its columns are {listed(self.names)}.")

    def take(self, role: str, names: Sequence[str]) -> Sequence[str]:
        taken = set(names)
        self.free = [name for name in self.free if name not in taken]
        if names:
            self.roles[role] = names[0]
        return names

    def ask(self, role: str, problem: str) -> NoReturn:
        raise InputError(
            f"{self.path}: {problem}. Its columns are {self.shown(self.names)}. "
            f"Name the right one with {self.reading.key(f'{role}_column')}=NAME."
        )

    def warn_of_rivals(self, role: str, names: Sequence[str]) -> None:
        self.reading.warnings.append(
            f"{self.path}: the columns {self.shown(names)} differ, and each may be the {role}. {names[0]!r} is used; "
            f"settle it with {self.reading.key(f'{role}_column')}=NAME."
        )

    def shown(self, names: Sequence[str]) -> str:
        """Each name with a cell, by which the user knows an unnamed column."""
        firsts = {name: self.values(name)[:1] for name in names[:12]}
        shown = [f"{name!r} (such as {first[0][:30]!r})" if first else repr(name) for name, first in firsts.items()]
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


def has_audio_suffix(cell: str) -> bool:
    return cell.lower().endswith(ANY_AUDIO_SUFFIXES)


def audio_columns(columns: Columns) -> Sequence[str]:
    """A row's audio is in the first of these that it fills."""
    if given := columns.given("audio"):
        return [given]

    def files(name: str) -> list[str]:
        return list(filter(None, map(columns.find.existing, spaced(columns.values(name)))))

    usual = _among(columns.free, ("1", *AUDIO_NAMES))
    if found := [name for name in usual if files(name)]:
        if _differ(columns, found, columns.find):
            columns.warn_of_rivals("audio", found)
        return columns.take("audio", found + [name for name in usual if name not in found and name != "1"])
    others = [name for name in columns.free if squeezed(name) not in TEXT_NAMES]
    suffixed = [name for name in others if columns.mostly(name, has_audio_suffix)]
    found = [name for name in suffixed if files(name)] or [name for name in others if files(name)]
    if _differ(columns, found, columns.find):
        columns.ask("audio", f"the columns {listed(found)} all name audio files")
    # Where no file is there, each is reported as missing.
    chosen = found or [name for name in usual if name != "1"] or suffixed[:1] or _among(columns.free, ("id", "1"))
    return columns.take("audio", chosen or columns.ask("audio", "no column names audio files"))


def text_columns(columns: Columns, first_audio: str) -> Sequence[str]:
    """A row's transcript is in the first of these that it fills."""
    if given := columns.given("text"):
        return [given]
    if usual := _among(columns.free, TEXT_NAMES):
        rivals = [name for name in usual if squeezed(name) in _NORMALISED_NAMES] or usual
        if columns.reading.split and _differ(columns, rivals, fold):
            columns.warn_of_rivals("text", rivals)
        return columns.take("text", usual)
    if _among(columns.names, TEXT_NAMES) and not columns.reading.named("ignore_columns"):
        return []  # The column is there, and is empty.
    candidates = [name for name in columns.unknown() if columns.values(name)]
    worded = [name for name in candidates if not columns.mostly(name, is_number)]
    if all(name.isdigit() for name in columns.names):
        chosen = _unnamed_text(columns, worded, first_audio) if worded else _whole_numbers(columns, candidates)[:1]
    else:
        sentences = [name for name in worded if columns.mostly(name, _has_space)]
        likely = _among(worded or candidates, _LIKELY_TEXT_NAMES)
        fitting = list(dict.fromkeys([*likely, *sentences]))
        in_doubt = len(worded) > 1 or any(columns.mostly(name, _has_space) for name in columns.free)
        chosen = fitting if len(fitting) == 1 and (sentences or not in_doubt) else []
    if not chosen and columns.free and columns.reading.split:
        columns.ask("text", "it is not clear which column holds the transcripts")
    return columns.take("text", chosen)


def _unnamed_text(columns: Columns, worded: list[str], audio: str) -> list[str]:
    """File lists put speakers and other labels beside the text, and LJSpeech puts the normalised text after it."""
    worded = [name for name in worded if not columns.mostly(name, _is_id)] or worded
    if len(worded) > _MOST_COMPARED:
        return []
    texts = [name for name in worded if not any(_labels(columns, name, other) for other in worded if other != name)]
    if len(texts) != 2:
        return texts if len(texts) == 1 else []
    pairs = [(row[texts[0]], row[texts[1]]) for row in columns.rows if row.get(texts[0]) and row.get(texts[1])]
    alike = [_normalises(*pair) for pair in spaced(pairs)]
    if alike.count(False) > max(1, alike.count(True)):
        if columns.names != ["1", "2", "3"] or columns.mostly(audio, has_audio_suffix):
            return []
        columns.warn_of_rivals("text", texts[::-1])  # It has LJSpeech's form, which says that the third is the text.
    return texts[::-1]


def _labels(columns: Columns, name: str, text: str) -> bool:
    """Whether the column `name` holds labels, such as speakers, of the texts in the column `text`."""
    labels, texts = set(columns.values(name)), set(columns.values(text))
    if any(map(_has_space, labels)) or labels & texts:
        return False
    varied = 2 * len(texts) > len(columns.values(text))
    if 2 * len(labels) <= len(texts) and (varied or int(name) > int(text)):
        return True
    return varied and all(label.isascii() for label in labels) and columns.mostly(text, _has_space)


def _normalises(raw: str, normalised: str) -> bool:
    similarity = difflib.SequenceMatcher(None, fold(raw[:150]), fold(normalised[:150])).ratio()
    return similarity > 0.6 or (any(map(str.isdigit, raw)) and len(normalised) > len(raw))


def _whole_numbers(columns: Columns, names: list[str]) -> list[str]:
    return [name for name in names if columns.mostly(name, str.isdigit)]


def _among(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    return [name for usual in wanted for name in names if squeezed(name) == usual]


def _differ(columns: Columns, names: Sequence[str], meaning: Callable[[str], str]) -> bool:
    rows = spaced(columns.rows) if len(names) > 1 else []
    return any(len({meaning(str(row[name])) for name in names if is_filled(row.get(name))}) > 1 for row in rows)


def _has_space(cell: str) -> bool:
    return " " in cell


def _is_id(cell: str) -> bool:
    return cell.isascii() and " " not in cell and re.search(r"[\d_/]", cell) is not None
