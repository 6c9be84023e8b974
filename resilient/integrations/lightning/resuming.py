"""Resumes a Lightning `Trainer` after a restart."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from resilient.integrations.lightning.support import package_of
from resilient.integrations.resuming import absolute, checkpoints, stamp_of, where_to_start


def resume_after_restarts(trainer: Any) -> None:
    trainer.fit = partial(_fit, trainer, trainer.fit)
    trainer.strategy.save_checkpoint = partial(_save, trainer, trainer.strategy.save_checkpoint)


def _fit(trainer: Any, fit: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    place = list(inspect.signature(package_of(trainer).Trainer.fit).parameters).index("ckpt_path") - 1
    given = arguments[place] if len(arguments) > place else options.get("ckpt_path")
    given = str(given) if given else None
    if (start := where_to_start(given, trainer.world_size)) == given:
        return fit(*arguments, **options)
    if len(arguments) > place:
        return fit(*arguments[:place], start, *arguments[place + 1 :], **options)
    return fit(*arguments, **options | {"ckpt_path": start})


def _save(
    trainer: Any, save: Callable[..., None], /, checkpoint: Any, filepath: Any, *arguments: Any, **options: Any
) -> None:
    """A sharded checkpoint is a folder. A file may be written later, by a thread."""
    can_resume = trainer.state.fn == "fit" and "optimizer_states" in checkpoint
    old_stamp = stamp_of(path := absolute(filepath))
    checkpoints().overwrite(path)
    trainer.strategy.barrier()
    save(checkpoint, filepath, *arguments, **options)
    trainer.strategy.barrier()
    if can_resume:
        checkpoints().add(path, None if Path(path).is_dir() else path, old_stamp)
