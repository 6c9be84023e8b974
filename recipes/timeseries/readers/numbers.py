"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

MAX_MAGNITUDE = 1e30

_EXPONENT = r"([eE][+-]?\d+)?$"
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)" + _EXPONENT
_STYLES = {
    "point": r"^[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)" + _EXPONENT,
    "comma": r"^[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)" + _EXPONENT,
}
MISSING = r"(?i)^(|[+-]?nan|na|n/a|n\.a\.|#n/a|<na>|null|none|missing|\?|-+|–|—|\.+)$"
_BROKEN = r"(?i)^([+-]?(inf|infinity|∞)|#[a-z/0]+[!?]|#{2,})$"
_REWRITES = [
    ("−", "-"),
    (r"^([+(-]?)[$€£¥₹] ?| ?[$€£¥₹%]$", r"\1"),
    (r"^\(([\d.,' ]+)\)$|^([\d.,' ]*\d)-$", r"-\1\2"),
]
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?$"


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which of the text `cells` match."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def parse_numbers(
    cells: pa.Array, decimal: str | None, point_by_default: bool, place: Callable[[int], str]
) -> tuple[np.ndarray, np.ndarray]:
    """The values of trimmed text cells, and which cells are not numbers at all.

    A missing value gives NaN, and infinity or a spreadsheet's error gives inf. All cells share one decimal mark.
    `point_by_default` says whether 1.234 may be read with a decimal point when no other cell decides.
    """
    odd = ~matches(cells, _PLAIN)
    if odd.any():
        cells = pc.replace_with_mask(cells, pa.array(odd), _tidy(cells.filter(pa.array(odd))))
    fits = {style: matches(cells, pattern) for style, pattern in _STYLES.items()}
    style = decimal or _decimal_style(cells, fits, point_by_default, place)

    numbers = cells.filter(pa.array(fits[style]))
    if style == "comma":
        numbers = pc.replace_substring(pc.replace_substring(numbers, ".", ""), ",", ".")
    elif odd.any():
        numbers = pc.replace_substring(numbers, ",", "")
    values = np.full(len(cells), np.nan)
    values[fits[style]] = pc.cast(numbers, pa.float64()).to_numpy()

    text = ~fits[style]
    rest = np.flatnonzero(text)
    others = cells.take(rest)
    broken = matches(others, _BROKEN)
    values[rest[broken]] = np.inf
    text[rest[broken | matches(others, MISSING)]] = False
    return values, text


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_normalize(cells, "NFKC")
    for pattern, replacement in _REWRITES:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return pc.if_else(matches(cells, _SPACED_THOUSANDS), pc.replace_substring_regex(cells, "[ '’]", ""), cells)


def _decimal_style(
    cells: pa.Array, fits: dict[str, np.ndarray], point_by_default: bool, place: Callable[[int], str]
) -> str:
    point, comma = fits["point"] & ~fits["comma"], fits["comma"] & ~fits["point"]
    if point.any() and comma.any():
        rare, usual = (int(mask.argmax()) for mask in sorted([point, comma], key=np.count_nonzero))
        raise InputError(
            f"{place(rare)}: {cells[rare].as_py()!r} has another decimal mark than {cells[usual].as_py()!r}. "
            "Use one mark throughout."
        )
    if point.any() or comma.any():
        return "point" if point.any() else "comma"
    unclear = fits["point"] & matches(cells, "," if point_by_default else "[.,]")
    if unclear.any():
        index = int(unclear.argmax())
        raise InputError(
            f"{place(index)}: the mark in {cells[index].as_py()!r} may be a decimal or a thousands mark. "
            "Name the decimal mark with recipe.decimal=point or recipe.decimal=comma."
        )
    return "point"
