"""Every use of a private name of transformers and TRL."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from resilient.common.private_names import Library
from resilient.integrations.hooks import Name, View, replaced

transformers = import_module("transformers")  # mypy would take minutes to follow an import statement
TRANSFORMERS = Library(f"transformers {transformers.__version__}", tested="5.3 and 5.27")
LOOPS = ("train", "_inner_training_loop", "_run_epoch")  # each calls the next
INNER_LOOP = LOOPS[1]
LOSS_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
TRL_TALLIES = ("_metrics", "_total_train_tokens", "entropy_coef", "_last_world_entropy", "_entropy_window_stats")
VLLM_SYNCED_AT = ("_last_loaded_step", "_last_vllm_sync_step")


class Internals(View):
    """Of a `Trainer`, or of its class."""

    inner_training_loop = Name(INNER_LOOP, "batch_size resume_from_checkpoint trial")
    prepare_for_training = Name("_prepare_for_training", "max_steps train_dataloader resume_from_checkpoint")
    run_epoch = Name(
        "_run_epoch",
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
    )
    get_batch_samples = Name("get_batch_samples", "epoch_iterator num_batches device")
    get_num_items_in_batch = Name("_get_num_items_in_batch", "batch_samples device")
    training_step = Name("training_step", "model inputs num_items_in_batch")
    clip_grad_norm = Name("_clip_grad_norm", "model")
    get_grad_norm = Name("_get_grad_norm", "model grad_norm")
    get_learning_rate = Name("_get_learning_rate")
    maybe_log_save_evaluate = Name("_maybe_log_save_evaluate")
    get_output_dir = Name("_get_output_dir", "trial")
    save_checkpoint = Name("_save_checkpoint", "model trial")
    save_optimizer_and_scheduler = Name("_save_optimizer_and_scheduler", "output_dir")
    save_rng_state = Name("_save_rng_state", "output_dir")
    load_rng_state = Name("_load_rng_state")

    @property
    def loss_sum(self) -> Any:
        """Since the last log. The loop makes it after the guard has taken over, so it is checked only here."""
        try:
            return self.root._tr_loss
        except AttributeError:
            raise TRANSFORMERS.lacks("Trainer._tr_loss") from None

    @property
    def trl_tokens(self) -> int | None:
        """None unless it is one of TRL's trainers that count them."""
        return getattr(self.root, "_total_train_tokens", None)

    def set_trl_tokens(self, tokens: int) -> None:
        self.root._total_train_tokens = tokens
        self.root._metrics["train"]["num_tokens"] = [tokens]


class RolloutBuffer:
    """Of one of TRL's trainers that generate in `_prepare_inputs`. Its cursor counts the micro-batches served."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._own = trainer, vars(trainer)
        self._cursor = "_buffer_step" if "_buffer_step" in self._own else "_step"

    @staticmethod
    def is_in(trainer: Any) -> bool:
        return "_buffered_inputs" in vars(trainer) and bool(vars(trainer).keys() & {"_step", "_buffer_step"})

    def runs_out_within(self, batches: int) -> bool:
        args = self._trainer.args
        slices = getattr(args, "steps_per_generation", args.gradient_accumulation_steps)
        left = -self._own[self._cursor] % (slices * self._own.get("num_iterations", 1))
        return self._own["_buffered_inputs"] is None or left < batches

    def discard(self, cursor: int) -> None:
        """vLLM's copy of the weights is then outdated too, whichever step it is from."""
        self._own.update({name: -(2**62) for name in VLLM_SYNCED_AT if name in self._own})
        self._own.update({"_buffered_inputs": None, self._cursor: cursor})

    def serve(self, prompts: Any) -> tuple[Any, int]:
        """The next rollouts, and the cursor as the rest of the step would find it. The cursor itself moves on."""
        own, start = self._own, time.perf_counter()
        following = own[self._cursor] + 1
        with replaced(self._trainer.args, ignore_data_skip=True):  # or TRL would guess the cursor from the step
            rollouts = self._trainer._prepare_inputs(prompts)
        if "_current_train_step_time" in own:
            own["_current_train_step_time"] += time.perf_counter() - start
        cursor, own[self._cursor] = own[self._cursor], following
        return rollouts, cursor

    def bypassed(self, serve: Callable[[Any], Any], cursor: int | None = None) -> AbstractContextManager[None]:
        """A step in here gets its rollouts from `serve`, and does not move the cursor."""
        cursor = self._own[self._cursor] if cursor is None else cursor
        return replaced(self._trainer, _prepare_inputs=serve, **{self._cursor: cursor})


def check() -> None:
    TRANSFORMERS.require(transformers.Trainer, "Trainer", Internals.paths())
