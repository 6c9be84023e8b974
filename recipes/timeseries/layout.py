"""Reading the data to forecast as the run read its own, unless it is laid out differently."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from resilient import InputError

from .readers import ReadOptions
from .readers.cells import MissingColumn, column_key, listed
from .readers.read_options import LAYOUT
from .series import Collection

log = logging.getLogger(__name__)


def columns_of(found: Collection) -> dict[str, list[str]]:
    """What a run records of its table."""
    return {"ids": found.id_columns, "values": found.value_columns, "unused": found.unused}


def read_as_in_training(
    read: Callable[[ReadOptions], Collection], source: object, metadata: Mapping[str, Any], options: dict[str, Any]
) -> Collection:
    """`options` are the caller's, and win over the run's."""
    inherited, columns = metadata["reading"], metadata.get("columns") or {}
    targets = [] if "value_columns" in options else columns.get("values") or inherited.get("value_columns") or []
    layouts = [inherited, {key: value for key, value in inherited.items() if key not in LAYOUT}]
    if columns.get("ids"):  # The rows of one series do not show which columns name it.
        layouts.insert(0, inherited | {"id_columns": columns["ids"]})

    errors = []
    for layout in layouts:
        try:
            found = read(ReadOptions(**layout | options))
        except InputError as error:
            errors.append(error)
        else:
            _check_targets(found, source, targets, columns, named=bool(inherited.get("value_columns")))
            return found
    try:
        if targets:
            read(ReadOptions(**layouts[0] | options | {"value_columns": targets}))
    except InputError as error:
        if isinstance(error, MissingColumn) and error.column in targets:
            raise InputError(f"{_lacks(source, [error.column])}. Without it: {errors[-2]}") from None
    raise errors[-2]  # That of the run's own options.


def _check_targets(
    found: Collection, source: object, targets: list[str], columns: Mapping[str, list[str]], named: bool
) -> None:
    """In a wide table, other columns are other series. Where the run chose its targets, they are other quantities."""
    missing = _without(targets, found.value_columns + found.unused)
    others = _without(found.value_columns, targets)
    if not missing or not others:
        return
    was_passed_over = _without(others, columns.get("unused", [])) != others
    if named or was_passed_over or (found.id_columns and columns.get("ids")):
        raise InputError(f"{_lacks(source, missing)}. To forecast {listed(others)}, name that in value_columns.")
    if len(targets) == 1:
        log.warning(f"{_lacks(source, missing)}, so the forecasts are of {listed(others)}.")


def _without(names: Iterable[str], others: Iterable[str]) -> list[str]:
    keys = set(map(column_key, others))
    return [name for name in names if column_key(name) not in keys]


def _lacks(source: object, missing: list[str]) -> str:
    return f"{source} has no column {listed(missing)}, which the run was trained on"
