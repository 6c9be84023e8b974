"""A micro-batch that can be run again, whole or in part."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from resilient.guard.layouts import Layout, guess_size
from resilient.packing import tensors_in

LossFunction = Callable[[Any, Any], Any]


@dataclass(slots=True)
class Batch:
    """A batch, with what its loader knows about it."""

    data: Any
    indices: Sequence[int] | None = None  # in the dataset, a sample each
    filled: float = 1.0  # the part of a full batch that the loader could fill; at 0 there is no data
    take: Callable[[Sequence[int]], Any] | None = None  # collates some of the samples anew
    name: Callable[[int], str] | None = None
    seed: int | None = None  # that the global generators have just been given, which spares a copy of their state
    samples: Sequence[Any] | None = None  # that `take` has still to collate, in place of `data`
    quarantines: bool = False  # the guard is to keep guilty indices out, since the loader does not

    @staticmethod
    def of_samples(samples: Sequence[Any], collate: Callable[[list[Any]], Any], indices: Sequence[int] | None) -> Batch:
        """They are collated inside the step, so that a sample that breaks `collate` is found like any other."""
        return Batch(None, indices, take=lambda rows: collate([samples[row] for row in rows]), samples=samples)


@dataclass(frozen=True)
class MemoryPlan:
    """An exact way to run a micro-batch in less memory."""

    splits: int = 1  # it is run in this many parts
    summed: bool = False  # the parts' losses add up; otherwise they are averaged
    denominators: tuple[int, ...] = ()  # the loss's own, any of which weighs the parts; with none, their samples do
    lengths: frozenset[int] = frozenset()  # how many denominators the parts had; other numbers are another loss
    general: bool = True  # it may be used for other batches, since no count of the loss is left unexplained
    same_buffers: bool = False  # forward moves them regardless of the data, as spectral norm does, so only once
    offload: bool = False  # the activations wait for backward in host memory
    layout: Layout | None = None


WHOLE = MemoryPlan()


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
    _size: int | None = None

    @property
    def size(self) -> int:
        if self.layout and (size := self.layout.size(self.batch.data)):
            return size
        if self._size is None:
            listed = self.batch.indices if self.batch.samples is None else self.batch.samples
            self._size = guess_size(self.batch.data) if listed is None else len(listed)
        return self._size

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(self.batch.data))

    @property
    def can_be_cut(self) -> bool:
        return self.batch.take is not None or self.layout is not None

    @property
    def is_whole(self) -> bool:
        """Whether it is run as it came, in one forward."""
        return not self.dropped and self.plan.splits == 1

    @property
    def kept(self) -> list[int]:
        return [position for position in range(self.size) if position not in self.dropped]

    @property
    def filled(self) -> float:
        return self.batch.filled * (len(self.kept) / self.size if self.dropped else 1)

    @property
    def share(self) -> float:
        """Its weight in the window. In a mean over samples, each that is left counts the same as any other.

        Any other loss counts whole, as it would in the user's own loop if the batch had come without those samples.
        """
        filled = self.filled
        return filled if self.sample_mean or not filled else 1.0

    def select(self, positions: Sequence[int] | None, smallest: int = 1) -> Any:
        """Some samples, or with None the batch as it came. Too few for BatchNorm are repeated."""
        batch = self.batch
        if positions is None or list(positions) == list(range(self.size)):
            if batch.take and batch.samples is not None:
                batch.data = batch.take(range(self.size))
            data = batch.data
            if type(data) is dict:  # a loss may pop its labels
                return data.copy()
            return copy.copy(data) if isinstance(data, (dict, list, UserDict)) else data
        if len(positions) < smallest:
            positions = list(positions) * smallest
        if batch.take:
            return batch.take(positions)
        assert self.layout is not None
        return self.layout.take(batch.data, positions)

    def parts(self, positions: Sequence[int] | None = None) -> list[Sequence[int] | None]:
        """The positions of each forward that it takes to run `positions`; by default, the samples that are kept."""
        if positions is None and self.is_whole:
            return [None]
        rows = self.kept if positions is None else list(positions)
        length = -(-self.size // self.plan.splits) if self.plan.splits > 1 else max(len(rows), 1)
        return [rows[start : start + length] for start in range(0, len(rows), length)]

    def leave_out(self, indices: Container[int], layout: Layout | None) -> None:
        """The samples with these indices in the dataset, if the batch is known to have `layout` or needs none."""
        own = self.batch.indices if self.batch.indices is not None else ()
        positions = {position for position in range(len(own)) if self.label(position) in indices}
        if positions and (self.batch.take or len(own) == 1):
            self.dropped = positions
        elif positions and layout and layout.size(self.batch.data) == len(own):
            self.dropped, self.layout = positions, layout

    def for_next_loss(self, loss: LossFunction, rng_state: dict[str, Any]) -> MicroBatch:
        """The same data, collated once, and without the samples that this loss has found bad."""
        batch = self.batch if self.batch.data is None else replace(self.batch, samples=None)
        return MicroBatch(loss, batch, rng_state, self.layout, dropped=set(self.dropped), _size=self.size)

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
