"""A fault is given as KIND:RANK."""

import ctypes
import os
import signal
import sys
import time

RANK, GROUP = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def hang():
    time.sleep(600)


def work():
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        pass


def bug():
    raise ValueError("a slip of the user's")


def lose_device():
    raise RuntimeError("CUDA error: unspecified launch failure")


KINDS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "term": lambda: os.kill(os.getppid(), signal.SIGTERM) or hang(),
    "node": lambda: os.kill(os.getppid(), signal.SIGKILL) or hang(),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: sys.exit(7),
    "leave": sys.exit,
    "hang": hang,
    "work": work,
    "bug": bug,
    "device": lose_device,
}


def strike(faults):
    kind, _, rank = faults[GROUP].partition(":") if len(faults) > GROUP else ("", "", "")
    if rank == str(RANK):
        KINDS[kind]()
