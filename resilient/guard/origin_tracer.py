"""Follows non-finite values through forward, backward or an update, to the operation that made them.

An output gets an origin of its own where it is non-finite and its inputs were not. Otherwise it inherits theirs. Only
the origin that reaches the loss or a gradient is reported, so a harmless -inf mask or NaN marker is never blamed.
"""

from __future__ import annotations

import math
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from resilient.guard import cures
from resilient.guard.observers import named_arguments
from resilient.guard.origin import Frame, Kind, ModuleNames, Origin, place_of

PRECEDENCE: dict[str, int] = {kind: rank for rank, kind in enumerate(get_args(Kind))} | {"overflow": 1}
ONLY_MOVE_DATA = {"to_copy", "clone", "copy", "cat", "stack", "index", "index_select", "constant_pad_nd"}
JUST_BEFORE = 12  # operations: an exception so soon after a NaN is a check that has found it


@dataclass
class _Call:
    """The forward operation behind a node of the autograd graph."""

    frames: list[Frame]
    module: str | None
    input: torch.Tensor | None = None


Spots = dict[Origin, torch.Tensor]  # the entries of a tensor that each origin has made non-finite


@dataclass
class _Taint:
    form: object  # of the tensor that the spots belong to; a view of another form only knows the foremost origin
    spots: Spots

    def foremost(self) -> Origin:
        return min(self.spots, key=_precedence)


