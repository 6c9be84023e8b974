"""A few entries of each weight, as they were before and after each of the last steps."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import torch

ENTRIES = 127  # of each tensor; a prime, so that the stride seldom keeps to one column
STEPS = 64
COPIED_WHOLE = 2**14  # entries of the smallest tensors; a copy of all is quicker than picking some


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0


def some_entries(tensor: torch.Tensor) -> torch.Tensor:
    """A view of entries from all over its memory. Neighbours are quicker to copy, but would miss a few pruned rows."""
    span = _span(tensor)
    return tensor.detach().as_strided((min(span, ENTRIES),), (max(1, span // ENTRIES),), tensor.storage_offset())


class Ring:
    """Owns the rows into which one `cat` copies the views of one kind: two for each step."""

    def __init__(self, views: list[torch.Tensor], columns: torch.Tensor) -> None:
        """`columns` are those of a row that are read."""
        kind = reduce(torch.promote_types, (own.dtype for own in views))
        self.views, self._columns = views, columns.to(views[0].device)
        self._table = views[0].new_empty((2 * STEPS, sum(map(len, views))), dtype=kind)
        self.rows = self._table.unbind()

    def read(self) -> torch.Tensor:
        return self._table if len(self._columns) == self._table.shape[1] else self._table.index_select(1, self._columns)


class WeightSamples:
    """Owns the entries. A step only copies them, and nothing waits for the device until they are read."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.counts: list[int] = []  # of each one's entries
        self._addresses: list[int] = []
        self._layout: object = None
        self._rings: list[Ring] = []
        self._steps = 0
        self._last_rows = [0] * STEPS  # of each step; with no update, the row from before it

    def forget(self) -> None:
        self._steps = 0

    def before_step(self, tensors: Mapping[str, torch.Tensor]) -> None:
        addresses = list(map(torch.Tensor.data_ptr, tensors.values()))
        if addresses != self._addresses:  # as after `p.data = ...`
            self._addresses = addresses
            self._follow(tensors)
        step = self._steps % STEPS
        self._last_rows[step] = row = 2 * step
        self._steps += 1
        for ring in self._rings:
            torch.cat(ring.views, out=ring.rows[row])

    def after_update(self) -> None:
        if self._steps:
            step = (self._steps - 1) % STEPS
            self._last_rows[step] = row = 2 * step + 1
            for ring in self._rings:
                torch.cat(ring.views, out=ring.rows[row])

    def is_unchanged_between_steps(self) -> bool:
        before, after = self._rows(STEPS)
        return all(torch.equal(table[before[1:]], table[after[:-1]]) for table in map(Ring.read, self._rings))

    def last(self, count: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Before and after so many steps, of shape (steps, entries), on the host. None if there are none."""
        if not (self._steps and self._rings):
            return None
        table = torch.cat([own.read().cpu() for own in self._rings], 1)
        before, after = (table[rows] for rows in self._rows(count))
        return (before.abs(), after.abs()) if before.is_complex() else (before.double(), after.double())

    def _rows(self, count: int) -> tuple[list[int], list[int]]:
        steps = [step % STEPS for step in range(max(0, self._steps - count), self._steps)]
        return [2 * step for step in steps], [self._last_rows[step] for step in steps]

    def _follow(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """`cat` is several times as slow for all its inputs if one of them is strided, so those have their own ring."""
        entries = {name: some_entries(own) for name, own in tensors.items() if own.element_size() > 1}
        groups: dict[tuple[torch.device, bool], dict[str, torch.Tensor]] = {}
        room = COPIED_WHOLE
        for name in sorted(entries, key=lambda name: _span(tensors[name])):
            view, span = entries[name], _span(tensors[name])
            if not view.is_contiguous() and (room := room - span) >= 0:
                view = view.as_strided((span,), (1,), view.storage_offset())
            groups.setdefault((view.device, view.is_contiguous()), {})[name] = view
        layout = [[(name, len(own), own.dtype, own.device) for name, own in group.items()] for group in groups.values()]
        if layout == self._layout:
            for ring, group in zip(self._rings, groups.values()):
                ring.views = list(group.values())
            return
        self._layout, self._steps = layout, 0
        self._rings = [Ring(list(group.values()), _columns(group, entries)) for group in groups.values()]
        self.names = [name for group in groups.values() for name in group]
        self.counts = [len(entries[name]) for name in self.names]


def _columns(views: Mapping[str, torch.Tensor], entries: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Where the `entries` lie among the joined `views`."""
    columns: list[int] = []
    start = 0
    for name, view in views.items():
        stride = 1 if len(view) == len(entries[name]) else entries[name].stride(0)
        columns += range(start, start + stride * len(entries[name]), stride)
        start += len(view)
    return torch.tensor(columns, dtype=torch.long)
