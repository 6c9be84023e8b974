"""Shows what was read, and finds what looks wrong in it. A clip comes with its length in seconds."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from .clip import Clip
from .messages import counted

Timed = Sequence[tuple[Clip, float]]

_EXAMPLES = 5
_SHOWN_CHARACTERS = 120
_FASTEST = 35  # Characters a second. Read English has about 15, and the fastest talk about 25.
_SLACK = 10  # Characters. The rate of a clip of one word says little.
_MOST_ALIKE = 100  # Files of one size and text are read to find copies, but not a whole corpus of keywords.


def overview(splits: Mapping[str, Timed], characters: str, known: str | None) -> list[str]:
    """The first three lines stand alone. `known` is the alphabet of the run that is being fine-tuned."""
    sizes = [
        f"{counted(len(clips), 'clip')} ({_hours(sum(seconds for _, seconds in clips))}) for {name}"
        for name, clips in splits.items()
        if clips
    ]
    alphabet = f"Alphabet of {counted(len(characters), 'character')}: {_quoted(characters)}"
    if known is not None:
        new = characters[len(known) :]
        alphabet += f", of which {_quoted(new)} {'is' if len(new) == 1 else 'are'} new" if new else ", as before"
    train = splits["training"]
    examples = [f"Clip {_described(*item)}" for item in train[:: -(-len(train) // _EXAMPLES)]]
    lengths = sorted(seconds for _, seconds in train)
    return [
        f"Read {', '.join(sizes)}.",
        alphabet,
        *examples,
        f"Training clips last {lengths[0]:.2f} to {lengths[-1]:.2f} s, with a median of "
        f"{lengths[len(lengths) // 2]:.2f} s.",
    ]


def wordy_transcripts(key: str, clips: Timed) -> Iterator[str]:
    wordy = [(clip, seconds) for clip, seconds in clips if len(clip.text) > _SLACK + _FASTEST * seconds]
    if wordy:
        clip, seconds = max(wordy, key=lambda item: len(item[0].text) / item[1])
        yield (
            f"recipe.{key}: the transcript is far too long for its audio in {counted(len(wordy), 'clip')}. The worst "
            f"has {len(clip.text) / seconds:.0f} characters a second, where speech has about 15: "
            f"{_described(clip, seconds)}"
        )


def unlikely_transcripts(key: str, clips: Timed) -> Iterator[str]:
    """Finds other fields that were read as words: class numbers, or an id at the start of each line."""
    numbers = [item for item in clips if item[0].text and not any(map(str.isalpha, item[0].text))]
    with_ids = [item for item in clips if _starts_with_its_name(item[0])]
    for found, sign in ((numbers, "hold no letter"), (with_ids, "start with the name of their audio file")):
        if 2 * len(found) > len(clips):
            yield (
                f"recipe.{key}: most transcripts {sign}, so another field may have been read as their text: "
                f"{_described(*found[0])}"
            )


def _starts_with_its_name(clip: Clip) -> bool:
    """A recording of one word may well be named after it."""
    first, *rest = clip.text.split() or [""]
    return bool(rest) and first.lower() == Path(clip.path).stem.lower()


def contradictions(key: str, clips: Timed) -> Iterator[str]:
    """Finds audio that has several transcripts, as it does when the times of segments were not read."""
    first: dict[str, str] = {}
    others = [clip for clip, _ in clips if first.setdefault(clip.name, clip.text) != clip.text]
    if others:
        yield (
            f"recipe.{key}: the same audio has different transcripts in {counted(len(others), 'case')}. "
            f"{others[0].name} has {_quoted(first[others[0].name])} and {_quoted(others[0].text)}. If they are parts "
            "of it, name the columns of their times with recipe.start_column and recipe.end_column."
        )


def shared_clips(train: Timed, held_out: Timed, purpose: str) -> Iterator[str]:
    """Finds held-out audio that is trained on: the same file by any path, or a copy with the same transcript."""
    if not held_out:
        return
    status, digest = functools.cache(_status), functools.cache(_digest)
    alike = Counter((status(clip.path)[1], clip.text) for clip, _ in train)
    held_alike = {(status(clip.path)[1], clip.text) for clip, _ in held_out}

    def identities(clip: Clip) -> Iterator[Hashable]:
        file, size = status(clip.path)
        yield file, clip.channel
        if (size, clip.text) in held_alike and 0 < alike[size, clip.text] <= _MOST_ALIKE:
            yield digest(clip.path), clip.channel, clip.text

    spans: dict[Hashable, list[tuple[float, float]]] = {key: [] for clip, _ in held_out for key in identities(clip)}
    for clip, seconds in train:
        for key in identities(clip):
            if key in spans:
                spans[key].append((clip.start, seconds))
    trained_on = {key: np.array(found).T for key, found in spans.items() if found}

    def overlaps(key: Hashable, start: float, seconds: float) -> bool:
        starts, lengths = trained_on[key]
        common = np.minimum(starts + lengths, start + seconds) - np.maximum(starts, start)
        return bool((common > np.minimum(lengths, seconds) / 2).any())

    shared = [
        clip
        for clip, seconds in held_out
        if any(key in trained_on and overlaps(key, clip.start, seconds) for key in identities(clip))
    ]
    if shared:
        yield (
            f"The same audio is in both training and {purpose}, so the {purpose} scores will be too good: "
            f"{len(shared):,} of {counted(len(held_out), f'{purpose} clip')}, such as {shared[0].name}"
        )


def _status(path: str) -> tuple[Hashable, int]:
    """What tells the file from any other, and its size."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return path, 0
    return (status.st_dev, status.st_ino) if status.st_ino else path, status.st_size


def _digest(path: str) -> str:
    """A hash of the file's middle, since long recordings may start and end with the same jingle."""
    try:
        with Path(path).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) // 2 - 2**17))
            return xxhash.xxh3_128_hexdigest(file.read(2**18))
    except OSError:
        return path


def _hours(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} hours"
    plainer = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.2f} hours, or {plainer}"


def _described(clip: Clip, seconds: float) -> str:
    return f"{clip.name} ({seconds:.2f} s): {_quoted(clip.text)}"


def _quoted(text: str) -> str:
    return f'"{text[:_SHOWN_CHARACTERS]}"' + ("..." if len(text) > _SHOWN_CHARACTERS else "")
