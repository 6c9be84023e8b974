"""The target of time-series tables: every layout of docs/timeseries-data.md, under random reading options."""

from __future__ import annotations

import functools
import gzip
import json
from pathlib import Path
from random import Random
from typing import Any

import pandas as pd
import pyarrow as pa

from resilient.recipes.timeseries import build
from resilient.recipes.timeseries.readers import ReadOptions, read_series
from tools.fuzz import formats
from tools.fuzz.cases import Case

ALSO_NAMES = ("recipe.",)  # an error may be about an option
WORDS = """
date time year month day hour minute week quarter timestamp step id item_id store y target value total start freq Jan Q1
d_1 2021 2021-01-01 2021-02-30 0001-01-01 9999-12-31 0000-01-01 1677-01-01 2262-12-31 1/2/2021 31.12.99 2021-W53 2021Q1
202101 20210101 2021-01-01T01:00:00+01:00 2021-03-28T02:30:00 2021-10-31T02:30:00 2021-01-01T00:00:00.000001Z
9999-12-31T24:00:00-99:99 1:00 24:00 09:00-09:15 1pm 1600000001 1600000000001 44201 999999999999991 1e30 inf #DIV/0! (1)
$1 1% ? @data @frequency @horizon yearly 9999Y 9999W 1ms B 9999B yes no -9999 $- - 21-01-02 210102 Jan-01 1.234
""".split()  # noqa: SIM905
OPTIONS = {
    "freq": ["1ms", "15min", "h", "D", "B", "W-SAT", "M", "Q-MAR", "Y", "9999Y"],
    "repeats": ["first", "last", "mean", "sum"],
    "gaps": ["zero"],
    "dayfirst": [True, False],
    "encoding": ["cp1251", "utf-16", "shift_jis"],
    "missing": [[], [-1, "-"], "x"],
    "decimal": ["point", "comma"],
    "date_format": ["%Y-%m-%d", "%Y%j", "%d.%m.%Y %z"],
    "time_zone": ["Europe/Berlin", "Pacific/Apia", "UTC"],
    "times_in_header": [True, False],
    "time_column": ["none", "date", ["date", "time"], "y"],
    "id_columns": ["id", "date", []],
    "value_columns": ["y", "date"],
    "known_covariates": ["price", "id"],
    "past_covariates": ["price", "weather"],
}
ROWS = 30


def _rows(header: str, row: str, step: str = "D", start: str = "2021-01-04") -> bytes:
    times = pd.date_range(start, periods=ROWS, freq=step)
    lines = [time.strftime(row).format(n=n, y=n * 7 % 11, unix=int(time.timestamp())) for n, time in enumerate(times)]
    return "\n".join([header, *lines, ""]).encode()


def _across(first: str, labels: list[str], rows: list[str]) -> bytes:
    lines = [[first, *labels], *([row, *(str(n % 7) for n in range(len(labels)))] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines).encode()


@functools.cache
def samples() -> list[Case]:
    days, values = pd.date_range("2021-01-04", periods=ROWS), [float(n * 7 % 11) for n in range(ROWS)]
    frame = pd.DataFrame({"date": days, "id": "a", "y": values, "price": 2})
    series = [{"item_id": name, "start": "2021-01", "target": values, "freq": "M"} for name in "ab"]
    json_lines = "".join(json.dumps(one) + "\n" for one in series).encode()
    tsf = "@relation r\n@attribute series_name string\n@attribute start_timestamp date\n@frequency daily\n@horizon 2\n"
    tsf += "@data\n" + "".join(f"{name}:2021-01-04 00-00-00:{'1,?,3,4,' * 7}5\n" for name in "ab")
    covariates = _rows("date,y,price,weather", "%Y-%m-%d,{y},{n}.5,%a")
    files = {
        "wide.csv": _rows("date,y,other", "%Y-%m-%d,{y},{n}.5"),
        "long.csv": _rows("id,date,y,price", "a,%Y-%m-%d,{y},1\nb,%Y-%m-%d,{n},2", "B"),
        "german.csv": _rows("Umsatz;;\n\nDatum;Zeit;Wert", "%d.%m.%Y;%H:%M;{y},5", "12h"),
        "zoned.tsv": _rows("timestamp\ty", "%Y-%m-%dT%H:%M:%S+01:00\t{y}", "h", "2021-10-30 12:00"),
        "local.csv": _rows("date,y", "%Y-%m-%d %H:%M,{y}", "h", "2021-10-30 12:00"),
        "calendar.csv": _rows("year,month,day,hour,y", "%Y,%m,%d,%H,{y}", "6h"),
        "months.csv": _rows("month,y", '%b %Y,"$1{y},000.50"', "MS"),
        "weeks.csv": _rows("yearweek,y", "%G%V,{y}", "7D"),
        "unix.csv": _rows("ts,y", "{unix},{y}", "min"),
        "steps.csv": _rows(",y", "{n},{y}"),
        "short_years.csv": _rows("", "%y-%m-%d, $ {y}.00 "),
        "records.json": frame.to_json(orient="records", date_format="iso").encode(),
        "stacked.csv": _rows("Price,Close,Close\nTicker,A,B\nDate,,", "%Y-%m-%d,{y},{n}"),
        "dates_across.csv": _across("id", list(days.strftime("%Y-%m-%d")), ["a", "b"]),
        "steps_across.csv": _across("id", [f"d_{n + 1}" for n in range(ROWS)], ["a", "b"]),
        "months_across.csv": _across(
            "year", [f"{pd.Timestamp(2021, n + 1, 1):%b}" for n in range(12)], ["2020", "2021"]
        ),
        "hours_across.csv": _across("date", [f"{n}:00" for n in range(24)], ["2021-01-04", "2021-01-05"]),
        "packed.csv.gz": gzip.compress(covariates, mtime=0),
        "monash.tsf": tsf.encode(),
        "gluonts.jsonl": json_lines,
        "array.json": json.dumps(series).encode(),
        "long.parquet": formats.arrow_sample(pa.Table.from_pandas(frame, nthreads=1)),
        "index.parquet": formats.arrow_sample(pa.Table.from_pandas(frame.set_index("date"), nthreads=1)),
        "nested.parquet": formats.arrow_sample(pa.Table.from_pylist(series)),
    }
    cases = [Case({name: content}, {"path": name}) for name, content in files.items()]
    metadata = b'{"freq": "M", "prediction_length": 2}'
    return [
        *cases,
        Case({"set/train/data.jsonl": json_lines, "set/metadata.json": metadata}, {"path": "set"}),
        Case({f"set/shop={n}/part.parquet": files["long.parquet"] for n in "ab"}, {"path": "set"}),
        Case({"a.csv": covariates}, {"path": "a.csv", "known_covariates": ["price", "weather"], "build": True}),
    ]


def mutate(case: Case, random: Random) -> None:
    if case.files:
        formats.mutate_file(case, random.choice(list(case.files)), random, WORDS)
    if random.random() < 0.25:
        key = random.choice(list(OPTIONS))
        case.call[key] = random.choice(OPTIONS[key])
    if random.random() < 0.1:
        case.call["build"] = True


def run(call: dict[str, Any]) -> None:
    path, options = Path(call["path"]).absolute(), {key: value for key, value in call.items() if key in OPTIONS}
    if call.get("build"):
        build(data=path, width=16, layers=1, **options).train_data[0]
        return
    for series in read_series(path, ReadOptions(**options)).series[:3]:
        series.timestamps(len(series.values), 2)  # as a forecast does
