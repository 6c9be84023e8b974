"""The folder of a run that was given no `run_dir`.

Its name is a hash of what the user chose: the overrides, and the user's own config files. Defaults have no part in it,
so it lasts through an upgrade.

Nothing is written here, so ranks that choose at the same time agree.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from resilient.cli.internals import config_loader
from resilient.common.ownership import named, numbered
from resilient.common.run_folder import read_summary

RUNS = Path("runs")
# These hold defaults. Any other file in configs/ was put there by the user of a clone.
SHIPPED_CONFIGS = frozenset({
    "config",
    "exp/asr", "exp/asr_digits", "exp/asr_librispeech", "exp/etth1", "exp/timeseries", "exp/tts", "exp/tts_digits",
    "exp/asr_pretrained", "exp/timeseries_pretrained", "exp/tts_ljspeech", "exp/tts_sentences",
    "faults/demo", "faults/drill", "faults/none",
    "runner/1gpu", "runner/2cpus", "runner/2gpus", "runner/4gpus", "runner/8gpus", "runner/debug", "runner/default",
})  # fmt: skip
_RESOLVER = re.compile(r"\$\{\s*[\w.]+\s*:")  # as in ${oc.env:DATA}


def default_folder(config: Mapping[str, Any], hydra: Any) -> Path:
    """This command's unfinished run, or else a new folder. `config` is the resolved config, and `hydra` Hydra's own."""
    name = str(hydra.runtime.choices.get("exp") or config["recipe"]["_target_"].split(".")[-2]).replace("/", "-")
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    previous = None
    for folder in map(Path.resolve, numbered(RUNS / f"{name}-{_digest(_user_choices(config, hydra))[:8]}")):
        if restarted and previous and not folder.exists():
            return previous  # torchrun restarted the ranks of a run that had just ended
        if _is_unfinished(folder):
            break
        previous = folder
    return folder


def unfinished_runs_of_format_1(folder: Path) -> list[Path]:
    """Those of the same exp as `folder`. Their names have a shorter hash, which no command gives."""
    exp = re.sub(r"-[0-9a-f]{8}(-\d+)?$", "", folder.name)
    return sorted(filter(_is_unfinished, named(folder.parent, rf"{re.escape(exp)}-[0-9a-f]{{6}}(-\d+)?")))


def _is_unfinished(folder: Path) -> bool:
    summary = read_summary(folder)
    return summary.get("status") not in ("finished", "stopped") or bool(summary.get("disk_full"))


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _overrides(hydra: Any) -> list[str]:
    """Those of this job alone in a sweep, with interpolations as they were typed."""
    lines: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    return lines


def _user_choices(config: Mapping[str, Any], hydra: Any) -> dict[str, Any]:
    """What is hashed. Any change to its form hides the runs that users have."""
    typed: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(_overrides(hydra)):
        key = ("~" if override.is_delete() else "") + override.get_key_element().lstrip("+~")
        typed.update(_leaves(key, override.value(), config))
    files = [dict(_leaves(package, content, config)) for package, content in _user_files(hydra)]
    for values in (typed, *files):
        values.pop("runner.time_limit_s", None)  # each job of a run may have its own
    return {"overrides": typed, "files": files}


def _user_files(hydra: Any) -> Iterator[tuple[str, Any]]:
    """The place in the config and the content of each file of the user's that the command reads."""
    loader = config_loader(hydra.runtime.config_sources)
    for entry in loader.compute_defaults_list(hydra.job.config_name, _overrides(hydra), RunMode.RUN).defaults:
        path = str(entry.config_path)
        source = next(source for source in loader.get_sources() if source.is_config(path))
        shipped = source.provider == "main" and path.removesuffix(".yaml") in SHIPPED_CONFIGS
        if not shipped and source.provider not in ("hydra", "schema"):
            yield entry.package or "", OmegaConf.to_container(source.load_config(path).config, resolve=False)


def _leaves(key: str, value: Any, config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key. One that comes from outside, such as the environment, is given as resolved."""
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}" if key else str(name), item, config)
    elif _RESOLVER.search(str(value)):
        yield key, [value, OmegaConf.select(OmegaConf.create(dict(config)), key, throw_on_resolution_failure=False)]
    else:
        yield key, value
