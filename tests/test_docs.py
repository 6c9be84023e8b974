"""The manual matches the code."""

import re
from dataclasses import asdict
from pathlib import Path

import yaml
from commands import Command

from resilient.faults import Faults
from resilient.guard.clipping import POLICIES
from resilient.trainer.settings import Settings

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_the_reference_gives_every_key_with_its_default():
    rows = re.findall(r"^\| `([\w.]+)` \| (\S+) \|", REFERENCE.partition("## Config keys")[2].partition("###")[0], re.M)
    defaults = {}
    for name, value in Settings().plain().items():
        defaults.update({f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value})
    assert {key: yaml.safe_load(text) for key, text in rows} == defaults
    clips = {f"`clip.{key}` {value:g}" for policy in POLICIES.values() for key, value in asdict(policy()).items()}
    assert not [text for text in clips | {f"`faults.{key}`" for key in asdict(Faults())} if text not in REFERENCE]


def test_the_recipe_and_the_exp_of_the_guide_train(tmp_path):
    guide = (ROOT / "docs/own-recipe.md").read_text()
    (tmp_path / "my_project.py").write_text(re.search(r"```python\n(.*?)```", guide, re.S)[1])
    (tmp_path / "my_configs/exp").mkdir(parents=True)
    (tmp_path / "my_configs/exp/mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])
    options = ["--config-dir", "my_configs", "+exp=mine", "runner=debug", "wandb.mode=disabled"]
    assert "Finished at step 6" in Command("resilient.train", *options, cwd=tmp_path).wait()
