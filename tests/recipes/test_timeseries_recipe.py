import inspect
import json
from collections import defaultdict
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, default_collate

from resilient import InputError
from resilient.recipes.timeseries import build
from resilient.recipes.timeseries.windows import mase_scale, seasonal_naive

TINY = {"width": 16, "layers": 1, "dropout": 0.0}
NAN = np.nan


def exp_options(name):
    options = OmegaConf.to_container(OmegaConf.load(str(files("resilient.configs") / "exp" / f"{name}.yaml")).recipe)
    return {key: value for key, value in options.items() if key != "_target_"}


def table(path, columns, start="2020-01-01", freq="D"):
    frame = pd.DataFrame(columns)
    frame.set_index(pd.date_range(start, periods=len(frame), freq=freq, name="date")).to_csv(path)
    return path


def observed(windows, key):
    return {value for sample in windows for value in sample[key][sample[f"{key}_observed"]].tolist()}


def score(recipe, windows):
    sums = defaultdict(lambda: np.zeros(2))
    with torch.no_grad():
        for batch in DataLoader(windows, batch_size=512):
            for name, value in recipe.evaluate(recipe.model.eval(), batch).items():
                sums[name] += value if isinstance(value, tuple) else (value, 1)
    return {name: total / count for name, (total, count) in sums.items()}


def test_the_exp_lists_every_option_with_its_default():
    defaults = {name: p.default for name, p in inspect.signature(build).parameters.items()}
    assert exp_options("timeseries") | {"previous": None} == defaults


def test_splits_are_by_time_and_no_context_holds_its_target(tmp_path):
    steps = np.arange(40.0)
    recipe = build(data=table(tmp_path / "a.csv", {"a": steps, "late": np.where(steps < 20, NAN, steps)}), horizon=4)
    assert max(observed(recipe.train_data, "target") | observed(recipe.train_data, "context")) == 31
    assert observed(recipe.val_data, "target") == {32, 33, 34, 35}
    assert observed(recipe.test_data, "target") == {36, 37, 38, 39}
    for windows in (recipe.train_data, recipe.val_data, recipe.test_data):
        assert all(sample["context"].max() == sample["context"][-1] == sample["target"][0] - 1 for sample in windows)
    assert recipe.test_data.sample_name(1) == "late from 2020-02-06"


def test_held_out_values_do_not_reach_standardisation_or_the_baselines(tmp_path):
    values = np.random.default_rng(0).normal(5, 2, 60)
    changed = np.concatenate([values[:40], 1e6 + values[40:]])
    options = {"horizon": 5, "split": [40, 50, 60], "standardize": True}
    plain, other = (build(data=table(tmp_path / "a.csv", {"a": v}), **options).val_data[0] for v in (values, changed))
    for key in ("context", "naive", "mase_scale"):
        assert torch.equal(plain[key], other[key])
    np.testing.assert_allclose(plain["target"], (values[40:45] - values[:40].mean()) / values[:40].std(), atol=1e-5)


def test_a_validation_file_that_continues_the_data_takes_its_context_from_it(tmp_path):
    data = table(tmp_path / "a.csv", {"a": np.arange(30.0)})
    recipe = build(data=data, val_data=table(tmp_path / "b.csv", {"a": np.arange(30.0, 38)}, "2020-01-31"), horizon=4)
    assert [sample["context"][-1] for sample in recipe.val_data] == [29, 33]
    assert max(observed(recipe.train_data, "target")) == 29
    recipe = build(data=data, val_data=table(tmp_path / "c.csv", {"b": np.arange(100.0, 120)}), horizon=4)
    assert observed(recipe.val_data, "target") == {116, 117, 118, 119}


def test_a_series_too_short_for_any_window_is_listed(tmp_path):
    columns = {"a": np.arange(40.0), "b": np.arange(40.0), "once": [1.0] + [NAN] * 39}
    assert [name for name, _ in build(data=table(tmp_path / "a.csv", columns)).left_out] == ["once"]


def test_the_baselines_step_over_gaps():
    history = np.array([1, 2, NAN, 4, NAN, NAN, 7], np.float32)
    assert seasonal_naive(history, 4, season=3).tolist() == [2, 7, 7, 2]
    assert mase_scale(history, season=3) == 3
    assert mase_scale(history, season=12) == 1


