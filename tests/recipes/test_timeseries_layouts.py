"""Tables whose time is spread over columns or the header, and rows that are moved to another grid."""

import io
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resilient import InputError
from resilient.recipes.timeseries.readers import ReadOptions, read_frame, read_series

NAN = np.nan
MONTHS = "Jan,Feb,Mar,Apr,May,Jun,Jul,Aug,Sep,Oct,Nov,Dec"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "data.csv"

    def read(text, **options):
        path.write_text(text, encoding="utf-8")
        return read_series(path, ReadOptions(**options)).series

    return read


def numbered(prefix, count, first=1):
    return ",".join(f"{prefix}{n}" for n in range(first, first + count))


def down(header, labels):
    """A row for each label, with the values 0, 1, 2 and so on."""
    return header + "\n" + "".join(f"{label},{n}\n" for n, label in enumerate(labels))


def across(header, labels, count):
    return header + "\n" + "".join(f"{label},{numbered('', count, n * count)}\n" for n, label in enumerate(labels))


def transposed(text):
    return "\n".join(map(",".join, zip(*(line.split(",") for line in text.splitlines()))))


def times(start, count, freq, layout):
    return pd.date_range(start, periods=count, freq=freq).strftime(layout).tolist()


def hours(layout):
    return times("2024-03-13", 72, "h", layout)


DAYS, CLOCKS = times("2024-03-13", 3, "D", "%F"), ",".join(hours("%H:%M")[:24])
HOURLY, MONTHLY = ("2024-03-13 00:00:00", "1 hour", 72), ("2019-01-01", "1 month", 36)
QUARTERLY, WEEKLY = ("2019-01-01", "3 months", 12), ("2020-11-02", "1 week", 20)
YEARS = [2019, 2020, 2021]
START_AND_END = [f"{start},{end}" for start, end in zip(hours("%F,%H:%M"), hours("%H:59"))]
SLOTS = [f"{day},{n}" for day in DAYS for n in range(1, 49)]
COUNTING = {
    "a clock under any name": (down("Day,Read at,kWh", hours("%F,%H:%M")), {}, HOURLY),
    "a start and an end": (down("Date,From,To,kWh", START_AND_END), {"time_column": ["Date", "From"]}, HOURLY),
    "intervals": (down("Date,Slot,kWh", [text.replace(":00,", ":00-") for text in START_AND_END]), {}, HOURLY),
    "midnight and a clock": (down("Date,Clock,kWh", hours("%m/%d/%Y 0:00,%I:%M %p")), {}, HOURLY),
    "an abbreviated hour": (down("when,hr,kWh", hours("%F,%H")), {}, HOURLY),
    "hours and minutes": (down("year,mo,day,hour,minute,kWh", hours("%Y,%m,%d,%H,0")), {}, HOURLY),
    "military time": (down("date,at,kWh", hours("%F,%H00")), {"time_column": ["date", "at"]}, HOURLY),
    "half hours": (down("date,sp,kWh", SLOTS), {"time_column": ["date", "sp"]}, (HOURLY[0], "30 minutes", 144)),
    "days by hours": (across(f"date,{CLOCKS}", DAYS, 24), {}, HOURLY),
    "hours by days": (transposed(across(f"time,{CLOCKS}", DAYS, 24)), {}, HOURLY),
    "days by named hours": (across(f"date,{numbered('Hour ', 24, 0)}", DAYS, 24), {}, HOURLY),
    "days by numbers": (across(f"date,{numbered('', 24, 0)}", DAYS, 24), {"times_in_header": True}, HOURLY),
    "years by months": (across(f"Year,{MONTHS}", YEARS, 12), {}, MONTHLY),
    "with a total": (across(f"Year,Total,{MONTHS}", [f"{year},9" for year in YEARS], 12), {}, MONTHLY),
    "months by years": (transposed(across(f"Month,{MONTHS}", YEARS, 12)), {}, MONTHLY),
    "years by quarters": (across("Year,Q1,Q2,Q3,Q4", YEARS, 4), {}, QUARTERLY),
    "quarters as numbers": (down("quarter,a", [f"{year}{n}" for year in YEARS for n in (1, 2, 3, 4)]), {}, QUARTERLY),
    "weeks": (down("period,a", times("2020-11-02", 20, "7D", "%G%V")), {}, WEEKLY),
    "weeks with a dash": (down("YearWeek,a", times("2020-11-02", 20, "7D", "%G-%V")), {}, WEEKLY),
    "early weeks": (down("week,a", range(202101, 202109)), {}, ("2021-01-04", "1 week", 8)),
    "periods of a year": (
        down("year,period,a", times("2019", 36, "MS", "%Y,%m")),
        {"time_column": ["year", "period"]},
        MONTHLY,
    ),
    "weeks as floats": (down("period,a", times("2020-11-02", 20, "7D", "%G%V.0")), {}, WEEKLY),
    "months as numbers": (down("period,a", times("2019-01", 36, "MS", "%Y%m")), {}, MONTHLY),
    "a target and a cap": (down("cap,ds,y", hours("99,%F %T")), {}, HOURLY),
    "future rows": (down("ds,y", hours("%F %T")) + "2024-03-16 00:00:00,\n2024-03-16 01:00:00,\n", {}, HOURLY),
}


