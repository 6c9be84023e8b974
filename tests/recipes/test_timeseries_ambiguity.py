"""Files with several possible readings: the only sensible one is taken and reported, or else a key is asked for."""

import io
import json
import zipfile
from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.timeseries import build
from resilient.recipes.timeseries.readers import read_series

NAN = np.nan
DAYS = pd.date_range("2023-01-01", periods=40)
SALES = pd.DataFrame({"date": DAYS, "sales": range(40)})


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readings")

    def read(content, name="data.csv", **keys):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(str(folder / name), **keys)

    return read


def dated(times, layout):
    return "date\ta\n" + "".join(f"{time:{layout}}\t{n}\n" for n, time in enumerate(times))


def daily(*values, separator=","):
    return f"date{separator}a\n" + "".join(f"{day:%F}{separator}{value}\n" for day, value in zip(DAYS, values))


def workbook(**sheets):
    with pd.ExcelWriter(content := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    return content.getvalue()


def zipped(text):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("data.csv", text)
    return content.getvalue()


def times_of(series):
    return pd.DatetimeIndex(series.timestamps(0, len(series.values)))[~np.isnan(series.values)]


@pytest.mark.parametrize("layout", ["%y-%m-%d", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%y-%b-%d", "%d-%b-%y", "%y%m%d"])
@pytest.mark.parametrize(("freq", "count"), [("D", 365), ("B", 100), ("W", 30), ("MS", 40)])
def test_the_only_regular_order_of_day_month_and_year_is_taken(read, layout, freq, count):
    times = pd.date_range("2019-01-01", periods=count, freq=freq)
    assert times_of(read(dated(times, layout)).series[0]).tolist() == times.tolist()


@settings(max_examples=40)
@given(
    start=st.dates(date(1975, 1, 1), date(2030, 1, 1)),
    freq=st.sampled_from(["6h", "D", "B", "W", "MS", "ME", "YS"]),
    count=st.integers(2, 38),
    layout=st.sampled_from(["%y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%d/%m/%Y", "%m/%d/%Y"]),
    order=st.sampled_from([1, -1]),
)
def test_regular_dates_are_read_rightly_or_refused_with_the_key(read, start, freq, count, layout, order):
    times, layout = pd.date_range(start, periods=count, freq=freq), layout + " %H:%M"
    try:
        found = read(dated(times[::order], layout))
    except InputError as error:
        assert "recipe.date_format" in str(error)
        found = read(dated(times[::order], layout), date_format=layout)
    assert times_of(found.series[0]).tolist() == times.tolist()


UNCLEAR = {
    "days or years": (dated(DAYS[:20], "%y-%m-%d"), {"date_format": "%y-%m-%d"}, range(20)),
    "days or months": (dated(DAYS[:12], "%d/%m/%Y"), {"dayfirst": True}, range(12)),
    "no year": (dated(DAYS, "%b-%d"), {"date_format": "%b-%d"}, range(40)),
    "a point beside whole numbers": (daily("1.183", "926"), {"decimal": "comma"}, [1183, 926]),
    "a point below zero": (daily("-1.183", "12"), {"decimal": "point"}, [-1.183, 12]),
    "a point beside dotted dates": (
        "Tag\ta\n13.01.2023\t1.183\n14.01.2023\t2.500\n",
        {"decimal": "comma"},
        [1183, 2500],
    ),
    "a dash among accounts as 0": (daily("$5", "-", "(7)"), {"missing": []}, [5, 0, -7]),
    "a dash beside a currency": (daily(" $ 5.00 ", " $ -   ", " $ (7.00)"), {"missing": []}, [5, 0, -7]),
    "a dash before a currency": (daily("5 €", "- €", "7 €"), {"missing": []}, [5, 0, 7]),
    "a padded dash": (daily(" 5.00 ", " -   ", " 7.00 "), {"missing": []}, [5, 0, 7]),
    "a dash among accounts as a gap": (daily("$5", "-", "(7)"), {"missing": "-"}, [5, NAN, -7]),
    "a word among numbers": (daily(5, "closed", 7), {"missing": ["closed"]}, [5, NAN, 7]),
    "another encoding": (daily(1, 2).replace(",a", ",Уфа").encode("cp1251"), {"encoding": "cp1251"}, [1, 2]),
    "two sheets": (workbook(a=SALES[5:], b=SALES), {"sheet": "b"}, range(40)),
    "two columns of dates": (
        "paid,sent,a\n2023-01-01,2023-01-02,1\n2023-01-01,2023-01-03,2\n2023-01-02,2023-01-04,3\n",
        {"time_column": "sent"},
        [1, 2, 3],
    ),
}


@pytest.mark.parametrize("case", UNCLEAR)
def test_a_refusal_names_the_key_that_settles_it(read, case):
    content, keys, values = UNCLEAR[case]
    with pytest.raises(InputError, match=f"recipe.{next(iter(keys))}"):
        read(content)
    np.testing.assert_array_equal(read(content, **keys).series[0].values, np.float32(values))


@pytest.mark.parametrize(
    ("cells", "keys", "values", "note"),
    [
        (["$5", "$-", "$7"], {"missing": ["-"]}, [5, NAN, 7], ""),
        ([5, "-", 7], {}, [5, NAN, 7], "A dash is a gap"),
        ([-12, -9999, 30, -999, 8], {}, [-12, NAN, 30, NAN, 8], "-9999 or -999 is read as a gap"),
        ([1013.2, 9999.9, 998.5], {}, [1013.2, NAN, 998.5], "9999.9 is read as a gap"),
        ([0, -99.9, 412], {}, [0, NAN, 412], "-99.9 is read as a gap"),
        ([5, -9999, 7], {"missing": []}, [5, -9999, 7], ""),
        ([5, -1, -9999], {"missing": -1}, [5, NAN, -9999], "-1 is read as a gap"),
        ([850, 999, -120, -99], {}, [850, 999, -120, -99], ""),
        (["1.183", "2.500"], {}, [1.183, 2.5], "decimal point"),
    ],
)
def test_codes_and_dashes_are_read_and_reported(read, cells, keys, values, note):
    found = read(daily(*cells), **keys)
    np.testing.assert_array_equal(found.series[0].values, np.float32(values))
    assert note in " ".join(found.notes)


def test_a_code_is_masked_before_rows_are_summed_and_in_every_format(read, caplog):
    assert read("t,a\n0,1\n0,-9999\n1,2\n", repeats="sum").series[0].values.tolist() == [1, 2]
    assert "recipe.missing=[]" in caplog.text
    for content in ('{"target": [1, -999, 2, 3]}', "id,d_1,d_2,d_3,d_4\na,1,-999,2,3\n"):
        np.testing.assert_array_equal(read(content).series[0].values, [1, NAN, 2, 3])


TEXT = SALES.astype({"date": str})
FORMS = {
    "no_header.csv": SALES.to_csv(index=False, header=False),
    "title_and_no_header.csv": "Sales\n\n"
    + SALES.assign(sales=SALES.sales.map("${}".format)).to_csv(None, sep=";", index=False, header=False),
    "records.json": TEXT.to_json(orient="records", indent=2),
    "records.jsonl": TEXT.to_json(orient="records", lines=True),
    "columns.json": TEXT.to_json(),
    "wrapped.json": json.dumps({"unit": "kg", "data": TEXT.to_dict("records")}, indent=1),
    "sales.csv.zip": zipped(SALES.to_csv(index=False)),
    "sales.xlsx": workbook(About=pd.DataFrame({"source": ["the till"]}), Sales=SALES),
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_of_a_table_give_the_same_series(read, name):
    [series] = read(FORMS[name], name).series
    assert (times_of(series).tolist(), series.values.tolist()) == (DAYS.tolist(), list(range(40)))


def test_a_number_in_a_workbook_has_no_thousands_mark(read):
    assert read(workbook(a=SALES[:2].assign(sales=[1.125, 926]))).series[0].values.tolist() == [1.125, 926]


def test_whole_numbers_at_the_top_do_not_decide_how_later_ones_are_read(read):
    text = "t\ta\n" + "".join(f"{n}\t{n}\n" for n in range(200))
    assert read(text + "200\t0.5\n").series[0].values[-1] == 0.5
    with pytest.raises(InputError, match="line 202.*recipe.decimal"):
        read(text + "200\t1.183\n")


def test_a_first_number_is_not_taken_for_a_header(read):
    for content in ("5\n6\n7\n", "0\n5\n6\n7\n", "sales\n5\n6\n7\n"):
        assert read(content, time_column="none").series[0].values.tolist() == [5, 6, 7]


def test_an_encoding_that_is_named_leaves_utf_8_alone(read):
    assert read(daily(1, 2).replace(",a", ",Уфа"), encoding="cp1251").series[0].name == "Уфа"


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"store": 0}, ["sales"]),
        ({"shop": "north"}, ["sales"]),
        ({"store_nbr": 4, "item": [7, 8] * 20, "date": DAYS[:20].repeat(2)}, ["7", "8"]),
        ({"latitude": 59.9, "item": ["a", "b"] * 20, "date": DAYS[:20].repeat(2)}, ["a", "b"]),
        ({"paid": 0}, ["paid", "sales"]),
    ],
)
def test_a_column_that_describes_the_whole_table_is_not_forecast(read, columns, names):
    assert [one.name for one in read(SALES.assign(**columns).to_csv(index=False)).series] == names


