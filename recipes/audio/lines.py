"""Reads a text file line by line, however an editor saved it."""

from __future__ import annotations

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resilient import InputError

MAX_LINE_LENGTH = 1_000_000


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields (line number, line) for each line that is not blank. Only CR and LF end a line."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe might never end, and is read twice here.
            raise InputError(f"{path} is not a plain file")
        encoding = _encoding(path)
        # Undecodable bytes are found line by line, so that the message can name the line.
        with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 2), ""), 1):
                line = line.rstrip("\n")
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(f"{path}:{number} is longer than the limit of {MAX_LINE_LENGTH:,} characters")
                if not _is_text(line):
                    raise InputError(f"{path}:{number} is not UTF-8 or UTF-16 text. Save the file as UTF-8.")
                # Joined files carry a byte-order mark in the middle, and DOS ended a file with Ctrl-Z.
                line = line.strip("\ufeff\x1a")
                if line.strip():
                    yield number, line
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path} is damaged, or is not compressed with gzip") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _open(path: Path, mode: str, **options: Any) -> Any:
    return gzip.open(path, mode, **options) if path.suffix.lower() == ".gz" else path.open(mode, **options)


def _encoding(path: Path) -> str:
    with _open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 10 + 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_text(line: str) -> bool:
    try:
        line.encode()
    except UnicodeError:
        return False
    return "\0" not in line