@pytest.mark.parametrize("case", COUNTING)
def test_a_time_in_several_places_makes_one_series(read, case):
    text, options, (start, frequency, count) = COUNTING[case]
    [series] = read(text, **options)
    assert (series.timestamps(0, 1), str(series.frequency)) == ([start], frequency)
    assert series.values.tolist() == list(range(count))


@pytest.mark.parametrize(
    ("header", "start"),
    [
        (f"id,store,{numbered('d_', 6)}", "1"),
        (f"name,store,{numbered('', 6, 2015)}", "2015"),
        (f"name,store,{','.join(times('2024-01-13', 6, 'D', '%d/%m/%Y'))}", "2024-01-13"),
        (f"Sales by item\n\nname,store,{','.join(times('2024-01', 6, 'MS', '%b-%y'))}", "2024-01-01"),
        (f"V1,store,{numbered('V', 6, 2)}", "2"),
    ],
)
def test_a_series_in_each_row(read, header, start):
    found = read(f"{header}\nbolt,north,1,,3,4,5,6\nnut,north,7,8,9,,,\n")
    assert [(one.name, *one.timestamps(0, 1)) for one in found] == [("bolt", start), ("nut", start)]
    np.testing.assert_array_equal(np.concatenate([one.values for one in found]), [1, NAN, 3, 4, 5, 6, 7, 8, 9])


UNCLEAR = {
    "'h1', 'h2'.*recipe.times_in_header": across(f"date,{numbered('h', 24)}", DAYS, 24),
    "12 series.*'year'.*recipe.times_in_header": across(f"year,{numbered('', 12)}", YEARS, 12),
    "'Oct', 'Nov'.*not a whole calendar year": across(f"year,{MONTHS[36:]},{MONTHS[:35]}", YEARS, 12),
    "'sp' may tell 48 series apart.*recipe.id_columns.*recipe.time_column": down("date,sp,kWh", SLOTS),
    "'year' may tell 3": down("year,period,a", [f"{year},{n}" for year in YEARS for n in range(1, 13)]),
    "'Opened', 'Closed' may be the time of day": down("Date,Opened,Closed,kWh", START_AND_END),
    "'202113' may be a step number": down("period,a", [202111, 202112, 202113, 202201, 202202]),
    "in English and in order": across("Jahr,Jan,Feb,Mär,Apr,Mai,Jun,Jul,Aug,Sep,Okt,Nov,Dez", YEARS, 12),
    "'Jan', 'Feb'.*not a whole": across(f"year,{MONTHS[:43]},Total", YEARS, 12),
    "both in its header and in the column 'date'": across("date,Jan-25,Feb-25,Mar-25", DAYS, 3),
    "column 'd_1': 'about 1' is not a number": "id,d_1,d_2,d_3\na,about 1,2,3\nb,4,5,6\n",
    "'2014-15' is not a date": down("period,a", ["2014-15", "2015-16", "2016-17"]),
    "no column of dates.*times_in_header": across(f"name,{numbered('sensor', 5)}", "ab", 5),
}