@pytest.mark.parametrize(
    ("header", "layout"), [("Date,Hour Ending", "{},{}"), ("Date,hour", "{},{}"), ("Time", "{} {:02}:00")]
)
def test_the_hour_that_ends_at_midnight_is_summed_with_its_day(read, header, layout):
    rows = [f"{layout.format(DAYS[day].date(), hour)},{day + 1}\n" for day in range(3) for hour in range(1, 25)]
    [series] = read(f"{header},load\n{''.join(rows)}", freq="D", repeats="sum").series
    assert (series.timestamps(0, 1), series.values.tolist()) == (["2023-01-01"], [24, 48, 72])


@pytest.mark.parametrize(("name", "zone"), [("Time", "UTC"), ("Interval start", "Australia/Melbourne")])
def test_of_two_columns_of_dates_the_one_that_divides_the_other_is_the_time(read, name, zone):
    times = pd.date_range("2023-01-01", periods=200, freq="30min", tz=zone)
    frame = pd.DataFrame({"Date": times.strftime("%d/%m/%Y"), name: times.tz_convert("UTC"), "load": range(200)})
    [series] = read(frame.sample(frac=1, random_state=0).to_csv(index=False)).series
    assert (str(series.frequency), series.values.tolist()) == ("30 minutes", list(range(200)))


def test_the_overview_says_how_the_file_was_read(tmp_path):
    text = dated(DAYS, "%y-%m-%d").replace("\ta", "\tУфа").replace("\t7\n", "\t-1\n")
    (tmp_path / "a.tsv").write_text("Title\n" + text, encoding="cp1251")
    overview = " ".join(build(data=tmp_path / "a.tsv", encoding="cp1251", missing=[-1], width=16, layers=1).overview)
    for fact in ("cp1251", "tabs", "header in line 2", "year first", "'23-01-01' is 2023-01-01", "-1 is read as a gap"):
        assert fact in overview


def test_an_unknown_key_is_named(read):
    with pytest.raises(InputError, match="did you mean freq"):
        read(daily(1, 2), frq="D")


@pytest.mark.parametrize(("first", "start"), [(45292, "2024-01-01"), (1, "1")])
def test_a_header_may_hold_a_spreadsheets_serial_numbers(read, first, start):
    header = ",".join(map(str, range(first, first + 20)))
    found = read(f"item,{header}\n" + "".join(f"{name}{',7' * 20}\n" for name in ("bolt", "nut")))
    assert [one.timestamps(0, 1) for one in found.series] == [[start]] * 2
