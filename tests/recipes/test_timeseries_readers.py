import contextlib
import gzip
import json
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.timeseries.readers import ReadOptions, read_series
from resilient.recipes.timeseries.series import Frequency

WIDE = "date,north,south\n2024-01-13,1500.5,-2\n2024-01-14,,3.25\n2024-01-16,7,4\n"
LONG = "item_id,date,y\n" + "".join(
    f"{name},2024-01-{day},{value}\n"
    for name, day, value in [
        ("south", 16, 4),
        ("north", 16, 7),
        ("south", 13, -2),
        ("north", 13, 1500.5),
        ("south", 14, 3.25),
    ]
)
TSF = (
    "# about\n@relation x\n@attribute series_name string\n@attribute start_timestamp date\n@frequency daily\n"
    "@horizon 2\n@data\nnorth:2024-01-13 00-00-00:1500.5,?,?,7\nsouth:2024-01-13 00-00-00:-2,3.25,?,4\n"
)
ENTRIES = [
    {"item_id": "north", "start": "2024-01-13", "freq": "D", "target": [1500.5, "NaN", None, 7]},
    {"item_id": "south", "start": "2024-01-13 00:00:00", "freq": "1D", "target": [-2, 3.25, float("nan"), 4]},
]
JSON_LINES = "".join(json.dumps(entry) + "\n" for entry in ENTRIES)
CLEAN = {
    "north": ("2024-01-13", "1 day", [1500.5, None, None, 7]),
    "south": ("2024-01-13", "1 day", [-2, 3.25, None, 4]),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "data.csv"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(path, ReadOptions(**options))

    return read


def summary(found):
    return {
        one.name.lower(): (one.timestamps(0, 1)[0], str(one.frequency), [None if v != v else v for v in one.values])
        for one in found.series
    }


def respelled(layout):
    text = WIDE
    for day in (13, 14, 16):
        text = text.replace(f"2024-01-{day}", layout.format(d=day, serial=45291 + day))
    return text


def with_column(text, name, value):
    return "".join(f"{line},{value if n else name}\n" for n, line in enumerate(text.splitlines()))


SAME = {
    "wide": WIDE,
    "long": LONG,
    "tsf": TSF,
    "json lines": JSON_LINES,
    "json array": json.dumps(ENTRIES, indent=2),
    "gzip": gzip.compress(JSON_LINES.encode()),
    "bom": WIDE.encode("utf-8-sig"),
    "utf-16": LONG.encode("utf-16"),
    "utf-16 without a mark": TSF.encode("utf-16-le"),
    "windows-1252": ("Umsätze\n" + WIDE).encode("cp1252"),
    "crlf": WIDE.replace("\n", "\r\n"),
    "cr": WIDE.replace("\n", "\r"),
    "tabs": WIDE.replace(",", "\t"),
    "decimal commas": WIDE.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
    "thousands": WIDE.replace("1500.5", '"1,500.5"'),
    "spaced thousands": WIDE.replace("1500.5", "1\xa0500.5"),
    "accounting": WIDE.replace("-2", "(2)").replace("3.25", "$3.25"),
    "missing markers": WIDE.replace(",,", ",#N/A,"),
    "title": "Sales, by region\nExported,2024-02-01,\n\n" + WIDE,
    "title over unknown names": "Sales report\n\n" + WIDE.replace("date", "when"),
    "comments": "# made today\n" + WIDE.replace("2024-01-14", "# checked\n2024-01-14"),
    "empty rows": WIDE.replace("\n", "\n\n,,\n  \n"),
    "units and total": WIDE.replace("south\n", "south\n,kg,kg\n") + "Total,1507.5,5.25\n",
    "header case": LONG.replace("item_id,date,y", "Item ID, DATE ,Y"),
    "unknown names": LONG.replace("item_id,date,y", "area,when,sold"),
    "pandas index": pd.DataFrame(
        [line.split(",") for line in WIDE.split()[1:]], columns=WIDE.split()[0].split(",")
    ).to_csv(),
    "trailing separator": WIDE.replace("\n", ",\n"),
    "remarks": with_column(WIDE, "remarks", "checked"),
    "covariate": with_column(LONG, "price", 9),
    "calendar column": with_column(WIDE, "Year", 2024),
    "two spellings of a name": LONG.replace("south", "SOUTH.", 1),
    "date in three columns": respelled("2024,1,{d}").replace("date", "year,month,day"),
    **{
        layout: respelled(layout)
        for layout in ["{d}/01/2024", "1/{d}/24", "{d}.1.2024", "2024/01/{d}", "{d}-Jan-24", '"January {d}, 2024"']
        + ["202401{d}", "{serial}", "2024-01-{d}T00:00:00+01:00", "1/{d}/2024 12:00 AM"]
    },
}


@pytest.mark.parametrize("case", SAME)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, case):
    found = read(SAME[case])
    assert summary(found) == CLEAN
    assert found.left_out == []


