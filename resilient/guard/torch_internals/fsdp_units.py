"""All that the guard knows of FSDP2's insides. A unit is a group of parameters that are gathered together."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from resilient.guard.diagnosis.own_gradients import OwnGradients, some_entries_of
from resilient.guard.parallel.collectives.calls import Call
from resilient.guard.parallel.collectives.lockstep import ShardRequest
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import is_sharded
from resilient.guard.state.weights import Weights, squared_norm
from resilient.guard.step.precision import DTYPES
from resilient.guard.torch_internals import patches
from resilient.guard.torch_internals.names import (
    TORCH,
    private,
    without_dispatch_modes,
)

FULLY_SHARD = "torch.distributed.fsdp._fully_shard"
_module_state_mapping = private("torch.distributed._composable_state._module_state_mapping")
_fsdp_param_group = private(f"{FULLY_SHARD}._fsdp_param_group")
foreach_reduce = private(f"{FULLY_SHARD}._fsdp_collectives.foreach_reduce")
FSDPParamGroup = private(f"{FULLY_SHARD}._fsdp_param_group.FSDPParamGroup")
DDPMeshInfo = private(f"{FULLY_SHARD}._fsdp_common.DDPMeshInfo")
FSDPMeshInfo = private(f"{FULLY_SHARD}._fsdp_common.FSDPMeshInfo")
INTERCEPTED = ("foreach_all_gather", "foreach_reduce")
GROUPS = ("_all_gather_process_group", "_reduce_scatter_process_group", "_all_reduce_process_group")
TORCH.require(_fsdp_param_group, "_fsdp_param_group", INTERCEPTED)
TORCH.require(FSDPParamGroup, "FSDPParamGroup", ["_init_mp_dtypes", "post_backward", *GROUPS])
TORCH.require(private(f"{FULLY_SHARD}._fsdp_state.FSDPState"), "FSDPState", ["_reset_iter_state"])
BEFORE_2_15 = torch.__version__ < (2, 15)  # type: ignore[operator]
UNREDUCED = (  # where a parameter or a unit keeps gradients under `no_sync`; no release has all of these
    "_unsharded_param",
    "all_gather_outputs",
    "unsharded_accumulated_grad",
    "_partial_reduce_output",
    "_partial_reduce_output_layout",
    "_post_backward_pending",
)
HALF = (torch.float16, torch.bfloat16)


class UnshardedGradients(OwnGradients):
    """Owns what a trial keeps of this rank's whole gradients, which FSDP frees unit by unit."""

    def __init__(self, weights: Weights, units: list[Any]) -> None:
        super().__init__(weights)
        self._units = {id(own.sharded_param): own for unit in units for own in unit.fsdp_params}
        self.clear()

    def clear(self) -> None:
        super().clear()
        self._square = 0.0
        self._entries: dict[int, torch.Tensor] = {}
        self._spoilt: list[torch.Tensor] = []

    def take(self, parameters: list[Any], gradients: list[torch.Tensor]) -> None:
        trained = set(map(id, self.trained.values()))
        for own, gradient in zip(parameters, gradients):
            if (key := id(own.sharded_param)) in trained:
                square = squared_norm(gradient.flatten())
                self._square += float(square)
                self._entries[key] = self._entries.get(key, 0) + some_entries_of(own.sharded_param, gradient)
                if not self._spoilt and not square.isfinite():
                    self._spoilt.append(gradient)

    def _of_the_rest(self) -> list[torch.Tensor]:
        return [p.grad for p in self.trained.values() if p.grad is not None and not is_sharded(p)]

    def suspects(self) -> list[torch.Tensor]:
        return self._spoilt + self._of_the_rest()

    def norm(self, loss_scale: float) -> float:
        square = self._square + sum(float(squared_norm(gradient.flatten())) for gradient in self._of_the_rest())
        return square**0.5 / loss_scale

    def _entries_of(self, parameter: nn.Parameter) -> torch.Tensor:
        if not is_sharded(parameter):
            return super()._entries_of(parameter)
        return self._entries.get(id(parameter), some_entries_of(parameter, None))

    def in_forward(self, parameter: nn.Parameter) -> torch.Tensor:
        return getattr(self._units.get(id(parameter)), "_unsharded_param", parameter)


