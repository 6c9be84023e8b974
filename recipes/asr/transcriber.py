"""A trained recogniser in memory: audio of any length in, text and word times out."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resilient import InputError
from resilient.common.schema import finite_number, require

from ..audio.clip import Clip
from ..audio.decode import BadAudio, NoSpeech, Recording, open_clip, resample, waveform
from .chunks import Span, overlapping, utterances
from .spelling import Speller, Word

_MIN_CHUNK_SECONDS = 1.0
_MAX_CHANNELS = 8


@dataclass(frozen=True)
class Transcript:
    text: str = ""
    words: tuple[Word, ...] = ()

    def __str__(self) -> str:
        return self.text


class Transcriber:
    """Owns a model in eval mode, and knows the lengths of the clips that it was trained on."""

    def __init__(
        self, speller: Speller, spaced: bool, typical_seconds: float = 10, longest_seconds: float = 30
    ) -> None:
        """`spaced` says whether its transcripts had spaces."""
        self.model, self._speller, self._spaced = speller.model, speller, spaced
        self._typical_seconds, self._longest_seconds = typical_seconds, max(longest_seconds, 2 * _MIN_CHUNK_SECONDS)

    def transcribe(self, audio: Any, sample_rate: int | None = None, *, chunk_seconds: float | None = None) -> Any:
        """Gives a `Transcript`, or a list of them for a list.

        Args:
            audio: A path; an array or tensor of shape (samples,), (samples, channels) or (channels, samples); a pair
                of such an array and its sample rate; or a list of any of these.
            sample_rate: That of the arrays which come without one.
            chunk_seconds: The most that the model hears at once. By default, as much as its longest training clip.
        """
        if isinstance(audio, Mapping) and audio.keys() >= {"array", "sampling_rate"}:  # as in Hugging Face's data sets
            audio, sample_rate = audio["array"], audio["sampling_rate"]
        elif isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], Real)):
            if len(audio) != 2 or not isinstance(audio[1], Real):
                return [self.transcribe(item, sample_rate, chunk_seconds=chunk_seconds) for item in audio]
            audio, sample_rate = audio
        is_path = isinstance(audio, str | os.PathLike)
        try:
            if not is_path:
                return self.transcribe_recording(_in_memory(audio, sample_rate), chunk_seconds)
            with open_clip(Clip(str(Path(audio).expanduser())), math.inf) as recording:
                return self.transcribe_recording(recording, chunk_seconds)
        except BadAudio as error:
            raise InputError(f"{audio}: {error}" if is_path else str(error)) from None

    def transcribe_recording(self, recording: Recording, chunk_seconds: float | None, offset: float = 0) -> Transcript:
        """`offset` is added to the times. Raises BadAudio."""
        seconds = self._longest_seconds if chunk_seconds is None else chunk_seconds
        require(seconds, finite_number(_MIN_CHUNK_SECONDS), "chunk_seconds")
        seconds = min(seconds, self._speller.most_seconds)
        size = round(seconds * recording.rate)
        whole = recording.samples <= size
        spans = [(0, recording.samples)] if whole else utterances(recording, min(seconds, self._typical_seconds))
        words = [word for span in spans for word in self._words(recording, span, size)]
        timed = (Word(word.text, round(offset + word.start, 3), round(offset + word.end, 3)) for word in words)
        return Transcript(" ".join(word.text for word in words), tuple(timed))

    def _words(self, recording: Recording, span: Span, size: int) -> list[Word]:
        """Chunks are joined between words or, in a script without spaces, between characters."""
        units: list[Word] = []
        before: list[Word] = []
        heard_until = None
        for first, last in overlapping(span, size):
            new = self._characters(recording, first, last)
            if self._spaced:
                new = _split(new)
            if heard_until is not None:
                seam = _seam([*before, *new], first / recording.rate, heard_until)
                while units and _middle(units[-1]) >= seam:
                    units.pop()
                new = [unit for unit in new if _middle(unit) >= seam]
            units += new
            before, heard_until = new, last / recording.rate
        return units if self._spaced else _split(units)

    @torch.no_grad()
    def _characters(self, recording: Recording, first: int, last: int) -> list[Word]:
        try:
            samples = waveform(recording.read(first, last), recording.rate)
        except NoSpeech:
            return []
        spelled = self._speller.spell(resample(samples, recording.rate, self._speller.sample_rate))

        def placed(time: float) -> float:
            return first / recording.rate + min(max(time, 0), len(samples) / recording.rate)

        return [Word(character.text, placed(character.start), placed(character.end)) for character in spelled]


def _split(characters: Sequence[Word]) -> list[Word]:
    runs = itertools.groupby(characters, lambda character: character.text.isspace())
    return [_joined(list(run)) for is_space, run in runs if not is_space]


def _joined(characters: Sequence[Word]) -> Word:
    return Word("".join(character.text for character in characters), characters[0].start, characters[-1].end)


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2


def _seam(words: Sequence[Word], start: float, end: float) -> float:
    """The time, well inside the overlap of two chunks, that is farthest from the middle of any word of either.

    Both chunks then put each word on the same side of it, although their times differ a little.
    """
    times = start + (end - start) * np.array([0.5, 0.45, 0.55, 0.4, 0.6, 0.35, 0.65, 0.3, 0.7, 0.25, 0.75])
    distances = np.abs(times[:, None] - np.array([_middle(word) for word in words]))
    return float(times[distances.min(axis=1, initial=math.inf).argmax()])


def _in_memory(audio: Any, rate: Any) -> Recording:
    if isinstance(audio, torch.Tensor):
        audio = (audio.float() if audio.dtype == torch.bfloat16 else audio).detach().cpu()
    try:
        array = np.asarray(audio)
    except ValueError:
        raise InputError("audio is not an array of numbers. Give the samples first, and then their rate.") from None
    if array.dtype.kind not in "fiu" or not array.ndim:
        raise InputError(f"audio must be a path, an array of real numbers or a list of them, not {audio!r:.60}")
    if not (isinstance(rate, Real) and 1000 <= float(rate) <= 1e6):
        raise InputError(f"an array needs its sample_rate in hertz, such as transcribe(samples, 16000), not {rate!r}")
    if array.ndim > 2 or (array.ndim == 2 and min(array.shape) > _MAX_CHANNELS):
        raise InputError(f"audio of shape {array.shape} is not one recording. Give several recordings as a list.")
    if array.ndim == 1 or not array.size:
        array = array.reshape(-1, 1)
    elif array.shape[0] < array.shape[1]:
        array = array.T
    # Integers are samples of 16 bits, or of as many as their values need. Unsigned ones lie around their middle.
    scale, zero = 1.0, 0.0
    if array.dtype.kind != "f":
        peak = max(int(array.max(initial=0)), -int(array.min(initial=0)))
        scale = max(2.0 ** (min(8 * array.itemsize, 16) - 1), peak * (array.itemsize > 2))
        zero = scale if array.dtype.kind == "u" else 0.0
    return Recording(lambda a, b: (array[a:b].astype(np.float32) - zero) / scale, len(array), round(float(rate)))
