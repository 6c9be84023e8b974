"""Frozen parameters that forward itself changes, as MoCo moves its key encoder. They are put back as buffers are."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from resilient.guard.shards import local
from resilient.guard.state.checksums import checksums

LEARNING_STEPS = 3


class MovedInForward:
    """Owns the checksums by which the first windows show which they are. Only those are copied at each step."""

    def __init__(self, candidates: Mapping[str, torch.Tensor]) -> None:
        self._candidates = dict(candidates)
        self._learning = LEARNING_STEPS if candidates else 0
        self._before: dict[str, int] = {}
        self.found: dict[str, torch.Tensor] = {}

    def _checksums(self) -> dict[str, int]:
        return checksums({name: local(parameter) for name, parameter in self._candidates.items()})

    def before_window(self) -> None:
        if self._learning:
            self._before = self._checksums()

    def after_window(self) -> None:
        if self._learning:
            self._learning -= 1
            changed = [name for name, total in self._checksums().items() if total != self._before.get(name, total)]
            self.found.update({name: self._candidates[name] for name in changed})
