"""Turns an engine's state into a checkpoint, and back. Both are collective."""

from __future__ import annotations

from typing import Any

import torch

from resilient.errors import InputError
from resilient.guard.engine import Engine
from resilient.guard.state.registry import MODEL, TrainState, is_kept
from resilient.guard.state.snapshots import Snapshot
from resilient.packing import Packed, pack
from resilient.trainer.checkpoints import frozen
from resilient.trainer.checkpoints.files import Checkpoint


def capture(engine: Engine, trainers_own: dict[str, Any]) -> tuple[Checkpoint, Snapshot | None] | None:
    """On the first rank, the present state and the snapshot whose memory it uses. Without one it is live.

    Its tensors may be read only after the snapshot's `wait`.
    """
    state, snapshot = engine.state, engine.history.snapshot()
    if not engine.ranks.first:
        return None
    changing = snapshot.arriving if snapshot else state.packed()
    with_frozen = pack({"model": {"tensors": state.weights.shared()}})
    model = {**changing.skeleton["model"], **with_frozen.skeleton["model"]}
    whole = Packed({**changing.skeleton, "model": model}, {**with_frozen.tensors, **changing.tensors})
    keys, rest = state.weights.state_keys()
    not_rewound = {**state.save(is_kept), **trainers_own, "optimizer": state.objective.optimizer_name}
    unmoved = state.weights.frozen()
    apart = frozenset(unmoved if frozen.worth_sharing(unmoved, state.weights.shared()) else ())
    return Checkpoint(state.step, whole, keys, rest, not_rewound, frozen=apart), snapshot


def load(engine: Engine, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Load the first rank's checkpoint everywhere. Returns its `kept`, which holds the trainer's own values too."""
    state, ranks = engine.state, engine.ranks
    if why := ranks.share(checkpoint and _misfit(checkpoint, state)):
        raise InputError(f"the checkpoint is from another set-up ({why}); use a new run_dir")
    not_rewound, rest = ranks.share(checkpoint and (checkpoint.kept, checkpoint.rest))  # type: ignore[misc]
    state.load(is_kept, not_rewound)
    state.ema.adopt()
    engine.history.restore(checkpoint.state if checkpoint else None)
    _load_private_buffers(state.weights.module, rest, ranks.device)
    return not_rewound


def _misfit(checkpoint: Checkpoint, state: TrainState) -> str | None:
    """Why a checkpoint does not belong to this model and optimizer."""
    saved = {n.removeprefix(MODEL): t.shape for n, t in checkpoint.state.tensors.items() if n.startswith(MODEL)}
    for name, parameter in state.weights.parameters.items():
        if saved.get(name) != parameter.shape:
            found = tuple(saved[name]) if name in saved else "absent"
            return f"{name} is {tuple(parameter.shape)} in the model and {found} in the checkpoint"
    if extra := saved.keys() - state.weights.shared().keys():
        return f"the model has no {min(extra)}"
    if checkpoint.kept["optimizer"] != (optimizer := state.objective.optimizer_name):
        return f"it holds the state of {checkpoint.kept['optimizer']}, and the optimizer is {optimizer}"
    groups = [len(group["params"]) for group in checkpoint.state.skeleton["optimizer"]["param_groups"]]
    same = groups == [len(group["params"]) for group in state.objective.parameter_groups]
    return None if same else "its optimizer holds other parameters"


def _load_private_buffers(model: torch.nn.Module, rest: dict[str, torch.Tensor], device: torch.device) -> None:
    modules = dict(model.named_modules())
    for key, tensor in rest.items():
        path, _, name = key.rpartition(".")
        if path in modules and name in modules[path]._buffers:
            modules[path]._buffers[name] = tensor.to(device, copy=True)