@pytest.mark.parametrize("message", UNCLEAR)
def test_two_readings_that_both_fit_are_refused_with_the_option(read, message):
    with pytest.raises(InputError, match=message):
        read(UNCLEAR[message])


def test_what_only_resembles_a_time_stays_a_series_or_a_remark(read):
    assert len(read(across(f"date,{numbered('h', 24)}", DAYS, 24), times_in_header=False)) == 24
    assert len(read(across(f"date,{numbered('shop', 24)}", DAYS, 24))) == 24
    assert len(read(across(f"date,{numbered('', 4, 2001)}", DAYS, 4))) == 4
    assert len(read(down("date,sp,kWh", SLOTS), id_columns="sp")) == 48
    assert len(read(across("date,hr,runs", DAYS, 2))) == 2
    shops = [f"{day},{shop}" for day in DAYS for shop in ("north,08:00", "south,09:30")]
    assert [str(one.frequency) for one in read(down("date,branch,opens,a", shops))] == ["1 day"] * 2


@pytest.mark.parametrize("tickers", [["AAA"], ["AAA", "BBB"]])
def test_a_header_of_several_rows_as_pandas_writes_it(read, tickers):
    columns = pd.MultiIndex.from_product([["Close", "Volume"], tickers], names=["Price", "Ticker"])
    frame = pd.DataFrame(
        np.arange(15.0 * len(columns)).reshape(15, -1), pd.bdate_range("2024-01-02", periods=15), columns
    )
    frame.index.name = "Date"
    for found in (read(frame.to_csv()), read_frame(frame, ReadOptions()).series):
        assert [one.name for one in found] == ["/".join(name[: len(tickers)]) for name in columns]
        np.testing.assert_array_equal([one.values for one in found], frame.T)
        assert str(found[0].frequency) == "1 weekday"


@settings(max_examples=25)
@given(
    grids=st.sampled_from([("15min", "h"), ("h", "D"), ("D", "W"), ("D", "W-WED"), ("B", "M"), ("MS", "Q-FEB")]),
    start=st.dates(datetime(1960, 1, 1).date(), datetime(2050, 1, 1).date()),
    skipped=st.integers(0, 9),
    count=st.integers(80, 100),
)
def test_sums_agree_with_the_periods_of_pandas_and_partial_ones_are_masked(read, grids, start, skipped, count):
    fine, coarse = grids
    padded = pd.date_range(start, periods=skipped + count + 2, freq=fine)[skipped:]
    values = pd.Series([NAN, *range(count), NAN], padded)
    expected = values.groupby(padded.to_period(coarse)).agg(lambda period: period.sum(skipna=False))
    expected = expected.loc[padded[1].to_period(coarse) : padded[-2].to_period(coarse)]
    [series] = read(down("date,a", padded[1:-1]), freq=coarse, repeats="sum")
    np.testing.assert_array_equal(series.values, expected)
    assert pd.Timestamp(series.timestamps(0, 1)[0]) == expected.index[0].start_time


def test_events_fall_in_the_hour_in_which_they_happened(read, caplog):
    text = down("time,a", [f"2024-01-01 {clock}" for clock in ("09:05", "09:58", "10:41", "12:59", "12:59:30")])
    np.testing.assert_array_equal(read(text, freq="h", repeats="sum")[0].values, [1, 2, NAN, 7])
    np.testing.assert_array_equal(read(text, freq="h", repeats="last")[0].values, [1, 2, NAN, 4])
    assert "may cover only part" in caplog.text


