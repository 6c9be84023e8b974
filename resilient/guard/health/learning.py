"""Notices set-ups that stay finite and do not learn. Each finding is a warning, under its topic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from resilient.common.text import listed
from resilient.guard.diagnosis.origin.cures import dtype_name
from resilient.guard.events import EPS, INITIAL_WEIGHTS, NEGATIVE_RATE
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import local
from resilient.guard.state.checksums import checksums, read_scalars
from resilient.guard.state.models import OUTSIDE
from resilient.guard.state.objective import Objective
from resilient.guard.state.weights import Weights
from resilient.guard.torch_internals.names import (
    MODULE_REGISTRIES,
)

Warnings = Iterator[tuple[str, str]]
# The topics that explain a later failure. Run folders keep their warnings under these words.
HUGE = 1e8
# In updates. A branch that only some batches take needs time to show.
CUT_OFF, STUCK_RATE, UNCHANGED, ZERO_GRADIENT, UNUSED = 20, 50, 100, 150, 200
HALF = (torch.float16, torch.bfloat16)


class LearningChecks:
    """Owns the list of parameters that have had no gradient yet, and the checksums from the start."""

    def __init__(self, weights: Weights, objective: Objective, ranks: Ranks) -> None:
        self._weights, self._objective, self._ranks = weights, objective, ranks
        self._updates = self._at_rate_zero = 0
        self._waiting: set[str] = set()
        self._reached: set[str] = set()  # by a gradient, be it of zeros
        self._checksums: dict[str, int] = {}
        self._rate = self._highest_rate = 0.0
        self.due = False  # whether the present update has anything to check

    @property
    def _trained(self) -> dict[str, nn.Parameter]:
        return self._weights.trained_by[self._objective]

    def _largest(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, float]:
        return self._of_the_whole(read_scalars({name: _largest(local(t)) for name, t in tensors.items()}), np.max)

    def _checksums_of(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        return self._of_the_whole(checksums(self._weights.values(tensors)), sum)

    def _of_the_whole(self, own: dict[str, Any], combine: Callable[[list[Any]], Any]) -> dict[str, Any]:
        """A shard says little about its tensor, and every rank must come to the same finding."""
        if not self._weights.sharded:
            return own
        shards = self._ranks.gather(own)
        return {name: combine([shard[name] for shard in shards if name in shard]) for name in own}

    def at_start(self) -> Warnings:
        trained = self._trained
        self._updates, self._reached = 0, set()
        self._waiting = {name for name, p in trained.items() if self._expects_a_gradient(name, p)}
        self._checksums, largest = self._checksums_of(trained), self._largest(trained)
        if huge := [name for name, size in largest.items() if not size < HUGE]:
            size = largest[huge[0]]
            values = f"values up to {size:.3g}" if math.isfinite(size) else f"non-finite values ({size})"
            yield INITIAL_WEIGHTS, (
                f"{_listed(huge)} held {values} before the first step. Check the initialisation: torch.empty fills "
                "nothing, and a checkpoint may lack some weights."
            )  # fmt: skip
        for group in self._objective.parameter_groups:
            eps = group.get("eps")
            own = [name for name, p in self._named(group["params"]) if _rounds_to_zero(eps, p.dtype)]
            if own:
                dtype = dtype_name(trained[own[0]].dtype)
                cure = (
                    "Keep the trained weights in fp32, or raise eps to 1e-4."
                    if eps
                    else "Set it above 0, such as 1e-8."
                )
                yield EPS, (
                    f"The optimizer's eps={eps:g} is 0 in {dtype}, the type of {_listed(own)}, so an update can "
                    f"divide by 0. {cure}"
                )  # fmt: skip

    def _expects_a_gradient(self, name: str, parameter: nn.Parameter) -> bool:
        """A layer that was replaced stays in the optimizer. In a critic's last bias, real and fake cancel out."""
        if self._objective.swings and (parameter.numel() == 1 or not parameter.requires_grad):
            return False
        return self._objective.shows_gradients and not name.startswith(f"{OUTSIDE}.")

    def quiet_updates(self) -> int:
        """Those to come that have nothing to check, if their rate is above 0."""
        is_young = not self._updates or (self._waiting and self._updates < UNUSED)
        return 0 if is_young else STUCK_RATE - 1 - self._updates % STUCK_RATE

    def pass_over(self, updates: int) -> None:
        """In place of `count_update`, for so many quiet ones."""
        self._updates, self._at_rate_zero = self._updates + updates, 0

    def count_update(self, rate: float) -> None:
        """Before each."""
        self.due = rate <= 0 or not self.quiet_updates()
        self._updates += 1
        self._rate, self._at_rate_zero = rate, (self._at_rate_zero + 1) * (rate == 0)
        self._highest_rate = max(self._highest_rate, rate)

    def before_update(self) -> Warnings:
        """While the gradients are there. It reads from the device only for parameters that have had none yet."""
        if self._updates == 1:
            yield from self._left_out_of_the_optimizer()
        if self._waiting and self._updates <= UNUSED:
            gradients = {name: self._trained[name].grad for name in self._waiting}
            sizes = self._largest({name: gradient for name, gradient in gradients.items() if gradient is not None})
            self._waiting -= {name for name, size in sizes.items() if size}
            self._reached |= sizes.keys()
        if self._at_rate_zero == STUCK_RATE:
            yield "zero rate", (
                f"The learning rate has been 0 for {STUCK_RATE} updates, so nothing is learnt. Look for a warm-up "
                "that counts steps and is stepped once an epoch, a schedule that has run out, or an integer division."
            )  # fmt: skip
        if self._rate < -1e-6 * self._highest_rate:
            yield NEGATIVE_RATE, (
                "The learning rate has gone negative, so the model climbs its loss. Check the scheduler's number of "
                "steps."
            )  # fmt: skip

    def after_update(self, parameters_read: Callable[[], set[str]], held_back: set[str]) -> Warnings:
        """`parameters_read` runs a trial on all ranks, and names the parameters that forward uses.

        Those that are `held_back` get no gradient on purpose.
        """
        self._waiting -= held_back
        if self._updates % STUCK_RATE == 0:
            yield from self._added_to_the_model()
        if self._updates == CUT_OFF and (without := self._waiting - self._reached):
            cut_off = without & parameters_read()
            self._waiting -= cut_off
            if cut_off:
                yield "cut off", (
                    f"Forward uses {_listed(cut_off)}, but no gradient has reached there in {CUT_OFF} updates. Look "
                    "for detach(), no_grad(), argmax, or re-entrant checkpointing whose inputs need no gradient."
                )  # fmt: skip
        elif self._updates == UNCHANGED and self._objective.total_rate > 0:
            yield from self._unchanged()
        elif self._updates == ZERO_GRADIENT and (zero := self._not_routed(self._waiting & self._reached)):
            yield "zero gradient", (
                f"The gradient of {_listed(zero)} has been exactly zero for {ZERO_GRADIENT} updates. Look for two "
                "layers in a row that start at zero, dead units, round() or sign(), or a loss weight of 0."
            )  # fmt: skip
        elif self._updates == UNUSED and (unused := self._not_routed(self._waiting - self._reached)):
            yield "unused", (
                f"Forward has not used {_listed(unused)} in {UNUSED} updates, so there has been no gradient. That is "
                "right only for a part that is spare, or that rare batches use."
            )  # fmt: skip

    def _named(self, parameters: Iterable[torch.Tensor]) -> list[tuple[str, nn.Parameter]]:
        wanted = set(map(id, parameters))
        return [(name, parameter) for name, parameter in self._weights.trained.items() if id(parameter) in wanted]

    def _left_out_of_the_optimizer(self) -> Warnings:
        weights = self._weights
        own = set(map(id, weights.parameters.values()))
        if missing := [n for n, p in weights.parameters.items() if p.grad is not None and n not in weights.trained]:
            yield "not in the optimizer", (
                f"The optimizer does not hold {_listed(missing)}, so the gradient there is never used. Make the "
                "optimizer after the last change to the model, or freeze them with requires_grad_(False)."
            )  # fmt: skip
        if hidden := [
            name for name, p in _in_plain_containers(weights.module) if id(p) not in own and p.grad is not None
        ]:
            yield "not registered", (
                f"The layers in {_listed(set(hidden))} are in a plain list or dict, so they are not registered and the "
                "optimizer never trains them. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
            )  # fmt: skip

    def _added_to_the_model(self) -> Warnings:
        known = set(map(id, self._weights.parameters.values()))
        added = [
            name for name, p in self._weights.module.named_parameters() if id(p) not in known and p.grad is not None
        ]
        if added:
            message = "came into the model after the optimizer was made, and nothing trains them. Use add_param_group."
            yield "not in the optimizer", f"{_listed(added)} {message}"

    def _unchanged(self) -> Warnings:
        moving = [p for group in self._objective.parameter_groups if group["lr"] != 0 for p in group["params"]]
        learning = self._reached - self._waiting
        candidates = {name: p for name, p in self._named(moving) if name in learning}
        same = [name for name, total in self._checksums_of(candidates).items() if total == self._checksums.get(name)]
        if len(same) < len(candidates):  # in fp32, a few may rightly have a gradient that is next to nothing
            same = [name for name in same if candidates[name].dtype in HALF]
        if same:
            dtype = candidates[same[0]].dtype
            cure = "Keep the trained weights in fp32, under autocast." if dtype in HALF else "The steps are too small."
            yield "unchanged", (
                f"{_listed(same)} did not change in {UNCHANGED} updates, though there is a gradient: the updates round "
                f"away in {dtype_name(dtype)}. {cure}"
            )  # fmt: skip

    def _not_routed(self, names: set[str]) -> set[str]:
        """Without the experts, heads or layers whose like has had a gradient: the model chooses among those."""
        trained = self._trained
        busy = {form for name in trained if name not in self._waiting for form in self._forms(name)}
        return {name for name in names if busy.isdisjoint(self._forms(name))}

    def _forms(self, name: str) -> Iterator[object]:
        """What a parameter shares with its counterpart in a sibling module. The layers of a Sequential all run."""
        words, parent = name.split("."), self._weights.module
        for position, word in enumerate(words[:-1]):
            if (position or word.isdigit()) and not isinstance(parent, nn.Sequential):
                yield (*words[:position], None, *words[position + 1 :], self._weights.trained[name].shape[1:])
            parent = dict(parent.named_children()).get(word, parent)


def _in_plain_containers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if key not in MODULE_REGISTRIES and isinstance(value, (list, tuple, dict)):
                for item in value.values() if isinstance(value, dict) else value:
                    found = (
                        item.parameters() if isinstance(item, nn.Module) else [item] * isinstance(item, nn.Parameter)
                    )
                    yield from ((f"{path}.{key}".lstrip("."), parameter) for parameter in found)


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
    return torch.linalg.vector_norm(values, math.inf) if values.numel() else values.new_zeros(())


def _rounds_to_zero(eps: object, dtype: torch.dtype) -> bool:
    return isinstance(eps, (int, float)) and bool(torch.tensor(eps, dtype=dtype) == 0)


def _listed(names: Iterable[str]) -> str:
    return listed(sorted(names), 4)
