"""Notices when the caller changes the weights between two steps, as in pruning or a reset."""

from __future__ import annotations

import torch

from resilient.guard.health.thresholds import GROWTH, LEAP, YOUNG
from resilient.guard.state.weight_samples import STEPS, WeightSamples
from resilient.guard.state.weights import Weights


class Edits:
    """Owns samples of the parameters that change. They are compared when a high loss is in question."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._samples = weights, WeightSamples()
        self.after_update = self._samples.after_update
        self.last_edit: int | None = None  # the step after which the caller last changed the weights, as far as known
        self._step = 0  # before which the last entries were taken

    def forget(self) -> None:
        self._samples.forget()
        self.last_edit = None

    def before_step(self, step: int) -> None:
        self._step = step
        self._samples.before_step(self._weights.changing_parameters())
        if step % (STEPS - 1) == STEPS - 2:  # before the oldest are forgotten
            self.recent()

    def recent(self) -> bool:
        """Whether an edit stands out from the optimizer's moves and from the routine ones, such as a clamp.

        Pruning and resets leave weights of an ordinary size, or a few layers with a deviation of 1. Whatever makes them
        far larger is damage.
        """
        if self._samples.is_unchanged_between_steps() or not (steps := self._samples.last(STEPS)):
            return False
        before, after = steps
        edits, moves = before[1:] - after[:-1], (after - before)[:-1]
        edited = edits != 0
        sizes, moved = edits.norm(dim=1), (moves * edited).norm(dim=1)
        new_size, count = (before[1:] * edited).norm(dim=1), edited.sum(1)
        ordinary = new_size <= 3 * (after[:-1] * edited).norm(dim=1)
        ordinary |= (new_size <= 1.25 * count.sqrt()) & (2 * count <= edited.shape[1])
        found = ordinary & (sizes > 2 * moved) & (sizes > 5 * sizes.nanmedian())
        if found.any():
            self.last_edit = self._step + 1 - len(found) + int(found.nonzero()[-1])
        return bool((found & (after[-1].norm() <= 2 * before[1:].norm(dim=1))).any())

    def jumped(self, rate_rise: float) -> str | None:
        """A weight that one of the last steps has taken far from where it was.

        Either it has become much larger than the others, or most of one loss's matrices have moved far at once,
        and further than a `rate_rise` by that factor explains.
        """
        if not (steps := self._samples.last(YOUNG + 1)):
            return None
        values = torch.stack(steps, 1).flatten(0, 1)  # in the order of time
        names, counts = self._samples.names, torch.tensor(self._samples.counts)
        owners = torch.arange(len(counts)).repeat_interleave(counts)

        def sizes(entries: torch.Tensor) -> torch.Tensor:
            sums = entries.new_zeros(len(entries), len(counts)).index_add_(1, owners, entries.square())
            return (sums / counts).sqrt()

        size, moves = sizes(values), sizes(values.diff(dim=0))
        before, after, overall = size[:-1], size[1:], values[:-1].square().mean(1, keepdim=True).sqrt()
        jumped = (counts > 1) & (before > 0) & (after > GROWTH * before) & (after > 2 * overall)
        by_the_optimizer = (torch.arange(len(moves)) % 2 == 0)[:, None]  # the others are the caller's, as in a reset
        usual = moves.where(by_the_optimizer & (moves > 0), torch.nan).nanmedian(0).values
        leapt = (moves > LEAP * rate_rise * usual) & (moves > before / 4) & (by_the_optimizer | (after > 2 * before))
        for trained in self._weights.trained_by.values():
            matrices = torch.tensor([name in trained and trained[name].ndim > 1 for name in names])
            most = 2 * (leapt & matrices).sum(1, keepdim=True) >= ((moves > 0) & matrices).sum(1, keepdim=True)
            jumped |= leapt & matrices & most
        found = {names[number] for number in jumped.any(0).nonzero().flatten().tolist()}
        return next((name for name in self._weights.parameters if name in found), None)
