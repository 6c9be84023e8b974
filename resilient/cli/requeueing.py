"""A launcher such as submitit hears of a time limit or a preemption through SIGUSR2, and then requeues its job."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.elastic.multiprocessing import SignalException

from resilient.supervision import forkserver

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@contextmanager
def saving_before_a_requeue() -> Iterator[None]:
    """Such a signal first acts as SIGTERM, so that the ranks save. The launcher's handler gets it once they have."""
    handlers = {number: handler for number in WARNINGS if callable(handler := signal.getsignal(number))}
    heard: list[int] = []

    def stop_the_ranks(number: int, _: object) -> None:
        is_saving = heard or isinstance(sys.exc_info()[1], SignalException)
        heard.append(number)
        if not is_saving:
            raise SignalException("the job is to be requeued", sigval=signal.SIGTERM)  # as the agent's handler does

    before = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)
    try:
        forkserver.start()  # the ranks inherit the mask, so a signal to all the job's processes spares them
        for number in handlers:
            signal.signal(number, stop_the_ranks)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if heard:
            signal.raise_signal(heard[0])
