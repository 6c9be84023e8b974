"""A wheel holds everything that the recipes need, under one import name."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from commands import Command

ROOT = Path(__file__).parent.parent


def test_a_wheel_claims_one_name_and_trains_from_any_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("resilient", "configs", "recipes"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"resilient"}
    shipped = [
        path for path in source.rglob("*") if path.suffix in (".py", ".yaml", ".css") and "build" not in path.parts
    ]
    assert {"resilient/" + str(path.relative_to(source)).removeprefix("resilient/") for path in shipped} <= names
    debug = tmp_path / "site/resilient/configs/runner/debug.yaml"  # marks this copy, to show that it is the one run
    debug.write_text(debug.read_text().replace("max_train_steps: 6", "max_train_steps: 2"))
    options = ["+exp=asr", "runner=debug", "wandb.mode=disabled", "run_dir=run"]
    Command("resilient.train", *options, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}).wait()
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 2
