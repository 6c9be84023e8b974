"""Splits a nest of values into named tensors and a skeleton, and spells a skeleton as JSON."""

from __future__ import annotations

import copy
import dataclasses
import math
import re
import sys
from collections import Counter, UserDict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

PLAIN = (str, int, float, bool, type(None))


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a tensor stood."""

    name: str


LEAVES = (*PLAIN, torch.Tensor, Slot)


def map_leaves(change: Callable[[Any, str], Any], value: Any, path: str = "", whole: Any = None) -> Any:
    """A nest of the same types with `change(leaf, path)` for each leaf. `whole(node, path)` makes a node a leaf."""
    if isinstance(value, LEAVES) or (whole and whole(value, path)):
        return change(value, path)
    folder = f"{path}/" if path else ""
    if type(value) is dict:
        return {key: map_leaves(change, item, folder + str(key), whole) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_leaves(change, item, folder + str(index), whole) for index, item in enumerate(value)]
        if not isinstance(value, tuple):
            return items
        try:
            return tuple.__new__(type(value), items)
        except TypeError:  # such as a torch.Size
            return type(value)(items)
    if isinstance(value, Mapping):
        mapping: Any = copy.copy(value) if isinstance(value, (dict, UserDict)) else dict(value)
        for key, item in value.items():
            mapping[key] = map_leaves(change, item, folder + str(key), whole)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in (own for own in dataclasses.fields(value) if hasattr(value, own.name)):
            object.__setattr__(
                record, field.name, map_leaves(change, getattr(value, field.name), folder + field.name, whole)
            )
        return record
    return change(value, path)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(leaf: Any, _: str) -> Any:
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        return leaf

    map_leaves(collect, value)
    return found


@dataclasses.dataclass
class Packed:
    skeleton: Any
    tensors: dict[str, torch.Tensor]

    def unpack(self) -> Any:
        return map_leaves(lambda leaf, _: self.tensors[leaf.name] if isinstance(leaf, Slot) else leaf, self.skeleton)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())


def pack(value: Any) -> Packed:
    """The tensors are not copied."""
    tensors: dict[str, torch.Tensor] = {}

    def lift(leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.Tensor):
            tensors[path] = leaf.detach()
            return Slot(path)
        return leaf.copy() if isinstance(leaf, (np.ndarray, set, list)) else leaf

    return Packed(_skeleton(value, "", lift), tensors)


def _skeleton(node: Any, path: str, lift: Callable[[Any, str], Any]) -> Any:
    """As `map_leaves`, but quicker for the dicts of tensors that make up nearly all of a state."""
    if type(node) is not dict:
        return lift(node, path) if isinstance(node, LEAVES) else map_leaves(lift, node, path, _is_plain_list)
    folder = f"{path}/" if path else ""
    return {key: own if type(own) in PLAIN else _skeleton(own, f"{folder}{key!s}", lift) for key, own in node.items()}


def _is_plain_list(node: Any, _: str) -> bool:
    """Such as a history of losses, which is copied far more quickly than it is walked."""
    return type(node) is list and set(map(type, node)).issubset(PLAIN)


def to_json(value: Any) -> Any:
    """Raises TypeError for an object that only pickle could store."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Slot):
        return {"tensor": value.name}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, np.ndarray):
        return {"array": to_json(value.tolist()), "dtype": value.dtype.str}
    if isinstance(value, torch.dtype):
        return {"torch_dtype": str(value).removeprefix("torch.")}
    if isinstance(value, set):
        return {"set": to_json(list(value))}
    kind = {"class": [type(value).__module__, type(value).__qualname__]}
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value)), **(kind if hasattr(value, "_fields") else {})}
    if isinstance(value, Mapping):
        items = [[to_json(key), to_json(item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "items": items}
    if dataclasses.is_dataclass(value):
        return {"fields": {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}, **kind}
    raise TypeError(f"a {type(value).__qualname__} cannot be stored without pickle")


def from_json(value: Any) -> Any:
    """Raises ValueError for what `to_json` cannot have written."""
    try:
        return _decoded(value)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"a value is spelled wrongly: {error!r}"[:200]) from error


def _array(items: Any, kind: str) -> np.ndarray:
    """The type must not decide how much memory a few items take."""
    if not re.fullmatch(r"[<>|][biufcmMO]\d{0,2}(\[\w+\])?|[<>]U\d+", kind):
        raise TypeError(f"no array has the type {kind}")
    return np.array(items, dtype="U" if kind[1] == "U" and int(kind[2:]) > 256 else kind)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "float" in value:
        return float(value["float"])
    if "tensor" in value:
        return Slot(value["tensor"])
    if "array" in value:
        return _array(_decoded(value["array"]), value["dtype"])
    if "torch_dtype" in value:
        return {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}[
            f"torch.{value['torch_dtype']}"
        ]
    if "set" in value:
        return set(_decoded(value["set"]))
    if "items" in value or "counter" in value:
        items = {_decoded(key): _decoded(item) for key, item in value["items" if "items" in value else "counter"]}
        return Counter(items) if "counter" in value else items
    # A class is only looked up among those already imported, and none of its code is called.
    module, name = value.get("class", ("", ""))
    kind: Any = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if "tuple" in value:
        members = _decoded(value["tuple"])
        return tuple.__new__(kind if hasattr(kind, "_fields") and len(kind._fields) == len(members) else tuple, members)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        kind = dataclasses.make_dataclass("Record", list(value["fields"]))
    record = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, _decoded(value["fields"].get(field.name)))
    return record
