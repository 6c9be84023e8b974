"""The one corpus reader: works out what a path holds, and lists its clips without decoding them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from resilient import InputError

from ..files.compression import inner_suffix, read_bytes
from ..files.tables import WORKBOOK_SUFFIXES
from .clip import Clip, Entry
from .kaldi import kaldi_file, read_kaldi, read_librispeech
from .manifest import read_manifest
from .parquet import SHARD_SUFFIXES, read_parquet
from .paths import MAX_DEPTH, files_under, has_audio_suffix
from .reading import SPLIT_KEYS, Ambiguous, Reading, split_of
from .sidecars import read_sidecars
from .table import read_stm, read_table

Layouts = dict[str, Callable[[Reading], Iterable[Entry]]]  # the ways to read a folder, by what the user would name

_USUAL_INDEXES = ("metadata.csv", "metadata.jsonl", "manifest.jsonl", "manifest.json", "metadata.parquet")
_COMMON_VOICE = {"validation": "dev.tsv", "test": "test.tsv"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_KINDS = ((".csv", ".tsv", *_JSON_SUFFIXES, *WORKBOOK_SUFFIXES), (".txt", ".list"), SHARD_SUFFIXES)
_LISTING_SUFFIXES = {suffix for kind in _KINDS for suffix in kind}
_CACHED_SHARD = r"cache-[0-9a-f_of]+\.arrow"  # `Dataset.map` leaves a copy of the rows beside the saved ones.
_EXPECTED = (
    "metadata.csv (LJSpeech), train.tsv (Common Voice), wav.scp (Kaldi), *.trans.txt (LibriSpeech), a JSON-lines "
    "manifest, Parquet files, or a .txt or .lab file for each recording"
)
_MOST_TRIED = 20  # More files or folders than this are not rival indexes, but one for each recording or speaker.


def read_corpus(path: Path, reading: Reading | None = None) -> list[Entry]:
    """Lists every entry in the corpus's own order. Raises InputError if the path holds no corpus."""
    reading = reading or Reading()
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        entries = list(_read(path, replace(reading, root=path if path.is_dir() else None), set()))
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}") from None
    if not entries:
        raise InputError(f"{path} lists no clips")
    if path.is_dir() and reading.split:
        _warn_of_mixed_splits(path, entries, reading)
    return _with_speakers(entries, reading)


def is_manifest(path: Path) -> bool:
    suffix = inner_suffix(path)
    if suffix in (*_JSON_SUFFIXES, *SHARD_SUFFIXES, *WORKBOOK_SUFFIXES):
        return suffix in _JSON_SUFFIXES
    ascii_only = re.sub(rb"[^\n -~]", b"", read_bytes(path)[:4096])  # so that the encoding does not matter
    return re.match(rb'(.*\n){,4}[\s\[]*\{\s*"', ascii_only) is not None


def _read(path: Path, reading: Reading, seen: set[Path]) -> Iterable[Entry]:
    name = path.name.lower()
    if path.is_dir():
        return _read_folder(path, reading, seen)
    if has_audio_suffix(name) or inner_suffix(path) in (".srt", ".vtt", ".tar", ".tgz", ".xls", ".ods"):
        raise InputError(f"{path} is not a corpus. Name an unpacked folder, or a CSV, XLSX, JSON or Parquet index.")
    if name.endswith(SHARD_SUFFIXES):
        return read_parquet(path, reading)
    if name.removesuffix(".txt") in ("wav.scp", "text", "segments") and kaldi_file(path.parent, "wav.scp"):
        return read_kaldi(path.parent, reading)
    if inner_suffix(path) == ".stm":
        return read_stm(path, reading)
    if name.endswith(".trans.txt"):
        return read_librispeech(path, reading)
    return (entry for entry, _ in read_manifest(path, reading)) if is_manifest(path) else read_table(path, reading)


