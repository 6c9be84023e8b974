"""Undoes what failed passes and trials did to all that a loss may keep besides the buffers that are known to change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from resilient.common.nests import ARRAYS, copy_of, members_of, same
from resilient.guard.parallel.shards import is_sharded
from resilient.guard.state.forward.attributes import Attributes, Change, Holdings, hold_the_same_tensors, way_back
from resilient.guard.state.forward.held_tensors import Held, TensorCopies, held_tensors
from resilient.guard.step.marks import digest_of, holds_non_finite
from resilient.guard.step.originals import FIRST_LOOKS, Keeper, Original

LOOK_EVERY = 100  # windows


class Exposed(NamedTuple):
    """State that its owner hands out, as an object in `state=` does, or a module with extra state."""

    get: Callable[[], Any]
    load: Callable[[Any], Any]


@dataclass
class Start:
    """The state before a window. The caller's own code runs between its micro-batches, and is not undone."""

    tensors: TensorCopies | None = None
    made_for: tuple[list[Holdings], Any] = ([], None)  # the holdings and the buffers that `tensors` goes with
    exposed: list[Original] = field(default_factory=list)
    passes: list[tuple[list[Holdings], list[Holdings]]] = field(default_factory=list)  # before and after each
    before_pass: list[Holdings] | None = None  # of the one that is under way
    exposed_before_pass: list[Original] = field(default_factory=list)


