"""Audio that libsndfile does not know, such as M4A. PyAV decodes it once into the cache, where it is read in parts."""

from __future__ import annotations

import itertools
import threading
import uuid
from pathlib import Path
from typing import IO

import soundfile

from resilient import InputError

from .cache import cache_folder, cache_key

MAX_HOURS = 24
# FFmpeg also reads playlists, which would have it open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,aac,matroska,asf,amr,ogg,wav,caf", "protocol_whitelist": "none"}
_LOCKS = [threading.Lock() for _ in range(64)]  # The clips of one recording are checked at the same time.


def as_flac(path: Path) -> Path:
    """The decoded copy. Raises InputError with the reason, which does not name the file."""
    status = path.stat()
    key = cache_key(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    copy = cache_folder() / "decoded" / key[:2] / f"{key}.flac"
    partial = copy.with_name(f".{uuid.uuid4().hex}.partial")
    with _LOCKS[hash(key) % len(_LOCKS)], path.open("rb") as source:
        if source.peek(32).startswith(b"version https://git-lfs"):
            raise InputError("the file is a Git LFS pointer. Fetch the audio with: git lfs pull")
        if not copy.exists():
            try:
                _convert(source, partial)
                partial.replace(copy)
            finally:
                if partial.exists():
                    partial.unlink()
    return copy


def _convert(source: IO[bytes], target: Path) -> None:
    try:
        import av
    except ImportError:
        raise InputError(
            "the file is damaged, or is not WAV, FLAC, MP3 or Ogg. For M4A, AAC, WebM, WMA and AMR: pip install av"
        ) from None
    try:
        with av.open(source, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            stream = container.streams.audio[0]
            frames = container.decode(stream)
            first = next(frames)
            rate, channels, seconds = first.sample_rate, len(first.layout.channels), 0.0
            resampler = av.AudioResampler("s16", first.layout, rate)
            with _create(target, rate, channels) as out:
                for frame in (done for raw in itertools.chain([first], frames) for done in resampler.resample(raw)):
                    out.write(frame.to_ndarray().reshape(-1, channels))
                    if (seconds := seconds + frame.samples / rate) > 3600 * MAX_HOURS:
                        raise InputError(f"the audio lasts longer than the limit of {MAX_HOURS} hours")
            # Only MP4 states the length of its audio. That of other formats may be an estimate.
            if "mp4" in container.format.name and (stream.duration or 0) * (stream.time_base or 0) > seconds + 0.5:
                raise InputError("the file is truncated")
    except InputError:
        raise
    except (av.FFmpegError, IndexError, StopIteration, ValueError):
        raise InputError("the file is damaged, or holds no audio in a known format") from None


def _create(target: Path, rate: int, channels: int) -> soundfile.SoundFile:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()
    except OSError:
        raise InputError(f"its decoded audio cannot be written to {cache_folder()}. Set RESILIENT_CACHE.") from None
    return soundfile.SoundFile(target, "w", rate, channels, "PCM_16", format="FLAC")
