"""Hydra's submitit launcher and Optuna sweeper, with the real plugins."""

import json

import pytest
import yaml

from tests.support.commands import Run

OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0"]
SUBMITIT = "hydra/launcher=submitit_local"


def sweep(folder, *overrides):
    return Run(folder / "sweep", "runner.max_train_steps=4", *overrides)


def summaries(run):
    return {path.parent.name: json.loads(path.read_text()) for path in run.folder.glob("*/summary.json")}


def best(folder):
    return yaml.safe_load((folder / "runs/optimization_results.yaml").read_text())


@pytest.mark.slow
def test_optuna_gets_each_best_score_and_a_second_search_takes_no_score_from_the_first(tmp_path):
    run = sweep(tmp_path, *OPTUNA, "runner.learning_rate=interval(0.001,0.1)")
    assert "Best parameters" in run.train("hydra.sweeper.n_trials=2", "--multirun")
    scores = {name: summary["best_score"] for name, summary in summaries(run).items()}
    assert scores.keys() == {"0", "1"} and best(tmp_path)["best_value"] == min(scores.values()) < max(scores.values())
    assert "is left as it is" in run.train("hydra.sweeper.n_trials=1", "--multirun")
    assert best(tmp_path)["best_value"] == scores["0"]
    run.train("hydra.sweeper.n_trials=1", "hydra.sweeper.sampler.seed=1", "--multirun")
    assert best(tmp_path)["best_value"] == summaries(run)["0-2"]["best_score"] != scores["0"]


@pytest.mark.slow
def test_a_search_for_the_worst_run_is_refused(tmp_path):
    run = sweep(tmp_path, *OPTUNA, "seed=choice(1,2)", "hydra.sweeper.direction=maximize")
    output = run.train("--multirun", code=2)
    assert "add hydra.sweeper.direction=minimize" in output and "Traceback" not in output
    assert summaries(run).keys() == {"0"}


def test_a_trial_that_stops_gets_the_worst_score_and_the_search_goes_on(tmp_path):
    run = sweep(tmp_path, *OPTUNA, "++recipe.broken=choice(validation,none)", "hydra.sweeper.n_trials=3")
    assert "ended with exit code 3" in run.train("--multirun", code=3)
    assert sorted({summary["status"] for summary in summaries(run).values()}) == ["finished", "stopped"]
    assert len(summaries(run)) == 3 and best(tmp_path)["best_params"] == {"++recipe.broken": "none"}
    assert best(tmp_path)["best_value"] in {summary["best_score"] for summary in summaries(run).values()}


@pytest.mark.slow
def test_a_job_that_fails_under_submitit_shows_its_error_and_gives_its_exit_code(tmp_path):
    run = sweep(tmp_path, SUBMITIT, "++recipe.broken=none,loss", "runner.train_batch_size=8,0")
    output = run.train("--multirun", code=2)
    assert "exit code 1: ZeroDivisionError: the user's own bug" in output
    assert output.count("exit code 2: runner.train_batch_size") == 2
    assert sorted(summary["status"] for summary in summaries(run).values()) == ["finished", "stopped"]


@pytest.mark.slow
def test_a_preempted_trial_saves_is_requeued_and_gives_optuna_its_score(tmp_path):
    recipe = ["++recipe._target_=tests.support.recipes.delays.preempted", f"++recipe.scratch={tmp_path}"]
    run = sweep(tmp_path, SUBMITIT, *OPTUNA, *recipe, "hydra.sweeper.n_trials=1", "runner.max_train_steps=18")
    run.train("seed=choice(1,2)", "--multirun")
    (summary,) = summaries(run).values()
    assert (summary["step"], summary["attempts"], summary["interventions"]) == (18, 18, {})
    assert "Resuming at step" in (run.folder / "0/logs/rank-0.log").read_text()
    assert best(tmp_path)["best_value"] == summary["best_score"]