class ForwardState:
    """Owns the state from the start of the window, and what has been learnt about the parts of it that change."""

    def __init__(
        self, modules: Iterable[nn.Module], frozen: Mapping[torch.Tensor, bool], exposed: list[Exposed]
    ) -> None:
        """`frozen` says of each such parameter whether it is likely to change."""
        self._attributes, self._frozen, self._exposed = Attributes(modules), frozen, exposed
        self._sharded = any(map(is_sharded, frozen))  # FSDP may replace the shards
        self._keeper, self._start, self._windows = Keeper(), Start(), 0
        self._looks_closely = True
        self._changing: set[int] = set()  # owners of tensors
        self._touched: set[int] = set()  # the numbers of the exposed states that a pass has changed
        self._finite: dict[tuple[int, str], Change] = {}  # to an earlier value of each attribute that changes

    def save(self, buffers: Mapping[str, torch.Tensor]) -> None:
        """`buffers` are those that the caller copies."""
        self._save(self._attributes.now(), buffers)

    def save_again(self) -> bool:
        """With the same buffers, and only if the modules hold what they did at the last `save`."""
        holdings, buffers = self._start.made_for
        if is_same := self._attributes.now() is holdings:
            self._save(holdings, buffers)
        return is_same

    def _save(self, holdings: list[Holdings], buffers: Mapping[str, torch.Tensor]) -> None:
        start = self._start
        held_before, buffers_before = start.made_for
        is_same = holdings is held_before or hold_the_same_tensors(held_before, holdings)
        is_stale = not is_same or buffers is not buffers_before or (self._sharded and self._looks_closely)
        if is_stale or (start.tensors and not start.tensors.still_fit()):
            held = held_tensors(holdings, self._frozen, list(buffers.values()))
            first = self._windows < FIRST_LOOKS
            start.tensors = TensorCopies(held, self._changing, first, start.tensors) if held else None
        start.made_for = holdings, buffers
        if start.tensors:
            start.tensors.renew(self._looks_closely)
        if self._exposed:
            start.exposed = [self._keeper.keep(own.get(), number) for number, own in enumerate(self._exposed)]
        start.passes, start.before_pass, start.exposed_before_pass = [], holdings, start.exposed

    def before_pass(self) -> None:
        start = self._start
        if start.before_pass is None:
            start.before_pass = self._attributes.now()
            start.exposed_before_pass = [Original(own.get()) for own in self._exposed]

    def after_pass(self) -> None:
        """Needed only where the caller's own code runs next."""
        start = self._start
        if start.before_pass is None:
            return
        start.passes.append((start.before_pass, self._attributes.now()))
        start.before_pass = None
        for number, (own, before) in enumerate(zip(self._exposed, start.exposed_before_pass)):
            if number not in self._touched and (before.has_changed() or not same(own.get(), before.value)):
                self._touched.add(number)

    def commit(self) -> None:
        """The window has passed, so its changes stay."""
        start = self._start
        changed = start.tensors.changed() if start.tensors else []
        if self._looks_closely:
            self._keep_finite_values(changed)
        if changed:
            self._learn(changed)
        for number, original in enumerate(start.exposed):
            self._keeper.learn(original, number)
        self._windows += 1
        self._looks_closely = self._windows < FIRST_LOOKS or self._windows % LOOK_EVERY == 0
        if self._windows == FIRST_LOOKS:
            start.tensors, start.made_for = None, ([], None)
        start.passes, start.before_pass = [], None

    def _learn(self, changed: list[Held]) -> None:
        if owners := {own.owner for own in changed} - self._changing:
            self._changing |= owners
            self._start.made_for = [], None

    def is_lost(self) -> bool:
        """Whether the window has changed something of which there is no copy. From now on there will be one."""
        self.after_pass()
        start = self._start
        changed = start.tensors.changed() if start.tensors else []
        spoilt = [number for number in self._touched if start.exposed[number].is_spoilt()]
        self._learn(changed)
        return bool(spoilt) or any(start.tensors and not start.tensors.has_copy(own) for own in changed)

    def digest(self) -> int:
        """Of what the passes since the last `put_back` have left."""
        self.after_pass()
        start = self._start
        changes = [change for before, after in start.passes for change in way_back(after, before)]
        exposed = [self._exposed[number].get() for number in sorted(self._touched)]
        return digest_of([[change.value for change in changes], exposed, start.tensors and start.tensors.checksums()])

    def put_back(self) -> list[Change]:
        """Returns the changes that would bring the attributes forward again."""
        self.after_pass()
        start = self._start
        undone = [change.make() for before, after in reversed(start.passes) for change in way_back(before, after)]
        start.passes = []
        if start.tensors:
            start.tensors.put_back()
        for number in sorted(self._touched):
            own, value = self._exposed[number], start.exposed[number].value
            if not same(own.get(), value):
                with torch.no_grad():
                    own.load(copy_of(value))
        return undone[::-1]

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within it, `save` leaves the state from the start of the window alone."""
        outer, self._start = self._start, Start()
        try:
            yield
        finally:
            self._start = outer

    def _keep_finite_values(self, changed: list[Held]) -> None:
        """No snapshot holds attributes, so these are the way back from a NaN that a sound pass has written."""
        self.after_pass()
        tensors = {id(own.tensor) for own in changed}
        pairs = (pair for before, after in self._start.passes for pair in zip(before, after))
        moved = {(id(own), key): own for old, new in pairs for own, key in old.moved_attributes(new, tensors)}
        for (number, key), holder in moved.items():
            if key in holder and not holds_non_finite(holder[key]):
                with torch.no_grad():
                    self._finite[number, key] = Change(holder, key, copy_of(holder[key]))

    def finite_values(self) -> list[Change]:
        """Earlier values for the attributes that are no longer finite."""
        spoilt = [own for own in self._finite.values() if holds_non_finite(own.container.get(own.key))]
        return [own._replace(value=copy_of(own.value)) for own in spoilt]

    def other_values(self, undone: list[Change]) -> list[Change]:
        """For attributes that may be why every batch fails now: finite ones, or else the `undone` flags and counts.

        Put back, a count that led to the failure would lead to it for ever, where a plain loop goes on.
        """
        return self.finite_values() or [change for change in undone if _is_a_note(change.value)]


def _is_a_note(value: Any) -> bool:
    return not any(isinstance(member, ARRAYS) for member in members_of(value)) and not holds_non_finite(value)
