"""Mistakes of the loop around the step: modes that flip, a schedule at the wrong pace, and mishandled gradients."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import nn

from resilient.common.text import listed
from resilient.guard.insight.graph import Finding
from resilient.guard.state.objective import Objective
from resilient.guard.torch_internals.names import NormBase, tensor_version, without_function_modes

LASTING = 10  # updates; a loop may rightly switch for a moment
SHORTEST_EPOCH, LONGEST_WARM_UP = 5, 45  # in updates, and in epochs
NEXT_TO_NOTHING, LONG = 1e-3, 50  # of the highest rate, and in updates


class Modes:
    """Owns the knowledge of which modules have been trained in which mode."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self._models = models
        self._in_eval: dict[str, int] = {}  # updates in a row, of the models that have been in training mode
        self._held: set[str] = set()  # frozen modules that were in eval mode while their model was not

    def after_update(self, step: int) -> list[Finding]:
        findings = []
        for name, model in self._models.items():
            if model.training:
                self._in_eval[name] = 0
            elif name in self._in_eval:
                self._in_eval[name] += 1
                if self._in_eval[name] == LASTING and _is_trained_in_eval_mode(model):
                    message = (
                        f"{name or 'The model'} has been in eval mode since step {step - LASTING + 1}, and is still "
                        "being trained, so dropout is off and running statistics stand still. Call train() after "
                        "each validation."
                    )
                    findings.append(Finding("eval mode", message))
        return findings

    def is_counting(self) -> bool:
        """Otherwise no update has anything to check, for as long as the modes stay."""
        return any(0 < updates < LASTING for updates in self._in_eval.values())

    def of_frozen_modules(self) -> Iterator[Finding]:
        woken = []
        for prefix, model in self._models.items():
            for name, module in model.named_modules(prefix=prefix) if model.training else ():
                if isinstance(module, NormBase) and module.track_running_stats and _is_frozen(module):
                    woken += [name] * (module.training and name in self._held)
                    self._held |= set() if module.training else {name}
        if woken:
            message = (
                f"The frozen {listed(woken, 3)} began in eval mode and has gone into training mode, so its running "
                "statistics move again. train() switches every submodule; call eval() on the frozen ones after it."
            )
            yield Finding("frozen in training mode", message)


def _is_frozen(module: nn.Module) -> bool:
    return module.affine and not any(own.requires_grad for own in module.parameters())  # type: ignore[return-value]


def _is_trained_in_eval_mode(model: nn.Module) -> bool:
    modules = list(model.modules())
    is_trained = any(own.requires_grad for own in model.parameters())
    return is_trained and not any(own.training for own in modules) and any(map(_has_modes, set(map(type, modules))))


def _has_modes(kind: type) -> bool:
    """Whether any of its methods reads `training`."""
    members = (member for base in kind.__mro__ if base is not nn.Module for member in vars(base).values())
    codes = (getattr(getattr(member, "__wrapped__", member), "__code__", None) for member in members)
    return any(code and "training" in code.co_names for code in codes)


class Gradients:
    """Owns what the first updates have shown of a loop that handles its gradients itself."""

    def __init__(self) -> None:
        self._used: tuple[weakref.ref[torch.Tensor], int] | None = None  # of the last update, with its version
        self._uncleared = self._equal_norms = 0
        self._norm = 0.0

    def after_update(self, objective: Objective) -> None:
        if self._uncleared < LASTING and not objective.swings and objective.shows_gradients:
            gradients = (own.grad for own in reversed(objective.parameters()) if own.grad is not None)
            if (gradient := next(gradients, None)) is not None:
                self._used = weakref.ref(gradient), tensor_version(gradient)

    def before_backward(self) -> list[Finding]:
        """Zeros may be written behind the version's back, so the last look is at the values."""
        if self._used is None:
            return []
        (gradient, version), self._used = (self._used[0](), self._used[1]), None
        is_kept = gradient is not None and tensor_version(gradient) == version
        self._uncleared = self._uncleared + 1 if is_kept else LASTING + 1
        with without_function_modes():
            if self._uncleared != LASTING or gradient is None or not gradient.any():
                return []
        message = (
            "The gradients are not cleared between updates, so each adds to all those before it. Call "
            "optimizer.zero_grad() before the backward pass."
        )
        return [Finding("gradients not cleared", message)]

    def under_a_scaler(self, norm: float) -> Iterator[Finding]:
        """Clipping leaves the same norm each time, and nobody means it to be that small."""
        is_clipped = 0 < norm < NEXT_TO_NOTHING and math.isclose(norm, self._norm, rel_tol=1e-3)
        self._equal_norms, self._norm = (self._equal_norms + 1) * is_clipped, norm
        if self._equal_norms == LASTING:
            message = (
                f"The gradient's norm is {norm:.3g} in each update, so it is clipped while it is still multiplied by "
                "the loss scale. Call scaler.unscale_(optimizer) before you clip."
            )
            yield Finding("clipped while scaled", message)


