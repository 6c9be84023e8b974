"""A micro-batch that can be run again, whole or in part.

Its first pass gets the caller's own objects, as in a plain loop. Any other gets a copy of what those were before.
"""

from __future__ import annotations

import copy
import math
from collections import UserDict
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from resilient.common.nests import copy_of, named_arrays, same
from resilient.guard.step.layouts import Layout, guess_size
from resilient.guard.step.originals import Keeper, Original, copy_if_simple

LossFunction = Callable[[Any, Any], Any]
ReadAgain = Callable[[Sequence[int], int], Any]  # a batch of these indices, with this seed; None if it cannot be read
NO_LAYOUT = "no axis of the batch could be shown to run over independent samples"
OTHER_STATE = ""  # among the checksums of the buffers, the name of that of all else that forward moves


@dataclass(slots=True)
class Collator:
    """Collates copies of some samples, since `collate` or the loss may change them."""

    samples: Sequence[Any]
    collate: Callable[[list[Any]], Any]

    @property
    def has_copies(self) -> bool:
        """Otherwise the samples are just a range of numbers, and `collate` holds the data."""
        return not isinstance(self.samples, range)

    def __call__(self, rows: Sequence[int]) -> Any:
        return self.collate([copy_of(self.samples[row]) for row in rows])


@dataclass(slots=True)
class Batch:
    """A batch, with what its loader knows about it."""

    data: Any
    indices: Sequence[int] | None = None  # in the dataset, a sample each
    filled: float = 1.0  # the part of a full batch that the loader could fill; at 0 there is no data
    take: Callable[[Sequence[int]], Any] | None = None  # collates some of the samples anew
    name: Callable[[int], str] | None = None
    seed: int | None = None  # that the global generators have just been given, which spares a copy of their state
    collator: Collator | None = None  # the same as `take`, if that makes the whole of `data` too
    originals: tuple[Original, ...] = ()  # of the caller's objects, once a loss has had those
    unchecked: tuple[Original, ...] = ()  # of what any loss has had, until it is known whether `take` still holds
    last_given: Original | None = None  # of what a named loss has had in its last pass or trial
    why_uncut: str = NO_LAYOUT  # what to say if it cannot be taken apart; a caller may add its own advice
    suspect: bool = False  # it may hold an index that would cost the device, so it is run with checked indices
    idle: bool = False  # it is empty by design, since this rank has a micro-batch fewer than others

    @staticmethod
    def of_samples(samples: Sequence[Any], collate: Callable[[list[Any]], Any], indices: Sequence[int] | None) -> Batch:
        """They are collated inside the step, so that a sample that breaks `collate` is found like any other."""
        collator = Collator(samples, collate)
        return Batch(None, indices, take=collator, collator=collator)

    @property
    def samples(self) -> Sequence[Any] | None:
        return self.collator.samples if self.collator else None


class Given(NamedTuple):
    """What a named loss had in its last pass, and the next one goes on with."""

    positions: Sequence[int] | None
    data: Any
    original: Original


@dataclass(frozen=True)
class MemoryPlan:
    """An exact way to run a micro-batch in less memory."""

    splits: int = 1  # it is run in this many parts
    summed: bool = False  # the parts' losses add up; otherwise they are averaged
    denominators: tuple[int, ...] = ()  # the loss's own, any of which weighs the parts; with none, their samples do
    lengths: frozenset[int] = frozenset()  # how many denominators the parts had; other numbers are another loss
    general: bool = True  # it may be used for other batches, since no count of the loss is left unexplained
    same_buffers: bool = False  # forward moves its state regardless of the data, as spectral norm does, so only once
    offload: bool = False  # the activations wait for backward in host memory
    layout: Layout | None = None


WHOLE = MemoryPlan()
COPIED = (Original(None),)  # for the originals of a batch that shares nothing with the caller's objects


