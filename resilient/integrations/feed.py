"""Hands a host its batches, and after a rollback the same ones again, so that an epoch still covers all its data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch

from resilient.common import detours
from resilient.common.detours import ENDLESS, FOLLOWED, LEFT_OUT, PASSED_OVER, Detours, Reordered
from resilient.common.schema import COUNT, WHOLE, Kind, maybe
from resilient.guard import rng
from resilient.guard.engine import Engine
from resilient.guard.events import Failure
from resilient.integrations.bad_samples import BadSamples
from resilient.integrations.labels import Labelled
from resilient.integrations.loaders import CPU, Shuffling, digest_of, is_stream, on_the_host, reads_ahead, skipping
from resilient.integrations.reader import Label


def _is_a_state(value: Any) -> bool:
    try:
        torch.Generator().set_state(value.cpu())
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


_STATES = [Kind("a generator's state", _is_a_state)]
FORM = {
    "epoch": COUNT,
    "slot": COUNT,
    "base": WHOLE,
    "detours?": detours.FORM,
    "opening?": _STATES,
    "beginning?": maybe(_STATES),
}


class Source(NamedTuple):
    """Where the batches of an epoch come from."""

    loaders: Sequence[Any]
    open: Callable[[], Iterator[Labelled]]
    skipped: int = 0  # batches at the start, which `open` leaves out


class Epoch:
    """Owns what it takes to read one epoch again, and the order in which its batches come."""

    def __init__(self, number: int, source: Source, opening: Shuffling, length: int | None, base: int = 0) -> None:
        self.number, self.source, self.opening, self.length = number, source, opening, length
        self.base = base  # the batch that the source gives first
        self.is_stream = any(map(is_stream, source.loaders))
        self.beginning: Shuffling | None = None  # just before the first batch was read
        self.saved_beginning: list[torch.Tensor] | None = None  # as much of that as a checkpoint has kept
        self.digest: int | None = None  # of that batch, in a stream
        self.detours = Detours()
        self.reached = 0  # the slot at which the host left it
        self.following: Epoch | None = None  # only bookmarks hold earlier epochs, which are freed along with them


class Feed:
    """An iterator over the present epoch. Owns the host's place in the data. All ranks call the same methods.

    To go back, it opens the loader as it was opened before, and passes what the weights have kept. A stream that then
    starts with another batch cannot be read again, and goes on from where it is.
    """

    def __init__(self, engine: Engine, bad_samples: BadSamples) -> None:
        self._engine, self._bad_samples = engine, bad_samples
        self.labels: dict[int, Label | None] = {}  # by slot, of the batches that the host has yet to train on
        self.epoch: Epoch | None = None
        self.slot = 0  # of the next batch
        self.saved: Mapping[str, Any] | None = None  # the place in a checkpoint from after a rollback, until it is used
        self.keeps_order = False  # no batch is moved or left out after a rollback
        self.always_saves_place = False  # where the host would begin a resumed epoch again
        self._reader: Reordered[Any] | None = None
        self._reading: Epoch | None = None  # whose batches the reader gives
        self._is_open = False  # the reader is at the present place
        self._undone = 0  # batches that rollbacks have taken back since then
        self._repeats = True
        self._probe: Iterator[Any] | None = None  # kept, since closing it could close what both iterators read

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        self.open()
        assert self._reader is not None
        batch, label = next(self._reader)
        self.labels[self.slot] = label
        if label:
            self._bad_samples.note(label)
        self.slot += 1
        return batch

    def open(self) -> None:
        """After a rollback, bring the loader to the present place. Collective."""
        if not self._is_open:
            self._open_again()

    @property
    def is_ahead(self) -> bool:
        """Whether the loader may have given batches that are yet to come."""
        if not (self._repeats and self.epoch and self._reader):
            return False
        return not self._is_open or self._reader.unread > self.slot or self.slot == self.epoch.base

    def begin(self, epoch: Epoch, slot: int, batches: Iterator[Labelled] | None, begun: bool = False) -> None:
        """The host starts `epoch` at `slot`. If it has opened the source it gives `batches`, and may have `begun` them.

        A resumed epoch takes its order from `saved`.
        """
        number, source = epoch.number, epoch.source
        if before := self.epoch:
            before.reached = self.slot
        self.slot, self.labels = slot, {}
        self._bad_samples.name_after(source.loaders)
        if before and before.following and before.following.number == number and self._repeats:
            self.epoch, self._is_open = before.following, False  # it was under way when the run was rolled back
            self._probe = batches
            return
        self.epoch = epoch
        if before:
            before.following = epoch
        if (saved := self._take_saved(number)) is not None:
            epoch.base, epoch.detours = saved["base"] + source.skipped, Detours(saved.get("detours"))
            if not epoch.is_stream and "opening" in saved:
                epoch.opening.torch_states, epoch.saved_beginning = saved["opening"], saved.get("beginning")
                self._is_open = False
                return
        self._read(self._noting_the_first(epoch, source.open() if batches is None else batches, begun), epoch.base)

    def to_skip(self, number: int, slot: int) -> int:
        """How many batches a source may leave out, if the epoch of that number is about to begin at `slot`."""
        if self.saved and self.saved["epoch"] == number:
            return max(0, Detours(self.saved.get("detours")).first_needed(slot) - int(self.saved["base"]))
        return slot

    def _take_saved(self, number: int) -> Mapping[str, Any] | None:
        saved, self.saved = self.saved, None
        return saved if saved and saved["epoch"] == number else None

    def _noting_the_first(self, epoch: Epoch, batches: Iterator[Any], begun: bool) -> Iterator[Any]:
        def first() -> Iterator[Any]:
            epoch.beginning = None if begun else Shuffling(epoch.source.loaders, opening=False)
            for batch in islice(batches, 1):
                epoch.digest = digest_of(batch) if epoch.is_stream else None
                yield batch

        return chain(first(), _without_iter(batches))

    def _read(self, batches: Iterator[Any], first: int) -> None:
        assert self.epoch is not None
        self._reader = Reordered(self.epoch.detours, batches, first, self.slot, on_the_host)
        self._reading, self._is_open, self._undone = self.epoch, True, 0

    def _open_again(self) -> None:
        """Collective."""
        assert self.epoch is not None
        epoch, reseeded = self.epoch, rng.capture(CPU)
        try:
            if self._repeats:
                self._read_again(epoch)
            if not self._repeats:
                self._go_on(epoch)
        finally:
            rng.restore(reseeded, CPU)

    def _read_again(self, epoch: Epoch) -> None:
        loaders, ranks = epoch.source.loaders, self._engine.ranks
        present, needed = Shuffling(loaders, opening=True), epoch.detours.first_needed(self.slot)
        seed = rng.derive(self._engine.state.counters.rollbacks, ranks.rank, epoch.number, self.slot)
        if not epoch.is_stream:
            self._reader = self._probe = None  # their workers end before the new ones start
        epoch.opening.put_back()
        with skipping(loaders, max(needed - epoch.base, 0), seed) as skipped:
            batches = _without_iter(epoch.source.open())
            if epoch.saved_beginning and not epoch.beginning:
                epoch.beginning = Shuffling(loaders, opening=False)
                epoch.beginning.torch_states = epoch.saved_beginning
            if epoch.beginning:
                epoch.beginning.put_back()
            first = list(islice(batches, 1))
        if epoch.is_stream:
            self._repeats = all(ranks.gather(epoch.digest is None or [*map(digest_of, first)] == [epoch.digest]))
        if self._repeats:
            unread, batches = epoch.base + skipped, chain(first, batches)
            unread += sum(1 for _ in islice(batches, max(needed - unread, 0)))
            self._read(batches, unread)
        else:
            assert self._reader is not None
            present.put_back()
            taken = len(first) + reads_ahead(loaders[0])
            self._probe, self._undone = batches, self._undone + taken
            self._reader.unread += taken

    def _go_on(self, epoch: Epoch) -> None:
        """With the iterator that was being read. An epoch that would end too soon runs into the next pass."""
        assert self._reader is not None and self._reading is not None
        engine, batches = self._engine, self._reader.batches
        if self._undone:
            message = PASSED_OVER.format(engine.state.step, f"{self._undone} batches")
            engine.events.warn(f"passed over {engine.state.counters.rollbacks}", message)
        epoch.base = self.slot - (self._reader.unread - self._reading.base)
        epoch.detours, epoch.following = Detours(), None
        if epoch.length is not None or not self.slot:
            batches = chain(batches, chain.from_iterable(_without_iter(epoch.source.open()) for _ in range(1)))
        self._read(batches, self.slot)

    # Going back

    def go_back(self, epoch: Epoch, slot: int, reached: int, window: int, steps_left: int | None) -> None:
        """To that `slot` of that `epoch`, from the slot that the host has `reached` in the present one.

        `steps_left` is None if the run ends here. An update takes `window` batches.
        """
        assert self.epoch is not None
        self.epoch.reached, epochs = reached, [epoch]
        while epochs[-1] is not self.epoch and (following := epochs[-1].following):
            epochs.append(following)
        undone = [range(slot if own is epoch else 0, own.reached) for own in epochs]
        self._undone += sum(map(len, undone)) + self.slot - reached
        self.epoch, self.slot, self._is_open = epoch, slot, False
        if steps_left is None or self.keeps_order or not self._repeats:
            return
        for number, own in enumerate(epochs):
            failure = own.reached + sum(map(len, undone[number + 1 :]))
            end = max(undone[number].start + steps_left * window, own.reached, 2 * window)
            slots = range(min(end, ENDLESS if own.length is None else own.length))
            for batch in own.detours.after_failure(undone[number], failure, slots, window):
                text = FOLLOWED.format(f"batch {batch} of epoch {own.number}")
                self._engine.events.announce("skip", Failure("data", text), LEFT_OUT)
            steps_left -= -(-len(undone[number]) // window)

    def is_left_out(self, slot: int) -> bool:
        return self.epoch is not None and self.epoch.detours.batch_at(slot) in self.epoch.detours.left_out

    def state_dict(self) -> Mapping[str, Any] | None:
        """None until a rollback, since the host resumes a healthy run in its own way."""
        if (epoch := self.epoch) is None or not (self.always_saves_place or self._engine.state.counters.rollbacks):
            return self.saved
        return {
            "epoch": epoch.number,
            "slot": self.slot,
            "base": epoch.base - epoch.source.skipped,
            "detours": epoch.detours.state_dict(),
            "opening": epoch.opening.torch_states,
            "beginning": epoch.beginning.torch_states if epoch.beginning else epoch.saved_beginning,
        }


def _without_iter(batches: Iterator[Any]) -> Iterator[Any]:
    """Some iterators start over when `iter` is called on them."""
    return map(next, repeat(batches))