class Pace:
    """Owns the course of one objective's learning rate."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._updates = self._changed_at = self._high_at = self._stepped_twice = 0
        self._rate = self._highest = 0.0
        self._stairs: list[float] = []  # the rates so far, as long as each has lasted and has been higher than the last
        self._is_stairs = self.is_young = True
        self._young_for = LONG if objective.schedulers else 1  # updates
        self._counts: list[int] = []  # of the schedulers, after the last update

    def is_due(self, rate: float) -> bool:
        """Before each update, with the sum of the groups' rates. Few have anything to check."""
        self._updates += 1
        self._highest = max(self._highest, rate)
        if is_high := rate >= NEXT_TO_NOTHING * self._highest:
            self._high_at = self._updates
        return not is_high or self._updates <= self._young_for or (self._is_stairs and rate != self._rate)

    def quiet_rates(self) -> tuple[float, float]:
        """The least and the greatest with which no update is due. The least is above 0."""
        lowest = max(NEXT_TO_NOTHING * self._highest, math.ulp(0)) if self._updates >= self._young_for else math.inf
        return (max(lowest, self._rate), self._rate) if self._is_stairs else (lowest, math.inf)

    def pass_over(self, updates: int) -> None:
        """In place of `is_due`, for so many at quiet rates."""
        self._updates = self._high_at = self._updates + updates

    def before_update(self, rate: float) -> Iterator[Finding]:
        if rate != self._rate or self._updates == 1:
            yield from self._climbs_too_slowly(self._objective.highest_rate)
            self._rate, self._changed_at = rate, self._updates
        if rate > 0 and self._updates - self._high_at == max(LONG, self._high_at):
            message = (
                f"After {self._high_at} updates the learning rate fell below a thousandth of its peak, and it has "
                f"stayed there for {self._updates - self._high_at} more, so next to nothing is learnt. Is a schedule "
                "that counts epochs stepped after each batch?"
            )
            yield Finding("schedule too fast", message)
        if self._objective.schedulers and self._updates <= LONG:
            yield from self._is_stepped_twice()

    def after_update(self) -> None:
        """Needed only while it `is_young`."""
        self._counts, self.is_young = self._scheduler_counts(), self._updates + 1 < self._young_for

    def rewound(self) -> None:
        self._is_stairs, self._counts = False, []

    def _climbs_too_slowly(self, rate: float) -> Iterator[Finding]:
        length, stairs = self._updates - self._changed_at, self._stairs
        self._is_stairs &= not stairs or (length >= SHORTEST_EPOCH and rate > stairs[-1])
        stairs += [rate] * self._is_stairs
        if not self._is_stairs or len(stairs) < 3:
            return
        self._is_stairs = False
        peak = max(
            float(group.get("max_lr") or group.get("initial_lr") or 0) for group in self._objective.parameter_groups
        )
        if (epochs := epochs_to_reach(peak, *stairs)) > LONGEST_WARM_UP:
            message = (
                f"The learning rate rises only once in {length} updates. It is {rate:.3g}, and its warm-up would take "
                f"about {epochs:.0f} such rises. A schedule that counts steps seems to be stepped once an epoch; call "
                "scheduler.step() after each update."
            )
            yield Finding("schedule too slow", message)

    def _scheduler_counts(self) -> list[int]:
        schedulers = (getattr(own, "scheduler", own) for own in self._objective.schedulers)
        by_update = (own for own in schedulers if not isinstance(own, torch.optim.lr_scheduler.ReduceLROnPlateau))
        return [getattr(own, "last_epoch", 0) for own in by_update]

    def _is_stepped_twice(self) -> Iterator[Finding]:
        moved = any(now > before for now, before in zip(self._scheduler_counts(), self._counts))
        self._stepped_twice = (self._stepped_twice + 1) * moved
        if self._stepped_twice == LASTING:
            message = (
                "The guard steps the scheduler after each update, and your loop steps it too, so the schedule runs "
                "too fast. Remove scheduler.step() from the loop."
            )
            yield Finding("schedule too fast", message)


def epochs_to_reach(peak: float, first: float, second: float, third: float) -> float:
    """The rises that a warm-up takes in all. One that curves goes on as a parabola, or by a constant factor."""
    if peak <= third:
        return 2.0
    curve = max(0.0, (third - 2 * second + first) / 2)
    slope, distance = second - first - curve, peak - first
    as_a_parabola = 2 * distance / (slope + math.sqrt(slope * slope + 4 * curve * distance))
    if first > 0 and math.isclose(third / second, second / first, rel_tol=1e-9) and second > 1.01 * first:
        return min(as_a_parabola, math.log(peak / first) / math.log(second / first))
    return as_a_parabola
