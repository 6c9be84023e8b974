"""Which part of its recording a row means: the columns of times, their unit, and the channel."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .clip import Clip
from .columns import Columns, Fields, is_filled, is_number, spaced
from .decode import MAX_OVERSHOOT_SECONDS, Header
from .messages import listed
from .reading import Ambiguous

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
_TRIED_UNITS = ("s", "ms", "samples")
_DIGIT, _DATE = re.compile(r"\d"), re.compile(r"\d+[-/.]\d+[-/.]\d+")


class _Span(NamedTuple):
    end: float
    seconds: float
    recording: float  # its length


class Times(NamedTuple):
    """One reading of the columns. The default one takes whole recordings."""

    start: str = ""
    end: str = ""
    duration: str = ""
    unit: str = "s"

    def span(self, row: Fields, header: Callable[[], Header | None]) -> tuple[float, float | None]:
        """Raises ValueError with the reason. `header` opens the row's recording."""
        start, end = self._seconds(row, self.start, header), self._seconds(row, self.end, header)
        if end is not None:
            if start is None and self.start in row:
                raise ValueError(f"has no {self.start}")
            return start or 0.0, end
        duration = self._seconds(row, self.duration, header)
        # Writers leave out a start of 0, also where the clip is the whole file.
        if start is None and duration and not ((whole := header()) and duration < whole.seconds - _TOLERANCE_SECONDS):
            return 0.0, None
        return start or 0.0, (start or 0.0) + duration if duration else None

    def _seconds(self, row: Fields, name: str, header: Callable[[], Header | None]) -> float | None:
        if not name or not is_filled(row.get(name)):
            return None
        unit = unit_of(name) or self.unit
        rate = found.rate if unit == "samples" and (found := header()) else 1
        try:
            return parse_seconds(str(row[name]), _SECONDS_IN.get(unit, 1) / rate)
        except ValueError:
            raise ValueError(f"has {name} {row[name]!r}, which is not a time") from None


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


def named_times(columns: Columns) -> Times:
    """Takes the columns that options or their own names give to the times."""

    def named(role: str) -> str:
        """A date is no place in a recording, and "from" may hold a language."""
        names = [name for name in columns.free if _role(name) == role and not columns.mostly(name, _DATE.match)]
        names = [name for name in names if name == "offset" or columns.mostly(name, _DIGIT.search)]
        columns.require_one(role, [] if role == "duration" and end else names)
        return "".join(columns.take(role, names)[:1])

    start, end, duration = ("".join(columns.given(role)) for role in _ROLES)
    start, end = start or named("start"), end or ("" if duration else named("end"))
    if end and not start:
        raise Ambiguous(_question(columns, f"the column {end!r} ends a segment, but none starts it", [end]))
    # A duration alone is often wrong, and the recording knows better.
    return Times(start, end, duration or (start and named("duration")), columns.reading.options.time_unit or "s")


def checked_times(columns: Columns, times: Times) -> Times:
    """The times must lie within the recordings, unless each of those is as long as its segment."""
    spans = _spans(columns, times)
    are_cut = _have_lengths(spans, [span.recording for span in spans])
    if are_cut and any(span.end > span.recording + MAX_OVERSHOOT_SECONDS for span in spans):
        columns.reading.notes.append(f"{columns.path}: the files are already cut, so their times are not used.")
        return Times()
    if 2 * sum(span.end > 10 * span.recording for span in spans) <= len(spans):
        return times
    if times.end and times.duration:  # A duration in seconds shows the unit of the others, as in SpeechBrain's lists.
        stated = [span.seconds for span in _spans(columns, Times(times.start, duration=times.duration))]
        for reading in (times._replace(unit=unit) for unit in ("ms", "samples")):
            if _have_lengths(_spans(columns, reading), stated):
                return reading
    used = list(filter(None, (times.start, times.end or times.duration)))
    raise Ambiguous(
        f"{columns.path}: the times in {columns.shown(used)} lie far past the ends of the recordings. Give their unit "
        f"with {columns.reading.key('time_unit')}=ms, samples or s, or leave them out with {_ignoring(columns, used)}."
    )


