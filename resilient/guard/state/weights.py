"""The model's tensors, by their names in the user's module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from resilient.guard import rng
from resilient.guard.parallel.shards import is_sharded, local
from resilient.guard.state.forward.buffers import Buffers
from resilient.guard.state.forward.loss_state import Exposed, ForwardState
from resilient.guard.state.forward.saved_tensors import holds_plain_values
from resilient.guard.state.models import Models
from resilient.guard.state.objective import Objective
from resilient.guard.torch_internals.names import (
    BatchNorm,
    foreach_mul_,
    foreach_norm,
)

LONGEST_DOT = 2**31 - 1  # elements; cuBLAS counts them in 32 bits
REQUIRES_GRAD, PARAMS = attrgetter("requires_grad"), itemgetter("params")


def has_sparse_gradients(module: nn.Module) -> bool:
    return any(isinstance(m, (nn.Embedding, nn.EmbeddingBag)) and m.sparse for m in module.modules())


def squared_norm(flat: torch.Tensor) -> torch.Tensor:
    """In fp32."""
    if flat.dtype == torch.float32 and flat.numel() <= LONGEST_DOT:
        return flat.dot(flat)
    return torch.linalg.vector_norm(flat, dtype=torch.promote_types(flat.dtype, torch.float32)).float().square()


def total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    norms = foreach_norm(tensors)
    return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def squared_total(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """In fp32 on `device`, of tensors of any types and on any devices."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    squares = [torch.zeros((), device=device)] * (not groups)
    for (_, dtype), group in groups.items():
        norms = foreach_norm(group, 2, dtype=torch.promote_types(dtype, torch.float32))
        squares.append(torch.stack(norms).square().sum().to(device, torch.float32))
    return sum(squares[1:], squares[0])


