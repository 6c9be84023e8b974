"""The guard, with the few further calls that only the trainer makes. All are collective."""

from __future__ import annotations

from typing import Any

import torch

from resilient.errors import InputError
from resilient.guard.guard import Guard
from resilient.guard.history import MODEL, History
from resilient.guard.parts import Parts
from resilient.guard.snapshots import Snapshot
from resilient.packing import Packed, pack
from resilient.trainer.checkpoint import Checkpoint


class TrainerGuard(Guard):
    @property
    def parts(self) -> Parts:
        return self._parts

    @property
    def history(self) -> History:
        return self._history

    def announce(self, news: Any) -> None:
        """Every rank gets `news` from `take_news` once the present window has closed."""
        self._outbox.append(news)

    def take_news(self) -> list[Any]:
        news, self._inbox = self._inbox, []
        return news

    def begin(self, trusted: bool) -> None:
        self._start(trusted)

    def checkpoint(self, own: dict[str, Any]) -> tuple[Checkpoint, Snapshot | None] | None:
        """On the first rank, the present state and the snapshot whose memory it uses. Without one it is live."""
        parts, snapshot = self._parts, self._history.snapshot()
        if not parts.ranks.first:
            return None
        state = snapshot.state if snapshot else parts.rewound.capture()
        everything = pack({"model": {"tensors": parts.weights.shared()}})
        model = {**state.skeleton["model"], **everything.skeleton["model"]}
        whole = Packed({**state.skeleton, "model": model}, {**everything.tensors, **state.tensors})
        keys, rest = parts.weights.state_keys()
        kept = {**parts.kept.state_dict(), **own, "optimizer": type(parts.optimizer).__name__}
        return Checkpoint(parts.clock.step, whole, keys, rest, kept), snapshot

    def misfit(self, checkpoint: Checkpoint) -> str | None:
        """Why a checkpoint does not belong to this model and optimizer. Not collective."""
        parts = self._parts
        saved = {n.removeprefix(MODEL): t.shape for n, t in checkpoint.state.tensors.items() if n.startswith(MODEL)}
        for name, parameter in parts.weights.parameters.items():
            if saved.get(name) != parameter.shape:
                found = tuple(saved[name]) if name in saved else "absent"
                return f"{name} is {tuple(parameter.shape)} in the model and {found} in the checkpoint"
        if extra := saved.keys() - parts.weights.shared().keys():
            return f"the model has no {min(extra)}"
        optimizer = type(parts.optimizer).__name__
        if checkpoint.kept["optimizer"] != optimizer:
            return f"it holds the state of {checkpoint.kept['optimizer']}, and the optimizer is {optimizer}"
        groups = [len(group["params"]) for group in checkpoint.state.skeleton["optimizer"]["param_groups"]]
        same = groups == [len(group["params"]) for group in parts.optimizer.param_groups]
        return None if same else "its optimizer holds other parameters"

    def resume(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Load the first rank's checkpoint everywhere, and return what it kept."""
        parts = self._parts
        if why := parts.ranks.share(checkpoint and self.misfit(checkpoint)):
            raise InputError(f"the checkpoint is from another set-up ({why}); use a new run_dir")
        kept, rest = parts.ranks.share(checkpoint and (checkpoint.kept, checkpoint.rest))  # type: ignore[misc]
        parts.kept.load_state_dict(kept)
        parts.ema.adopt()
        parts.rewound.restore(checkpoint.state if checkpoint else None)
        self._restore_private_buffers(rest)
        return kept

    def _restore_private_buffers(self, rest: dict[str, torch.Tensor]) -> None:
        parts = self._parts
        modules = dict(parts.weights.module.named_modules())
        for key, tensor in rest.items():
            path, _, name = key.rpartition(".")
            if path in modules and name in modules[path]._buffers:
                modules[path]._buffers[name] = tensor.to(parts.ranks.device, copy=True)
