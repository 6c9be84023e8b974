"""Resumes a transformers `Trainer` after a restart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from resilient.integrations.resuming import absolute, checkpoints, stamp_of, where_to_start
from resilient.integrations.transformers.internals import Internals, transformers


def resume_after_restarts(trainer: Any) -> None:
    internals = Internals(trainer)
    trainer.train = partial(_train, trainer, trainer.train)
    internals.save_checkpoint = partial(_save, trainer, internals.save_checkpoint)
    internals.save_rng_state = partial(_save_last_part, trainer, internals.save_rng_state)


def _train(
    trainer: Any, train: Callable[..., Any], /, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any
) -> Any:
    """A search for hyperparameters draws other ones after a restart, so its trials start again."""
    given = resume_from_checkpoint
    if given is True:
        given = transformers.trainer_utils.get_last_checkpoint(trainer.args.output_dir)
    given = str(given) if given else None
    if trainer.hp_search_backend is not None or (start := where_to_start(given, trainer.args.world_size)) == given:
        start = resume_from_checkpoint
    if arguments:
        return train(start, *arguments, **options)
    return train(resume_from_checkpoint=start, **options) if start else train(**options)


def _save(trainer: Any, save: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
    checkpoints().overwrite(absolute(Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")))
    save(*arguments, **options)


def _save_last_part(trainer: Any, save: Callable[[str], None], /, output_dir: str) -> None:
    """After it, the first rank writes the trainer's state, and deletes older checkpoints."""
    save(output_dir)
    old_stamp = stamp_of(state := absolute(Path(output_dir, "trainer_state.json")))
    trainer.accelerator.wait_for_everyone()
    checkpoints().add(absolute(output_dir), state, old_stamp)