class Weights:
    """Owns the knowledge of which parameters are trained, which move in other ways, and which are frozen.

    `parameters`, `trained` and `trained_by` hold the objects that the optimizers know. The methods give plain tensors,
    which under FSDP are this rank's shards.
    """

    def __init__(self, models: Models, objectives: Sequence[Objective]) -> None:
        self.models, self.module, self._objectives = models, models.module, objectives
        self.buffers = Buffers(models)
        self.trained: dict[str, nn.Parameter] = {}
        self.trained_by: dict[Objective, dict[str, nn.Parameter]] = {}
        self.moving: Counter[str] = Counter()  # frozen parameters, with the checks that have found each changed
        self.mirrors: set[str] = set()  # frozen parameters that it is likely to change, such as a teacher's
        self.parameters: dict[str, nn.Parameter] = {}
        self.sharded = False
        self._layout: object = None
        self.refresh()

    def is_outdated(self) -> bool:
        return self._present_layout() != self._layout

    def refresh(self) -> bool:
        """Follow the user's freezing and unfreezing, and new groups in the optimizer; whether anything has changed."""
        if not self.is_outdated():
            return False
        self._list_the_model()
        self._layout = self._present_layout()
        before = set(map(id, self.trained.values()))
        for objective in self._objectives:
            held = {id(p) for p in objective.parameters() if objective.trains(p)}
            held |= {id(p) for p in self.trained_by.get(objective, {}).values()}
            self.trained_by[objective] = {name: p for name, p in self.parameters.items() if id(p) in held}
            before |= held
        self.trained = {name: p for name, p in self.parameters.items() if id(p) in before}
        self.moving = Counter({n: k for n, k in self.moving.items() if n in self.parameters and n not in self.trained})
        self.mirrors = set() if self.is_lazy() else self._copies_of_trained()
        self.buffers.others = self._forward_state()
        return True

    def _forward_state(self) -> ForwardState:
        likely = {**self.models.parameters_beside(), **{name: self.parameters[name] for name in self.mirrors}}
        frozen: dict[torch.Tensor, bool] = dict.fromkeys(self.parameters.values(), False)
        frozen |= dict.fromkeys(likely.values(), True)
        for parameter in self.trained.values():
            del frozen[parameter]
        modules = self.models.named_modules().values()
        loadable = [own for own in modules if type(own).set_extra_state is not nn.Module.set_extra_state]
        objects = [own for own in self.models.others.values() if not isinstance(own, nn.Module)]
        exposed = [Exposed(own.get_extra_state, own.set_extra_state) for own in loadable]
        exposed += [Exposed(own.state_dict, own.load_state_dict) for own in objects]
        return ForwardState(modules, frozen, exposed)

    def _present_layout(self) -> object:
        layout = [] if self._objectives[0].swings else list(map(REQUIRES_GRAD, self.parameters.values()))
        for objective in self._objectives:
            for optimizer in objective.optimizers:
                layout += map(len, map(PARAMS, optimizer.param_groups))
        return layout

    def _list_the_model(self) -> None:
        self.models.reshard()
        modules = self.models.named_modules()
        held = [parameter for objective in self._objectives for parameter in objective.parameters()]
        self.parameters = {name: p for name, p in self.models.named_parameters(held).items() if holds_plain_values(p)}
        self.sharded = any(map(is_sharded, self.parameters.values()))
        self.devices = {parameter.device for parameter in self.parameters.values()}
        self._is_spread = len(self.devices) > 1
        rng.follow(self.devices)
        self.module_names = {id(module): name for name, module in modules.items()}
        self.smallest_batch = 2 if any(isinstance(module, BatchNorm) for module in modules.values()) else 1
        self._sparse = has_sparse_gradients(self.module)
        self._with_extra_state = {
            name: m
            for name, m in self.module.named_modules()
            if type(m).get_extra_state is not nn.Module.get_extra_state
        }

    def is_lazy(self) -> bool:
        return any(map(is_lazy, self.parameters.values()))

    def _copies_of_trained(self) -> set[str]:
        """Frozen parameters that may be a teacher's or a target network's, which move before any check has seen it.

        Such a network has the shapes of the trained one. A frozen backbone has others, or is much larger.
        """
        frozen = {name: p for name, p in self.parameters.items() if name not in self.trained}
        shapes = {p.shape for p in self.trained.values()}
        owners = {name.rpartition(".")[0] for name, p in frozen.items() if p.shape not in shapes}
        alike = {name: p for name, p in frozen.items() if name.rpartition(".")[0] not in owners}
        small = sum(p.numel() for p in alike.values()) <= 2 * sum(p.numel() for p in self.trained.values())
        return set(alike) if small else set()

    def gradients(self, objective: Objective) -> list[torch.Tensor]:
        """Of the parameters that it trains; of a sparse gradient, its values."""
        trained = self.trained_by[objective].values()
        if self.sharded:
            return [local(gradient) for p in trained if (gradient := p.grad) is not None]
        if self._sparse:
            for parameter in trained:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
            return [p.grad.values() if p.grad.is_sparse else p.grad for p in trained if p.grad is not None]
        return [gradient for p in trained if (gradient := p.grad) is not None]

    def unscaled_norm(
        self, objective: Objective, loss_scale: float, absent: Sequence[nn.Parameter] = ()
    ) -> torch.Tensor | None:
        """Unscales the gradients in place, and measures them as `clip_grad_norm_` does. None if there are none."""
        gradients = self.gradients(objective)
        if gradients and loss_scale != 1:
            foreach_mul_(gradients, 1 / loss_scale)
        if absent:
            zeros = {id(parameter.grad) for parameter in absent}
            gradients = [gradient for gradient in gradients if id(gradient) not in zeros]
        try:
            if self._is_spread and gradients:
                return squared_total(gradients, gradients[0].device).sqrt()
            return total_norm(gradients) if gradients else None
        except NotImplementedError:
            if self._sparse:
                raise
            self._sparse = True  # as from F.embedding, which no module shows
            return self.unscaled_norm(objective, 1.0, absent)

    def rounding(self) -> float:
        """The relative precision of the coarsest trained weights."""
        return max((torch.finfo(parameter.dtype).eps for parameter in self.trained.values()), default=0.0)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None  # a zeroed gradient would still move AdamW

    def can_change(self) -> dict[str, torch.Tensor]:
        return {**self.changing_parameters(), **self.buffers.named()}

    def changing_parameters(self) -> Mapping[str, torch.Tensor]:
        if not (self.moving or self.mirrors or self.sharded):
            return self.trained
        others = {name: self.parameters[name] for name in sorted(self.moving.keys() | self.mirrors)}
        return self.values({**self.trained, **others})

    def values(self, parameters: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
        return {name: local(parameter) for name, parameter in parameters.items()} if self.sharded else parameters

    def reshard(self) -> None:
        """Before the weights are changed, or the module's own parameters are read."""
        if self.sharded:
            self.models.reshard()

    def frozen(self) -> dict[str, torch.Tensor]:
        """Those that no snapshot holds."""
        changing = self.changing_parameters()
        return {name: local(p) for name, p in self.parameters.items() if name not in changing}

    def shared(self) -> dict[str, torch.Tensor]:
        """All that should be equal on every replica."""
        return {**self.values(self.parameters), **self.buffers.named()}

    def state_keys(self) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
        """The module's `state_dict()` as keys that stand for a shared tensor's name, and copies of the rest."""
        self.reshard()
        names = {id(tensor): name for name, tensor in {**self.parameters, **self.buffers.named()}.items()}
        state = {key: t for key, t in self.module.state_dict(keep_vars=True).items() if isinstance(t, torch.Tensor)}
        rest = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items() if id(tensor) not in names}
        return {key: names[id(tensor)] for key, tensor in state.items() if key not in rest}, rest

    def state_dict(self) -> dict[str, Any]:
        extra = {name: module.get_extra_state() for name, module in self._with_extra_state.items()}
        return {"tensors": self.can_change(), "extra": extra}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reshard()
        for name, tensor in self.shared().items():
            saved = state["tensors"].get(name)
            if saved is not None and saved.shape == tensor.shape and saved.data_ptr() != tensor.data_ptr():
                tensor.copy_(saved)
        for name, extra in state["extra"].items():
            self._with_extra_state[name].set_extra_state(extra)
