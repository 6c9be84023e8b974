"""One line that puts the guard into another library's trainer. A library is imported only for its own trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from resilient.common import agent_link
from resilient.errors import InputError
from resilient.integrations.protect_options import Options

__all__ = ["protect"]
T = TypeVar("T")


def protect(
    trainer: T,
    precision: str | None = None,
    *,
    clip: str | Mapping[str, Any] | None = None,
    ema_decay: float | None = None,
    loss_scale: Mapping[str, Any] | None = None,
    recovery: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> T:
    """Protect a transformers, TRL or Lightning trainer, and return it. Call it on every rank, before it trains.

    The options are those of `Guard`. Without them, the trainer's own precision and clipping hold, and there is no EMA.
    A second call changes only the options that it gives. Where the guard cannot run a step again, it falls back to
    `watch` and says so. Only `recovery` and `folder` can then be given.

    Raises:
        InputError: With the reason, if this trainer cannot be protected, or not with these options.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"}
    if "transformers" in packages:
        from resilient.integrations.transformers.adapter import install
        from resilient.integrations.transformers.resuming import resume_after_restarts
    elif packages & {"lightning", "pytorch_lightning"}:
        from resilient.integrations.lightning.adapter import install
        from resilient.integrations.lightning.resuming import resume_after_restarts
    else:
        raise InputError(
            f"protect takes a transformers, TRL or Lightning Trainer, not a {type(trainer).__name__}; "
            "for a loop of your own, use resilient.Guard"
        )
    earlier = getattr(trainer, "_resilient_options", Options())
    options = earlier.updated(
        precision=precision,
        clip=clip,
        ema_decay=ema_decay,
        loss_scale=loss_scale,
        recovery=recovery,
        state=state,
        folder=folder,
    )
    install(trainer, options)
    if agent_link.current() and not hasattr(trainer, "_resilient_options"):
        resume_after_restarts(trainer)
    vars(trainer)["_resilient_options"] = options
    return trainer
