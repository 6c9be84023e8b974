"""Ties a watcher to the loop's models, and builds it at the first update."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from resilient.common.text import listed
from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.compatibility import unwrap_model
from resilient.guard.diagnosis.origin.record import users_caller
from resilient.guard.insight.inspector import Outside
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.inquiry import warn_of_deadlocks
from resilient.guard.parallel.pace import BETWEEN, COMPUTING, WAITING
from resilient.guard.parallel.ranks import Ranks
from resilient.guard.parallel.shards import is_sharded, local
from resilient.guard.recovery.lost_device import Evidence, LostDevice, Suspect
from resilient.guard.report import Report
from resilient.guard.state.checksums import checksums, non_finite
from resilient.guard.state.ema import Ema
from resilient.guard.state.forward.buffers import Buffers
from resilient.guard.state.models import OUTSIDE, Models
from resilient.guard.state.registry import TrainState
from resilient.guard.state.trust import Trust
from resilient.guard.state.weights import Weights
from resilient.guard.step.precision import DTYPES, LossScale, Precision
from resilient.guard.torch_internals import patches
from resilient.guard.torch_internals.compiler import CompiledCalls
from resilient.guard.torch_internals.names import (
    current_graph_task,
    fsdp_state,
    is_compiled,
    is_in_a_join,
    never_compiled,
)
from resilient.guard.watch.keeper import Keeper, LoopsObjective
from resilient.guard.watch.module_hooks import ModuleHook, left_out_of_copies
from resilient.guard.watch.passes import Call, Recording
from resilient.guard.watch.watcher import Proposal, Watcher

log = logging.getLogger("resilient")
USUAL = 50  # updates, of which the longest shows how many forward passes one takes
_LOOPS: WeakSet[WatchedLoop] = WeakSet()


class Log(Protocol):
    """Where the attempts are recorded. The first rank's is the one that counts."""

    folder: Path | None
    last_attempt: int  # of an earlier run in that folder

    def before_step(self) -> None: ...

    def add(self, report: Report) -> None: ...


