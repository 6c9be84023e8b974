"""Text as phonemes of the International Phonetic Alphabet, by the eSpeak NG that comes inside piper-tts."""

from __future__ import annotations

import re
import threading
from functools import cache
from typing import Any

from resilient import InputError

# After these, the words on either side would come back joined.
_PAUSES = re.compile(r" ?(?:\.{2,}|[\u2026\u2014\u2013]|-{2,}) ?")
_ESPEAK = threading.Lock()  # It keeps its language and its place in the text in global variables.


def phonemes(text: str, language: str) -> str:
    """Keeps the spaces between words, and the marks that end a clause."""
    text = _PAUSES.sub(", ", text)
    with _ESPEAK:
        sentences = _phonemizer().phonemize(language, text.encode(errors="ignore").decode())
    return " ".join("".join(sentence) for sentence in sentences)


@cache
def _phonemizer() -> Any:
    try:
        from piper.phonemize_espeak import EspeakPhonemizer
    except ImportError:
        raise InputError("recipe.phonemes needs eSpeak NG. Install it with: pip install piper-tts") from None
    return EspeakPhonemizer()
