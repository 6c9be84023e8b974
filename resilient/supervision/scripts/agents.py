"""What the agents of one group of ranks tell each other, through the store of their rendezvous."""

from __future__ import annotations

import json
from itertools import count
from typing import Any

import torch.distributed as dist

from resilient.supervision.scripts.process import wait_until


class Agents:
    """Owns the group's keys. Values are JSON, and a store that has gone raises DistError."""

    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        """A static rendezvous keeps its store, so this group is the first that has not been declared over."""
        self.index, self.size = index, size
        for number in count():
            self._store = dist.PrefixStore(f"resilient/group-{number}", store)
            if self._store.add(f"joined/{index}", 1) > 1:  # perhaps by a node in whose place this one has come
                self.decide("over", {})
            if self.decided("over") is None:
                break

    def put(self, name: str, value: Any) -> None:
        self._store.set(f"{name}/{self.index}", json.dumps(value))

    def have_all(self, name: str) -> bool:
        return self._store.check([f"{name}/{node}" for node in range(self.size)])

    def get_all(self, name: str) -> list[Any]:
        """With None for a node that has put nothing."""
        keys = [f"{name}/{node}" for node in range(self.size)]
        present = keys if self._store.check(keys) else [key for key in keys if self._store.check([key])]
        found = dict(zip(present, self._store.multi_get(present)))
        return [json.loads(found.get(key, "null")) for key in keys]

    def exchange(self, name: str, value: Any, seconds: float) -> list[Any]:
        self.put(name, value)
        wait_until(lambda: self.have_all(name), seconds)
        return self.get_all(name)

    def decide(self, name: str, value: Any) -> Any:
        """The value of the first node to give one."""
        return json.loads(self._store.compare_set(name, "", json.dumps(value)))

    def decided(self, name: str) -> Any:
        return json.loads(self._store.get(name)) if self._store.check([name]) else None
