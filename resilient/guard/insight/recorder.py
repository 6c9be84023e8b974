"""Listens to a forward pass as it runs: notes each call of torch, and measures activations and logits.

It is a function mode and not a dispatch mode, since that shows the calls as the user wrote them, and leaves torch's
choice of kernels alone. What it measures stays on the device until somebody reads it.
"""

from __future__ import annotations

import logging
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from resilient.common.pytree import tensors_in
from resilient.guard.diagnosis.origin.operations import is_traced
from resilient.guard.diagnosis.origin.record import ModuleNames, calling_frames
from resilient.guard.exceptions import raise_if_sticky
from resilient.guard.insight import attention
from resilient.guard.insight.graph import ALIAS, INPUT, LOSSES, WEIGHT, Node
from resilient.guard.torch_internals.compiler import eagerly, has_compiled_code, without_compiling
from resilient.guard.torch_internals.names import (
    current_dispatch_mode,
    current_graph_task,
    function_modes,
    has_parameters,
    is_in_a_transform,
    without_dispatch_modes,
    without_function_modes,
)

log = logging.getLogger("resilient")
MOST_NODES = 100_000
KEPT_VALUES = 2**22  # of a prediction
SAME_OPS = {"rsub": "sub", "subtract": "sub", "multiply": "mul", "truediv": "div", "rdiv": "div", "radd": "add"}
OF_LOGITS = ("cross_entropy", "log_softmax")
HAVE_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def _only_a_scalar(tensor: torch.Tensor) -> torch.Tensor:
    """`flex_attention` derives the gradient of its score function in forward, from scalars."""
    return torch.empty(0) if tensor.ndim else tensor.detach()


