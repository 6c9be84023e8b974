"""Covariates that hold text, such as a kind of weather or a holiday's name, as a flag for each category."""

from __future__ import annotations

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from resilient import InputError

from .cells import Cells, Column, listed, matches
from .numbers import MISSING
from .read_options import ReadOptions

log = logging.getLogger(__name__)

MAX_CATEGORIES = 100
YES, NO = "(?i)^(true|yes|y|wahr|ja)$", "(?i)^(false|no|n|falsch|nein)$"


def find_categories(cells: Cells, columns: list[Column], options: ReadOptions) -> dict[str, list[str]]:
    """The categories of each covariate that has any. Where most cells are blank, as for holidays, blank is one."""
    if options.categories is not None:
        return dict(options.categories)
    found = {}
    for name, column in zip(options.covariates, columns):
        labels = _labels(column) if column.is_text else pa.array([""])
        distinct = pc.unique(labels.filter(matches(labels, ".")))
        words = matches(distinct, r"^\pL") & ~matches(distinct, "^inf(inity)?$")
        if 2 * words.sum() <= len(distinct) or not (words & ~matches(distinct, f"{YES}|{NO}")).any():
            continue
        if len(distinct) > MAX_CATEGORIES:
            raise InputError(
                f"{cells.path}: the covariate {name!r} has {len(distinct):,} different texts, and the limit is "
                f"{MAX_CATEGORIES}. Group them into fewer categories, or leave the column out."
            )
        found[name] = [""] * bool(matches(labels, ".")[column.codes].mean() < 0.5) + sorted(distinct.to_pylist())
    return found


def one_hot(cells: Cells, column: Column, categories: list[str]) -> np.ndarray:
    """Flags (categories, rows). A blank cell is NaN, unless blank is a category."""
    labels = _labels(column)
    codes = pc.index_in(labels, pa.array(categories, pa.string())).fill_null(-1).to_numpy()
    flags = (codes == np.arange(len(categories))[:, None]).astype(np.float64)
    blank = matches(labels, "^$")
    flags[:, blank & (codes < 0)] = np.nan
    if unseen := pc.unique(labels.filter(~blank & (codes < 0))).to_pylist():
        log.warning(
            "%s: column %r holds %s, which training did not see. That counts as none of its categories.",
            *(cells.path, column.name, listed(unseen)),
        )
    return flags[:, column.codes]


def flags_as_numbers(column: Column) -> Column:
    if not column.is_text:
        return column
    texts = pc.replace_substring_regex(pc.replace_substring_regex(column.texts, YES, "1"), NO, "0")
    return column if texts.equals(column.texts) else Column(column.name, texts.take(column.codes))


def _labels(column: Column) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(column.texts), MISSING, "")