REFUSED = {
    "is empty": " \n",
    "header but no rows": "date,a\n",
    "no column of dates.*time_column=none": "a,b\n1,2\n3,4\n",
    "line 2: '03/04/2020' is ambiguous.*recipe.dayfirst": "date,a\n03/04/2020,1\n04/04/2020,2\n",
    "line 3: '2024-02-30' is not a date": WIDE.replace("01-14", "02-30"),
    "line 4: '01/16/2024' is not a date": respelled("{d}/01/2024").replace("16/01", "01/16"),
    "two-digit year": "date,a\nDec-68,1\nJan-69,2\n",
    "no time zone": "date,a\n2024-01-01T00:00Z,1\n2024-01-01T01:00,2\n",
    "line 2.*'1.234'.*recipe.decimal": "date;a\n2024-01-01;1.234\n2024-01-02;12\n",
    "line 4.*another decimal mark": WIDE.replace(",7,", ',"7,5",'),
    "line 4, column 'north': 'about 7'": WIDE.replace(",7,", ",about 7,"),
    "line 2, column 'weight': '5 kg'": with_column(WIDE, "weight", "5 kg"),
    "line 4: cell 4 has no name": WIDE.replace(",7,", ",7,5,"),
    "line 202: it has more cells": "t,a\n" + "".join(f"{n},1\n" for n in range(200)) + "200,1,2,3,4\n",
    "line 3: a quote is never closed": WIDE.replace("3.25", '"3.25'),
    "line 5, column 'a'": 'date,a,note\n2024-01-01,1,"two\nlines"\n2024-01-02,2,\n2024-01-03,x,\n',
    "2 columns named 'north'": WIDE.replace("south", "north"),
    "line 7 repeats the timestamp 2024-01-14 of series 'south'.*line 6": LONG + "south,2024-01-14,9\n",
    "line 4 repeats the timestamp 2024-02-01": "date,a\n2024-01,1\n2024-02,2\n2024-02,3\n2024-03,4\n",
    "line 2: column 'item_id' does not name": LONG.replace("south", "", 1),
    "line 14: the time is off.*recipe.freq": "t,a\n"
    + "".join(f"2024-01-01 {hour:02}:00,1\n" for hour in range(12))
    + "2024-01-01 11:07,1\n",
    "line 4 follows the longest gap": "t,a\n2024-01-01 00:00:00,1\n2024-01-01 00:00:01,1\n2204-01-01 00:00:02,1\n",
    "workbook": b"PK\x03\x04rest",
    "cannot be read as Parquet": b"PAR1 cut short",
    "cannot be read:": gzip.compress(WIDE.encode())[:-9],
    "line 2 is not valid JSON": JSON_LINES[:-9],
    "neither rows, nor columns, nor series": '{"text": "hello"}',
    'line 2: expected an object with "start"': JSON_LINES.replace('"target": [-2', '"y": [-2'),
    "line 2: its frequency is 1 hour": JSON_LINES.replace("1D", "H"),
    "line 9: the values are not all numbers": TSF.replace("3.25", "x"),
    "line 8 has 1 fields": TSF.replace("north:", ""),
    "line 5: 'often' is not a frequency": TSF.replace("daily", "often"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_or_ambiguous_file_is_refused_with_the_cause(read, message):
    with pytest.raises(InputError, match=message) as error:
        read(REFUSED[message])
    assert "\n" not in str(error.value)


TWO_DATES, REPEATED = "date,a\n03/04/2020,1\n04/04/2020,2\n", "t,a\n0,1\n1,2\n1,6\n"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (TWO_DATES, {"dayfirst": True}, ("2020-04-03", "1 day", [1, 2])),
        (TWO_DATES, {"dayfirst": False}, ("2020-03-04", "1 month", [1, 2])),
        (TWO_DATES, {"date_format": "%m/%d/%Y"}, ("2020-03-04", "1 month", [1, 2])),
        ("t;a\n0;1.250\n1;2\n", {"decimal": "comma"}, ("0", "1 step", [1250, 2])),
        ("t;a\n0;1.250\n1;2\n", {"decimal": "point"}, ("0", "1 step", [1.25, 2])),
        ("a\n1\n\n3\n\n", {"time_column": "none"}, ("0", "1 step", [1, None, 3])),
        ("k,t,b,c\na,5,1,2\na,10,3,4\n", {"id_columns": "K", "value_columns": ["c"]}, ("5", "5 steps", [2, 4])),
        (
            "t,a\n2024-01-01 10:00:02,1\n2024-01-01 11:59:57,2\n",
            {"freq": "h"},
            ("2024-01-01 10:00:00", "1 hour", [1, None, 2]),
        ),
        (  # A weekend counts towards Monday.
            "date,a\n2024-01-05,1\n2024-01-06,2\n2024-01-08,4\n",
            {"freq": "B", "repeats": "mean"},
            ("2024-01-05", "1 weekday", [1, 3]),
        ),
        ("date,time,a\n2024-01-01,23:30,1\n2024-01-02,00:00,2\n", {}, ("2024-01-01 23:30:00", "30 minutes", [1, 2])),
        ("ts,a\n1700000000000,1\n1700000060000,2\n", {}, ("2023-11-14 22:13:20+00:00", "1 minute", [1, 2])),
        ("period,a\n2023Q4,1\n2024 Q1,2\n", {}, ("2023-10-01", "3 months", [1, 2])),
        ('{"item_id": "a", "start": "1979-02", "target": [1, 2]}', {}, ("1979-02-01", "1 month", [1, 2])),
        *[
            (REPEATED, {"repeats": rule}, ("0", "1 step", [1, value]))
            for rule, value in {"first": 2, "last": 6, "mean": 4, "sum": 8}.items()
        ],
    ],
)
def test_options_and_other_layouts_give_the_right_values(read, text, options, expected):
    assert summary(read(text, **options)) == {"a": expected}