class Units:
    """A `ShardServer`. Owns the request that FSDP is making, and the sizes of this rank's gradients in the window."""

    present: Units | None = None

    def __init__(self, weights: Weights, ranks: Ranks, asked: str) -> None:
        """`asked` is the run's own precision, in which the user's policies hold. Collective."""
        self._weights, self._ranks, self._asked, self._precision = weights, ranks, asked, asked
        own = _states_of(weights.models.named_modules().values())
        self._states = own + _other_states(own, ranks)
        self._units = [unit for state in self._states for unit in state._fsdp_param_groups]
        self._places = {id(p): (u, n) for u, unit in enumerate(self._units) for n, p in enumerate(unit.fsdp_params)}
        self._policies = {state: state._mp_policy for state in own if state._mp_policy.param_dtype in HALF}
        self._own_units = [unit for state in own for unit in state._fsdp_param_groups]
        self._parameter_policies = {id(p): p.mp_policy for unit in self._own_units for p in unit.fsdp_params}
        self.own = UnshardedGradients(weights, self._own_units)
        self.replica_group = _replica_group(self._own_units[0])
        self.request: ShardRequest | None = None
        self.squares: list[torch.Tensor] = []  # of each unit's gradient, before other ranks' values mix in
        self._calls = 0  # of the present request
        self._in_a_trial = self._may_defer = False
        self._deferred = False  # whole gradients are waiting for a later backward to reduce them
        for unit in self._own_units:
            unit.lazy_init()  # pads the shards, if the model was made on the meta device
            TORCH.require(unit, "FSDPParamGroup", ["_reduce_dtype", "_partial_reduce_output"])
            TORCH.require(unit.fsdp_params[0], "FSDPParam", ["_orig_size", "_sharded_param_data"])
        patches.hold(ranks, _intercept)

    def begin(self, precision: str) -> None:
        """A window or a trial. A wider precision replaces that of the user's policy."""
        self.squares = []
        if self._deferred:  # a rollback has abandoned their window
            self.reset()
        if precision == self._precision:
            return
        self._precision = precision
        self._weights.reshard()
        for state, policy in self._policies.items():
            state._mp_policy = self._in_this_precision(policy)
            for unit in state._fsdp_param_groups:
                unit.mp_policy = state._mp_policy  # from torch 2.15, each parameter's own policy counts instead
                for parameter in unit.fsdp_params:
                    parameter.mp_policy = self._in_this_precision(self._parameter_policies[id(parameter)])
                    _forget_whole(parameter)
                unit._init_mp_dtypes()

    def _in_this_precision(self, policy: Any) -> Any:
        if self._precision == self._asked:
            return policy
        halves = [key for key in ("param_dtype", "reduce_dtype", "output_dtype") if getattr(policy, key) in HALF]
        return replace(policy, **dict.fromkeys(halves, DTYPES[self._precision]))

    @contextmanager
    def listening(self, in_a_trial: bool = False, may_defer: bool = False) -> Iterator[None]:
        """Without `may_defer` a backward is reduced even under `no_sync`, where each rank holds whole gradients."""
        Units.present, self._in_a_trial, self._may_defer = self, in_a_trial, may_defer
        self._deferred &= may_defer
        try:
            yield
        finally:
            Units.present = None

    def post_backward(self, real: Callable[..., None], unit: Any, *arguments: Any) -> None:
        """In place of a unit's own. Only here is `no_sync` known for sure, since the loss itself may switch it."""
        flags = unit.reduce_grads, unit.all_reduce_grads
        if not all(flags) and unit in self._own_units:
            self._deferred = self._may_defer
            if not self._may_defer:
                unit.reduce_grads = unit.all_reduce_grads = True
        try:
            real(unit, *arguments)
        finally:
            unit.reduce_grads, unit.all_reduce_grads = flags

    @contextmanager
    def window_set_aside(self) -> Iterator[None]:
        """For trials between two micro-batches. What the window has not reduced yet is there again afterwards."""
        deferred, squares = self._deferred, self.squares
        units = self._own_units if deferred else []
        parameters = [parameter for unit in units for parameter in unit.fsdp_params]
        self._weights.reshard()
        kept = [(own, _unreduced(own)) for own in (*units, *parameters)]
        for parameter in parameters:
            _forget_whole(parameter)
        self.reset()
        yield
        self._deferred, self.squares = deferred, squares
        for own, attributes in kept:
            vars(own).update(attributes)

    def make(self, real: Callable[..., Any], parameters: list[Any], *arguments: Any, **options: Any) -> Any:
        """In place of FSDP's `foreach_all_gather` or `foreach_reduce`."""
        if (place := self._places.get(id(parameters[0]))) is None:
            return real(parameters, *arguments, **options)
        gathers = real is not foreach_reduce
        types = [p.param_dtype or p.orig_dtype for p in parameters] if gathers else [g.dtype for g in arguments[0]]
        numbers = (self._places[id(parameter)][1] for parameter in parameters)
        self.request, self._calls = ShardRequest(gathers, place[0], tuple(zip(numbers, types))), 0
        try:
            with without_dispatch_modes() if self._in_a_trial else nullcontext():
                if self._in_a_trial and not gathers:
                    self.own.take(parameters, arguments[0])
                with self._ranks.pace.blocked():
                    return real(parameters, *arguments, **options)
        finally:
            self.request = None

    def is_first_call(self, call: Call) -> bool:
        self._calls += 1
        if self._calls == 1 and self.request and not self.request.gathers:
            self.squares.append(squared_norm(call.inputs()[0]))
        return self._calls == 1

    @torch.no_grad()
    def serve(self, request: ShardRequest) -> None:
        """Send this rank's shards of the weights, or add zeros to the gradients and keep its shard of their mean."""
        unit = self._units[request.unit]
        parameters = [(unit.fsdp_params[number], dtype) for number, dtype in request.parameters]
        if request.gathers:
            shards = [own._sharded_param_data.to(unit.device, dtype) for own, dtype in parameters]
            mixed = len({shard.dtype for shard in shards}) > 1
            flat = torch.cat([shard.view(torch.uint8) for shard in shards] if mixed else shards)
            group = unit._all_gather_process_group
            dist.all_gather_single(flat.new_empty(group.size() * len(flat)), flat, group)
            return
        _synchronize(unit)  # FSDP's own streams may still be adding to the same gradients
        zeros = [torch.zeros(own._orig_size, dtype=dtype, device=unit.device) for own, dtype in parameters]
        _reduce(unit, [own for own, _ in parameters], zeros)
        _synchronize(unit)

    def reset(self) -> None:
        """Back to shards alone. FSDP would add a gradient left on a whole parameter to the next update."""
        self._deferred = False
        parameters = [parameter for unit in self._units for parameter in unit.fsdp_params]
        reduced = [parameter.sharded_param.grad for parameter in parameters]  # from torch 2.15, the reset drops them
        for state in self._states:
            if state._is_root:
                state._reset_iter_state()
        for parameter, gradient in zip(parameters, reduced):
            if parameter.sharded_param.grad is not gradient:
                parameter.sharded_param.grad = gradient
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            if BEFORE_2_15:
                parameter.unsharded_accumulated_grad = None


