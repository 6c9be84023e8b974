"""Covariates, fine-tuning, the overview, and forecasts in memory."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate

from resilient import InputError
from resilient.recipes.timeseries import build
from resilient.recipes.timeseries.covariates import Covariates
from resilient.recipes.timeseries.model import forecast_batch
from resilient.recipes.timeseries.series import HOUR, Frequency, Series

TINY = {"width": 16, "layers": 1, "dropout": 0.0, "head": "point", "horizon": 4, "context": 14}
ROLES = {"known_covariates": ["promo"], "past_covariates": ["visits"], "calendar": True}


def shop(days=200, future=0):
    """Sales rise by 30 on the days of a promotion, which come at random. `future` rows have only the promotion."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=days), "promo": rng.random(days) < 0.3})
    frame = frame.assign(visits=rng.normal(500, 50, days), sales=100 + 30 * frame.promo + rng.normal(0, 1, days))
    frame.loc[days - future :, ["visits", "sales"]] = np.nan
    return frame


@pytest.fixture(scope="module")
def recipe_of(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "shop.csv"

    def recipe_of(frame, **options):
        frame.to_csv(path, index=False)
        torch.manual_seed(0)
        return build(data=path, **TINY | options)

    return recipe_of


def awake(recipe):
    """With no weight left at zero, so that every input reaches the forecast."""
    for parameter in recipe.model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return recipe


def medians(recipe, windows):
    with torch.no_grad():
        return forecast_batch(recipe.model.eval(), default_collate(list(windows))).quantiles([0.5])


def metadata_of(recipe):
    return json.loads(json.dumps(recipe.metadata))


def loaded(recipe):
    return recipe.load(recipe.model.state_dict(), metadata_of(recipe))


@pytest.fixture(scope="module")
def trained(recipe_of):
    recipe = recipe_of(shop(), **ROLES)
    optimizer = torch.optim.Adam(recipe.model.parameters(), 1e-2)
    batch = default_collate(list(recipe.train_data))
    for _ in range(80):
        rows = torch.randint(len(recipe.train_data), (32,))
        optimizer.zero_grad()
        recipe.loss(recipe.model, {key: tensor[rows] for key, tensor in batch.items()})[0].backward()
        optimizer.step()
    return recipe


def test_a_forecast_follows_the_promotions_in_the_rows_with_a_blank_target(trained, tmp_path):
    frame = shop(future=4)
    frame.loc[196:, "promo"] = [True, False, False, True]
    rows = loaded(trained).forecast(frame)
    assert rows["timestamp"].tolist() == frame["date"][196:].tolist()
    np.testing.assert_allclose(rows["median"], [130, 100, 100, 130], atol=6)

    frame.to_csv(tmp_path / "new.csv", index=False)
    trained.predict(trained.model.state_dict(), metadata_of(trained), tmp_path / "new.csv", tmp_path / "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv", parse_dates=["timestamp"]), rows, check_dtype=False)


def test_missing_future_values_are_named(trained):
    model = loaded(trained)
    with pytest.raises(InputError, match="'sales' needs 'promo' at 2024-07-19.*4 times from 2024-07-19"):
        model.forecast(shop())
    with pytest.raises(InputError, match="needs 'promo' at 2024-07-19.*horizon=2"):
        model.forecast(shop(future=2))
    assert len(model.forecast(shop(future=2), horizon=2)) == 2
    with pytest.raises(InputError, match="no column 'promo'"):
        model.forecast(shop(future=4).drop(columns="promo"))


def test_a_series_that_stopped_does_not_hold_up_the_others(trained, caplog):
    frame = pd.concat([shop(50).assign(item_id="old"), shop(future=4).assign(item_id="new")])
    assert set(loaded(trained).forecast(frame)["series"]) == {"new"}
    assert "old is not forecast" in caplog.text


@pytest.mark.parametrize("standardize", [False, True])
def test_no_past_only_value_leaks_from_the_future_even_through_scaling(recipe_of, standardize):
    def first_held_out(column=None, row=0):
        frame = shop().astype({"promo": float})
        if column:
            frame.loc[row:, column] += 1000
        recipe = awake(recipe_of(frame, **ROLES, split=[160, 180, 200], standardize=standardize))
        return medians(recipe, [recipe.train_data[-1], recipe.val_data[0]])

    plain = first_held_out()
    assert torch.equal(first_held_out("visits", 160), plain)
    assert torch.equal(first_held_out("sales", 160), plain)
    assert torch.equal(first_held_out("promo", 164), plain)
    assert not torch.equal(first_held_out("visits", 159)[1], plain[1])
    assert not torch.equal(first_held_out("promo", 163)[1], plain[1])


def test_no_window_and_no_forecast_sees_a_past_only_value_of_its_horizon(trained):
    for sample in trained.train_data:
        assert not sample["covariates"][14:, 1].any() and not sample["covariates_observed"][14:, 1].any()
    model, frame = loaded(trained), shop(future=4)
    assert model.forecast(frame).equals(model.forecast(frame.fillna({"visits": 1e6})))


