"""Lets the inspector listen to a step of a loop that is not ours: to each model, until the next backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from resilient.common.pytree import tensors_in
from resilient.guard.insight.graph import Node
from resilient.guard.insight.habits import Gradients
from resilient.guard.insight.inspector import Inspector
from resilient.guard.insight.spikes import Carriers
from resilient.guard.state.objective import Objective
from resilient.guard.watch.passes import Call, Recording, Replay


class Sampling:
    """Owns how far the present sample has come. Of a compiled model, it listens to the loss, and later to a replay."""

    def __init__(self, inspector: Inspector, recording: Recording, replay: Replay | None) -> None:
        self._inspector, self._recording, self._replay = inspector, recording, replay
        self._heard: set[nn.Module] = set()  # the models that have run before a backward pass of the present update
        self._compiled: list[tuple[Call, list[Node]]] = []  # the passes that are to be replayed, with their outputs
        self._running: Call | None = None  # the next of those
        self._in_training_mode: set[nn.Module] = set()  # the models that were so at the last update
        self._gradients = Gradients()
        inspector.begin_attempt()

    # On this rank alone

    def before_forward(self, call: Call) -> None:
        if sample := self._inspector.sample:
            is_validation = not call.module.training and call.module in self._in_training_mode
            is_new = torch.is_grad_enabled() and call.module not in self._heard and not is_validation
            if self._inspector.is_compiled:
                sample.recorder.stop()
                self._running = call if is_new else None
            elif is_new:
                sample.recorder.start()

    def after_forward(self, output: Any) -> None:
        call, self._running = self._running, None
        if (sample := self._inspector.sample) and call:
            self._compiled.append((call, [sample.recorder.node_of(own) for own in tensors_in(output)]))
            if not self._recording.has_compiled_loss:
                sample.recorder.start(modules=False)

    def before_backward(self, loss: torch.Tensor) -> None:
        self.pause()
        if (sample := self._inspector.sample) and (new := {own.module for own in self._recording.calls} - self._heard):
            sample.recorder.note_loss(loss)
            self._heard |= new
        self._inspector.tell(self._gradients.before_backward())

    def pause(self) -> None:
        if sample := self._inspector.sample:
            sample.recorder.stop()

    def before_update(self, objective: Objective, scaled_by: Any, norm_under_a_scaler: float | None) -> None:
        """The gradients may still be `scaled_by` a loss scale."""
        inspector, calls = self._inspector, self._recording.calls
        self._in_training_mode = {call.module for call in calls if call.module.training}
        if norm_under_a_scaler is not None:
            inspector.tell(self._gradients.under_a_scaler(norm_under_a_scaler))
        if (sample := inspector.sample) and calls:
            sample.data = [(call.args, call.kwargs) for call in calls[:1]]
            if self._replay and inspector.is_compiled:
                for call, outputs in self._compiled or [(calls[0], [])]:  # no hook runs inside a compiled graph
                    sample.recorder.join(outputs, self._replay.run(call, sample.recorder.listening_to_a_rerun()))
        inspector.before_update(objective, objective.total_rate, scaled_by)

    def after_update(self, objective: Objective, loss: float | None, step: int) -> None:
        self._inspector.after_update(objective)
        self._heard, self._compiled = set(), []
        if loss is not None and not objective.swings:
            self._inspector.note_loss(objective, loss)
            objective.trend.observe(loss, 0.0, objective.learning_rate, step)
        self._gradients.after_update(objective)

    # On all ranks

    def begin_attempt(self) -> None:
        self._inspector.begin_attempt()
        self._heard, self._compiled = set(), []

    def end_attempt(self) -> None:
        """It begins the next too, since the loop's forward pass comes before its optimizer does."""
        self._inspector.end_attempt(lambda *_: Carriers())
        self.begin_attempt()
