"""Tells corrupt values in a batch from the real tail of the data, when a gradient stands out.

The norm cannot tell them apart. The values can: a code for "missing" is no data, and a loss that goes away when the
inputs are brought into their usual range says nothing about ordinary inputs. Any other large gradient is signal.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from resilient.common.nests import named_arrays, with_arrays
from resilient.guard import rng
from resilient.guard.diagnosis.diagnose import OTHER_DRAWS, Finding
from resilient.guard.diagnosis.sample_axis import Comparison, Rounding, give_a_layout
from resilient.guard.diagnosis.trials import RunTrial, Trial
from resilient.guard.events import EventLog
from resilient.guard.health import thresholds as t
from resilient.guard.health.values import NINES, Odd, UsualRanges, numbers_in, odd_value, range_without_codes
from resilient.guard.recovery.probes import Probes
from resilient.guard.step.batches import MicroBatch
from resilient.guard.step.marks import Mark
from resilient.guard.step.vote import Vote

FIRST = 4  # updates, in which codes are always looked for
SAMPLE_EVERY = 19  # updates; a prime, so that it does not keep to one kind of batch
REPEATS = 4  # sightings of one far value
Found = dict[int, dict[str, Odd]]  # by the micro-batch's place in the window, and by the array's name


class Outliers:
    """Owns the typical size of one loss's gradient, and the usual range of each tensor in its batches.

    All ranks call each method. A rollback leaves it as it is, and after a resume it learns anew.
    """

    def __init__(self, probes: Probes, events: EventLog) -> None:
        self._objective, self._state, self._strategy = probes.objective, probes.state, probes.strategy
        self._history, self._ranks, self._events = probes.history, probes.ranks, events
        self._updates = self._capped = 0
        self._typical = 0.0  # a running geometric mean
        self.largest_usual = math.inf  # a larger gradient stands out
        self._ranges = UsualRanges()
        self._has_codes = False  # some rank has found one, so every batch is looked at
        self._codes: set[tuple[str, float]] = set()  # that this rank has found, by array. They need no more trials.
        self._harmless: dict[tuple[str, bool], tuple[int, int]] = {}  # by name and `impossible`: until, and how long
        self._kept: Counter[tuple[str, float]] = Counter()  # far values that were taken for the tail
        self._cap = 1.0

    # Without running the model

    def need_an_experiment(self, window: list[MicroBatch], vote: Vote) -> bool:
        """Codes are also looked for now and then, since the typical gradient may be theirs."""
        self._cap = 1.0
        stands_out = vote.largest_gradient > self.largest_usual
        if not stands_out and self.quiet_updates():
            return False
        # A type's limit often stands in a mask. If it did harm, the loss would be huge.
        suspect = any(
            stands_out or (odd.impossible and abs(odd.value) < max(NINES[-1], vote.loss * abs(vote.loss)))
            for found in self._find(window).values()
            for odd in found.values()
        )
        return any(self._ranks.gather(suspect))

    def quiet_updates(self) -> int:
        """Until a batch is next looked at, if no gradient stands out."""
        return 0 if self._has_codes or self._updates < FIRST else (-1 - self._updates) % (2 * t.INTERVAL)

    def is_a_rare_event(self, window: list[MicroBatch]) -> bool:
        """Whether a large value lies in an array that is usually next to constant, as a claim or a reward does.

        Nothing then says what size is absurd.
        """
        rare = any(
            usual.high - usual.low < t.SMALLEST_SCALE and max(usual.distance(value, 1.0) for value in own) > 1
            for micro_batch in window
            for name, tensor in numbers_in(micro_batch.batch.data).items()
            if (usual := self._ranges.of(name)) and (own := range_without_codes(tensor))
        )
        return any(self._ranks.gather(rare))

    def before_update(self, window: list[MicroBatch], vote: Vote) -> float:
        """Returns the factor by which the window's gradient is to be capped. Not collective."""
        self.learn(window, vote.largest_gradient if self._cap == 1 else 0.0)
        return self._cap

    def learn(self, window: list[MicroBatch], size: float) -> None:
        """What is usual, from a window whose gradient has that size."""
        if size > 0:
            kept = min(size, t.OUTLIER * self._typical)
            self._typical = self._typical**0.9 * kept**0.1 if self._typical else size
            if self._updates < t.YOUNG:  # the first may have been an outlier itself
                self._typical = min(self._typical, t.OUTLIER * size)
            self.largest_usual = self._objective.trend.tolerance * t.OUTLIER * self._typical
        if self._updates < t.YOUNG or self._updates % SAMPLE_EVERY == 0:
            self._ranges.sample(window[0].batch.data)
        self._updates += 1

    def _find(self, window: list[MicroBatch]) -> Found:
        found = {
            number: self._odd_arrays(own.collated(own.kept) if own.dropped else own.batch.data)
            for number, own in enumerate(window)
            if own.share
        }
        return {number: odd for number, odd in found.items() if odd}

    def _odd_arrays(self, data: Any) -> dict[str, Odd]:
        state, found = self._state, {}
        hidden = self._objective.name in state.hidden_state  # and each experiment would move that
        for name, tensor in numbers_in(data).items():
            odd = odd_value(tensor, self._ranges.of(name), self._objective.trend.tolerance)
            if odd and (odd.impossible or not hidden):
                found[name] = odd
        cleared = [
            name for name, odd in found.items() if self._updates < self._harmless.get((name, odd.impossible), (0, 0))[0]
        ]
        for name in cleared if len(cleared) == len(found) else ():
            self._note_tail(name, found.pop(name))
        return found

    def _note_tail(self, name: str, odd: Odd) -> None:
        """A heavy tail does not repeat its values. A code that has been standardised with the data does."""
        if odd.impossible or odd.usual.distance(odd.value) < t.WRECKED or len(self._kept) > t.TAIL_MEMORY:
            return
        self._kept[name, odd.value] += 1
        if self._kept[name, odd.value] == REPEATS:
            message = (
                f"The same far value keeps coming with a large gradient: {odd.describe(name)}. It is kept, as a rare "
                'event would be. If it stands for "missing", mend the data.'
            )
            self._events.warn("repeated far value", message)

    # The experiment

    def examine(self, window: list[MicroBatch], vote: Vote) -> list[Finding] | None:
        """The samples to leave out; None if there was no need to ask. If odd inputs are to blame, it sets the cap."""
        if not self.need_an_experiment(window, vote):
            return None
        findings, odd_inputs = [], []
        self._state.weights.buffers.put_back()
        with self._strategy.trials(self._objective) as run:
            for number, found in self._find(window).items():
                batch = replace(window[number])
                impossible = {name: odd for name, odd in found.items() if odd.impossible}
                if impossible and self._carry_the_gradient(batch, impossible, vote, run):
                    findings.append(self._blame(batch, number, impossible, run))
                    continue
                inputs = self._inputs_among(batch, found, vote, run)
                # A few samples whose targets are odd too may be a rare regime. A whole batch is in other units.
                suspects = {name: odd for name, odd in found.items() if name in inputs or odd.mostly}
                if inputs and self._cause_the_loss(batch, suspects, vote, run):
                    odd_inputs.append(f"{found[inputs[0]].describe(inputs[0])} on rank {self._ranks.rank}")
                else:
                    self._acquit({name: odd for name, odd in found.items() if name not in inputs})
        findings = [finding for own in self._ranks.gather(findings) for finding in own]
        odd_inputs = [text for own in self._ranks.gather(odd_inputs) for text in own]
        self._has_codes |= bool(findings)
        if odd_inputs and not findings and vote.largest_gradient > self._typical > 0:
            self._cap, self._capped = self._typical / vote.largest_gradient, self._capped + 1
            message = (
                f"Inputs far outside their usual range have made the gradient many times its usual size in "
                f"{self._capped} updates, the last at step {self._state.step}, where {odd_inputs[0]}. Such a "
                "gradient is capped to the usual size. Look for corrupt samples, or for data in other units."
            )
            self._events.warn("odd inputs", message, update=str(self._capped).rstrip("0") in ("1", "3"))
        return findings

    def _carry_the_gradient(self, batch: MicroBatch, odd: Mapping[str, Odd], vote: Vote, run: RunTrial) -> bool:
        """A code that the loss masks does not: a nudge then changes nothing, or else unmasks it and changes much."""
        codes = {(name, own.value) for name, own in odd.items()}
        if codes & self._codes:
            return True

        def nudge(array: Any, name: str) -> Any:
            return array - (array == odd[name].value) * (array // 64)

        variants = batch, _clamped(batch, odd), _changed(batch, odd, nudge)
        as_it_is, mended, nudged = (
            run(Trial(own, vote.precision, None, vote.loss_scale, altered=True)) for own in variants
        )
        is_used = nudged.loss != as_it_is.loss and math.isclose(nudged.loss, as_it_is.loss, rel_tol=0.1)
        if guilty := is_used and mended.sound and as_it_is.grad_norm > t.OUTLIER / 2 * mended.grad_norm:
            self._codes |= codes if len(self._codes) < t.TAIL_MEMORY else set()
        return guilty

    def _cause_the_loss(self, batch: MicroBatch, odd: Mapping[str, Odd], vote: Vote, run: RunTrial) -> bool:
        """Whether most of it goes when they are clamped to their usual range. That of a rare class does not."""
        as_it_is, mended = (run(Trial(own, vote.precision, altered=True)) for own in (batch, _clamped(batch, odd)))
        zero = min(0.0, self._objective.trend.center)
        return as_it_is.sound and mended.sound and as_it_is.loss - zero > t.OUTLIER * abs(mended.loss - zero)

    def _inputs_among(self, batch: MicroBatch, odd: Mapping[str, Odd], vote: Vote, run: RunTrial) -> list[str]:
        """Those whose scale shows in the model's output. That of a target does not, nor one that is normalised away."""

        def spread(names: list[str]) -> float:
            halved = _changed(batch, names, lambda array, _: array / 2)
            return run(Trial(halved, vote.precision, measures_spread=True)).spread

        possible = [name for name, own in odd.items() if not own.impossible]
        as_it_is = spread([]) if possible else 0.0
        return [name for name in possible if not math.isclose(spread([name]), as_it_is, rel_tol=1e-3)]

    def _acquit(self, odd: Mapping[str, Odd]) -> None:
        """For twice as long each time."""
        for name, own in odd.items():
            length = 2 * self._harmless.get((name, own.impossible), (0, FIRST))[1]
            self._harmless[name, own.impossible] = self._updates + length, length

    def _blame(self, batch: MicroBatch, number: int, odd: Mapping[str, Odd], run: RunTrial) -> Finding:
        healthy = self._history.recent[self._objective].healthy_batch
        give_a_layout(batch, self._history.layouts, healthy, Comparison(run, Rounding.of(self._state)))

        def holds_one(data: Any) -> bool:
            tensors = numbers_in(data)
            found = (odd_value(tensors[name], own.usual, 1.0) for name, own in odd.items() if name in tensors)
            return any(own and own.impossible for own in found)

        def mark(position: int) -> Mark | None:
            """None if another read of the sample, such as another crop, is sound."""
            read, index = self._state.lost_samples.read_again, batch.label(position)
            others = (read([index], rng.derive(index, draw)) for draw in range(OTHER_DRAWS)) if read else ()
            always = all(data is None or holds_one(data) for data in others)
            return Mark.of(batch.content([position]), None) if always else None

        guilty = [row for row in batch.kept if holds_one(batch.collated([row]))] if batch.can_be_cut else []
        finding = Finding("samples" if guilty else "batch", "corrupt", self._ranks.rank, number, layout=batch.layout)
        finding.error = next(own.describe(name) for name, own in odd.items())
        finding.positions, finding.obstacle = guilty or batch.kept, "" if batch.can_be_cut else batch.batch.why_uncut
        finding.identify_samples(batch)
        finding.marks = [mark(position) for position in guilty if batch.batch.indices is not None]
        return finding


def _changed(batch: MicroBatch, names: Container[str], change: Callable[[Any, str], Any]) -> MicroBatch:
    """The same micro-batch, whose loss sees the arrays of these names after `change`."""

    def loss(model: Any, data: Any) -> Any:
        chosen = {id(array): name for name, array in named_arrays(data) if name in names}
        changed = with_arrays(data, lambda own: change(own, chosen[id(own)]) if id(own) in chosen else own, {})
        return batch.loss(model, changed)

    return replace(batch, loss=loss)


def _clamped(batch: MicroBatch, odd: Mapping[str, Odd]) -> MicroBatch:
    return _changed(batch, odd, lambda array, name: array.clip(*odd[name].usual))
