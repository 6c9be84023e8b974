"""Forward and backward over a window of micro-batches, and the one vote that closes it."""

from __future__ import annotations

import math
import traceback
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from resilient.guard import rng
from resilient.guard.batches import Piece
from resilient.guard.level import Limits
from resilient.guard.precision import Precision
from resilient.guard.ranks import Ranks
from resilient.guard.reducer import Reducer
from resilient.guard.support import has_sparse_gradients
from resilient.guard.weights import Weights

MEASURED = 4
MAX_TERMS = 32  # the loss function's other scalars that fit into the vote


class Ballot(NamedTuple):
    """One rank's row of the vote. The first `MEASURED` are measured on the device."""

    loss: float  # summed over the window, each micro-batch weighted by its share
    worst: float
    own_gradient: float  # before DDP's reduction: finite on every rank, it is finite after it
    peak: float
    share: float
    samples: float
    raised: float
    review: float
    news: float
    terms: float  # a hash of their names

    def fails(self, limits: Limits) -> bool:
        finite = math.isfinite(self.loss + self.own_gradient + self.peak)
        return bool(
            self.raised or not finite or (self.share and limits.exceeded(self.worst, int(self.samples), self.peak))
        )


@dataclass
class Tally:
    """What every rank knows after the vote. All branches are taken on these values."""

    ballots: list[Ballot]
    pieces: int
    norm: float  # of the reduced gradient. Each rank measures the same bits, so it is not voted, and decides nothing.
    terms: dict[str, float]
    doubtful: bool = False  # absurd, yet no fault of the model or of a few samples

    def __post_init__(self) -> None:
        self.share = sum(ballot.share for ballot in self.ballots)
        # With samples left out, this makes the gradient the mean over those that were used.
        self.boost = self.pieces * len(self.ballots) / self.share if self.share else 0.0
        self.loss = sum(ballot.loss for ballot in self.ballots) / self.share if self.share else math.nan
        self.grad_norm = self.norm * self.boost

    def suspects(self, limits: Limits) -> list[int]:
        return [rank for rank, ballot in enumerate(self.ballots) if ballot.fails(limits)]


