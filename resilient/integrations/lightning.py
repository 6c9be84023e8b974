"""Protects a Lightning `Trainer`, of either package. Its own loops run; the guard takes backward and the update."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from resilient.errors import InputError
from resilient.guard.layouts import guess_size
from resilient.integrations.backward import with_own_backward, without_gradient
from resilient.integrations.driver import Driver, finite_or
from resilient.integrations.hooks import do_nothing, moved_hook, replaced
from resilient.integrations.lightning_rewind import Rewinder
from resilient.integrations.record import Record, as_data, from_data
from resilient.integrations.tallies import Place

log = logging.getLogger("resilient")
TESTED = "2.4 and 2.6"
KEY = "resilient"  # of the guard's state in a checkpoint
HOOKS = {
    "_run": "",
    "_run_stage": "",
    "_checkpoint_connector.dump_checkpoint": "weights_only",
    "_checkpoint_connector.restore_training_state": "",
    "_checkpoint_connector._loaded_checkpoint": "",
    "_logger_connector._current_fx": "",
    "fit_loop.on_advance_end": "",
    "fit_loop.epoch_progress": "",
    "fit_loop.epoch_loop.run": "data_fetcher",
    "fit_loop.epoch_loop.reset": "",
    "fit_loop.epoch_loop.on_run_start": "data_fetcher",
    "fit_loop.epoch_loop.val_loop.run": "",
    "fit_loop.epoch_loop._batches_that_stepped": "",
    "fit_loop.epoch_loop._results": "",
    "fit_loop.epoch_loop._should_accumulate": "",
    "fit_loop.epoch_loop.automatic_optimization.run": "optimizer batch_idx kwargs",
    "fit_loop.epoch_loop.automatic_optimization._training_step": "kwargs",
    "fit_loop.epoch_loop.automatic_optimization._make_zero_grad_fn": "batch_idx optimizer",
    "fit_loop.epoch_loop.automatic_optimization._optimizer_step": "batch_idx",
    "precision_plugin._after_closure": "",
    "precision_plugin._clip_gradients": "",
}
MIXED = {"16-mixed": "fp16", "bf16-mixed": "bf16"}
GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
METRIC_FIELDS = (
    "value", "has_reset", "_update_count", "_computed", "_forward_cache", "_to_sync", "_should_unsync", "_enable_grad",
)  # fmt: skip
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))


def install(trainer: Any) -> None:
    _refuse(_unsupported_trainer(trainer) or _unsupported_module(trainer, trainer.lightning_module))
    if not hasattr(trainer, "_resilient_options"):  # unlike closures, these can be pickled for ddp_spawn
        trainer._run = partial(_run, trainer)
        trainer._checkpoint_connector.dump_checkpoint = partial(_dump_checkpoint, trainer)
        trainer._resilient_state = None  # of the guard, between two fits


def _package(trainer: Any) -> Any:
    old = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    return import_module("pytorch_lightning" if old else "lightning.pytorch")


def _refuse(reason: str | None) -> None:
    if reason:
        raise InputError(f"this Lightning Trainer cannot be protected: {reason}")


def _unsupported_trainer(trainer: Any) -> str | None:
    strategies, name = {kind.__name__ for kind in type(trainer.strategy).__mro__}, type(trainer.strategy).__name__
    if "DeepSpeedStrategy" in strategies:
        return "DeepSpeed runs its own backward and update, and splits the state over the ranks"
    if not strategies & {"SingleDeviceStrategy", "DDPStrategy"} or any("XLA" in kind for kind in strategies):
        return f"{name} shards the model or runs its own update; use one device, or strategy='ddp'"
    package, plugin = _package(trainer), trainer.precision_plugin
    if hook := moved_hook(trainer, HOOKS):
        return f"Lightning {package.__version__} has no Trainer.{hook}; the tested versions are {TESTED}"
    ours = ("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision")
    known = next(kind for kind in type(plugin).__mro__ if kind.__module__.startswith(package.__name__))
    return None if known.__name__ in ours else f"the state of {known.__name__} cannot be rewound; use bf16-mixed"


def _unsupported_module(trainer: Any, module: Any) -> str | None:
    if module is None:
        return None
    if not module.automatic_optimization:
        return (
            "with manual optimization, training_step updates the weights itself, before the gradient can be checked; "
            "use automatic optimization, or resilient.Guard in a loop of your own"
        )
    if _package(trainer).utilities.signature_utils.is_param_in_hook_signature(
        module.training_step, "dataloader_iter", explicit=True
    ):
        return "training_step takes dataloader_iter, so there is no batch to run a second time"
    return None


def _dump_checkpoint(trainer: Any, weights_only: bool | None = None) -> dict[str, Any]:
    connector, state = trainer._checkpoint_connector, trainer._resilient_state
    state = state() if callable(state) else state  # first, since it brings the scaler up to date
    checkpoint = type(connector).dump_checkpoint(connector, weights_only)
    return checkpoint | {KEY: as_data(state)} if state and "optimizer_states" in checkpoint else checkpoint


def _run(trainer: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    run, connector = partial(type(trainer)._run, trainer, model, *arguments, **options), trainer._checkpoint_connector
    if trainer.state.fn != "fit":
        return run()
    _refuse(_unsupported_trainer(trainer) or _unsupported_module(trainer, model))
    restore, run_stage = connector.restore_training_state, trainer._run_stage
    if trainer.lightning_module is not model:
        trainer._resilient_state = None

    def restore_with_guard() -> None:
        restore()
        if checkpoint := connector._loaded_checkpoint:
            trainer._resilient_state = checkpoint.get(KEY) and from_data(checkpoint[KEY], connector._ckpt_path)

    def run_protected() -> Any:
        with ExitStack() as stack:
            if not trainer.fit_loop.done:
                Run(trainer).take_over(stack)
            return run_stage()

    with replaced(connector, restore_training_state=restore_with_guard), replaced(trainer, _run_stage=run_protected):
        return run()


@dataclass
class Call:
    """One micro-batch as Lightning's loop offered it. The guard may run it again, long afterwards too."""

    batch_idx: int
    last: bool
    arguments: dict[str, Any]  # of training_step
    outputs: dict[str, Any] | None = None
    announced: bool = False  # the hooks before backward have been called
    logged: dict[str, torch.Tensor] = field(default_factory=dict)  # over the parts so far, if it is run in parts
    samples: int = 0  # in those parts


