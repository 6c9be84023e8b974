"""A loop in plain PyTorch. Accelerate's and Fabric's are variations of it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resilient.errors import InputError
from resilient.guard.engine import Engine
from resilient.guard.environment import Environment
from resilient.guard.parallel.shards import is_sharded
from resilient.guard.report import Report
from resilient.guard.step.batches import Batch
from resilient.integrations.arguments import leaves


class Loop:
    """What `Guard` asks of the framework around it. `model`, `optimizer` and `state` are as the engine takes them."""

    def __init__(
        self, environment: Environment, model: Any, optimizer: Any, state: Mapping[str, Any] | None, accumulation: int
    ) -> None:
        self.environment, self.model, self.optimizer, self.state = environment, model, optimizer, state
        self._accumulation, self._device_type = accumulation, environment.device.type

    def step(self, engine: Engine, loss: Any, batch: Batch) -> Report:
        """Train on one micro-batch, which may be the last of its window."""
        self._refuse_an_autocast()
        return engine.step(loss, batch, engine.pending + 1 >= self._accumulation, self._accumulation)

    def window_ends_early(self) -> None:
        """The next batch opens a new one."""

    def state_loaded(self) -> None:
        """The guard's, which holds no window."""

    def check_device(self) -> None:
        """Before the first step."""
        if (device := device_of(self.model)) != self.environment.device:
            raise InputError(
                f"the model has moved from {self.environment.device} to {device}; move it before you make the guard"
            )

    def training(self) -> AbstractContextManager[None]:
        """Wraps whatever else may run forward and backward."""
        self._refuse_an_autocast()
        return nullcontext()

    def _refuse_an_autocast(self) -> None:
        if torch.is_autocast_enabled(self._device_type):
            raise InputError(
                "the guard was called inside an autocast, which would also cover backward and the update; "
                'open it inside your loss function, or give the guard precision="bf16" or "fp16"'
            )

    def log(self, report: Report, interventions: Mapping[Any, int]) -> None:
        """Of a window that has closed."""


def environment_of(model: Any) -> Environment:
    return Environment(device_of(model), dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1)


def device_of(model: Any) -> torch.device:
    """Where it computes. Some of its weights may wait in host memory."""
    parameters = [p for own in leaves(model) if isinstance(own, nn.Module) for p in own.parameters()]
    devices = [_computes_on(p) for p in sorted(parameters, key=lambda p: not p.requires_grad)]
    if devices and all(device.type == "meta" for device in devices):
        raise InputError("the model is still on the meta device; initialise its weights before you make the guard")
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _computes_on(parameter: Any) -> torch.device:
    if not is_sharded(parameter) or (kind := parameter.device_mesh.device_type) == parameter.device.type:
        return parameter.device
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())
