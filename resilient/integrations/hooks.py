"""Replaces methods of a host's objects for a while. No class is changed, so other trainers are left alone."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

ABSENT: Any = object()


@contextmanager
def replaced(owner: object, /, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own.get(name, ABSENT) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is ABSENT:
                own.pop(name, None)
            else:
                own[name] = value


def do_nothing(*_: Any, **__: Any) -> None:
    return None


def moved_hook(root: object, hooks: Mapping[str, str]) -> str | None:
    """The first of the `hooks` that is missing. Each is a dotted path, with the parameters that it must have."""
    for path, parameters in hooks.items():
        found = reduce(lambda owner, name: getattr(owner, name, ABSENT), path.split("."), root)
        if found is ABSENT:
            return path
        if parameters and not {*parameters.split()} <= inspect.signature(found).parameters.keys():  # type: ignore[arg-type]
            return f"{path}({', '.join(parameters.split())})"
    return None
