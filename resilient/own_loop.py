"""`Guard`: the engine's public face, for a loop of the user's own."""

from __future__ import annotations

import os
import reprlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import nn

from resilient.common.schema import WHOLE, Kind, require
from resilient.errors import InputError, TrainingStopped
from resilient.guard.build import build_engine
from resilient.guard.report import Report
from resilient.guard.state.ema import EMA_DECAY
from resilient.guard.state.registry import TrainState
from resilient.guard.step.batches import NO_LAYOUT, Batch, LossFunction
from resilient.guard.step.clipping import DEFAULT_CLIP
from resilient.integrations import accelerate, fabric, plain
from resilient.integrations.arguments import check_arguments, is_a, with_plain_steps
from resilient.integrations.guard_record import GuardRecord
from resilient.integrations.users_wandb import UsersWandb

if TYPE_CHECKING:
    from accelerate import Accelerator

Models = nn.Module | Mapping[str, nn.Module]
OneLossOptimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
Optimizers = OneLossOptimizers | Mapping[str, OneLossOptimizers]
BATCHES = Kind("a whole number of batches, 1 or more", lambda value: WHOLE.fits(value) and value > 0)
WHY_UNCUT = f"{NO_LAYOUT}; give guard.step the samples and collate="


def _accelerator_may_come_first(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def either_way(self: Guard, *arguments: Any, **options: Any) -> None:
        if arguments and is_a(arguments[0], "Accelerator"):
            init(self, *arguments[1:], accelerator=arguments[0], **options)
        else:
            init(self, *arguments, **options)

    return either_way


class Guard:
    """Runs forward, backward, clipping, the update and the EMA, and recovers when one of them fails.

    Make it on every rank, once the model is on its device and wrapped. docs/reference.md explains the arguments.
    """

    @overload
    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        scheduler: Any = ...,
        precision: str | None = ...,
        *,
        accumulation: int | None = ...,
        clip: str | Mapping[str, Any] = ...,
        ema_decay: float | None = ...,
        loss_scale: Mapping[str, Any] | None = ...,
        recovery: Mapping[str, Any] | None = ...,
        folder: str | os.PathLike[str] | None = ...,
        state: Mapping[str, Any] | None = ...,
    ) -> None: ...

    @overload
    def __init__(
        self,
        accelerator: Accelerator,
        model: Models,
        optimizer: Optimizers,
        scheduler: Any = ...,
        precision: str | None = ...,
        **options: Any,
    ) -> None: ...

    @_accelerator_may_come_first
    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        scheduler: Any = None,
        precision: str | None = None,
        *,
        accumulation: int | None = None,
        clip: str | Mapping[str, Any] = DEFAULT_CLIP,
        ema_decay: float | None = EMA_DECAY,
        loss_scale: Mapping[str, Any] | None = None,
        recovery: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
        state: Mapping[str, Any] | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        check_arguments(model, optimizer, scheduler)
        self._loop = loop = _loop_of(accelerator, model, optimizer, scheduler, state, accumulation)
        self._engine = build_engine(
            loop.environment,
            loop.model,
            loop.optimizer,
            scheduler=with_plain_steps(scheduler, lambda: engine_state.step + 1),
            precision=precision,
            clip=clip,
            ema_decay=ema_decay,
            loss_scale=loss_scale,
            recovery=recovery,
            folder=None if folder is None else Path(folder),
            state=loop.state,
        )
        engine_state: TrainState = self._engine.state
        self._has_stepped = False  # since it was made, or loaded a state
        self._wandb = UsersWandb()
        self._record = GuardRecord(Path(folder)) if folder is not None and self._engine.ranks.first else None
        if self._record:
            weakref.finalize(self, self._record.write_page)
        self._with_gradient: nn.Parameter | None = None  # one that has got its gradient from the open window
        if accelerator is not None:
            accelerator.register_for_checkpointing(self)

    def step(
        self,
        loss: LossFunction | Mapping[str, LossFunction],
        batch: Any,
        indices: Sequence[int] | None = None,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Report:
        """Train on one micro-batch. `loss(model, batch)` may be called again, on any of the batch's samples.

        Named losses run in the order given, and each updates the optimizer of its name.
        With `collate`, `batch` is a list of samples, and the loss gets `collate` of them or of some of them.

        Raises:
            TrainingStopped: On every rank, when no remedy helps.
        """
        if not (callable(loss) or (isinstance(loss, Mapping) and all(map(callable, loss.values())))):
            raise InputError(
                f"guard.step(loss, batch) takes the function loss(model, batch) first, not {reprlib.repr(loss)}"
            )
        if indices is not None and hasattr(indices, "tolist"):
            indices = indices.tolist()
        described = _of_samples(batch, collate, indices) if collate else Batch(batch, indices)
        described.why_uncut = WHY_UNCUT
        engine = self._engine
        if not self._has_stepped:
            self._loop.check_device()
            self._has_stepped = True
            if self._record:
                self._record.begin(engine.state.counters.attempt, engine.state.step)
        if self._record:
            self._record.timeline.lap("loop")
        if engine.pending:
            self._check_gradients()
        try:
            report = self._loop.step(engine, loss, described)
        except Exception as error:
            self._record_the_end(error)
            raise
        if engine.pending:
            self._with_gradient = next((p for p in engine.state.weights.trained.values() if p.grad is not None), None)
            if self._record:
                self._record.timeline.micro_batch()
        else:
            self._log(report)
        return report

    def flush(self) -> Report:
        """Make the update from an unfinished window, as the mean over its batches. With none, it does nothing.

        Raises:
            TrainingStopped: On every rank, when no remedy helps.
        """
        if not self._engine.pending:
            self._send(report := self._engine.flush())
            return report
        self._check_gradients()
        with self._training():
            self._loop.window_ends_early()
            report = self._engine.flush()
        self._log(report)
        return report

    def verify(self) -> bool:
        """Probe the present weights, which no later step has vouched for. Call it on every rank before exporting.

        Returns False when they were broken, and have been rolled back. Otherwise an open window stays open.
        """
        was_open = self._engine.pending
        with self._training():
            sound = self._engine.verify()
        if was_open and not self._engine.pending:
            self._loop.window_ends_early()
        return sound

    def ema_weights(self) -> AbstractContextManager[None]:
        """A context in which the model holds the EMA, for validation or export."""
        return self._engine.state.ema.applied()

    def state_dict(self) -> dict[str, Any]:
        """The guard's own state, to save beside the model's and the optimizer's. It holds no open window.

        Under FSDP, call it on every rank: the first one's holds the whole EMA, and is the one to save.
        """
        if self._record:  # so that a resume from this state finds the curve up to here
            self._record.write_rows()
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._engine.load_state_dict(state)
        self._loop.state_loaded()
        self._has_stepped = False

    def _log(self, report: Report) -> None:
        self._loop.log(report, self._engine.events.counts)
        if self._record:
            self._record.add(report)
        if report.vitals or report.warnings:
            self._send(report)

    def _send(self, report: Report) -> None:
        if self._engine.ranks.first:
            self._wandb.send(report)

    @contextmanager
    def _training(self) -> Iterator[None]:
        try:
            with self._loop.training():
                yield
        except Exception as error:
            self._record_the_end(error)
            raise

    def _record_the_end(self, error: Exception) -> None:
        if not isinstance(error, TrainingStopped):
            self._engine.lost_device.report(error)
        elif self._record:
            self._record.timeline.go_back(self._engine.state.step)
            self._record.write_page(stopped=True)

    def _check_gradients(self) -> None:
        if self._with_gradient is not None and self._with_gradient.grad is None:
            raise InputError(
                "the gradients were cleared in the middle of an accumulation window; "
                "remove zero_grad() from your loop, since the guard clears them after each update"
            )


def _of_samples(samples: Any, collate: Callable[[list[Any]], Any], indices: Sequence[int] | None) -> Batch:
    if not (isinstance(samples, (list, tuple)) and samples):
        raise InputError(f"with collate, the batch must be a list of samples, not {reprlib.repr(samples)}")
    if indices is not None and len(indices) != len(samples):
        raise InputError(f"there are {len(indices)} indices for {len(samples)} samples")
    return Batch.of_samples(samples, collate, indices)


def _loop_of(
    accelerator: Accelerator | None,
    model: Models,
    optimizer: Optimizers,
    scheduler: Any,
    state: Mapping[str, Any] | None,
    accumulation: int | None,
) -> plain.Loop:
    if accelerator is not None:
        if not is_a(accelerator, "Accelerator"):
            raise InputError(f"accelerator must be an Accelerator or be left out, not {reprlib.repr(accelerator)}")
        if accumulation is not None:
            raise InputError(
                "the Accelerator counts the batches of a window; "
                f"leave out accumulation=, and pass Accelerator(gradient_accumulation_steps={accumulation!r})"
            )
        return accelerate.AcceleratedLoop(accelerator, model, optimizer, state)
    if accelerate.is_prepared([model, optimizer, scheduler]):
        raise InputError("an Accelerator has prepared these, so pass it first: Guard(accelerator, model, optimizer)")
    accumulation = 1 if accumulation is None else accumulation
    require(accumulation, BATCHES, "accumulation")
    if fabric.is_set_up([model, optimizer]):
        return fabric.FabricLoop(model, optimizer, state, accumulation)
    return plain.Loop(plain.environment_of(model), model, optimizer, state, accumulation)
