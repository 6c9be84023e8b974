"""Sorts a model's buffers into three kinds, and undoes what a failed forward did to them.

changing: put back after a failure, and copied from the first rank after each update, as DDP would.
constant: compared between the ranks at each snapshot.
private: created or resized in forward, such as a mask cache. Each rank keeps its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from resilient.guard.shards import local
from resilient.guard.state.checksums import checksums
from resilient.guard.state.models import Models
from resilient.guard.state.moved_in_forward import LEARNING_STEPS, MovedInForward


def holds_plain_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_quantized)


def _writable(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or not holds_plain_values(tensor):
        return False
    return tensor.layout == torch.strided and all(step or size < 2 for step, size in zip(tensor.stride(), tensor.shape))


class Buffers:
    """Owns the kind of each buffer, and a copy of the changing ones from the start of the window."""

    def __init__(self, models: Models) -> None:
        self._homes: dict[str, tuple[nn.Module, str, torch.Size, torch.dtype]] = {}
        for name, module, key, tensor in models.named_buffers():
            if _writable(tensor):
                self._homes[name] = (module, key, tensor.shape, tensor.dtype)
        own = set(map(id, models.module.modules()))
        self.beside = {name for name, home in self._homes.items() if id(home[0]) not in own}  # from `state=`
        norms = [
            name for name, home in self._homes.items() if isinstance(home[0], _NormBase) and name not in self.beside
        ]
        self.statistics = [name for name in norms if self._homes[name][1] in ("running_mean", "running_var")]
        self.changing = set(norms)
        self.private: set[str] = set()
        self.learning = LEARNING_STEPS if len(norms) < len(self._homes) else 0  # until then, all count as changing
        self._watched: list[str] | None = None
        self._saved: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.parameters = MovedInForward({})

    def _get(self, name: str) -> torch.Tensor | None:
        """The buffer, unless it no longer has the form that it had at first."""
        owner, key, shape, dtype = self._homes[name]
        tensor = owner._buffers.get(key)
        return tensor if tensor is not None and tensor.shape == shape and tensor.dtype == dtype else None

    def named(self, names: Any = None) -> dict[str, torch.Tensor]:
        """The named buffers, or all that the ranks share."""
        names = [name for name in self._homes if name not in self.private] if names is None else names
        return {name: tensor for name in names if (tensor := self._get(name)) is not None}

    def reshaped(self) -> set[str]:
        return {name for name in self._homes if name not in self.private and self._get(name) is None}

    def reclassify(self, changing: set[str], private: set[str]) -> None:
        self.private |= private
        self.changing = (self.changing | changing) - self.private
        self._watched = None

    def watched(self) -> list[str]:
        if self._watched is None:
            self._watched = [name for name in self.named() if self.learning or name in self.changing]
        return self._watched

    @torch.no_grad()
    def save(self) -> None:
        live, old = self.named(self.watched()), self._saved
        if self.parameters.found:
            live.update({name: local(parameter) for name, parameter in self.parameters.found.items()})
        self._saved = {name: (t, old[name][1] if name in old else torch.empty_like(t)) for name, t in live.items()}
        if live:
            torch._foreach_copy_([copy for _, copy in self._saved.values()], list(live.values()))

    @torch.no_grad()
    def put_back(self) -> None:
        for name, (tensor, copy) in self._saved.items():
            if name not in self._homes:
                tensor.data.copy_(copy)
            elif self._get(name) is not None:
                owner, key, _, _ = self._homes[name]
                owner._buffers[key] = tensor.copy_(copy)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what happens within it, and leaves the copy from the start of the window alone."""
        from_the_start, self._saved = self._saved, {}
        self.save()
        try:
            yield
        finally:
            self.put_back()
            self._saved = from_the_start

    def peak(self) -> torch.Tensor | None:
        """The largest running variance. A huge input shows here even when normalisation hides it from the loss.

        Means count as the variance that they would cause, since a sample that is tried alone has none.
        """
        if not (statistics := self.named(self.statistics)):
            return None
        means = torch.cat([tensor for name, tensor in statistics.items() if name.endswith("mean")]).float()
        return torch.cat(
            [means.square_().mul_(10), *(t for name, t in statistics.items() if name.endswith("var"))]
        ).max()

    def checksums(self) -> dict[str, int]:
        """Of those that forward may change."""
        return checksums(self.named(self.watched()))

    def need_review(self) -> bool:
        return self.learning > 0 or any(self._get(name) is None for name in self.watched())

    def changes(self) -> tuple[set[str], set[str]]:
        """The buffers that this window has moved, and those that it has reshaped."""
        live = self.named(self._saved.keys() & self._homes.keys())
        return {name for name, tensor in live.items() if not _same(tensor, self._saved[name][1])}, self.reshaped()

    def review(self, changes: list[tuple[set[str], set[str]]]) -> None:
        """Take in every rank's `changes`."""
        moved, reshaped = zip(*changes)
        self.learning = max(0, self.learning - 1)
        self.reclassify(set().union(*moved), set().union(*reshaped))

    def changing_tensors(self) -> list[torch.Tensor]:
        """Those that DDP would copy from the first rank."""
        return list(self.named(n for n in self.watched() if n in self.changing and n not in self.beside).values())

    def state_dict(self) -> dict[str, Any]:
        return {"changing": sorted(self.changing), "private": sorted(self.private), "learning": self.learning}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learning = state["learning"]
        self.reclassify(set(state["changing"]), set(state["private"]))


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
