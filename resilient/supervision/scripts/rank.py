"""Runs the script as `python` would, and tells the agent how it ended. torch is left for the script to import."""

from __future__ import annotations

import builtins
import faulthandler
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from resilient.common import agent_link, torch_errors
from resilient.errors import InputError, TrainingStopped
from resilient.supervision.scripts.reporter import Reporter, format_stack

LONGEST = 300  # of an error in the agent's message; the rank has printed all of it
OF_PEERS = ("PeerLost", "FailedElsewhere", "DistError")  # by name, since their modules import torch


def run(command: list[str], link_file: int, dump_file: int) -> None:
    link = agent_link.AgentLink(link_file)
    os.set_inheritable(dump_file, False)
    faulthandler.enable(dump_file)
    faulthandler.register(link.receive(), dump_file, chain=True)
    reporter, error = Reporter(link), None
    try:
        module, code = _load(command)
        sys.modules["__main__"] = module
        exec(code, vars(module))
    except BaseException as raised:
        error = raised
    if agent_link.current():  # and not a fork that the script has made
        reporter.end(note_of(error))
    if isinstance(error, Exception):
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    if error:
        raise error


def _load(command: list[str]) -> tuple[ModuleType, CodeType]:
    """runpy would take the module away when its code ends, before the script's threads and exit handlers are done."""
    sys.orig_argv = [sys.executable, "-u", *command]
    first = slice(0, 0 if getattr(sys.flags, "safe_path", False) else 1)
    spec: Any
    if command[0] == "-m":
        sys.argv[:] = ["-m", *command[2:]]
        if (spec := find_spec(command[1])) and spec.submodule_search_locations is not None:
            spec = find_spec(f"{command[1]}.__main__")
        sys.argv[0] = spec and spec.origin
    elif finder := pkgutil.get_importer(str(path := Path(command[0]).absolute())):  # a folder or a zip file
        sys.argv[:], sys.path[first] = command, [str(path)]
        spec = finder.find_spec("__main__")
    else:
        sys.argv[:], sys.path[first] = command, [str(path.resolve().parent)] * first.stop
        module, loader = ModuleType("__main__"), SourceFileLoader("__main__", str(path))
        vars(module).update(__file__=str(path), __cached__=None, __loader__=loader, __builtins__=builtins)
        return module, compile(path.read_bytes(), path, "exec", dont_inherit=True)
    if spec is None:
        raise InputError(f"there is no module to run in {command[command[0] == '-m']}")
    module = module_from_spec(spec)
    vars(module).update(__name__="__main__", __builtins__=builtins)
    return module, spec.loader.get_code(spec.name)


def note_of(error: BaseException | None) -> dict[str, Any]:
    """A script may catch its peer's death, and raise something else or exit. So the errors behind this one count."""
    note = {"why": "ended", "code": _exit_code(error), "time": time.time()}
    if error is None or not note["code"]:
        return note | {"why": "finished"}
    chain = list(_causes(error))
    if any(isinstance(own, KeyboardInterrupt) for own in chain):
        return note | {"why": "signalled", "code": 128 + signal.SIGINT}
    faults = [own for own in chain if _is_of_a_peer(own) or torch_errors.is_cured_by_a_restart(own)]
    if any(isinstance(own, TrainingStopped) for own in chain):
        note["why"] = "stopped"
    elif faults and not torch_errors.is_misuse(error := faults[-1]):
        is_own = torch_errors.is_sticky(error) or not any(map(_is_of_a_peer, faults))
        note["why"] = "crashed" if is_own else "lost a peer"
    text = " ".join(traceback.format_exception_only(error)[-1].split())[:LONGEST]
    return note | {"error": text, "stack": format_stack(traceback.extract_tb(error.__traceback__))}


def _exit_code(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return error.exit_code if isinstance(error, (InputError, TrainingStopped)) else int(error is not None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_of_a_peer(error: BaseException) -> bool:
    return any(kind.__name__ in OF_PEERS for kind in type(error).__mro__) or torch_errors.is_from_a_collective(error)
