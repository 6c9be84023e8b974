"""Private names of torch that have no public equal, under names of our own. They are checked on import."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from resilient.common.private_names import Library

TORCH = Library(f"torch {torch.__version__}", tested="2.11, 2.13 and 2.16")
private = TORCH.find

# Tensors. The getters run in each step, where a function of Python's would cost more than they do.

TORCH.require(torch.Tensor, "Tensor", ["_version", "_base"])
TORCH.require(torch.UntypedStorage, "UntypedStorage", ["_cdata"])
tensor_version: Callable[[torch.Tensor], int] = attrgetter("_version")  # it rises with each change in place
base_of_view: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
foreach_norm = private("torch._foreach_norm")
foreach_mul = private("torch._foreach_mul")
foreach_mul_ = private("torch._foreach_mul_")
foreach_lerp_ = private("torch._foreach_lerp_")
foreach_copy_ = private("torch._foreach_copy_")
set_grad_enabled = private("torch._C._set_grad_enabled")
LOCAL_TENSOR = "_local_tensor"  # of a DTensor; `to_local` is slow, and gives a new tensor each time
SCALER_CLEAN_STEPS = "_growth_tracker"  # in the state of a GradScaler
TORCH.require(torch.amp.GradScaler, "GradScaler", ["_found_inf_per_device"])


_run_backward, _USUAL_BACKWARD = private("torch.autograd.graph._engine_run_backward"), torch.Tensor.backward


def backward_of_a_scalar(loss: torch.Tensor) -> None:
    """As `loss.backward()`, without its 40 µs of checks on arguments, unless somebody wants to see that call."""
    if torch.overrides.has_torch_function_unary(loss) or torch.Tensor.backward is not _USUAL_BACKWARD:
        loss.backward()
    else:
        _run_backward((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def make_scaler_back_off(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    """In its next `update`, as after an overflow."""
    for found in scaler._found_inf_per_device(optimizer).values():
        found.fill_(1)


# Modules

MODULE_REGISTRIES = ("_modules", "_parameters")
COMPILED_MODULE = "_orig_mod"  # the child of the wrapper that torch.compile makes
TORCH.require(nn.Module(), "Module", [*MODULE_REGISTRIES, "_buffers", "_forward_hooks", "_forward_pre_hooks"])
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")  # the module's own, to read or to change
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
BatchNorm = private("torch.nn.modules.batchnorm._BatchNorm")
NormBase = private("torch.nn.modules.batchnorm._NormBase")  # all layers that can keep running statistics


def has_parameters(module: nn.Module) -> bool:
    """Of its own."""
    return any(own is not None for own in module._parameters.values())


def wrap_parameters(module: nn.Module, wrap: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    vars(module)["_parameters"] = wrap(module._parameters)


# Dispatch and autograd

TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")
without_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes")
tree_leaves = private("torch.utils._pytree.tree_leaves")
tree_map_only = private("torch.utils._pytree.tree_map_only")
HigherOrderOperator = private("torch._ops.HigherOrderOperator")
dispatch_modes = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
fake_mode = partial(private("torch._C._get_dispatch_mode"), private("torch._C._TorchDispatchModeKey.FAKE"))
proxy_mode = partial(private("torch._C._get_dispatch_mode"), private("torch._C._TorchDispatchModeKey.PROXY"))
FunctionBase = private("torch.autograd.function._SingleLevelFunction")  # whose `apply` that of `Function` calls
forward_class_of: Callable[[Any], Any] = attrgetter("_forward_cls")  # of the node of a custom Function
current_dispatch_mode = private("torch.utils._python_dispatch._get_current_dispatch_mode")
with_versions_kept = private("torch.autograd._unsafe_preserve_version_counter")
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "fsdp")  # of operators
never_compiled = private("torch._disable_dynamo")  # `torch.compiler.disable` imports Dynamo, which takes seconds
next_sequence_number = private("torch.autograd._get_sequence_nr")
current_autograd_node = private("torch._C._current_autograd_node")
current_graph_task = private("torch._C._current_graph_task_id")
TORCH.require(torch.ops.aten.add.Tensor, "OpOverload", ["_schema"])
TORCH.require(torch.autograd.graph.Node, "Node", ["_sequence_nr"])
schema_of: Callable[[Any], Any] = attrgetter("_schema")
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
_has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")


def is_composite(operation: Any) -> bool:
    """Whether it only calls other operations."""
    return _has_kernel(operation.name(), "CompositeImplicitAutograd")


without_function_modes = private("torch._C.DisableTorchFunction")
is_in_a_transform = private("torch._C._are_functorch_transforms_active")  # such as vmap
_function_modes = private("torch.overrides._get_current_function_mode_stack")
TORCH.require(torch, "torch", ["_GLOBAL_DEVICE_CONTEXT"])


def function_modes() -> list[Any]:
    """Those that are open, the innermost last, without the one that `set_default_device` leaves open for good."""
    lasting = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return [mode for mode in _function_modes() if mode is not lasting]


def is_compiled(module: nn.Module) -> bool:
    return COMPILED_MODULE in module._modules or getattr(module, "_compiled_call_impl", None) is not None


# The switches for TF32, without the checks that their public properties make

get_fp32_precision = private("torch._C._get_fp32_precision_getter")
set_fp32_precision = private("torch._C._set_fp32_precision_setter")
get_cudnn_allow_tf32 = private("torch._C._get_cudnn_allow_tf32")
set_cudnn_allow_tf32 = private("torch._C._set_cudnn_allow_tf32")

# Process groups and DDP

OLD_GATHER, OLD_SCATTER = "_allgather_base", "_reduce_scatter_base"  # methods of ProcessGroup, in some releases
DDP_LOGGING = "_get_ddp_logging_data"  # a method of the wrapper, which Lightning calls at its end
c10d = private("torch._C._distributed_c10d")
work_from_future = private("torch._C._distributed_c10d._create_work_from_future")
default_store = private("torch.distributed.distributed_c10d._get_default_store")
group_named = private("torch.distributed.distributed_c10d._resolve_process_group")
TORCH.require(dist, "torch.distributed", ["_broadcast_coalesced", "distributed_c10d._world.pg_map"])


def broadcast_coalesced(group: Any, tensors: list[torch.Tensor], buffer_bytes: int, source: int) -> None:
    dist._broadcast_coalesced(group, tensors, buffer_bytes, source)


def live_groups() -> Iterable[Any]:
    return dist.distributed_c10d._world.pg_map


def is_in_a_join(ddp: nn.parallel.DistributedDataParallel) -> bool:
    TORCH.require(ddp, "DistributedDataParallel", ["_join_config.enable"])
    return ddp._join_config.enable


def has_communication_hook(ddp: nn.parallel.DistributedDataParallel) -> bool:
    TORCH.require(ddp, "DistributedDataParallel", ["_comm_hooks"])
    return bool(ddp._comm_hooks)


# FSDP2, without importing it, which is slow

gathered_dtype: Callable[[Any], torch.dtype | None] = attrgetter("_mp_policy.param_dtype")  # of a state
reshards_to_a_smaller_mesh: Callable[[Any], bool] = attrgetter("_use_post_forward_mesh")  # of a unit


def fsdp_state(module: Any) -> Any:
    """None unless `fully_shard` was applied to this very module."""
    return module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None


def units_of(state: Any) -> list[Any]:
    """The guard asks for them first, so this checks the names that only FSDP's instances have."""
    TORCH.require(state, "FSDPState", ["_fsdp_param_groups", "_mp_policy", "_is_root", "_state_ctx.iter_forward_root"])
    for unit in state._fsdp_param_groups:
        TORCH.require(unit, "FSDPParamGroup", ["_use_post_forward_mesh", "_reduce_scatter_comm", "_all_reduce_hook"])
    return state._fsdp_param_groups


