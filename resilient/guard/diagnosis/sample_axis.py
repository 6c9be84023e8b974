"""Finds out by experiment where a batch holds its samples, and whether its loss is a plain mean over them.

Samples are exchangeable: in another order they give the same loss and gradient. Time steps and packed tokens do not.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from resilient.common.nests import same
from resilient.common.pytree import pack
from resilient.guard.diagnosis.trials import Outcome, RunTrial, Trial
from resilient.guard.exceptions import is_out_of_memory
from resilient.guard.health.trend import Limits
from resilient.guard.step.batches import WHOLE, MicroBatch, name_of
from resilient.guard.step.layouts import Layout, possible_layouts
from resilient.guard.step.precision import DTYPES

GROUP = 6  # samples in one experiment
MOST_LAYOUTS, MOST_GROUPS = 6, 4


class Rounding(NamedTuple):
    """How finely a run can be measured."""

    of_the_weights: float  # the relative error that their own type causes
    precisions: list[str]  # the finest first
    fp16_scale: float  # of the loss. A few samples have a larger gradient than their batch.

    @staticmethod
    def of(state: Any) -> Rounding:
        """Of a `TrainState`."""
        scale = state.loss_scale.value if "fp16" in state.precision.scaled else 1.0
        return Rounding(state.weights.rounding(), state.precision.finest_first(), max(1.0, scale / 256))


class Comparison:
    """Runs some samples of a micro-batch so that the outcomes can be compared: without randomness, and in fp32.

    It owns the choice of a narrower precision, for a kernel that refuses fp32, as FlashAttention does.
    """

    def __init__(self, run: RunTrial, rounding: Rounding) -> None:
        self._run, self._rounding, self._precisions = run, rounding, list(rounding.precisions)

    def run(self, batch: MicroBatch, positions: Sequence[int], backward: bool = True, alone: bool = False) -> Outcome:
        """A precision is given up if it raises, and the next one runs the same samples."""
        outcomes = []
        for place, precision in enumerate(self._precisions):
            scale = (self._rounding.fp16_scale if precision == "fp16" else 1.0) if backward else None
            trial = Trial(replace(batch, plan=WHOLE), precision, positions, scale, comparable=True, alone=alone)
            outcomes.append(outcome := self._run(trial))
            if outcome.error is None:
                self._precisions = [precision] if backward else self._precisions[place:]
            if outcome.symptom(Limits()) != "error":
                return outcome
        return outcomes[0]

    def agree(
        self, whole: Outcome, parts: Sequence[Outcome], weights: Sequence[float], tolerance: float, alike: bool = False
    ) -> bool:
        """Whether the weighted sum of the parts gives the whole's loss, and its gradient if it has one.

        `alike` says that both ran the same samples in the same order, so a narrow precision has rounded them alike.
        """
        narrow = 0.0 if alike else torch.finfo(DTYPES[self._precisions[0]]).eps
        tolerance = max(tolerance, 4 * self._rounding.of_the_weights, narrow * (1 if whole.gradient is None else 4))
        used = [(part, weight) for part, weight in zip(parts, weights) if weight]
        if not used or not all(part.sound for part, _ in used):
            return False
        size = sum(abs(weight * part.loss) for part, weight in used)
        if abs(sum(weight * part.loss for part, weight in used) - whole.loss) > tolerance * size + 1e-7:
            return False
        if whole.gradient is None:
            return True
        summed = torch.stack([weight * part.gradient for part, weight in used if part.gradient is not None]).sum(0)
        return float((summed - whole.gradient).norm()) <= tolerance * whole.grad_norm + 1e-9


def give_a_layout(
    batch: MicroBatch, known: Mapping[str, Layout], healthy: MicroBatch | None, comparison: Comparison
) -> bool:
    """Returns whether the batch can be taken apart. `known` were confirmed earlier, for a loss function's name."""
    if not batch.can_be_cut:
        layout, data, indices = known.get(name_of(batch.loss)), batch.batch.data, batch.batch.indices
        size = layout and not layout.shared_data(data) and layout.size(data)
        fits = size and (indices is None or size == len(indices))
        batch.layout = layout if fits else _find_layout(batch, healthy, comparison)
    return batch.can_be_cut


def _find_layout(batch: MicroBatch, healthy: MicroBatch | None, comparison: Comparison) -> Layout | None:
    """The layout of a batch that has failed, or None if no experiment confirms one."""
    data, indices = batch.batch.data, batch.batch.indices
    confirmed: list[tuple[MicroBatch, list[int]]] = []
    for guess in possible_layouts(data, None if indices is None else len(indices))[:MOST_LAYOUTS]:
        alike = healthy if healthy and healthy.batch.take is None and healthy.batch is not batch.batch else None
        for layout in _variants(guess, data, alike):
            other = alike if alike and layout.size(alike.batch.data) else None
            if indices is None and not _shares_only_constants(layout, data, other):
                continue
            if layout.size(data) == 1 and not confirmed:
                return layout
            witnesses = [replace(own, loss=batch.loss, layout=layout) for own in (other, batch) if own]
            if found := _first_verdict(witnesses, comparison):
                confirmed.append(found)
                break
    if len(confirmed) > 1:  # as for attention without positions, whose time steps are exchangeable but not independent
        confirmed = [found for found in confirmed if _independent(*found, comparison)] or confirmed
    return confirmed[0][0].layout if confirmed else None


