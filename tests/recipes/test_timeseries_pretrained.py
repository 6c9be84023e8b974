"""Chronos, on tiny random models of the library's classes. The slow tests at the end download the real ones."""

import inspect
import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch.utils.data import default_collate

import resilient
from resilient import InputError
from resilient.recipes.timeseries import metadata
from resilient.recipes.timeseries.distributions import Quantiles
from resilient.recipes.timeseries.pretrained import build
from tests.support import ROOT
from tests.support.commands import Command

chronos = pytest.importorskip("chronos")

LEVELS = [tenth / 10 for tenth in range(1, 10)]
NETWORK = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
PATCHES = {"context_length": 32, "input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
KINDS = {
    "bolt": (chronos.chronos_bolt.ChronosBoltModelForForecasting, "ChronosBoltPipeline", {"prediction_length": 4}),
    "two": (
        chronos.Chronos2Model,
        "Chronos2Pipeline",
        {"output_patch_size": 4, "max_output_patches": 2, "use_arcsinh": True},
    ),
}
COVARIATES = {"known_covariates": "promo", "past_covariates": "visits"}
each_kind = pytest.mark.parametrize(("kind", "options"), [("bolt", {}), ("two", COVARIATES)], ids=["bolt", "two"])
pytestmark = pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two models and sales.csv, whose last six rows for each shop are the future."""
    folder, rng = tmp_path_factory.mktemp("chronos"), np.random.default_rng(0)
    torch.manual_seed(0)
    for name, (kind, pipeline, own) in KINDS.items():
        settings = {"chronos_pipeline_class": pipeline, "chronos_config": PATCHES | own | {"quantiles": LEVELS}}
        config = kind.config_class(**NETWORK, **settings, decoder_start_token_id=0, initializer_factor=0.5)
        kind(config).save_pretrained(folder / name)
    frame = pd.DataFrame({"item_id": np.repeat(["a", "b"], 86), "date": np.tile(pd.date_range("2024", periods=86), 2)})
    frame = frame.assign(promo=rng.integers(0, 2, 172), visits=rng.normal(500, 50, 172))
    frame["y"] = 100 + 5 * frame["date"].dt.day_of_week + rng.normal(0, 1, 172)
    frame.loc[frame.index % 86 >= 80, ["visits", "y"]] = np.nan
    frame.to_csv(folder / "sales.csv", index=False)
    return folder


def recipe_of(folder, kind, **options):
    return build(**{"pretrained": folder / kind, "data": folder / "sales.csv", "horizon": 6} | options)


def loaded(recipe):
    weights, record = recipe.model.state_dict(), json.loads(json.dumps(recipe.metadata))
    metadata.check(record, weights)
    return recipe.load(weights, record)


def median_by_the_library(model, rows, with_covariates, context=32):
    past, future = rows[:-6].tail(context), rows[-6:]
    inputs = torch.tensor(past["y"].to_numpy(), dtype=torch.float32)
    if with_covariates:
        inputs = {
            "target": inputs,
            "past_covariates": {name: past[name].to_numpy(float) for name in ("promo", "visits")},
            "future_covariates": {"promo": future["promo"].to_numpy(float)},
        }
    pipeline = chronos.BaseChronosPipeline.from_pretrained(model)
    return pipeline.predict_quantiles([inputs], 6, [0.5])[0][0].flatten()


def edited(folder, tmp_path, **changes):
    copy = shutil.copytree(folder / "bolt", tmp_path / "edited")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


def test_the_exp_has_the_keys_and_defaults_of_the_plain_one_but_for_the_model():
    plain, ours = (OmegaConf.load(ROOT / f"configs/exp/timeseries{end}.yaml").recipe for end in ("", "_pretrained"))
    shared = plain.keys() - {"_target_", "head", "patch", "width", "layers", "dropout"}
    assert ours.keys() == shared | {"_target_", "pretrained"} and all(ours[key] == plain[key] for key in shared)
    assert all(ours.get(name, p.default) == p.default for name, p in inspect.signature(build).parameters.items())


@each_kind
def test_the_forecast_is_the_librarys_also_beyond_one_pass(folder, kind, options):
    sales = pd.read_csv(folder / "sales.csv")
    forecast = loaded(recipe_of(folder, kind, **options)).forecast(sales)
    expected = median_by_the_library(folder / kind, sales.query("item_id == 'b'"), bool(options))
    np.testing.assert_allclose(forecast.query("series == 'b'")["median"], expected, rtol=1e-4)
    assert (np.diff(forecast[["q0.05", "q0.1", "q0.25", "median", "q0.75", "q0.9", "q0.95"]]) >= -1e-4).all()


@each_kind
def test_the_parts_of_a_batch_add_up_to_it(folder, kind, options):
    recipe = recipe_of(folder, kind, **options, calendar=bool(options))
    samples = [recipe.train_data[index] for index in (0, 30, 61, 100)]
    total, count = recipe.loss(recipe.model, default_collate(samples))
    parts = [recipe.loss(recipe.model, default_collate([sample]))[0] for sample in samples]
    assert count == 4 and total.item() == pytest.approx(sum(parts).item(), rel=1e-5)


@each_kind
def test_just_the_weights_that_have_an_effect_are_trained(folder, kind, options):
    recipe = recipe_of(folder, kind, **options)
    trained = {key for key, parameter in recipe.model.named_parameters() if parameter.requires_grad}
    recipe.loss(recipe.model.requires_grad_(), default_collate([recipe.train_data[30]]))[0].backward()
    assert trained == {key for key, parameter in recipe.model.named_parameters() if parameter.grad.abs().max() > 1e-7}


def test_the_guard_leaves_out_one_window_with_its_covariates(folder):
    def loss(model, batch):
        return recipe.loss(model, batch | {"calendar": batch["calendar"] / batch["divisor"][:, None, None]})

    weights = []
    for divisors in ([1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 0.0]):
        recipe = recipe_of(folder, "two", **COVARIATES, calendar=True)
        batch = default_collate(
            [recipe.train_data[10 * n] | {"divisor": torch.tensor(x)} for n, x in enumerate(divisors)]
        )
        guard = resilient.Guard(recipe.model, torch.optim.SGD(recipe.model.parameters(), 0.1), clip=None)
        guard.step(loss, batch)
        weights.append(recipe.model.state_dict())
    torch.testing.assert_close(*weights)
    assert not torch.equal(weights[1]["shared.weight"], load_file(folder / "two/model.safetensors")["shared.weight"])


@each_kind
@pytest.mark.parametrize("values", [[0.0] * 40 + [5.0] * 20, 1e29 * np.arange(60.0) / 60], ids=["flat", "huge"])
def test_the_loss_and_its_gradient_stay_small_on_awkward_values(folder, tmp_path, kind, options, values):
    frame = pd.DataFrame({"date": pd.date_range("2024", periods=60), "y": values, "promo": 0, "visits": values})
    frame.drop(index=range(10, 20)).to_csv(tmp_path / "a.csv", index=False)
    recipe = recipe_of(folder, kind, data=tmp_path / "a.csv", **options)
    total, count = recipe.loss(recipe.model, default_collate(list(recipe.train_data)))
    (total / count).backward()
    assert total / count < 8 and torch.nn.utils.clip_grad_norm_(recipe.model.parameters(), 1.0) < 100


@given(st.lists(st.floats(-100, 100, width=32), min_size=9, max_size=9))
def test_quantiles_never_cross_and_keep_the_models_median(values):
    wanted = torch.tensor([0.001, 0.1, 0.2, 0.5, 0.75, 0.999])
    quantiles = Quantiles(torch.tensor([[values]]), torch.tensor(LEVELS)).quantiles(wanted)[0, 0]
    assert (quantiles.diff() >= -1e-4).all() and quantiles[3] == values[4]


def test_the_quantiles_of_a_normal_are_extended_exactly_and_have_the_least_loss():
    levels, wanted = torch.tensor(LEVELS), torch.tensor([0.01, 0.25, 0.95])
    true = 3 + 2 * torch.special.ndtri(levels)
    torch.testing.assert_close(Quantiles(true, levels).quantiles(wanted), 3 + 2 * torch.special.ndtri(wanted))
    draws = 3 + 2 * torch.special.ndtri((torch.arange(1000) + 0.5) / 1000)[:, None]
    losses = [Quantiles(true + shift, levels).loss(draws).mean() for shift in (0, -0.1, 0.1)]
    assert losses[0] < min(losses[1:])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("bolt", {"known_covariates": "promo"}, "takes no covariates. Use recipe.pretrained=amazon/chronos-2"),
        ("bolt", {"calendar": True}, "takes no covariates"),
        ("bolt", {"context": 33}, "recipe.context=33 is more than the 32"),
        ("two", {"horizon": 9}, "recipe.horizon=9 is more than the 8"),
        ("nowhere", {}, "recipe.pretrained=.*nowhere: no config.json"),
        ("bolt", {"pretrained": None}, "recipe.pretrained must be"),
        ("bolt", {"day_first": True}, "did you mean recipe.dayfirst"),
    ],
)
def test_a_bad_option_gets_one_line(folder, kind, options, message):
    with pytest.raises(InputError, match=message) as caught:
        recipe_of(folder, kind, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chronos_pipeline_class": "ChronosPipeline"}, "is no Chronos-Bolt or Chronos-2 model"),
        ({"d_ff": 60000}, "the weights lack input_patch_embedding"),
        ({"num_layers": 2}, "the weights lack encoder.block.1"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        recipe_of(folder, "bolt", pretrained=edited(folder, tmp_path, **changes))


def test_neither_code_nor_a_pickle_is_run(folder, tmp_path):
    model = edited(folder, tmp_path, auto_map={"AutoConfig": "own.Config"}, transformers_weights="pytorch_model.bin")
    (model / "own.py").write_text("raise SystemExit('it ran')")
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    assert not hasattr(recipe_of(folder, "bolt", pretrained=model).model.config, "auto_map")
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match="no model.safetensors"):
        recipe_of(folder, "bolt", pretrained=model)


def test_a_missing_library_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(InputError, match="pip install chronos-forecasting"):
        recipe_of(folder, "bolt")


@pytest.mark.parametrize("changes", [{"chronos": None}, {"window": {"context": 99, "horizon": 6}}, {"columns": [1]}])
def test_a_damaged_record_is_refused(folder, changes):
    with pytest.raises(InputError, match=next(iter(changes)).replace("window", "context")):
        metadata.check(recipe_of(folder, "bolt").metadata | changes, {})


def train(folder, run, model, options, *more):
    command = ["+exp=timeseries_pretrained", "wandb.mode=disabled", f"recipe.pretrained={model}", f"run_dir={run}"]
    command += ["recipe.data=sales.csv", "recipe.horizon=6", *(f"recipe.{k}={v}" for k, v in options.items())]
    Command("resilient.train", *command, "runner.lr_warmup_steps=0", *more, cwd=folder).wait()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "finished" and not summary["interventions"]
    return summary


def check_final(folder, run, with_covariates, context):
    """The library forecasts from final/ what we do."""
    rows = pd.read_csv(folder / "sales.csv").query("item_id == 'a'")
    expected = median_by_the_library(run / "final", rows, with_covariates, context)
    np.testing.assert_allclose(resilient.load(run).forecast(rows)["median"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "more"),
    [
        ("two", COVARIATES, ["prebuild=false"]),
        pytest.param("bolt", {}, ["runner=2cpus"], marks=pytest.mark.slow),
        pytest.param("bolt", {}, ["runner=2cpus", "runner.strategy=fsdp"], marks=pytest.mark.slow),
        pytest.param("two", COVARIATES, ["precision=bf16"], marks=pytest.mark.slow),
    ],
)
def test_the_command_improves_on_the_start_and_the_library_opens_final(folder, tmp_path, kind, options, more):
    run = tmp_path / "run"
    summary = train(folder, run, kind, options, "runner.max_train_steps=12", "runner.learning_rate=0.01", *more)
    assert summary["metrics"]["test/crps"] < summary["metrics"]["start/test/crps"] and not summary["warnings"]
    assert len(pd.read_csv(run / "backtest.csv")) == 12 and list(run.glob("media/**/*.png"))
    check_final(folder, run, bool(options), 32)
    again = recipe_of(folder, kind, pretrained=run, **options)
    torch.testing.assert_close(again.model.state_dict(), resilient.load(run).model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("amazon/chronos-bolt-tiny", {}), ("amazon/chronos-2", COVARIATES)])
def test_a_real_model_starts_with_the_librarys_own_score(folder, tmp_path, name, options):
    run = tmp_path / "run"
    summary = train(folder, run, name, options, "runner.max_train_steps=2", "runner.train_batch_size=2")
    shops = [rows[:80] for _, rows in pd.read_csv(folder / "sales.csv").groupby("item_id")]
    misses = [median_by_the_library(name, rows, bool(options), 80).numpy() - rows["y"][-6:] for rows in shops]
    assert summary["metrics"]["start/test/mae"] == pytest.approx(np.abs(misses).mean(), rel=1e-3)
    check_final(folder, run, bool(options), 80)
    shutil.rmtree(run)