def require_no_other_times(columns: Columns, start: str, clips: Sequence[Clip]) -> None:
    """The clips run to the ends of their recordings. That must be sensible, and no columns of numbers may be so too."""
    suspects = [name for name in columns.unknown() if columns.mostly(name, _DIGIT.search)]
    numeric = [name for name in suspects if columns.mostly(name, is_number)]
    counts = Counter(recording for recording, _ in {((clip.path, clip.channel), clip.text) for clip in clips})
    if (suspects or start) and 2 * sum(count for count in counts.values() if count > 1) > len(clips):
        problem = f"{counts.most_common(1)[0][0][0]} has several transcripts, and no known column says where each ends"
        raise Ambiguous(_question(columns, problem, suspects or [start]))
    hinted = [name for name in numeric if start or _role(name, strictly=False) in ("start", "end")]
    pairs = [(a, b, unit) for a, b in zip(numeric, numeric[1:]) for unit in _TRIED_UNITS]
    ends = [[a, b] for a, b, unit in pairs if _fit(_spans(columns, Times(a, end=b, unit=unit)))]
    durations = [[a, b] for a, b, unit in pairs if _fit(_spans(columns, Times(a, duration=b, unit=unit)))]
    if names := next(filter(None, [hinted, *ends, *durations]), None):
        question = _question(columns, f"{columns.shown(names)} may be times within the recordings", names)
        if hinted or ends:
            raise Ambiguous(question)
        columns.reading.warnings.append(question)  # Almost any two small numbers fit as a start and a duration.


def require_no_spoken_number(columns: Columns) -> None:
    """Between spaces, a number before the transcript may be its first word, unless it is the recording's length."""
    before = {str(int(name) - 1) for name in columns.roles.get("text", ()) if name.isdigit()}
    guessed = [] if columns.reading.named("speaker_column") else columns.roles.get("speaker", [])
    for name in (name for name in columns.free + guessed if name in before and columns.mostly(name, is_number)):
        readings = (_spans(columns, Times(end=name, unit=unit)) for unit in _TRIED_UNITS)
        if not any(_have_lengths(spans, [span.recording for span in spans]) for spans in readings):
            raise Ambiguous(
                f"{columns.path}: {columns.shown([name])} may be a column, or the first word of each transcript. "
                f"Leave it out with {_ignoring(columns, [name])}, or put a tab before the transcripts."
            )


def channels(columns: Columns) -> dict[str, int]:
    """The side that each cell of a column named `channel` picks, if recordings have several."""
    cells = {str(row["channel"]) for row in columns.rows if is_filled(row.get("channel"))}
    if "channel" not in columns.free or not all(cell.lower() in _SIDES or cell.isdecimal() for cell in cells):
        return {}
    most = max((header.channels for header in map(columns.header, spaced(columns.rows)) if header), default=1)
    if most == 1:
        return {}
    numbers = {int(cell) for cell in cells if cell.isdecimal()}
    if numbers and 0 not in numbers and not numbers >= {1, most}:
        raise Ambiguous(
            f"{columns.path}: the column 'channel' holds {listed(sorted(cells))}, which does not show which "
            f"channel is meant. Write A and B, or mix the channels with {_ignoring(columns, ['channel'])}."
        )
    columns.take("channel", ["channel"])
    return {cell: int(cell) - (0 not in numbers) if cell.isdecimal() else _SIDES[cell.lower()] for cell in cells}


def _spans(columns: Columns, times: Times) -> list[_Span]:
    """What a reading makes of some rows."""
    found = []
    for row in spaced(columns.rows):
        with contextlib.suppress(ValueError):
            start, end = times.span(row, functools.partial(columns.header, row))
            if (start or end) and (header := columns.header(row)):
                found.append(_Span(end or start, (end or start) - start, header.seconds))
    return found


def _fit(spans: Sequence[_Span]) -> bool:
    return bool(spans) and all(span.seconds > 0.2 and span.end < span.recording + _TOLERANCE_SECONDS for span in spans)


def _have_lengths(spans: Sequence[_Span], lengths: Sequence[float]) -> bool:
    return bool(spans and lengths) and all(abs(s.seconds - n) < _TOLERANCE_SECONDS for s, n in zip(spans, lengths))


def _question(columns: Columns, problem: str, suspects: list[str]) -> str:
    key = columns.reading.key
    return (
        f"{columns.path}: {problem}. Of the columns {listed(columns.names)}, name those of the times "
        f"with {key('start_column')}=NAME and {key('end_column')}=NAME or {key('duration_column')}=NAME, "
        f"or use the whole recordings with {_ignoring(columns, suspects)}."
    )


def _ignoring(columns: Columns, names: list[str]) -> str:
    return f"'{columns.reading.key('ignore_columns')}=[{','.join(names)}]'"


def _role(name: str, strictly: bool = True) -> str | None:
    """What a name such as `segment_end_ms` stands for. With `strictly`, all its other words must be known."""
    words = [word for word in name.split("_") if not _FILLERS.fullmatch(word)]
    words = [word for word in words if word != "offset"] if any(map(_word_role, set(words) - {"offset"})) else words
    roles = [_word_role(word) for word in words if _word_role(word) or (strictly and not unit_of(word))]
    return roles[0] if len(roles) == 1 else None


def _word_role(word: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, word)), None)


@functools.cache
def unit_of(name: str) -> str | None:
    words = re.sub(r"(start|begin|end|stop|duration|time)_min$", "minutes", name).split("_")
    return next((unit for unit, pattern in _UNITS.items() if any(re.fullmatch(pattern, word) for word in words)), None)
