"""The one corpus reader: works out what a path holds, and lists its clips without decoding them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from resilient import InputError

from .clip import Clip, Entry
from .columns import has_audio_suffix
from .kaldi import kaldi_file, read_kaldi, read_librispeech
from .lines import read_lines
from .manifest import read_manifest
from .parquet import SHARD_SUFFIXES, read_parquet
from .reading import SPLIT_KEYS, Reading, split_of
from .sidecars import read_sidecars
from .table import read_table

_USUAL_INDEXES = ("metadata.csv", "metadata.jsonl", "manifest.jsonl", "manifest.json", "metadata.parquet")
_COMMON_VOICE = {"validation": "dev.tsv", "test": "test.tsv"}
_INDEX_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".json.gz", ".jsonl.gz")
_NOT_INDEXES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")  # Hugging Face's own
_CACHED_SHARD = r"cache-[0-9a-f_of]+\.arrow"  # `Dataset.map` leaves a copy of the rows beside the saved ones.


def read_corpus(path: Path, reading: Reading | None = None) -> list[Entry]:
    """Lists every entry in the corpus's own order. Raises InputError if the path holds no corpus."""
    reading = reading or Reading()
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        entries = list(_read(path, reading))
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}") from None
    if not entries:
        raise InputError(f"{path} lists no clips")
    if path.is_dir() and reading.split:
        _warn_of_mixed_splits(path, entries, reading)
    return entries


def is_manifest(path: Path) -> bool:
    if path.suffix.lower() in SHARD_SUFFIXES:
        return False
    if path.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson")):
        return True
    return any(re.match(r'\s*(\[\s*)?\{\s*"', line) for _, line in islice(read_lines(path), 5))


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files that are not hidden, in sorted order. Follows links, and visits each folder once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _read(path: Path, reading: Reading) -> Iterable[Entry]:
    return _read_folder(path, reading) if path.is_dir() else _read_file(path, reading)


def _read_file(path: Path, reading: Reading) -> Iterable[Entry]:
    name = path.name.lower()
    if has_audio_suffix(name):
        raise InputError(f"{path} is one recording. Name a corpus, which lists recordings with their transcripts.")
    if name.endswith((".tar.gz", ".bz2", ".xz", ".zip", ".tar", ".tgz")):
        raise InputError(f"{path} is an archive. Unpack it first.")
    if name.endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f"{path} is not a text file. Save it as CSV in UTF-8.")
    if name.endswith(SHARD_SUFFIXES):
        return read_parquet(path, reading)
    if name.removesuffix(".txt") in ("wav.scp", "text", "segments") and kaldi_file(path.parent, "wav.scp"):
        return read_kaldi(path.parent, reading)
    if name.endswith(".trans.txt"):
        return read_librispeech(path, reading)
    if next(read_lines(path), None) is None:
        raise InputError(f"{path} is empty")
    return (entry for entry, _ in read_manifest(path, reading)) if is_manifest(path) else read_table(path, reading)


def _read_folder(folder: Path, reading: Reading) -> Iterable[Entry]:
    if kaldi_file(folder, "wav.scp"):
        return read_kaldi(folder, reading)
    children = {path.name.lower(): path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}
    for name in (*_USUAL_INDEXES, _COMMON_VOICE.get(str(reading.split)), "train.tsv", "validated.tsv"):
        if name in children:
            return _read_file(children[name], reading)
    files = list(files_under(folder))
    if transcripts := [path for path in files if path.name.lower().endswith(".trans.txt")]:
        return (entry for transcript in transcripts for entry in read_librispeech(transcript, reading))
    indexes = _indexes([path for name, path in children.items() if name.endswith(_INDEX_SUFFIXES)])
    if len(indexes) == 1:
        try:
            return list(_read_file(indexes[0], reading))
        except InputError:  # It may list speakers, say.
            if entries := read_sidecars(folder, files, reading):
                return entries
            raise
    shards = [path for name, path in children.items() if name.endswith(SHARD_SUFFIXES)]
    shards = [path for path in shards if not re.fullmatch(_CACHED_SHARD, path.name)] or shards
    lists = [path for name, path in children.items() if name.endswith((".txt", ".list")) and "readme" not in name]
    subfolders = [path for path in children.values() if path.is_dir() and not _leads_back(path)]
    if (wanted := _of_split(folder, indexes, reading)) and len(wanted) == 1:
        return _read_file(wanted[0], reading)
    if wanted := _of_split(folder, shards, reading) or _of_split(folder, subfolders, reading):
        return (entry for path in wanted for entry in _read(path, reading))
    if shards and len({split_of(path.name) for path in shards}) == 1:
        return (entry for path in shards for entry in read_parquet(path, reading))
    if entries := read_sidecars(folder, files, reading):
        return entries
    if several := indexes or shards or (lists if len(lists) > 1 else []):
        raise InputError(f"{folder} holds several indexes. Name one: {', '.join(path.name for path in several[:8])}")
    if len(subfolders) == 1 and any(path.name.lower().endswith(_INDEX_SUFFIXES + SHARD_SUFFIXES) for path in files):
        return _read_folder(subfolders[0], reading)
    if lists:
        return _read_file(lists[0], reading)
    raise InputError(
        f"{folder} holds no transcripts: expected metadata.csv (LJSpeech), train.tsv (Common Voice), wav.scp (Kaldi), "
        "*.trans.txt (LibriSpeech), a JSON-lines manifest, Parquet files, or a .txt or .lab file for each recording"
    )


def _leads_back(path: Path) -> bool:
    return path.parent.resolve().is_relative_to(path.resolve())


def _indexes(paths: list[Path]) -> list[Path]:
    """Of Lhotse's files, cuts hold all that the others do, and supervisions lead to their recordings."""
    for kind in ("cuts", "supervisions"):
        if lhotse := [path for path in paths if kind in path.name.lower() and ".json" in path.name.lower()]:
            return lhotse
    return [path for path in paths if path.name.lower() not in _NOT_INDEXES]


def _of_split(folder: Path, paths: Sequence[Path], reading: Reading) -> list[Path]:
    wanted = [path for path in paths if reading.split and split_of(path.name) == reading.split]
    others = {split_of(path.name) for path in paths} - {reading.split}
    if wanted and reading.split == "train" and (unread := [split for split in SPLIT_KEYS if split in others]):
        keys = " and ".join(reading.key(SPLIT_KEYS[split]) for split in unread)
        reading.notes.append(f"Training uses the train split of {folder}. For its others, give it as {keys} too.")
    return wanted


def _warn_of_mixed_splits(folder: Path, entries: Sequence[Entry], reading: Reading) -> None:
    root = os.path.normpath(folder.absolute()) + os.sep
    paths = (entry.path for entry in entries if isinstance(entry, Clip) and entry.path.startswith(root))
    folders = {path[len(root) :].rpartition(os.sep)[0] for path in paths}
    named = sorted({name for inside in folders for name in Path(inside).parts[:2] if split_of(name)})
    if len(set(map(split_of, named))) > 1:
        reading.warnings.append(f"{folder}: the clips of {', '.join(named)} are all read as one split.")
