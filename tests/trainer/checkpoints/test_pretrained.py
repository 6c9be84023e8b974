"""A recipe whose model has been trained before: its starting score, its starting weights and its export."""

from safetensors.torch import load_file

from tests.support.commands import Run

RECIPE = "++recipe._target_=tests.support.recipes.library_recipes.pretrained"
SHORT = ("runner.max_train_steps=12", "runner.validation_steps=4", "runner.checkpointing_steps=4")


def test_the_starting_scores_outlast_a_rollback_and_a_resume(tmp_path):
    run = Run(tmp_path / "run", RECIPE, *SHORT, "+faults.wrecked_update=[0.2]", "runner.keep_checkpoints=9")
    run.train("runner.time_limit_s=0.001", code=124)  # which cuts the first validation short
    assert run.summary["step"] == 0 and not run.summary["metrics"]
    output = run.train()
    assert "rollback" in run.actions() and "at the start:  val/loss 1, test/loss 9" in output
    assert not any(name.startswith("ema/") for name in load_file(run.folder / "checkpoint-0/state.safetensors"))
    again = Run(tmp_path / "again", RECIPE, *SHORT, f"resume_from_checkpoint={run.folder / 'checkpoint-0'}")
    again.train()
    for summary in (run.summary, again.summary):
        assert (summary["metrics"]["start/val/loss"], summary["metrics"]["start/test/loss"]) == (1, 9)
        assert summary["best_step"] == 12 and summary["metrics"]["test/loss"] < 9
    best, ema = (run.folder / f"final/{name}.safetensors" for name in ("best", "ema"))
    assert best.samefile(ema) and not best.samefile(run.folder / "final/last.safetensors")
    assert float((run.folder / "final/bias.txt").read_text()) == load_file(best)["bias"].item() > 0


def test_the_starting_weights_are_kept_if_training_never_beats_them(tmp_path):
    options = ("++recipe.held_out_target=-1.0", "runner.keep_checkpoints=1", "runner=2cpus")
    run = Run(tmp_path / "run", RECIPE, *SHORT, *options)
    run.train()
    assert (run.summary["best_step"], run.summary["best_score"], run.summary["metrics"]["test/loss"]) == (0, 1, 9)
    assert any("never beat the starting weights" in text for text in run.summary["warnings"])
    assert (run.folder / "final/bias.txt").read_text() == "0.0"
    assert load_file(run.folder / "final/last.safetensors")["bias"] > 0