def _variants(layout: Layout, data: object, other: MicroBatch | None) -> Iterator[Layout]:
    """Also without the arrays that are the same in another batch: a mask may have the batch's length."""
    yield layout
    own, others = pack(data).tensors, pack(other.batch.data).tensors if other else {}
    axes = {
        path: axis for path, axis in layout.axes.items() if not (path in own and _equal(own[path], others.get(path)))
    }
    if axes and axes != layout.axes:
        yield Layout(axes)


def _equal(a: Any, b: Any) -> bool:
    return b is not None and same(a, b)


def _first_verdict(witnesses: list[MicroBatch], comparison: Comparison) -> tuple[MicroBatch, list[int]] | None:
    """The first batch that can be judged, and the rows that were exchanged, if they could be."""
    for witness in witnesses:
        if (verdict := _exchangeable(witness, comparison)) is not None:
            return (witness, verdict) if verdict else None
    return None


def _independent(batch: MicroBatch, rows: list[int], comparison: Comparison) -> bool:
    """Whether the gradient of some rows is a weighted sum of those of their two halves."""
    middle = len(rows) // 2
    outcomes = [comparison.run(batch, group) for group in (rows, rows[:middle], rows[middle:])]
    gradients = [outcome.gradient for outcome in outcomes if outcome.sound and outcome.gradient is not None]
    if len(gradients) < 3:
        return False
    weights = torch.linalg.lstsq(torch.stack(gradients[1:], 1), gradients[0][:, None]).solution[:, 0].tolist()
    return comparison.agree(outcomes[0], outcomes[1:], weights, 2e-3)


def _shares_only_constants(layout: Layout, data: object, other: MicroBatch | None) -> bool:
    """An array that is not cut, yet changes from batch to batch, describes groups of the rows that are."""
    own, others = layout.shared_data(data), layout.shared_data(other.batch.data) if other else {}
    return all(_equal(array, others.get(path)) for path, array in own.items())


def _exchangeable(batch: MicroBatch, comparison: Comparison) -> list[int] | None:
    """Rows that can change places; empty if they cannot. None if no group gives a finite result to compare."""
    backward = True
    for rows in _groups(batch.kept):
        before = comparison.run(batch, rows, backward)
        if before.error and is_out_of_memory(before.error) and len(rows) == 2:
            before = comparison.run(batch, rows, backward := False)
        if before.sound and (before.grad_norm or not backward):
            after = comparison.run(batch, _shuffled(rows), backward)
            whole_batch = len(rows) == batch.size  # then nothing has shown yet that it runs with fewer
            fewer = comparison.run(batch, rows[1:], backward=False) if whole_batch else after
            return rows if fewer.error is None and comparison.agree(before, [after], [1.0], 2e-4) else []
    return None


def _groups(rows: list[int]) -> Iterator[list[int]]:
    for length in sorted({min(length, len(rows)) for length in (GROUP, 3, 2)} - {0, 1}, reverse=True):
        starts = range(0, len(rows) - length + 1, length)
        yield from (rows[start : start + length] for start in starts[:: -(-len(starts) // MOST_GROUPS)])


def _shuffled(rows: list[int]) -> list[int]:
    """Neither a rotation nor a reversal, and it parts the halves and the neighbours that a loss might pair."""
    order = {2: [1, 0], 3: [1, 0, 2], 4: [1, 3, 2, 0], 5: [2, 0, 3, 1, 4], 6: [3, 0, 5, 1, 2, 4]}[len(rows)]
    return [rows[position] for position in order]


def is_sample_mean(batch: MicroBatch, comparison: Comparison) -> bool:
    """Such a loss is the same for a batch that is repeated, and divides any two samples by the same number."""
    rows = random.Random(0).sample(batch.kept, min(GROUP, len(batch.kept)))
    pairs = [[row, rows[position - 1]] for position, row in enumerate(rows)]
    outcomes = [comparison.run(batch, pair, backward=False) for pair in pairs]
    once, pair = max(zip(outcomes, pairs), key=lambda own: abs(own[0].loss))  # a sum of 0 is the same twice, too
    twice = comparison.run(batch, 2 * pair, backward=False)
    if once.counted or not (once.sound and once.loss) or not comparison.agree(twice, [once], [1.0], 1e-2):
        return False
    counts = [i for i, (a, b) in enumerate(zip(once.denominators, twice.denominators)) if math.isclose(b, 2 * a)]
    return all(outcome.denominators[i : i + 1] == [once.denominators[i]] for outcome in outcomes for i in counts)
