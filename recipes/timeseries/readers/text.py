"""A file's text, however it was encoded."""

from __future__ import annotations

import codecs
import gzip
import zlib
from pathlib import Path

from resilient import InputError

MAX_BYTES = 4 << 30
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def read_text(path: Path) -> str:
    """The whole text, unpacked if it is gzip, with "\\n" for every kind of line end."""
    data = _read_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and data[:200].count(0) > len(data[:200]) // 4:
        encodings = ["utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"]
    for encoding in encodings or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise InputError(f"{path} line {line} holds a NUL byte: the file is damaged, or is not text")
        if not text or text.isspace():
            raise InputError(f"{path} is empty")
        return text
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def _read_bytes(path: Path) -> bytes:
    too_large = InputError(f"{path} holds more than {MAX_BYTES >> 30} GiB of text. Convert it to Parquet.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return file.read()
            unpacked, pieces = gzip.GzipFile(fileobj=file), []
            while piece := unpacked.read(1 << 24):
                pieces.append(piece)
                if unpacked.tell() > MAX_BYTES:
                    raise too_large
            return b"".join(pieces)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
