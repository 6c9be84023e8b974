"""A run with a launcher for each rank. It hosts their rendezvous, and brings back each node that a fault has taken."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from resilient.supervision import nodes
from resilient.supervision.rendezvous import host_store
from tools.soak.ledger import note
from tools.soak.saboteur import LAUNCHER, signal_node

WAITS_S = 1, 8, 2  # the heartbeat, the silence and the last call, cut to suit runs of a few seconds
AWAY_S = 11, 3, 14  # in turn: a node is back soon after the shrink, before it is missed, or late
FORK = multiprocessing.get_context("fork")


def _host(port: Connection) -> None:
    store = host_store()
    port.send(store.port)
    signal.pause()


def _launch(command: list[str]) -> int:
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.environ[LAUNCHER] = str(os.getpid())
        sys.argv[1:] = command[1:]
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        code = int(ended.code or 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


def main(launchers: int, command: list[str]) -> int:
    """The worst exit code of the launchers that have ended by themselves."""
    nodes.HEARTBEAT_S, nodes.LOST_S, nodes.LAST_CALL_S = WAITS_S
    port, sent = FORK.Pipe()
    FORK.Process(target=_host, args=(sent,), daemon=True).start()
    command = [*command, f"runner.rendezvous=127.0.0.1:{port.recv()}"]
    running = {_launch(command) for _ in range(launchers)}
    back_at: dict[int, float] = {}
    absences, codes = itertools.cycle(AWAY_S), []
    while running or not codes:
        time.sleep(0.1)
        for pid in list(running):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if changed and os.WIFEXITED(status):
                codes.append(os.WEXITSTATUS(status))
            elif changed:
                back_at[pid] = time.monotonic() + next(absences)
            running.discard(changed)
        for pid in [pid for pid, due in back_at.items() if due < time.monotonic() and not codes]:
            del back_at[pid]
            note("back")
            try:
                signal_node(pid, signal.SIGCONT)
                running.add(pid)
            except psutil.NoSuchProcess:
                running.add(_launch(command))
    for pid in back_at:
        with suppress(psutil.NoSuchProcess):
            signal_node(pid, signal.SIGKILL)
    return max(codes)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
