"""A file's bytes, unpacked if it is compressed."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from resilient import InputError

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_BYTES = 4 << 30
# A small file that unpacks to gigabytes is refused long before MAX_BYTES.
MAX_RATIO = 200
ANY_RATIO_BYTES = 128 << 20


def inner_suffix(path: Path) -> str:
    """The suffix in lower case, under that of any compression: ".csv" for sales.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in SUFFIXES else path).suffix.lower()


def read_bytes(path: Path) -> bytes:
    """The content of a file that is plain, compressed once, or alone in a zip archive."""
    require_plain_file(path)
    pieces, unpacked = [], 0
    with library_errors(path, "cannot be read"):
        require_size(path, size := path.stat().st_size)
        with _open(path) as file:
            while piece := file.read(max(size, 1 << 22)):
                pieces.append(piece)
                require_size(path, unpacked := unpacked + len(piece))
    return b"".join(pieces)


def require_plain_file(path: Path) -> None:
    """A pipe or a device might never end."""
    if not path.is_file():
        raise InputError(f"{path} is not a plain file" if os.path.lexists(path) else f"{path} does not exist")


def require_size(path: Path, unpacked: int) -> None:
    if unpacked > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GiB. Convert it to Parquet.")
    if unpacked > max(ANY_RATIO_BYTES, MAX_RATIO * path.stat().st_size):
        raise InputError(f"{path} unpacks to more than the limit of {MAX_RATIO} times its size. Unpack it yourself.")


@contextmanager
def library_errors(path: Path | str, problem: str) -> Iterator[None]:
    """On a damaged file, each codec and parser raises exceptions of its own kinds."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
        raise InputError(f"{path} {problem}: {reason}") from None


@contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip":
        with xopen(path.absolute(), "rb", threads=0) as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        # macOS adds a hidden file for each one that it packs.
        names = [name for name in archive.namelist() if not name.endswith("/") and Path(name).name[:1] != "."]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it, and name the one to read.")
        with archive.open(names[0]) as file:
            yield file
