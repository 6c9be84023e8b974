"""The user's DDP wrappers. Once a guard reduces the gradients, they only call their modules."""

from __future__ import annotations

import logging
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from resilient.guard.collectives.listening import Listening
from resilient.packing import tensors_in

log = logging.getLogger("resilient")


def take_over(ddp: DistributedDataParallel) -> None:
    """It keeps no buckets, and calls no collective."""
    if ddp.reducer is not None:
        ddp._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None
    device = torch.device(ddp.device_type, ddp.device_ids[0]) if ddp.device_ids else None
    vars(ddp).update(_pre_forward=partial(_move_inputs, device), _post_forward=_watch_for_backward)


@torch._disable_dynamo
def _move_inputs(device: torch.device | None, /, *inputs: Any, **options: Any) -> tuple[Any, Any]:
    if device is None or not (inputs or options):
        return inputs, options
    moved, moved_options = _to_kwargs(inputs, options, device, False)
    return moved[0], moved_options[0]


@torch._disable_dynamo
def _watch_for_backward(output: Any) -> Any:
    if Listening.present is None and torch.is_grad_enabled():
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(lambda _: _warn_once())
    return output


@cache
def _warn_once() -> None:
    log.warning(
        "A backward has run through the model outside guard.step. Only the guard averages gradients over the ranks, "
        "so do not update the weights with these."
    )
