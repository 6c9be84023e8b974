"""Folders in which each recording has its transcript in a file of the same name: plain, timed or subtitles."""

from __future__ import annotations

import html
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import webvtt

from resilient import InputError

from ..files.text import Text
from .clip import Entry, Refused
from .columns import Fields
from .messages import listed
from .paths import AudioFinder, has_audio_suffix
from .reading import Ambiguous, Reading, field_name
from .rows import Row, read_rows
from .speech_options import CorpusOptions

Sidecars = dict[str, dict[Path, dict[str, Path]]]  # by the recording's name, then by folder, then by suffix

_NAME = re.compile(r"(.+?)((\.[^.]+)?\.(?:txt|lab|srt|vtt))")
_TIME = r"\d[\d.,:]*"
# As Audacity and TIMIT write them, or as Whisper prints them: [start --> end] text
_TIMED_LINE = re.compile(rf"\s*\[?({_TIME})(?:\s*-->\s*|\s+)({_TIME})(?:\]\s*|\s+)(?=\S)(.*[^\W\d].*)")
_CUE = re.compile(rf"(?m)^[ \t]*{_TIME}[ \t]*-->.*")


def read_sidecars(folder: Path, files: Sequence[Path], reading: Reading, tagged: bool = False) -> list[Entry]:
    """Gives nothing if no recording has such a file. With `tagged`, a recording's name has one more word."""
    names = {path: path.stem.lower() for path in files if has_audio_suffix(path.name)}
    sidecars = _sidecars(files, set(names.values()))
    if tagged:
        names = _one_microphone(folder, names, sidecars, reading)
    counts, texts = Counter(names.values()), {}
    for audio, name in names.items():
        # They lie beside the recording or, if its name is unique, in any folder.
        by_folder = sidecars.get(name, {})
        elsewhere = next(iter(by_folder.values())) if len(by_folder) == 1 == counts[name] else {}
        texts[audio] = _chosen_text(by_folder.get(audio.parent, elsewhere), reading)
    if not any(texts.values()):
        return []
    # A transcript may happen to start with two numbers. Most of a corpus does not.
    timed = [bool(_timed_lines(text)) for text in texts.values() if isinstance(text, Text) and text.content.strip()]
    is_timed, rows = 2 * sum(timed) > len(timed), []
    for audio, text in texts.items():
        parts = _parts(text, is_timed) if isinstance(text, Text) else [text or {"text": ""}]
        rows += [_row(audio, part) for part in parts]
    # These columns are not the user's, so only the unit of their times can be in doubt.
    options = CorpusOptions(time_unit=reading.options.time_unit, ignore_columns=reading.options.ignore_columns)
    suffixes = sorted({text.path.suffix for text in texts.values() if isinstance(text, Text)})
    form = f"a {' or '.join(suffixes)} file for each recording"
    found = read_rows(folder, rows, replace(reading, options=options), form, AudioFinder(folder / "index"))
    return [entry for _, entry in found]


def _row(audio: Path, part: Fields | Refused) -> Row:
    return part if isinstance(part, Refused) else (str(audio), {"audio": str(audio.absolute()), **part})


def _sidecars(files: Sequence[Path], recordings: set[str]) -> Sidecars:
    """A suffix may have two parts, as in a.normalized.txt and a.en.vtt."""
    found: Sidecars = defaultdict(lambda: defaultdict(dict))
    for path in files:
        if match := _NAME.fullmatch(path.name.lower()):
            is_whole = (stem := path.stem.lower()) in recordings
            found[stem if is_whole else match[1]][path.parent][path.suffix.lower() if is_whole else match[2]] = path
    return found


