"""The named registry of state that feeds snapshots, checkpoints and the repair of a rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from resilient.guard.policy import Ledger
from resilient.guard.ranks import Ranks
from resilient.guard.weights import Weights
from resilient.packing import Packed, pack


class Clock:
    """`step` counts the updates in the surviving history."""

    def __init__(self) -> None:
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]


class Books:
    """Holds the present `Ledger`."""

    def __init__(self) -> None:
        self.ledger = Ledger()

    def state_dict(self) -> dict[str, Any]:
        return self.ledger._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ledger = Ledger(**state)


class Registry:
    """Objects with `state_dict` and `load_state_dict`. Loading is strict: a missing part is an error."""

    def __init__(self, **parts: Any) -> None:
        self.parts = {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := self.parts.keys() - state.keys():
            raise KeyError(f"the saved state lacks {', '.join(sorted(missing))}")
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class RewoundState(Registry):
    """All that a rollback rewinds. It is equal on every rank, so one rank's copy serves all."""

    def __init__(self, ranks: Ranks, model: Weights, **parts: Any) -> None:
        super().__init__(model=model, **parts)
        self.ranks, self.weights = ranks, model

    def capture(self, frozen_too: bool = False) -> Packed:
        """The live tensors, not copies."""
        state = self.state_dict()
        if frozen_too:
            state["model"]["tensors"] = self.weights.shared()
        return pack(state)

    def restore(self, saved: Packed | None, source: int = 0) -> None:
        """Load on every rank what `source` holds, into the tensors that are already there. Collective."""
        self.load_state_dict(self.receive(saved, self.capture(frozen_too=True).tensors, source).unpack())
        for parameter, state in self.weights.optimizer.state.items():
            for key, value in state.items():  # a fused optimizer pairs them by position in memory: channels_last
                if _is_laid_out_otherwise(value, parameter):
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    @torch.no_grad()
    def receive(self, saved: Packed | None, live: Mapping[str, torch.Tensor], source: int = 0) -> Packed:
        sending = saved is not None and self.ranks.rank == source
        outline: Any = (saved.skeleton, {name: _form(t) for name, t in saved.tensors.items()}) if saved else None
        skeleton, forms = self.ranks.share(outline, source)
        tensors = {}
        for name, form in forms.items():
            target = live.get(name)
            if target is None or _form(target) != form:
                target = torch.empty(form[0], dtype=form[1])
            if saved and sending and saved.tensors[name].data_ptr() != target.data_ptr():
                target.copy_(saved.tensors[name])
            tensors[name] = target
        self.ranks.broadcast(list(tensors.values()), source)
        return Packed(skeleton, tensors)


def _is_laid_out_otherwise(value: Any, parameter: torch.Tensor) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and value.shape == parameter.shape and value.stride() != parameter.stride()


def _form(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.dtype
