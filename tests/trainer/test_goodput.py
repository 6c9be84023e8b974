"""The command's account of its time. A sleep never ends early, so only lower bounds are asserted of the parts."""

import time

import pytest

from tests.support.commands import Run

STEP_S, READ_S, VALIDATE_S = 0.01, 0.01, 0.05


def test_the_parts_hold_the_known_delays_across_a_killed_first_rank_a_rollback_and_a_resume_on_one_rank(tmp_path):
    delays = [f"++recipe.{name}" for name in (f"step_s={STEP_S}", f"read_s={READ_S}", f"validate_s={VALIDATE_S}")]
    run = Run(
        tmp_path / "run", "++recipe._target_=tests.support.recipes.delays.build", "runner=2cpus", *delays,
        "++recipe.slow_rank=1", "runner.max_train_steps=50", "faults.rank=0",
        "faults.killed_rank=[28]", "faults.nan_weight=[10]", "++recipe.plan={at45:SIGTERM}",
        f"++recipe.scratch={tmp_path}",
    )  # fmt: skip
    started = time.time()
    run.train(code=143)
    first_job = time.time() - started
    (path := run.folder / "time.jsonl").write_text(path.read_text().replace('"time": 1', '"time": '))  # decades ago
    started = time.time()
    assert "goodput:" in run.train("runner=default")
    wall, summary = first_job + time.time() - started, run.summary
    seconds, again = summary["seconds"], summary["attempts"] - 50
    assert "restart" in run.actions() and seconds["restarts"] > 0
    assert seconds["steps"] + seconds["data"] >= 50 * STEP_S + 40 * READ_S and seconds["data"] >= 30 * READ_S
    assert seconds["validation"] >= 3 * VALIDATE_S and seconds["checkpoints"] > 0
    assert seconds["restarts"] + seconds["rollbacks"] + seconds["retries"] >= again * STEP_S > 0
    assert sum(seconds.values()) < wall
    assert summary["goodput"] == pytest.approx(seconds["steps"] / sum(seconds.values()), abs=2e-3)
    assert f"<dd>{summary['goodput']:.1%}</dd>" in (run.folder / "report.html").read_text()
