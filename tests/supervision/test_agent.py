"""After a signal, the agent gives its ranks `slow_timeout_s` to save, on every release of torch."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.api import MultiprocessContext

from resilient.supervision.agent import run_ranks
from resilient.supervision.nodes import Nodes
from tests.support.commands import Command


def interrupt(_, launcher):
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    time.sleep(0.5)
    os.kill(launcher.pid, signal.SIGTERM)
    time.sleep(60)


@pytest.mark.slow
@pytest.mark.smoke
def test_the_ranks_get_the_slow_timeout_to_save(tmp_path):
    root = Path(__file__).parents[2]
    assert "waits 123 s" in Command("tests.supervision.test_agent", str(tmp_path), cwd=root).wait(0)


if __name__ == "__main__":
    close = MultiprocessContext._close

    def announced(self, death_sig, timeout):
        print(f"waits {timeout} s")
        close(self, death_sig, timeout)

    MultiprocessContext._close = announced
    with pytest.raises(SignalException):
        run_ranks(interrupt, None, Path(sys.argv[1]), Nodes(1, 1, None), slow_timeout_s=123)
