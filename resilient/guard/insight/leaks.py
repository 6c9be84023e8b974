"""Names memory that grows from step to step. Steady growth only starts a count of what is alive."""

from __future__ import annotations

import gc
import os
import re
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import psutil
import torch

from resilient.guard.diagnosis.origin.record import is_users_file
from resilient.guard.insight.graph import Finding
from resilient.guard.state.snapshots import host_memory
from resilient.guard.torch_internals.names import next_sequence_number, sequence_number_of

CLOSELY, USUALLY, SLOWLY = 10, 50, 500  # updates between two readings: while memory grows, or not; for a slow leak
READINGS = 4
MB = 2**20
STIRRING, NOTICEABLE, LARGE = MB // 4, 12 * MB, 256 * MB
MOST_NODES = 200_000
ON_PURPOSE = re.compile("buffer|replay|memory|cache|queue|bank", re.IGNORECASE)  # names of what fills up, and stops


class Usage(NamedTuple):
    used: int
    room: Callable[[], int]


_process = cache(psutil.Process)  # it takes longer to make than to read


def usage(device: torch.device) -> dict[str, Usage]:
    """By the name of the memory. Nothing waits for the device."""
    resident = _process(os.getpid()).memory_info().rss
    found = {"Host": Usage(resident, lambda: min(host_memory() - resident, psutil.virtual_memory().available))}
    module: Any = torch.get_device_module(device)
    if device.type != "cpu" and hasattr(module, "memory_allocated") and hasattr(module, "mem_get_info"):
        allocated = module.memory_allocated(device)
        found["Device"] = Usage(allocated, lambda: module.mem_get_info(device)[1] - allocated)
    return found


class Census(NamedTuple):
    step: int
    nodes: int  # of autograd's graphs
    next_node: int  # the number that autograd gives its next one
    forms: Counter[tuple[torch.dtype, torch.Size]]  # of the tensors outside those


class Growth:
    """Owns the last readings of one memory, and where its present run of growth began."""

    def __init__(self) -> None:
        self._readings: deque[tuple[int, int]] = deque(maxlen=READINGS)
        self.total = self.per_step = 0.0
        self.census: Census | None = None
        self.counted_at = 0.0  # the total at which a count last found nothing

    def is_steady(self, step: int, used: int) -> bool:
        readings = self._readings
        readings.append((step, used))
        rises = [(later[1] - earlier[1]) / (later[0] - earlier[0]) for earlier, later in pairwise(readings)]
        if len(readings) < READINGS or min(rises) <= 0.2 * max(rises):
            self.total, self.census = self.total * (used > readings[0][1]), None
            return False
        self.total = max(self.total + used - readings[-2][1], used - readings[0][1])
        self.per_step = (used - readings[0][1]) / (step - readings[0][0])
        return self.total > NOTICEABLE


class Leaks:
    """Owns this rank's readings."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_named = device, False
        self.every = CLOSELY
        self._used: dict[str, int] = {}  # at the last reading
        self._growth: dict[tuple[str, int], Growth] = {}

    def check(self, updates: int) -> Iterator[Finding]:
        """Call it when the count of updates is a multiple of `every`."""
        readings = {} if self._is_named else usage(self._device)
        grows = any(own.used > self._used.get(name, 0) + STIRRING for name, own in readings.items())
        self.every, self._used = CLOSELY if grows else USUALLY, {name: own.used for name, own in readings.items()}
        for name, (used, room) in readings.items():
            for every in (CLOSELY, SLOWLY):
                growth = self._growth.setdefault((name, every), Growth())
                if updates % every or not growth.is_steady(updates, used):
                    continue
                if cause := self._cause(growth, updates, room()):
                    self._is_named, pace = True, growth.per_step
                    outlook = f"At that pace it is full in about {max(0, room()) / pace:,.0f} steps."
                    yield Finding("leak", f"{name} memory grows by {pace / MB:.2g} MB a step. {cause} {outlook}")
                    return

    def _cause(self, growth: Growth, step: int, room: int) -> str | None:
        """A count takes a tenth of a second, so after one in vain the growth must double."""
        is_urgent = growth.total > room
        if growth.total < 2 * growth.counted_at and not is_urgent:
            return None
        tensors = [own for own in gc.get_objects() if type(own) is torch.Tensor and not own.is_nested]
        nodes = len(_nodes_behind([own.grad_fn for own in tensors]))
        forms = Counter((own.dtype, own.shape) for own in tensors if own.grad_fn is None)
        before, growth.census = growth.census, Census(step, nodes, next_sequence_number(), forms)
        if before is None:
            return None
        growth.census, growth.counted_at, steps = None, growth.total, step - before.step
        if nodes - before.nodes >= steps:
            holder = _holder(_middle(_ends_of_graphs(tensors, before.next_node)), tensors)
            return (
                f"The graphs of earlier steps are kept alive{f' by `{holder}`' if holder else ''}, as by a running "
                "total or a list of outputs. Call detach() or item() on what you keep."
            )
        more = {form: count * form[1].numel() * form[0].itemsize for form, count in (forms - before.forms).items()}
        if sum(more.values()) > steps * growth.per_step / 4 and (growth.total > LARGE or is_urgent):
            dtype, shape = max(more, key=more.__getitem__)
            holder = _holder(_middle([own for own in tensors if (own.dtype, own.shape) == (dtype, shape)]), tensors)
            if is_urgent or not ON_PURPOSE.search(holder or ""):
                return (
                    f"Tensors such as one of shape {tuple(shape)} pile up{f' in `{holder}`' if holder else ''}. Keep "
                    "numbers in their place, or clear them."
                )
        return "No tensor explains that; look for a list or a cache that is never cleared." if is_urgent else None


def _nodes_behind(waiting: list[Any]) -> set[Any]:
    seen: set[Any] = set()
    while waiting and len(seen) < MOST_NODES:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _ends_of_graphs(tensors: list[torch.Tensor], since: int) -> list[torch.Tensor]:
    """Of those made `since`. The other tensors of a graph are held by autograd, and by no variable."""
    new = [(own, own.grad_fn) for own in tensors if own.grad_fn and sequence_number_of(own.grad_fn) >= since]
    inner = _nodes_behind([following for _, node in new for following, _ in node.next_functions])
    return [own for own, node in new if node not in inner] or tensors


def _middle(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[len(tensors) // 2]


def _holder(value: Any, ours: object) -> str | None:
    """The name of the variable, attribute or key that holds it, or that holds its container."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users_file(frame.f_code.co_filename)]
    variables = [frame.f_locals for frame in frames]
    holders: list[Any] = []
    for _ in range(3):
        holders = [own for own in gc.get_referrers(value) if own is not ours and own is not holders]
        attributes = [vars(own) for own in holders if hasattr(type(own), "__weakref__") and hasattr(own, "__dict__")]
        for names in (*variables, *attributes, *(own for own in holders if type(own) is dict)):
            if name := next((key for key, own in list(names.items()) if own is value and isinstance(key, str)), None):
                return name
        if (value := next((own for own in holders if isinstance(own, (list, tuple, deque))), None)) is None:
            break
    return None
