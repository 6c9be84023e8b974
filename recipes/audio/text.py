"""Transcripts as sequences of characters, in any script."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

# What terminals and editors leave behind. Joiners stay, since some scripts spell with them.
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x1f\x7f-\x9f]")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def tidy(text: str) -> str:
    """Gives one spelling to texts that look the same: composed accents, straight quotes and single spaces."""
    text = _INVISIBLE.sub("", _CONTROLS.sub(" ", text)).translate(_QUOTES)
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold(text: str) -> str:
    """Lower-cases a tidy text and drops its punctuation, apart from apostrophes within words."""
    kept = "".join(" " if unicodedata.category(c).startswith("P") and c != "'" else c for c in text.lower())
    return " ".join(word for word in (word.strip("'") for word in kept.split()) if word)


class Vocabulary:
    """Numbers characters from 1. Zero is the model's own: the CTC blank, or the end of the text.

    The characters of `known` keep their order, and the others in `texts` follow, sorted. One string in place of
    `texts` is a saved alphabet, and keeps its order too.
    """

    def __init__(self, texts: Iterable[str], known: str = "") -> None:
        found = texts if isinstance(texts, str) else sorted({character for text in texts for character in text})
        self.characters = "".join(dict.fromkeys([*known, *found]))
        self._ids = {character: index for index, character in enumerate(self.characters, 1)}

    def __len__(self) -> int:
        return len(self.characters) + 1

    def encode(self, text: str) -> list[int]:
        """Skips the characters that it does not know."""
        return [self._ids[character] for character in text if character in self._ids]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.characters[index - 1] for index in ids if index)
