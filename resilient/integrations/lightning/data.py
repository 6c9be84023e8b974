"""Puts the feed between a Lightning Trainer's data loaders and its fetcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from copy import deepcopy
from functools import partial
from itertools import chain, islice
from typing import Any

from resilient.common import agent_link
from resilient.integrations.feed import Epoch, Feed, Source
from resilient.integrations.hooks import replaced
from resilient.integrations.labels import Labelled, Labeller
from resilient.integrations.lightning.internals import Internals, Loader
from resilient.integrations.loaders import Shuffling, is_stateful


class Epochs:
    """Owns the state in which the loaders were last opened. Lightning may do that before the guard has been made."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._loop = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._internals, self._labeller = Internals(trainer), Labeller()
        self._opening: Shuffling | None = None
        self._starts: list[Any] | None = None  # the loaders' own states, where a pass after a rollback began
        self._resumes_at_start = False

    def resume_at(self, starts: list[Any] | None) -> None:
        """In place of the loaders' states that Lightning has saved. The feed passes what the weights have had."""
        if starts:
            self._internals.loader_states_to_load = deepcopy(starts)
            self._starts, self._resumes_at_start = starts, True

    def starts(self, feed: Feed) -> list[Any] | None:
        """For `resume_at`, if the loaders' present states would pass batches that a rollback has put off."""
        return self._starts if feed.is_ahead else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For the whole of `fit`."""
        with closing(self._labeller), replaced(self._fit, setup_data=partial(self._set_up, self._fit.setup_data)):
            yield

    def _set_up(self, setup_data: Callable[[], None]) -> None:
        """New loaders are opened right after their saved state has been loaded."""
        load = self._internals.load_loader_states

        def load_and_note() -> None:
            load()
            loaders = self._internals.combined_loader.flattened
            self._opening = Shuffling(loaders, opening=True)
            stack.enter_context(self._labeller.opening(loaders))

        with ExitStack() as stack, self._internals.replaced(load_loader_states=load_and_note):
            setup_data()

    def feeding(self, feed: Feed) -> AbstractContextManager[None]:
        feed.always_saves_place = agent_link.current() is not None  # a restart must cost no sample
        return replaced(self._loop, on_run_start=partial(self._begin, feed, self._loop.on_run_start))

    def _begin(self, feed: Feed, on_run_start: Any, fetcher: Any) -> None:
        loader, slot = fetcher.combined_loader, self._loop.batch_progress.current.ready
        before, opening = Loader(loader).iterator, Shuffling(loader.flattened, opening=True)
        with self._labeller.opening(loader.flattened):
            on_run_start(fetcher)
        stateful = any(map(is_stateful, loader.flattened))
        # A later epoch that is resumed after a rollback is opened again as it was then, with its sampler's epoch set.
        if Loader(loader).iterator is before and (stateful or not (feed.saved and self._trainer.current_epoch)):
            opening = self._opening or opening
        if stateful and not self._resumes_at_start:
            feed.saved = self._starts = None
        self._resumes_at_start = False
        sizes = fetcher.length, self._fit.max_batches, self._trainer.val_check_batch
        source = Source(loader.flattened, partial(self._open, loader, sizes))
        epoch = Epoch(self._trainer.current_epoch, source, opening, fetcher.length, base=slot)
        read, self._opening = [(batch, None) for batch in fetcher.batches], None
        unread = self._labeller.labelled(loader.flattened, Loader(loader).batches())
        feed.begin(epoch, slot, chain(read, unread), begun=bool(read))
        self.attach(feed, fetcher)

    def _open(self, loader: Any, sizes: tuple[Any, Any, Any]) -> Iterator[Labelled]:
        """The Trainer may since have made other loaders, of another length."""
        self._internals.data_fetcher.length, self._fit.max_batches, self._trainer.val_check_batch = sizes
        with self._labeller.opening(loader.flattened):
            batches = self._labeller.labelled(loader.flattened, Loader(iter(loader)).batches())
        self._starts = deepcopy(Loader(loader).state_dicts())
        return batches

    @staticmethod
    def attach(feed: Feed, fetcher: Any) -> None:
        """Without a length, the fetcher reads one batch ahead to know which is the last."""
        assert feed.epoch is not None
        fetcher.iterator, fetcher.fetched, fetcher.length = feed, feed.slot, feed.epoch.length
        if fetcher.length is None:
            fetcher.batches = list(islice(feed, 1))
            fetcher.done, fetcher.fetched = not fetcher.batches, feed.slot
        else:
            fetcher.done = feed.slot >= fetcher.length
