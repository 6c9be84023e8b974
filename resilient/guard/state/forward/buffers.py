"""Sorts a model's buffers into three kinds, and undoes what a failed forward did to them.

changing: put back after a failure, and copied from the first rank after each update, as DDP would.
constant: compared between the ranks at each snapshot.
private: created or resized in forward, such as a mask cache. Each rank keeps its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from resilient.common.nests import same
from resilient.guard.state.checksums import checksums, count_non_finite, non_finite
from resilient.guard.state.forward.attributes import Change
from resilient.guard.state.forward.loss_state import ForwardState
from resilient.guard.state.forward.saved_tensors import Saved, is_writable
from resilient.guard.state.models import Models
from resilient.guard.torch_internals.names import (
    NormBase,
    buffers_of,
)

LEARNING_STEPS = 3
Home = tuple[nn.Module, str, torch.Size, torch.dtype]  # a buffer's module, its key there, and its first form


class Watched:
    """The watched buffers as they were last seen, in the lists that every step needs."""

    def __init__(self, homes: Mapping[str, Home], tensors: dict[str, torch.Tensor], statistics: list[str]) -> None:
        """`tensors` lacks those of `homes` that have been reshaped."""
        self.tensors, self.complete = tensors, len(tensors) == len(homes)
        self.statistics = {name: tensors[name] for name in statistics if name in tensors}
        layers = [name.removesuffix("mean") for name in self.statistics if name.endswith("mean")]
        layers = [layer for layer in layers if f"{layer}var" in tensors]
        self.means, self.variances = ([tensors[layer + kind] for layer in layers] for kind in ("mean", "var"))
        self.is_spread = len({own.device for own in self.means}) > 1
        self.floats = [own for own in tensors.values() if own.is_floating_point() and own.element_size() > 1]
        self.places = [(*homes[name], tensor) for name, tensor in tensors.items()]

    def peak(self) -> torch.Tensor | None:
        """The largest running variance. A huge input shows here even when normalisation hides it from the loss.

        Means count as the variance that they would cause, since a sample that is tried alone has none.
        """
        if not self.means:
            return None
        means, variances = self.means[0], self.variances[0]
        if len(self.means) > 1 or means.dtype is not torch.float32:
            means, variances = _joined(self.means, self.is_spread), _joined(self.variances, self.is_spread)
        peak = torch.linalg.vector_norm(variances.addcmul(means, means, value=10), math.inf)
        return peak.detach() if peak.requires_grad else peak


class Buffers:
    """Owns the kind of each buffer, and a copy of the changing ones from the start of the window."""

    def __init__(self, models: Models) -> None:
        self._homes: dict[str, Home] = {}
        for name, module, key, tensor in models.named_buffers():
            if is_writable(tensor):
                self._homes[name] = (module, key, tensor.shape, tensor.dtype)
        own = set(map(id, models.module.modules()))
        self.beside = {name for name, home in self._homes.items() if id(home[0]) not in own}  # from `state=`
        norms = [
            name for name, home in self._homes.items() if isinstance(home[0], NormBase) and name not in self.beside
        ]
        self.statistics = [name for name in norms if self._homes[name][1] in ("running_mean", "running_var")]
        self.changing = set(norms)
        self.private: set[str] = set()
        self.learning = LEARNING_STEPS if len(norms) < len(self._homes) else 0  # until then, all count as changing
        self.last_seen: Watched | None = None  # it holds from a vote to its update
        self._saved = Saved({})
        self.others = ForwardState([], {}, [])  # saved and put back with them

    def _get(self, name: str) -> torch.Tensor | None:
        """The buffer, unless it no longer has the form that it had at first."""
        owner, key, shape, dtype = self._homes[name]
        tensor = buffers_of(owner).get(key)
        return tensor if tensor is not None and tensor.shape == shape and tensor.dtype == dtype else None

    def named(self, names: Any = None) -> dict[str, torch.Tensor]:
        """The named buffers, or all that the ranks share."""
        names = [name for name in self._homes if name not in self.private] if names is None else names
        return {name: tensor for name in names if (tensor := self._get(name)) is not None}

    def reshaped(self) -> set[str]:
        return {name for name in self._homes if name not in self.private and self._get(name) is None}

    def reclassify(self, changing: set[str], private: set[str]) -> None:
        if changing or private:
            self.private |= private
            self.changing = (self.changing | changing) - self.private
            self.last_seen = None

    def watched(self) -> Watched:
        """Those that forward may change."""
        if (seen := self.last_seen) and seen.complete:
            for owner, key, shape, dtype, tensor in seen.places:
                if buffers_of(owner).get(key) is not tensor or tensor.shape != shape or tensor.dtype is not dtype:
                    break
            else:
                return seen
        homes = {
            name: home
            for name, home in self._homes.items()
            if name not in self.private and (self.learning or name in self.changing)
        }
        self.last_seen = Watched(homes, self.named(homes), self.statistics)
        return self.last_seen

    def save(self) -> None:
        live = self.watched().tensors
        if live is not self._saved.tensors:
            self._saved = Saved(live, self._saved)
        self._saved.renew()
        self.others.save(live)

    def save_again(self) -> bool:
        """A quicker `save`, which fails if a module holds anything other than it did at the last one."""
        is_current = self.last_seen is not None and self.last_seen.tensors is self._saved.tensors
        return is_current and self.others.save_again() and self._saved.renew_in_place()

    def put_back(self) -> list[Change]:
        """Returns the changes that would bring the modules' attributes forward again."""
        self._saved.put_back()
        return self.others.put_back()

    def spoilt(self) -> list[str]:
        """Those with more non-finite entries than their copies have. A mask has had its own all along."""
        live, copies = self.watched().tensors, self._saved.copies
        return [n for n in non_finite(live) if n in copies and count_non_finite(live[n]) > count_non_finite(copies[n])]

    def put_values_back(self) -> None:
        """Into the tensors that the model now has, which may be on another device."""
        for name, tensor in self.named(self._saved.copies.keys()).items():
            tensor.data.copy_(self._saved.copies[name])

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within it, `save` leaves the copy from the start of the window alone."""
        from_the_start, self._saved = self._saved, Saved({})
        try:
            with self.others.set_aside():
                self.save()
                yield
        finally:
            self._saved = from_the_start

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what happens within it."""
        with self.set_aside():
            try:
                yield
            finally:
                self.put_back()

    def checksums(self) -> dict[str, int]:
        """Of those that forward may change."""
        return checksums(self.watched().tensors)

    def need_review(self) -> bool:
        return self.learning > 0 or not self.watched().complete

    def changes(self) -> tuple[set[str], set[str]]:
        """The buffers that this window has moved, and those that it has reshaped."""
        copies = self._saved.copies
        live = self.named(copies.keys())
        return {
            name for name, tensor in live.items() if not same(tensor, copies[name].to(tensor.device))
        }, self.reshaped()

    def review(self, changes: list[tuple[set[str], set[str]]]) -> None:
        """Take in every rank's `changes`."""
        moved, reshaped = zip(*changes)
        self.learning, self.last_seen = max(0, self.learning - 1), None
        self.reclassify(set().union(*moved), set().union(*reshaped))

    def changing_tensors(self) -> list[torch.Tensor]:
        """Those that DDP would copy from the first rank."""
        return [t for name, t in self.watched().tensors.items() if name in self.changing and name not in self.beside]

    def state_dict(self) -> dict[str, Any]:
        return {"changing": sorted(self.changing), "private": sorted(self.private), "learning": self.learning}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learning, self.last_seen = state["learning"], None
        self.reclassify(set(state["changing"]), set(state["private"]))


def _joined(vectors: list[torch.Tensor], is_spread: bool) -> torch.Tensor:
    """In fp32."""
    if is_spread:
        vectors = [own.to(vectors[0].device) for own in vectors]
    return torch.cat(vectors).float()
