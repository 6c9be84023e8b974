"""The faults that strike a rank's samples, passes, weights and process."""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from resilient.guard.parallel.shards import local
from resilient.guard.recovery import interventions, window
from tools.soak.ledger import Ledger
from tools.soak.plan import FP16_FAULTS, PASS_FAULTS, SAMPLE_FAULTS, UPDATE_FAULTS, WEIGHT_FAULTS, WORKER_FAULTS, Strike
from tools.soak.workload import Batch, Samples

NODE_SIGNALS = {"killed_node": signal.SIGKILL, "frozen_node": signal.SIGSTOP}
LAUNCHER = "SOAK_LAUNCHER"  # the variable that holds the pid of a node's launcher
AT_ONCE = {*WEIGHT_FAULTS, *NODE_SIGNALS, "killed_rank", "hung_rank"}
GAINS = {"nan_sample": math.nan, "absurd_sample": 1e7}


def is_recovering() -> bool:
    """Whether the guard is dealing with a failure, further up the stack."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename not in (window.__file__, interventions.__file__):
        frame = frame.f_back
    return frame is not None


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def signal_node(launcher: int, number: int) -> None:
    """The launcher and all that it has started. If the caller is one of them, it comes last."""
    processes = [first := psutil.Process(launcher), *first.children(recursive=True)]
    for process in sorted(processes, key=lambda own: own.pid == os.getpid()):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def hang() -> None:
    threading.Event().wait()


def _bad_samples(ledger: Ledger) -> dict[int, tuple[int, str]]:
    """By index, the strike's number and kind."""
    return {
        own.place: (number, own.kind) for number, own in enumerate(ledger.plan.strikes) if own.kind in SAMPLE_FAULTS
    }


class SpoiltSamples(Samples):
    """Owns the outage under way, which lasts for a number of reads."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger, self._bad, self._failing_reads = ledger, _bad_samples(ledger), 0

    def __getitem__(self, index: int) -> Batch:
        for number, strike in self._ledger.due({"data_outage"}):
            self._ledger.fire(number, is_recovering())
            self._failing_reads += strike.length
        if self._failing_reads:
            self._failing_reads -= 1
            raise FileNotFoundError(f"the storage of sample {index} is away")
        sample, (number, kind) = super().__getitem__(index), self._bad.get(index, (0, None))
        if kind == "unreadable_sample":
            self._ledger.fire(number)
            raise OSError(f"sample {index} is corrupt")
        if kind in WORKER_FAULTS:
            self._ledger.fire(number)
            (die if kind == "fatal_sample" else hang)()
        return {**sample, "x": sample["x"] * GAINS[kind]} if kind in GAINS else sample


class Saboteur:
    """Wraps a loss function. Owns the batches that are too large for this rank, and those that overflow in fp16."""

    def __init__(self, ledger: Ledger, model: nn.Module) -> None:
        self._ledger, self._bad = ledger, _bad_samples(ledger)
        self._layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        self.parameters = list(model.parameters())  # sharding replaces them
        self._too_large: list[set[int]] = []
        self._overflowing: list[tuple[set[int], int, Strike]] = []
        register_optimizer_step_pre_hook(self._before_an_update)

    def __call__(self, loss: Callable[[Any, Batch], torch.Tensor], model: Any, batch: Batch) -> torch.Tensor:
        indices, recovering = batch["index"].tolist(), is_recovering()
        for number, strike in self._ledger.due(AT_ONCE, recovering):
            self._ledger.fire(number, recovering)
            self._strike_at_once(strike)
        self._meet_samples(indices)
        for number, strike in self._ledger.due(PASS_FAULTS, recovering)[:1]:  # so that none hides another
            fire = partial(self._ledger.fire, number, recovering)
            if strike.kind in FP16_FAULTS:
                self._ledger.put_aside(number)
                self._overflowing.append((set(indices), number, strike))
            elif strike.kind != "batch_too_large":
                with self._layer(strike).register_forward_hook(partial(_hook, strike, fire)):
                    return self._run(loss, model, batch, indices)
            elif len(indices) == self._ledger.plan.batch_size and fire():
                self._too_large.append(set(indices))
        return self._run(loss, model, batch, indices)

    def _layer(self, strike: Strike) -> nn.Module:
        return self._layers[strike.place % len(self._layers)]

    def _run(self, loss: Callable[..., torch.Tensor], model: Any, batch: Batch, indices: list[int]) -> torch.Tensor:
        with ExitStack() as hooks:
            for samples, number, strike in self._overflowing:
                if samples.issuperset(indices):
                    hook = partial(_overflow, strike, partial(self._ledger.fire, number))
                    hooks.enter_context(self._layer(strike).register_forward_hook(hook))
            value = loss(model, batch)
        if any(2 * len(large.intersection(indices)) > len(large) for large in self._too_large):
            raise torch.OutOfMemoryError("out of memory")
        return value

    def _before_an_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        moments = [moment for own in optimizer.state.values() if (moment := local(own["exp_avg"])).numel()]
        for number, strike in self._ledger.due(UPDATE_FAULTS)[:1] if moments else ():
            self._ledger.fire(number)
            if strike.kind == "oom_in_an_update":
                raise torch.OutOfMemoryError("out of memory")
            moments[strike.place % len(moments)].fill_(math.nan)

    def _meet_samples(self, indices: list[int]) -> None:
        found = [self._bad[index] for index in indices if index in self._bad]
        for number, _ in found:
            self._ledger.fire(number)
        if any(kind == "raising_sample" for _, kind in found):
            raise ValueError("a label is out of range")

    def _strike_at_once(self, strike: Strike) -> None:
        weights = [weight for parameter in self.parameters if (weight := local(parameter).data).numel()]
        chosen = weights[strike.place % len(weights)]
        if strike.kind in ("nan_weight", "drifted_weight"):
            chosen[(0,) * chosen.ndim] += math.nan if strike.kind == "nan_weight" else 0.05
        elif strike.kind == "wrecked_update":
            noise = torch.Generator().manual_seed(strike.place)
            for weight in weights:
                weight += 3 * torch.randn(weight.shape, generator=noise).to(weight)
        elif strike.kind in NODE_SIGNALS:
            signal_node(int(os.environ[LAUNCHER]), NODE_SIGNALS[strike.kind])
        elif strike.kind == "killed_rank":
            die()
        else:
            hang()


def _hook(strike: Strike, fire: Callable[[], bool], _module: nn.Module, _inputs: Any, output: torch.Tensor) -> Any:
    def spoil(value: torch.Tensor) -> torch.Tensor | None:
        if not fire():
            return None
        if strike.kind.startswith("oom"):
            raise torch.OutOfMemoryError("out of memory")
        return value * math.nan

    if strike.kind in ("nan_activation", "oom_forward"):
        return spoil(output)
    if output.requires_grad:
        output.register_hook(spoil)
    return None


def _overflow(strike: Strike, fire: Callable[[], bool], _module: nn.Module, _inputs: Any, output: torch.Tensor) -> Any:
    """A detour through large values. It changes nothing in a wider type, or at a lower loss scale."""

    def detour(value: torch.Tensor, gain: float) -> torch.Tensor:
        result = value * gain * gain / gain / gain
        if value.isfinite().all() and not result.isfinite().all():
            fire()
        return result

    if strike.kind == "forward_overflow":
        return detour(output, 1024)
    if output.requires_grad:
        output.register_hook(partial(detour, gain=16))
    return None
