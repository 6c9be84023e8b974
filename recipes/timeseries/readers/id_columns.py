"""Finding which series each row of a long table belongs to."""

from __future__ import annotations

import re
import unicodedata

import numpy as np
import pandas as pd

from resilient import InputError

from ..series import DAY
from .cells import Cells, Column, matches, pair_codes
from .read_options import ReadOptions

_ID = re.compile(r"(unique|item|series|ts)?id|series(name)?")
THINGS = re.compile(
    r"(store|item|sku|product|dept|shop|branch|outlet|warehouse|location|station|sensor|meter|site|region)"
    r"(id|key|code|nbr|no|number|name)?"
)
_PART_OF_TIME = re.compile(r"(settlement|time|half)?(minute|hour|time|timeofday|period|interval|slot|week|month|year)")
_LABEL = re.compile(r"(?i)(?!(nan?|n/a|null|none|-?inf|#.*|[\d.,+-]+e[+-]?\d+)$).*([^\W\d_]|\d[-_/:]\d)")
_WHOLE = r"^\d+(\.0)?$"


def named_like_id(column: Column) -> bool:
    return bool(
        _ID.fullmatch(column.key) or THINGS.fullmatch(column.key) or re.search("(id|key|code|nbr)$", column.key)
    )


def holds_labels(column: Column) -> bool:
    return column.is_text and sum(bool(_LABEL.match(text[:100])) for text in column.sample) > 0.3 * len(column.sample)


def may_name_series(column: Column) -> bool:
    return named_like_id(column) or holds_labels(column)


def find_id_columns(cells: Cells, free: list[Column], times: np.ndarray, options: ReadOptions) -> list[Column]:
    """Columns named like ids and, while many times still repeat, the labels that tell those rows apart."""
    if options.id_columns is not None:
        return cells.find(options.id_columns, "id_columns")
    rows = len(cells.lines)
    ids = [column for column in free if _ID.fullmatch(column.key)]
    ids = [column for column in ids if not (len(column.texts) == rows > 1 and column.share(_WHOLE) == 1)]
    if len(free) - len(ids) > 1:
        ids += _separating([column for column in free if column not in ids], ids, times)
    for column in ids:
        if not named_like_id(column) and len(column.texts) > 1:
            _refuse_part_of_time(cells, column, times)
    return sorted(ids, key=lambda column: column.key)


def _separating(free: list[Column], ids: list[Column], times: np.ndarray) -> list[Column]:
    rows = len(times)
    found: list[Column] = []
    seen = np.arange(rows) if (times[1:] > times[:-1]).all() else pd.factorize(times)[0]
    for column in ids:
        seen = pair_codes(seen, column.codes)
    if seen.max() + 1 <= 0.9 * rows:
        for column in sorted(filter(may_name_series, free), key=lambda column: not named_like_id(column)):
            finer = pair_codes(seen, column.codes)
            if len(column.texts) - 1 < rows / 2 and finer.max() + 1 >= 1.1 * (seen.max() + 1):
                found, seen = [*found, column], finer
    # Whole numbers, such as part numbers, must make the rows distinct with about as few as it takes.
    free = [column for column in free if column not in found]
    if seen.max() + 1 <= 0.6 * rows and 1 < len(free) <= 50:
        most = min(2 * np.bincount(seen).max(), rows / 3)
        for column in free:
            few = column.share(_WHOLE) == 1 and all(column.sample) and len(column.texts) - 1 < most
            if few and pair_codes(seen, column.codes).max() + 1 >= 0.99 * rows:
                return [*found, column]
    return found


def _refuse_part_of_time(cells: Cells, column: Column, times: np.ndarray) -> None:
    """Rows that share a day or a year may be those of 24 shops or of 24 hours, and of 12 items or of 12 months."""
    labels, years, days = column.texts, times.min() >= 1800 and times.max() < 2200, not (times % DAY).any()
    counts = (4, 12, 52, 53) if years else (24, 48, 96, 144, 288) if days else ()
    counted = len(labels) in counts and matches(labels, r"^\d{1,3}$").all() and matches(labels, "^0*1$").any()
    clocks = days and len(labels) >= 12 and matches(labels, r"^([01]?\d|2[0-4])[:.h]?(00|15|30|45)$|^0$").all()
    if counted or clocks or _PART_OF_TIME.fullmatch(column.key):
        raise InputError(
            f"{cells.path}: column {column.name!r} may tell {len(labels)} series apart, or be a part of the time. Name "
            "it in recipe.id_columns, or list all the parts in recipe.time_column, as in [date,slot] or [year,period]."
        )


def group_rows(cells: Cells, ids: list[Column], times: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The number of each row's series, and the series' names."""
    if not ids:
        return np.zeros(len(cells.lines), np.int32), [""]
    groups, names = ids[0].codes, ids[0].texts.to_pylist()
    for column in ids:
        if matches(column.texts, "^$").any():
            place = cells.place(int(column.rows_with("^$").argmax()))
            raise InputError(f"{place}: column {column.name!r} does not name the row's series")
    for column in ids[1:]:
        finer = pair_codes(groups, column.codes)
        examples = np.zeros(finer.max() + 1, np.int64)
        examples[finer] = np.arange(len(finer))
        parts = column.texts.take(column.codes[examples]).to_pylist()
        groups, names = finer, [f"{names[group]}/{part}" for group, part in zip(groups[examples], parts)]
    names = [unicodedata.normalize("NFC", name) for name in names]

    # "Oslo" and "oslo." are one series spelled in two ways, unless some such pair shares a time.
    merged = pd.factorize(np.array([unicodedata.normalize("NFKC", n).casefold().rstrip(".") for n in names], object))[0]
    if merged.max() + 1 < len(names):
        time_codes = pd.factorize(times)[0]
        if pair_codes(merged[groups], time_codes).max() == pair_codes(groups, time_codes).max():
            cells.notes.append("Names that differ only in letter case or a final dot are read as one series.")
            commonest = {merged[group]: names[group] for group in np.bincount(groups).argsort(kind="stable")}
            return merged[groups], [commonest[group] for group in range(len(commonest))]
    return groups, names