class OriginTracer(TorchDispatchMode):
    """Owns the origins of each non-finite tensor, by its storage."""

    def __init__(self, module_names: Mapping[int, str], tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` are the model's weights and buffers."""
        super().__init__()
        self._module_names = ModuleNames(module_names)
        self._model_tensors = {_storage(t): (name, t) for name, t in tensors.items() if _is_traced(t)}
        self._taints: dict[int, _Taint] = {}
        self._calls: dict[int, _Call] = {}  # by sequence number
        self._next_number = torch.autograd._get_sequence_nr()
        self._open_modules: list[str] = []
        self._running: tuple[str, _Call] | None = None  # in backward
        self._operations = 0
        self._latest: tuple[int, Origin] | None = None
        self._raised: tuple[int, Origin] | None = None  # by the id of the exception

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """The hooks are global, so they also see a frozen model that the loss function keeps to itself."""
        hooks = [
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._leave_module, always_call=True),
        ]
        try:
            with torch.compiler.set_stance("force_eager"), self:
                yield
        finally:
            for hook in hooks:
                hook.remove()
            for call in self._calls.values():
                call.input = None  # a node's hook holds its call, and that would be a cycle

    def watch_backward(self, loss: torch.Tensor) -> None:
        """Autograd's own checks raise outside any operation, so note each node as it begins."""
        waiting, seen = [loss.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                if call := self._calls.get(node._sequence_nr()):
                    node.register_prehook(partial(self._begin_node, _forward_name(node), call))
                waiting += [following for following, _ in node.next_functions]

    def _begin_node(self, op: str, call: _Call, _: Any) -> None:
        self._running = op, call

    def origin_of(self, tensors: Iterable[torch.Tensor | None]) -> Origin | None:
        """Of the non-finite ones among `tensors`."""
        taints = [self._taints.get(_storage(t)) for t in tensors if _is_traced(t) and not _is_finite(t)]
        return _foremost(taint.foremost() for taint in taints if taint)

    def origin_of_gradients(self, gradients: Iterable[torch.Tensor]) -> Origin | None:
        origin = self.origin_of(gradients)
        if origin and origin.phase != "backward":
            return replace(origin, detail=f"{origin.detail} {cures.MASKED_GRADIENT}")
        return origin

    def origin_of_error(self, error: BaseException, module: str | None) -> Origin:
        if self._latest and self._operations - self._latest[0] <= JUST_BEFORE and self._latest[1].kind != "constant":
            return self._latest[1]
        found = self._raised[1] if self._raised and self._raised[0] == id(error) else origin_of_traceback(error, module)
        if found.place is None and self._running:
            op, call = self._running
            found = Origin("raised", op, "backward", place_of(call.frames), call.module)
        return replace(found, cure=cures.of_exception(error))

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        self._open_modules.append(self._module_names.of(module))

    def _leave_module(self, *_: Any) -> None:
        del self._open_modules[-1:]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op = re.sub(r"^_(foreach_)?|_(forward)?$", "", func._schema.name.partition("::")[2])
        self._note_call(op, args)
        if func.is_view:
            return func(*args, **kwargs)
        written = _written(func, args, kwargs)
        # An optimizer writes all its tensors in one operation, and the device has no room for a copy of them.
        before = {id(t): t.to("cpu", copy=True) if len(written) > 1 else t.clone() for t in written}
        self._operations += 1
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._raised = id(error), self._origin(op, cures.Explanation("raised", ""))
            raise
        for output in {id(t): t for t in (*tree_leaves(result), *written) if _is_traced(t)}.values():
            if not _is_finite(output):
                spots = self._explain(func, op, args, kwargs, before, output)
                self._taints[_storage(output)] = taint = _Taint(_form(output), spots)
                self._latest = self._operations, taint.foremost()
            elif id(output) not in before:  # new memory, which may have the address of an earlier tensor
                self._taints.pop(_storage(output), None)
        return result

    def _note_call(self, op: str, args: Any) -> None:
        """Autograd makes a node just before it runs the operation, so new sequence numbers belong to this one."""
        number = torch.autograd._get_sequence_nr()
        if number != self._next_number:
            call = _Call(_stack(), self._module())
            self._calls.update(dict.fromkeys(range(max(min(self._next_number, number - 1), number - 4), number), call))
            self._next_number = number
            if op in cures.NEEDS_ITS_INPUT and isinstance(args[0], torch.Tensor):
                call.input = args[0]

    def _module(self) -> str | None:
        return next((name for name in reversed(self._open_modules) if name), None)

    def _explain(
        self, func: Any, op: str, args: Any, kwargs: Any, before: dict[int, torch.Tensor], output: torch.Tensor
    ) -> Spots:
        """An elementwise operation is followed entry by entry. Any other may spread each input to every entry."""
        bad, elementwise = ~output.isfinite(), torch.Tag.pointwise in func.tags
        if "empty" in op:
            return {self._origin(op, cures.Explanation("unset", "Its memory was never filled.", "Initialise it.")): bad}
        spots: Spots = {}
        unexplained, inputs = bad, []
        for tensor in filter(_is_traced, tree_leaves((args, kwargs))):
            values = before.get(id(tensor), tensor)
            if _is_finite(values):
                continue
            for origin, entries in self._inherited(op, tensor, values).items():
                reach = bad & entries if elementwise else bad
                if op == "where":
                    reach = reach & (args[0] if tensor is args[1] else ~args[0])
                if reach.any():
                    spots[origin], unexplained = spots.get(origin, reach) | reach, unexplained & ~reach
                    inputs.append(values)
        if unexplained.any():
            old_args = tree_map_only(torch.Tensor, lambda t: before.get(id(t), t), args)
            return {**spots, self._new_origin(func, op, old_args, kwargs, output, unexplained): unexplained}
        made_nan = output.isnan().any() and not any(tensor.isnan().any() for tensor in inputs)
        masked_row = op in cures.SOFTMAXES and not any(tensor.isposinf().any() for tensor in inputs)
        if made_nan and (masked_row or all(origin.kind == "constant" for origin in spots)):
            return {self._origin(op, cures.of_mask(op)): bad}
        return spots if elementwise else {_Taint(None, spots).foremost(): bad}

    def _inherited(self, op: str, tensor: torch.Tensor, values: torch.Tensor) -> Spots:
        taint = self._taints.get(_storage(tensor))
        if taint and len(taint.spots) > 1 and taint.form == _form(tensor):
            spots = taint.spots
        else:
            spots = {taint.foremost() if taint else self._from_outside(tensor, values): ~values.isfinite()}
        if op in ONLY_MOVE_DATA:
            return spots
        return {self._first_use(origin, op) if origin.op is None else origin: own for origin, own in spots.items()}

    def _first_use(self, origin: Origin, op: str) -> Origin:
        return replace(origin, op=op, place=place_of(_stack()), module=self._module())

    def _from_outside(self, tensor: torch.Tensor, values: torch.Tensor) -> Origin:
        """Of a tensor that was not finite before the trace began."""
        name, whole = self._model_tensors.get(_storage(tensor), (None, tensor))
        value = "NaN" if values.isnan().any() else "inf" if values.is_complex() or values.isposinf().any() else "-inf"
        if value == "-inf" and not (name and whole.requires_grad):
            return Origin("constant", None, "input", None, None, f"{name or 'Its input'} held -inf.")
        if name:
            return Origin("weight", None, "input", None, None, f"{name} holds {value}.")
        return Origin("input", None, "input", None, None, f"The batch held {value}.", cures.MARKERS)

    def _new_origin(
        self, func: Any, op: str, args: Any, kwargs: Any, output: torch.Tensor, bad: torch.Tensor
    ) -> Origin:
        given = [value for name, value in named_arguments(func, args, kwargs).items() if name not in ("dim", "alpha")]
        operands = [leaf for leaf in tree_leaves(given) if _is_traced(leaf) or type(leaf) in (int, float)]
        if written := [x for x in operands if isinstance(x, float) and not math.isfinite(x)]:
            if (output.isnan() & bad).any() and not math.isnan(written[0]):
                return self._origin(op, cures.of_mask(op))
            return self._origin(op, cures.Explanation("constant", f"The code put {written[0]} there."))
        if op == "div" and len(args) > 1 and not any(args[1] is operand for operand in operands):
            operands.append(args[1])  # a count, which is an integer
        place = int(bad.flatten().nonzero()[0]) if torch.Tag.pointwise in func.tags else None
        values = [_value_at(operand, output.shape, place) for operand in operands]
        sizes = [operand.numel() for operand in operands if isinstance(operand, torch.Tensor)]
        explanation = cures.of_value(op, values, sizes, output.dtype)
        origin = self._origin(op, explanation, bad)
        return replace(origin, largest=_true_size(func, args, kwargs)) if origin.kind == "overflow" else origin

    def _origin(self, op: str, explanation: cures.Explanation, bad: torch.Tensor | None = None) -> Origin:
        """Of the operation that is running. Inside one of torch's gradient formulas, of its forward operation."""
        node, place, module = torch._C._current_autograd_node(), place_of(_stack()), self._module()
        if node is None or torch.is_grad_enabled():  # with gradients on, a checkpointed forward is being run again
            return Origin(explanation.kind, op, "forward", place, module, explanation.detail, explanation.cure)
        call = self._calls.get(node._sequence_nr())
        if hasattr(node, "variable"):  # a hook on a weight's gradient
            module = self._model_tensors.get(_storage(node.variable), ("",))[0].rpartition(".")[0] or None
        elif call:
            module = call.module
        if place is None and call and explanation.kind != "constant":
            op, place = _forward_name(node), place_of(call.frames)
            value = None
            if bad is not None and call.input is not None and call.input.shape == bad.shape:
                value = _value_at(call.input, bad.shape, int(bad.flatten().nonzero()[0]))
            explanation = cures.of_gradient(op, value) or explanation
        return Origin(explanation.kind, op, "backward", place, module, explanation.detail, explanation.cure)


def origin_of_traceback(error: BaseException, module: str | None) -> Origin:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return Origin("raised", None, "forward", place_of(reversed(frames)), module, cure=cures.of_exception(error))


def _precedence(origin: Origin) -> tuple[int, bool]:
    """Of two constants, a -inf is likely to be a mask."""
    return PRECEDENCE[origin.kind], origin.kind == "constant" and "-inf" in origin.detail


def _foremost(origins: Iterable[Origin | None]) -> Origin | None:
    return min((origin for origin in origins if origin), key=_precedence, default=None)


def _stack() -> list[Frame]:
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back  # type: ignore[assignment]
    return frames


def _forward_name(node: Any) -> str:
    name = re.sub(r"Backward\d*$", "", node.name())
    is_users = isinstance(node, torch.autograd.function.BackwardCFunction)
    return name if is_users else re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not func._schema.is_mutable and "batch_norm" not in func._schema.name:
        return []
    given = named_arguments(func, args, kwargs)
    names = [
        argument.name for argument in func._schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    names += ["running_mean", "running_var"]  # which the schemas of batch_norm do not declare
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if _is_traced(leaf)]


def _is_traced(value: Any) -> Any:
    plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
    return plain and (value.is_floating_point() or value.is_complex()) and value.element_size() > 1


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage()._cdata


def _is_finite(tensor: Any) -> bool:
    """A sum is far quicker than `isfinite`, which is needed only to rule out an overflow of the sum."""
    return math.isfinite(abs(tensor.sum().item())) or bool(tensor.isfinite().all())


def _value_at(operand: Any, shape: torch.Size, place: int | None) -> float:
    """An operand's entry behind the output's entry `place`; without one, its largest."""
    if not isinstance(operand, torch.Tensor):
        return float(operand)
    operand = operand.detach().abs() if operand.is_complex() else operand.detach()
    if place is not None:
        with suppress(RuntimeError):
            return float(operand.expand(shape).flatten()[place])
    finite = operand[operand.isfinite()]
    return float(finite[finite.abs().argmax()]) if finite.numel() else 0.0


def _true_size(func: Any, args: Any, kwargs: Any) -> float:
    """The largest result when the operation is run in fp32; 0 if that fails too."""
    with suppress(Exception):
        wide = tree_map_only(torch.Tensor, lambda t: t.float().clone() if t.is_floating_point() else t, args)
        result = tree_leaves(func(*wide, **{key: value for key, value in kwargs.items() if key != "dtype"}))[0]
        return abs(_value_at(result, result.shape, None)) if result.isfinite().all() else 0.0
    return 0.0
