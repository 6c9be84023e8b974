"""Formats that hold a whole series on each line: Monash .tsf and GluonTS JSON lines."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from resilient import InputError

from ...files.json_values import parse_json
from ...files.text import Text, read_text
from ..series import Collection, Frequency, Series
from .cells import Column, MissingColumn, column_key
from .numbers import mask_codes
from .read_options import ReadOptions
from .spacing import is_month_end
from .timestamps import parse_times

log = logging.getLogger(__name__)

_COMMENTS = ("#", "//", "```")


class Record(NamedTuple):
    place: str
    name: str
    start: str | None
    values: np.ndarray


def read_tsf(text: Text, options: ReadOptions, expected: Frequency | None) -> Collection:
    """Lines of `@key value`, then `@data`, then `attribute:...:v1,v2,...` with "?" for a gap."""
    attributes: list[tuple[str, str]] = []
    header: dict[str, tuple[str, str]] = {}
    records: list[Record] = []
    for place, line in _lines(text):
        if line.startswith("@"):
            key, *words = line.lower().split()
            if key == "@attribute" and len(words) == 2:
                attributes.append((words[0], words[1]))
            elif key == "@attribute" or "@data" in header:
                raise InputError(f"{place}: expected `@attribute NAME TYPE`, and every @ line above @data")
            header[key] = (" ".join(words), place)
            continue
        if "@data" not in header:
            raise InputError(f"{place}: a series comes before the line @data")
        *fields, values = line.split(":")
        if len(fields) != len(attributes):
            raise InputError(
                f"{place} has {len(fields)} fields before its values, but the header has {len(attributes)}"
            )
        kinds = {kind: field.strip() for (_, kind), field in reversed(list(zip(attributes, fields)))}
        named = {name: field.strip() for (name, _), field in zip(attributes, fields)}
        name = named.get("series_name", kinds.get("string", str(len(records))))
        records.append(Record(place, name, kinds.get("date"), _numbers(values.replace("?", "nan").split(","), place)))
    frequency = options.frequency or (Frequency.parse(*header["@frequency"]) if "@frequency" in header else expected)
    horizon = _horizon(*header["@horizon"]) if "@horizon" in header else None
    return _collect(text.path, records, frequency, horizon, options)


def json_entries(text: Text) -> Iterator[tuple[str, Any]]:
    """Each entry's place and value: one on each line, or the items of an array, or one object."""
    lines = list(_lines(text))
    if all(line.startswith("{") for _, line in lines[:2]):
        return ((place, parse_json(line, place)) for place, line in lines)
    whole = parse_json(re.sub(rf"(?m)^(?:{'|'.join(_COMMENTS)}).*", "", text.content), str(text.path))
    return (
        (f"{text.path} item {n}", entry) for n, entry in enumerate(whole if isinstance(whole, list) else [whole], 1)
    )