def test_covariates_of_any_size_give_a_finite_gradient(recipe_of):
    frame = shop().assign(
        huge=np.resize([1e30, -1e30, np.inf, np.nan], 200), flat=0.0, late=np.arange(200) // 190 * 1e9
    )
    recipe = awake(recipe_of(frame, value_columns="sales", known_covariates=["huge", "flat", "late"]))
    recipe.loss(recipe.model, default_collate([recipe.train_data[0], *recipe.test_data]))[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in recipe.model.parameters())


def test_covariates_that_cannot_be_used_are_named(recipe_of, caplog):
    with pytest.raises(InputError, match="line 2, column 'sky': 'rain' is not a number"):
        recipe_of(shop().assign(sky=["rain", *range(199)]), known_covariates="sky")
    with pytest.raises(InputError, match="'price' has no value"):
        recipe_of(shop().assign(price=np.nan), known_covariates="price")
    recipe_of(shop(), **ROLES)
    assert "weighted sum" not in caplog.text and "tell the zeros" not in caplog.text
    recipe_of(shop().drop([7, 9]), **ROLES, gaps="zero")
    assert "tell the zeros" in caplog.text
    recipe_of(shop().eval("rest = sales - visits"), known_covariates=["promo", "visits", "rest"])
    assert "'sales' is a weighted sum of 'rest', 'visits'" in caplog.text


def test_the_calendar_follows_the_wall_clock():
    times = pd.date_range("2024-03-30", periods=72, freq="h", tz="Europe/Berlin")
    start, hourly = times[0].value // 1000, Frequency("microsecond", HOUR)
    series = Series("a", np.zeros(72, np.float32), start, hourly, "Europe/Berlin")
    calendar = Covariates(calendar=["hour", "weekday", "yearday"]).window(series, 48, 48, 24)["calendar"]
    np.testing.assert_allclose(calendar[:, 0], np.sin(2 * np.pi * times.hour / 24), atol=1e-6)
    np.testing.assert_array_equal(calendar[:, 8:15].argmax(1), times.day_of_week)
    np.testing.assert_allclose(calendar[:, 15], np.sin(2 * np.pi * (times.day_of_year - 1) / 366), atol=1e-6)


def test_a_calendar_learnt_on_local_clocks_is_not_read_off_utc(recipe_of):
    frame = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=99, freq="h"), "a": np.arange(99.0)})
    model = loaded(awake(recipe_of(frame, calendar=True)))
    zoned = frame.set_index("date").tz_localize("Asia/Tokyo")
    with pytest.raises(InputError, match="time_zone="):
        model.forecast(zoned)
    assert model.forecast(zoned, time_zone="Asia/Tokyo")["median"].equals(model.forecast(frame)["median"])


def fine_tuned(recipe_of, old, frame, **options):
    defaults = {"width": 64, "layers": 2, "head": "mixture", "horizon": None, "context": None}
    new = recipe_of(frame, **defaults | options, previous=metadata_of(old))
    new.model.load_state_dict(new.adapt(dict(old.model.state_dict())))
    return new


@pytest.mark.parametrize("roles", [ROLES, {"value_columns": "sales"}], ids=["more", "first"])
def test_fine_tuning_adds_covariates_without_changing_the_forecast(recipe_of, roles):
    old = awake(recipe_of(shop(), **roles))
    frame = shop().assign(advert=np.arange(200.0))
    new = fine_tuned(recipe_of, old, frame, value_columns="sales", known_covariates="advert", calendar=True)
    assert new.metadata["model"] == old.metadata["model"]
    assert new.metadata["covariates"]["known"] == ["advert", *roles.get("known_covariates", [])]
    torch.testing.assert_close(medians(new, new.test_data), medians(old, old.test_data))
    new.loss(new.model, default_collate(list(new.test_data)))[0].backward()
    assert new.model.covariates.embed.weight.grad[:, 0].any() or new.model.covariates.effect.weight.grad.any()


def test_fine_tuning_may_change_the_window_and_lose_a_column(recipe_of, trained, caplog):
    new = fine_tuned(recipe_of, trained, shop().drop(columns="visits").eval("promo = promo * 2"), horizon=6, context=7)
    assert "'visits' of init_from is dropped" in caplog.text
    assert torch.equal(new.model.shortcut.weight[:4], trained.model.shortcut.weight[:, 7:])
    assert new.model.covariates.mean[0] == trained.model.covariates.mean[0]
    with pytest.raises(InputError, match="not a forecaster's"):
        recipe_of(shop(), previous={"alphabet": "abc"})


