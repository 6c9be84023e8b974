"""A file's text."""

from __future__ import annotations

import contextlib
import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from resilient import InputError
from resilient.common.schema import Kind

from .compression import read_bytes

# Bytes that fit several are in the first: Windows-1252 fits nearly any, and UTF-8 hardly ever fits by chance.
UNICODE = ("utf_32", "utf_16", "utf_8", "utf_16_le", "utf_16_be")
UNICODE_OR_WESTERN = (*UNICODE, "cp1252")
# What another script, or UTF-8 with a broken byte, looks like in Windows-1252.
_GARBLED = re.compile("[¡-ÿ]{3}|Ã[\xa0-¿]")


def _is_an_encoding(name: Any) -> bool:
    try:
        return b"\0\0\0\0".decode(name) is not None
    except (LookupError, TypeError, ValueError):
        return False


ENCODING = Kind("an encoding's name, such as cp1251 or shift_jis", _is_an_encoding)


@dataclass(frozen=True)
class Text:
    """`content` has "\\n" for every kind of line end, and no byte-order marks. `encoding` is what it was read as."""

    path: Path
    content: str
    encoding: str

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        for number, line in enumerate(io.StringIO(self.content), 1):
            if not line.isspace():
                yield number, line.removesuffix("\n")


def read_text(
    path: Path, encoding: str | None = None, *, allowed: tuple[str, ...] = UNICODE, key: str = "recipe.encoding"
) -> Text:
    """Read a file, compressed or not, in `encoding` or else one of `allowed`. A refusal names `key` as the remedy."""
    data, encoding = read_utf8(path, encoding, allowed=allowed, key=key)
    return Text(path, data.decode(), encoding)


def read_utf8(
    path: Path, encoding: str | None = None, *, allowed: tuple[str, ...] = UNICODE, key: str = "recipe.encoding"
) -> tuple[bytes, str]:
    """The content that `read_text` gives, but in UTF-8, and the file's encoding. A plain file is not copied."""
    data = read_bytes(path)
    if encoding or not data.isascii() or b"\0" in data:
        content, encoding = _decode_as(path, data, encoding, key) if encoding else _decode(path, data, allowed, key)
        data = content.replace("\ufeff", "").encode(errors="replace")  # Joined files have a mark in the middle.
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (at := data.find(0)) >= 0:
        line = data.count(b"\n", 0, at) + 1
        raise InputError(f"{path} line {line} holds a NUL byte: the file is damaged, or is not text")
    return data.removesuffix(b"\x1a"), encoding or "utf_8"  # DOS ended a file with Ctrl-Z.


def _decode_as(path: Path, data: bytes, encoding: str, key: str) -> tuple[str, str]:
    # The key holds for all the files of a run, and must not garble those that were saved as UTF-8.
    with contextlib.suppress(UnicodeError):
        if not data.isascii():
            return data.decode(), "utf_8"
    try:
        return data.decode(encoding), encoding
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path} line {line} is not in {encoding}, which {key} names") from None


def _decode(path: Path, data: bytes, allowed: tuple[str, ...], key: str) -> tuple[str, str]:
    # The library's own ranking is made for prose: in a table, it prefers "MÃœNCHEN" to "MÜNCHEN".
    matches = from_bytes(data, cp_isolation=list(allowed), threshold=math.inf, preemptive_behaviour=False)
    match = min(filter(_is_legible, matches), key=lambda m: ("\0" in str(m), allowed.index(m.encoding)), default=None)
    if match is None:
        names = "UTF-8, UTF-16 or " + ("Windows-1252" if "cp1252" in allowed else "UTF-32")
        raise InputError(f"{path} is not text in {names}. Name its encoding, as in {key}=cp1251, or save it as UTF-8.")
    return str(match), match.encoding


def _is_legible(match: CharsetMatch) -> bool:
    if match.encoding in ("utf_16_le", "utf_16_be"):  # With no mark, any bytes fit, but real text has some ASCII.
        head = str(match)[:1000]
        return 10 * sum(" " <= character <= "~" for character in head) > len(head)
    return match.encoding != "cp1252" or not _GARBLED.search(str(match))
