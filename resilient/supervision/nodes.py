"""How the agents of several nodes meet, and meet anew when one is lost or comes.

torch's c10d rendezvous decides who belongs to the job. This adds how long to wait, and when to end the present ranks.
"""

from __future__ import annotations

import logging
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousInfo,
    RendezvousParameters,
    dynamic_rendezvous,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import create_backend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout
from torch.distributed.launcher.api import LaunchConfig

from resilient.guard.torch_internals import rendezvous_state
from resilient.supervision.exit_notes import AgentMemory

log = logging.getLogger("resilient")
BACKEND = "resilient"
HEARTBEAT_S, LOST_S = 5, 20  # a node that has been silent for so long is lost
LAST_CALL_S = 10  # for the others, once enough nodes have come
POLL_S = 0.25

rendezvous_handler_registry.register(BACKEND, lambda parameters: parameters.get("handler"))


class Nodes(NamedTuple):
    number: int
    ranks_each: int
    rendezvous: str | None  # the host and port at which several meet
    fewest: int | None = None  # to go on with; by default, all
    wait_s: float = 600.0  # for more, when fewer are left
    ranks_regroup: bool = False  # they save and leave when a node comes; otherwise the agent ends them


class NodesLost(Exception):
    """This node cannot go on. The message says why, in whole sentences."""

    def __init__(self, message: str, ranks: int) -> None:
        super().__init__(message)
        self.ranks = ranks  # of the group that has ended with it, or 0 if this node was not of that group


@contextmanager
def meeting(config: LaunchConfig, nodes: Nodes, own_store: dist.Store, start_s: float) -> Iterator[None]:
    """Within it, an agent with that `config` meets the others. At the start it waits for all, for `start_s`."""
    fewest, patience_s = nodes.fewest or nodes.number, max(math.ceil(start_s), 60)
    endpoint = str(nodes.rendezvous)
    parameters = RendezvousParameters("c10d", endpoint, config.run_id, fewest, nodes.number, read_timeout=patience_s)
    # torch reads the whole stack to label each log record. That is so slow that a node which is joining can lose
    # every race for the shared state to the others' heartbeats.
    dynamic_rendezvous.get_method_name = lambda depth=2: ""
    backend, store = create_backend(parameters)
    assert isinstance(store, dist.TCPStore)
    # A client that waits for a key can send no heartbeat, so the agent gets a connection of its own.
    for_the_agent = dist.TCPStore(store.host, store.port, timeout=timedelta(seconds=LOST_S))
    timeouts = _Timeouts(start_s, nodes.wait_s, lambda: rendezvous_state.last_seen(handler).number == 0)
    handler: Handler = Handler.from_backend(
        config.run_id,
        for_the_agent,
        backend,
        fewest,
        nodes.number,
        timeout=timeouts,
        keep_alive_interval=HEARTBEAT_S,
        keep_alive_max_attempt=LOST_S // HEARTBEAT_S,
    )
    rendezvous_state.check(handler)
    handler.nodes, handler.ranks = nodes, [AgentMemory(own_store, slot) for slot in range(nodes.ranks_each)]
    config.rdzv_backend, config.rdzv_configs = BACKEND, {"handler": handler}
    if fewest < nodes.number:  # or the agents exchange their numbers of ranks, and all fail if one is lost just then
        os.environ["TORCH_ELASTIC_WORKER_IDENTICAL"] = "1"
    try:
        with _watching_the_host(store):
            yield
    except (RendezvousError, dist.DistError) as error:
        raise handler.explain(error) from error


class _Timeouts(RendezvousTimeout):
    """The first round has no last call, so it is complete only with all nodes."""

    def __init__(self, start_s: float, wait_s: float, is_first_round: Callable[[], bool]) -> None:
        super().__init__()
        self._start_s, self._is_first_round = start_s, is_first_round
        self._wait_s = max(wait_s, 3 * LOST_S)  # the others may take so long to end their ranks
        self.has_met = False

    @property
    def join(self) -> timedelta:
        return timedelta(seconds=self._wait_s if self.has_met else self._start_s)

    @property
    def last_call(self) -> timedelta:
        return timedelta(days=365) if self._is_first_round() else timedelta(seconds=LAST_CALL_S)