class Recorder(TorchFunctionMode):
    """Owns the graph of the passes that it has listened to, and their measurements by layer."""

    def __init__(self, module_names: Mapping[int, str], closely: bool = False) -> None:
        """If it listens `closely`, each node knows its line of code, and the losses' arguments are kept."""
        super().__init__()
        self._names, self._known, self._closely = ModuleNames(module_names), module_names, closely
        self.activations: dict[str, tuple[torch.Tensor, int]] = {}  # a norm, and its number of values
        self.attention: dict[str, torch.Tensor] = {}
        self.output_logits: dict[str, torch.Tensor] = {}
        self._nodes: dict[int, tuple[weakref.ref[torch.Tensor], Node]] = {}
        self.unused: dict[Node, None] = {}  # the new tensors that no call has read
        self._losses: list[Node] = []  # that backward has started from
        self._count, self._thread = 0, threading.get_ident()
        self._modules: list[str] = []  # that are running
        self._hooks: ExitStack | None = None  # while it listens
        self._away_for: nn.Module | None = None
        self._rewinds: ExitStack | None = None  # of the user's own generators, in a rerun
        self._kept = 0  # values
        self._last_layer = ""  # with weights of its own

    def start(self, modules: bool = True) -> None:
        """Function modes are a stack, so it keeps out of any that somebody else has open."""
        if self._hooks is None and not function_modes():
            self._hooks, self._modules, self._thread = ExitStack(), [], threading.get_ident()
            if modules:
                self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
                self._hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            if has_compiled_code():  # some may be called for the first time, and would be compiled again
                self._hooks.enter_context(without_compiling())
            self.__enter__()

    def stop(self) -> None:
        if self._hooks is not None and (self._away_for is not None or self._step_out()):
            self._hooks.close()
            self._hooks = self._away_for = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    @contextmanager
    def listening_to_a_rerun(self) -> Iterator[None]:
        """Of compiled code, which runs eagerly for once. No backward follows, so it keeps no activations."""
        with ExitStack() as self._rewinds, warnings.catch_warnings(), self.listening(), eagerly():
            self._rewinds.callback(setattr, self, "_rewinds", None)
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            with torch.autograd.graph.saved_tensors_hooks(_only_a_scalar, lambda kept: kept):
                yield

    def _step_out(self) -> bool:
        if on_top := any(mode is self for mode in function_modes()[-1:]):
            self.__exit__(None, None, None)
        return on_top

    # The graph

    def roots(self) -> list[Node]:
        """The losses. If no backward was seen, the scalars that the pass has ended in."""
        return self._losses or [node for node in self.unused if node.learns and node.size == 1]

    def note_loss(self, loss: torch.Tensor) -> None:
        with without_function_modes():
            self._losses.append(self.node_of(loss))

    def join(self, untraced: Sequence[Node], again: Any) -> None:
        """`again` is the output of a traced run of the pass that gave the `untraced` nodes."""
        for node, tensor in zip(untraced, tensors_in(again)):
            node.op, node.inputs = ALIAS, [self.node_of(tensor)]

    def node_of(self, tensor: torch.Tensor) -> Node:
        known = self._nodes.get(id(tensor))
        if known and known[0]() is tensor:
            known[1].learns |= tensor.requires_grad  # a custom function's output gets that only when it returns
            return known[1]
        op = WEIGHT if isinstance(tensor, nn.Parameter) else INPUT
        node = Node(op, _shape(tensor), tensor.requires_grad, args=[id(tensor)])
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._rewinds is not None and (generator := kwargs.get("generator")) is not None:
            self._rewinds.callback(generator.set_state, generator.get_state())
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or self._count >= MOST_NODES:
            return result
        if self._closely or self._leads_to_logits(_name_of(func), args):
            self._safely(self._note, func, args, kwargs, result)
        return result

    def _leads_to_logits(self, op: str, args: Any) -> bool:
        """Vital signs need only the products of attention, what becomes of them, and what they are made from."""
        if op in attention.ON_THE_WAY:
            return any(id(own) in self._nodes or type(own) is nn.Parameter for own in args[:3])
        return op in attention.PRODUCTS or op in OF_LOGITS or attention.may_be_in(op)

    def _safely(self, measure: Callable[..., None], *arguments: Any) -> None:
        """The run must not suffer for a tensor that cannot be measured, or for a lack of memory."""
        try:
            measure(*arguments)
        except Exception as error:
            raise_if_sticky(error)
            log.debug("A call could not be measured: %r", error)

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        outputs = [result] if isinstance(result, torch.Tensor) else result if isinstance(result, (tuple, list)) else ()
        if (op := _name_of(func)) == "backward":
            self._losses += [self.node_of(args[0])] if isinstance(args[0], torch.Tensor) else []
        if not (outputs := args[:1] if op == "setitem" else [own for own in outputs if isinstance(own, torch.Tensor)]):
            return
        tensors: list[torch.Tensor] = []
        own_args = [self._as_node(value, tensors) for value in args]
        own_kwargs = {key: self._as_node(value, tensors) for key, value in kwargs.items()}
        inputs = list(map(self.node_of, tensors))
        frames = calling_frames() if self._closely else ()
        module = next((name for name in reversed(self._modules) if name), None)
        for output in outputs:
            node = Node(op, _shape(output), output.requires_grad, own_args, own_kwargs, inputs, frames, module)
            self._nodes[id(output)] = weakref.ref(output), node
        self._count += len(outputs)
        if self._closely:
            for given in inputs:
                if node.learns or given.size > 1:  # a loss that is detached for the logs is still the loss
                    self.unused.pop(given, None)
            if not any(output is tensor for tensor in tensors):
                self.unused[node] = None
        if tensors and (op in LOSSES or op in ("sub", "embedding", "log_softmax") or attention.may_be_in(op)):
            with _apart(tensors[0]) as can_measure:
                if can_measure:
                    self._measure(node, func, tensors, [*args, *kwargs.values()])

    def _as_node(self, value: Any, tensors: list[torch.Tensor]) -> Any:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return self.node_of(value)
        if type(value) in (list, tuple):
            return [self._as_node(own, tensors) for own in value]
        return value

    # The measurements

    def _measure(self, node: Node, func: Any, tensors: list[torch.Tensor], arguments: list[Any]) -> None:
        op, first = node.op, tensors[0]
        if (logit := attention.largest_logit(node, arguments)) is not None:
            _keep_larger(self.attention, node.module or "", logit)
        if op in OF_LOGITS and node.learns and is_traced(first):
            logits = _first_rows(first, KEPT_VALUES // 16)
            largest = logits.amax(_class_axis(node)).abs().max()  # the others may be masked
            _keep_larger(self.output_logits, self._last_layer, largest)
        if not self._closely or self._kept > 4 * KEPT_VALUES:
            return
        if op == "embedding":
            indices = next(own for own in tensors if not own.is_floating_point())
            self.node_of(indices).values = _first_rows(indices).clone()
        elif node.learns and len(tensors) > 1 and (op in LOSSES or op == "sub" and _compares_with_data(node)):
            node.function = func
            for given, tensor in zip(node.inputs[:2], tensors):
                given.values = _first_rows(tensor).clone()
                self._kept += given.values.numel()

    def _enter_module(self, module: nn.Module, _: object) -> None:
        if self._is_elsewhere():
            return
        self._modules.append(self._names.of(module))
        if isinstance(module, HAVE_A_FAST_PATH) and not module.training and self._away_for is None:
            frozen = not (torch.is_grad_enabled() and any(own.requires_grad for own in module.parameters()))
            if frozen and self._step_out():  # a mode would make it take the other path, which rounds differently
                self._away_for = module

    def _leave_module(self, module: nn.Module, _: object, output: Any) -> None:
        if self._is_elsewhere():
            return
        name = self._modules.pop() if self._modules else ""
        if module is self._away_for:
            self._away_for = None
            self.__enter__()
        if id(module) in self._known and has_parameters(module):
            self._last_layer = name
            if name not in self.activations:
                with without_function_modes():
                    self._safely(self._measure_activation, name, output)

    def _measure_activation(self, name: str, output: Any) -> None:
        output = output[0] if isinstance(output, (tuple, list)) and output else output
        if is_traced(output) and output.numel():
            with _apart(output) as can_measure:
                if can_measure:
                    rows = _first_rows(output)
                    wide = torch.promote_types(rows.dtype, torch.float32)
                    self.activations[name] = torch.linalg.vector_norm(rows, dtype=wide), rows.numel()

    def _is_elsewhere(self) -> bool:
        """In compiled code, in another thread, or in a forward that checkpointing runs again."""
        return torch.compiler.is_compiling() or threading.get_ident() != self._thread or current_graph_task() != -1


@contextmanager
def _apart(tensor: torch.Tensor) -> Iterator[bool]:
    """From autograd, from autocast, and from modes that count operations, as selective checkpointing does."""
    if is_in_a_transform() or type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_nested:
        yield False
        return
    alone = nullcontext() if current_dispatch_mode() is None else without_dispatch_modes()
    kind = tensor.device.type
    with (
        torch.no_grad(),
        torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext(),
        alone,
    ):
        yield True


@cache
def _name_of(func: Any) -> str:
    """Without the marks of its variants, so `__iadd__` and `add_` are `add`."""
    name = getattr(func, "__name__", "")
    name = (getattr(func.__self__, "__name__", "") if name == "__get__" else name.partition(".")[0]).strip("_")
    return SAME_OPS.get(name, name.removeprefix("special_"))


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _first_rows(tensor: torch.Tensor, most: int = KEPT_VALUES) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor if tensor.numel() <= most else tensor[: max(1, most // math.prod(tensor.shape[1:]))]


def _class_axis(node: Node) -> int:
    return min(1, len(node.inputs[0].shape) - 1) if node.op == "cross_entropy" else node.axis or 0


def _compares_with_data(node: Node) -> bool:
    first, second = node.inputs[:2]
    return first.learns != second.learns and first.shape == second.shape and first.size > 1


def _keep_larger(values: dict[str, torch.Tensor], name: str, value: torch.Tensor) -> None:
    value = value.float()
    values[name] = torch.maximum(values[name], value) if name in values else value
