"""Builds an engine around a model and its optimizers, for all three ways in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from resilient.common.ownership import GUARD_NAMES, check_folder
from resilient.common.schema import parse
from resilient.errors import InputError
from resilient.guard.compatibility import fsdp_states, leave_to_watch, refuse_unsupported, unwrap_model
from resilient.guard.diagnosis.origin.cures import dtype_name
from resilient.guard.engine import Engine
from resilient.guard.environment import Environment
from resilient.guard.insight.inspector import Outside
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.ddp import DataParallel
from resilient.guard.parallel.distributed import Distributed
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.single import Single
from resilient.guard.parallel.strategy import Strategy
from resilient.guard.state.ema import Ema, check_decay
from resilient.guard.state.models import Models
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState
from resilient.guard.state.trust import Trust
from resilient.guard.state.weights import Weights
from resilient.guard.step.clipping import DEFAULT_CLIP, make_clip
from resilient.guard.step.precision import DTYPES, BakedAutocast, LossScale, Precision, has_bf16, resolve
from resilient.guard.step.recurrent import widen_recurrent_layers
from resilient.guard.torch_internals.compiler import CompiledCalls
from resilient.guard.torch_internals.ddp_wrappers import take_over
from resilient.guard.torch_internals.names import gathered_dtype


def build_engine(
    environment: Environment,
    model: Any,
    optimizer: Any,
    *,
    scheduler: Any = None,
    precision: str | None,
    clip: str | Mapping[str, Any],
    ema_decay: float | None,
    loss_scale: Mapping[str, Any] | None,
    recovery: Mapping[str, Any] | None,
    folder: Path | None,
    state: Mapping[str, Any] | None,
    wrap_strategy: Callable[[Strategy], Strategy] = lambda strategy: strategy,
) -> Engine:
    """The arguments are those of `Guard`, with torch's own optimizers. Collective."""
    given = list(model.values()) if isinstance(model, Mapping) else [model]
    optimizers = _by_loss(optimizer)
    refuse_unsupported(given, [own for listed in optimizers.values() for own in listed], environment.world_size)
    check_decay(ema_decay)
    options = parse(RecoveryOptions, recovery, "recovery.")
    objectives = _objectives(optimizers, scheduler, clip, options.spike_tolerance)
    modules = [unwrap_model(own)[0] for own in given]
    wrappers = [ddp for own in given if (ddp := unwrap_model(own)[1])]
    sharded = bool(fsdp_states(modules))
    group = wrappers[0].process_group if wrappers else None
    ranks = Ranks(environment.device, alone=not (wrappers or sharded), group=group)
    folder = _open_folder(folder, ranks)
    for own in state.values() if isinstance(state, Mapping) else ():
        if isinstance(own, nn.Module) and (ddp := unwrap_model(own)[1]):
            take_over(ddp)  # or it would broadcast its buffers in each forward
    models = Models(dict(zip(model, modules)) if isinstance(model, Mapping) else modules[0], _others(state))
    weights = Weights(models, objectives)
    bf16 = all(ranks.gather(options.allow_bf16 and has_bf16(environment.device)))  # the GPUs may differ
    chosen, scale = _precision(environment, modules, precision, bf16), _loss_scale(environment, loss_scale or {})
    train_state = TrainState(weights, objectives, Ema(weights, ema_decay), chosen, scale, Trust(options.trust_steps))
    model = model if environment.wrapped_model is None else environment.wrapped_model
    strategy: Strategy
    if sharded:
        from resilient.guard.parallel.fsdp import FullyShardedDataParallel

        strategy = FullyShardedDataParallel(model, train_state, ranks, environment.keeps_no_sync)
    else:
        strategy = DataParallel(model, wrappers, train_state, ranks) if wrappers else Single(model, train_state, ranks)
    if isinstance(strategy, Distributed):
        strategy.has_idle_ranks = environment.has_idle_ranks
    outside = Outside(CompiledCalls())
    return Engine(train_state, wrap_strategy(strategy), options, folder, environment.supervised, outside)


