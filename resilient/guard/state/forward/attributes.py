"""What modules hold in Python attributes: counters, lists, plain tensors, and objects of the user's own classes."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from resilient.common.nests import DEEPEST, PLAIN
from resilient.guard.diagnosis.origin.record import is_users_file
from resilient.guard.torch_internals.names import (
    buffers_of,
)

TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
SHORT, LONGEST = 256, 2**18  # items; a longer container is not searched, and one beyond the second is data
ABSENT, WHOLE = object(), object()
Home = tuple[dict[str, Any], str]  # of an attribute or a buffer: the dict that holds it, and its key


class Change(NamedTuple):
    """A value for a key of a dict, or the `WHOLE` content for another container."""

    container: Any
    key: Any
    value: Any

    def make(self) -> Change:
        """Returns the change that takes it back."""
        container, key, value = self
        if key is WHOLE:
            before = list(container)
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(value)
            return Change(container, key, before)
        before = container.get(key, ABSENT)
        if value is ABSENT:
            container.pop(key, None)
        else:
            container[key] = value
        return Change(container, key, before)


def _is_users_object(value: Any) -> bool:
    """A library's object, such as a trainer or a logger, is no state of the loss."""
    if isinstance(value, (nn.Module, type)) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if isinstance(value, SimpleNamespace):
        return True
    name = type(value).__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(file) if file else name.partition(".")[0] not in sys.stdlib_module_names


def _identical(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _end_of(container: Any) -> tuple[int, int]:
    return len(container), id(container[-1]) if isinstance(container, (list, deque)) and container else 0


def _content_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


class Holdings:
    """Owns a shallow copy of each container that one module held at one moment, and lists the tensors in them."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tensors: list[torch.Tensor] = []  # a NumPy array is one that shares its memory
        self.views: list[Iterable[Any]] = []  # of all that the short containers in its attributes hold
        self.long: list[tuple[Any, tuple[int, int]]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._homes: dict[int, Home] = {}  # the attribute in which each tensor and container was found
        holders = [own for own in (vars(module), buffers_of(module)) if isinstance(own, dict)]  # TorchScript's is none
        self._copies |= {id(holder): (holder, dict(holder)) for holder in holders}
        places = [(holder, key) for holder in holders for key in holder.keys() - TORCHS_OWN]
        for holder, key in places:
            self._search(holder[key], (holder, key), 2 * DEEPEST)
        self.holders, self.places = holders, places
        self._sight = Sight([self])

    def _search(self, value: Any, home: Home, depth: int) -> None:
        if type(value) in PLAIN or id(value) in self._copies:
            return
        if isinstance(value, np.ndarray) and value.flags.writeable:
            with suppress(TypeError, ValueError):
                value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self._homes[id(value)] = home
        elif depth and isinstance(value, (dict, list, deque, set, tuple)) and len(value) <= LONGEST:
            self._search_container(value, home, depth)
        elif depth and _is_users_object(value):
            self._search(vars(value), home, depth - 1)

    def _search_container(self, container: Any, home: Home, depth: int) -> None:
        if not isinstance(container, tuple):
            self._copies[id(container)] = container, _content_of(container)
            self._homes[id(container)] = home
        if len(container) > SHORT:
            self.long.append((container, _end_of(container)))
            return
        self.views += [container, container.values()] if isinstance(container, dict) else [container]
        for item in list(container.values() if isinstance(container, dict) else container):
            self._search(item, home, depth - 1)

    def moved_attributes(self, later: Holdings, changed_tensors: set[int]) -> Iterator[Home]:
        """Those that are other in `later`, or hold one of the tensors with these ids."""
        for change in self.way_back_from(later) if later is not self else ():
            yield self._homes.get(id(change.container), (change.container, change.key))
        yield from (self._homes[number] for number in changed_tensors & self._homes.keys())

    def is_current(self) -> bool:
        return self._sight.holds()

    def way_back_from(self, later: Holdings) -> Iterator[Change]:
        for number, (container, before) in self._copies.items():
            after = later._copies[number][1] if number in later._copies else _content_of(container)
            if not isinstance(before, dict):
                yield from [] if _identical(before, after) else [Change(container, WHOLE, before)]
                continue
            for key in before | after:
                if (value := before.get(key, ABSENT)) is not after.get(key, ABSENT):
                    yield Change(container, key, value)


class Sight:
    """Owns the objects that some modules held when it was made, in lists that are quick to compare."""

    def __init__(self, holdings: list[Holdings]) -> None:
        self._holders = [holder for own in holdings for holder in own.holders]
        self._lengths = list(map(len, self._holders))
        places = [place for own in holdings for place in own.places]
        self._dicts, self._keys = [holder for holder, _ in places], [key for _, key in places]
        self._values = list(map(dict.get, self._dicts, self._keys))
        self._views = [view for own in holdings for view in own.views]
        self._members = list(chain.from_iterable(self._views))
        self._long = [container for own in holdings for container in own.long]

    def holds(self) -> bool:
        return (
            list(map(len, self._holders)) == self._lengths
            and all(map(is_, map(dict.get, self._dicts, self._keys, repeat(ABSENT)), self._values))
            and (not self._views or _identical(list(chain.from_iterable(self._views)), self._members))
            and (not self._long or all(_end_of(own) == end for own, end in self._long))
        )


class Attributes:
    """Owns the holdings of all modules as they were last seen. As a rule, one pass over them shows that they hold."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._holdings = list(map(Holdings, modules))
        self._sight: Sight | None = None  # of all, once they have been found unchanged

    def now(self) -> list[Holdings]:
        """The same list for as long as nothing changes, and the same item for a module that has not."""
        if self._sight and self._sight.holds():
            return self._holdings
        holdings = [own if own.is_current() else Holdings(own.module) for own in self._holdings]
        if _identical(holdings, self._holdings):
            self._sight = Sight(holdings)
        else:
            self._holdings, self._sight = holdings, None
        return self._holdings


def hold_the_same_tensors(a: list[Holdings], b: list[Holdings]) -> bool:
    return all(old is new or _identical(old.tensors, new.tensors) for old, new in zip(a, b))


def way_back(before: list[Holdings], after: list[Holdings]) -> list[Change]:
    return [change for old, new in zip(before, after) if old is not new for change in old.way_back_from(new)]
