"""The optimizers of each loss: the recipe's own, or else the config's, with parameter groups chosen by name."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Adafactor, Optimizer

from resilient.common.schema import finite_number, require, unknown
from resilient.errors import InputError
from resilient.guard.parallel.shards import is_sharded
from resilient.recipe import Recipe
from resilient.trainer.settings import Job

log = logging.getLogger("resilient")
Optimizers = dict[str | None, list[Optimizer]]  # by the name of their loss; a recipe's only loss has none


def build_optimizers(job: Job, recipe: Recipe) -> tuple[Optimizers, list[list[str]] | None]:
    """With the names in each parameter group, if the config chose them."""
    rules, names = job.settings.parameter_groups, list(recipe.loss) if isinstance(recipe.loss, Mapping) else [None]
    if recipe.optimizer and rules:
        raise InputError("parameter_groups cannot be used, since the recipe makes its own optimizer")
    if recipe.optimizer:
        optimizers = _recipes_own(recipe.optimizer(recipe.model), names)
    else:
        optimizers = {name: [_from_the_config(job, recipe, name)] for name in names}
    every = [optimizer for own in optimizers.values() for optimizer in own]
    for optimizer in every:
        sharded = [p for group in optimizer.param_groups for p in group["params"] if is_sharded(p)]
        if isinstance(optimizer, Adafactor) and any(p.ndim > 1 and p.requires_grad for p in sharded):
            raise InputError("torch's Adafactor cannot update sharded matrices; use runner.strategy=ddp, or AdamW")
        if sharded:
            optimizer.register_step_pre_hook(_step_mixed_groups_singly)
    return optimizers, _grouping(every, recipe.model, rules) if rules else None


def _recipes_own(made: Any, names: list[Any]) -> Optimizers:
    named = made if isinstance(made, Mapping) else {None: made}
    listed = {name: list(own) if isinstance(own, (list, tuple)) else [own] for name, own in named.items()}
    if listed.keys() != set(names) or not all(isinstance(one, Optimizer) for own in listed.values() for one in own):
        shape = "" if names == [None] else f"a dict with the names {', '.join(names)}, and for each "
        raise InputError(f"the recipe's optimizer function must return {shape}an optimizer or a list of them")
    return {name: listed[name] for name in names}


def _from_the_config(job: Job, recipe: Recipe, name: str | None) -> Optimizer:
    rules, model = job.settings.parameter_groups, recipe.model
    if (rate := job.settings.runner.learning_rate or recipe.learning_rate) is None:
        raise InputError("runner.learning_rate is null, and the recipe has no learning_rate of its own")
    part = model if name is None else dict(model.named_children()).get(name)
    if part is None or not (own := set(part.parameters())):
        raise InputError(
            f"the model has no part named {name} for the loss of that name to train; "
            "give the Recipe a dict of modules with the losses' names, or an optimizer function"
        )
    if not rules:
        return job.build_optimizer(list(part.parameters()), rate)
    groups = [{**group, "params": [p for p in group["params"] if p in own]} for group in group_parameters(model, rules)]
    optimizer = job.build_optimizer([group for group in groups if group["params"]], rate)
    check_rules(rules, optimizer.defaults)
    return optimizer


def _grouping(optimizers: list[Optimizer], model: nn.Module, rules: list[Any]) -> list[list[str]]:
    names, grouping = {id(parameter): name for name, parameter in model.named_parameters()}, []
    for optimizer in optimizers:
        chosen = [key for key in optimizer.defaults if any(key in rule for rule in rules)]
        for group in optimizer.param_groups:
            grouping.append(own := [names[id(parameter)] for parameter in group["params"]])
            options = ", ".join(f"{key} {group[key]}" for key in chosen)
            log.info("A group of %d parameters, such as %s, has %s.", len(own), own[0], options)
    return grouping


def _step_mixed_groups_singly(optimizer: Optimizer, *_: Any) -> None:
    """One kernel cannot take sharded and whole parameters. This runs at each step, since a resume loads the options."""
    for group in optimizer.param_groups:
        if len(set(map(is_sharded, group["params"]))) > 1:
            group.update({key: False for key in ("fused", "foreach") if key in group})


def check_rules(rules: Sequence[Any], known: Collection[str] | None = None) -> None:
    """`known` holds the options that the optimizer has for each group."""
    for number, rule in enumerate(rules):
        key = f"parameter_groups[{number}]"
        if not isinstance(rule, Mapping) or not _patterns(rule) or len(rule) < 2:
            raise InputError(f"{key} needs `match` and an option, as in {{match: '*.bias', weight_decay: 0}}")
        for name, value in _options(rule).items():
            if known is not None and name not in known:
                raise unknown("key", f"{key}.{name}", (f"{key}.{option}" for option in known))
            if name in ("lr", "weight_decay"):
                require(value, finite_number(0), f"{key}.{name}")


def group_parameters(model: nn.Module, rules: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Every rule that matches a parameter applies to it, and the later wins. The unmatched ones come first."""
    names: dict[int, list[str]] = {}  # for each parameter, all of its own and those of its modules' classes
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(path, recurse=False):
            names.setdefault(id(parameter), []).extend([name, type(module).__name__])
    matched: dict[int, set[int]] = {key: set() for key in names}
    for number, rule in enumerate(rules):
        for pattern in _patterns(rule):
            found = [key for key, own in names.items() if any(fnmatchcase(name, pattern) for name in own)]
            if not found:
                examples = [f"{own[0]} (in a {own[1]})" for own in names.values()]
                raise InputError(
                    f"parameter_groups[{number}]: {pattern} matches no parameter. A pattern covers a whole name or "
                    f"class, with * for any text; the model has {', '.join(examples[:: -(-len(examples) // 5)])}"
                )
            for key in found:
                matched[key].add(number)
    groups: dict[tuple[int, ...], dict[str, Any]] = {}
    for parameter in model.parameters():
        numbers = tuple(sorted(matched[id(parameter)]))
        options = {name: value for number in numbers for name, value in _options(rules[number]).items()}
        groups.setdefault(numbers, {"params": [], **options})["params"].append(parameter)
    return [groups[numbers] for numbers in sorted(groups)]


def _patterns(rule: Mapping[str, Any]) -> list[str]:
    match = rule.get("match")
    return [str(pattern) for pattern in (match if isinstance(match, list) else [match]) if pattern is not None]


def _options(rule: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in rule.items() if name != "match"}
