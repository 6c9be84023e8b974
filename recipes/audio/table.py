"""Tables and lists, with a header as in Common Voice, or without one as in LJSpeech."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from resilient import InputError

from ..files.tables import WORKBOOK_SUFFIXES, csv_rows, read_sheets
from ..files.text import Text
from .clip import Entry, Refused
from .columns import AUDIO_NAMES, TEXT_NAMES, is_number, squeezed
from .paths import has_audio_suffix
from .reading import Ambiguous, Reading, field_name
from .rows import Row, read_rows

Cells = list[tuple[int, list[str]]]  # for each row, the number of its line and its cells
Test = Callable[[str], object]

_DELIMITERS = {"|": "vertical bars", "\t": "tabs", ";": "semicolons", ",": "commas", " ": "spaces"}
_HEAD_ROWS, _HEAD_CELLS = 50, 12
_TIME = r"\d+[.:][\d.:]+"
_STM = re.compile(
    r"\s*(?P<audio>\S+)\s+(?P<channel>\S+)\s+(?P<speaker>\S+)\s+(?P<start>[\d.,]+)\s+(?P<end>[\d.,]+)"
    r"(\s+<(\w{,2}|[^<>\s,]*,[^<>\s]*)>)?(\s+(?P<text>.*))?"
)


def read_table(path: Path, reading: Reading) -> list[Entry]:
    """Tries each delimiter, or each sheet, for the one under which the rows name audio."""
    text = None if path.suffix.lower() in WORKBOOK_SUFFIXES else reading.text(path)
    if text is None:
        tables = {f"the sheet {name!r}": rows for name, rows in read_sheets(path).items()}
    elif head := "\n".join(line for _, line in islice(text.lines(), _HEAD_ROWS)):
        tables = {delimiter: split(replace(text, content=head), delimiter) for delimiter in _DELIMITERS}
    else:
        raise InputError(f"{path} is empty")
    cells = [cell for rows in tables.values() for _, row in rows[:9] for cell in row[:3]]
    find = reading.finder(path, cells, audio_folders=True)
    exists = functools.cache(find.matches)
    scores = {key: _score(rows[:_HEAD_ROWS], key, exists, reading) for key, rows in tables.items()}
    if not (sensible := [key for key in scores if any(scores[key][:3]) or (key == "|" and _is_split(tables[key]))]):
        raise InputError(
            f"{path} is not a corpus index: expected JSON lines, lines of id|text, or a table with a column that names "
            f"audio files. If it has one, name the columns with {reading.key('audio_column')}=NAME and "
            f"{reading.key('text_column')}=NAME."
        )
    best = max(sensible, key=scores.__getitem__)
    if text is None and len(sensible) > 1:
        raise Ambiguous(f"{path}: {' and '.join(sensible[:8])} list audio. Save the right one as CSV.")
    rows = tables[best] if text is None else split(text, best, exists)
    form = best if text is None else f"{text.encoding} text with {_DELIMITERS[best]}"
    header = _header(rows[:_HEAD_ROWS], exists, reading)
    form += ", without a header" if header is None else f", under the header in line {rows[header][0]}"
    named = _named(path, rows, header, 3 if best in "|\t" else 2)
    return [entry for _, entry in read_rows(path, list(named), reading, form, find, cut_at_spaces=best == " ")]


def read_stm(path: Path, reading: Reading) -> list[Entry]:
    """NIST's lines of `recording channel speaker start end <labels> text`."""
    rows: list[Row] = []
    for number, line in reading.text(path).lines():
        if line.lstrip().startswith(";;") or "ignore_time_segment_in_scoring" in line.lower():
            continue
        if match := _STM.fullmatch(line):
            side = {"1": "A", "2": "B"}.get(match["channel"], match["channel"])
            rows.append((f"{path}:{number}", match.groupdict() | {"channel": side}))
        else:
            rows.append(Refused(f"{path}:{number}", "is not of the form 'recording channel speaker start end text'"))
    return [entry for _, entry in read_rows(path, rows, reading, "STM")]


def split(text: Text, delimiter: str, names_audio: Test = has_audio_suffix) -> Cells:
    """The rows of a text. A row of no cells is a line with a quoted cell that does not end.

    LJSpeech and Common Voice do not quote, and their texts hold bare quotation marks. A spreadsheet that saves
    the same file does, so with bars and tabs, quoting counts only where the file shows it.
    """
    if delimiter == " ":
        return _split_at_spaces(text)
    if '"' not in text.content:
        return list(csv_rows(text, delimiter))
    quoted: Cells = []
    with contextlib.suppress(InputError):  # A mark that nothing closes makes a cell of the rest of the file.
        quoted = [] if text.content.count('"') % 2 else list(csv_rows(text, delimiter))
    inside = (line for _, row in quoted for cell in row for line in cell.split("\n")[1:] if delimiter in line)
    is_sound = quoted and not any(delimiter in "|\t" or any(map(names_audio, line.split(delimiter))) for line in inside)
    if delimiter in ",;":
        lines = (row for number, line in text.lines() for row in _split_line(text, number, line, delimiter))
        return quoted if is_sound else list(lines)
    plain = list(csv_rows(text, delimiter, quoted=False))
    has_bare_marks = re.search(rf'[^"\s{delimiter}] *"[^"\n{delimiter}]', text.content)
    hides_delimiter = any(delimiter in cell or "\n" in cell for _, row in quoted for cell in row)
    shows_quoting = hides_delimiter or re.search(r'(?m)^"|""', text.content)
    if is_sound and shows_quoting and not has_bare_marks:
        return quoted
    doubled = re.compile(r'"[^"]*(""[^"]*)+"')
    return [(n, [c[1:-1].replace('""', '"') if doubled.fullmatch(c) else c for c in row]) for n, row in plain]