def read_gluonts(
    path: Path | str, entries: Iterable[tuple[str, Any]], options: ReadOptions, expected: Frequency | None
) -> Collection:
    """Entries with "start", "target" and perhaps "item_id" and "freq". A target of several rows is several series."""
    records: list[Record] = []
    stated: Frequency | None = None
    for number, (place, entry) in enumerate(entries):
        entry = {column_key(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}
        if not isinstance(entry.get("target"), list):
            raise InputError(f'{place}: expected an object with "start" and a list of numbers as "target"')
        if entry.get("freq") is not None and options.frequency is None:
            own = Frequency.parse(entry["freq"], place)
            if stated not in (None, own):
                raise InputError(f"{place}: its frequency is {own}, but earlier series have {stated}")
            stated = own
        name = str(next((entry[key] for key in ("itemid", "uniqueid", "id") if entry.get(key) is not None), number))
        start = None if entry.get("start") is None else str(entry["start"])
        values = _numbers(entry["target"], place)
        if values.ndim == 1:
            records.append(Record(place, name.strip(), start, values))
        else:
            records += [Record(place, f"{name}/{n}", start, row) for n, row in enumerate(values)]

    metadata, where = _metadata(path) if isinstance(path, Path) else ({}, "")
    freq = metadata.get("freq") or metadata.get("time_granularity")
    frequency = options.frequency or stated or (Frequency.parse(freq, where) if freq else None)
    horizon = _horizon(metadata["prediction_length"], where) if metadata.get("prediction_length") else None
    return _collect(path, records, frequency or _frequency_of_period(records) or expected, horizon, options)


def _lines(text: Text) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(map(str.strip, text.content.split("\n")), 1):
        if line and not line.startswith(_COMMENTS):
            yield f"{text.path} line {number}", line


def _numbers(items: list[Any], place: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = np.array(items, np.float64).astype(np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{place}: the values are not all numbers ({str(error)[:100]})") from None
    if values.ndim > 2:
        raise InputError(f"{place}: the values are nested more than two deep")
    return values


def _horizon(value: object, place: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        raise InputError(f"{place}: the horizon must be a positive whole number, not {value!r}")
    return int(str(value))


def _metadata(path: Path) -> tuple[dict[str, Any], str]:
    """GluonTS keeps metadata.json beside its folders train/ and test/."""
    folder = path.resolve().parent
    for candidate in [folder, folder.parent][: 1 + (folder.name in ("train", "test", "val", "validation"))]:
        if (file := candidate / "metadata.json").is_file():
            metadata = parse_json(read_text(file).content, str(file))
            return metadata if isinstance(metadata, dict) else {}, str(file)
    return {}, ""


def _frequency_of_period(records: list[Record]) -> Frequency | None:
    """A start written as a pandas period shows the frequency."""
    for pattern, alias in [(r"\d{4}-\d\d", "M"), (r"\d{4}Q\d", "Q"), (r"\d{4}", "Y"), (r"[\d-]{10}/[\d-]{10}", "W")]:
        if records and all(re.fullmatch(pattern, record.start or "") for record in records):
            return Frequency.parse(alias, "start")
    return None


def refuse_covariates(source: object, options: ReadOptions) -> None:
    for name in options.covariates:
        raise MissingColumn(
            f"{source} has no column {name!r}: recipe.known_covariates and recipe.past_covariates need a CSV or "
            "Parquet table with a row for each time",
            name,
        )


def _collect(
    path: Path | str, records: list[Record], frequency: Frequency | None, horizon: int | None, options: ReadOptions
) -> Collection:
    refuse_covariates(path, options)
    notes = mask_codes(path, [(record.name, record.values) for record in records], options)
    if options.gaps == "zero":
        records = [record._replace(values=np.where(np.isnan(record.values), 0, record.values)) for record in records]
    found = Collection([], horizon=horizon, season=frequency.season if frequency else None, notes=notes)
    undated = [record for record in records if not record.start]
    if undated and len(undated) < len(records):
        raise InputError(f"{undated[0].place} has no start, though other series have one")
    if frequency is None and not undated and records:
        log.warning("%s gives no frequency, so steps are numbered and no season is assumed. Set recipe.freq.", path)
    if undated or not records or frequency is None:
        return replace(found, series=[Series(record.name, record.values) for record in records])

    # A year alone, and a week written as its first and last day.
    starts = [re.sub(r"^(\d{4})$", r"\1-01", re.sub(r"^[\d-]{10}/", "", r.start or "")).strip() for r in records]
    column = Column("", pa.array([start.encode(errors="replace") for start in starts], pa.string()))
    times = parse_times(column, options, lambda n: records[n].place)
    if not times.dated:
        frequency = Frequency("step")
    elif frequency.unit.startswith("month"):
        frequency = Frequency("month end" if is_month_end(times.values).all() else "month", frequency.count)
    found.series = [Series(r.name, r.values, int(t), frequency, times.zone) for r, t in zip(records, times.values)]
    return found