def _reduce(unit: Any, parameters: list[Any], gradients: list[torch.Tensor]) -> None:
    """As the unit does after its backward, but on the present stream."""
    if BEFORE_2_15:
        by_release = {"orig_dtype": unit._orig_dtype, "reduce_dtype": unit._reduce_dtype}
    else:
        by_release = {"reduce_dtype": unit._get_reduce_dtype(parameters, gradients)}
        by_release["prepare_reduce_scatter_inputs"] = unit._prepare_reduce_scatter_inputs
        if hasattr(unit, "_all_reduce_comm"):  # from 2.16
            by_release["all_reduce_comm"] = unit._all_reduce_comm
    stream = unit.device_handle.current_stream()
    foreach_reduce(
        parameters,
        gradients,
        reduce_scatter_group=unit._reduce_scatter_process_group if isinstance(unit.mesh_info, FSDPMeshInfo) else None,
        reduce_scatter_stream=stream,
        reduce_scatter_comm=unit._reduce_scatter_comm,
        device=unit.device,
        gradient_divide_factor=unit.gradient_divide_factor,
        all_reduce_group=_replica_group(unit),
        all_reduce_stream=stream,
        all_reduce_grads=True,
        partial_reduce_output=None,
        all_reduce_hook=unit._all_reduce_hook,
        force_sum_reduction_for_comms=unit.force_sum_reduction_for_comms,
        **by_release,
    )


def _forget_whole(parameter: Any) -> None:
    """The next forward gathers it into a new tensor."""
    parameter.all_gather_outputs = []
    vars(parameter).pop("_unsharded_param", None)


def _unreduced(owner: Any) -> dict[str, Any]:
    """Of a unit or a parameter. A reset empties some containers in place."""
    found = {name: vars(owner)[name] for name in UNREDUCED if name in vars(owner)}
    return {name: own.copy() if isinstance(own, dict) else own for name, own in found.items()}


def _states_of(modules: Any) -> list[Any]:
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules if isinstance(module, FSDPModule)))


def _other_states(own: list[Any], ranks: Ranks) -> list[Any]:
    """The loss may run a sharded model that the guard was not given, such as a reference. Collective."""
    for _ in range(2):
        others = [state for state in _states_of(list(_module_state_mapping)) if state not in own]
        shapes = [[p._orig_size for unit in state._fsdp_param_groups for p in unit.fsdp_params] for state in others]
        if all(theirs == shapes for theirs in ranks.gather(shapes)):
            return others
        others.clear()
        gc.collect()  # some ranks have freed an old model, and some not yet
    return []


def _replica_group(unit: Any) -> Any:
    return unit._all_reduce_process_group if isinstance(unit.mesh_info, DDPMeshInfo) else None


def _synchronize(unit: Any) -> None:
    if unit.device.type != "cpu":
        unit.device_handle.synchronize()


def _intercept(patch: patches.Patch) -> None:
    for name in INTERCEPTED:
        patch.wrap(_fsdp_param_group, name, partial(_intercepted, Units.make))
    patch.wrap(FSDPParamGroup, "post_backward", partial(_intercepted, Units.post_backward))


def _intercepted(method: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    def function(*arguments: Any, **options: Any) -> Any:
        return method(Units.present, real, *arguments, **options) if Units.present else real(*arguments, **options)

    return function
