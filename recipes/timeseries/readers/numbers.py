"""Numbers as people and spreadsheets write them, and the codes that stand for none."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

from .cells import Cells, Column, as_text, encode, listed, matches
from .read_options import ReadOptions, as_names

log = logging.getLogger(__name__)

MAX_MAGNITUDE = 1e30
MISSING = r"(?i)^(|[+-]?nan|na|n/a|n\.a\.|#n/a|<na>|null|none|missing|\?|-+|–|—|\.+)$"
_BROKEN = r"(?i)^([+-]?(inf|infinity|∞)|#[a-z/0]+[!?]|#{2,})$"
_MARKS = {
    "point": r"^[+-]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)([eE][+-]?\d+)?$",
    "comma": r"^[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?$",
}
_REWRITES = [
    ("−", "-"),
    (r"^([+(-]?)[$€£¥₹] *| *[$€£¥₹%]$", r"\1"),
    (r"^\(([\d.,' ]+)\)$|^([\d.,' ]*\d)-$", r"-\1\2"),
]
_SPACED_THOUSANDS = r"^[+-]?\d{1,3}([ '’]\d{3})+([.,]\d*)?$"
# A spreadsheet's accounting format has currencies, parentheses, or a dash that is padded where the cents would be.
_ACCOUNTING = r"[$€£¥₹]|\d\)|^\s*[-–—]\s\s"
_NINES = [999, 9999, 99999, 999999, 9999999, 999.9, 9999.9, 99999.9, 999.99, 9999.99]
_TYPE_LIMITS = [-32768, 32767, 65535, 2**31, -(2**31)]
_USUAL_CODES = np.array([*_NINES, *np.negative(_NINES), -99, -99.9, -99.99, *_TYPE_LIMITS], np.float32)


def read_numbers(cells: Cells, columns: list[Column], options: ReadOptions) -> tuple[np.ndarray, np.ndarray]:
    """The values (columns, rows), and which cells are not numbers at all. The columns share one decimal mark.

    A missing value gives NaN, and infinity or a spreadsheet's error gives inf.
    """
    values = np.empty((len(columns), len(cells.lines)))
    words, written = np.zeros(values.shape, bool), [n for n, column in enumerate(columns) if column.is_text]
    if written:
        numbers, is_word, codes = _spelled(cells, [columns[n] for n in written], options)
        for n, own in zip(written, codes):
            numbers.take(own, out=values[n], mode="clip")
        if is_word.any():
            words[written] = is_word[codes]
    for n, column in enumerate(columns):
        if pa.types.is_timestamp(column.cells.type):
            values[n], words[n] = np.nan, True
        elif not column.is_text:
            chunks = column.cells.cast(pa.float64(), safe=False).chunks
            np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks], out=values[n])
    return values, words


def _spelled(cells: Cells, columns: list[Column], options: ReadOptions) -> tuple[np.ndarray, ...]:
    """For each distinct text its value and whether it is a word, and the texts' indices (columns, rows)."""
    raw, codes = encode(pa.chunked_array([chunk for column in columns for chunk in column.cells.chunks]))
    codes = codes.reshape(len(columns), -1)
    texts = pc.utf8_normalize(as_text(raw), "NFKC")
    named = pc.is_in(texts, pa.array(as_names(options.missing), pa.string())).to_numpy(zero_copy_only=False)
    for pattern, replacement in _REWRITES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = pc.if_else(matches(texts, _SPACED_THOUSANDS), pc.replace_substring_regex(texts, "[ '’]", ""), texts)

    def example(among: np.ndarray) -> str:
        column, row = divmod(int(among[codes].argmax()), codes.shape[1])
        return f"{cells.place(row, columns[column])}: {raw[codes[column, row]].as_py().strip()[:60]!r}"

    fits = {mark: matches(texts, pattern) for mark, pattern in _MARKS.items()}
    mark = options.decimal or _decimal_mark(cells, texts, codes, fits, example)
    digits = pc.replace_substring(texts.filter(fits[mark]), "," if mark == "point" else ".", "")
    values = np.where(matches(texts, _BROKEN) & ~named, np.inf, np.nan)
    values[fits[mark]] = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    if matches(texts.filter(fits[mark]), "[.,]").any():
        cells.notes.append(f"Numbers have a decimal {mark}.")

    dashes = matches(texts, "^[-–—]$") & ("-" not in as_names(options.missing)) & ~named
    if dashes.any() and matches(raw, _ACCOUNTING).any():
        if options.missing is None and options.gaps != "zero":
            raise InputError(
                f"{example(dashes)} may be a gap or, among accounts, 0. Set recipe.missing=[-] for a gap, or "
                "recipe.missing=[] for 0."
            )
        values[dashes] = 0
    if dashes.any():
        cells.notes.append(f"A dash is {'0' if (values[dashes] == 0).all() else 'a gap'}.")
    return values, np.isnan(values) & ~named & ~matches(texts, MISSING), codes


