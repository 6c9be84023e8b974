"""Notices when the caller changes the weights between two steps, as in pruning or a reset."""

from __future__ import annotations

from collections import deque

import torch

from resilient.guard.state.weights import Weights

ENTRIES = 127  # of each tensor; a prime, so that the stride seldom keeps to one column
STEPS = 64
JUMP = 5


class Edits:
    """Owns a few entries of each parameter that changes, as they were before and after each of the last steps.

    A step only copies them. They are compared when a high loss is in question.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._addresses: list[int] = []
        self._names: list[str] = []
        self._views: list[torch.Tensor] = []
        self._unexamined = 0  # steps since `jumped` was last asked
        self._steps: deque[list[torch.Tensor]] = deque(maxlen=STEPS)  # [before, after]

    def forget(self) -> None:
        self._steps.clear()

    def before_step(self) -> None:
        changing = self._weights.changing_parameters()
        if (
            addresses := [parameter.data_ptr() for parameter in changing.values()]
        ) != self._addresses:  # `p.data = ...`
            self._addresses, self._names = addresses, [name for name, p in changing.items() if p.element_size() > 1]
            self._views = [some_entries(changing[name]) for name in self._names]
        if self._views:
            self._steps.append([torch.cat(self._views)] * 2)
            self._unexamined += 1

    def after_update(self) -> None:
        if self._steps:
            self._steps[-1][1] = torch.cat(self._views)

    def recent(self) -> bool:
        """Whether an edit stands out from the optimizer's moves and from the routine ones, such as a clamp.

        Pruning and resets leave weights of an ordinary size, or a few layers with a deviation of 1. Whatever makes them
        far larger is damage.
        """
        if (samples := self._samples()) is None:
            return False
        before, after = samples
        edits, moves = before[1:] - after[:-1], (after - before)[:-1]
        edited = edits != 0
        sizes, moved = edits.norm(dim=1), (moves * edited).norm(dim=1)
        new_size, count = (before[1:] * edited).norm(dim=1), edited.sum(1)
        ordinary = new_size <= 3 * (after[:-1] * edited).norm(dim=1)
        ordinary |= (new_size <= 1.25 * count.sqrt()) & (2 * count <= edited.shape[1])
        not_grown_since = after[-1].norm() <= 2 * before[1:].norm(dim=1)
        stands_out = (sizes > 2 * moved) & (sizes > 5 * sizes.median())
        return bool((stands_out & ordinary & not_grown_since).any())

    def have_grown(self) -> bool:
        """Whether the weights have doubled in size over the last steps."""
        samples = self._samples()
        return samples is not None and not samples[1][-1].norm() <= 2 * samples[0][0].norm()

    def jumped(self) -> str | None:
        """A weight that has become far larger than the others from one step to the next, since this was last asked."""
        steps, self._unexamined = self._unexamined + 1, 0
        if (samples := self._samples(steps)) is None:
            return None
        squares = torch.stack(samples, 1).flatten(0, 1)[1:].square()  # a first forward may initialise weights
        usual = squares[:-1].mean(1)
        for name, own in zip(self._names, squares.split([len(view) for view in self._views], 1)):
            before, after = own[:-1].mean(1), own[1:].mean(1)
            if own.shape[1] > 1 and ((before > 0) & (after > JUMP**2 * before) & (after > 4 * usual)).any():
                return name
        return None

    def _samples(self, last: int = STEPS) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Before and after each step, of shape (steps, entries)."""
        steps = [step for step in self._steps if step[0].shape == self._steps[-1][0].shape][-last:]
        if len(steps) < 2:
            return None
        before, after = (torch.stack(side).cpu() for side in zip(*steps))
        return (before.abs(), after.abs()) if before.is_complex() else (before.double(), after.double())


def some_entries(tensor: torch.Tensor) -> torch.Tensor:
    """A view of entries from all over its memory."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    count = min(span, ENTRIES)
    return tensor.detach().as_strided((count,), (max(1, span // ENTRIES),), tensor.storage_offset())
