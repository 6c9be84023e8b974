"""Decides which steps are sampled, and turns what they show into vital signs and warnings.

All ranks sample the same steps. Any other step costs a few comparisons on the host.
"""

from __future__ import annotations

import logging
import math
import statistics
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import nn

from resilient.common.ownership import optional_log
from resilient.common.storage import RowLog
from resilient.guard.events import EventLog, Failure
from resilient.guard.exceptions import raise_if_sticky
from resilient.guard.health.thresholds import YOUNG
from resilient.guard.insight import leaks
from resilient.guard.insight.blindness import EARLIEST, FAIR_TIME, Inquiry
from resilient.guard.insight.graph import Finding, Graph
from resilient.guard.insight.habits import Modes, Pace
from resilient.guard.insight.mistakes import CHECKS
from resilient.guard.insight.recorder import Recorder
from resilient.guard.insight.runaway import BOUNDS, Course, Runaway, changed_most, topic_of
from resilient.guard.insight.spikes import Carriers, Spike, Spikes
from resilient.guard.insight.vitals import Measurements, Readings, Rows, layer_of, merged
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.step.marks import digest_of
from resilient.guard.torch_internals.compiler import CompiledCalls
from resilient.guard.torch_internals.names import has_parameters

log = logging.getLogger("resilient")
T = TypeVar("T")
EARLY = (2, 10, 25, 50)  # attempts; the first may compile, or set lazy modules up
READ_UNTIL = 25  # the objective is read at the first sample, and until then for as long as a check is in doubt
CLOSELY = 10  # times as often, while a sign is rising quickly
SAME_BATCHES = 3


class Outside(NamedTuple):
    """What the caller knows of the run."""

    compiled_calls: CompiledCalls  # since before its first step
    own_data: bool = True  # each rank should have its own


@dataclass
class Sample:
    """One that is under way."""

    recorder: Recorder
    measurements: Measurements = field(default_factory=Measurements)
    data: Any = None
    size: int | None = None  # where the loader has said so


class News(NamedTuple):
    """What one rank tells the others after a sample."""

    readings: Readings
    findings: list[Finding]
    digest: int | None
    in_doubt: bool  # of a check of the objective
    inquiring: bool  # whether the model ignores its input
    rising: set[str]
    held_back: set[str]