def _read_folder(folder: Path, reading: Reading, seen: set[Path]) -> Iterable[Entry]:
    """Tries the layouts in turn, and takes the only one of its turn that gives recordings with transcripts."""
    if len(folder.parts) - len((reading.root or folder).parts) > MAX_DEPTH:
        raise InputError(f"{reading.root} has folders nested deeper than the limit of {MAX_DEPTH}")
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    if kaldi_file(folder, "wav.scp"):
        return read_kaldi(folder, reading)
    children = {path.name.lower(): path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$"))}
    for name in (*_USUAL_INDEXES, _COMMON_VOICE.get(str(reading.split)), "train.tsv", "validated.tsv"):
        if name in children:
            return _read(children[name], reading, seen)
    failures: list[InputError] = []
    unusable: list[Entry] = []
    for layouts in _layouts(folder, list(children.values()), reading, seen):
        sensible: dict[str, tuple[list[Entry], Reading]] = {}
        for name, read in layouts.items():
            try:
                entries = list(read(trial := replace(reading, notes=[], warnings=[])))
            except Ambiguous:
                raise
            except InputError as error:
                failures.append(error)
            else:
                unusable = unusable or entries
                sensible |= {name: (entries, trial)} if any(_usable(entries)) else {}
        if len(sensible) > 1 and len({frozenset(_usable(entries)) for entries, _ in sensible.values()}) > 1:
            raise Ambiguous(
                f"{folder} can be read in several ways: {', '.join([*sensible][:8])}. "
                f"Name one, or a list of them, with {reading.key(SPLIT_KEYS[reading.split or 'train'])}."
            )
        for entries, trial in sensible.values():
            reading.notes.extend(trial.notes)
            reading.warnings.extend(trial.warnings)
            return entries
    if unusable:  # They say best what is wrong, such as that their audio is missing.
        return unusable
    raise next(iter(failures), InputError(f"{folder} holds no transcripts: expected {_EXPECTED}"))


def _layouts(folder: Path, children: list[Path], reading: Reading, seen: set[Path]) -> Iterator[Layouts]:
    """First the parts that are named after the split, then the folder as a whole, then what else is in it."""

    def together(paths: Sequence[Path]) -> Layouts:
        return {path.name: lambda trial: (e for part in paths for e in _read(part, trial, seen)) for path in paths[:1]}

    def each(paths: Sequence[Path]) -> Layouts:
        return {path.name: functools.partial(_read, path, seen=seen) for path in paths[:_MOST_TRIED]}

    def of_split(paths: Sequence[Path], split: str | None = reading.split) -> list[Path]:
        return [path for path in paths if split_of(path.name) == split]

    stems = {path.stem for path in children if has_audio_suffix(path.name)}  # train.txt may be that of train.wav
    parts = [p for p in children if p.is_dir() or (inner_suffix(p) in _LISTING_SUFFIXES and p.stem not in stems)]
    splits = {split_of(path.name) for path in parts} - {None}
    others = {path for path in parts if reading.split in splits and split_of(path.name) not in (reading.split, None)}
    if others and reading.split == "train":
        keys = " and ".join([reading.key(key) for split, key in SPLIT_KEYS.items() if split in splits][1:])
        reading.notes.append(f"Training uses the train split of {folder}. For its others, give it as {keys} too.")
    parts = [path for path in parts if path not in others]
    indexes, lists, shards = ([path for path in parts if inner_suffix(path) in kind] for kind in _KINDS)
    # Of Lhotse's files, cuts hold all that the others do, and supervisions lead to their recordings.
    for kind in ("cuts", "supervisions"):
        indexes = [path for path in indexes if re.search(rf"{kind}.*\.json", path.name.lower())] or indexes
    shards = [path for path in shards if not re.fullmatch(_CACHED_SHARD, path.name)] or shards
    folders = [path for path in parts if path.is_dir() and not folder.resolve().is_relative_to(path.resolve())]
    if reading.split:
        yield each(of_split(indexes)) | together(of_split(shards))
        yield together(of_split(folders))
    level, unwanted = len(folder.parts), {path.name for path in others}
    files = [path for path in files_under(folder) if path.parts[level] not in unwanted]
    if transcripts := [path for path in files if path.name.lower().endswith(".trans.txt")]:
        yield together(transcripts)
        return
    layouts = each(indexes) | together([path for path in files if inner_suffix(path) == ".stm"])
    for split in (None, *SPLIT_KEYS):
        layouts |= together(of_split(shards, split))
    name = f"a text file for each recording (for these, set {reading.key('text_column')} to their suffix)"
    yield layouts | {name: functools.partial(read_sidecars, folder, files)}
    yield each(of_split(lists) or [path for path in lists if "readme" not in path.name.lower()])
    listing = {path.parts[level] for path in files if inner_suffix(path) in (*_LISTING_SUFFIXES, ".scp")}
    yield each([path for path in of_split(folders, None) if path.name in listing])
    yield {name: functools.partial(read_sidecars, folder, files, tagged=True)}


def _usable(entries: Iterable[Entry]) -> Iterator[tuple[object, ...]]:
    for clip in entries:
        if isinstance(clip, Clip) and clip.text and Path(clip.path).is_file():
            yield os.path.normpath(clip.path), clip.text, clip.start, clip.end


def _warn_of_mixed_splits(folder: Path, entries: Sequence[Entry], reading: Reading) -> None:
    root = os.path.normpath(folder.absolute()) + os.sep
    paths = (entry.path for entry in entries if isinstance(entry, Clip) and entry.path.startswith(root))
    folders = {path[len(root) :].rpartition(os.sep)[0] for path in paths}
    named = sorted({name for inside in folders for name in Path(inside).parts[:2] if split_of(name)})
    if len(set(map(split_of, named))) > 1:
        reading.warnings.append(f"{folder}: the clips of {', '.join(named)} are all read as one split.")


def _with_speakers(entries: list[Entry], reading: Reading) -> list[Entry]:
    """LibriSpeech, VCTK and their kin start a recording's name with that of its speaker's folder."""

    def speaker(clip: Clip) -> str:
        *folders, name = clip.path.rsplit(os.sep, 3)
        first = re.split("[-_]", name, maxsplit=1)[0]
        return first if first in folders and not split_of(first) else ""

    if not all(speaker(entry) and not entry.speaker for entry in entries if isinstance(entry, Clip)):
        return entries
    reading.notes.append("The speakers are taken from the folders that the recordings are named after.")
    return [replace(entry, speaker=speaker(entry)) if isinstance(entry, Clip) else entry for entry in entries]
