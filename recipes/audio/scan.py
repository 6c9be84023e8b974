"""Decodes each clip once, to learn its true length and whether it can be used."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from . import cache
from .clip import Clip
from .decode import BadAudio, decode

_CLIPS_PER_TASK = 64


def fingerprint(clip: Clip) -> str:
    """Changes whenever the clip's audio may have changed."""
    try:
        status = os.stat(clip.path)  # noqa: PTH116
        version = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):
        version = None
    return cache.cache_key(clip.path, clip.start, clip.end, clip.loose_end, clip.channel, version)


def scan(clips: Sequence[Clip], corpus: str, max_seconds: float) -> list[float | str]:
    """Gives each clip's length in seconds, or the reason why it is unusable.

    Lengths are remembered under the name `corpus`. Failures are not, since they may pass.
    """
    index = cache.cache_key("seconds", corpus, max_seconds)
    keys = [fingerprint(clip) for clip in clips]
    remembered: dict[str, float] = json.loads(cache.fetch(index) or "{}")
    found: dict[str, float | str] = {key: remembered[key] for key in keys if key in remembered}
    new = list({key: clip for key, clip in zip(keys, clips) if key not in found}.items())

    def measure(first: int) -> dict[str, float | str]:
        return {key: _seconds(clip, max_seconds) for key, clip in new[first : first + _CLIPS_PER_TASK]}

    pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1))
    try:
        with tqdm(total=len(new), desc="Checking audio", unit="clip", delay=2, leave=False, disable=None) as bar:
            for results in pool.map(measure, range(0, len(new), _CLIPS_PER_TASK)):
                found.update(results)
                bar.update(len(results))
    finally:
        pool.shutdown(cancel_futures=True)
        # Also after Ctrl-C, so that a long scan goes on where it stopped.
        usable = {key: seconds for key, seconds in found.items() if isinstance(seconds, float)}
        if usable != remembered:
            cache.save(index, json.dumps(usable).encode())
    return [found[key] for key in keys]


def _seconds(clip: Clip, max_seconds: float) -> float | str:
    try:
        samples, rate = decode(clip, max_seconds)
    except BadAudio as error:
        return str(error)
    return len(samples) / rate
