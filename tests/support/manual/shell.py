"""Checks the manual's commands without running them: each goes through its own parser, and Hydra composes its keys."""

import argparse
import importlib
import re
import runpy
import shlex
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template
from unittest import mock

from hydra._internal.config_repository import ConfigRepository

from tests.support import ROOT

_LOAD_CONFIG, _hydras_own = ConfigRepository.load_config, {}
NOT_OURS = {"cat", "cd", "export", "git", "ls", "sbatch", "source", "tensorboard"}
OURS = {"python", ".venv/bin/python", "torchrun", "accelerate", "srun", "make", "pip"}
SLOW_IMPORTS = ("diffusers", "trl", "peft", "datasets", "piper")  # a script's parser has no use for them


class Variables(dict):
    def __missing__(self, name):
        return "2"  # what Slurm or another command would give


def commands(text):
    """The words of each command in a shell block, with its variables filled in."""
    variables, found = Variables(), []
    for line in text.replace("\\\n", " ").splitlines():
        if re.match(r"\w+=\$\(", line):
            continue
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        while words and (assigned := re.fullmatch(r"(\w+)=(.*)", words[0])):
            variables[assigned[1]], words = assigned[2], words[1:]
        if words:
            found.append(words)
    return found


def looks_like_commands(text):
    return any(line.partition(" ")[0] in OURS for line in text.splitlines())


def launched(words):
    """The ranks that a launcher starts, and the arguments that it gives to Python."""
    if words[0] == "torchrun":
        from torch.distributed.run import get_args_parser

        given = get_args_parser().parse_args(words[1:])
        ranks = given.nproc_per_node
    else:
        from accelerate.commands.launch import launch_command_parser

        assert words[1] == "launch"
        given = launch_command_parser().parse_args(words[2:])
        ranks = given.num_processes
    return ranks, ["-m"] * given.module + [given.training_script, *given.training_script_args]


def check(words):
    program, *arguments = words
    assert program in OURS | NOT_OURS, f"{program} is not a program that the manual is known to use"
    if program == "srun":
        check(arguments)
    elif program in ("torchrun", "accelerate"):
        _python(launched(words)[1])
    elif program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
        assert {word for word in arguments if "=" not in word} <= set(targets), "the Makefile has no such target"
    elif program == "pip":
        extras = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("\n\n")[0]
        for extra in re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", " ".join(arguments)))):
            assert f"\n{extra} = " in extras, f"there is no extra named {extra}"
    elif program not in NOT_OURS:
        _python(arguments)


def _python(arguments):
    first, *rest = arguments[arguments[0] == "-P" :]
    if first == "-c":
        compile(rest[0], "-c", "exec")
    elif first != "-m":
        if not Path(first).exists():  # else it is one of the page's own files, which has been run
            _script(ROOT / first, rest)
    elif rest[0] in ("resilient.train", "resilient.check"):
        compose(rest[1:])
    elif rest[0] == "pytest":
        assert all((ROOT / word).exists() for word in rest if word.startswith("tests")), "there are no such tests"
    elif rest[0] == "pip":
        check(rest)
    elif rest[0].startswith("tools."):
        _tool(rest[0], rest[1:])
    elif rest[0] != "venv":
        is_folder = file_of_tool(rest[0]).name == "__main__.py"
        _parse_only(importlib.import_module(rest[0] + ".__main__" * is_folder).main, rest)


def file_of_tool(module):
    path = ROOT / module.replace(".", "/")
    return path / "__main__.py" if path.is_dir() else path.with_suffix(".py")


def _tool(module, arguments):
    assert file_of_tool(module).exists(), f"there is no tool named {module}"
    _script(file_of_tool(module), arguments)


def _script(path, arguments):
    assert "argparse" in path.read_text() or "parse_args" in path.read_text(), f"{path.name} takes no arguments"
    absent = [name for name in SLOW_IMPORTS if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock() for name in absent})
    try:
        _parse_only(lambda: runpy.run_path(str(path), run_name="__main__"), [str(path), *arguments])
    finally:
        for name in absent:
            del sys.modules[name]


class Parsed(BaseException):
    """Ends a program once it has accepted its arguments."""


def _parse_only(main, argv):
    def ending(parse):
        def parse_and_end(*arguments):
            parse(*arguments)
            raise Parsed

        return parse_and_end

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", argv))
        for name in ("parse_args", "parse_intermixed_args"):
            parse = getattr(argparse.ArgumentParser, name)
            stack.enter_context(mock.patch.object(argparse.ArgumentParser, name, ending(parse)))
        with suppress(Parsed):
            main()
            raise AssertionError(f"{argv[0]} did not parse its arguments")


def _check_settings(settings, hydra):
    from resilient.cli.factory import check_optimizer, check_scheduler
    from resilient.trainer.optimizers import check_rules

    check_optimizer(settings.optimizer, settings.runner.learning_rate)
    check_rules(settings.parameter_groups)
    if isinstance(settings.runner.lr_scheduler, dict):
        check_scheduler(settings.runner.lr_scheduler)
    return 0


def _load_config(repository, config_path):
    """Hydra's own configs never change, so they are read once."""
    if not config_path.startswith("hydra/"):
        return _LOAD_CONFIG(repository, config_path)
    if config_path not in _hydras_own:
        _hydras_own[config_path] = _LOAD_CONFIG(repository, config_path)
    return _hydras_own[config_path]


def compose(arguments):
    from resilient.cli.config import run_command

    with (
        mock.patch.object(ConfigRepository, "load_config", _load_config),
        mock.patch.object(sys, "argv", ["resilient.train", *arguments]),
        mock.patch("resilient.cli.config.set_up_logging"),  # the examples that follow must log as they do for a reader
        mock.patch("resilient.cli.command.set_up_logging"),
        mock.patch("hydra._internal.hydra.Hydra.get_mode", return_value=None),  # it would compose a second time
    ):
        assert run_command(_check_settings) == 0, "the config is refused"


def compose_yaml(text):
    """As an exp. One that names no recipe gets the tests' own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "exp").mkdir()
        Path(folder, "exp/shown.yaml").write_text(f"# @package _global_\n{text}")
        has_recipe = re.search(r"^(recipe|defaults):", text, re.M)
        compose(
            [
                "--config-dir",
                folder,
                "+exp=shown",
                *([] if has_recipe else ["++recipe._target_=tests.support.recipes.toy.build"]),
            ]
        )