def test_a_line_may_be_longer_than_the_csv_module_allows_a_cell(read):
    names = [f"{n:0>1000}" for n in range(140)]
    assert [one.name for one in read(f"date,{','.join(names)}\n2024-01-01{',1' * 140}\n").series] == names


def test_rows_and_line_numbers_survive_cells_with_line_breaks(read):
    text = "t,a,note\n" + "".join(f'{n},{n},"two\nlines"\n' for n in range(5000))
    assert summary(read(text))["a"][2] == list(range(5000))
    with pytest.raises(InputError, match="line 10002, column 'a'"):
        read(text + "5000,x")


def test_what_cannot_be_used_is_listed_by_name(read):
    found = read(with_column(WIDE.replace("1500.5", "inf").replace(",4", ",#DIV/0!"), "west", "") + ",5,5\n")
    assert [name.rpartition("data.csv ")[2] for name, _ in found.left_out] == [
        "line 5",
        "north at 2024-01-13",
        "south at 2024-01-16",
        "west",
    ]
    assert [values for *_, values in summary(found).values()] == [[None, None, None, 7], [-2, 3.25, None, None]]


def test_several_id_and_value_columns_name_their_series(read):
    rows = "".join(f"{store},{item},{t},{store * t},{item}\n" for store in (1, 2) for item in (7, 8) for t in (1, 2, 3))
    found = summary(read("store,item,t,sold,price\n" + rows))
    assert len(found) == 8
    assert found["7/2/sold"] == ("1", "1 step", [2, 4, 6])


def test_part_numbers_name_series_but_quantities_do_not(read):
    rows = "".join(f"{t},{t % 2},{part}\n" for part in (101, 102) for t in range(6))
    assert list(summary(read("t,sold,part\n" + rows))) == ["101", "102"]
    with pytest.raises(InputError, match="repeats the timestamp"):
        read("t,sold,paid\n" + "".join(f"{n // 2},{n % 2},{n}\n" for n in [*range(12), 0, 5]))


def test_names_that_differ_in_case_stay_apart_if_they_share_a_time(read):
    assert [one.name for one in read(LONG.replace("south", "NORTH")).series] == ["NORTH", "north"]


def test_parquet_in_every_layout(read, tmp_path):
    (tmp_path / "wide.csv").write_text(WIDE)
    wide = pd.read_csv(tmp_path / "wide.csv", parse_dates=["date"], index_col="date")
    long = wide.reset_index().melt("date", var_name="item_id").astype({"item_id": "category"})
    nested = pd.DataFrame(ENTRIES).assign(target=[CLEAN[name][2] for name in CLEAN], start=datetime(2024, 1, 13))
    layouts = [wide, wide.rename_axis(None), wide.to_period("D"), wide.tz_localize("Asia/Tokyo"), nested]
    for frame in [*layouts, long, long.set_index(["item_id", "date"])]:
        assert summary(read(frame.to_parquet())) == CLEAN
    long.to_parquet(tmp_path / "parts", partition_cols=["item_id"])
    assert summary(read_series(tmp_path / "parts", ReadOptions())) == CLEAN


