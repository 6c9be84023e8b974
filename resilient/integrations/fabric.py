"""All that the guard needs to know about Lightning Fabric. Every use of a private name of Fabric's is in this file.

Fabric comes as `lightning.fabric` and as `lightning_fabric`, so it is reached through the objects that it has made.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from resilient.common.private_names import Library
from resilient.errors import InputError
from resilient.guard.compatibility import refuse, unwrap_model
from resilient.guard.engine import Engine
from resilient.guard.report import Report
from resilient.guard.step.batches import Batch
from resilient.guard.step.precision import BakedAutocast
from resilient.integrations.arguments import is_a, leaves, mapped
from resilient.integrations.plain import Loop, environment_of

FABRIC = Library("this version of Fabric", "2.6")
MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}


def is_set_up(given: Any) -> bool:
    """Whether any of it has come from `fabric.setup()`."""
    return any(_wrapper_in(own) is not None or is_a(own, "_FabricOptimizer") for own in leaves(given))


class FabricLoop(Loop):
    """The loss gets Fabric's modules, with their casts. The engine gets what is inside them."""

    def __init__(self, model: Any, optimizer: Any, state: Mapping[str, Any] | None, accumulation: int) -> None:
        wrapper: Any = next((own for own in map(_wrapper_in, leaves(model)) if own is not None), None)
        if wrapper is None:
            raise InputError(
                "the optimizer is Fabric's, and the model is not; pass the one that fabric.setup() returned"
            )
        self._wrappers: Any = sys.modules[type(wrapper).__module__]
        FABRIC.require(wrapper, "_FabricModule", ["_forward_module", "_strategy.precision"])
        FABRIC.require(self._wrappers, "wrappers", ["_in_fabric_backward"])
        if wrapper._strategy.root_device.type == "xla":
            refuse("XLA runs its own backward and update")
        inner, plugin = mapped(_inner_module, model), wrapper._strategy.precision
        mixed = MIXED.get(plugin.precision)
        environment = replace(
            environment_of(inner),
            mixed_precision="fp8" if is_a(plugin, "TransformerEnginePrecision") else mixed or "fp32",
            baked_autocast=BakedAutocast(mixed, partial(_with_another_autocast, plugin)) if mixed else None,
            scaler=getattr(plugin, "scaler", None),
            wrapped_model=model,
        )
        if isinstance(state, Mapping):
            state = {name: _inner_module(own) for name, own in state.items()}
        super().__init__(environment, inner, mapped(_inner_optimizer, optimizer), state, accumulation)

    def step(self, engine: Engine, loss: Any, batch: Batch) -> Report:
        with self.training():
            return super().step(engine, loss, batch)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Fabric refuses any backward but its own, for the sake of a scaler whose work the guard does."""
        with super().training():
            before, self._wrappers._in_fabric_backward = self._wrappers._in_fabric_backward, True
            try:
                yield
            finally:
                self._wrappers._in_fabric_backward = before


def _wrapper_in(model: Any) -> Any:
    """It may have been compiled."""
    module = unwrap_model(model)[0] if isinstance(model, nn.Module) else None
    return module if is_a(module, "_FabricModule") else None


def _inner_module(model: Any) -> Any:
    return model if (wrapper := _wrapper_in(model)) is None else wrapper._forward_module


def _inner_optimizer(wrapper: Any) -> Any:
    """The wrapper's step would go through Fabric's scaler, so the rest of what it does is hung on the inner one."""
    if not is_a(wrapper, "_FabricOptimizer"):
        return wrapper
    FABRIC.require(wrapper, "_FabricOptimizer", ["_callbacks", "_strategy"])

    def after_step(optimizer: Any, *_: Any) -> None:
        wrapper._opt_called = True  # or a scheduler that was made on the wrapper warns of the order of the steps
        for callback in wrapper._callbacks:
            if hook := getattr(callback, "on_after_optimizer_step", None):
                hook(strategy=wrapper._strategy, optimizer=optimizer)

    if earlier := vars(wrapper).get("_resilient_hook"):
        earlier.remove()
    wrapper._resilient_hook = wrapper.optimizer.register_step_post_hook(after_step)
    return wrapper.optimizer


@contextmanager
def _with_another_autocast(plugin: Any, autocast: Any) -> Iterator[None]:
    """Fabric's forward also narrows its inputs, which may be what overflowed."""
    before = dict(vars(plugin))
    vars(plugin).update(forward_context=autocast, convert_input=lambda data: data)
    try:
        yield
    finally:
        vars(plugin).clear()
        vars(plugin).update(before)