def _one_microphone(folder: Path, names: dict[Path, str], sidecars: Sidecars, reading: Reading) -> dict[Path, str]:
    """Pairs a_mic1.flac and a_mic2.flac with a.txt. Any other last word may number the parts of a recording."""
    tagged: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, name in names.items():
        if match := re.fullmatch(r"(.+)[-_. ]([^-_. ]+)", name):
            tagged[match[2]][path] = match[1]
    tagged = {tag: found for tag, found in tagged.items() if any(name in sidecars for name in found.values())}
    given = [tag for tag in reading.named("audio_column") if tag in tagged]
    tags = given[:1] or sorted(tagged, key=lambda tag: (-len(tagged[tag]), tag))
    if not tags:
        return {}
    key = reading.key("audio_column")
    if not given and not all(re.fullmatch(r"mic\d+", tag) for tag in tags):
        raise Ambiguous(
            f"{folder}: the recordings whose names end in {listed(tags)} share a transcript, and may be parts of it. "
            f"If one kind holds all of it, name that, as in {key}={tags[0]}."
        )
    others = f" For those in {tags[1]!r}, set {key}={tags[1]}." if len(tags) > 1 else ""
    reading.notes.append(f"{folder}: the recordings whose names end in {tags[0]!r} are used.{others}")
    return tagged[tags[0]]


def _chosen_text(sidecars: dict[str, Path], reading: Reading) -> Text | Refused | None:
    wanted = reading.named("text_column") or ["normalized_txt"]
    paths = (
        [path for suffix, path in sidecars.items() if field_name(suffix) in wanted]
        or [path for suffix, path in sidecars.items() if re.fullmatch(r"(\.(original|wav|flac|mp3))?\.\w+", suffix)]
        or list(sidecars.values())
    )
    try:
        texts = [reading.text(path) for path in paths]
    except InputError as error:
        return Refused(str(paths[0]), str(error))
    if any(text.content.split() != texts[0].content.split() for text in texts[1:]):
        raise Ambiguous(
            f"{paths[0].parent}: {listed(path.name for path in paths)} differ, and each may be the transcript. "
            f"Name the suffix of the right one, such as {reading.key('text_column')}={next(iter(sidecars))[1:]}."
        )
    return texts[0] if texts else None


def _parts(text: Text, is_timed: bool) -> Sequence[Fields | Refused]:
    if _CUE.search(text.content) or text.path.suffix.lower() in (".srt", ".vtt"):
        return _cues(text)
    if (is_timed or "-->" in text.content) and (timed := _timed_lines(text)):
        return timed
    return [{"text": " ".join(line.strip() for _, line in text.lines())}]


def _timed_lines(text: Text) -> list[Fields]:
    """Gives nothing unless all lines are timed, or have Whisper's arrow."""
    matches = [match for _, line in text.lines() if (match := _TIMED_LINE.match(line))]
    if len(matches) < len(list(text.lines())) and "-->" not in text.content:
        return []
    return [dict(zip(("start", "end", "text"), match.groups())) for match in matches]


def _cues(text: Text) -> list[Fields | Refused]:
    """SubRip is WebVTT without a header and with commas in its times, so one parser reads both."""
    content = _CUE.sub(lambda cue: cue[0].replace(",", "."), text.content)
    if not content.lstrip().startswith("WEBVTT"):  # Only the next cue's number ends a cue of SubRip.
        content = "\n".join(line for line in content.split("\n") if line.strip())
        content = re.sub(r"(?m)^[ \t]*\d+[ \t]*\n(?=.*-->)", "", content)
    captions = webvtt.from_string("WEBVTT\n\n" + content).captions
    cues = [re.sub(r"\{\\[^{}]*\}", "", html.unescape(caption.text)).strip().splitlines() for caption in captions]
    # Captions that roll up show the last line of each cue again at the top of the next.
    again = [bool(cue) and cue[:1] == before[-1:] for before, cue in zip([[], *cues], cues)]
    rolls = 2 * sum(again) >= len(cues) and any(len(cue) > 1 for cue in cues)
    parts: list[Fields | Refused] = [
        {"start": caption.start, "end": caption.end, "speaker": caption.voice, "text": " ".join(map(str.strip, lines))}
        for caption, cue, repeats in zip(captions, cues, again)
        if (lines := cue[rolls and repeats :]) or not rolls
    ]
    if (lost := text.content.count("-->") - len(captions)) > 0 or not captions:
        parts.append(Refused(str(text.path), f"the times of {lost or 'all'} of its cues cannot be read"))
    return parts
