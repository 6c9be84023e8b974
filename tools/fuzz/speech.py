"""The target of speech indexes: every layout of docs/speech-data.md, under random options for the columns."""

from __future__ import annotations

import functools
import gzip
import io
import json
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile

from resilient.recipes.asr.asr_options import Options
from resilient.recipes.audio.corpus import read_corpus
from resilient.recipes.audio.dataset import load_splits
from resilient.recipes.audio.reading import Reading
from tools.fuzz import formats
from tools.fuzz.cases import TRIPWIRE, Case

ALSO_NAMES = ("recipe.",)  # an error may be about an option
WORDS = [
    *"path audio wav id text sentence transcript normalized_text start end offset duration start_ms end_sample".split(),  # noqa: SIM905
    *"channel split train test segments supervisions recording sources MixedCut command sep=; A B 1 -1".split(),  # noqa: SIM905
    *(
        "a",
        "a.wav",
        "wavs/b.wav",
        "wavs",
        "missing.wav",
        "a.m4a",
        "a.ark:1",
        "{data_root}/a.wav",
        "a\0.wav",
        "two words",
    ),
    *("0:01.5", "99:99:99", "100ms", "1e300", "-->", f"mkdir {TRIPWIRE} |", "a" * 5000 + ".wav"),
]
OPTIONS = {
    "audio_column": ["path", 1, 2],
    "text_column": ["text", 2, 3, "lab"],
    "start_column": ["start", 2],
    "end_column": ["end", 3],
    "duration_column": ["duration", 3],
    "ignore_columns": ["start", ["start", "end"], 1, "text", "audio"],
    "time_unit": ["s", "ms", "samples"],
    "speaker_column": ["speaker", 2],
    "encoding": ["cp1251", "utf-16"],
}
TEXTS = {"a": "good morning", "b": "how are you", "c": 'it is "nine" now'}
RATE = 4000


def _wav(pitch: int) -> bytes:
    tone = 0.3 * np.sin(np.arange(RATE) * pitch / 10)
    soundfile.write(wav := io.BytesIO(), np.stack([tone, tone / 2], 1), RATE, format="WAV")
    return wav.getvalue()


def _lines(pattern: str, header: str = "") -> bytes:
    return (header + "".join(pattern.format(id=key, text=text) + "\n" for key, text in TEXTS.items())).encode()


def _json_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _lhotse() -> list[dict[str, bytes]]:
    sources = {key: [{"type": "file", "channels": [0, 1], "source": f"wavs/{key}.wav"}] for key in TEXTS}
    recordings = [{"id": key, "sources": sources[key], "transforms": [{"name": "Resample"}]} for key in TEXTS]
    spoken = [{"recording_id": key, "start": 0.1, "duration": 0.8, "channel": 1, "text": TEXTS[key]} for key in TEXTS]
    cuts = [{"type": "MonoCut", "start": 0, "recording": r, "supervisions": [s]} for r, s in zip(recordings, spoken)]
    return [
        {"cuts.jsonl.gz": gzip.compress(_json_lines(cuts), mtime=0)},
        {"supervisions.jsonl": _json_lines(spoken), "recordings.jsonl": _json_lines(recordings)},
    ]


@functools.cache
def samples() -> list[Case]:
    wavs = {key: _wav(pitch) for pitch, key in enumerate(TEXTS, 3)}
    nemo = [{"audio_filepath": f"wavs/{key}.wav", "text": TEXTS[key], "offset": 0.1, "duration": 0.8} for key in TEXTS]
    by_id = {key: {"wav": f"{{data_root}}/wavs/{key}.wav", "words": TEXTS[key], "length": 1} for key in TEXTS}
    nested = [{"audio": "wavs/a.wav", "segments": [{"start": 0, "end": 0.5, "text": text} for text in TEXTS.values()]}]
    embedded = [{"audio": {"bytes": wavs[key], "path": key}, "sentence": TEXTS[key]} for key in TEXTS]
    arrays = [{"audio": {"array": [0.1, -0.1] * 200, "sampling_rate": RATE}, "text": text} for text in TEXTS.values()]
    kaldi = {"wav.scp": _lines("{id} wavs/{id}.wav"), "text": _lines("{id} {text}")}
    cues = b"1\n00:00:00,100 --> 00:00:00,500\n<i>good</i>\n\n2\n00:00:00,500 --> 00:00:00,900\nmorning\n"
    layouts = [
        {"calls.csv": _lines("wavs/{id}.wav,0.1,0.9,A,train,say {id}", "path,start,end,channel,split,text\n")},
        {"calls.csv": _lines('{id};"say\n{id}";100;800', "A title\nfile;words;start_ms;duration_ms\n")},
        {"list.txt": _lines("wavs/{id}.wav|speaker|{text}")},
        {"list.txt": _lines("wavs/{id}.wav {text}")},
        {"metadata.csv": _lines("{id}|{text}|{text}")},
        {"train.tsv": _lines("x\t{id}.wav\t{text}\t2", "client_id\tpath\tsentence\tup_votes\n")},
        {"manifest.jsonl": _json_lines(nemo)},
        {"array.json": json.dumps(nemo, indent=1).encode()},
        {"speechbrain.json": json.dumps(by_id, indent=1).encode()},
        {"recordings.json": json.dumps(nested).encode()},
        {"train.jsonl": _json_lines(nemo), "test.jsonl": _json_lines(nemo)},
        kaldi,
        kaldi | {"segments": _lines("{id} {id} 0.1 0.9"), "text": _lines("{id} {text}\tspeaker")},
        {"wavs/1-2.trans.txt": _lines("{id} {text}")},
        *_lhotse(),
        {"train-0.parquet": formats.arrow_sample(pa.Table.from_pylist(embedded))},
        {"train-0.parquet": formats.arrow_sample(pa.Table.from_pylist(nemo))},
        {"train/data.arrow": formats.arrow_sample(pa.Table.from_pylist(arrays), "arrow")},
        {"wavs/a.txt": b"good morning\n", "wavs/b.lab": b"hello\n", "wavs/c.normalized.txt": b"nine\n"},
        {"wavs/a.srt": cues, "wavs/b.vtt": b"WEBVTT\n\n" + cues.replace(b",", b".")},
        {"all.stm": _lines("{id} 1 ann 0.1 0.9 <o,f0,female> {text}", ";; a comment\n")},
        {"wavs/a.txt": b"0.1 0.5 good\n0.5 0.9 morning\n", "wavs/b.txt": b"0.1\t0.9\thello\n"},
    ]
    audio = {f"wavs/{key}.wav": wav for key, wav in wavs.items()}
    return [
        Case(
            {f"corpus/{name}": data for name, data in (files | audio).items()}, {"path": "corpus", "decode": not number}
        )
        for number, files in enumerate(layouts)
    ]


def mutate(case: Case, random: Random) -> None:
    names = [name for name in case.files if not name.endswith(".wav") or random.random() < 0.03]
    if names:
        formats.mutate_file(case, name := random.choice(names), random, WORDS)
        if random.random() < 0.3:
            case.call["path"] = name
    if random.random() < 0.2:
        key = random.choice(list(OPTIONS))
        case.call[key] = random.choice(OPTIONS[key])
    case.call |= {"decode": random.random() < 0.3, "split": random.choice(["train", "train", "test", None])}


def run(call: dict[str, Any]) -> None:
    path, options = Path(call["path"]).absolute(), Options.parse({key: call[key] for key in call if key in OPTIONS})
    if call["decode"]:
        load_splits(path, None, None, options, str.strip, lambda text, frames: None).train[0]
    else:
        read_corpus(path, Reading(options, call.get("split", "train")))
