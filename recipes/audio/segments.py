"""Which part of its recording a row means: the columns of times, their unit, and the channel."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import soundfile

from resilient import InputError

from .clip import Clip
from .columns import Columns, Fields, is_filled, is_number, spaced
from .messages import listed

_ROLES = {
    "start": "(t|time)?(start|begin|beginning|beg|onset)(time|s|ms|sec)?|from|[tx]min|offset",
    "end": "(t|time)?(end|stop|finish)(time|s|ms|sec)?|to|until|[tx]max",
    "duration": "(duration|dur|length|len)(s|ms|sec)?",
}
_UNITS = {
    "ms": r"m(illi)?s(ecs?|econds?)?|millis|(start|end|duration)ms",
    "samples": "samples?",
    "minutes": "mins|minutes?",
    "s": "s|secs?|seconds?",
}
_FILLERS = re.compile("segment|seg|clip|utt|utterance|sentence|speech|audio|wav|time|timestamp|ts|t|at|in|pos")
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_SECONDS_IN = {"ms": 0.001, "minutes": 60}
_TOLERANCE_SECONDS = 0.1


class _Header(NamedTuple):
    seconds: float
    rate: int
    channels: int


def parse_seconds(written: str, unit: float = 1.0) -> float:
    """Reads 62.5, 62,5, 1:02.5, 0:01:02,500, 62.5s or 62500ms. A bare number counts in `unit` seconds."""
    written = written.strip().lower()
    if unit < 1 and re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+", written):  # Nobody splits a millisecond so finely.
        written = re.sub(r"\D", "", written)
    written = written.replace(",", ".")
    if clock := re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9}):(\d\d?(?:\.\d*)?)", written):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    if written.endswith("s"):
        written, unit = (written[:-2], 0.001) if written.endswith("ms") else (written[:-1], 1.0)
    seconds = float(written) if unit == 1 else round(float(written) * unit, 9)
    if not (math.isfinite(seconds) and seconds >= 0):
        raise ValueError(written)
    return seconds


class Segments:
    """Owns the columns of times and channels, and the headers of the recordings that it has looked at."""

    def __init__(self, columns: Columns, audio: Callable[[Fields], str]) -> None:
        """`audio` gives a row's file."""
        self._columns, self._audio, self._key = columns, audio, columns.reading.key
        self._header = functools.cache(_header)
        given = {role: columns.given(role) for role in _ROLES}
        self._start = given["start"] or self._named("start")
        self._end = given["end"] or (None if given["duration"] else self._named("end"))
        # A duration alone is often wrong, and the recording knows better.
        self._duration = given["duration"] or (self._named("duration") if self._start else None)
        self._unit = columns.reading.options.time_unit or "s"
        if self._end and not self._start:
            raise InputError(
                self._question(f"the column {self._end!r} ends a segment, but none starts it", [self._end])
            )
        if self._start:
            self._settle_unit()
        self._channel, self._first_channel = self._channel_column()

    def clip(self, row: Fields, path: str, text: str) -> Clip:
        """Raises ValueError with the reason."""
        start, end, loose_end = self._span(row, path, self._unit)
        return Clip(path, text, start, end, loose_end, self._channel_of(row))

    def check_nothing_is_overlooked(self, clips: list[Clip]) -> None:
        """Refuses rows that run to the end of their recordings while other columns seem to say where they end."""
        columns = self._columns
        if self._start and (self._end or self._duration):
            return
        numeric = [name for name in columns.unknown() if columns.mostly(name, is_number)]
        suspects = [name for name in numeric if self._start or _role(name, strictly=False) in ("start", "end")]
        pairs = list(zip(numeric, numeric[1:]))
        suspects = suspects or next(([a, b] for a, b in pairs if self._could_be_times(a, b, is_end=True)), [])
        # Almost any two small numbers fit as a start and a duration, so that alone stops nothing.
        fitting = suspects or next(([a, b] for a, b in pairs if self._could_be_times(a, b, is_end=False)), [])
        if fitting:
            question = self._question(f"{columns.shown(fitting)} may be times within the recordings", fitting)
            if suspects:
                raise InputError(question)
            columns.reading.warnings.append(question)
        suspects = [name for name in columns.unknown() if any(_has_digit(row.get(name)) for row in columns.rows[:20])]
        texts = defaultdict(set)
        for clip in clips if suspects or self._start else ():
            texts[clip.path, clip.channel].add(clip.text)
        repeated = [path for (path, _), found in texts.items() if len(found) > 1]
        if repeated and 2 * sum(len(found) for found in texts.values() if len(found) > 1) > len(clips):
            problem = f"{repeated[0]} has several transcripts, and no known column says where each ends"
            raise InputError(self._question(problem, suspects or [str(self._start)]))

    def _named(self, role: str) -> str | None:
        columns = self._columns
        names = [name for name in columns.free if _role(name) == role and self._holds_times(name)]
        if len(names) > 1 and not (role == "duration" and self._end):
            columns.ask(role, f"each of {listed(names)} may be the {role} of a segment")
        return columns.take(role, names)[0] if names else None

    def _holds_times(self, name: str) -> bool:
        """A date is no place in a recording, and "from" may hold a language."""
        values = self._columns.values(name)
        dates = any(re.match(r"\d+[-/.]\d+[-/.]\d+", value) for value in values)
        return not dates and (name == "offset" or any(map(_has_digit, values)))

    def _span(self, row: Fields, path: str, unit: str) -> tuple[float, float | None, bool]:
        start = self._time(row, self._start, path, unit)
        if (end := self._time(row, self._end, path, unit)) is not None:
            if start is None:
                raise ValueError(f"has no {self._start}")
            return start, end, False
        if start is None:
            return 0.0, None, False
        duration = self._time(row, self._duration, path, unit)
        return start, start + duration if duration else None, start == 0 and not self._end

    def _time(self, row: Fields, name: str | None, path: str, unit: str) -> float | None:
        if name is None or not is_filled(row.get(name)):
            return None
        unit = _unit(name) or unit
        # A recording that cannot be opened is reported when it is decoded.
        rate = (header.rate if (header := self._header(path)) else 1) if unit == "samples" else 1
        try:
            return parse_seconds(str(row[name]), _SECONDS_IN.get(unit, 1) / rate)
        except ValueError:
            raise ValueError(f"has {name} {row[name]!r}, which is not a time") from None

    def _sampled(self, unit: str) -> list[tuple[Fields, float, float, float]]:
        """Some rows, each with its start, its end and the length of its recording."""
        found = []
        for row in spaced(self._columns.rows):
            try:
                start, end, _ = self._span(row, path := self._audio(row), unit)
            except ValueError:
                continue
            if (start or end) and (header := self._header(path)):
                found.append((row, start, start if end is None else end, header.seconds))
        return found

    def _settle_unit(self) -> None:
        """Bare numbers are seconds, unless a duration or the recordings show otherwise."""
        columns, used = self._columns, [name for name in (self._start, self._end or self._duration) if name]
        if self._end and self._duration and not columns.reading.options.time_unit:
            self._unit = next((unit for unit in ("s", "ms", "samples") if self._matches_durations(unit)), "s")
        sampled = self._sampled(self._unit)
        whole_files = all(abs(end - start - length) < _TOLERANCE_SECONDS for _, start, end, length in sampled)
        if whole_files and any(end > length + 5 * _TOLERANCE_SECONDS for *_, end, length in sampled):
            columns.reading.notes.append(f"{columns.path}: the files are already cut, so their times are not used.")
            columns.roles = {role: name for role, name in columns.roles.items() if role not in _ROLES}
            self._start = self._end = self._duration = None
        elif 2 * sum(end > 10 * length for *_, end, length in sampled) > len(sampled):
            raise InputError(
                f"{columns.path}: the times in {columns.shown(used)} lie far past the ends of the recordings. "
                f"Give their unit with {self._key('time_unit')}=ms, samples or s, "
                f"or leave them out with {self._ignoring(used)}."
            )

    def _matches_durations(self, unit: str) -> bool:
        sampled = self._sampled(unit)
        try:
            durations = [self._time(row, self._duration, self._audio(row), "s") or 0 for row, *_ in sampled]
        except ValueError:
            return False
        errors = [abs(end - start - duration) for (_, start, end, _), duration in zip(sampled, durations)]
        return bool(errors) and max(errors) < _TOLERANCE_SECONDS

    def _could_be_times(self, first: str, second: str, is_end: bool) -> bool:
        """Whether the two columns, as a start and an end or a duration, give segments within the recordings."""
        try:
            rows = [
                (parse_seconds(str(row.get(first))), parse_seconds(str(row.get(second))), header)
                for row in spaced(self._columns.rows)
                if (header := self._header(self._audio(row)))
            ]
        except ValueError:
            return False

        def fit(scale: Callable[[_Header], float]) -> bool:
            spans = [(a * scale(h), (b if is_end else a + b) * scale(h), h.seconds) for a, b, h in rows]
            return all(start + 0.2 < end < length + _TOLERANCE_SECONDS for start, end, length in spans)

        scales: list[Callable[[_Header], float]] = [lambda _: 1, lambda _: 0.001, lambda header: 1 / header.rate]
        return bool(rows) and any(map(fit, scales))

    def _question(self, problem: str, suspects: list[str]) -> str:
        return (
            f"{self._columns.path}: {problem}. Of the columns {listed(self._columns.names)}, name those of the times "
            f"with {self._key('start_column')}=NAME and {self._key('end_column')}=NAME or "
            f"{self._key('duration_column')}=NAME, or use the whole recordings with {self._ignoring(suspects)}."
        )

    def _ignoring(self, names: list[str]) -> str:
        return f"'{self._key('ignore_columns')}=[{','.join(names)}]'"

    def _channel_column(self) -> tuple[str | None, int]:
        """The column, if it picks a side of recordings that have several, and the number of the first."""
        columns = self._columns
        values = {str(row["channel"]).lower() for row in columns.rows if is_filled(row.get("channel"))}
        if "channel" not in columns.free or not all(value in _SIDES or value.isdecimal() for value in values):
            return None, 0
        headers = (self._header(self._audio(row)) for row in spaced(columns.rows))
        if (most := max((header.channels for header in headers if header), default=1)) == 1:
            return None, 0
        numbers = {int(value) for value in values if value.isdecimal()}
        if numbers and 0 not in numbers and not numbers >= {1, most}:
            raise InputError(
                f"{columns.path}: the column 'channel' holds {listed(sorted(values))}, which does not show which "
                f"channel is meant. Write A and B, or mix the channels with {self._ignoring(['channel'])}."
            )
        return columns.take("channel", ["channel"])[0], int(0 not in numbers)

    def _channel_of(self, row: Fields) -> int | None:
        if not self._channel or not is_filled(row.get(self._channel)):
            return None
        value = str(row[self._channel]).lower()
        return _SIDES[value] if value in _SIDES else int(value) - self._first_channel


def _role(name: str, strictly: bool = True) -> str | None:
    """What a name such as `segment_end_ms` stands for. With `strictly`, all its other words must be known."""
    words = [word for word in name.split("_") if not _FILLERS.fullmatch(word)]
    words = [word for word in words if word != "offset"] if any(map(_word_role, set(words) - {"offset"})) else words
    roles = [_word_role(word) for word in words if _word_role(word) or (strictly and not _unit(word))]
    return roles[0] if len(roles) == 1 else None


def _word_role(word: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, word)), None)


@functools.cache
def _unit(name: str) -> str | None:
    words = re.sub(r"(start|begin|end|stop|duration|time)_min$", "minutes", name).split("_")
    return next((unit for unit, pattern in _UNITS.items() if any(re.fullmatch(pattern, word) for word in words)), None)


def _has_digit(value: object) -> bool:
    return re.search(r"\d", str(value)) is not None


def _header(path: str) -> _Header | None:
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        with soundfile.SoundFile(path) as file:
            return _Header(file.frames / file.samplerate, file.samplerate, file.channels)
    except (soundfile.LibsndfileError, OSError, TypeError, ValueError):
        return None
