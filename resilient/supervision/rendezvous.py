"""Where the ranks of a group meet: a TCP store, which works with no disk and before the backend has connected."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from resilient.supervision.exit_notes import AgentMemory
from resilient.supervision.memory_files import open_those_of

LOOPBACK = "127.0.0.1"
AGENT_TIMEOUT = timedelta(seconds=30)


class Launcher(NamedTuple):
    """Our own agent, as its ranks see it."""

    pid: int
    port: int  # of its store
    one_node: bool
    memory_files: Sequence[Sequence[int]] = ()  # its descriptors, by local rank

    def open_memory_files(self) -> list[int]:
        """This rank's."""
        return open_those_of(self.pid, self.memory_files[int(os.environ["LOCAL_RANK"])]) if self.memory_files else []

    @property
    def name(self) -> str:
        """It tells the launchers of a job apart, also one that has taken another's place on the same machine."""
        return f"{socket.gethostname()}/{self.pid}/{self.port}"


def host_store() -> dist.TCPStore:
    """The store of our own agent, which only this machine can reach."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def agent_memory(launcher: Launcher | None) -> AgentMemory:
    """On a connection of its own, so that the hang watch can write while the main thread waits in a store."""
    if launcher:  # each node has a store, and may get other ranks after a restart
        host, port, slot = LOOPBACK, launcher.port, int(os.environ["LOCAL_RANK"])
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port, slot = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), int(os.environ["RANK"])
    else:
        return AgentMemory(None, 0)
    try:
        return AgentMemory(dist.TCPStore(host, port, timeout=AGENT_TIMEOUT), slot)
    except RuntimeError:
        return AgentMemory(None, 0)


class Rendezvous:
    """Owns this group's keys in the store. Every method is collective, and carries JSON values."""

    def __init__(self, rank: int, size: int, launcher: Launcher | None, timeout: timedelta) -> None:
        self.rank, self.size, self._calls = rank, size, 0
        store: dist.Store
        if size == 1:
            store = dist.HashStore()
        elif launcher and launcher.one_node:
            store = dist.TCPStore(LOOPBACK, launcher.port, timeout=timeout)
        else:
            store = next(dist.rendezvous("env://", timeout=timeout))[0]
        self.store = dist.PrefixStore(f"resilient/group-{self._agree_on_number(store)}", store)

    def _agree_on_number(self, store: dist.Store) -> int:
        """An agent's store still holds the keys of earlier groups, and the nodes' restart counts can differ.

        So the first rank draws a new number. Each other rank takes a ticket, and is told the number under that key.
        """
        if self.rank > 0:
            ticket = store.add("resilient/tickets", 1)
            number = int(store.get(f"resilient/ticket-{ticket}"))
            store.add(f"resilient/joined-{number}", 1)
            return number
        number = store.add("resilient/groups", 1)
        answered = max(0, store.add("resilient/tickets", 0) - self.size)
        while store.add(f"resilient/joined-{number}", 0) < self.size - 1:
            taken = store.add("resilient/tickets", 0)
            for ticket in range(answered + 1, taken + 1):
                store.set(f"resilient/ticket-{ticket}", str(number))
            answered = taken
            time.sleep(0.01)
        return number

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value, on the first. The others do not wait, and get an empty list."""
        self._calls += 1
        self.store.set(f"call-{self._calls}/{self.rank}", json.dumps(value))
        senders = range(self.size if self.rank == 0 else 0)
        return [json.loads(self.store.get(f"call-{self._calls}/{rank}")) for rank in senders]

    def share(self, value: Any) -> Any:
        """The first rank's value. That rank may host the store, so it waits until all have read it."""
        self._calls += 1
        if self.rank == 0:
            self.store.set(f"call-{self._calls}", json.dumps(value))
        value = json.loads(self.store.get(f"call-{self._calls}"))
        self.collect(None)
        return value