def _split_line(text: Text, number: int, line: str, delimiter: str) -> Cells:
    rows = csv_rows(replace(text, content=line + "\n-"), delimiter)
    return [(number, [] if "\n" in row[-1] else row) for first, row in rows if first == 1]


def _split_at_spaces(text: Text) -> Cells:
    """Lines of `audio text`. Words up to a time, and cells after a tab, are columns if most lines have them."""
    lines = [(number, line.strip()) for number, line in text.lines()]
    leading = re.compile(rf"\S+(?:(?:\s+\S+){{,4}}\s+{_TIME}(?=\s))?")
    ends = Counter(len(leading.match(line)[0].split()) for _, line in lines)  # type: ignore[index]
    words = max((count for count in ends if sum(ends[n] for n in ends if n >= count) > 0.9 * len(lines)), default=1)
    rows = [(number, line.split(maxsplit=words)) for number, line in lines]
    if sum("\t" in row[-1] for _, row in rows) > 0.9 * len(rows):
        return [(number, [*row[:-1], *map(str.strip, row[-1].split("\t"))]) for number, row in rows]
    return rows


def _score(head: Cells, delimiter: str, exists: Test, reading: Reading) -> tuple[int, ...]:
    """A usual header counts most, then the rows that name audio, and then how early in the row they do."""
    # Any word may happen to name a recording, so after a space only the first counts.
    rows = [row[: 1 if delimiter == " " else _HEAD_CELLS] for _, row in head]
    found, suffixed = (sum(any(map(test, row)) for row in rows) for test in (exists, has_audio_suffix))
    first = sum(bool(exists(cell)) or has_audio_suffix(cell) for row in rows for cell in row[:1] if " " not in cell)
    has_header = delimiter != " " and any(_is_usual_header(row, reading) for _, row in head)
    return has_header, found, suffixed, first, _is_split(head)


def _is_split(rows: Cells) -> bool:
    return 2 * sum(len(row) > 1 for _, row in rows) >= len(rows) > 0


def _is_usual_header(row: list[str], reading: Reading) -> bool:
    audio, text = (_words(reading.named(f"{role}_column")) for role in ("audio", "text"))
    return bool(_words(row) & {"id", *AUDIO_NAMES, *audio} and _words(row) & {*TEXT_NAMES, *text})


def _header(head: Cells, exists: Test, reading: Reading) -> int | None:
    """The row of usual names or, above the first that names audio, one that is neither a title nor a clip."""
    rows = [_trimmed(row) for _, row in head]
    clips = (
        i for test in (exists, has_audio_suffix) for i, row in enumerate(rows) if any(map(test, row[:_HEAD_CELLS]))
    )
    first = next(clips, 0)

    def is_header(row: list[str]) -> bool:
        if sum(map(bool, row)) < 2 or any(map(_is_data, row)) or row[0].startswith("#"):
            return False
        is_unlike_clip = len(row) == len(rows[first]) and any(map(_is_data, rows[first]))
        return is_unlike_clip or bool(_words(row) & {"id", *AUDIO_NAMES, *TEXT_NAMES})

    usual = [index for index, row in enumerate(rows) if _is_usual_header(row, reading)]
    return next(iter(usual or [index for index in reversed(range(first)) if is_header(rows[index])]), None)


def _named(path: Path, rows: Cells, header: int | None, least_width: int) -> Iterator[Row]:
    """Without a header, a row may have as many cells as most do, or `least_width`."""
    if header is None:
        rows = [(number, row) for number, row in rows if not "".join(row[:1]).lower().startswith(("#", "sep="))]
        widths = Counter(len(_trimmed(row)) for _, row in rows)
        width = max(sorted(widths.keys() - {0, 1}), key=widths.__getitem__, default=2)
        names = [str(number + 1) for number in range(max(width, least_width))]
    else:  # Joined files repeat the header.
        names, rows = _names(path, *rows[header]), [row for row in rows[header:] if row[1] != rows[header][1]]
    least = 2 if header is None and _is_split(rows) else 1
    for number, row in rows:
        if len(row) < least or any(row[len(names) :]):
            problem = "has other columns than most lines" if row else "has a quoted cell that does not end"
            yield Refused(f"{path}:{number}", problem)
        else:
            yield f"{path}:{number}", dict(zip(names, row + [""] * len(names)))


def _names(path: Path, number: int, header: list[str]) -> list[str]:
    names = [field_name(cell) for cell in _trimmed(header)]
    usual = Counter(name for name in map(squeezed, names) if name in AUDIO_NAMES + TEXT_NAMES)
    if repeated := [name for name, count in usual.items() if count > 1]:
        raise InputError(f"{path}:{number} names the column {repeated[0]!r} twice")
    if names[0] in ("", "unnamed_0"):  # as pandas writes its index
        names[0] = "index"
    firsts = {name: i for i, name in reversed(list(enumerate(names)))}
    return [name if name and firsts[name] == i else f"column_{i + 1}" for i, name in enumerate(names)]


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((index + 1 for index, cell in enumerate(row) if cell), default=0)]


def _is_data(cell: str) -> bool:
    return has_audio_suffix(cell) or is_number(cell)


def _words(cells: Sequence[str]) -> set[str]:
    return {squeezed(field_name(cell)) for cell in cells if not cell.isdigit()}