def _open_folder(folder: Path | None, ranks: Ranks) -> Path | None:
    """The first rank's, since often only the main process is given one. If it cannot be used, every rank raises."""
    error: Exception | None = None
    if folder and ranks.first:
        try:
            check_folder(folder, GUARD_NAMES)
            folder.mkdir(parents=True, exist_ok=True)
        except (InputError, OSError) as refusal:
            error = refusal
    folder, error = ranks.share((folder, error))
    if error:
        raise error
    return folder


def _by_loss(given: Any) -> dict[str | None, list[Any]]:
    """Optimizers or schedulers, by the name of their loss. A run's only loss has none."""
    named = given if isinstance(given, Mapping) else {None: given}
    listed = {name: own if isinstance(own, (list, tuple)) else [own] for name, own in named.items()}
    return {name: [item for item in own if item is not None] for name, own in listed.items()}


def _objectives(
    optimizers: dict[str | None, list[Any]], scheduler: Any, clip: str | Mapping[str, Any], tolerance: float | None
) -> list[Objective]:
    if not optimizers or not all(optimizers.values()):
        raise InputError("each loss needs an optimizer")
    schedulers = {name: own for name, own in _by_loss(scheduler).items() if own}
    if schedulers.keys() - optimizers.keys():
        shape = "one, or a list" if None in optimizers else f"a dict with the names {', '.join(map(str, optimizers))}"
        raise InputError(f"give the schedulers as the optimizers are given: {shape}")
    by_name = isinstance(clip, Mapping) and clip and clip.keys() <= optimizers.keys()
    clips: Mapping[Any, Any] = clip if by_name and isinstance(clip, Mapping) else dict.fromkeys(optimizers, clip)
    return [
        Objective(
            name,
            own,
            schedulers.get(name, []),
            make_clip(clips.get(name, DEFAULT_CLIP)),
            tolerance,
            len(optimizers) > 1,
        )
        for name, own in optimizers.items()
    ]


def _others(state: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(state or {}, Mapping):
        raise InputError(f'state must be a dict by name, such as {{"teacher": teacher}}, not a {type(state).__name__}')
    for name, own in (state or {}).items():
        if not (hasattr(own, "state_dict") and hasattr(own, "load_state_dict")):
            raise InputError(
                f"state[{name!r}] needs state_dict() and load_state_dict(); a {type(own).__name__} has not"
            )
    return {name: unwrap_model(own)[0] if isinstance(own, nn.Module) else own for name, own in (state or {}).items()}


def _loss_scale(environment: Environment, given: Mapping[str, Any]) -> LossScale:
    if scaler := environment.scaler:
        given = {"initial": scaler.get_scale(), "growth_steps": scaler.get_growth_interval(), **given}
    return parse(LossScale, given, "loss_scale.")


def _precision(environment: Environment, modules: list[nn.Module], name: str | None, bf16: bool) -> Precision:
    device_type = environment.device.type
    policies = map(gathered_dtype, fsdp_states(modules))
    gathered_in = next((dtype_name(dtype) for dtype in policies if dtype in (torch.float16, torch.bfloat16)), None)
    baked = None
    if name is not None:
        name = resolve(name, device_type, bf16)
    elif environment.mixed_precision == "fp8":
        leave_to_watch("the scaling state of fp8 is not rewound")
    elif gathered_in:  # FSDP's policy casts the weights and the inputs, with no autocast
        name, baked = gathered_in, BakedAutocast(gathered_in, lambda _: nullcontext())
    else:
        name = environment.mixed_precision
    baked = environment.baked_autocast or baked
    stored = {dtype_name(p.dtype) for module in modules for p in module.parameters() if p.is_floating_point()}
    in_the_weights = name == "fp32" and stored in ({"fp16"}, {"bf16"})
    if in_the_weights:
        name, baked = stored.pop(), None
    widen_recurrence = partial(widen_recurrent_layers, nn.ModuleList(modules), device_type, DTYPES[name])
    return Precision(name, device_type, bf16, baked, in_the_weights, widen_recurrence)
