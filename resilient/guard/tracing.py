"""Watches every module through one forward and backward, to find the first that goes non-finite."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from resilient.packing import tensors_in


@dataclass
class Range:
    """The finite extremes of some tensors, and counts of the rest."""

    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0

    def add(self, value: Any) -> None:
        for tensor in tensors_in(value):
            if not tensor.is_floating_point() or not tensor.numel():
                continue
            values = tensor.detach().to_dense()
            low, high = map(float, values.aminmax())
            if not math.isfinite(low + high):
                self.nan += int(values.isnan().sum())
                self.positive_inf += int(values.isposinf().sum())
                self.negative_inf += int(values.isneginf().sum())
                values = values[values.isfinite()]
                low, high = map(float, values.aminmax()) if values.numel() else (math.inf, -math.inf)
            self.low, self.high = min(self.low, low), max(self.high, high)

    @property
    def finite(self) -> bool:
        return not (self.nan or self.positive_inf or self.negative_inf)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high, 0.0)


@dataclass(eq=False)
class Call:
    name: str
    module: nn.Module
    parent: Call | None
    inputs: Range = field(default_factory=Range)
    outputs: Range = field(default_factory=Range)
    output_gradient: Range = field(default_factory=Range)
    input_gradient: Range = field(default_factory=Range)
    weight_gradient: Range = field(default_factory=Range)


class Trace:
    """`calls` is in the order of finishing, so a module comes before the one that holds it."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self.calls: list[Call] = []
        self._names = dict(names)
        self._open: list[Call] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The hooks are global, so they also see a frozen model that the loss function keeps to itself."""
        enter: Any = self._enter
        hooks = [register_module_forward_pre_hook(enter), register_module_forward_hook(self._leave)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        for call in self.calls:
            call.weight_gradient.add([p.grad for p in call.module.parameters(recurse=False)])

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if id(module) not in self._names:
            if any(self._names.get(id(inner)) == "" for inner in module.modules()):
                self._names[id(module)] = ""  # a wrapper, such as DDP
            else:
                self._names = {id(m): n for n, m in module.named_modules(prefix=type(module).__name__)} | self._names
        call = Call(self._names[id(module)], module, self._open[-1] if self._open else None)
        call.inputs.add(arguments)
        self._open.append(call)
        # A view gives this module a gradient of its own, apart from what other users of the tensor send back.
        views = {id(a): a.view_as(a) for a in arguments if _differentiable(a)}
        for view in views.values():
            view.register_hook(call.input_gradient.add)
        return tuple(views.get(id(argument), argument) for argument in arguments)

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        while (call := self._open.pop()).module is not module:
            pass  # that call raised, and its caller went on
        call.outputs.add(output)
        for tensor in tensors_in(output):
            if _differentiable(tensor):
                tensor.register_hook(call.output_gradient.add)
        self.calls.append(call)

    def culprit(self, healthy: Trace | None = None) -> tuple[str, str] | None:
        """(module, "input", "forward" or "backward"). What is non-finite in a healthy pass too is only a mask."""
        usual = [] if healthy is None else healthy.calls
        usual_outputs = {call.name for call in usual if not call.outputs.finite}
        usual_inputs = {call.name for call in usual if not call.inputs.finite}
        for call in self.calls:
            mask = healthy is None and not (call.outputs.nan or call.outputs.positive_inf)
            if call.name and not (call.outputs.finite or mask or call.name in usual_outputs):
                parent = call.parent
                handed_down = not call.inputs.finite and call.name not in usual_inputs
                made_by_parent = handed_down and parent and parent.name and parent.inputs.finite
                if parent and made_by_parent:
                    return parent.name, "forward"
                return call.name, "input" if handed_down and healthy else "forward"
        sources = [
            call
            for call in self.calls
            if call.name
            and call.output_gradient.finite
            and not (call.input_gradient.finite and call.weight_gradient.finite)
        ]
        innermost = [call for call in sources if not any(other.name.startswith(f"{call.name}.") for other in sources)]
        return (innermost[-1].name, "backward") if innermost else None

    def largest(self, name: str) -> float:
        inside = [call for call in self.calls if f"{call.name}.".startswith(f"{name}.")]
        return max((call.outputs.largest for call in inside), default=0.0)


def _differentiable(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.requires_grad
        and value.layout == torch.strided
        and not value.is_nested
    )
