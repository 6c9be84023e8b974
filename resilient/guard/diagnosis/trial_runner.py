"""Runs trials on this rank's own model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from resilient.common.pytree import tensors_in
from resilient.guard import rng
from resilient.guard.diagnosis.observers import Denominators, ParametersRead, WithoutRandomness
from resilient.guard.diagnosis.origin.tracer import Lookout, OriginTracer
from resilient.guard.diagnosis.own_gradients import OwnGradients
from resilient.guard.diagnosis.trials import Outcome, Trial
from resilient.guard.exceptions import raise_if_sticky, release
from resilient.guard.parallel.ranks import raise_if_peer_lost
from resilient.guard.state.objective import Objective
from resilient.guard.state.weights import Weights
from resilient.guard.step.batches import OTHER_STATE, Batch
from resilient.guard.step.checked_indices import checked_indices
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.marks import holds_non_finite
from resilient.guard.step.precision import exact_fp32
from resilient.guard.torch_internals.compiler import compiling, uses_cuda_graphs, without_compiling
from resilient.guard.torch_internals.names import (
    NormBase,
)


class TrialRunner:
    """Owns nothing. A trial leaves the random state as it was, all other state as last saved, and no gradient."""

    def __init__(self, runner: LossRunner, weights: Weights, gradients: OwnGradients, device: torch.device) -> None:
        self._runner, self._weights, self._gradients, self._device = runner, weights, gradients, device

    def run(self, objective: Objective, trial: Trial, accumulation: int) -> Outcome:
        outcome, drew_on_the_host = self._run(objective, trial, accumulation)
        if trial.comparable and drew_on_the_host:  # NumPy's and Python's draws cannot be made constant
            with _without_augmentation(self._weights.module):
                evaluated, _ = self._run(objective, trial, accumulation)
            return evaluated if evaluated.error is None else outcome
        return outcome

    def _run(self, objective: Objective, trial: Trial, accumulation: int) -> tuple[Outcome, bool]:
        weights, rng_state = self._weights, rng.capture(self._device)
        outcome = Outcome(len(trial.micro_batch.kept if trial.positions is None else trial.positions))
        self._gradients.begin(objective)
        weights.buffers.others.before_pass()
        rng.restore(trial.micro_batch.rng_state, self._device)
        host_state = rng.host_position() if trial.comparable else None
        is_spoilt = partial(_holds_non_finite, trial.micro_batch.batch)
        tracer = OriginTracer(weights.module_names, weights.shared(), is_spoilt) if trial.traced else None
        if trial.awaited:
            tracer = lookout = Lookout(weights.module_names, weights.shared(), is_spoilt, trial.awaited)
            outcome.sightings = lookout.sightings
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(trial.keeps_graph))
                stack.enter_context(_stance_of(trial))
                if tracer:
                    stack.enter_context(tracer.tracing())
                output = stack.enter_context(self._last_output()) if trial.measures_spread else []
                if trial.comparable:
                    self._measure_comparably(trial, outcome)
                else:
                    self._measure(trial, accumulation, outcome, tracer)
                outcome.spread = _spread(output[0]) if output else 0.0
        except Exception as error:
            raise_if_sticky(error)
            raise_if_peer_lost(error)
            outcome.error, outcome.module = error, release(error, weights.module_names)
            outcome.origin = tracer.origin_of_error(error, outcome.module) if tracer else None
        drew_on_the_host = trial.comparable and rng.host_position() != host_state
        self._gradients.clear()
        weights.buffers.put_back()
        rng.restore(rng_state, self._device)
        return outcome, drew_on_the_host

    def _measure(self, trial: Trial, accumulation: int, outcome: Outcome, tracer: OriginTracer | None) -> None:
        micro_batch, runner, count = trial.micro_batch, self._runner, 0.0
        for positions, weight in runner.parts(micro_batch, trial.positions, trial.precision):
            factor = weight * micro_batch.share * (trial.loss_scale or 0) / accumulation
            loss = runner.forward(micro_batch, positions, trial.precision, factor=factor)
            outcome.loss += float(loss.value.detach()) * (weight if loss.count is None else 1)
            count += 0 if loss.count is None else float(loss.count)
            if tracer and not math.isfinite(outcome.loss):
                outcome.origin = tracer.origin_of([loss.value])
                return
            if trial.loss_scale is not None:
                if tracer:
                    tracer.watch_backward(loss.value)
                runner.backward(loss, weight * micro_batch.share, trial.loss_scale, accumulation)
                if micro_batch.plan.splits > 1 and uses_cuda_graphs():
                    runner.keep_gradients()
            del loss
        outcome.loss /= count or 1
        if tracer:
            statistics = self._weights.buffers.named(self._weights.buffers.statistics).values()
            outcome.origin = tracer.origin_of_gradients(self._gradients.suspects()) or tracer.origin_of(statistics)
        if trial.loss_scale is not None:
            outcome.grad_norm = self._gradients.norm(trial.loss_scale)
        if (peak := self._weights.buffers.watched().peak()) is not None:
            outcome.peak = float(peak)

    def _measure_comparably(self, trial: Trial, outcome: Outcome) -> None:
        with exact_fp32(), WithoutRandomness(), torch.no_grad() if trial.loss_scale is None else nullcontext():
            with Denominators() as seen, ParametersRead() as read:
                factor = trial.loss_scale or 0.0
                loss = self._runner.forward(trial.micro_batch, trial.positions, trial.precision, factor=factor)
            if trial.loss_scale is not None:
                with self._runner.widening():
                    (loss.mean() if factor == 1 else loss.mean().float() * factor).backward()
        outcome.loss, outcome.counted = float(loss.mean().detach()), loss.count is not None
        outcome.denominators = seen.last_first() if loss.count is None else [float(loss.count)]
        outcome.computed = seen.from_the_data() if loss.count is None else set()
        trained, gradients = self._gradients.trained, self._gradients
        outcome.parameters_read = {name for name, p in trained.items() if read.has_read(gradients.in_forward(p))}
        outcome.buffers = {**self._weights.buffers.checksums(), OTHER_STATE: self._weights.buffers.others.digest()}
        if trial.loss_scale is not None:
            outcome.gradient = gradients.entries() / factor
            outcome.grad_norm = float(outcome.gradient.norm())

    @contextmanager
    def _last_output(self) -> Iterator[list[torch.Tensor]]:
        """Collects that of the last module with trained parameters of its own."""
        trained = set(map(id, self._gradients.trained.values()))
        modules = self._weights.models.named_modules().values()
        owners = {id(own) for own in modules if not trained.isdisjoint(map(id, own.parameters(recurse=False)))}
        output: list[torch.Tensor] = []

        def note(module: nn.Module, _: object, result: object) -> None:
            if id(module) in owners:
                output[:] = [tensor.detach() for tensor in tensors_in(result) if tensor.is_floating_point()][:1]

        with register_module_forward_hook(note):
            yield output


def _stance_of(trial: Trial) -> AbstractContextManager[None]:
    """Some failures need compiled code to show, so a batch as it came runs the code that there is for it."""
    if not trial.unchecked:
        return checked_indices()
    return compiling() if trial.compiles else without_compiling()


def _holds_non_finite(batch: Batch) -> bool:
    return holds_non_finite([batch.data, batch.samples])


def _spread(output: torch.Tensor) -> float:
    """The deviation along the first axis that has several entries, which is the samples' or else the positions'."""
    axis = next((axis for axis, length in enumerate(output.shape) if length > 1), None)
    return 0.0 if axis is None else float(output.float().var(axis).mean().sqrt())


@contextmanager
def _without_augmentation(model: nn.Module) -> Iterator[None]:
    """Eval mode, but for the normalisation layers, whose statistics are part of how the samples interact."""
    switched = [module for module in model.modules() if module.training and not isinstance(module, NormBase)]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