class Run:
    """Owns one call of `fit`: the driver's `Host`, and what Lightning's loop is told about each micro-batch."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.module, self.options = trainer, trainer.lightning_module, trainer._resilient_options
        self._package, self._plugin = _package(trainer), trainer.precision_plugin
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        _refuse(_unsupported_module(trainer, self.module))
        if len(trainer.optimizers) != 1 or type(trainer.optimizers[0]).__name__ == "_MockOptimizer":
            _refuse("configure_optimizers must return one optimizer")
        timeout = getattr(trainer.strategy, "_timeout", None) or timedelta(minutes=30)
        averages = [own._average_model for own in trainer.callbacks if getattr(own, "_average_model", None) is not None]
        options = self.options.in_a_host(
            timeout.total_seconds(), {f"average{n}": own for n, own in enumerate(averages)}
        )
        output = _local(trainer.log_dir or trainer.default_root_dir)
        record = Record(output, options.folder, trainer.is_global_zero, resumed=trainer.global_step > 0)
        self._mixed = MIXED.get(self._plugin.precision)
        caches = bool(self._mixed and self._plugin.autocast_context_manager()._cache_enabled)
        self._cast_cache = partial(_cast_cache, caches)
        self.driver = Driver(
            self, self._as_accelerator(), trainer.strategy.model, trainer.optimizers[0], self._mixed, options, record,
            trainer.global_step, trainer._resilient_state,
        )  # fmt: skip
        self._rewinder = Rewinder(trainer, self.driver, self._package, self._log_news)
        metric = import_module("torchmetrics").Metric
        self._metrics: list[Any] = [module for module in self.module.modules() if isinstance(module, metric)]
        self._run_unprotected = self._loop.run
        self._last_outputs: dict[str, Any] = {"loss": torch.zeros((), device=self.module.device)}
        self._gradients: dict[torch.nn.Parameter, torch.Tensor | None] = {}
        self._call = Call(0, True, {})
        self._has_own_backward = self._overrides(self.module, "backward") or self._overrides(self._plugin, "backward")
        self._hooks_see_gradients = any(
            self._overrides(owner, name) for owner in (self.module, *trainer.callbacks) for name in GRADIENT_HOOKS
        )
        if options.ema_decay is not None:
            trainer.ema_weights = self.driver.ema_weights

    def _as_accelerator(self) -> Any:
        """What the guard asks of Accelerate."""
        return SimpleNamespace(
            device=self.trainer.strategy.root_device, num_processes=self.trainer.world_size, mixed_precision="no",
            native_amp=False, scaler=getattr(self._plugin, "scaler", None), state=None, _optimizers=[],
            distributed_type=SimpleNamespace(value="NO"),
        )  # fmt: skip

    def _overrides(self, owner: object, name: str) -> bool:
        module = getattr(getattr(owner, name, None), "__module__", self._package.__name__) or ""
        return not module.startswith(self._package.__name__)

    def take_over(self, stack: ExitStack) -> None:
        trainer, driver = self.trainer, self.driver
        trainer._resilient_state = driver.state_dict
        stack.callback(lambda: vars(trainer).update(_resilient_state=driver.state_dict()))
        stack.push(lambda _, error, __: driver.close(error))
        stack.enter_context(replaced(self._loop, run=self._run_batch))
        self._rewinder.take_over(stack)

    def _run_batch(self, optimizer: Any, batch_idx: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        trainer, driver = self.trainer, self.driver
        if self._loop._skip_backward:  # the pass of stochastic weight averaging that only renews BatchNorm
            return self._run_unprotected(optimizer, batch_idx, kwargs)
        if optimizer is not driver.optimizer:
            _refuse("the optimizer was replaced during the fit; add a parameter group to it, or call fit again")
        last, self._gradients = not trainer.fit_loop._should_accumulate(), {}
        self._call = call = Call(batch_idx, last, {**kwargs, "batch": None})
        # The guard casts and scales, since it must be able to choose another precision and another scale.
        own = {"scaler": None, "train_step_context": self._cast_cache} if self._mixed else {}
        with replaced(self._plugin, **own):
            report = driver.step(partial(self._loss, call), kwargs["batch"], last, trainer.accumulate_grad_batches)
            if not (last or driver.has_raised):
                self._after_backward()
        if last and not report.applied:
            self._loop.optim_progress.optimizer.step.increment_ready()
            self._loop.optim_progress.optimizer.step.increment_completed()
            call.outputs = None
        for parameter, gradient in self._gradients.items():  # Lightning leaves them for the hooks that follow
            parameter.grad = gradient
        self._log_news()
        return self._outputs(call, checked=last)

    def _outputs(self, call: Call, checked: bool) -> dict[str, Any]:
        """Callbacks expect a result of every batch. The last sound one stands in for one that has failed."""
        outputs, call.outputs = call.outputs, None
        if outputs is None:
            return dict(self._last_outputs)
        if outputs and self.driver.weighted_loss is not None:
            outputs["loss"] = self.driver.weighted_loss
        if outputs and not checked:
            outputs["loss"] = finite_or(outputs["loss"], self._last_outputs["loss"])
        self._last_outputs = outputs or self._last_outputs
        return outputs

    def _loss(self, call: Call, _: Any, batch: Any) -> torch.Tensor:
        """Lightning's own step, without its division by the accumulation, which the guard makes."""
        trainer, driver, results = self.trainer, self.driver, self.trainer.fit_loop.epoch_loop._results
        with replaced(results, batch=batch, batch_size=None), replaced(trainer, accumulate_grad_batches=1):
            result = self._loop._training_step({**call.arguments, "batch": batch})
        loss, accumulation = result.closure_loss, trainer.accumulate_grad_batches
        if not driver.experimenting:
            if not driver.plain:
                self._average_logged(call, results, guess_size(batch))
            share = loss if loss is None or accumulation == 1 else loss / accumulation
            if call is self._call:
                call.outputs = {} if share is None else {"loss": share.detach().clone(), **result.extra}
            if not call.announced:
                call.announced = True
                self._before_backward(call, share)
        if loss is None:  # the module skips this batch, which must not look like a change in the loss
            return without_gradient(self._last_outputs["loss"] * accumulation)
        if self._has_own_backward and loss.requires_grad and not driver.traced:
            backward = partial(self._own_backward, loss, accumulation)
            return with_own_backward(driver, backward, driver.loss_scale / accumulation, call.last)
        return loss

    def _own_backward(self, loss: torch.Tensor, accumulation: int) -> torch.Tensor:
        with torch.autocast(loss.device.type, enabled=False):
            self._plugin.backward(loss / accumulation * self.driver.loss_scale, self.module, self.driver.optimizer)
        return loss

    def _average_logged(self, call: Call, results: Any, samples: int) -> None:
        """Lightning would log the last part's value for the step."""
        if self.driver.weighted_loss is None:
            call.logged, call.samples = {}, 0
        call.samples += samples
        for key, metric in results.items():
            if metric.is_tensor and metric.meta.on_step and metric.meta.fx == "training_step":
                value = metric._forward_cache
                before = call.logged.get(key, value)
                metric._forward_cache = call.logged[key] = before + (value - before) * (samples / call.samples)

    def _before_backward(self, call: Call, loss: torch.Tensor | None) -> None:
        with torch.autocast(self.module.device.type, enabled=False):
            if zero_grad := self._loop._make_zero_grad_fn(call.batch_idx, self.driver.optimizer):
                zero_grad()
            if loss is not None:
                self._plugin.pre_backward(loss, self.module)

    def _after_backward(self) -> None:
        if self._call.outputs:
            self._plugin.post_backward(self._call.outputs["loss"], self.module)

    def _log_news(self) -> None:
        if news := self.driver.record.take_news():
            for logger in self.trainer.loggers:
                logger.log_metrics(news, step=self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    # The driver's Host

    def tallies(self) -> Iterator[Place]:
        own = vars(self.module)
        yield Place(own, own.keys() - MODULE_FIELDS)
        yield from self._logged()

    def _logged(self) -> Iterator[Place]:
        """What `self.log` and torchmetrics have summed."""
        results = self.trainer.fit_loop.epoch_loop._results
        yield Place(results, exact=True)
        yield Place(vars(self.trainer._logger_connector), ["_current_fx"], exact=True)
        for metric in (*results.values(), *self._metrics):
            yield Place(vars(metric), {*metric._defaults, *METRIC_FIELDS} & vars(metric).keys(), exact=True)

    def bookmark(self) -> Callable[[], None]:
        return self._rewinder.bookmark(self._logged())

    def before_redo(self, kept: list[tuple[Any, bool]], correction: float) -> None:
        self._call.outputs = None

    def update(self) -> None:
        """Through the module's `optimizer_step`, with a closure whose work has been done."""
        plugin, outputs, calls = self._plugin, self._call.outputs or self._last_outputs, count()
        self._after_backward()

        def closure() -> torch.Tensor:
            _refuse("the optimizer runs its closure more than once" if next(calls) else None)
            return outputs["loss"]

        def after_closure(*arguments: Any) -> None:
            with replaced(plugin, **{} if self.options.clip is None else {"_clip_gradients": do_nothing}):
                type(plugin)._after_closure(plugin, *arguments)
            if self._hooks_see_gradients:
                self.driver.skip_if_spoilt()

        with replaced(plugin, _after_closure=after_closure):
            self._loop._optimizer_step(self._call.batch_idx, closure)
        self._gradients = {parameter: parameter.grad for parameter in self.driver.parameters}


def _local(folder: str) -> Path | None:
    if "://" in str(folder) and not str(folder).startswith("file://"):
        log.warning("%s is not a local folder, so no report is written there; give protect a folder=", folder)
        return None
    return Path(str(folder).removeprefix("file://"))


@contextmanager
def _cast_cache(enabled: bool) -> Iterator[None]:
    """As in Lightning's autocast, since it decides how the gradient of a weight that is used twice is rounded."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
