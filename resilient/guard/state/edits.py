"""Notices when the caller changes the weights between two steps, as in pruning or a reset."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping

import torch

from resilient.guard.state.weights import Weights

ENTRIES = 127  # of each tensor; a prime, so that the stride seldom keeps to one column
STEPS = 64
GROWTH, LEAP = 5, 20  # in one step: of a weight, and of its move against the usual one
USUAL_MOVES = 24  # steps


class Edits:
    """Owns a few entries of each parameter that changes, as they were before and after each of the last steps.

    A step only copies them. They are compared when a high loss is in question.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._addresses: list[int] = []
        self._names: list[str] = []
        self._contiguous: list[torch.Tensor] = []  # views, in the order of the names
        self._strided: list[torch.Tensor] = []  # those of the remaining names
        self._unexamined = 0  # steps since `jumped` was last asked
        self._steps: deque[list[torch.Tensor]] = deque(maxlen=STEPS)  # [before, after]
        self._starting_size = 0.0

    def start(self) -> None:
        self._starting_size = self._size()

    def _size(self) -> float:
        views = list(_entries_of(self._weights.changing_parameters()).values())
        return float(torch.cat(views).cpu().abs().double().norm()) if views else 0.0

    def have_doubled_since_the_start(self) -> bool:
        return self._size() > 2 * self._starting_size

    def forget(self) -> None:
        self._steps.clear()

    def before_step(self) -> None:
        changing = self._weights.changing_parameters()
        addresses = list(map(torch.Tensor.data_ptr, changing.values()))
        if addresses != self._addresses:  # as after `p.data = ...`
            self._addresses = addresses
            self._choose_entries(changing)
        if self._names:
            self._steps.append([self._copy()] * 2)
            self._unexamined += 1

    def after_update(self) -> None:
        if self._steps:
            self._steps[-1][1] = self._copy()

    def _choose_entries(self, tensors: Mapping[str, torch.Tensor]) -> None:
        views = _entries_of(tensors)
        self._names = sorted(views, key=lambda name: not views[name].is_contiguous())
        self._contiguous = [view for view in views.values() if view.is_contiguous()]
        self._strided = [view for view in views.values() if not view.is_contiguous()]

    def _copy(self) -> torch.Tensor:
        """`cat` is several times as slow for all its inputs if one of them is strided."""
        return torch.cat([*self._contiguous, torch.cat(self._strided)] if self._strided else self._contiguous)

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
        """A weight that one step, since this was last asked, has taken far from where it was.

        Either it has become much larger than the others, or most of one loss's matrices have moved far at once.
        """
        new, self._unexamined = 2 * self._unexamined, 0
        if not new or (samples := self._samples(max(new // 2 + 1, USUAL_MOVES))) is None:
            return None
        values = torch.stack(samples, 1).flatten(0, 1)[1:]  # in the order of time; a first forward may initialise some
        counts = torch.tensor([len(view) for view in self._contiguous + self._strided])
        owners = torch.arange(len(counts)).repeat_interleave(counts)

        def sizes(entries: torch.Tensor) -> torch.Tensor:
            sums = entries.new_zeros(len(entries), len(counts)).index_add_(1, owners, entries.square())
            return (sums / counts).sqrt()

        size, moves = sizes(values), sizes(values.diff(dim=0))
        before, after, overall = size[:-1], size[1:], values[:-1].square().mean(1, keepdim=True).sqrt()
        jumped = (counts > 1) & (before > 0) & (after > GROWTH * before) & (after > 2 * overall)
        by_the_optimizer = (torch.arange(len(moves)) % 2 == 1)[:, None]  # the others are the caller's, as in a reset
        usual = moves.where(by_the_optimizer & (moves > 0), torch.nan).nanmedian(0).values
        leapt = (moves > LEAP * usual) & (moves > before / 4) & (by_the_optimizer | (after > 2 * before))
        for trained in self._weights.trained_by.values():
            matrices = torch.tensor([name in trained and trained[name].ndim > 1 for name in self._names])
            most = 2 * (leapt & matrices).sum(1, keepdim=True) >= ((moves > 0) & matrices).sum(1, keepdim=True)
            jumped |= leapt & matrices & most
        found = jumped[-new:].any(0).nonzero()
        return self._names[int(found[0])] if len(found) else None

    def _samples(self, last: int = STEPS) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Before and after each step, of shape (steps, entries)."""
        steps = [step for step in self._steps if step[0].shape == self._steps[-1][0].shape][-last:]
        if len(steps) < 2:
            return None
        before, after = (torch.stack(side).cpu() for side in zip(*steps))
        return (before.abs(), after.abs()) if before.is_complex() else (before.double(), after.double())


def _entries_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: some_entries(tensor) for name, tensor in tensors.items() if tensor.element_size() > 1}


def some_entries(tensor: torch.Tensor) -> torch.Tensor:
    """A view of entries from all over its memory. Neighbours are quicker to copy, but would miss a few pruned rows."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0
    count = min(span, ENTRIES)
    return tensor.detach().as_strided((count,), (max(1, span // ENTRIES),), tensor.storage_offset())
