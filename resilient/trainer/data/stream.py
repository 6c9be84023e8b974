"""The resumable streams of training batches. They keep no random state: all randomness derives from their counts."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence, Sized
from functools import cached_property, partial
from typing import Any, NamedTuple

from resilient.common.detours import ENDLESS, Detours, Reordered
from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.recovery.quarantine import Quarantine, sample_namer
from resilient.guard.step.batches import Batch
from resilient.recipe import Recipe
from resilient.trainer.data.fatal_samples import Loader
from resilient.trainer.data.iterable import Drawn, Pass, PassHistory, assemble
from resilient.trainer.data.loading import Loaded, Reader, Request, is_iterable
from resilient.trainer.data.order import Order
from resilient.trainer.data.outages import PatientLoader
from resilient.trainer.data.waiting import Waiter
from resilient.trainer.settings import Job

Place = dict[str, Any]


class Stream:
    """Over a map-style dataset.

    A batch has a part for each rank of the whole job. If nodes are missing, the parts of a window's batches are dealt
    to the ranks that are left, in turn. So the micro-batches, their seeds and the saved place stay what they were.
    """

    def __init__(self, recipe: Recipe, job: Job, waiter: Waiter, quarantine: Quarantine, smallest: int) -> None:
        settings, ranks = job.settings, waiter.ranks
        self.recipe, self.runner, self.seed, self.ranks = recipe, settings.runner, settings.seed, ranks
        self.waiter = waiter
        self.quarantine, self.name = quarantine, sample_namer(recipe.train_data)
        self.reader = Reader(recipe.train_data, recipe.collate, min(smallest, self.runner.train_batch_size))
        self.size = None if is_iterable(recipe.train_data) else len(recipe.train_data)
        quarantine.hand_to_loader(job.folder / "quarantine.tsv" if ranks.first else None, self.name, self.size)
        self.loader = Loader(self.reader, waiter, self.runner.num_workers, job.folder, "train")
        self.source = PatientLoader(self.loader, self.size or 0, settings.recovery.max_bad_share, quarantine.entries)
        self.parts = job.full_size or ranks.size
        self.stride = self.runner.train_batch_size * self.parts
        in_a_window = self.parts * self.runner.gradient_accumulation_steps
        self.window = -(-in_a_window // ranks.size)  # its turns; a rank may sit out the last
        self._own = [number % self.parts for number in range(ranks.rank, in_a_window, ranks.size)]  # a part each turn
        self._turn = 0
        self.position = 0  # samples handed out, over all ranks; a rollback does not rewind it
        self.slot = 0  # of the next batch in the order of training; a rollback rewinds it
        self.detours = Detours()
        self.rollbacks = 0  # they reseed augmentation and dropout
        self._shuffle = 0  # which order; it is 0 unless an earlier release has shuffled anew
        self._mixing = False  # of epochs in length buckets, if an earlier release began the run
        self._ahead: Generator[Loaded, None, None] | None = None
        if self.size == 0:
            raise InputError("the recipe's train_data is empty")
        if job.full_size and self.size is None and getattr(recipe.train_data, "sharded", False):
            raise InputError(
                "runner.min_nodes needs train_data that is not sharded, or a lost node's share would be lost"
            )
        if recipe.lengths is not None and len(recipe.lengths) != self.size:
            raise InputError(f"the recipe gives {len(recipe.lengths)} lengths for {self.size} training samples")

    @property
    def must_start(self) -> bool:
        """Whether the next batch may rightly take long."""
        return self._ahead is None and self.runner.num_workers > 0

    def seed_for(self, purpose: str, position: int, part: int) -> int:
        return rng.derive(self.seed, self.rollbacks, part, purpose, position)

    def reseed(self, rollbacks: int) -> None:
        self.rollbacks = rollbacks
        self.close()

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = None

    def sits_out(self) -> bool:
        """Ask before each `next`. If no part is left for this rank in the window, that uses up its turn."""
        if idle := self._turn == len(self._own):
            self._turn = 0
        return idle

    def next(self) -> tuple[Batch, Loaded]:
        """The next micro-batch. The global generators are left seeded for its forward."""
        self.slot, part = next(self._slots()), self._own[self._turn]
        loaded = self._load(part)
        rng.seed(seed := self.seed_for("model", self.position, part), self.ranks.device)
        self._turn = (self._turn + 1) % self.window
        if self._is_last(part):
            self.position += self.stride
            self.slot += 1
        share = len(loaded.indices) / self.runner.train_batch_size
        return Batch(loaded.data, loaded.indices, share, partial(self._take, loaded), self.name, seed), loaded

    def _slots(self) -> Iterator[int]:
        """Those to come, but for the ones whose batch is left out."""
        detours = self.detours
        return (slot for slot in itertools.count(self.slot) if detours.batch_at(slot) not in detours.left_out)

    def _is_last(self, part: int) -> bool:
        """Of this rank's parts of a batch. It has at least one of each."""
        return part + self.ranks.size >= self.parts

    def _to_come(self, batches: Iterator[tuple[int, int]], turn: int) -> Iterator[tuple[int, int, int]]:
        """The slot, the position and the part of each micro-batch of this rank, from `turn` on."""
        batch = next(batches)
        for part in itertools.chain(self._own[turn:], itertools.cycle(self._own)):
            yield *batch, part
            if self._is_last(part):
                batch = next(batches)

    def _order(self) -> Order:
        assert self.size is not None
        return Order(self.size, self.stride, rng.derive(self.seed, self._shuffle), self.recipe.lengths, self._mixing)

    def _load(self, part: int) -> Loaded:
        if self.quarantine.any_fatal and not self.loader.workers:
            self.loader.isolate()
            self.close()
        if self._ahead is None:
            self._request = partial(self._request_in, self._order())
            batches = zip(self._slots(), itertools.count(self.position, self.stride))
            requests = itertools.starmap(self._request, self._to_come(batches, self._turn))
            self._ahead = self.source.batches(requests, pin=self.ranks.device.type == "cuda")
        loaded = next(self._ahead)
        if self.loader.workers and self.quarantine.entries:
            request = self._request(self.slot, self.position, part)
            if request != loaded.request:  # the quarantine has grown since the workers were asked
                return self.source.read(request)
        return loaded

    def _request_in(self, order: Order, slot: int, position: int, part: int) -> Request:
        size, seed = self.runner.train_batch_size, self.seed_for("data", position, part)
        indices = order.at(self.detours.batch_at(slot) * self.stride)[part * size :][:size]
        if not self.quarantine.entries:
            return Request(tuple(indices), seed)
        # A resumed run meets the window in which a sample was found again, and must treat it as it did then.
        window_end = position + self.stride * self.runner.gradient_accumulation_steps
        known, dropped = (self.quarantine.of_kind(indices, "content", until) for until in (position, window_end))
        skipped = known | self.quarantine.of_kind(indices, "fatal")  # an unreadable one is tried each time it comes
        return Request(tuple(i for i in indices if i not in skipped), seed, dropped - known)

    def _take(self, loaded: Loaded, rows: Sequence[int]) -> Any:
        state = rng.capture(self.ranks.device)
        try:
            if loaded.samples is None:
                loaded.samples = self.source.samples_of(loaded)
            return self.reader.collate([loaded.samples[row] for row in rows], loaded.request.seed)
        finally:
            rng.restore(state, self.ranks.device)

    # Going back

    def place(self) -> Place:
        """Where it is, for `go_to`."""
        slot = self.slot
        behind = slot - self.detours.first_needed(slot)
        return {"cursor": slot * self.stride, "stride": self.stride, "behind": behind, "shuffle": self._shuffle}

    def go_to(self, place: Place) -> None:
        self.close()
        cursor = place["cursor"]
        if place["stride"] != self.stride:  # the batch has changed size, and those that were moved must not be lost
            cursor -= place["behind"] * place["stride"]
        if place["shuffle"] != self._shuffle:
            self._shuffle, self.detours = place["shuffle"], Detours()
        self.slot, self._turn = max(cursor, 0) // self.stride, 0

    def go_back(self, place: Place) -> int:
        """Collective. Returns the number of samples that cannot be read again, and are passed over."""
        self.go_to(place)
        return 0

    def avoid_failure(self, failure: int, steps_left: int) -> list[int]:
        """The run has gone back from the slot `failure`. Returns the batches that are left out from now on."""
        window, left_out = self.runner.gradient_accumulation_steps, []
        end, slot = max(failure, self.slot + steps_left * window), self.slot
        while slot < failure:
            epoch = self._epoch_of(slot)
            within_the_run = range(epoch.start, min(epoch.stop, max(end, epoch.start + 2 * window)))
            left_out += self.detours.after_failure(range(self.slot, failure), failure, within_the_run, window)
            slot = epoch.stop
        return left_out

    def _epoch_of(self, slot: int) -> range:
        """Its slots. A batch belongs to the epoch in which it begins."""
        data = self.recipe.train_data
        if not isinstance(data, Sized) or getattr(data, "sharded", False) or not len(data):
            return range(ENDLESS)
        epoch = slot * self.stride // len(data)
        return range(-(-epoch * len(data) // self.stride), -(-(epoch + 1) * len(data) // self.stride))

    def describe(self, batch: int) -> str:
        """All its samples, on all ranks."""
        names = {index: self.name(index) for index in self._order().at(batch * self.stride)}
        return "samples " + ", ".join(name if name == str(i) else f"{i} ({name})" for i, name in names.items())

    def state_dict(self) -> dict[str, Any]:
        """Collective."""
        return {**self.place(), "position": self.position, "detours": self.detours.state_dict(), "mixing": self._mixing}

    def fits_any_ranks(self, state: Mapping[str, Any]) -> bool:
        """Whether another number of ranks can go on from that saved state."""
        return True

    def saved_place(self, state: Mapping[str, Any]) -> Place:
        """This rank's place in a saved state."""
        return dict(state)

    def load_state_dict(self, state: Mapping[str, Any], rollbacks: int) -> None:
        self.position, self.rollbacks, self._mixing = state["position"], rollbacks, bool(state["mixing"])
        if self.size is not None:
            self.position -= self.position % self.stride  # the batch may have changed size
        self.go_to(place := self.saved_place(state))
        self.detours = Detours(state["detours"] if place["stride"] == self.stride else None)


class _Read(NamedTuple):
    """The parts of an iterable dataset's batch that may be this rank's, and where the batch began."""

    parts: dict[int, list[Drawn]]
    epoch: int
    offset: int


class IterableStream(Stream):
    """Over an iterable dataset, read in the rank's own process. A sample's index is its place in the pass.

    Every rank reads it all and keeps its own part, unless the dataset has a true attribute `sharded`.
    """

    epoch = 0
    offset = 0  # in the present pass
    _first = 0  # the batch that begins there, until `_reordered` has been made
    _pass: Pass | None = None
    _reordered: Reordered[_Read] | None = None
    _in_hand: _Read  # the batch in `slot`
    _repeats = True  # until it has given other data when it was opened again

    @property
    def must_start(self) -> bool:
        return self._pass is None and self.offset > 0

    @property
    def _sharded(self) -> bool:
        return bool(getattr(self.recipe.train_data, "sharded", False))

    def _load(self, part: int) -> Loaded:
        if self._reordered is None:
            self._reordered = Reordered(self.detours, iter(self._read, None), self._first, self.slot)
        while self._reordered.slot <= self.slot:  # past those that are left out
            self._in_hand = next(self._reordered)
        return assemble(self.reader, self._in_hand.parts[part], self.seed_for("data", self.position, part), self.waiter)

    def _read(self) -> _Read:
        size, rank, start = self.runner.train_batch_size, self.ranks.rank, (self.epoch, self.offset)
        if self._sharded:
            return _Read({rank: [self._draw(rank) for _ in range(size)]}, *start)
        drawn = [self._draw(0) for _ in range(self.stride)]
        return _Read({part: drawn[part * size :][:size] for part in self._own}, *start)

    def _draw(self, shard: int) -> Drawn:
        dataset = self.recipe.train_data
        while True:
            if self._pass is None:
                if hasattr(dataset, "set_epoch"):
                    dataset.set_epoch(self.epoch)
                self._pass = Pass(dataset, (self.seed, shard, self.epoch), self.waiter, self._history, self.offset)
            if drawn := next(self._pass, None):
                self.offset = drawn.index + 1
                return drawn
            if not self.offset:
                raise InputError("the recipe's train_data is empty, or can be read only once")
            self.epoch, self.offset, self._pass = self.epoch + 1, 0, None

    @cached_property
    def _history(self) -> PassHistory:
        return PassHistory(self.waiter.options.max_bad_share)

    def place(self) -> Place:
        """Its `epoch` and `offset` are those of the earliest batch that is yet to come."""
        first, epoch, offset = self._first, self.epoch, self.offset
        if self._reordered is not None:
            held = self._reordered.held
            first = min(held, default=self._reordered.unread)
            epoch, offset = (held[first].epoch, held[first].offset) if held else (epoch, offset)
        return {**super().place(), "behind": self.slot - first, "epoch": epoch, "offset": offset}

    def go_to(self, place: Place) -> None:
        super().go_to(place)
        self._first = self.slot - (place["behind"] if place["stride"] == self.stride else 0)
        self.epoch, self.offset = place.get("epoch", 0), place.get("offset", 0)
        self._pass = self._reordered = None

    def go_back(self, place: Place) -> int:
        self._repeats = self._repeats and all(self.ranks.gather(self._pass is None or self._pass.repeats()))
        if self._repeats:
            return super().go_back(place)
        reached = self.slot
        super().go_to(place)
        self._first, self._reordered, self.detours = self.slot, None, Detours()
        return (reached - self.slot) * self.stride

    def avoid_failure(self, failure: int, steps_left: int) -> list[int]:
        return super().avoid_failure(failure, steps_left) if self._repeats else []

    def describe(self, batch: int) -> str:
        return f"samples {batch * self.stride} to {(batch + 1) * self.stride - 1} of the stream, over all its passes"

    def state_dict(self) -> dict[str, Any]:
        """The ranks' shards may differ in length."""
        state = super().state_dict()
        return {**state, "shards": self.ranks.gather([state["epoch"], state["offset"]])} if self._sharded else state

    def fits_any_ranks(self, state: Mapping[str, Any]) -> bool:
        """A place in one division of the data says nothing about another."""
        return not (self._sharded and state["position"])

    def saved_place(self, state: Mapping[str, Any]) -> Place:
        place = super().saved_place(state) | {"shuffle": 0}
        if len(shards := state.get("shards", ())) == self.ranks.size:
            place["epoch"], place["offset"] = shards[self.ranks.rank]
        return place
