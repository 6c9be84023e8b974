"""Notices when a frozen parameter changes, and whether that looks like damage."""

from __future__ import annotations

import torch

from resilient.guard.parallel.shards import local
from resilient.guard.state.checksums import read_scalars
from resilient.guard.state.weight_samples import some_entries
from resilient.guard.state.weights import Weights


class FrozenWatch:
    """Owns the size and a few entries of each frozen parameter, and the names of those that move in a healthy run."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._moved_while_healthy: set[str] = set()
        self._sizes: dict[str, float] = {}
        self._entries: dict[str, torch.Tensor] = {}

    def start(self) -> None:
        frozen = {n: p for n, p in self._weights.frozen().items() if p.is_floating_point() and p.element_size() > 1}
        self._sizes = read_scalars({name: torch.linalg.vector_norm(p.detach()) for name, p in frozen.items()})
        self._entries = {name: some_entries(p).clone() for name, p in frozen.items()}

    def all_is_well(self) -> None:
        self._moved_while_healthy = set(self._weights.moving)

    def routinely_moved(self) -> set[str]:
        """Such as a teacher's or a target network's."""
        return self._moved_while_healthy | {name for name, checks in self._weights.moving.items() if checks > 1}

    def changed(self) -> list[str]:
        """Those that no trusted snapshot holds, and that a check has found changed since all was well."""
        return sorted((self._weights.moving.keys() & self._sizes.keys()) - self.routinely_moved())

    def wrecked(self) -> str | None:
        return next(filter(self._is_wrecked, self.changed()), None)

    def _is_wrecked(self, name: str) -> bool:
        """Pruning and quantising leave a weight no larger, and what remains of it much as it was."""
        parameter = local(self._weights.parameters[name]).detach()
        now, then = some_entries(parameter).float(), self._entries[name].float()
        if now.shape != then.shape or not self._sizes[name]:
            return False
        size = float(torch.linalg.vector_norm(parameter))
        if not 0 < size <= 1.5 * self._sizes[name]:
            return True
        return bool(now.any()) and float(torch.cosine_similarity(now, then * (now != 0), dim=0)) < 0.8