def split_loss(result: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
    """The scalar to minimise, and the dict that it came in."""
    loss, terms = (result.get("loss"), result) if isinstance(result, Mapping) else (result, {})
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(result).__name__
        raise TypeError(f'the loss function must return a scalar tensor, or a dict with one under "loss"; got {got}')
    return loss.reshape(()) if loss.ndim else loss, terms


def release(error: BaseException, names: Mapping[int, str]) -> str | None:
    """Free the activations that a traceback keeps alive; the innermost module that it passes through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    modules = [names.get(id(frame.f_locals.get("self"))) for frame in frames]
    traceback.clear_frames(error.__traceback__)
    for frame in frames:
        frame.f_locals  # noqa: B018 (before Python 3.13, reading it refreshes the copy made above)
    return next((name for name in reversed(modules) if name), None)


def _total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    norms = torch._foreach_norm(tensors)
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


class Passes:
    def __init__(
        self, model: nn.Module, weights: Weights, precision: Precision, reducer: Reducer | None, ranks: Ranks,
        exact_norm: bool,
    ) -> None:  # fmt: skip
        """`exact_norm` asks for a gradient norm that is rounded as `clip_grad_norm_` rounds it."""
        self._exact_norm = exact_norm
        self.model, self.weights, self.precision, self.reducer, self.ranks = model, weights, precision, reducer, ranks
        self.names = {id(module): name for name, module in weights.module.named_modules()}
        self.smallest = 2 if any(isinstance(module, _BatchNorm) for module in weights.module.modules()) else 1
        self._sparse = has_sparse_gradients(weights.module)
        self._absent: list[nn.Parameter] = []  # those that no rank used in the last window
        self._zero = torch.zeros((), device=ranks.device)
        self.begin(precision.name, 1.0, 1)

    def begin(self, mode: str, scale: float, accumulation: int) -> None:
        """Start a window, in the precision `mode`."""
        self.mode, self.scale, self.accumulation = mode, scale, accumulation
        self.error: Exception | None = None
        self.error_module: str | None = None
        self._pieces, self._samples = 0, 0
        self._losses: list[tuple[torch.Tensor, float]] = []
        self._terms: dict[str, Any] = {}
        self.weights.clear_gradients()
        if self.reducer:
            self.reducer.reset()

    def silent(self) -> AbstractContextManager[None]:
        return self.reducer.silent() if self.reducer else nullcontext()

    def forward(self, piece: Piece, positions: Sequence[int] | None, mode: str) -> tuple[torch.Tensor, Mapping]:
        data = piece.select(positions, self.smallest)
        with self.precision.context(mode):
            return split_loss(piece.loss(self.model, data))

    def run(self, piece: Piece, closing: bool) -> None:
        """Add a micro-batch's gradients; the closing one reduces them. An exception is kept for the vote."""
        reducer = self.reducer if closing else None
        self._pieces += 1
        self.ranks.beats += 1
        with self.silent():
            try:
                if self.error is None:
                    self._accumulate(piece, reducer)
            except Exception as error:
                self.error, self.error_module = error, release(error, self.names)
            if reducer and self.error:
                reducer.abandon()

    def _accumulate(self, piece: Piece, reducer: Reducer | None) -> None:
        share = piece.share
        parts = piece.divide() if share else []
        for number, (positions, fraction) in enumerate(parts, 1):
            loss, terms = self.forward(piece, positions, self.mode)
            weight = share * fraction
            self._losses.append((loss.detach(), weight))
            self._samples = max(self._samples, piece.size if positions is None else len(positions))
            self._add_terms(terms, weight)
            if self.accumulation > 1:
                loss = loss / self.accumulation
            if weight * self.scale != 1:
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (weight * self.scale)
            if reducer and number == len(parts):
                reducer.open(accumulated=len(self._losses) > 1)
            loss.backward()
        if reducer:
            if not parts:
                reducer.open(accumulated=bool(self._losses))
            reducer.close()

    def _add_terms(self, terms: Mapping[str, Any], weight: float) -> None:
        for name, value in terms.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = value.detach()
            elif not isinstance(value, (int, float)):
                continue
            if name in self._terms:
                self._terms[name] = self._terms[name] + value * weight
            elif name != "loss" and len(self._terms) < MAX_TERMS:
                self._terms[name] = value if weight == 1 else value * weight

    def gradients(self) -> list[torch.Tensor]:
        trained = self.weights.trained.values()
        if self._sparse:
            for parameter in trained:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            return [p.grad._values() if p.grad.is_sparse else p.grad for p in trained if p.grad is not None]
        return [gradient for p in trained if (gradient := p.grad) is not None]

    def grad_norm(self, scale: float, absent: Sequence[nn.Parameter] = ()) -> torch.Tensor:
        """Unscales the gradients in place, and measures them as `clip_grad_norm_` does."""
        gradients = self.gradients()
        if gradients and scale != 1:
            torch._foreach_mul_(gradients, 1 / scale)
        if absent:
            zeros = {id(parameter.grad) for parameter in absent}
            gradients = [gradient for gradient in gradients if id(gradient) not in zeros]
        return _total_norm(gradients) if gradients else self._zero

    def _buckets_to_measure(self, reducer: Reducer) -> list[torch.Tensor]:
        """A few buckets are measured far more quickly than the many gradients in them. Empty if they will not do."""
        if self._exact_norm or {*map(id, reducer.parameters)} != {*map(id, self.weights.trained.values())}:
            return []
        return reducer.traffic.buckets

    @torch.no_grad()
    def vote(self, news: bool = False) -> Tally:
        """The one collective and the one read from the device that a healthy step adds."""
        ranks, reducer, buffers = self.ranks, self.reducer, self.weights.buffers
        names = sorted(self._terms)
        loss, worst = self._summed_losses()
        if reducer:
            squares = reducer.traffic.squares or [self._zero]
            own = squares[0] if len(squares) == 1 else torch.stack(squares).sum()
        else:
            own = self.grad_norm(self.scale)
        peak = buffers.peak()
        measured = [loss, worst, own, self._zero if peak is None else peak, *(self._terms[n] for n in names)]
        values = torch.stack([self._scalar(value) for value in measured])
        share = sum(weight for _, weight in self._losses)
        key = zlib.crc32(" ".join(map(str, names)).encode()) % 2**23
        known = [share, self._samples, self.error is not None, buffers.need_review(), news, key]
        if reducer is None:
            ranks.entered += 1
            numbers = values.tolist()
            ballots, norm, sums = [Ballot(*numbers[:MEASURED], *known)], numbers[2], numbers[MEASURED:]
        else:
            ballots, norm, sums = self._exchange(values, known, reducer)
        tally = Tally(ballots, self._pieces, norm, {})
        if tally.share and all(ballot.terms == key for ballot in ballots if ballot.share):
            tally.terms = {name: total / tally.share for name, total in zip(names, sums)}
        return tally

    def _scalar(self, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            return torch.full_like(self._zero, value)
        if value.ndim or value.dtype != torch.float32 or value.device != self._zero.device:
            return value.reshape(()).to(self._zero)
        return value

    def _summed_losses(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._losses:
            return self._zero, self._zero
        if len(self._losses) == 1 and self._losses[0][1] == 1:
            return self._losses[0][0], self._losses[0][0]
        losses = [self._scalar(loss) for loss, _ in self._losses]
        weighted = torch._foreach_mul(losses, [weight for _, weight in self._losses])
        return torch.stack(weighted).sum(), torch.stack(losses).max()

    def _exchange(
        self, values: torch.Tensor, known: list[Any], reducer: Reducer
    ) -> tuple[list[Ballot], float, list[float]]:
        """Each rank fills its own row of a table of zeros, so a SUM tells everyone everything."""
        ranks, width = self.ranks, len(Ballot._fields)
        row, terms = ranks.rank * width, ranks.size * width
        unused = terms + MAX_TERMS
        table = torch.zeros(unused + len(reducer.parameters))
        host = table.numpy()
        host[row + MEASURED : row + width] = known
        for position in reducer.unused:
            host[unused + position] = 1
        table = table.to(ranks.device, non_blocking=True)
        table[row : row + MEASURED] = values[:MEASURED]
        if len(values) > MEASURED:
            table[terms : terms + len(values) - MEASURED] = values[MEASURED:]
        voting = ranks.start_sum(table)
        reducer.wait()
        if (buckets := self._buckets_to_measure(reducer)) and self.scale != 1:
            torch._foreach_mul_(buckets, 1 / self.scale)
        measured = self._scalar(_total_norm(buckets) if buckets else self.grad_norm(self.scale, self._absent))
        ranks.wait(voting.wait)
        *numbers, norm = torch.cat([table, measured[None]]).tolist()
        ballots = [Ballot(*numbers[start : start + width]) for start in range(0, terms, width)]
        if any(ballot.raised for ballot in ballots):
            reducer.rebuild()
            return ballots, norm, []
        absent = [reducer.parameters[i] for i in reducer.unused if numbers[unused + i] == ranks.size]
        for parameter in absent:
            parameter.grad = None
        if not buckets and list(map(id, absent)) != list(map(id, self._absent)):
            # The norm was taken on the guess that the same ones were absent. Even zeros would change its rounding.
            self._absent, norm = absent, float(self.grad_norm(1.0))
        return ballots, norm, numbers[terms:unused]

    def redo(self, window: list[Piece], mode: str, scale: float) -> Tally:
        """Run the whole window again, with the random numbers that it had. Collective."""
        self.weights.buffers.put_back()
        self.begin(mode, scale, self.accumulation)
        for piece in window:
            rng.restore(piece.rng, self.ranks.device)
            self.run(piece, closing=piece is window[-1])
        return self.vote()
