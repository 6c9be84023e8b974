"""Transcribes a manifest, a corpus, a folder or one file."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from resilient import InputError
from resilient.common.device import default_device
from resilient.common.schema import at_least

from ..audio.clip import ANY_AUDIO_SUFFIXES, Clip, Entry, Refused
from ..audio.corpus import files_under, is_manifest, read_corpus
from ..audio.decode import BadAudio, open_clip
from ..audio.kaldi import kaldi_file
from ..audio.manifest import read_manifest
from ..audio.parquet import SHARD_SUFFIXES
from ..audio.reading import Reading
from ..audio.speech_options import CorpusOptions
from ..audio.text import Vocabulary
from .asr_options import Options
from .ctc import greedy_decode
from .model import Recogniser
from .spelling import MelSpeller
from .transcriber import Transcriber, Transcript

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions(CorpusOptions):
    prefix = ""
    max_seconds: float = at_least(0, 0.0)  # 0: no limit
    chunk_seconds: float = at_least(0, 0.0)  # 0: as long as the longest training clip
    word_times: bool = False


def load(weights: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Transcriber:
    """What `resilient.load` returns."""
    vocabulary = Vocabulary(metadata["characters"])
    with torch.random.fork_rng(devices=[]):
        model = Recogniser(len(vocabulary), Options.parse(metadata["options"]))
    model.load_state_dict(weights)
    speller = MelSpeller(model.to(default_device()).eval(), vocabulary)
    return Transcriber(speller, " " in vocabulary.characters, **metadata.get("clip_lengths", {}))


def predict(weights: Mapping[str, Tensor], metadata: Mapping[str, Any], source: Path, out: Path, **given: Any) -> None:
    transcribe_all(partial(load, weights, metadata), source, out, given)


def transcribe_all(open_model: Callable[[], Transcriber], source: Path, out: Path, given: Mapping[str, Any]) -> None:
    """Writes one JSON line for each input, in order, with `pred_text`.

    An input that cannot be read keeps its row, with an `error`. InputError is raised once all rows are written.
    """
    options, source, out = PredictOptions.parse(given), Path(source), Path(out)
    if out.resolve() == source.resolve():
        raise InputError(f"--out {out} would overwrite the input")
    inputs = list(_inputs(source, reading := Reading(options, split=None)))
    for message in reading.warnings:
        log.warning("%s", message)
    if not inputs:
        raise InputError(f"{source} holds no audio to transcribe")
    transcriber = open_model()

    def fields(transcript: Transcript) -> dict[str, Any]:
        words = {"pred_words": [asdict(word) for word in transcript.words]} if options.word_times else {}
        return {"pred_text": transcript.text, **words}

    def hear(entry: Entry) -> dict[str, Any]:
        if isinstance(entry, Refused):
            return fields(Transcript()) | {"error": entry.reason}
        try:
            with open_clip(entry, options.max_seconds or math.inf) as recording:
                return fields(transcriber.transcribe_recording(recording, options.chunk_seconds or None, entry.start))
        except BadAudio as error:
            return fields(Transcript()) | {"error": str(error)}

    failures = []
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for entry, row in tqdm(inputs, desc="Transcribing", unit="clip", delay=2, leave=False, disable=None):
                heard = hear(entry)
                file.write(json.dumps(row | heard, ensure_ascii=False) + "\n")
                if "error" in heard:
                    failures.append(f"{entry.name}: {heard['error']}")
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}") from None
    if failures:
        raise InputError(
            f'{len(failures)} of {len(inputs)} inputs could not be read, and their rows in {out} hold an "error". '
            f"The first is {failures[0]}"
        )


@torch.no_grad()
def transcribe(model: Recogniser, vocabulary: Vocabulary, mel: Tensor) -> str:
    """Decodes one utterance of shape (frames, n_mels)."""
    device = model.head.weight.device
    log_probs, lengths = model(mel[None].to(device), torch.tensor([len(mel)], device=device))
    return greedy_decode(log_probs, lengths, vocabulary)[0]


def _inputs(source: Path, reading: Reading) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Yields each entry with the fields that its row starts from."""
    entries: list[Entry]
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if source.is_dir() and not kaldi_file(source, "wav.scp"):
        entries = [Clip(str(path)) for path in files_under(source) if path.suffix.lower() in ANY_AUDIO_SUFFIXES]
        if not entries:
            shards = (path for path in files_under(source) if path.suffix.lower() in SHARD_SUFFIXES)
            entries = [entry for path in shards for entry in read_corpus(path, reading)]
    elif source.suffix.lower() in ANY_AUDIO_SUFFIXES:
        entries = [Clip(str(source))]
    elif source.is_file() and is_manifest(source):
        yield from ((entry, row or _row(entry)) for entry, row in read_manifest(source, reading))
        return
    else:
        entries = read_corpus(source, reading)
    yield from ((entry, _row(entry)) for entry in entries)


def _row(clip: Entry) -> dict[str, Any]:
    if isinstance(clip, Refused):
        return {"name": clip.name}
    row: dict[str, Any] = {"audio_filepath": str(Path(clip.path).absolute())}
    if clip.label:
        row["name"] = clip.label
    if clip.channel is not None:
        row["channel"] = clip.channel
    if clip.start or clip.end is not None:
        row |= {"offset": clip.start, "duration": None if clip.end is None else round(clip.end - clip.start, 6)}
    return row | ({"text": clip.text} if clip.text else {})