class Handler(DynamicRendezvousHandler):
    """Owns what this node's ranks are told of their group: that it is `changing`, or `broken`."""

    nodes: Nodes
    ranks: list[AgentMemory]
    _round, _size = -1, 0  # of the last group that this node was in
    _told: str | None = None

    def get_backend(self) -> str:
        return BACKEND

    def next_rendezvous(self) -> RendezvousInfo:
        self._tell(None)
        notice = threading.Timer(LOST_S + 2 * LAST_CALL_S, self._say_that_it_waits)
        notice.start()
        try:
            while True:
                with suppress(dist.DistError):  # the first node was lost before it could give its address
                    info = super().next_rendezvous()
                    break
        finally:
            notice.cancel()
        self._round, self._size = rendezvous_state.last_seen(self).number, info.world_size
        assert isinstance(self.settings.timeout, _Timeouts)
        self.settings.timeout.has_met = True
        return info

    def num_nodes_waiting(self) -> int:
        """The agent asks while its ranks run, and restarts them unless the answer is 0."""
        try:
            waiting = super().num_nodes_waiting()
        except RendezvousError:
            self._tell("broken")
            raise
        now = rendezvous_state.last_seen(self)
        is_over = now.number != self._round
        if now.members and (is_over or now.members < self._size):
            self._tell("broken")
            return 1
        if waiting or is_over:  # a round that is over with nobody left has been suspended as a whole
            self._tell("changing")
            return int(not self.nodes.ranks_regroup)
        return 0

    def shutdown(self) -> bool:
        """A node that gives up waiting to be let in must not close the rendezvous on the others."""
        return False if self._is_outside() else super().shutdown()

    def _is_outside(self) -> bool:
        now = rendezvous_state.last_seen(self)
        return not self._size or (now.complete and now.number != self._round)

    def _tell(self, news: str | None) -> None:
        if news != self._told:
            self._told = news
            for rank in self.ranks:
                rank.set("group is", {news: True} if news else {})

    def _needed(self) -> str:
        is_first = rendezvous_state.last_seen(self).number == 0 and not self._size
        needed = self.nodes.number if is_first else self.settings.min_nodes
        return f"{needed} nodes that the job needs to {'start' if is_first else 'go on'}"

    def _say_that_it_waits(self) -> None:
        if not (now := rendezvous_state.last_seen(self)).complete:
            limit_s = self.settings.timeout.join.total_seconds()
            log.warning("Waiting up to %.0f s for the %s. So far there are %d.", limit_s, self._needed(), now.members)

    def explain(self, error: Exception) -> NodesLost:
        now, ranks = rendezvous_state.last_seen(self), 0 if self._is_outside() else self._size * self.nodes.ranks_each
        gone = f"The host of the rendezvous, {self.nodes.rendezvous}, has gone, and the nodes cannot meet without it."
        if not now.complete:
            key = "recovery.outage_timeout_s" if self._size else "recovery.slow_timeout_s"
            why = gone if isinstance(error, RendezvousConnectionError) else f"The wait for them has ended ({key})."
            return NodesLost(f"There were fewer than the {self._needed()}. {why}", ranks)
        if isinstance(error, RendezvousConnectionError):
            return NodesLost(gone, ranks)
        return NodesLost(f"The nodes could not meet ({str(error).strip() or type(error).__name__}).", ranks)


@contextmanager
def _watching_the_host(store: dist.TCPStore) -> Iterator[None]:
    """A host that has lost power sends no reset, and a store's client would wait for its answer for ever."""
    done = threading.Event()

    def ask() -> None:
        with suppress(RuntimeError):  # the agent meets the same error
            store.check([BACKEND])

    def watch() -> None:
        while not done.wait(1):
            (question := threading.Thread(target=ask, daemon=True)).start()
            for _ in range(round(LOST_S / POLL_S)):  # polls are counted, so that a suspended job has lost nothing
                question.join(POLL_S)
            if question.is_alive():
                _cut_connections(store.port)
                question.join(LOST_S)
                return

    (watcher := threading.Thread(target=watch, name="rendezvous host", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _cut_connections(port: int) -> None:
    """This process's own, to that port. Whoever waits on one then gets an error."""
    for path in filter(Path.is_socket, list(Path("/dev/fd").iterdir())):
        with suppress(OSError), socket.socket(fileno=os.dup(int(path.name))) as own:
            if own.family in (socket.AF_INET, socket.AF_INET6) and own.getpeername()[1] == port:
                own.shutdown(socket.SHUT_RDWR)
