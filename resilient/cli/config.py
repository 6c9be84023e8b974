"""The Hydra edge: a command line in, checked settings out, and any mistake as one line."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from resilient.cli import factory
from resilient.cli.faults import Faults
from resilient.cli.internals import before_loading
from resilient.cli.sweeps import Ending, JobFailed, reporting_failures, runs_here, score_of
from resilient.cli.yaml_limits import check_yaml
from resilient.common.schema import parse, unknown
from resilient.errors import InputError
from resilient.guard.step.clipping import POLICIES, make_clip, policy_with_key
from resilient.trainer.settings import Settings
from resilient.trainer.stopping import OUT_OF_TIME
from resilient.trainer.tracking.console import set_up_logging

log = logging.getLogger("resilient")


def _register_defaults() -> None:
    """The dataclasses are the one place for defaults."""
    store = ConfigStore.instance()
    store.store(name="resilient_defaults", node={**Settings().plain(), "faults": asdict(Faults())})
    for name, policy in POLICIES.items():
        store.store(group="clip", name=name, node={"name": name, **asdict(policy())})


def _checking_files(scheme: str, root_of: Callable[[str], Any]) -> AbstractContextManager[None]:
    def check(root: str, name: str) -> None:
        if (path := Path(str(root_of(root).joinpath(name)))).is_file():
            check_yaml(path)

    return before_loading(scheme, check)


def _rewritten(argument: str) -> str:
    """An appended `+exp=` would be merged last, over `runner=`; as a plain choice it keeps its place before it.

    Keys of the optimizer and the scheduler need no `+`, since they are checked against a signature.
    """
    argument = re.sub(r"^\+{1,2}(exp|faults)=", r"\1=", argument)
    return re.sub(r"^((optimizer|runner\.lr_scheduler)\.\w+=)", r"++\1", argument)


def _settings(config: DictConfig) -> Settings:
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    typed = [override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task]
    if isinstance(values.get("log_with"), str):
        values["log_with"] = [values["log_with"]]
    settings = parse(Settings, values)
    if "runner.max_train_steps" in typed and settings.runner.num_train_epochs is not None:
        if "runner.num_train_epochs" in typed:
            raise InputError("set either runner.max_train_steps or runner.num_train_epochs")
        settings = replace(settings, runner=replace(settings.runner, num_train_epochs=None))
    if "optimizer._target_" in typed:  # an exp's options for AdamW do not bind another optimizer
        known = factory.accepted_keys(factory.locate(settings.optimizer["_target_"], "optimizer._target_"))
        for key in factory.options_of(settings.optimizer):
            if known is not None and key not in known and f"optimizer.{key}" not in typed:
                del settings.optimizer[key]
    make_clip(settings.clip)
    parse(Faults, settings.faults, "faults.")
    factory.check_recipe(settings.recipe)
    return settings


def _one_line(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).partition("/")
        return str(unknown("choice", f"{group}={name}", (f"{group}={option}" for option in error.options)))
    if match := re.match(r"Could not override '(.*?)'", text):
        key, node = match[1], getattr(error.__cause__, "parent_node", None)
        if key.startswith("clip.") and (policy := policy_with_key(key.removeprefix("clip."))):
            return f"{key} is a key of {policy}; add clip={policy}"
        if node is None:
            return f"unknown key {key}; --help lists the keys"
        prefix = "".join(f"{part}." for part in str(getattr(error.__cause__, "full_key", key)).split(".")[:-1])
        found = str(unknown("key", key, (prefix + str(name) for name in node)))
        return found + (f" (++{key} adds a new one)" if prefix == "recipe." else "")
    if "grammar" in text:
        return f"an override cannot be parsed ({text.splitlines()[0]}); quote a value as in key='\"a, b\"'"
    return " ".join(text.split())


def run_command(command: Callable[[Settings, Any], int | Ending]) -> int:
    """Call `command(settings, hydra_config)` for the job, or each job of a sweep; the worst exit code."""
    codes: list[int] = []

    def job(config: DictConfig) -> float | None:
        """A launcher may send it to another process."""
        set_up_logging()
        own = HydraConfig.get()
        if (worst := max(codes, default=0)) >= OUT_OF_TIME:
            raise JobFailed(worst, "it was not started")
        try:
            ending = command(_settings(config), own)
            ending = Ending(ending) if isinstance(ending, int) else ending
            codes.append(ending.code)
            return score_of(ending, own) if own.mode is RunMode.MULTIRUN else None
        except InputError as error:
            log.error("error: %s", error)
            codes.append(error.exit_code)
            if own.mode is RunMode.MULTIRUN:
                raise JobFailed(error.exit_code, "" if runs_here(own) else str(error)) from None
            return None

    set_up_logging()
    _register_defaults()
    sys.argv[1:] = map(_rewritten, sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ["HYDRA_MAIN_MODULE"] = "resilient.cli.config"
    try:
        with _checking_files("file", Path), _checking_files("pkg", resources.files), reporting_failures(codes):
            hydra.main(config_path="pkg://resilient.configs", config_name="config", version_base="1.3")(job)()
    except (InputError, HydraException, OmegaConfBaseException, YAMLError) as error:
        log.error("error: %s", _one_line(error))
        return InputError.exit_code
    except JobFailed:
        pass  # it has ended the sweep, and is among the codes
    except KeyboardInterrupt:
        return 130
    return max(codes, default=0)
