"""The ways in which a batch might hold its samples. `diagnosis/sample_axis.py` tests which is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from resilient.common.pytree import map_leaves

ITEMS = -1  # in place of an axis: a list with an item for each sample
Array = (torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class Layout:
    """The axis along which the samples run, for each path in a batch. All other values are shared by the samples."""

    axes: Mapping[str, int]

    def _visit(self, batch: Any, per_sample: Callable[[Any, int], Any], shared: Callable[[Any, str], Any]) -> Any:
        def change(node: Any, path: str) -> Any:
            return per_sample(node, self.axes[path]) if path in self.axes else shared(node, path)

        return map_leaves(change, batch, whole=lambda _, path: path in self.axes)

    def size(self, batch: Any) -> int | None:
        """The number of samples; None if the batch does not have this layout."""
        lengths: list[int | None] = []

        def measure(node: Any, axis: int) -> Any:
            if axis == ITEMS:
                lengths.append(len(node) if _is_list(node) else None)
            else:
                lengths.append(node.shape[axis] if isinstance(node, Array) and node.ndim > axis else None)
            return node

        self._visit(batch, measure, lambda node, _: node)
        return lengths[0] if len(lengths) == len(self.axes) and len(set(lengths)) == 1 else None

    def take(self, batch: Any, positions: Sequence[int]) -> Any:
        def select(node: Any, axis: int) -> Any:
            if axis == ITEMS:
                return type(node)(node[position] for position in positions)
            return node[list(positions)] if axis == 0 else node[:, list(positions)]

        return self._visit(batch, select, lambda node, _: node)

    def shared_data(self, batch: Any) -> dict[str, Any]:
        """Shared arrays that might describe the samples all the same, such as offsets or a label for each group.

        A scalar, an array that is broadcast over the samples, and a square mask do not.
        """
        found = {}

        def note(node: Any, path: str) -> Any:
            if isinstance(node, Array) and node.ndim and node.shape[0] > 1 and node.shape != (node.shape[0],) * 2:
                found[path] = node
            return node

        self._visit(batch, lambda node, _: node, note)
        return found


def possible_layouts(batch: Any, size: int | None = None) -> list[Layout]:
    """The likeliest first. `size` is the number of samples, if it is known."""
    sizes: Counter[int] = Counter()

    def count(node: Any, _: str) -> bool:
        sizes.update(node.shape[:2] if isinstance(node, Array) else [len(node)] if _is_list(node) else [])
        return False

    map_leaves(lambda leaf, path: count(leaf, path) or leaf, batch, whole=count)
    ranked: list[tuple[tuple[bool, int], Layout]] = []
    for length in [size] if size else [length for length, _ in sizes.most_common() if length]:
        ways = [(_is_ragged, (0,)), (_is_list, (0,)), (_is_ragged, (1, 0))]
        for rank, (is_samples, axes) in enumerate(ways):
            layout = _layout(batch, length, is_samples, axes)
            unexplained = bool(layout.shared_data(batch))
            # The second axis is tried only where it explains every array. Otherwise it is a graph's edges, say.
            if layout.axes and not (unexplained and 1 in layout.axes.values()):
                ranked.append(((unexplained, rank - _is_ragged(batch) * (ITEMS in layout.axes.values())), layout))
    layouts = [layout for _, layout in sorted(ranked, key=lambda pair: pair[0])]
    return [layout for position, layout in enumerate(layouts) if layout not in layouts[:position]]


def _layout(batch: Any, size: int, is_samples: Callable[[Any], bool], axes: tuple[int, ...]) -> Layout:
    found: dict[str, int] = {}

    def has_a_sample_an_item(node: Any, path: str) -> bool:
        plain = path and _is_list(node) and not any(isinstance(item, (*Array, Mapping, list, tuple)) for item in node)
        return bool(plain or is_samples(node)) and len(node) == size

    def note(node: Any, path: str) -> Any:
        if _is_list(node):
            found[path] = ITEMS
        elif isinstance(node, Array) and (fitting := [a for a in axes if node.shape[a : a + 1] == (size,)]):
            found[path] = fitting[0]
        return node

    map_leaves(note, batch, whole=has_a_sample_an_item)
    return Layout(found)


def guess_size(batch: Any) -> int:
    """The commonest length of axis 0. It is quick, and good enough to judge the size of a loss, but not to cut by."""
    if isinstance(batch, dict):
        size = _shared_length(batch.values())
    elif _is_ragged(batch):
        return len(batch)
    else:
        size = _shared_length(batch if isinstance(batch, (list, tuple)) else [batch])
    if size:
        return size  # the usual case, without a walk on every step
    lengths: list[int] = []

    def measure(leaf: Any, _: str) -> Any:
        if _is_ragged(leaf) or (isinstance(leaf, Array) and leaf.ndim):
            lengths.append(len(leaf))
        return leaf

    map_leaves(measure, batch, whole=lambda node, _: _is_ragged(node))
    return max(1, Counter(lengths).most_common(1)[0][0]) if lengths else 1


def _shared_length(members: Iterable[Any]) -> int | None:
    """Of axis 0, if all have one and agree on it."""
    length = None
    for member in members:
        shape = member.shape if isinstance(member, Array) else (len(member),) if _is_ragged(member) else ()
        if not shape or length not in (None, shape[0]):
            return None
        length = shape[0]
    return length


def _is_list(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(node, "_fields")


def _is_ragged(node: Any) -> bool:
    """A list that surely has an item for each sample: strings, records, or tensors that share no axis 0."""
    if not _is_list(node) or len(node) < 2:
        return False
    if all(isinstance(item, str) for item in node):
        return True
    if all(isinstance(item, dict) for item in node):
        return len(node) > 2 and all(item.keys() == node[0].keys() for item in node)
    if all(isinstance(item, torch.Tensor) and item.ndim for item in node):
        same_kind = len({(item.ndim, item.dtype) for item in node}) == 1
        return same_kind and len(node) > 3 and len({len(item) for item in node}) > 2
    return False