def test_a_gluonts_folder_gives_its_frequency_and_horizon(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/data.json").write_text(JSON_LINES.replace('"freq"', '"other"'))
    (tmp_path / "metadata.json").write_text('{"freq": "D", "prediction_length": 3}')
    found = read_series(tmp_path, ReadOptions())
    assert (summary(found), found.horizon) == (CLEAN, 3)


@pytest.mark.parametrize(("freq", "zone"), [("h", "UTC"), ("D", None)])
def test_daylight_saving_makes_neither_a_gap_nor_a_repeat(read, freq, zone):
    times = pd.date_range("2024-10-26", periods=61, freq=freq, tz="Europe/Berlin")
    [series] = read(pd.DataFrame({"a": range(60)}, times[:60]).to_csv()).series
    assert series.values.tolist() == list(range(60))
    assert pd.Timestamp(series.timestamps(60, 1)[0]) == (
        times[60].tz_convert(zone) if zone else times[60].tz_localize(None)
    )


@given(
    freq=st.sampled_from(["250ms", "s", "15min", "h", "D", "B", "W", "4W", "MS", "ME", "QS", "QE", "YS", "YE"]),
    start=st.dates(datetime(1900, 1, 1).date(), datetime(2100, 1, 1).date()),
    missing=st.sets(st.integers(1, 28), max_size=2),
    order=st.permutations(range(30)),
)
def test_shuffled_rows_with_gaps_land_on_the_calendar_of_pandas(read, freq, start, missing, order):
    times = pd.date_range(start, periods=35, freq=freq)
    [series] = read("date,a\n" + "".join(f"{times[n]},{n}\n" for n in order if n not in missing)).series
    np.testing.assert_array_equal(series.values, [np.nan if n in missing else n for n in range(30)])
    assert [pd.Timestamp(text) for text in series.timestamps(0, 35)] == list(times)


@given(
    moment=st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)).map(lambda moment: moment.replace(microsecond=0)),
    layout=st.sampled_from(["%Y-%m-%dT%X", "%d/%m/%Y %X", "%d %B %Y %I:%M:%S %p", "%a, %b %d, %Y %X", "%Y%m%d%H%M%S"]),
)
def test_any_time_survives_any_spelling(read, moment, layout):
    [series] = read(f"date\ta\n{moment:{layout}}\t1\n", dayfirst=True).series
    assert pd.Timestamp(series.timestamps(0, 1)[0]) == moment


@given(
    cents=st.lists(st.integers(-(10**14), 10**14), min_size=1, max_size=8),
    marks=st.sampled_from([(",", "."), (".", ","), ("", ","), (" ", ","), ("'", "."), ("\u202f", ",")]),
)
def test_any_number_survives_any_grouping(read, cents, marks):
    texts = [f"{cent / 100:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]}) for cent in cents]
    [series] = read("t;a\n" + "".join(f"{n};{text}\n" for n, text in enumerate(texts)), missing=[]).series
    assert series.values.tolist() == np.float32([cent / 100 for cent in cents]).tolist()


PIECES = st.sampled_from(
    ["", ",", ";", "\n", '"', ":", "-", "9", "9" * 30, "e99", "{", "[", "]", "null", "é", "\\ud800"]
)


@pytest.mark.parametrize("text", [WIDE, LONG, TSF, JSON_LINES], ids=["wide", "long", "tsf", "json"])
@given(
    edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), PIECES | st.text(max_size=3)), min_size=1, max_size=4)
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(read, text, edits):
    for where, removed, added in edits:
        at = int(where * len(text))
        text = text[:at] + added + text[at + removed :]
    with contextlib.suppress(InputError):
        for series in read(text).series:
            assert np.isfinite(series.values).any()
            assert not np.isinf(series.values).any()
            series.timestamps(len(series.values), 2)


@pytest.mark.parametrize(
    ("alias", "season"),
    [("half_hourly", 48), ("10_minutes", 144), ("H", 24), ("B", 5), ("W-SUN", 52), ("MS", 12), ("QE-DEC", 4), ("A", 1)],
)
def test_the_season_follows_from_the_frequency(alias, season):
    assert Frequency.parse(alias, "").season == season