class Inspector:
    """Owns the plan of samples and the vital signs. Only `end_attempt` and `before_rollback` are collective."""

    def __init__(
        self,
        state: TrainState,
        ranks: Ranks,
        events: EventLog,
        folder: Path | None,
        every: int | None,
        outside: Outside,
    ) -> None:
        """It samples `every` so many attempts, or never."""
        self._state, self._weights, self._ranks, self._events = state, state.weights, ranks, events
        self._every, self._compare_data = every, outside.own_data and ranks.size > 1
        self._folder, self._files = folder if ranks.first else None, dict[str, RowLog | None]()
        self.compiled_calls = outside.compiled_calls
        self._attempts = self._updates = self._spike_sampled_at = 0
        self._next, self._inquire_at, self._rate = EARLY[0], EARLIEST, 0.0
        self._reading = True
        self._inquiry: Inquiry | None = None
        self._sightings: Counter[str] = Counter()
        self._digests: set[int | None] = set()  # of the batches that have been the same on some ranks
        self._untold: list[Finding] = []
        self.held_back: set[str] = set()  # the weights that the loss detaches on purpose, as for a first epoch
        self._modes, self._paces = Modes(_models(state)), {own: Pace(own) for own in state.objectives}
        self._leaks, self._spikes = leaks.Leaks(ranks.device), {own: Spikes(own.trend) for own in state.objectives}
        self._passed: list[tuple[Objective, Spike]] = []
        self._ran_away_at: dict[str, int] = {}  # by topic
        self._runaway, self._course = Runaway(every or 0), Course()
        self._table: tuple[object, Rows] | None = None  # with the parameters that it was made for
        self.sample: Sample | None = None
        self.vitals: dict[str, Any] | None = None  # of the last sample, until they are taken

    # In each attempt

    def begin_attempt(self) -> None:
        if self.sample:
            self.drop_sample()
        self._attempts += 1
        if self._every and self._attempts >= self._next:
            self._next = self._attempts + 1 if self._attempts < READ_UNTIL else self._attempts + self._every // CLOSELY
            self.sample = Sample(Recorder(self._weights.module_names, closely=self._reading or bool(self._inquiry)))
            weakref.finalize(self.sample, self.sample.recorder.stop).atexit = False  # a loop may end in mid-step

    def drop_sample(self) -> None:
        if self.sample:
            self.sample.recorder.stop()
            self.sample = None

    def close(self) -> None:
        self.drop_sample()
        self.compiled_calls.close()

    @property
    def is_compiled(self) -> bool:
        """If so, the step itself cannot be listened to, since it would be compiled again."""
        return self.compiled_calls.count > 0

    def before_update(self, objective: Objective, rate: float, loss_scale: Any = None) -> None:
        """While the gradients are there, before they are clipped. `rate` is the objective's total one."""
        if (pace := self._paces[objective]).is_due(rate):
            self.tell(pace.before_update(rate))
        if (sample := self.sample) and objective.shows_gradients:
            _or_nothing(lambda: sample.measurements.before_update(self._weights.trained_by[objective], loss_scale))

    def after_update(self, objective: Objective) -> None:
        if (pace := self._paces[objective]).is_young:
            pace.after_update()
        if (sample := self.sample) and objective.shows_gradients:
            _or_nothing(lambda: sample.measurements.after_update(self._weights.trained_by[objective]))

    def note_loss(self, objective: Objective, loss: float, window: Any = None) -> None:
        """Of the update that is being made, before the objective's trend sees it. It is the same on all ranks."""
        spikes = self._spikes[objective]
        if spikes.is_usual(loss) or not self._every or objective.may_rise:
            return
        if passed := spikes.observe(loss, self._state.step + 1, window):
            self._passed.append((objective, passed))
        elif spikes.open and self._attempts - self._spike_sampled_at > self._every // 2:
            self._spike_sampled_at = self._attempts  # if a rollback follows, that sample shows where it began
            self._next = self._attempts + 1

    def end_attempt(self, carriers: Callable[[Objective, Spike], Carriers]) -> None:
        """Of one that has made an update. `carriers` finds the samples behind a spike."""
        if not self._every:
            return
        self._updates += 1
        if findings := self._modes.after_update(self._state.step):
            self.tell(findings)
        if sample := self.sample:
            self.drop_sample()
            self._take_in(self._ranks.gather(self._news(sample)))
        is_due = self._updates % self._leaks.every == 0
        if is_due and (found := _or_nothing(lambda: list(self._leaks.check(self._updates)))):
            self.tell(found)
            if not self._ranks.first:  # its memory may not last until the next sample
                log.warning("On rank %d: %s", self._ranks.rank, found[0].message)
        while self._passed:
            objective, spike = self._passed.pop(0)
            self._write("spikes.jsonl", carriers(objective, spike).row(spike))

    def take_vitals(self) -> dict[str, Any] | None:
        vitals, self.vitals = self.vitals, None
        return vitals

    def tell(self, findings: Iterable[Finding]) -> None:
        """Of this rank alone. The others hear of them with the next sample."""
        for finding in findings if self._every else ():
            if self._ranks.first:
                self._events.warn(finding.topic, finding.message)
            else:
                self._untold.append(finding)

    def _write(self, name: str, row: Mapping[str, Any]) -> None:
        if self._folder:
            if name not in self._files:
                self._files[name] = optional_log(self._folder / name)
            if file := self._files[name]:
                file.append({"attempt": self._state.counters.attempt, **row})

    # In place of those calls

    def quiet_attempts(self, objective: Objective) -> int:
        """Those to come that need none, if they make updates at usual losses and quiet rates, in the same modes."""
        if not self._every:
            return sys.maxsize
        if self._spikes[objective].open or self._modes.is_counting():
            return 0
        return min(self._next - self._attempts - 1, (-1 - self._updates) % self._leaks.every)

    def quiet_rates(self, objective: Objective) -> tuple[float, float]:
        return self._paces[objective].quiet_rates()

    def pass_over(self, objective: Objective, attempts: int) -> None:
        self._attempts, self._updates = self._attempts + attempts, self._updates + attempts
        self._paces[objective].pass_over(attempts)

    # After a sample

    def _is_warming_up(self) -> bool:
        before, self._rate = self._rate, sum(own.total_rate for own in self._state.objectives)
        return self._rate > before

    def _rows(self) -> Rows:
        """A head that shares the embedding's weight is a layer of its own."""
        parameters = self._weights.parameters
        if self._table is None or self._table[0] is not parameters:
            layers = [name for name, module in self._weights.module.named_modules() if has_parameters(module)]
            self._table = parameters, Rows([*layers, *map(layer_of, parameters)])
        return self._table[1]

    def _level(self) -> float:
        objective = self._state.objectives[0]
        losses = objective.trend.losses[-YOUNG:]
        return statistics.median(losses) if losses and not objective.may_rise else math.nan

    def _news(self, sample: Sample) -> News:
        step, data, inquiry = self._state.step, sample.data, self._inquiry
        readings = _or_nothing(lambda: sample.measurements.read(sample.recorder)) or {}
        findings, self._untold, digest = self._untold, [], None
        findings += [*self._runaway.check(readings, step, self._level()), *self._modes.of_frozen_modules()]
        held_back: set[str] = set()
        if self._reading or inquiry:
            graph = Graph(
                sample.recorder.roots(), list(sample.recorder.unused), data, sample.size, self._weights.module
            )
        if self._reading:
            findings += self._read_the_objective(graph)
            detached = graph.detached_weights()
            held_back = {name for name, own in self._weights.trained.items() if id(own) in detached}
            digest = _or_nothing(lambda: digest_of(data)) if self._compare_data and data is not None else None
        if inquiry and inquiry.is_open:
            findings += _or_nothing(lambda: list(inquiry.check(graph, step))) or ()
        is_due = not self._is_warming_up() and self._attempts >= self._inquire_at
        first_of_each = list({own.topic: own for own in reversed(findings)}.values())[::-1]
        in_doubt, inquiring = bool(self._sightings), inquiry.is_open if inquiry else is_due
        return News(
            self._rows().grouped(readings), first_of_each, digest, in_doubt, inquiring, self._runaway.rising, held_back
        )

    def _read_the_objective(self, graph: Graph) -> list[Finding]:
        seen = {own.topic: own for check in CHECKS for own in _or_nothing(lambda: list(check(graph))) or ()}  # noqa: B023
        counts = {topic: self._sightings[topic] + 1 for topic in seen}
        self._sightings = Counter({topic: count for topic, count in counts.items() if count < seen[topic].sightings})
        return [own for topic, own in seen.items() if topic not in self._sightings]

    def _take_in(self, news: list[News]) -> None:
        step, attempts, every = self._state.step, self._attempts, self._every or 0
        for rank, own in enumerate(news):
            for finding in own.findings:
                if finding.topic in map(topic_of, BOUNDS):
                    self._ran_away_at.setdefault(finding.topic, step)
                self._events.warn(finding.topic, f"On rank {rank}: " * bool(rank) + finding.message)
        self.held_back.update(*(own.held_back for own in news))
        grouped = merged(item for own in news for item in own.readings.items())
        self._course.add(step, grouped)
        self.vitals = {"step": step, **self._rows().table(grouped)}
        self._write("vitals.jsonl", self.vitals)
        in_doubt = self._has_seen_the_same_data([own.digest for own in news]) or any(own.in_doubt for own in news)
        self._reading = in_doubt and attempts < READ_UNTIL
        if any(own.inquiring for own in news):
            self._inquiry, self._inquire_at = self._inquiry or Inquiry(attempts), max(FAIR_TIME, 2 * attempts)
        else:
            self._inquiry = None
        self._next = min([*(own for own in EARLY if own > attempts), attempts + every - attempts % every])
        if self._reading or self._inquiry:
            self._next = attempts + 1
        elif self._is_rising({sign for own in news for sign in own.rising}):
            self._next = min(self._next, attempts + max(1, every // CLOSELY))

    def _is_rising(self, signs: set[str]) -> bool:
        return any(topic_of(sign) not in self._ran_away_at for sign in signs)

    def _has_seen_the_same_data(self, digests: list[int | None]) -> bool:
        """Whether that is in doubt. A batch that never changes is a mere token, or is meant to be all the data."""
        digest, count = Counter(digests).most_common(1)[0]
        if digest is None or count == 1 or digest in self._digests:
            return False
        self._digests.add(digest)
        if len(self._digests) == SAME_BATCHES:
            ranks = [rank for rank, own in enumerate(digests) if own == digest]
            who = "All ranks" if count == len(digests) else f"Ranks {ranks[0]} and {ranks[1]}"
            message = (
                f"{who} have had the same batches for {SAME_BATCHES} steps, so they repeat each other's work. Give "
                "each rank its own part of the data, with a DistributedSampler or by sharding the stream."
            )
            self._events.warn("same data", message)
        return len(self._digests) < SAME_BATCHES

    # Around a rollback

    def before_rollback(self, failure: Failure) -> Callable[[], str | None]:
        """Returns what to call after it, which says where the failure began."""
        failed = self._sizes_of_weights() if failure.cause in ("diverged", "collapsed") and not failure.module else {}

        def afterwards() -> str | None:
            for pace in self._paces.values():
                pace.rewound()
            for spikes in self._spikes.values():
                spikes.open = None
            self._passed = []
            for topic in [topic for topic, step in self._ran_away_at.items() if step > self._state.step]:
                self._events.withdraw(topic)  # it was about the weights that are now abandoned
                del self._ran_away_at[topic], self._events.warnings[topic]
            first = self._course.rewind(self._state.step, self._rows().names)
            return first or (changed_most(failed, self._sizes_of_weights()) if failed else None)

        return afterwards

    def _sizes_of_weights(self) -> Readings:
        def measure() -> Readings:
            (measurements := Measurements()).measure("weight", self._weights.trained)
            return self._rows().grouped(measurements.read())

        return merged(item for own in self._ranks.gather(_or_nothing(measure) or {}) for item in own.items())


def _models(state: TrainState) -> dict[str, nn.Module]:
    module = state.weights.module
    return dict(module.named_children()) if type(module) in (nn.Module, nn.ModuleDict, nn.ModuleList) else {"": module}


def _or_nothing(look: Callable[[], T]) -> T | None:
    """A look that fails, as for lack of memory, must not cost the run anything."""
    try:
        return look()
    except Exception as error:
        raise_if_sticky(error)
        log.debug("A check of the run has failed.", exc_info=True)
        return None