def _decimal_mark(
    cells: Cells, texts: pa.Array, codes: np.ndarray, fits: dict[str, np.ndarray], example: Callable[[np.ndarray], str]
) -> str:
    """The mark that alone fits every number. Where both do, 1.234 has a point only if nothing speaks against it."""
    point, comma = fits["point"] & ~fits["comma"], fits["comma"] & ~fits["point"]
    typed = cells.separator and any(pa.types.is_floating(column.cells.type) for column in cells.columns)
    if comma.any() and (typed or point.any()):
        rare = comma if typed else min(point, comma, key=lambda among: among[codes].sum())
        raise InputError(f"{example(rare)} has another decimal mark than other numbers. Use one mark throughout.")
    marked = fits["point"] & matches(texts, "[.,]")
    if comma.any() or point.any() or typed or not marked.any():
        return "comma" if comma.any() else "point"
    # A program that writes three decimals writes them for every number of a column.
    mixed = (marked[codes].any(1) & matches(texts, r"^[+-]?[1-9]\d{0,2}$")[codes].any(1)).any()
    european = cells.separator == ";" or any(column.share(r"^\d\d?\.\d\d?\.\d\d") > 0.5 for column in cells.columns)
    if mixed or european or matches(texts.filter(marked), ",").any():
        raise InputError(
            f"{example(marked)} may have a decimal mark or a thousands mark. Name the decimal mark with "
            "recipe.decimal=point or recipe.decimal=comma."
        )
    return "point"


def mask_codes(source: object, named: list[tuple[str, np.ndarray]], options: ReadOptions) -> list[str]:
    """Turn the numbers that mean "missing" into NaN, in place, and return a note on them."""
    given, found, names = [], set(), []
    for code in as_names(options.missing):
        with contextlib.suppress(ValueError):
            given.append(float(code.replace(",", ".")))
    for name, values in named:
        with np.errstate(over="ignore"):
            codes = np.array(given, np.float32) if options.missing is not None else _codes_among(values)
            if len(codes) and (coded := np.isin(values.astype(np.float32), codes)).any():
                found.update(values[coded].tolist())
                names.append(name)
                values[coded] = np.nan
    if not found:
        return []
    note = f"In {listed(names)}, {' or '.join(f'{code:.7g}' for code in sorted(found))} is read as a gap."
    if options.missing is None:
        log.warning("%s: %s If it is a value, set recipe.missing=[].", source, note)
    return [f"{note} recipe.missing names such codes."]


def _codes_among(values: np.ndarray) -> np.ndarray:
    """The usual codes that cannot be values here: far beyond all others, or alone below zero."""
    ends = np.array([end.reduce(values, None, initial=0) for end in (np.fmin, np.fmax)], np.float32)
    if not (np.isinf(ends).any() or ends[0] in _USUAL_CODES or ends[1] in _USUAL_CODES):
        return _USUAL_CODES[:0]
    others = values[np.isfinite(values) & ~np.isin(values.astype(np.float32), _USUAL_CODES)]
    low, high = others.min(initial=0), np.abs(others).max() if len(others) else np.inf
    return _USUAL_CODES[(3 * low > _USUAL_CODES) | (5 * high < _USUAL_CODES)]
