"""Turns the recipe, optimizer and scheduler nodes of a config into objects, and checks them without building."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from hydra.utils import instantiate

from resilient.cli.internals import import_object
from resilient.common import torch_errors
from resilient.common.schema import unknown
from resilient.errors import InputError
from resilient.recipe import Recipe

PREVIOUS = "previous"  # the parameter of a recipe's function that is given the metadata of `init_from`
SCHEDULER = "runner.lr_scheduler"
SCHEDULER_LENGTHS = ("T_max", "total_steps", "num_training_steps")


def locate(target: Any, key: str) -> Callable[..., Any]:
    try:
        found = import_object(str(target))
    except (ImportError, ValueError) as error:
        cause = error.__cause__
        missing = isinstance(cause, ModuleNotFoundError) and f"{target}.".startswith(f"{cause.name}.")
        if cause and not missing and not isinstance(cause, AttributeError):
            raise cause from None  # the module is there, and has a bug of its own
        raise InputError(f"{key}={target} cannot be imported; check its spelling and PYTHONPATH") from None
    if not callable(found):
        raise InputError(f"{key}={target} is not a function or a class")
    return found


def accepted_keys(function: Callable[..., Any]) -> dict[str, inspect.Parameter] | None:
    """None if it takes any."""
    parameters = dict(inspect.signature(function).parameters)
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else parameters


def options_of(node: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key != "_target_"}


def check_recipe(node: Mapping[str, Any]) -> None:
    if not node.get("_target_"):
        raise InputError("no recipe is chosen; add +exp=tts (see --help), or ++recipe._target_=my_project.build")
    function = locate(node["_target_"], "recipe._target_")
    if PREVIOUS in node and PREVIOUS in inspect.signature(function).parameters:
        raise InputError(f"recipe.{PREVIOUS} cannot be set: it is the metadata of the run that init_from names")
    if (known := accepted_keys(function)) is not None:
        for key in options_of(node).keys() - known.keys():
            raise unknown("key", f"recipe.{key}", (f"recipe.{name}" for name in known if name != PREVIOUS))
    for name, parameter in inspect.signature(function).parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and name not in (*node, PREVIOUS):
            raise InputError(f"{node['_target_']} needs a value: add ++recipe.{name}=...")


def has_targets(value: Any) -> bool:
    return "'_target_'" in repr(value)


def built(value: Any) -> Any:
    """Hydra builds nested targets."""
    return instantiate(value, _convert_="all") if has_targets(value) else value


def build_recipe(node: Mapping[str, Any], previous: Mapping[str, Any] | None = None) -> Recipe:
    options = {key: built(value) for key, value in options_of(node).items()}
    function = locate(node["_target_"], "recipe._target_")
    if PREVIOUS in inspect.signature(function).parameters:
        # The recipe may extend it, and the original is still to be recorded.
        options[PREVIOUS] = copy.deepcopy(previous)
    recipe = function(**options)
    if not isinstance(recipe, Recipe):
        raise InputError(f"recipe._target_={node['_target_']} must return a Recipe, not a {type(recipe).__name__}")
    return recipe


def build_optimizer(node: Mapping[str, Any], parameters: list[Any], rate: float) -> Any:
    """`parameters` may be groups of them."""
    import torch  # only here, so that `predict` can check a folder first

    kind = locate(node["_target_"], "optimizer._target_")
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in options_of(node).items() if v is not None}
    flat = [p for item in parameters for p in (item["params"] if isinstance(item, dict) else [item])]
    fusable = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in flat)
    if kind in (torch.optim.AdamW, torch.optim.Adam) and fusable and "foreach" not in options:
        options.setdefault("fused", True)
    return kind(parameters, lr=rate, **options)


def check_optimizer(node: Mapping[str, Any], rate: float | None) -> None:
    """Without a `rate`, the recipe will give one."""
    if "lr" in node:
        raise InputError("optimizer.lr is not used; set runner.learning_rate")
    kind = locate(node.get("_target_"), "optimizer._target_")
    if (known := accepted_keys(kind)) is not None:
        for key in (key for key, value in options_of(node).items() if value is not None and key not in known):
            raise unknown("key", f"optimizer.{key}", (f"optimizer.{name}" for name in list(known)[2:]))
    if str(node["_target_"]).startswith("torch.optim."):
        try:
            # Optimizer.__init__ would import torch._dynamo, which takes seconds; the checks come before it.
            build_optimizer(node, [], rate or 1.0)
        except (ValueError, TypeError, IndexError) as error:
            if not torch_errors.is_empty_parameter_list(error):
                raise InputError(f"optimizer: {error}") from error


def check_scheduler(node: Mapping[str, Any], key: str = SCHEDULER) -> None:
    if "_target_" not in node:
        raise InputError(f"{key} needs a _target_, such as torch.optim.lr_scheduler.StepLR")
    if (known := accepted_keys(locate(node["_target_"], f"{key}._target_"))) is not None:
        for name in options_of(node).keys() - known.keys():
            raise unknown("key", f"{key}.{name}", (f"{key}.{option}" for option in list(known)[1:]))
    for number, inner in enumerate(node.get("schedulers") or ()):
        check_scheduler(inner if isinstance(inner, Mapping) else {}, f"{key}.schedulers[{number}]")


def build_scheduler(node: Mapping[str, Any], optimizer: Any, steps: int, higher_is_better: bool) -> Any:
    """It is to last for `steps` updates. What the run knows need not be typed: that length, the rate, the direction."""
    kind = locate(node["_target_"], f"{SCHEDULER}._target_")
    options = {name: built(value) for name, value in options_of(node).items() if name != "schedulers"}
    parameters = inspect.signature(kind).parameters
    if "schedulers" in node:
        starts = [0, *options.get("milestones", ())]
        lengths = [end - start for start, end in zip(starts, [*starts[1:], steps])]
        options["schedulers"] = [
            build_scheduler(inner, optimizer, max(1, lengths[min(number, len(lengths) - 1)]), higher_is_better)
            for number, inner in enumerate(node["schedulers"])
        ]
    known: dict[str, Any] = {} if "epochs" in options else dict.fromkeys(SCHEDULER_LENGTHS, steps)
    known["max_lr"] = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    if "mode" in parameters and parameters["mode"].default == "min":
        known["mode"] = "max" if higher_is_better else "min"
        if options.get("mode", known["mode"]) != known["mode"]:
            raise InputError(f"{SCHEDULER}.mode={options['mode']} contradicts the direction of the recipe's select_by")
    options = {name: value for name, value in known.items() if name in parameters} | options
    try:
        scheduler = kind(optimizer=optimizer, **options) if "optimizer" in parameters else kind(optimizer, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{SCHEDULER}: {error}") from error
    if getattr(scheduler, "total_steps", steps) < steps:
        raise InputError(f"{SCHEDULER} ends after {scheduler.total_steps} steps, and must last for {steps}")
    return scheduler
