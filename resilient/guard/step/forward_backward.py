"""One rank's forward and backward passes over a window."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from resilient.guard.exceptions import raise_if_sticky, release
from resilient.guard.state.objective import Objective
from resilient.guard.state.weights import Weights
from resilient.guard.step.batches import MicroBatch, name_of
from resilient.guard.step.checked_indices import checked_indices
from resilient.guard.step.loss_runner import LossRunner
from resilient.guard.step.losses import Loss, is_number
from resilient.guard.step.precision import Precision
from resilient.guard.step.vote import COUNT_OF, MAX_TERMS
from resilient.guard.torch_internals.compiler import uses_cuda_graphs, without_compiling
from resilient.guard.torch_internals.names import (
    foreach_mul,
    tree_map_only,
)

CHECKED_SPLITS = 4  # batches


class ForwardBackward:
    """Owns what the present window has measured so far, and the exception that ended it."""

    def __init__(self, runner: LossRunner, weights: Weights, precisions: Precision, device: torch.device) -> None:
        self._runner, self._weights, self._precisions = runner, weights, precisions
        self.zero = torch.zeros((), device=device)
        self._device = self.zero.device  # with its index
        self._checked: Counter[object] = Counter()  # batches, by their loss, their size and their parts
        self.begin(next(iter(weights.trained_by)), "fp32", 1.0, 1)

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int) -> None:
        self._reset(objective, precision, loss_scale, accumulation)
        self._weights.clear_gradients()

    def _reset(self, objective: Objective, precision: str, loss_scale: float, accumulation: int) -> None:
        self.objective = objective
        self.precision, self.loss_scale, self.accumulation = precision, loss_scale, accumulation
        self.error: Exception | None = None
        self.error_module: str | None = None
        self.micro_batches = self._samples = 0
        self._share = 0.0
        self._norm: float | None = None
        self._losses: list[tuple[torch.Tensor, Any]] = []  # each forward's, with its weight or its count
        self._counts: list[torch.Tensor] = []
        self._terms: dict[str, Any] = {}

    def run(self, micro_batch: MicroBatch, before_last: Callable[[bool], None] | None = None) -> bool:
        """Add a micro-batch's gradients, unless the window has already raised. Returns whether all is well so far.

        `before_last(accumulated)` is called just before its last backward, or in place of it if it has no samples.
        """
        self.micro_batches += 1
        if self.error is None:
            state = self._weights.buffers.others
            try:
                state.before_pass()
                if micro_batch.is_as_it_came:
                    self._share += 1.0
                    self._run_part(micro_batch, None, 1.0, before_last)
                else:
                    self._accumulate_with_care(micro_batch, before_last)
                if self.micro_batches < self.accumulation and self._losses and uses_cuda_graphs():
                    self._keep_results()
                micro_batch.tell(self._runner.keeper)
            except Exception as error:
                self.failed(error)
            if self.micro_batches < self.accumulation:
                state.after_pass()
        return self.error is None

    def take_over(
        self, objective: Objective, micro_batch: MicroBatch, loss: Loss | None, norm: float | None = None
    ) -> None:
        """As after `begin` and `run`, of a window's only micro-batch, which the caller has run with no loss scale.

        It may have measured the gradient's `norm`.
        """
        self._reset(objective, self._precisions.name, 1.0, 1)
        self.micro_batches, self._share, self._norm = 1, 1.0, norm
        if loss:
            self._samples = micro_batch.size
            try:
                self._note(loss, 1.0)
            except Exception as error:  # such as a lack of memory
                self.failed(error)

    def failed(self, error: Exception) -> None:
        raise_if_sticky(error)
        self.error, self.error_module = error, release(error, self._weights.module_names)

    def has_failed(self) -> bool:
        """Whether a forward of the window has raised, or its loss is not finite. It reads from the device."""
        return self.error is not None or not self._summed_losses()[0].isfinite()

    def _accumulate_with_care(self, micro_batch: MicroBatch, before_last: Callable[[bool], None] | None) -> None:
        """In a batch that we have cut, an index may point to a sample that is no longer there.

        One that a loader has collated without some samples is new only in its size, so each size is checked once.
        A split has been shown to give the gradient of the whole, so one that lasts is soon run at full speed.
        """
        form = name_of(micro_batch.loss), micro_batch.batch.filled, micro_batch.plan.splits
        is_routine = not (micro_batch.dropped or micro_batch.batch.suspect)
        is_known = is_routine and self._checked[form] >= (1 if micro_batch.is_whole else CHECKED_SPLITS)
        unchecked = without_compiling if micro_batch.batch.filled < 1 else nullcontext  # such a size is rare
        with unchecked() if is_known else checked_indices():
            self._accumulate(micro_batch, before_last)
        self._checked[form] += is_routine

    def _accumulate(self, micro_batch: MicroBatch, before_last: Callable[[bool], None] | None) -> None:
        share = micro_batch.share
        parts = self._runner.parts(micro_batch, None, self.precision) if share else []
        self._share += share
        for number, (positions, weight) in enumerate(parts, 1):
            is_last = number == len(parts)
            if is_last or not micro_batch.plan.same_buffers:
                self._run_part(micro_batch, positions, share * weight, before_last if is_last else None)
            else:
                with self._weights.buffers.preserved():
                    self._run_part(micro_batch, positions, share * weight, None)
            if not is_last and uses_cuda_graphs():
                self._keep_results()
        if before_last and not parts:
            before_last(bool(self._losses))

    def _run_part(
        self, micro_batch: MicroBatch, positions: Sequence[int] | None, weight: float,
        before_backward: Callable[[bool], None] | None,
    ) -> None:  # fmt: skip
        factor = weight * self.loss_scale / self.accumulation
        loss = self._runner.forward(micro_batch, positions, self.precision, for_good=True, factor=factor)
        self._samples = max(self._samples, micro_batch.size if positions is None else len(positions))
        self._note(loss, weight)
        if before_backward:
            before_backward(len(self._losses) > 1)
        self._runner.backward(loss, weight, self.loss_scale, self.accumulation)

    def _keep_results(self) -> None:
        """They lie in the memory of a CUDA graph, which the next forward overwrites."""
        self._runner.keep_gradients()
        self._losses[-1], self._counts[-1:], self._terms = tree_map_only(
            torch.Tensor, torch.clone, (self._losses[-1], self._counts[-1:], self._terms)
        )

    def _note(self, loss: Loss, weight: Any) -> None:
        if self._losses and (loss.count is None) == bool(self._counts):
            raise TypeError("the losses of one accumulation window must be all scalars, or all pairs (total, count)")
        if loss.count is not None:
            self._counts.append(weight := self.scalar(loss.count))
        self._losses.append(((loss.value if loss.count is None else loss.mean()).detach(), weight))
        if loss.terms:
            self._add_terms(loss.terms, weight)

    def _add_terms(self, terms: Mapping[str, Any], weight: Any) -> None:
        for name, value in terms.items():
            is_pair = isinstance(value, tuple) and len(value) == 2 and all(map(is_number, value))
            if name == "loss" or (name not in self._terms and len(self._terms) + is_pair >= MAX_TERMS):
                continue
            if is_pair:
                self._add_term(name, value[0])
                self._add_term(f"{COUNT_OF}{name}", value[1])
            elif is_number(value) and isinstance(weight, torch.Tensor):  # the two may be on different devices
                self._add_term(name, self.scalar(value) * weight)
            elif is_number(value):
                self._add_term(name, value if weight == 1 else value * weight)

    def _add_term(self, name: str, value: Any) -> None:
        value = value.detach() if isinstance(value, torch.Tensor) else value
        self._terms[name] = self._terms[name] + value if name in self._terms else value

    def grad_norm(self, loss_scale: float, absent: Sequence[nn.Parameter] = ()) -> torch.Tensor:
        if self._norm is not None:
            return self.scalar(self._norm)
        norm = self._weights.unscaled_norm(self.objective, loss_scale, absent)
        return self.zero if norm is None else norm

    def measurements(self, own_gradient: torch.Tensor) -> tuple[torch.Tensor, list[Any], list[str]]:
        """This rank's ballot without its flags: the fields on the device, those on the host, and the terms' names.

        The terms' sums follow the fields on the device.
        """
        buffers, zero = self._weights.buffers, self.zero
        peak = (watched := buffers.watched()).peak()
        count = self.scalar(sum(self._counts[1:], self._counts[0])) if self._counts else zero
        peak = zero if peak is None else self.scalar(peak)
        on_device = [*self._summed_losses(), count, self.scalar(own_gradient), peak]
        names, names_hash = sorted(self._terms), 0
        if names:
            on_device += [self.scalar(self._terms[name]) for name in names]
            names_hash = zlib.crc32(" ".join(map(str, names)).encode()) % 2**23  # exact in fp32
        on_host = [
            self._share, self._samples, bool(self._counts), self.error is not None,
            buffers.learning > 0 or not watched.complete, names_hash, self._precisions.news(),
        ]  # fmt: skip
        return torch.stack(on_device), on_host, names

    def scalar(self, value: Any) -> torch.Tensor:
        """As fp32 on the device."""
        if not isinstance(value, torch.Tensor):
            return torch.full_like(self.zero, value)
        if value.ndim or value.dtype is not torch.float32 or value.device != self._device:
            return value.reshape(()).to(self.zero)
        return value

    def _summed_losses(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weighted sum, and the largest."""
        if not self._losses:
            return self.zero, self.zero
        if len(self._losses) == 1:
            loss, weight = self._losses[0]
            loss = self.scalar(loss)
            return loss if not self._counts and weight == 1 else self.scalar(loss * weight), loss
        losses = [self.scalar(loss) for loss, _ in self._losses]
        weighted = foreach_mul(losses, [weight for _, weight in self._losses])
        return torch.stack(weighted).sum(), torch.stack(losses).max()
