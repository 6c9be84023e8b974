"""Numbers and common symbols as English words. inflect gives the words, and the rules here say how a number is read."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

_MOST_DIGITS = 15  # A longer number is a code, and is read digit by digit.
_NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)*|(?<![\w.])\.\d+)"
_CURRENCIES = {"$": ("dollar", "cent"), "£": ("pound", "penny"), "€": ("euro", "cent"), "¥": ("yen", "")}
_PLURALS = {"penny": "pence", "yen": "yen", "half": "halves"}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
SYMBOLS = {"&": "and", "%": "percent", "+": "plus", "=": "equals", "@": "at", "\u00d7": "times", "°": "degrees"}
SYMBOLS |= {"½": "one half", "¼": "one quarter", "¾": "three quarters", "$": "dollars", "£": "pounds", "€": "euros"}


def spell_out(text: str) -> str:
    """Takes a tidy text. One without numbers or symbols comes back as it is."""
    for pattern, read in _RULES:
        text = re.sub(pattern, partial(_replace, read), text, flags=re.IGNORECASE)
    return " ".join(text.split())


def _replace(read: Callable[..., str], match: re.Match[str]) -> str:
    """Keeps the words from running into their neighbours, as in "mp3" or "r&d"."""
    before, after = match.string[max(0, match.start() - 1) : match.start()], match.string[match.end() : match.end() + 1]
    groups = (group and group.lower() for group in match.groups())
    return " " * _is_spoken(before) + read(*groups) + " " * _is_spoken(after)


def _is_spoken(character: str) -> bool:
    return character.isalnum() or character in SYMBOLS


@cache
def _inflect() -> Any:
    import inflect  # It takes seconds, so a text without numbers does not wait for it.

    return inflect.engine()


def _whole(digits: str | int) -> str:
    return " ".join(re.findall("[a-z]+", _inflect().number_to_words(int(digits), andword="")))


def _digits(digits: str) -> str:
    return " ".join(_whole(digit) for digit in digits if digit.isdecimal())


def _number(written: str) -> str:
    whole, *decimals = written.replace(",", "").split(".")
    is_code = len(whole) > _MOST_DIGITS or whole[:1] in ("0", "")
    return " point ".join([_digits(whole) if is_code else _whole(whole), *map(_digits, decimals)]).strip()


def _ordinal(digits: str) -> str:
    return str(_inflect().ordinal(_number(digits)))


def _pair(digits: str) -> str:
    """The minutes of a time, or the end of a year."""
    return f"oh {_whole(digits)}" if int(digits) < 10 else _whole(digits)


def _year(digits: str) -> str:
    if int(digits) % 1000 < 10:
        return _whole(digits)
    return f"{_whole(digits[:2])} {_pair(digits[2:]) if int(digits[2:]) else 'hundred'}"


def _decade(digits: str) -> str:
    return re.sub("y$", "ie", _year(digits) if len(digits) == 4 else _whole(digits)) + "s"


def _counted(number: str, unit: str) -> str:
    return f"{number} {unit if number == 'one' else _PLURALS.get(unit, unit + 's')}"


def _money(sign: str, amount: str, scale: str | None = None) -> str:
    (unit, small), (whole, _, cents) = _CURRENCIES[sign], amount.partition(".")
    if scale:
        return _counted(f"{_number(amount)} {_SCALES.get(scale, scale.strip())}", unit)
    if not (small and len(cents) == 2 and cents.isdecimal()):
        return _counted(_number(amount), unit)
    parts = [_counted(_number(whole or "0"), unit)] if whole.strip("0") or not int(cents) else []
    return " ".join(parts + ([_counted(_whole(cents), small)] if int(cents) else []))


def _time(hours: str, minutes: str) -> str:
    return f"{_whole(hours)} " + (_pair(minutes) if int(minutes) else "o'clock")


def _date(year: str, month: str, day: str) -> str:
    return f"{_MONTHS[int(month) - 1]} {_ordinal(day.lstrip('0'))}, {_year(year)}"


def _fraction(above: str, below: str) -> str:
    if int(above) >= int(below):
        return f"{_whole(above)} {_whole(below)}"
    return _counted(_whole(above), {"2": "half", "4": "quarter"}.get(below) or _ordinal(below))


_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_YEAR = r"(?:1[1-9]|20)\d\d"
# In order: the first rule that fits a number reads it.
_RULES: list[tuple[str, Callable[..., str]]] = [
    (rf"\b({_YEAR})-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])\b", _date),
    (r"\b((?:\d{1,3}-){0,2}\d{3}-\d{4})\b", _digits),
    (r"(?<=[\d%])[-\u2013](?=[$£€¥]?\d)", lambda: "to"),
    (r"(?<![^\s(=])[-\u2212](?=[$£€¥]?\.?\d)", lambda: "minus"),
    (r"#(?=\d)", lambda: "number"),
    (rf"([$£€¥]) ?({_NUMBER})(?:(k|m|bn?| thousand| [mb]illion| trillion)\b)?", _money),
    (rf"({_NUMBER}) ?([$£€¥])", lambda amount, sign: _money(sign, amount)),
    (r"\b([01]?\d|2[0-4]):([0-5]\d)(?!\d)", _time),
    (r"(?<![\w/.])([1-9]\d?)/([1-9]\d?)(?![\w/])", _fraction),
    (rf"({_NUMBER})(?:st|nd|rd|th)\b", _ordinal),
    (r"\b((?:1[1-9]|20)\d0|[1-9]0)'?s\b", _decade),
    (rf"(?<!\d[.,])\b({_YEAR})\b(?![.,]\d| ?[%°])", _year),
    (f"({_NUMBER})", _number),
    (r"° ?([cf])\b", lambda scale: "degrees celsius" if scale == "c" else "degrees fahrenheit"),
    (f"([{''.join(SYMBOLS)}])", SYMBOLS.__getitem__),
]
