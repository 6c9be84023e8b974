"""The trainer and prediction on the device."""

import json

import numpy as np
import pytest
import soundfile

from tests.support.commands import TOY, Command, Run
from tests.support.rig import same
from tests.support.simulated import DEVICE
from tests.support.simulated.collectives import SURVIVORS

AUDIO = {"sample_rate": 8000, "n_fft": 256, "hop_length": 128, "n_mels": 16, "width": 16, "val_share": 0.25}
RECIPES = {
    "asr": {**AUDIO, "layers": 1, "gating_width": 16, "subsampling_channels": 4},
    "tts": {**AUDIO, "encoder_layers": 1, "decoder_layers": 1, "feed_forward_width": 16, "postnet_layers": 2},
    "timeseries": {"width": 16, "layers": 1, "horizon": 4, "context": 16, "time_column": "none"},
}
AS_ON_CUDA = ["precision=fp32", "++optimizer.fused=true", "runner.num_workers=0", "wandb.mode=disabled"]


def command(*arguments, cwd):
    return Command("tests.support.simulated.command", *arguments, cwd=cwd).wait()


def train(run, *more, ranks=1):
    merged = {word.partition("=")[0].lstrip("+"): word for word in [*run.overrides, *AS_ON_CUDA, *more]}
    words = ["resilient.train", f"run_dir={run.folder}", *merged.values(), f"runner.num_processes={ranks}"]
    output = command(*words, cwd=run.folder.parent)
    assert f"{DEVICE} rank" in output
    return output


@pytest.fixture
def inputs(tmp_path):
    """For each recipe, its data and something to predict from."""
    rows = []
    for number in range(8):
        soundfile.write(tmp_path / f"{number}.wav", 0.3 * np.sin(np.arange(2000 + 200 * number) * (1 + number)), 8000)
        rows.append(json.dumps({"audio_filepath": f"{number}.wav", "text": "abba"[: 1 + number % 4]}))
    (tmp_path / "speech.jsonl").write_text("\n".join(rows))
    (tmp_path / "text.txt").write_text("ab\n")
    (tmp_path / "series.csv").write_text("value\n" + "\n".join(map(str, np.sin(np.arange(60)))))
    return {
        "asr": ("speech.jsonl", ["0.wav"]),
        "tts": ("speech.jsonl", ["text.txt", "max_seconds=0.2", "griffin_lim_iterations=1"]),
        "timeseries": ("series.csv", ["series.csv"]),
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_reads_once_a_step_and_then_predicts(name, inputs, tmp_path):
    data, given = inputs[name]
    options = {
        "_target_": "tests.support.recipes.device_recipes.counted",
        "target": f"resilient.recipes.{name}.build",
        "log": "waits.jsonl",
    }
    words = [f"++recipe.{key}={value}" for key, value in {**options, **RECIPES[name], "data": data}.items()]
    run = Run(tmp_path / "run", *words, "runner=debug", "runner.checkpointing_steps=6")
    train(run, "precision=bf16")
    waits = [json.loads(line) for line in (tmp_path / "waits.jsonl").open()]
    assert waits[4:6] == [["copy to the host"]] * 2  # the first three steps also learn which buffers change
    assert run.summary["status"] == "finished" and not run.actions()
    command("resilient.predict", run.folder, *given, "--out", "predicted", cwd=tmp_path)
    assert (tmp_path / "predicted").exists()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_resumed_run_ends_bitwise_as_one_that_never_stopped(strategy, tmp_path):
    """The checkpoint of step 4 is written from a snapshot that was copied beside step 5."""
    short = [*TOY, "runner.max_train_steps=8", "runner.checkpointing_steps=4", f"runner.strategy={strategy}"]
    whole, resumed = Run(tmp_path / "whole", *short), Run(tmp_path / "resumed", *short)
    train(whole, ranks=2)
    assert "Resuming at step 4" in train(resumed, f"resume_from_checkpoint={whole.folder}/checkpoint-4", ranks=2)
    assert same(whole.final(), resumed.final())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("survivors", "fault"), [("block", "killed_rank"), ("abort", "killed_rank"), ("block", "hung_rank")]
)
def test_a_death_costs_only_the_steps_since_a_snapshot(strategy, survivors, fault, tmp_path, monkeypatch):
    monkeypatch.setenv(SURVIVORS, survivors)
    short = [*TOY, "runner.max_train_steps=12", "recovery.snapshot_steps=4", f"runner.strategy={strategy}"]
    whole, struck = Run(tmp_path / "whole", *short), Run(tmp_path / "struck", *short)
    train(whole, ranks=2)
    death = [f"faults.{fault}=[10]", f"faults.rank={int(survivors == 'abort')}", "recovery.hang_timeout_s=8"]
    assert "Resuming at step 8, from a snapshot" in train(struck, *death, ranks=2)
    assert same(whole.final(), struck.final())


def test_a_validation_batch_that_does_not_fit_is_split(tmp_path):
    run = Run(tmp_path / "run", *TOY, "++recipe._target_=tests.support.recipes.device_recipes.hungry_in_validation")
    train(run, "runner.max_train_steps=2")
    assert run.summary["status"] == "finished"
    assert run.summary["metrics"]["val/index"] == pytest.approx(18)  # the mean of all 37


def test_the_drill_is_survived_though_survivors_block_or_are_aborted(tmp_path, monkeypatch):
    monkeypatch.setenv(SURVIVORS, "block,abort")
    run = Run(tmp_path / "run", *TOY, "faults=drill", "faults.killed_rank=[0.8,0.9]")
    train(run, "runner.max_train_steps=100", ranks=2)
    assert {"drop_samples", "retry", "resync", "rollback"} <= set(run.actions())
    restarts = [(event["cause"], event["ranks"]) for event in run.rows("events") if event["action"] == "restart"]
    assert restarts == [("killed", [1])] * 2
    assert run.summary["status"] == "finished" and run.summary["metrics"]["val/loss"] < 0.5
