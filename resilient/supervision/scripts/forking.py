"""Forks a script's ranks from a process that has torch imported, so that a restart takes a moment.

multiprocessing's server would not do: the script would find itself a child, with another start method and no exit
handlers. A rank that is forked here is the agent's own child, and ends as any interpreter does.
"""

from __future__ import annotations

import ast
import ctypes
import gc
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

SERVER, RANK = "server", "rank"
PRELOAD = ["torch", "torch._dynamo", "resilient.guard.parallel.last_calls"]
NEED_TORCH = ("torch", "accelerate", "lightning", "pytorch_lightning", "transformers", "trl")
READ_ON_IMPORT = (b"TORCHDYNAMO_", b"TORCHINDUCTOR_", b"TORCH_COMPILE", b"TRITON_")  # by the compiler
PR_SET_CHILD_SUBREAPER = 36
LONGEST_REQUEST = 1 << 17


def command_line(role: str, descriptors: Sequence[int], command: Sequence[str]) -> list[str]:
    return [sys.executable, "-u", "-m", str(__package__), role, ",".join(map(str, descriptors)), *command]


def may_preload(command: Sequence[str]) -> bool:
    """Whether the script begins by importing torch. Code of its own before that might set what torch reads then."""
    folder = Path.cwd() if command[0] == "-m" else Path(command[0]).resolve().parent
    if command[0] == "-m":  # the packages on the way to it run first
        *packages, name = command[1].split(".")
        paths = [folder.joinpath(*packages[: n + 1], "__init__.py") for n in range(len(packages))]
        paths = [*filter(Path.exists, paths), folder.joinpath(*packages, f"{name}.py")]
    else:
        paths = [Path(command[0])]
    try:
        source = b"\n".join(path.read_bytes() for path in paths)
        statements = ast.parse(source).body
    except (OSError, SyntaxError, ValueError):
        return False
    hides_a_module = any(path.stem in sys.stdlib_module_names for path in folder.glob("*.py"))
    if sys.platform != "linux" or hides_a_module or any(name in source for name in READ_ON_IMPORT):
        return False
    for package in _leading_imports(statements):
        if not package or (package != "resilient" and _is_users(package, folder)):
            break
        if package in NEED_TORCH:
            return True
    return False


def _leading_imports(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield "" if statement.level else str(statement.module).partition(".")[0]
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            return


def _is_users(package: str, folder: Path) -> bool:
    if package in sys.stdlib_module_names:
        return False
    spec = PathFinder.find_spec(package, [str(folder), *sys.path])
    return not (spec and "-packages/" in (spec.origin or ""))


class ForkServer:
    """The agent's end. It returns at once, so that the server imports while the nodes meet."""

    def __init__(self, command: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._environment = dict(os.environ)
        with theirs:
            line = command_line(SERVER, [theirs.fileno()], command)
            self._process = subprocess.Popen(line, pass_fds=[theirs.fileno()], start_new_session=True)

    def fork(self, environment: dict[str, str], descriptors: Sequence[int]) -> int | None:
        """The first two descriptors become the rank's stdout and stderr. None if the server has died."""
        changes = {name: value for name, value in environment.items() if self._environment.get(name) != value}
        with suppress(OSError, ValueError), _adopting():
            socket.send_fds(self._socket, [json.dumps(changes).encode()], descriptors)
            return int(self._socket.recv(32))
        return None

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


@contextmanager
def _adopting() -> Iterator[None]:
    """A descendant whose parent ends meanwhile becomes a child of this process."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl")
    try:
        yield
    finally:
        libc.prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (0, 0, 0, 0)))


def serve(descriptor: int) -> list[int]:
    """Returns only in a new rank, with the descriptors that the agent has sent for it."""
    gc.disable()
    for name in PRELOAD:
        import_module(name)
    gc.freeze()  # or each rank's collector would walk the imports, and so copy them
    gc.enable()
    with socket.socket(fileno=descriptor) as agent:
        while True:
            request, descriptors, _, _ = socket.recv_fds(agent, LONGEST_REQUEST, 4)
            if not request:
                os._exit(0)
            if not (child := os.fork()):
                _leave_parent()
                agent.send(str(os.getpid()).encode())
                return _become_new(json.loads(request), *descriptors)
            if os.waitpid(child, 0)[1]:
                os._exit(1)
            for own in descriptors:
                os.close(own)


def _leave_parent() -> None:
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    os.setsid()
    while os.getppid() == parent:
        time.sleep(0.001)


def _become_new(environment: dict[str, str], stdout: int, stderr: int, *others: int) -> list[int]:
    for target, own in enumerate((stdout, stderr), start=1):
        os.dup2(own, target)
        os.close(own)
    os.environ.update(environment)
    sys.modules["torch"].default_generator.seed()  # or all ranks would draw the same numbers
    if numpys := sys.modules.get("numpy.random"):
        numpys.seed()
    return list(others)
