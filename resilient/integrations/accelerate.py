"""All that the guard needs to know about Accelerate. Every use of a private name of Accelerate's is in this file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from resilient.errors import Unguardable
from resilient.guard.compatibility import DEEPSPEED, ONE_MODEL, leave_to_watch, refuse, unwrap_model
from resilient.guard.engine import Engine
from resilient.guard.environment import Environment
from resilient.guard.report import Report
from resilient.guard.step.batches import Batch
from resilient.guard.step.precision import BakedAutocast
from resilient.integrations.arguments import is_a, leaves, mapped
from resilient.integrations.plain import Loop

if TYPE_CHECKING:
    from accelerate import Accelerator

PRIVATE_NAMES = ("_do_sync", "_optimizers")  # of an Accelerator; a prepared model may also have `_original_forward`


def environment_of(accelerator: Accelerator, model: Any, optimizer: Any) -> Environment:
    """`model` and `optimizer` are as `Guard` takes them. Raises InputError for a set-up that cannot be protected."""
    if reason := _odd_backend(accelerator):
        refuse(reason)
    if missing := [name for name in PRIVATE_NAMES if not hasattr(accelerator, name)]:
        raise Unguardable(f"this Accelerator has no {missing[0]}, which the guard needs; use accelerate 1.10 to 1.16")
    modules = [unwrap_model(own)[0] for own in leaves(model) if isinstance(own, nn.Module)]
    _refuse_other_optimizers(accelerator, modules, leaves(unwrap_optimizers(optimizer)))
    mixed, baked = accelerator.mixed_precision, None
    if with_autocast := [module for module in modules if "_original_forward" in vars(module)]:
        baked = BakedAutocast(mixed, partial(_with_another_autocast, with_autocast))
    return Environment(
        accelerator.device,
        accelerator.num_processes,
        mixed_precision=mixed if accelerator.native_amp or mixed == "fp8" else "fp32",
        baked_autocast=baked,
        scaler=accelerator.scaler,
    )


def unwrap_optimizers(given: Any) -> Any:
    """torch's own optimizers, in the same list or dict if they came in one."""
    return mapped(lambda own: unwrap_optimizers(own.optimizer) if is_a(own, "AcceleratedOptimizer") else own, given)


def is_prepared(given: Any) -> bool:
    """Whether `accelerator.prepare()` has made any of it depend on its Accelerator."""
    return any(
        is_a(own, "AcceleratedOptimizer")
        or is_a(own, "AcceleratedScheduler")
        or (isinstance(own, nn.Module) and "_original_forward" in vars(unwrap_model(own)[0]))
        for own in leaves(given)
    )


class AcceleratedLoop(Loop):
    """The Accelerator counts the batches of a window, chooses the device, and has the trackers."""

    def __init__(self, accelerator: Accelerator, model: Any, optimizer: Any, state: Mapping[str, Any] | None) -> None:
        environment = environment_of(accelerator, model, optimizer)
        super().__init__(environment, model, unwrap_optimizers(optimizer), state, accumulation=1)
        self._accelerator, self._counted = accelerator, accelerator.step

    def step(self, engine: Engine, loss: Any, batch: Batch) -> Report:
        accelerator, gradients = self._accelerator, self._accelerator.gradient_state
        if (accumulation := gradients.num_steps) > 1 or not gradients.sync_gradients:
            if accelerator.step == self._counted:  # else the caller's own accumulate() has counted this batch
                accelerator._do_sync()
            self._counted = accelerator.step
        return engine.step(loss, batch, gradients.sync_gradients, accumulation)

    def window_ends_early(self) -> None:
        """As at the end of a prepared loader. A prepared scheduler steps only while `sync_gradients` holds."""
        self._accelerator.step = self._counted = 0
        self._accelerator.sync_gradients = True

    def state_loaded(self) -> None:
        self._counted = self._accelerator.step

    def check_device(self) -> None:
        pass

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def log(self, report: Report, interventions: Mapping[Any, int]) -> None:
        if not (self._accelerator.trackers and self._accelerator.is_main_process):
            return
        values = {name.replace("train/", "guard/", 1): value for name, value in report.metrics().items()}
        values["guard/step"], values["guard/interventions"] = report.step, sum(interventions.values())
        values = {name: value for name, value in values.items() if value is not None}
        for tracker in self._accelerator.trackers:
            if tracker.name == "wandb":  # moving its step on would make it drop the caller's own rows
                tracker.log(values, commit=False)
            else:
                tracker.log(values, step=report.attempt)


def splits_a_forward(accelerator: Accelerator) -> bool:
    """Over the ranks, by tensor, context or sequence parallelism."""
    parallel = getattr(accelerator.state, "parallelism_config", None)
    return any(getattr(parallel, f"{kind}_enabled", False) for kind in ("tp", "cp", "sp"))


def _odd_backend(accelerator: Accelerator) -> str | None:
    backend = accelerator.distributed_type.value
    if backend == "DEEPSPEED" or getattr(accelerator.state, "deepspeed_plugins", None):
        leave_to_watch(DEEPSPEED)
    if backend in ("MEGATRON_LM", "XLA"):
        return f"{backend} runs its own backward and update"
    if splits_a_forward(accelerator):
        leave_to_watch(f"under tensor, context or sequence parallelism {ONE_MODEL}")
    return None


def _refuse_other_optimizers(accelerator: Accelerator, modules: list[nn.Module], given: list[Any]) -> None:
    if not (given and all(hasattr(own, "param_groups") for own in given)):
        return  # the guard has a plainer message for that
    guarded = {id(parameter) for module in modules for parameter in module.parameters()}
    for other in unwrap_optimizers(accelerator._optimizers):
        held = {id(parameter) for group in other.param_groups for parameter in group["params"]}
        if held & guarded and all(other is not own for own in given):
            refuse(
                "the accelerator has prepared more than one optimizer for this model's parameters; give the guard all, "
                "so that they rewind together, or call accelerator.free_memory() before you prepare a new one"
            )


@contextmanager
def _with_another_autocast(modules: list[nn.Module], autocast: Any) -> Iterator[None]:
    """`accelerator.prepare()` bakes its autocast into forward, where an outer one cannot override it."""
    from accelerate.utils import convert_to_fp32

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        with autocast():
            return convert_to_fp32(original(*args, **kwargs))

    baked = [vars(module)["forward"] for module in modules]
    for module in modules:
        vars(module)["forward"] = partial(forward, vars(module)["_original_forward"])
    try:
        yield
    finally:
        for module, own in zip(modules, baked):
            vars(module)["forward"] = own


def reads_for_all_ranks(loader: Any) -> bool:
    """As the loader does that Accelerate makes with `dispatch_batches`."""
    return hasattr(loader, "_fetch_batches")