def test_days_are_summed_by_the_wall_clock(read):
    local = pd.date_range("2023-10-28", "2023-10-30 23:00", freq="h", tz="Europe/Berlin")
    for stamps, zone in [(local, None), (local.tz_convert("UTC"), "Europe/Berlin")]:
        text = pd.Series(1, stamps, name="a").to_csv()
        assert read(text, freq="D", repeats="sum", time_zone=zone)[0].values.tolist() == [24, 25, 24]


def test_a_ledger_has_zeros_up_to_the_last_day_of_the_table(read):
    text = "item_id,date,y\nbolt,2024-01-01,5\nbolt,2024-01-03,6\nnut,2024-01-02,7\nnut,2024-01-05,8\nnut,2024-01-06,\n"
    found = read(text, gaps="zero", freq="D")
    assert [one.values.tolist() for one in found] == [[5, 0, 6, 0, 0], [7, 0, 0, 8]]


@pytest.mark.parametrize("start", ["2023-10-28 22:00", "2023-03-25 22:00"])
@pytest.mark.parametrize(("freq", "order"), [("h", 1), ("30min", 1), ("30min", -1), ("h", -1)])
def test_local_times_are_read_across_a_change_of_the_clocks(read, start, freq, order):
    local = pd.date_range(start, periods=17, freq=freq, tz="Europe/Berlin")
    wide = pd.DataFrame({"a": range(16), "b": range(16)}, local[:16].tz_localize(None).rename("time"))
    text = wide[::order].reset_index().melt("time", var_name="item_id").to_csv(index=False)
    for series in read(text, time_zone="Europe/Berlin"):
        assert series.values.tolist() == list(range(16))
        assert series.timestamps(16, 1) == [str(local[16])]


def test_a_clock_that_does_not_fit_its_zone_is_refused(read):
    with pytest.raises(InputError, match="repeats the timestamp.*recipe.time_zone"):
        read(down("time,a", [f"2023-10-29 0{hour}:00" for hour in (1, 2, 2, 3)]))
    with pytest.raises(InputError, match="line 3: the clocks of Europe/Berlin skipped"):
        read(down("time,a", [f"2023-03-26 0{hour}:00" for hour in (1, 2, 3)]), time_zone="Europe/Berlin")


@pytest.mark.parametrize("case", ["an abbreviated hour", "years by months", "a target and a cap"])
def test_a_data_frame_reads_like_its_file(read, case):
    text, _, (start, _, count) = COUNTING[case]
    frame = pd.read_csv(io.StringIO(text), parse_dates=["when"] if "when" in text else False)
    [series] = read_frame(frame, ReadOptions()).series
    assert (series.timestamps(0, 1), series.values.tolist()) == ([start], list(range(count)))


def test_totals_and_serial_numbers_are_not_series(read):
    table = "sku,d_1,d_2,d_3\nTotal,{},7,9\na,1,2,3\nb,4,5,6\n"
    assert [(one.name, one.values[0]) for one in read(table.format(5))] == [("a", 1), ("b", 4)]
    assert len(read(table.format(50))) == 3
    ledger = "InvoiceNo,date,paid\n71,2024-01-01,5\n72,2024-01-02,6\n73,2024-01-03,7\n"
    assert [one.name for one in read(ledger)] == ["paid"]


@pytest.mark.parametrize(("name", "layout"), [("hhmm", "%H%M"), ("slot", "%I %p")])
def test_times_of_day_without_a_colon_are_not_taken_for_series(read, name, layout):
    table = down(f"date,{name},load", times("2024-01-01", 96, "h", f"%Y-%m-%d,{layout}"))
    with pytest.raises(InputError, match="time_column"):
        read(table)
    assert read(table, time_column=["date", name])[0].values.tolist() == list(range(96))


@pytest.mark.parametrize(("name", "layout"), [("KW", "%V/%G"), ("CALWEEK", "%V.%G"), ("ISO_YEAR,ISO_WEEK", "%G,%V")])
def test_weeks_as_business_software_writes_them(read, name, layout):
    (one,) = read(down(f"{name},sold", times("2020-11-02", 30, "7D", layout)))
    assert (one.timestamps(0, 1), one.values.tolist()) == (["2020-11-02"], list(range(30)))