@pytest.mark.parametrize(
    "options",
    [
        *({"data": "nowhere.csv"}, {"val_data": "nowhere.csv"}, {"horizon": 0}, {"horizon": 30}, {"context": "long"}),
        *({"width": 20}, {"layers": 0}, {"dropout": 1}, {"head": "normal"}, {"select_by": "luck"}, {"standardize": 2}),
        *({"split": [30, 20, 40]}, {"split": [20, 30, 99]}, {"freq": "often"}, {"decimal": ";"}, {"repeats": "keep"}),
        *({"time_column": "when"}, {"value_columns": ["b"]}, {"dayfirst": "maybe"}, {"patch": 1, "context": 9000}),
        *({"gaps": "fill"}, {"time_zone": "Mars"}, {"times_in_header": True}, {"calendar": ["tide"]}),
        *({"known_covariates": "b"}, {"past_covariates": "a", "value_columns": "a"}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises(InputError, match=f"recipe.{next(iter(options))}"):
        build(**{"data": table(tmp_path / "a.csv", {"a": np.arange(40.0)})} | options)


def test_seasonal_naive_on_tourism_scores_as_in_the_monash_archive():
    recipe = build(**TINY, head="point")
    assert len(recipe.test_data) == 366
    assert score(recipe, recipe.test_data)["naive_mase"] == pytest.approx(1.631, abs=5e-4)


def test_etth1_follows_the_published_protocol(shared_data):
    recipe = build(**exp_options("etth1") | {"data": shared_data / "ett/ETTh1.csv"})
    assert len(recipe.val_data) == len(recipe.test_data) == 7 * 2785
    batch = default_collate(list(recipe.test_data))
    assert (batch["target"] - batch["context"][:, -1:]).square().mean() == pytest.approx(1.294, abs=5e-4)
    assert (batch["target"] - batch["naive"]).square().mean() == pytest.approx(0.512, abs=5e-4)


@pytest.mark.parametrize(("name", "series", "horizon"), [("carparts", 2674, 10), ("monash_tsf/sample.tsf", 299, 8)])
def test_public_sets_load_whole(shared_data, name, series, horizon):
    recipe = build(data=shared_data / name, **TINY)
    assert (len(recipe.test_data), recipe.model.horizon, recipe.left_out) == (series, horizon, [])


def monthly_sales(months, noise=0.0):
    shape = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8.0])[np.arange(months) % 12]
    rng = np.random.default_rng(0)
    return {name: size * (20 + shape + rng.normal(0, noise, months)) for name, size in [("=small", 1e-3), ("big", 1e9)]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = table(tmp_path_factory.mktemp("sales") / "a.csv", monthly_sales(600, noise=0.5), "1970-01-31", "ME")
    torch.manual_seed(0)
    recipe = build(data=data, **TINY)
    data.unlink()
    optimizer = torch.optim.AdamW(recipe.model.parameters(), 3e-3)
    for _ in range(3):
        for batch in DataLoader(recipe.train_data, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            recipe.loss(recipe.model, batch)[0].backward()
            optimizer.step()
    return recipe


def forecast(recipe, source, **options):
    out = source.parent / "out" / "forecast.csv"
    recipe.predict(recipe.model.state_dict(), json.loads(json.dumps(recipe.metadata)), source, out, **options)
    return pd.read_csv(out)


def test_training_beats_seasonal_naive(trained):
    metrics = score(trained, trained.test_data)
    assert metrics["mase"] < metrics["naive_mase"]
    assert metrics["crps"] < metrics["naive_crps"]


def test_a_forecast_has_future_dates_and_ordered_quantiles_in_the_units_of_the_data(trained, tmp_path):
    rows = forecast(trained, table(tmp_path / "new.csv", monthly_sales(60), "2019-01-31", "ME"))
    assert rows["series"].tolist() == ["'=small"] * 12 + ["big"] * 12
    assert rows["timestamp"].tolist() == 2 * [
        str(day.date()) for day in pd.date_range("2024-01", periods=12, freq="ME")
    ]
    np.testing.assert_allclose(rows["median"], np.concatenate(list(monthly_sales(12).values())), rtol=0.05)
    assert (np.diff(rows[["q0.05", "q0.1", "q0.25", "median", "q0.75", "q0.9", "q0.95"]]) > 0).all()


def test_a_forecast_starts_after_the_last_value_of_its_series(trained, tmp_path):
    columns = {"gap": [1.0] * 23 + [NAN], "stopped": [5.0] * 12 + [NAN] * 12}
    rows = forecast(trained, table(tmp_path / "new.csv", columns, freq="MS"), horizon=1, quantiles=[0.8])
    assert rows.columns.tolist() == ["series", "timestamp", "median", "q0.8"]
    assert rows["timestamp"].tolist() == ["2021-12-01", "2021-01-01"]
    np.testing.assert_allclose(rows["median"], [1, 5], rtol=0.01)


def test_a_forecast_takes_an_unstated_frequency_from_training(trained, tmp_path):
    (tmp_path / "new.json").write_text('{"start": "2020-01-01", "target": [1, 2, 3]}')
    assert forecast(trained, tmp_path / "new.json")["timestamp"][0] == "2020-04-01"


def test_a_forecast_reads_as_in_training_unless_the_layout_differs(tmp_path):
    (tmp_path / "a.csv").write_text("when,a\n" + "".join(f"{day:02}/02/2020,{day}\n" for day in range(1, 12)))
    recipe = build(data=tmp_path / "a.csv", time_column="when", dayfirst=True, **TINY)
    assert forecast(recipe, tmp_path / "a.csv")["timestamp"][0] == "2020-02-12"
    assert forecast(recipe, table(tmp_path / "b.csv", {"b": [1, 2]}))["timestamp"][0] == "2020-01-03"


def stores(*names):
    days, rng = pd.date_range("2024-01-01", periods=40), np.random.default_rng(0)
    frame = pd.DataFrame({"store": np.repeat(names, 40), "date": np.tile(days, len(names))})
    return frame.assign(y=rng.normal(50, 5, len(frame)), visits=rng.normal(500, 50, len(frame)))


def forecaster_of(frame, tmp_path, **options):
    frame.to_csv(tmp_path / "trained.csv", index=False)
    recipe = build(data=tmp_path / "trained.csv", **TINY, **options)
    return recipe.load(recipe.model.state_dict(), json.loads(json.dumps(recipe.metadata)))


@pytest.mark.parametrize("names", [("Oslo", "Bergen", "Bodø"), (7, 12, 31)])
def test_one_store_of_many_keeps_its_name(tmp_path, names):
    frame = stores(*names).rename(columns={"y": "sales"}).drop(columns="visits")
    model = forecaster_of(frame, tmp_path)
    alone, together = model.forecast(frame[frame["store"] == names[1]]), model.forecast(frame)
    assert set(alone["series"]) == {str(names[1])}
    np.testing.assert_allclose(alone["median"], together["median"][together["series"] == str(names[1])], rtol=1e-5)
    assert set(model.forecast(frame.head(40).drop(columns="store"))["series"]) == {"sales"}


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["date", "sales", "visits"], {"value_columns": "sales"}),
        (["date", "y", "visits"], {}),
        (["store", "date", "sales"], {}),
    ],
    ids=["named", "picked by its name", "long table"],
)
def test_a_table_without_the_trained_column_is_refused(tmp_path, columns, options):
    target = "y" if "y" in columns else "sales"
    frame = stores(*"ab"[: 1 + ("store" in columns)]).rename(columns={"y": target})
    model = forecaster_of(frame[columns], tmp_path, **options)
    with pytest.raises(InputError, match=f"no column '{target}', which the run was trained on"):
        model.forecast(frame.drop(columns=[target] if "store" in columns else [target, "store"]))
    assert len(model.forecast(frame.drop(columns=target), value_columns="visits"))


