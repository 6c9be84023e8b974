"""Keeps a batch, or an object's state, as it was before the user's code could change it in place.

A little is cheaper to copy than to watch, so it is always copied. More is copied once it has been seen to change.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from resilient.common.nests import PLAIN, copy_of_array, same, with_arrays
from resilient.guard.torch_internals.names import (
    tensor_version,
)

FEW_ARRAYS, FEW_BYTES = 16, 2**22  # that are always copied
FIRST_LOOKS, FIRST_BYTES = 3, 2**28  # until a function has been seen this often, so much is copied
LOOK_EVERY = 50  # later, only so often are values compared, which waits for the device
SPOT_CHECKS = 1024  # entries of a large array


def version_of(array: Any) -> int:
    """It rises with each change in place, but for those through `.data` or NumPy."""
    return 0 if isinstance(array, np.ndarray) or array.is_inference() else tensor_version(array)


def _some_entries(array: Any) -> Any:
    along_each_axis = math.ceil(SPOT_CHECKS ** (1 / max(array.ndim, 1)))
    return array[tuple(slice(None, None, max(1, length // along_each_axis)) for length in array.shape)]


def copy_if_simple(batch: Any) -> Any:
    """Of the usual batch: one dict, list or tuple of a few small tensors and lists of text. None for any other."""
    kind, size, copies = type(batch), 0, []
    members = batch.values() if kind is dict else batch if kind is list or kind is tuple else ()
    if not 0 < len(members) == len(set(map(id, members))) <= FEW_ARRAYS:
        return None
    for own in members:
        if type(own) is torch.Tensor and own.layout is torch.strided and not own.requires_grad:
            size += own.nbytes
        elif type(own) not in (list, tuple) or not PLAIN.issuperset(map(type, own)):
            return None
    if size > FEW_BYTES:
        return None
    for own in members:
        copies.append(own.clone() if type(own) is torch.Tensor else own[:])
    return dict(zip(batch, copies)) if kind is dict else kind(copies)


class Original:
    """Owns `value`, which is a copy of a nest. The arrays for which there was no room are shared, and watched."""

    def __init__(self, live: Any, room: float = 0) -> None:
        """`room` is in bytes, beyond the little that is always copied."""
        self._live, self._room, self._arrays, self._bytes = live, room, 0, 0
        self._versions: list[tuple[Any, int]] = []
        self._entries: list[tuple[Any, Any]] = []
        self._changed = self.is_large = False
        self.on_change: Callable[[], object] = bool
        self.value = with_arrays(live, self._keep, {})

    def _keep(self, array: Any) -> Any:
        is_dense = isinstance(array, np.ndarray) or (array.layout is torch.strided and not array.is_nested)
        size = array.nbytes if is_dense else 0
        if self._arrays < FEW_ARRAYS and self._bytes + size <= FEW_BYTES:
            self._arrays, self._bytes = self._arrays + 1, self._bytes + size
            return copy_of_array(array)
        self.is_large = True
        if size < self._room:
            self._room -= size
            return copy_of_array(array)
        self._versions.append((array, version_of(array)))
        if size > FEW_BYTES // FEW_ARRAYS:
            self._entries.append((array, copy_of_array(_some_entries(array))))
        return array

    def has_changed(self, compare: bool = True) -> bool:
        """Of the live nest. Without `compare`, as far as that shows without reading an array."""
        if self._changed:
            return True
        self._changed = any(version_of(array) != version for array, version in self._versions)
        if compare and not self._changed:
            entries_hold = all(same(_some_entries(array), entries) for array, entries in self._entries)
            self._changed = not (entries_hold and same(self._live, self.value))
        if self._changed:
            self._live = None  # which frees it
            self.on_change()
        return self._changed

    def is_spoilt(self, compare: bool = True) -> bool:
        """Code that changes any of the nest may have changed the arrays that `value` shares with it."""
        return bool(self._versions) and self.has_changed(compare)

    def share_again(self) -> None:
        """Frees the large copies of a nest that has not changed."""
        on_change = self.on_change
        Original.__init__(self, self._live)
        self.on_change = on_change


class Keeper:
    """Owns what is known of the functions that are given large nests: which of them change those in place."""

    def __init__(self) -> None:
        self._looks: Counter[object] = Counter()
        self._changing: set[object] = set()

    def keep(self, live: Any, user: object) -> Original:
        """`user` stands for the function that is about to get `live`."""
        if user in self._changing:
            return Original(live, math.inf)
        original = Original(live, FIRST_BYTES if self._looks.get(user, 0) < FIRST_LOOKS else 0)
        if original.is_large:
            original.on_change = partial(self._changing.add, user)
        return original

    def learn(self, original: Original, user: object) -> None:
        """Once that function has run to its end."""
        if not original.is_large or user in self._changing:
            return
        looks = self._looks[user]
        self._looks[user] += 1
        is_first = looks < FIRST_LOOKS
        if not original.has_changed(compare=is_first or looks % LOOK_EVERY == 0) and is_first:
            original.share_again()