def test_the_meaning_changes_with_the_frequency_and_the_roles_but_not_with_more_rows(recipe_of):
    def meaning(frame, **options):
        recipe = recipe_of(frame, **ROLES | options)
        return [recipe.metadata[key] for key in recipe.meaning]

    plain = meaning(shop())
    assert meaning(shop(230)) == plain
    assert meaning(shop(), known_covariates="visits", past_covariates="promo") != plain
    assert meaning(shop().assign(date=pd.date_range("2024", periods=200, freq="2D"))) != plain


def test_a_frame_a_series_and_an_array_give_the_same_forecast(recipe_of):
    frame = shop()[["date", "sales"]]
    model = loaded(awake(recipe_of(frame, time_column="date")))
    expected, dated = model.forecast(frame, quantiles=[0.9]), frame.set_index("date")["sales"]
    assert expected.columns.tolist() == ["series", "timestamp", "median", "q0.9"]
    assert model.forecast(dated, quantiles=[0.9]).equals(expected)
    values = frame["sales"].to_numpy()
    for data in (values, values.tolist(), torch.tensor(values), frame["sales"], frame[["sales"]], values[:, None]):
        rows = model.forecast(data)
        assert rows["timestamp"].tolist() == [200, 201, 202, 203] and rows["median"].equals(expected["median"])
    assert model.forecast(np.stack([values, -values], 1))["series"].tolist() == ["0"] * 4 + ["1"] * 4
    for data, message in [
        (values[None], "shape"),
        ([], "shape"),
        ({"a": 1}, "takes a data frame"),
        (frame[:0], "no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            model.forecast(data)


def test_the_overview_gives_names_dates_and_gaps(recipe_of):
    lines = recipe_of(shop().drop(range(10, 60)).assign(note="ok"), **ROLES).overview
    assert "1 series ('sales'), with values 1 day apart, from 2024-01-01 to 2024-07-18" in lines[0]
    assert all(text in lines[1] for text in ("25.0%", "recipe.gaps=zero", "advance: promo", "only: visits", "weekday"))
    assert "Columns not used: 'note'." in lines


@pytest.mark.parametrize(("first", "name", "shared"), [(200, "sales", False), (150, "sales", True), (0, "copy", True)])
def test_values_in_both_training_and_validation_are_warned_of(recipe_of, tmp_path, caplog, first, name, shared):
    frame = shop(220)[["date", "sales"]]
    frame[first : 190 if shared else 220].rename(columns={"sales": name}).to_csv(tmp_path / "val.csv", index=False)
    recipe_of(frame[:200], val_data=tmp_path / "val.csv")
    assert ("also trained on" in caplog.text) == shared


def test_a_validation_file_continues_the_covariates(recipe_of, tmp_path):
    shop()[192:].to_csv(tmp_path / "val.csv", index=False)
    sample = recipe_of(shop()[:192], val_data=tmp_path / "val.csv", **ROLES).val_data[0]
    assert sample["covariates"][:, 0].tolist() == shop()["promo"][178:196].tolist()


def test_validation_moves_before_an_outage(recipe_of, caplog):
    frame = shop().assign(sales=np.arange(200.0))[["date", "sales"]].drop(range(150, 185))
    recipe = recipe_of(frame)
    assert "no values from 2024-05-30 to 2024-07-03" in caplog.text
    assert (recipe.train_data[-1]["target"].max(), recipe.val_data[0]["target"][0]) == (129, 130)
    assert recipe.val_data[-1]["target"].tolist() == [146, 147, 148, 149]
    with pytest.raises(InputError, match="no values from 2024-05-30.*recipe.split"):
        recipe_of(frame, split=[160, 180, 200])


def test_text_categories_keep_their_flags_in_forecasts_and_fine_tuning(recipe_of, caplog):
    frame = shop(future=4).drop(columns="visits")
    frame = frame.assign(sky=np.where(frame.promo, "Rain", "sun"), feast=["Easter"] + [None] * 199)
    recipe = awake(recipe_of(frame, known_covariates=["sky", "promo", "feast"]))
    flags = ["feast=", "feast=easter", "promo", "sky=rain", "sky=sun"]
    assert recipe.metadata["covariates"]["known"] == flags
    expected = [[0, 1, frame.promo[0], frame.promo[0], not frame.promo[0]], [1, 0, *[frame.promo[1]] * 2]]
    table = recipe.train_data.parts[0].series.covariates
    assert [table[:, 0].tolist(), table[:4, 1].tolist()] == expected
    model = loaded(recipe)
    sunny = model.forecast(frame.assign(sky="sun"))["median"]
    assert np.allclose(model.forecast(frame.assign(sky="SUN").tail(30))["median"], sunny)
    assert not np.allclose(model.forecast(frame.assign(sky="hail"))["median"], sunny)
    assert "'hail', which training did not see" in caplog.text
    with pytest.raises(InputError, match="needs 'sky"):
        model.forecast(frame.assign(sky=frame.sky[:-1]))
    assert recipe_of(frame, previous=metadata_of(recipe)).metadata["covariates"]["known"] == flags
