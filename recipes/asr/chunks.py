"""Cuts a long recording into pieces that the model can hear: at pauses, and else into chunks that overlap."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..audio.decode import SILENCE, Recording, finite_peak

Span = tuple[int, int]  # The first sample, and the one after the last.

_FRAME_SECONDS = 0.01
_BLOCK_FRAMES = 3000  # Read at once, and taken to have one level of background noise.
_PAUSE_FRAMES = 20  # Longer than the silence within a word, before a "t" or "k".
_MARGIN_FRAMES = 2  # A model that has learnt from trimmed clips is misled by more background.
_SHORTEST_SOUND_FRAMES = 5  # Anything shorter, between two pauses, is a click.
_ABOVE_NOISE = 2.0  # A pause is within 6 dB of the background,
_BELOW_SPEECH = 0.2  # and at least 14 dB below the loudest frame.


def utterances(recording: Recording, typical_seconds: float) -> list[Span]:
    """The stretches of sound between pauses. Neighbours are joined for as long as they fit in `typical_seconds`."""
    frame = max(1, round(_FRAME_SECONDS * recording.rate))
    blocks = list(_levels(recording, frame))
    if not blocks:
        return []
    levels = np.concatenate(blocks)
    ceiling = _BELOW_SPEECH * levels.max()
    silent = levels < SILENCE / 4
    loud = np.concatenate([block > min(_ABOVE_NOISE * np.quantile(block, 0.05), ceiling) for block in blocks]) & ~silent
    frames = np.flatnonzero(loud)
    spans: list[Span] = []
    for sound in np.split(frames, np.flatnonzero(np.diff(frames) > _PAUSE_FRAMES) + 1):
        if len(sound) < _SHORTEST_SOUND_FRAMES:
            continue
        # Soft sounds at a word's edges are kept. Digital silence is not, since it upsets the features' statistics.
        near = np.arange(max(0, sound[0] - _MARGIN_FRAMES), min(len(levels), sound[-1] + 1 + _MARGIN_FRAMES))
        near = near[~silent[near]]
        first, last = int(near[0]) * frame, (int(near[-1]) + 1) * frame
        if spans and last - spans[-1][0] <= typical_seconds * recording.rate:
            first = spans.pop()[0]
        spans.append((first, last))
    return spans


def overlapping(span: Span, size: int) -> list[Span]:
    """Covers the span with chunks of `size` samples, of which each shares at least a third with the next."""
    first, last = span
    if last - first <= size:
        return [span]
    hops = math.ceil((last - first - size) / (size * 2 / 3))
    starts = (first + (last - first - size) * hop // hops for hop in range(hops + 1))
    return [(start, start + size) for start in starts]


def _levels(recording: Recording, frame: int) -> Iterator[np.ndarray]:
    """Yields the loudness of each frame, block by block."""
    for first in range(0, recording.samples, frame * _BLOCK_FRAMES):
        wanted = min(frame * _BLOCK_FRAMES, recording.samples - first)
        block = recording.read(first, first + wanted)
        finite_peak(block)
        if frames := len(block) // frame:
            yield block[: frames * frame].reshape(frames, frame, -1).std(axis=1).max(axis=1)
        if len(block) < wanted:  # The length of an MP3 may be an estimate.
            return