@dataclass(slots=True)
class MicroBatch:
    """One micro-batch of a window, with all that it takes to run it again."""

    loss: LossFunction
    batch: Batch
    rng_state: dict[str, Any]
    layout: Layout | None = None  # shown by experiment to be right; a batch that has `take` needs none
    plan: MemoryPlan = WHOLE
    sample_mean: bool | None = None  # whether the loss is a plain mean over the samples, once that is known
    dropped: set[int] = field(default_factory=set)
    spoilt: bool = False  # the loss has changed it in place, and there is no copy to run again
    _size: int | None = None
    _given: Given | None = None

    @property
    def size(self) -> int:
        if self.layout and (size := self.layout.size(self.batch.data)):
            return size
        if self._size is None:
            batch = self.batch
            listed = batch.collator.samples if batch.collator else batch.indices
            self._size = guess_size(batch.data) if listed is None else len(listed)
        return self._size

    @property
    def nbytes(self) -> int:
        return sum(
            math.prod(own.shape) * own.itemsize
            for _, own in named_arrays(self.batch.data)
            if not getattr(own, "is_nested", False)
        )

    @property
    def can_be_cut(self) -> bool:
        self._check_take()
        return self.batch.take is not None or self.layout is not None

    @property
    def is_whole(self) -> bool:
        """Whether it is run as it came, in one forward."""
        return not self.dropped and (self.plan.splits == 1 or not self.can_be_cut)

    @property
    def is_as_it_came(self) -> bool:
        """Whole, full and under no suspicion."""
        batch = self.batch
        is_whole = self.plan is WHOLE and not self.dropped or self.is_whole
        return is_whole and batch.filled == 1 and not (self.spoilt or batch.suspect)

    @property
    def kept(self) -> list[int]:
        return [position for position in range(self.size) if position not in self.dropped]

    @property
    def filled(self) -> float:
        if self.spoilt:
            return 0.0
        return self.batch.filled * (len(self.kept) / self.size if self.dropped else 1)

    @property
    def share(self) -> float:
        """Its weight in the window. In a mean over samples, each that is left counts the same as any other.

        Any other loss counts whole, as it would in the user's own loop if the batch had come without those samples.
        """
        filled = self.filled
        return filled if self.sample_mean or not filled else 1.0

    def offer(self, positions: Sequence[int] | None, smallest: int, keeper: Keeper | None) -> Any:
        """What the loss is to be called with. Only a pass that is no experiment has a `keeper`."""
        batch, is_named = self.batch, isinstance(self.loss, Named)
        if keeper and positions is None and not batch.originals:
            data, original = self._hand_over(keeper), batch.originals[-1]
        elif is_named:
            original = Original(data := self.select(positions, smallest))
        else:
            return self.select(positions, smallest)
        if is_named:
            batch.last_given = original
            self._given = Given(positions, data, original) if keeper else self._given
        return data

    def offer_if_simple(self) -> Any:
        """A quicker first `offer`, to the only loss, of a batch that nobody can collate anew. None for any other."""
        batch, data = self.batch, self.batch.data
        if batch.take or (kept := copy_if_simple(data)) is None:
            return None
        batch.data, batch.originals = kept, COPIED
        return data if type(data) is tuple else data.copy()

    def _hand_over(self, keeper: Keeper) -> Any:
        """The caller's own objects. From now on the batch holds their originals."""
        batch, data = self.batch, self.batch.data
        if collator := batch.collator:
            samples = collator.samples
            batch.originals = (keeper.keep(samples, self._users()[0]),)
            collator.samples = batch.originals[0].value
            data = collator.collate(list(samples))
        if isinstance(data, (dict, list, UserDict)):  # a loss may pop its labels from a batch that comes again
            data = data.copy() if type(data) in (dict, list) else copy.copy(data)
        original = keeper.keep(data, self.loss.name if isinstance(self.loss, Named) else None)
        batch.data, batch.originals = original.value, (*batch.originals, original)
        batch.unchecked += (original,)
        return data

    def _users(self) -> tuple[object, object]:
        """What a `Keeper` knows the code by that gets the samples, and the code that gets the batch."""
        name = self.loss.name if isinstance(self.loss, Named) else None
        return ("collate", name), name

    def tell(self, keeper: Keeper) -> None:
        """Whether the pass that has just ended has changed the batch."""
        batch = self.batch
        if batch.originals and (batch.originals[0].is_large or batch.originals[-1].is_large):
            for original, user in zip(batch.originals, self._users()[not batch.collator :]):
                keeper.learn(original, user)
                self.spoilt |= original.is_spoilt(compare=False)

    def is_intact(self) -> bool:
        """Whether it can be run again as it came."""
        return not any(original.is_spoilt() for original in self.batch.originals)

    def changes_shared_batch(self) -> bool:
        """Whether its loss has been seen to change a batch that other losses may get after it."""
        return self.batch.last_given is not None and self.batch.last_given.has_changed()

    def _check_take(self) -> None:
        """Forget a `take` that knows nothing of an earlier loss's changes, or whose samples a loss has changed."""
        batch = self.batch
        unchecked, batch.unchecked = batch.unchecked, ()
        has_copies = batch.collator is not None and batch.collator.has_copies
        if batch.take is None or has_copies or not any(original.has_changed() for original in unchecked):
            return
        with suppress(Exception):
            if same(batch.take(range(self.size)), batch.data):
                return
        batch.take = batch.collator = None

    def select(self, positions: Sequence[int] | None, smallest: int = 1) -> Any:
        """A copy of some samples, or with None of the batch as it came. Too few for BatchNorm are repeated."""
        self._check_take()
        batch = self.batch
        if positions is None or list(positions) == list(range(self.size)):
            if batch.collator:
                batch.data = batch.collator(range(self.size))
            return copy_of(batch.data)
        if len(positions) < smallest:
            positions = list(positions) * smallest
        if batch.take:
            return copy_of(batch.take(positions))
        assert self.layout is not None
        return copy_of(self.layout.take(batch.data, positions))

    def collated(self, positions: Sequence[int] | None) -> Any:
        """As `select`, but None if they cannot be collated."""
        with suppress(Exception):
            return self.select(positions)
        return None

    def content(self, positions: Sequence[int]) -> Any:
        """Of some samples, without the padding of their company if that can be had."""
        collator = self.batch.take
        if isinstance(collator, Collator) and collator.has_copies:
            return [collator.samples[position] for position in positions]
        return self.collated(positions)

    def parts(self, positions: Sequence[int] | None = None) -> list[Sequence[int] | None]:
        """The positions of each forward that it takes to run `positions`; by default, the samples that are kept."""
        if positions is None and self.is_whole:
            return [None]
        rows = self.kept if positions is None else list(positions)
        length = -(-self.size // self.plan.splits) if self.plan.splits > 1 else max(len(rows), 1)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    def leave_out(self, suspects: Container[int], is_bad: Callable[[int, Any], bool], layout: Layout | None) -> None:
        """Those samples with indices among the `suspects` for which `is_bad(index, content)`.

        That takes a batch which is known to have `layout`, or needs none.
        """
        own = self.batch.indices if self.batch.indices is not None else ()
        if not (positions := [position for position in range(len(own)) if self.label(position) in suspects]):
            return
        if not (self.can_be_cut or len(own) == 1):
            if not (layout and layout.size(self.batch.data) == len(own)):
                return
            self.layout = layout
        self.dropped = {position for position in positions if is_bad(self.label(position), self.content([position]))}

    def for_next_loss(self, loss: LossFunction, rng_state: dict[str, Any]) -> MicroBatch:
        """The data as this loss has left it, collated once, and without the samples that it has found bad."""
        given, batch = self._given, replace(self.batch, originals=(), last_given=None)
        if given and given.positions is None:
            batch = replace(batch, data=given.data, collator=None, unchecked=(*batch.unchecked, given.original))
        elif given and self.share and given.original.has_changed():
            return self._with_what_is_left(loss, rng_state, given)
        elif batch.data is not None:
            batch = replace(batch, data=copy_of(batch.data), collator=None)
        return MicroBatch(loss, batch, rng_state, self.layout, dropped=set(self.dropped), _size=self.size)

    def _with_what_is_left(self, loss: LossFunction, rng_state: dict[str, Any], given: Given) -> MicroBatch:
        """This loss has changed a part of the batch. That will do only if it is all that was kept."""
        rows, batch = list(given.positions or ()), self.batch
        indices = None if batch.indices is None else [self.label(row) for row in rows]
        filled = self.filled if rows == self.kept else 0.0
        rest = Batch(given.data, indices, filled, name=batch.name, why_uncut=batch.why_uncut)
        return MicroBatch(loss, rest, rng_state, _size=len(rows))

    def label(self, position: int) -> int:
        return position if self.batch.indices is None else int(self.batch.indices[position])


@dataclass
class Named:
    """One of several losses. They may all come from one piece of code."""

    name: str
    loss: LossFunction

    def __call__(self, models: Any, batch: Any) -> Any:
        return self.loss(models, batch)


def name_of(loss: LossFunction) -> str:
    """Is the same for every closure, lambda or partial that one piece of code makes."""
    if isinstance(loss, Named):
        return f"{loss.name}/{name_of(loss.loss)}"
    while isinstance(loss, partial):
        loss = loss.func
    code = getattr(loss, "__code__", None)
    return f"{getattr(loss, '__qualname__', type(loss).__qualname__)}:{code.co_firstlineno if code else 0}"
