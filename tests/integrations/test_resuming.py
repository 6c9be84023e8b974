"""Which checkpoint a protected trainer takes after a restart."""

import json
import os

import pytest
import torch

from resilient.integrations.resuming import Checkpoints, stamp_of


class Agent:
    memory = "{}"

    def new_rank(self):
        return Checkpoints(json.loads(self.memory), lambda memory: setattr(self, "memory", json.dumps(memory)))


@pytest.mark.parametrize("name", ["trainer_state.json", "last.ckpt"])
def test_a_last_file_counts_once_this_job_has_written_all_of_it(tmp_path, name):
    def write(path, when):
        path.write_text('{"global_step": 4}') if name.endswith(".json") else torch.save({"global_step": 4}, path)
        os.utime(path, (when, when))

    agent, older, newer = Agent(), tmp_path / f"older-{name}", tmp_path / name
    write(newer, when=1)  # by an earlier job
    rank = agent.new_rank()
    assert rank.begin("given", None) == "given"
    assert agent.new_rank().begin("a torn one that the script has found", None) == "given"
    write(older, when=2)
    rank.add("older", str(older))
    rank.add("newer", str(newer), stamp_of(newer))
    assert agent.new_rank().begin("given", None) == "older"
    newer.write_bytes(newer.read_bytes()[:-9])
    assert agent.new_rank().begin("given", None) == "older"
    write(newer, when=3)
    assert agent.new_rank().begin("given", None) == "newer"


def test_each_call_resumes_from_its_own_until_a_later_one_overwrites_it(tmp_path):
    agent, folders = Agent(), [str(tmp_path), str(tmp_path.parent)]
    rank = agent.new_rank()
    for folder in folders:
        rank.begin(None, None)
        rank.add(folder)
    rank = agent.new_rank()
    assert [rank.begin(None, None), rank.begin(None, None)] == folders
    rank.overwrite(folders[0])
    assert agent.new_rank().begin(None, None) is None
