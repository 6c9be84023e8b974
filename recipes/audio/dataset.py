"""From `recipe.data` to datasets of log-mel features and text."""

from __future__ import annotations

import contextlib
import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from resilient import InputError

from . import cache
from .clip import Clip, Refused
from .corpus import read_corpus
from .decode import BadAudio, load
from .messages import warn
from .overview import Timed, contradictions, overview, shared_clips, unlikely_transcripts, wordy_transcripts
from .reading import SPLIT_KEYS, Reading
from .scan import fingerprint, scan
from .speech_options import SpeechOptions
from .synthetic import synthetic_corpus
from .text import Vocabulary

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Batch = dict[str, Any]
MAX_HELD_OUT = 500
_MOST_NOTES = 3  # A corpus may have hundreds of files, all alike.

log = logging.getLogger(__name__)


class SpeechDataset:
    """Samples of {"mel": (frames, n_mels), "tokens": (characters,), "text": str}. Audio is read when asked for."""

    def __init__(self, clips: Sequence[tuple[Clip, int]], vocabulary: Vocabulary, options: SpeechOptions) -> None:
        self.clips = [clip for clip, _ in clips]
        self.lengths = [frames for _, frames in clips]
        self._vocabulary, self._options, self._mel = vocabulary, options, options.mel()

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Batch:
        clip = self.clips[index]
        tokens = torch.tensor(self._vocabulary.encode(clip.text), dtype=torch.long)
        return {"mel": self._features(clip), "tokens": tokens, "text": clip.text}

    def sample_name(self, index: int) -> str:
        return self.clips[index].name

    def some(self, count: int) -> Iterator[Batch]:
        """Yields up to `count` evenly spaced samples. One that has gone bad is left for the trainer to report."""
        for index in range(0, len(self), -(-len(self) // count)):
            with contextlib.suppress(BadAudio):
                yield self[index]

    def _features(self, clip: Clip) -> Tensor:
        key = cache.cache_key("features", fingerprint(clip), self._mel)
        content = cache.fetch(key) if self._options.cache_features else None
        if content is None:
            try:
                samples = load(clip, self._mel.sample_rate, self._options.max_seconds)
            except BadAudio as error:
                raise BadAudio(f"{clip.name}: {error}") from None
            # Rounded on both paths, so that a run does not depend on what the cache holds.
            content = self._mel(samples).half().numpy().tobytes()
            if self._options.cache_features:
                cache.save(key, content)
        return torch.from_numpy(np.frombuffer(content, np.float16).astype(np.float32)).view(-1, self._mel.n_mels)


def collate(samples: Sequence[Batch]) -> Batch:
    """Pads with zeros on the right, and adds "mel_lengths" and "token_lengths" of shape (batch,)."""
    return {
        "mel": pad_sequence([sample["mel"] for sample in samples], batch_first=True),
        "mel_lengths": torch.tensor([len(sample["mel"]) for sample in samples]),
        "tokens": pad_sequence([sample["tokens"] for sample in samples], batch_first=True),
        "token_lengths": torch.tensor([len(sample["tokens"]) for sample in samples]),
        "text": [sample["text"] for sample in samples],
    }


@dataclass(frozen=True)
class Splits:
    train: SpeechDataset
    val: SpeechDataset | None
    test: SpeechDataset | None
    vocabulary: Vocabulary
    left_out: list[tuple[str, str]]
    synthetic: bool
    overview: Sequence[str] = ()

    def metadata(self, options: SpeechOptions) -> dict[str, Any]:
        """What prediction needs to rebuild the model. The keys that `meaning` names are all at the top level."""
        fixed = {key: getattr(options, key) for key in options.FIXED}
        characters = self.vocabulary.characters
        return {"options": asdict(options), "characters": characters, "synthetic": self.synthetic, **fixed}

    def meaning(self, options: SpeechOptions) -> tuple[str, ...]:
        return ("characters", *options.FIXED)


def load_splits(
    data: Paths | None,
    val_data: Paths | None,
    test_data: Paths | None,
    options: SpeechOptions,
    normalise: Callable[[str], str],
    objection: Callable[[str, int], str | None],
    previous: Mapping[str, Any] | None = None,
) -> Splits:
    """Reads and checks the corpora.

    Args:
        normalise: Gives the text that the model sees.
        objection: Gives the reason, if any, why the model cannot learn a text from that number of frames.
        previous: The metadata of the run that is being fine-tuned. Its alphabet is kept and extended.
    """
    mel, left_out, notes = options.mel(), [], []

    def usable(split: str, paths: Paths) -> Timed:
        key, reading = SPLIT_KEYS[split], Reading(options, split)
        kept, decoded, refused = [], [], []
        for path in _paths(key, paths):
            try:
                entries = read_corpus(path, reading)
            except InputError as error:
                raise InputError(f"recipe.{key}: {error}") from None
            refused += [(entry.name, entry.reason) for entry in entries if isinstance(entry, Refused)]
            clips = [replace(entry, text=normalise(entry.text)) for entry in entries if isinstance(entry, Clip)]
            for clip, seconds in zip(clips, scan(clips, str(path.absolute()), options.max_seconds)):
                if isinstance(seconds, str):
                    refused.append((clip.name, seconds))
                    continue
                decoded.append((clip, seconds))
                if reason := objection(clip.text, mel.frames(seconds)) if clip.text else "it has no transcript":
                    refused.append((clip.name, reason))
                else:
                    kept.append((clip, seconds))
        notes.extend(list(dict.fromkeys(reading.notes))[:_MOST_NOTES])
        doubts = (*wordy_transcripts(key, decoded), *unlikely_transcripts(key, decoded), *contradictions(key, kept))
        for message in (*reading.warnings[:_MOST_NOTES], *doubts):
            warn(log, message)
        if not kept:
            examples = {reason: name for name, reason in reversed(refused[:100])}
            some = "; ".join(f"{name}: {reason.rstrip('.')}" for reason, name in list(examples.items())[-3:])
            raise InputError(f"recipe.{key}: none of the {len(refused)} entries of {paths} is usable. {some}")
        left_out.extend(refused)
        return kept

    def dataset(clips: Timed) -> SpeechDataset:
        return SpeechDataset([(clip, mel.frames(seconds)) for clip, seconds in clips], vocabulary, options)

    if data is None:
        warn(log, "recipe.data is not set: using the synthetic corpus, which is not real speech.")
    train = usable("train", synthetic_corpus() if data is None else data)
    known = None if previous is None else previous["characters"]
    vocabulary = Vocabulary((clip.text for clip, _ in train), known or "")
    train, val = _hold_out(train, options.val_share) if val_data is None else (train, usable("validation", val_data))
    test = [] if test_data is None else usable("test", test_data)
    if data is not None:  # The synthetic corpus repeats its few words.
        for message in (*shared_clips(train, val, "validation"), *shared_clips(train, test, "test")):
            warn(log, message)
    lines = overview({"training": train, "validation": val, "the test": test}, vocabulary.characters, known)
    val_set, test_set = (dataset(clips) if clips else None for clips in (val, test))
    return Splits(dataset(train), val_set, test_set, vocabulary, left_out, data is None, lines + notes)


def _paths(key: str, paths: Any) -> list[Path]:
    listed = list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    # Hydra reads a folder called 2412 as a number.
    if not listed or not all(type(path) is int or (isinstance(path, str | os.PathLike) and path) for path in listed):
        raise InputError(f"recipe.{key} must be a path or a list of paths, not {paths!r}")
    return [Path(str(path)).expanduser() for path in listed]


def _hold_out(clips: Timed, share: float) -> tuple[Timed, Timed]:
    """Splits the same way for every seed. A clip that is listed twice stays on one side."""
    names = list(dict.fromkeys(clip.name for clip, _ in clips))
    count = min(max(1, round(share * len(names))), MAX_HELD_OUT, len(names) - 1) if share else 0
    held = set(random.Random(0).sample(names, count))
    return [item for item in clips if item[0].name not in held], [item for item in clips if item[0].name in held]
