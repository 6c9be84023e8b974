"""A table as named columns, before any meaning is given to them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

from ...files.compression import library_errors


class MissingColumn(InputError):
    """An option names a column, `column`, that the table lacks."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def column_key(name: object) -> str:
    """A column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def listed(names: Iterable[object]) -> str:
    shown = [repr(name[:40]) for name in map(str, names) if name]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8:,} more" if len(shown) > 8 else "")


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def as_text(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))


def encode(cells: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    chunks = cells.dictionary_encode("encode").chunks
    return chunks[-1].dictionary, np.concatenate([chunk.indices.to_numpy() for chunk in chunks])


class Column:
    """`cells` are text, numbers or times. Rules look at a sample or at the distinct texts, never at each row."""

    def __init__(self, name: str, cells: pa.Array | pa.ChunkedArray) -> None:
        self.name, self.key = name, column_key(name)
        self.cells = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])

    def __str__(self) -> str:
        return self.name

    @property
    def is_text(self) -> bool:
        return self.cells.type == pa.string()

    @property
    def has_cells(self) -> bool:
        return not self.is_text or bool(pc.max(self.cells).as_py())

    @cached_property
    def sample(self) -> list[str]:
        """Cells from the top of the column and from all over it."""
        count = len(self.cells)
        parts = [self.cells.slice(n * count // 4, 12) for n in range(4)] if count > 48 else [self.cells]
        return as_text(pa.concat_arrays([chunk for part in parts for chunk in part.chunks])).to_pylist()

    def share(self, pattern: str) -> float:
        """Of the sample's cells that are not blank, those that match."""
        filled, search = list(filter(None, self.sample)), re.compile(pattern).search
        return sum(bool(search(text[:100])) for text in filled) / max(len(filled), 1)

    @cached_property
    def encoded(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct texts in the order of the file, and each row's index among them."""
        raw, codes = encode(self.cells)
        if (texts := as_text(raw)).equals(raw):
            return texts, codes
        trimmed = texts.dictionary_encode()
        return trimmed.dictionary, trimmed.indices.to_numpy()[codes]

    @property
    def texts(self) -> pa.Array:
        return self.encoded[0]

    @property
    def codes(self) -> np.ndarray:
        return self.encoded[1]

    def rows_with(self, pattern: str) -> np.ndarray:
        return matches(self.texts, pattern)[self.codes]

    def keep(self, rows: pa.Array) -> None:
        self.cells = self.cells.filter(rows)
        for cached in ("sample", "encoded"):
            vars(self).pop(cached, None)


@dataclass
class Cells:
    """`lines` numbers the rows. `notes` collects, for the overview, how the table was read."""

    path: Path | str
    columns: list[Column]
    lines: np.ndarray
    separator: str | None = None
    notes: list[str] = field(default_factory=list)

    def find(self, names: Iterable[str] | None, option: str) -> list[Column]:
        """The columns that an option names, exactly or else loosely."""
        known = {column.key: column for column in self.columns} | {column.name: column for column in self.columns}
        for name in names or []:
            if name not in known and column_key(name) not in known:
                message = f"recipe.{option}: {self.path} has no column {name!r}; it has {listed(self.columns)}"
                raise MissingColumn(message, name)
        return [known.get(name) or known[column_key(name)] for name in names or []]

    def without(self, *taken: Column) -> list[Column]:
        excluded = set(taken)
        return [column for column in self.columns if column not in excluded]

    def place(self, row: int, column: Column | None = None) -> str:
        place = f"{self.path} {'line' if self.separator else 'row'} {self.lines[row]}"
        return f"{place}, column {column.name!r}" if column else place

    def keep(self, rows: np.ndarray) -> None:
        if not rows.any():
            raise InputError(f"{self.path} has a header but no rows of data")
        if not rows.all():
            self.lines, mask = self.lines[rows], pa.array(rows)
            for column in self.columns:
                column.keep(mask)


def pair_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs. Where most pairs occur, a table of them is much faster than hashing."""
    pairs = first * np.int64(second.max() + 1)
    pairs = pairs.astype(np.int64, copy=False) + second
    if pairs.max() >= 4 * len(pairs):
        return pd.factorize(pairs)[0]
    occurs = np.zeros(pairs.max() + 1, bool)
    occurs[pairs] = True
    return pairs if occurs.all() else (occurs.cumsum() - 1)[pairs]


def stacked_names(levels: list[list[str]]) -> list[str]:
    """The names of columns under several rows of header, such as Close/AAA, without the rows that never vary."""
    varying = [level for level in levels if len({name for name in level if name}) > 1] or levels[:1]
    return ["/".join(filter(None, names)) for names in zip(*varying)]


def frame_cells(path: Path | str, frame: pd.DataFrame, with_index: bool) -> Cells:
    """The index becomes the first columns. Columns of lists go, but for a target."""
    names = stacked_names([list(map(str, frame.columns.get_level_values(n))) for n in range(frame.columns.nlevels)])
    named = [(name, column) for name, (_, column) in zip(names, frame.items())]
    if with_index:
        named[:0] = [(name or "", frame.index.get_level_values(n)) for n, name in enumerate(frame.index.names)]
    with library_errors(path, "holds a column that cannot be read"):
        columns = [Column(str(name).strip(), _from_pandas(pd.Series(column))) for name, column in named]
    columns = [column for column in columns if column.key == "target" or not pa.types.is_nested(column.cells.type)]
    return Cells(path, columns, np.arange(1, len(frame) + 1))


def _from_pandas(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    try:
        cells = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Numbers and text in one column are read as a CSV file's would be.
        cells = pa.array(column.astype("string"), from_pandas=True)
    cells.validate(full=True)  # Reading Parquet does not check that text is UTF-8.
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
        pc.min_max(cells).as_py()  # It raises beyond the years 1 to 9999.
        return cells
    if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64())
    return cells if pa.types.is_integer(cells.type) or pa.types.is_nested(cells.type) else cells.cast(pa.string())
