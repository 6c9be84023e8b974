"""Starts the ranks through torch's elastic agent, which also restarts them."""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import xxhash
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from resilient.common import run_folder
from resilient.supervision import forkserver
from resilient.supervision.exit_notes import AgentMemory, final_code
from resilient.supervision.nodes import Nodes, meeting
from resilient.supervision.rendezvous import Launcher, host_store

T = TypeVar("T")
log = logging.getLogger("resilient")
TORCH_LOGGERS = ("torch.distributed.elastic", "torch.multiprocessing.spawn", "torch.distributed.launcher.api")
AGENT_RESTARTS = 1000  # a backstop: the ranks keep the real budget, which progress refills


def run_ranks(
    main: Callable[[T, Launcher], int], job: T, folder: Path, nodes: Nodes, slow_timeout_s: float,
    memory_files: Sequence[Sequence[int]] = (),
) -> int:  # fmt: skip
    """Call `main` in each rank until all return, and give the exit code.

    Raises SignalException if a signal has ended the ranks before they could save, and NodesLost.
    """
    one_node = nodes.number == 1
    elastic = [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic.")]
    for name in (*TORCH_LOGGERS, *elastic):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # the ranks explain failures better
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # a fresh store for each group, with no stale keys
    save_s = int(os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(int(slow_timeout_s))))
    forkserver.start()
    handlers = {number: signal.getsignal(number) for number in forkserver.STOP_SIGNALS}
    config = LaunchConfig(
        min_nodes=nodes.number,
        max_nodes=nodes.number,
        nproc_per_node=nodes.ranks_each,
        run_id=xxhash.xxh3_64_hexdigest(folder.name.encode()),
        rdzv_backend="static",  # `meeting` changes that for several nodes
        rdzv_endpoint="127.0.0.1:0",
        rdzv_configs={"rank": 0},
        max_restarts=AGENT_RESTARTS,
        monitor_interval=0.05,
        start_method="forkserver",
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),  # or each restart would need room for a folder
        signals_to_handle=",".join(
            n.name for n, old in handlers.items() if (n, old) != (signal.SIGHUP, signal.SIG_IGN)
        ),
    )
    store = host_store()
    held = run_folder.lock(folder, "job") if one_node else None
    try:
        others = nullcontext() if one_node else meeting(config, nodes, store, slow_timeout_s)
        with _time_to_save(save_s), others:
            launcher = Launcher(os.getpid(), store.port, one_node, memory_files)
            return max(elastic_launch(config, main)(job, launcher).values())
    except SignalException as interrupt:  # the ranks' exit codes are lost, but their notes say whether they saved
        notes = [AgentMemory(store, slot).get("note") for slot in range(nodes.ranks_each)]
        if any(note.get("why") == "regrouped" for note in notes):
            return 128 + interrupt.sigval
        if (code := final_code(notes)) is None:
            raise
        return code
    except (ChildFailedError, RendezvousError) as error:
        log.error("error: the ranks could not be kept running: %s", str(error).strip() or type(error).__name__)
        return 1
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            held.close()


@contextmanager
def _time_to_save(seconds: int) -> Iterator[None]:
    """torch 2.11's agent has no shutdown timeout. After a signal it closes its ranks with the default of 30 s."""
    close = PContext.close

    def patiently(self: PContext, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        close(self, death_sig, seconds if isinstance(sys.exc_info()[1], SignalException) else timeout)

    if not hasattr(LaunchConfig, "shutdown_timeout"):
        PContext.close = patiently  # type: ignore[method-assign]
    try:
        yield
    finally:
        PContext.close = close  # type: ignore[method-assign]
