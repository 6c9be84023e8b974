"""`watch`: one line before a loop that stays as it is."""

from __future__ import annotations

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resilient.common.schema import parse
from resilient.common.text import listed
from resilient.errors import InputError, TrainingStopped
from resilient.guard.events import Event
from resilient.guard.exceptions import sticky_cause
from resilient.guard.options import RecoveryOptions
from resilient.guard.report import Report
from resilient.guard.state.weights import Weights
from resilient.guard.watch.keeper import LoopsObjective
from resilient.guard.watch.loop import WatchedLoop
from resilient.guard.watch.optimizers import OptimizerHooks, innermost
from resilient.integrations import deepspeed
from resilient.integrations.arguments import leaves, mapped
from resilient.integrations.record import Record

KEPT_EVENTS = 1000
WATCHED_ALREADY = "this optimizer is watched already; call watch once, or close() what it returned"


def watch(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
    optimizer: Any,
    *,
    act: bool = True,
    folder: str | os.PathLike[str] | None = None,
    recovery: Mapping[str, Any] | None = None,
) -> Watch:
    """Protect a loop that runs its own backward and update. Call it on every rank, before the loop.

    `optimizer.step()` then skips an update that is not finite, and rolls back weights that are not. It raises
    `TrainingStopped` if that does not help. With `act=False` nothing is changed, and failures are only reported.

    Raises:
        InputError: If an argument is wrong.
    """
    if not isinstance(act, bool):
        raise InputError(f"act must be True or False, not {act!r}")
    if not isinstance(folder, (str, os.PathLike, type(None))):
        raise InputError(f"folder must be a path, not a {type(folder).__name__}")
    first = dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"
    return start(model, optimizer, act, recovery, partial(Record, None, folder, first, resumed=False))


def start(
    model: Any, optimizer: Any, act: bool, recovery: Mapping[str, Any] | None, new_record: Callable[[], Record]
) -> Watch:
    """The record is made only once the arguments have passed, since it touches its folder."""
    given, optimizers = _models(model), leaves(optimizer) or [optimizer]
    models = mapped(lambda own: own.module if deepspeed.is_engine(own) else own, given)
    partitions = _partitions(leaves(given), optimizers)
    objectives = [partitions] if partitions else _objectives(leaves(models), optimizers)
    options = parse(RecoveryOptions, recovery, "recovery.")
    if "trust_steps" not in (recovery or {}):  # the loop does not make the steps again, so a rollback loses them
        options = replace(options, trust_steps=1)
    journal = Journal(new_record())
    loop = WatchedLoop(
        models, objectives, options, act, journal, deepspeed.PartitionedWeights if partitions else Weights
    )
    if partitions:
        deepspeed.EngineHooks(loop, partitions)
    else:
        for objective in objectives:
            OptimizerHooks(loop, objective)
    return Watch(loop, journal)


class Watch:
    """What `watch` returns. The protection lasts as long as the model does, whether or not this is kept."""

    def __init__(self, loop: WatchedLoop, journal: Journal) -> None:
        self.loop, self._journal = loop, journal
        journal.loop = weakref.ref(loop)
        self._conclude = weakref.finalize(loop, journal.conclude)

    @property
    def events(self) -> list[Event]:
        """The last thousand."""
        return list(self._journal.events)

    @property
    def step(self) -> int:
        """The updates that are in the present weights."""
        return self._journal.last.step

    def verify(self) -> bool:
        """Call it on every rank before you save. False if the state was not finite, and has been rolled back."""
        return self.loop.verify()

    def close(self, error: BaseException | None = None) -> None:
        """Take the hooks off, and write the summary and the report. They are also written when the process ends.

        `error` is what has ended the loop, for the summary.
        """
        self.loop.lost_device.report(error or sys.exc_info()[1])
        if self._conclude.detach():
            self._journal.conclude(error)
        self.loop.close()


class Journal:
    """A `Log`. It owns what is written to the folder. It must not keep the model alive."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.folder, self.last_attempt = self._record.folder, self._record.last_attempt
        self._process, self._world_size = os.getpid(), 1
        self.events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self.last = Report(False, 0, 0, "")
        self.loop: weakref.ref[WatchedLoop] | None = None

    def before_step(self) -> None:
        self._record.before_step(self.last.step)

    def add(self, report: Report) -> None:
        self.last, self._world_size = report, dist.get_world_size() if dist.is_initialized() else 1
        self.events += report.events
        self._record.add_row(report, report.step)

    def conclude(self, error: BaseException | None = None) -> None:
        if os.getpid() != self._process or not self.last.attempt:  # a loader's worker has a copy
            return
        error = error or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
        loop = self.loop and self.loop()
        if stops := [event for event in self.last.events if event.action == "stop"]:
            error = TrainingStopped(stops[-1].message)
        elif loop and loop.watcher and (broken := self._non_finite_weights(loop)):
            error = TrainingStopped(f"The loop has ended with weights that are not finite: {listed(broken, 4)}.")
            loop.watcher.events.warn("broken at the end", str(error))
        self._record.close(error, self.last.step, self.last.attempt, self._world_size)

    def _non_finite_weights(self, loop: WatchedLoop) -> list[str]:
        """None can be read from a device that is lost. The loop may have caught the error that said so."""
        try:
            return loop.watcher.non_finite_weights() if loop.watcher else []
        except RuntimeError as error:
            if not sticky_cause(error):
                raise
            loop.lost_device.report(error)
            return []


def _models(given: Any) -> nn.Module | Mapping[str, nn.Module]:
    if isinstance(given, (list, tuple)):
        given = {str(number): own for number, own in enumerate(given)}
    for own in given.values() if isinstance(given, Mapping) and given else [given]:
        if not isinstance(own, nn.Module):
            raise InputError(
                f"watch(model, optimizer) takes an nn.Module first, or a list or dict of them, not {_shown(own)}"
            )
    return given


def _partitions(models: list[nn.Module], optimizers: list[Any]) -> deepspeed.Partitions | None:
    """Of the DeepSpeed engine that keeps masters, if there is one."""
    if not (engines := list(filter(deepspeed.has_masters, models))):
        return None
    if len(models) > 1 or not all(deepspeed.belongs_to(own, engines[0]) for own in optimizers):
        raise InputError("give watch one DeepSpeed engine and its own optimizer; call it once for each engine")
    if deepspeed.is_watched(engines[0]):
        raise InputError(WATCHED_ALREADY)
    return deepspeed.Partitions(engines[0])


def _objectives(models: list[nn.Module], given: list[Any]) -> list[LoopsObjective]:
    for own in given:
        if isinstance(own, torch.optim.lr_scheduler.LRScheduler) or not isinstance(
            innermost(own), torch.optim.Optimizer
        ):
            raise InputError(
                f"watch(model, optimizer) takes a torch optimizer second, or a list or dict of them, not {_shown(own)}"
            )
        if id(innermost(own)) in OptimizerHooks.by_optimizer:
            raise InputError(WATCHED_ALREADY)
    optimizers = list(dict.fromkeys(map(innermost, given)))
    held = {id(p) for own in optimizers for group in own.param_groups for p in group["params"]}
    if held.isdisjoint(id(p) for model in models for p in model.parameters()):
        raise InputError(
            "the optimizer holds none of the model's parameters; give watch the model that it trains, "
            "which under DeepSpeed is the engine"
        )
    several = len(optimizers) > 1
    return [LoopsObjective(str(number) if several else None, own, several) for number, own in enumerate(optimizers)]


def _shown(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