def test_a_table_of_covariates_alone_is_refused_by_the_name_of_the_target(tmp_path):
    frame = stores("a").rename(columns={"y": "sales"}).drop(columns="store")
    with pytest.raises(InputError, match="no column 'sales'"):
        forecaster_of(frame, tmp_path, past_covariates="visits").forecast(frame.drop(columns="sales"))


def test_other_columns_of_a_wide_table_are_other_series(trained, tmp_path):
    rows = forecast(trained, table(tmp_path / "new.csv", {"big": [1, 2], "new": [3, 4]}, freq="MS"), horizon=1)
    assert rows["series"].tolist() == ["big", "new"]


def test_only_a_model_that_loses_to_seasonal_naive_gets_a_warning(trained, tmp_path, caplog):
    untrained = build(data=table(tmp_path / "a.csv", monthly_sales(120, noise=0.5), freq="MS"), **TINY)
    for recipe, loses in [(trained, False), (untrained, True)]:
        with torch.no_grad():
            recipe.results(recipe.model.eval())
        assert ("loses to the seasonal naive forecast" in caplog.text) == loses


@pytest.mark.parametrize("options", [{"horizon": 13}, {"quantiles": [50]}, {"colour": "red"}], ids=str)
def test_a_bad_forecast_option_is_named(trained, tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        forecast(trained, table(tmp_path / "new.csv", {"a": [1, 2]}), **options)


def test_the_preview_is_a_picture_whatever_the_names(tmp_path):
    recipe = build(data=table(tmp_path / "a.csv", {r"$\oops$ 売上": np.arange(40.0)}), **TINY)
    assert recipe.preview(recipe.model)["forecasts"].png.startswith(b"\x89PNG")
