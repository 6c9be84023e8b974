"""Parquet and Arrow files, as Hugging Face's data sets come. Audio that they embed is copied to the cache."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import xxhash

from resilient import InputError

from ..files.compression import library_errors, require_plain_file
from .cache import cache_folder, store
from .clip import Clip, Entry, Refused
from .manifest import flattened
from .reading import Reading
from .rows import Row, read_rows

SHARD_SUFFIXES = (".parquet", ".arrow")
_ROWS_AT_ONCE = 32


def read_parquet(path: Path, reading: Reading) -> Iterator[Entry]:
    rows: list[Row] = []
    places = []
    for number, row in enumerate(_rows(path), 1):
        places.append(f"{path}, row {number}")
        try:
            rows.append((places[-1], flattened({name: _unpacked(value) for name, value in row.items()})))
        except InputError:
            raise
        except (ValueError, TypeError, OverflowError, soundfile.LibsndfileError) as error:
            rows.append(Refused(places[-1], f"its audio cannot be read ({error})"))
    copies = str(_folder())
    for index, entry in read_rows(path, rows, reading, path.suffix[1:].title()):
        yield (
            replace(entry, label=places[index]) if isinstance(entry, Clip) and entry.path.startswith(copies) else entry
        )


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow  # Slow to import, and seldom needed.
    import pyarrow.parquet

    require_plain_file(path)
    # From a map, a damaged length cannot make the library set aside more memory than the file has.
    with library_errors(path, "is damaged"), pyarrow.memory_map(str(path)) as file:
        if path.suffix.lower() == ".parquet":
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, use_threads=False)
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # The library follows offsets unchecked, even out of its memory.
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(first, _ROWS_AT_ONCE).to_pylist()


def _unpacked(value: Any) -> Any:
    """Puts a file's path in the place of audio."""
    if isinstance(value, dict) and "bytes" in value:
        value = value["bytes"] or value.get("path")
    elif isinstance(value, dict) and value.keys() >= {"array", "sampling_rate"}:
        samples = np.asarray(value["array"], np.float64).T
        if samples.ndim not in (1, 2):
            raise ValueError("it is no list of samples")
        samples = samples / max(1, np.abs(samples).max(initial=0))
        soundfile.write(wav := io.BytesIO(), samples, value["sampling_rate"], "PCM_24", format="WAV")
        value = wav.getvalue()
    if isinstance(value, bytes) and b"\0" not in value:  # Some writers store texts as bytes.
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return _copied(value) if isinstance(value, bytes) else value


def _copied(content: bytes) -> str:
    digest = xxhash.xxh3_128_hexdigest(content)
    path = _folder() / digest[:2] / f"{digest}.wav"  # The decoder goes by the content, whatever the suffix.
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return str(path)
    if not store(path, content):
        raise InputError(f"embedded audio cannot be copied to {cache_folder()}. Set RESILIENT_CACHE.")
    return str(path)


def _folder() -> Path:
    return cache_folder() / "embedded"
