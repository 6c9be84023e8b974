"""Fits the tokens of a CTC model to a corpus."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .library import transformers

_SPECIAL = ("pad_token", "unk_token", "bos_token", "eos_token", "word_delimiter_token")
_NEW_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "word_delimiter_token": "|"}


def fit_alphabet(old: Any, outputs: int, texts: Iterable[str]) -> tuple[Any, list[int]]:
    """A tokenizer that writes all of `texts`, and for each of its first tokens the row of the old head that it keeps.

    The old tokens are kept if they cover most of the text. `old` is None for a model without a head.
    """
    counts = Counter(character for text in texts for character in text if character != " ")
    known = {} if old is None else {token: row for token, row in old.get_vocab().items() if row < outputs}
    known = _in_the_case_of(counts, dict(sorted(known.items(), key=lambda item: item[1])))
    if 2 * sum(counts[token] for token in known) <= counts.total():
        known = {}
    special = _NEW_SPECIAL | {key: token for key in _SPECIAL if (token := getattr(old, key, None)) in known}
    tokens = dict.fromkeys([*known, *special.values(), *sorted(counts)])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "vocab.json")).write_text(json.dumps({token: row for row, token in enumerate(tokens)}))
        tokenizer = transformers().Wav2Vec2CTCTokenizer(str(path), **dict.fromkeys(_SPECIAL) | special)
    return tokenizer, list(known.values())


def _in_the_case_of(counts: Mapping[str, int], known: dict[str, int]) -> dict[str, int]:
    """A model that writes only capitals need not learn its letters again for a corpus in lower case."""
    letters = {token: token.swapcase() for token in known if len(token) == len(token.swapcase()) == 1}
    swapped = {letters.get(token, token): row for token, row in known.items()}
    covers_more = sum(counts.get(token, 0) for token in swapped) > sum(counts.get(token, 0) for token in known)
    return swapped if covers_more and len(swapped) == len(known) else known


def letters_of(tokenizer: Any) -> list[str]:
    """What each token writes."""
    written = dict.fromkeys([getattr(tokenizer, key) for key in _SPECIAL], "") | {tokenizer.word_delimiter_token: " "}
    return [written.get(token, token) for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
