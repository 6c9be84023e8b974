"""What belongs to one loss. No other part of the guard touches an optimizer or a scheduler."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from resilient.guard.health.trend import LossTrend
from resilient.guard.parallel.shards import is_sharded, local, sharded_like
from resilient.guard.step.clipping import Clip, shrink

SCHEDULED = ("lr", "momentum", "betas", "weight_decay")  # of a parameter group


class Objective:
    """Owns a loss's optimizers, schedulers, clipping and statistics."""

    def __init__(
        self, name: str | None, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[Any], clip: Clip,
        tolerance: float | None, swings: bool = False,
    ) -> None:  # fmt: skip
        """`name` is None for a run's only loss. `swings` says that other losses move this one's target, as in a GAN."""
        self.name, self.swings, self.clip = name, swings, clip
        self.optimizers, self.schedulers = list(optimizers), list(schedulers)
        self.is_surrogate = False  # only its gradient has a meaning, as with a policy gradient
        self.trend = LossTrend(tolerance)
        self.shows_gradients = True  # as each parameter's `grad`
        self.optimizer_name = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
        self._plain_steps = all(isinstance(optimizer, torch.optim.SGD) for optimizer in optimizers)

    def key(self, entry: str) -> str:
        """Under which one of its entries is saved."""
        return entry if self.name is None else f"{entry}:{self.name}"

    @property
    def parameter_groups(self) -> list[dict[str, Any]]:
        if len(self.optimizers) == 1:
            return self.optimizers[0].param_groups
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.parameter_groups for parameter in group["params"]]

    def trains(self, parameter: nn.Parameter) -> bool:
        """One of its parameters. A GAN's losses often switch each other's `requires_grad`, which is no freezing."""
        return parameter.requires_grad or (self.swings and parameter.is_floating_point())

    @property
    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0]["lr"] or 0.0)

    @property
    def total_rate(self) -> float:
        """Rises when the rate of any group does. A group that sets its own, as in Adafactor, counts as 1."""
        total = 0.0
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                total += 1.0 if group["lr"] is None else float(group["lr"])
        return total

    @property
    def highest_rate(self) -> float:
        """Of any group."""
        return max(1.0 if group["lr"] is None else float(group["lr"]) for group in self.parameter_groups)

    @property
    def may_rise(self) -> bool:
        """Whether something is meant to raise this loss: another loss, a changing policy, or a group that climbs it."""
        groups = self.parameter_groups
        climbs = any(group.get("maximize") or (group["lr"] or 0) < 0 < self.highest_rate for group in groups)
        return self.swings or self.is_surrogate or climbs

    def moments(self) -> Iterator[tuple[nn.Parameter, str, torch.Tensor]]:
        """The optimizers' dense state for each parameter, such as Adam's `exp_avg`."""
        for optimizer in self.optimizers:
            yield from ((parameter, key, local(value)) for parameter, key, value in _moments(optimizer))

    def clip_gradients(
        self, model: nn.Module, parameters: list[nn.Parameter], norm: float, loss: float, cap: float = 1.0
    ) -> float | None:
        """Returns the limit. A `cap` below 1 shrinks them first, so that the policy never learns their size."""
        if cap < 1:
            shrink(parameters, cap * norm, norm)
            return min(cap * norm, self.clip.apply(model, parameters, cap * norm) or math.inf)
        if self._plain_steps:  # the steps of Adam and its kin do not grow with the gradient
            self.clip.expect(self.learning_rate * norm * norm / max(abs(loss), self.trend.deviation, 1e-30))
        return self.clip.apply(model, parameters, norm)

    @contextmanager
    def rate_cut(self, lr_scale: float) -> Iterator[None]:
        """It lasts for one step alone, so that any scheduler goes on from the rate that it set."""
        scheduled = [(group, group["lr"]) for group in self.parameter_groups if group["lr"] is not None]
        for group, rate in scheduled:
            group["lr"] = rate * lr_scale
        try:
            yield
        finally:
            for group, rate in scheduled:
                group["lr"] = rate

    def step(self, lr_scale: float) -> None:
        for optimizer in self.optimizers:
            if lr_scale == 1:
                optimizer.step()
            else:
                with self.rate_cut(lr_scale):
                    optimizer.step()
        for scheduler in self.schedulers:
            if not isinstance(getattr(scheduler, "scheduler", scheduler), torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler.step()

    def save_optimizers(self) -> Any:
        """The state of the only one, or a list. Sharded tensors are DTensors."""
        return _one_or_list([optimizer.state_dict() for optimizer in self.optimizers])

    def load_optimizers(self, saved: Any) -> None:
        """A sharded tensor may be given as this rank's part."""
        for optimizer, own in zip(self.optimizers, _as_list(saved, len(self.optimizers)), strict=True):
            self.load_optimizer(optimizer, own)

    @staticmethod
    def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        optimizer.load_state_dict(_with_shards(saved, optimizer))
        # A fused optimizer pairs a weight with its moments by position in memory, which matters for channels_last.
        for parameter, key, value in _moments(optimizer):
            if value.shape == parameter.shape and value.stride() != parameter.stride():
                optimizer.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def save_schedulers(self) -> Any:
        return _one_or_list([scheduler.state_dict() for scheduler in self.schedulers])

    def load_schedulers(self, saved: Any) -> None:
        for scheduler, own in zip(self.schedulers, _as_list(saved, len(self.schedulers)), strict=True):
            scheduler.load_state_dict(own)


def _one_or_list(states: list[Any]) -> Any:
    return states[0] if len(states) == 1 else states


def _as_list(saved: Any, count: int) -> list[Any]:
    return [saved] if count == 1 else saved


def _moments(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Any, str, torch.Tensor]]:
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.layout == torch.strided:
                yield parameter, key, value


def _with_shards(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Each part becomes a DTensor again: laid out as the live one is, or else as its parameter."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(is_sharded, parameters)):
        return saved

    def whole(parameter: nn.Parameter, key: str, value: Any) -> Any:
        like = optimizer.state.get(parameter, {}).get(key, parameter)
        is_part = is_sharded(like) and isinstance(value, torch.Tensor) and value.shape == local(like).shape
        return sharded_like(value, like) if is_part and not is_sharded(value) else value

    state = {
        number: {key: whole(parameters[number], key, value) for key, value in own.items()}
        for number, own in saved["state"].items()
    }
    return {**saved, "state": state}