class WatchedLoop:
    """Owns the hooks. A model may be moved, wrapped or loaded until the first update, and the ranks meet only then."""

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        objectives: Sequence[LoopsObjective],
        options: RecoveryOptions,
        act: bool,
        journal: Log,
        weights: type[Weights] = Weights,
    ) -> None:
        self._given = list(models.values()) if isinstance(models, Mapping) else [models]
        modules = [unwrap_model(own)[0] for own in self._given]
        self.models = Models(dict(zip(models, modules)) if isinstance(models, Mapping) else modules[0], {})
        self.objectives, self._new_weights = objectives, weights
        self._options, self.act, self._journal = options, act, journal
        self.watcher: Watcher | None = None  # from the first update on
        self._recording, self._buffers = Recording(), Buffers(self.models)
        self._buffers.save()
        self._device = next((own.device for own in self.models.module.parameters()), torch.device("cpu"))
        self._draws = rng.Draws(self._device)
        self._passes: deque[int] = deque([1], maxlen=USUAL)
        self._saved_at, self._is_busy, self._compiled_calls = -2, False, CompiledCalls()
        self.undo, self._forward_hooks = ExitStack(), ExitStack()
        self.undo.callback(self._forward_hooks.close)
        self.undo.callback(self._compiled_calls.close)
        self._warns_of_deadlocks = warn_of_deadlocks(self.undo, options.hang_timeout_s)
        self.lost_device = LostDevice(journal.folder, options.incident_disk_gb, self._evidence)
        self.undo.callback(self.lost_device.close)
        self._hooked: list[nn.Module] = []
        self._ignored: nn.Module | None = None
        self._hook_forwards(_with_a_forward(self._given))
        _LOOPS.add(self)
        self.undo.callback(_LOOPS.discard, self)
        patches.hold(self, _follow_backward)
        for module in modules:
            self.undo.enter_context(left_out_of_copies(module))
            self.undo.enter_context(module.register_load_state_dict_post_hook(ModuleHook(self.after_loading)))
            self.undo.enter_context(module.register_state_dict_pre_hook(ModuleHook(self._before_saving)))

    # The watcher

    def allows(self, propose: Callable[[Weights], Proposal]) -> bool:
        """Whether an update is sound. With act=False, the caller makes it all the same."""
        watcher = self.watcher = self.watcher or self._build()
        self._passes.append(max(1, self._recording.count))
        self.lost_device.expect(self._passes[-1])
        if not self._recording.calls:  # the loop may call the model's parts, and never the whole
            self._hook_forwards(_with_a_forward(_children(self._hooked)) or self._hooked)
        with self._busy():
            return watcher.allows(propose(watcher.state.weights))

    def after_update(self, objective: LoopsObjective) -> None:
        assert self.watcher
        with self._busy():
            self.watcher.after_update(objective)

    def after_refusal(self, propose: Callable[[Weights], Proposal]) -> None:
        assert self.watcher
        with self._busy():
            self.watcher.after_refusal(propose(self.watcher.state.weights))

    def verify(self) -> bool:
        with self._busy():
            return self.watcher is None or self.watcher.verify()

    def close(self) -> None:
        self.undo.close()
        patches.release(self)
        if self.watcher:
            self.watcher.close()
            patches.release(self.watcher.ranks)

    def _evidence(self) -> Evidence:
        calls, names = self._recording.calls, {id(own): name for name, own in self.models.module.named_modules()}
        suspects = [
            Suspect((call.args, dict(call.kwargs)), rng=call.rng_state, module=names.get(id(call.module), ""))
            for call in calls
        ]
        precision = next((name for name, own in DTYPES.items() if calls and own is calls[-1].autocast), "fp32")
        if self.watcher is None:
            return Evidence(suspects, precision)
        return Evidence(suspects, precision, self.watcher.state, self.watcher.snapshots.held)

    def _busy(self) -> ExitStack:
        """The watcher's own use of the model is not the loop's."""
        stack, self._is_busy = ExitStack(), True
        stack.callback(setattr, self, "_is_busy", False)
        return stack

    def _build(self) -> Watcher:
        weights = self._new_weights(self.models, self.objectives)
        if weights.trained and all(name.startswith(f"{OUTSIDE}.") for name in weights.trained):
            raise InputError(
                "the optimizer no longer holds the model's parameters; call watch after deepspeed.initialize, "
                "accelerator.prepare or fully_shard, with what that has returned"
            )
        self._device = next((local(own).device for own in weights.trained.values()), self._device)
        ranks, self._draws = self._ranks(), rng.Draws(self._device)
        if not self._warns_of_deadlocks:
            warn_of_deadlocks(self.undo, self._options.hang_timeout_s)
        split = weights.sharded or any(objective.is_partial for objective in self.objectives)
        precision = Precision("fp32", ranks.device.type, bf16=False)  # the loop casts for itself
        trust = Trust(self._options.trust_steps)
        state = TrainState(weights, self.objectives, Ema(weights, None), precision, LossScale(), trust)
        folder, last_attempt = ranks.share((self._journal.folder, self._journal.last_attempt))
        state.counters = state.counters.resumed(last_attempt)
        modules = [own for model in self._given for own in model.modules()]
        replicated = not split and _are_replicas(weights, ranks)
        return Watcher(
            state,
            Keeper(state, ranks, replicated),
            self._buffers,
            self._recording,
            self._options,
            folder,
            act=self.act,
            can_replay=not weights.sharded,
            is_compiled=any(map(is_compiled, modules)),
            outside=Outside(self._compiled_calls, own_data=replicated or _is_only_fsdp(weights, modules, ranks)),
            on_report=self._journal.add,
        )

    def _ranks(self) -> Ranks:
        """Under DDP's `join`, a rank that has run out of data no longer comes to its optimizer."""
        ddp, device = next(filter(None, (unwrap_model(own)[1] for own in self._given)), None), self._device
        if dist.is_initialized() and device.type == "cpu" and dist.get_backend() == "nccl":  # offloaded weights
            device = torch.device("cuda", torch.cuda.current_device())
        return Ranks(device, alone=bool(ddp and is_in_a_join(ddp)), group=ddp.process_group if ddp else None)

    # The models

    def ignore_next_call(self, module: nn.Module) -> None:
        """It is no forward pass, and could not be run again."""
        self._ignored = module

    def _hook_forwards(self, modules: list[nn.Module]) -> None:
        if modules == self._hooked:
            return
        self._hooked = modules
        self._forward_hooks.close()
        for module in modules:
            self._forward_hooks.enter_context(left_out_of_copies(module))
            before = ModuleHook(partial(self._before_forward, unwrap_model(module)[0]))
            self._forward_hooks.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            self._forward_hooks.enter_context(module.register_forward_hook(ModuleHook(self._after_forward)))

    def _before_forward(self, module: nn.Module, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kind = self._device.type
        call = Call(module, args, kwargs, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                self._recording.compiled = call
            return
        if self._is_busy or current_graph_task() != -1:  # checkpointing runs a forward again in backward
            return
        if module is self._ignored:
            self._ignored = None
            return
        watcher = self.watcher
        if torch.is_grad_enabled():
            if not self._recording.calls:
                self._journal.before_step()
            if watcher and module.training and self._update_is_overdue():
                with self._busy():
                    watcher.after_many_passes()
            self._recording.add(call._replace(rng_state=self._draws.before_pass(), caller=users_caller()))
        if watcher:
            watcher.ranks.pace.enter(COMPUTING)
            watcher.tracing.before_forward()
            watcher.sampling.before_forward(call)

    def _update_is_overdue(self) -> bool:
        """After the usual number of passes, and then ever more rarely."""
        windows, rest = divmod(self._recording.count, max(self._passes))
        return not rest and windows.bit_count() == 1

    def _after_forward(self, _: object, args: object, output: Any) -> None:
        if torch.compiler.is_compiling() or self._is_busy or current_graph_task() != -1:
            return
        self._draws.after_pass()
        self._recording.after_forward(self._compiled_calls.count)
        if self.watcher:
            self.watcher.tracing.after_forward(output)
            self.watcher.sampling.after_forward(output)

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._is_busy or current_graph_task() != -1:
            return
        self._recording.before_backward(self._compiled_calls.count)
        if self.watcher:
            self.watcher.sampling.before_backward(loss)
            self.watcher.ranks.pace.enter(WAITING, micro_batches=1)  # DDP's backward ends with the slowest rank's
        if type(loss) is torch.Tensor and loss.numel() == 1:
            self._recording.add_loss(loss)

    def after_backward(self) -> None:
        if self.watcher and self.watcher.ranks.pace.timed and not self._is_busy and current_graph_task() == -1:
            self.watcher.ranks.pace.enter(BETWEEN)

    def after_loading(self, *_: object) -> None:
        """No rollback may undo it."""
        self._buffers.save()
        if self.watcher:
            self.watcher.started = False

    def _before_saving(self, *_: object) -> None:
        """One rank may save alone. A loop that asks for the state in every step, as for an EMA, is not saving."""
        if (watcher := self.watcher) is None or self._is_busy:
            return
        attempt = watcher.state.counters.attempt
        is_routine, self._saved_at = attempt - self._saved_at == 1, attempt
        if is_routine or not (broken := watcher.non_finite_weights()):
            return
        if watcher.ranks.size == 1:
            self.verify()
        else:
            log.error("Rank %d is handing out weights that are not finite: %s.", watcher.ranks.rank, listed(broken, 4))


def _follow_backward(patch: patches.Patch) -> None:
    """That is the only place where a loop shows its loss."""

    def followed(real: Callable[..., None]) -> Callable[..., None]:
        @wraps(real)
        def backward(loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
            for loop in _LOOPS:
                loop.before_backward(loss)
            real(loss, *arguments, **options)
            for loop in _LOOPS:
                loop.after_backward()

        return never_compiled(backward)

    patch.wrap(torch.Tensor, "backward", followed)


def _is_only_fsdp(weights: Weights, modules: list[nn.Module], ranks: Ranks) -> bool:
    """The ranks of a tensor-parallel group rightly share their data."""
    parameters: Iterable[Any] = weights.parameters.values()
    meshes = {own.device_mesh for own in parameters if is_sharded(own)}
    return any(map(fsdp_state, modules)) and all(mesh.ndim == 1 and mesh.size() == ranks.size for mesh in meshes)


def _are_replicas(weights: Weights, ranks: Ranks) -> bool:
    """Whether the ranks hold the same weights, but for those that are not finite on some."""
    if ranks.size == 1:
        return True
    sums, broken = zip(*ranks.gather((checksums(weights.trained), non_finite(weights.trained))))
    sound = sums[0].keys() - set().union(*broken)
    return all(own.keys() == sums[0].keys() and all(own[name] == sums[0][name] for name in sound) for own in sums)


def _children(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    return (child for module in modules for child in module.children())


def _with_a_forward(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """In place of a container, its members."""
    found: list[nn.Module] = []
    for module in modules:
        has_one = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        found += [module] if has_one else _with_a_forward(module.children())
    return list(dict.fromkeys(found))
