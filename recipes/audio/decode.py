"""Turns a clip into a mono waveform, or says what is wrong with it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from resilient import InputError

from .clip import Clip
from .ffmpeg import as_flac

MIN_SECONDS = 0.05
SILENCE = 1e-4  # Peak to peak: three steps of 16-bit audio.
MAX_OVERSHOOT_SECONDS = 0.5  # As in Kaldi.
_UNKNOWN_SIZE = 0x7FFF0000  # A WAV written to a pipe claims about 2 or 4 GiB.


class BadAudio(ValueError):
    """The message is the reason, without the clip's name."""


class NoSpeech(BadAudio):
    """The file is sound, but is silent or too short to hold speech."""


@dataclass(frozen=True)
class Recording:
    """Audio that is read in parts. `read(first, last)` gives float32 of shape (samples, channels)."""

    read: Callable[[int, int], np.ndarray]
    samples: int
    rate: int


@dataclass(frozen=True)
class Header:
    seconds: float
    rate: int
    channels: int


def read_header(path: str) -> Header | None:
    """Gives None for a file that cannot be opened."""
    try:
        with _open(path) as file:
            return Header(file.frames / file.samplerate, file.samplerate, file.channels)
    except ValueError:
        return None


def decode(clip: Clip, max_seconds: float) -> tuple[np.ndarray, int]:
    """Gives float32 samples of shape (samples,) at the file's own rate, and that rate."""
    with open_clip(clip, max_seconds) as recording:
        return waveform(recording.read(0, recording.samples), recording.rate), recording.rate


def load(clip: Clip, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Gives exactly `round(seconds * sample_rate)` samples."""
    return resample(*decode(clip, max_seconds), sample_rate)


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate:
        return samples
    length = round(len(samples) / rate * new_rate)
    samples = soxr.resample(samples, rate, new_rate)[:length]
    return np.pad(samples, (0, length - len(samples)))


def waveform(channels: np.ndarray, rate: int) -> np.ndarray:
    """Checks audio of shape (samples, channels), and mixes it to shape (samples,)."""
    peak = finite_peak(channels)
    if len(channels) < MIN_SECONDS * rate:
        raise NoSpeech(f"the audio is too short ({len(channels)} samples; the minimum is {MIN_SECONDS} s)")
    if peak > 2:  # Floating-point files are sometimes saved at the scale of integers.
        channels = channels / peak
    samples = _to_mono(channels)
    if np.ptp(samples) < SILENCE:
        raise NoSpeech("the audio is silent")
    return samples


def finite_peak(channels: np.ndarray) -> float:
    if not np.isfinite(peak := np.abs(channels).max(initial=0)):
        raise BadAudio("the audio holds NaN or infinite samples")
    return peak


@contextmanager
def open_clip(clip: Clip, max_seconds: float) -> Iterator[Recording]:
    """Everything that the header can show is refused before decoding."""
    with _open(clip.path) as file:
        if _header_shows_truncation(file):
            raise BadAudio("the file is truncated")
        rate, seconds = file.samplerate, file.frames / file.samplerate
        end = seconds if clip.end is None else clip.end
        if clip.start > seconds or (end > seconds + MAX_OVERSHOOT_SECONDS and not clip.loose_end):
            raise BadAudio(f"the segment lies past the end of the recording ({seconds:.2f} s)")
        if end < clip.start:
            raise BadAudio("the segment ends before it starts")
        if (clip.channel or 0) >= file.channels:
            raise BadAudio(f"the file has no channel {clip.channel}, counting from 0")
        first, last = round(clip.start * rate), round(min(end, seconds) * rate)
        if last - first > max_seconds * rate:
            raise BadAudio(f"the audio lasts {(last - first) / rate:.1f} s, and max_seconds is {max_seconds:g}")
        yield Recording(lambda start, stop: _read(file, clip, first + start, first + stop), last - first, rate)


def _read(file: soundfile.SoundFile, clip: Clip, first: int, last: int) -> np.ndarray:
    with _as_bad_audio():
        if first != file.tell():
            file.seek(first)
        channels = file.read(last - first, dtype="float32", always_2d=True)
        missing = last - first - len(channels)
        if missing > MIN_SECONDS * file.samplerate and (file.format != "MP3" or _mp3_states_length(clip.path)):
            raise BadAudio("the file is truncated")
    return channels if clip.channel is None else channels[:, [clip.channel]]


@contextmanager
def _as_bad_audio() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise BadAudio(f"the file is damaged ({error.error_string.strip()})") from None
    except (OSError, TypeError, UnicodeError) as error:
        raise BadAudio(f"the file cannot be read ({error})") from None
    except InputError as error:
        raise BadAudio(str(error)) from None


def _open(path: str) -> soundfile.SoundFile:
    """The content says which library a file is for, since an M4A file is often merely renamed to .wav or .mp3."""
    with _as_bad_audio():
        if not Path(path).is_file():
            raise BadAudio("the file is missing") from FileNotFoundError(path)  # the trainer may wait for it
        if Path(path).stat().st_size == 0:
            raise BadAudio("the file is empty")
        try:
            return soundfile.SoundFile(path)
        except soundfile.LibsndfileError:
            return soundfile.SoundFile(as_flac(Path(path)))


def _header_shows_truncation(file: soundfile.SoundFile) -> bool:
    """libsndfile reads what there is of a cut file, and mentions the cut only in its log."""
    if file.format == "OGG":
        return file.frames >= 2**62 or "lacks an end-of-stream bit" in file.extra_info
    sizes = re.search(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    # Some writers count the header in with the data.
    return sizes is not None and int(sizes[2]) + 64 < int(sizes[1]) < _UNKNOWN_SIZE


def _mp3_states_length(path: str) -> bool:
    """Without such a header, the length of an MP3 is only an estimate."""
    with Path(path).open("rb") as file:
        return re.search(rb"Xing|Info\0", file.read(4096)) is not None


def _to_mono(channels: np.ndarray) -> np.ndarray:
    if channels.shape[1] == 1:
        return channels[:, 0]
    mean, levels = channels.mean(axis=1), channels.std(axis=0)
    # Channels of opposite polarity cancel in the mean.
    return mean if mean.std() > 0.1 * levels.max() else channels[:, levels.argmax()].copy()
