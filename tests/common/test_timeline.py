"""The record of a run's time, on a clock that the tests turn."""

import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import resilient
from resilient.common import timeline
from resilient.common.timeline import OF_THE_TRAINER, Timeline, add_up, time_spent
from tests.support.rig import Net, draw, mse, spoilt


class Clock:
    def __init__(self):
        self.now = 1000.0

    def time(self):
        return self.now

    perf_counter = time


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timeline, "time", clock := Clock())
    return clock


def seconds(folder):
    return {part: spent for part, spent in time_spent(folder / "time.jsonl")["seconds"].items() if spent}


def train(line, clock, steps, each=0.125, data=0.0):
    for step in steps:
        clock.now += each + data
        line.attempt(step, True, [], data)


def begun(folder, step=0, job_started=0.0):
    (line := Timeline(folder, OF_THE_TRAINER)).begin(step, job_started)
    return line


def test_a_restart_costs_the_gap_and_the_steps_done_again_though_the_rank_left_no_last_word(tmp_path, clock):
    train(begun(tmp_path), clock, range(1, 101), data=0.125)
    clock.now += 3
    train(line := begun(tmp_path, 60), clock, range(61, 121))
    line.write()
    assert time_spent(tmp_path / "time.jsonl")["goodput"] == round(15 / 35.5, 4)
    assert seconds(tmp_path) == {"steps": 15, "data": 7.5, "restarts": 13}


def test_the_time_while_no_job_ran_is_left_out_and_the_next_jobs_start_is_not(tmp_path, clock):
    train(line := begun(tmp_path), clock, range(1, 41), data=0.25)
    line.write()
    clock.now += 86_400
    train(line := begun(tmp_path, 40, job_started=clock.now - 7), clock, range(41, 49))
    line.write()
    assert seconds(tmp_path) == {"steps": 6, "data": 10, "restarts": 7}


def test_a_mended_step_counts_as_a_usual_one_and_a_skipped_one_not_at_all(tmp_path, clock):
    train(line := begun(tmp_path), clock, range(1, 8))
    for applied, action in ((True, "drop_samples"), (False, "skip")):
        clock.now += 2
        line.attempt(8, applied, [action])
    assert seconds(tmp_path) == {"steps": 1, "retries": 3.875}


def test_one_long_step_is_not_spread_over_those_before_it(tmp_path, clock):
    train(line := begun(tmp_path), clock, range(1, 5))
    train(line, clock, [5], each=30)
    line.go_back(4)
    assert seconds(tmp_path) == {"steps": 0.5, "rollbacks": 30}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["steps", "rollbacks", "restarts", "validation"]), st.integers(1, 30))))
def test_the_parts_are_those_of_a_ledger_of_every_step(course):
    with tempfile.TemporaryDirectory() as name, mock.patch.object(timeline, "time", clock := Clock()):
        folder, step, expected = Path(name), 0, dict.fromkeys(OF_THE_TRAINER, 0.0)
        line = begun(folder)
        for part, number in [("steps", 1), *course, ("steps", 1)]:
            if part == "steps":
                train(line, clock, range(step + 1, (step := step + number) + 1))
                continue
            clock.now += 2
            undone = min(step, number) * (part != "validation")
            step, expected[part] = step - undone, expected[part] + 2 + undone / 8
            if part == "restarts":
                line.write()
                line = begun(folder, step)
            else:
                line.go_back(step) if part == "rollbacks" else line.end(part)
        line.write()
        assert time_spent(folder / "time.jsonl")["seconds"] == pytest.approx({**expected, "steps": step / 8})


@pytest.mark.parametrize(
    "damage", [{"time": "noon"}, {"step": None}, {"seconds": [1]}, {"seconds": {"steps": -1}}, {"seconds": {"<b>": 1}}]
)
def test_a_damaged_row_is_passed_over(damage):
    row = {"time": 1.0, "step": 1, "seconds": {"steps": 2.0}}
    assert add_up([row, {**row, **damage}]) == {"steps": 2.0}


def test_a_file_of_the_users_is_left_alone(tmp_path, clock):
    (path := tmp_path / "time.jsonl").write_text(mine := '{"time": 1, "step": 1, "seconds": {"steps": 1}}\n')
    train(begun(tmp_path, job_started=None), clock, range(1, 20))
    assert path.read_text() == mine and time_spent(path) == {}


def slowly(clock):
    def loss(model, batch):
        clock.now += 0.25
        return mse(model, batch)

    return loss


def test_a_guard_tells_its_steps_from_the_loop_around_them_also_after_a_resume(tmp_path, clock):
    model, saved = Net(), None
    for _ in range(2):
        guard = resilient.Guard(model, torch.optim.AdamW(model.parameters()), accumulation=2, folder=tmp_path)
        if saved:
            guard.load_state_dict(saved)
        for number in range(8):
            clock.now += 1
            guard.step(slowly(clock), draw(number))
        saved, clock.now = guard.state_dict(), clock.now + 3600
        del guard
    assert seconds(tmp_path) == {"steps": 4, "loop": 14}
    assert "<dt>goodput</dt><dd>22.2%</dd>" in (tmp_path / "report.html").read_text()


def test_watch_gives_its_goodput_in_the_summary(tmp_path, clock):
    optimizer = torch.optim.AdamW((model := Net()).parameters())
    watch = resilient.watch(model, optimizer, folder=tmp_path)
    for number in range(9):
        clock.now += 0.5
        optimizer.zero_grad()
        mse(model, spoilt(draw(number), [0]) if number == 4 else draw(number)).backward()
        clock.now += 0.25
        optimizer.step()
    watch.close()
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["seconds"] == {"steps": 2, "restarts": 0, "rollbacks": 0, "retries": 0.25, "loop": 4}
    assert summary["goodput"] == 0.32
