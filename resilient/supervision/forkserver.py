"""The process that ranks are forked from. It has torch imported, so that a restart takes a moment."""

from __future__ import annotations

import multiprocessing
import os
import signal
from multiprocessing import forkserver, resource_tracker

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PRELOAD = [
    "resilient.trainer.launch.start",
    "resilient.trainer.launch.worker",
    "resilient.cli.factory",
    "torch._dynamo",
    "torch.distributed.elastic.multiprocessing",
]


def launched_by_others() -> bool:
    """Whether torchrun or `accelerate launch` has already started the ranks."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def start() -> None:
    """Returns at once, so that the server imports while the caller does.

    The server keeps these signals blocked: if one that is sent to the whole job ended it, the agent would take the
    ranks for dead while they were saving. Each rank unblocks them.
    """
    multiprocessing.set_forkserver_preload(PRELOAD)
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
