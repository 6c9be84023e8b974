"""Runs of a micro-batch on one rank that leave no trace: buffers, random state and gradients are put back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

import torch

from resilient.guard import rng
from resilient.guard.batches import Piece
from resilient.guard.level import Limits
from resilient.guard.passes import Passes, release
from resilient.guard.tracing import Trace

Symptom = Literal["memory", "error", "loss", "gradient", "absurd"]
MEMORY_WORDS = ("out of memory", "can't allocate memory", "cannot allocate memory", "_alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, (RuntimeError, OSError)) and any(word in str(error).lower() for word in MEMORY_WORDS)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"


@dataclass
class Outcome:
    samples: int
    loss: float = 0.0
    peak: float = 0.0
    grad_norm: float = 0.0
    error: Exception | None = None
    module: str | None = None

    def symptom(self, limits: Limits) -> Symptom | None:
        if self.error is not None:
            return "memory" if is_out_of_memory(self.error) else "error"
        if not math.isfinite(self.loss + self.peak):
            return "loss"
        if limits.exceeded(self.loss, self.samples, self.peak):
            return "absurd"
        return None if math.isfinite(self.grad_norm) else "gradient"


def trial(
    passes: Passes,
    piece: Piece,
    mode: str,
    positions: Sequence[int] | None = None,
    scale: float | None = None,
    trace: Trace | None = None,
) -> Outcome:
    """Forward alone, or with a loss `scale` backward too. The buffers must have been saved."""
    device, buffers = passes.ranks.device, passes.weights.buffers
    outcome, before = Outcome(len(piece.kept if positions is None else positions)), rng.capture(device)
    passes.ranks.beats += 1
    passes.weights.clear_gradients()
    rng.restore(piece.rng, device)
    try:
        with ExitStack() as stack:
            stack.enter_context(passes.silent())
            stack.enter_context(torch.enable_grad())
            if positions is not None or trace:  # new shapes and hooks would each cost a compilation
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if trace:
                stack.enter_context(trace.recording())
            _run(passes, piece, mode, positions, scale, outcome)
    except Exception as error:
        outcome.error, outcome.module = error, release(error, passes.names)
    passes.weights.clear_gradients()
    buffers.put_back()
    rng.restore(before, device)
    return outcome


def _run(
    passes: Passes, piece: Piece, mode: str, positions: Sequence[int] | None, scale: float | None, outcome: Outcome
) -> None:
    for part, fraction in piece.divide(positions):
        loss, _ = passes.forward(piece, part, mode)
        outcome.loss += fraction * float(loss.detach())
        if scale is not None:
            (loss.float() * (scale * fraction * piece.share / passes.accumulation)).backward()
        del loss
    if scale is not None:
        outcome.grad_norm = float(passes.grad_norm(scale))
    if (peak := passes.weights.buffers.peak()) is not None:
        outcome.peak = float(peak)


def is_most(guilty: int, total: int) -> bool:
    return guilty > 2 and 2 * guilty > total


def bisect(positions: list[int], fails: Callable[[list[int]], bool]) -> list[int]:
    """The positions that fail on their own, given that together they fail. Gives up once that is most of them."""
    guilty: list[int] = []

    def search(group: list[int], presumed: bool) -> bool:
        if is_most(len(guilty), len(positions)):
            return True
        if not (presumed and len(group) > 1) and not fails(group):
            return False
        if len(group) == 1:
            guilty.append(group[0])
        else:
            middle = len(group) // 2
            search(group[middle:], presumed=not search(group[:middle], presumed=False))
        return True

    search(positions, presumed=True)
    return guilty