def is_in_fsdp_pass(root: Any) -> bool:
    return fsdp_state(root)._state_ctx.iter_forward_root is not None


def wrap_fsdp_hooks(module: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(hook, *arguments)` is called in place of each of FSDP's hooks around the module's forward."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key, hook in hooks.items():
            if getattr(hook, "__self__", None) is fsdp_state(module):
                hooks[key] = partial(wrapper, hook)


# Data loaders

_worker = private("torch.utils.data._utils.worker")
TORCH.require(_worker, "worker", ["_worker_info", "WorkerInfo"])


def set_worker_info(**fields: Any) -> None:
    """What `get_worker_info` gives in this process. With no fields, that is None."""
    _worker._worker_info = _worker.WorkerInfo(**fields) if fields else None


def batch_sampler_homes(loader: Any) -> Iterator[tuple[Any, str]]:
    """A DataLoader with persistent workers keeps its iterator, which has a reference of its own."""
    yield loader, "batch_sampler"
    if loader._iterator is not None:
        yield loader._iterator, "_index_sampler"


MAKE_ITERATOR = "_get_iterator"  # a method of DataLoader, which `__iter__` calls unless it has kept an iterator
NEXT_BATCH = "_next_data"  # a method of that iterator, which `__next__` calls
KEPT_ITERATOR = "_iterator"  # of a DataLoader with persistent workers
TORCH.require(torch.utils.data.DataLoader, "DataLoader", [MAKE_ITERATOR])
TORCH.require(torch.utils.data.dataloader, "dataloader", [f"_BaseDataLoaderIter.{NEXT_BATCH}"])
