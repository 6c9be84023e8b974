"""Chronos-Bolt and Chronos-2, from the package chronos-forecasting: opening them, and running them on our windows.

Only a JSON file and a safetensors file are read. Of the first, only the keys that are listed here reach the library,
since others could name code for it to fetch or a pickle for it to open.
"""

from __future__ import annotations

import copy
import math
import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from resilient import InputError
from resilient.common.schema import (
    BOOLEAN,
    POSITIVE,
    Kind,
    finite_number,
    maybe,
    mismatch,
    one_of,
    parse_json,
    whole_number,
)

from .covariates import Covariates
from .distributions import Quantiles
from .model import Forecast, ForecastFunction, context_statistics

Config = Mapping[str, Any]
BOLT, CHRONOS_2 = "ChronosBoltPipeline", "Chronos2Pipeline"
EXAMPLES = "such as amazon/chronos-bolt-tiny or amazon/chronos-2"
# Chronos-Bolt's decoder has one token, which attends to itself whatever these weights are.
_WITHOUT_EFFECT = re.compile(r"decoder\..*\.SelfAttention\.(q|k|relative_attention_bias)\.weight")


def _are_levels(levels: Any) -> bool:
    fractions = isinstance(levels, list) and all(isinstance(level, float) and 0 < level < 1 for level in levels)
    return fractions and len(levels) > 1 and levels == sorted(set(levels))


_SIZE, _LAYERS = whole_number(1, 2**16), whole_number(1, 128)
_NETWORK = {
    "chronos_pipeline_class": one_of(BOLT, CHRONOS_2),
    **dict.fromkeys(["d_model", "d_ff", "d_kv", "num_heads"], _SIZE),
    "num_layers": _LAYERS,
    "num_decoder_layers?": maybe(_LAYERS),
    "feed_forward_proj?": one_of("relu", "gelu", "silu", "gated-gelu", "gated-silu"),
    "dropout_rate?": finite_number(0, below=1),
    **dict.fromkeys(["layer_norm_epsilon?", "initializer_factor?", "rope_theta?"], POSITIVE),
    **dict.fromkeys(["relative_attention_num_buckets?", "relative_attention_max_distance?"], _SIZE),
    **dict.fromkeys(["pad_token_id?", "decoder_start_token_id?"], maybe(one_of(0, 1))),
}
_FORECASTING = {
    **dict.fromkeys(["context_length", "input_patch_size", "input_patch_stride"], _SIZE),
    "quantiles": Kind("a list of rising levels between 0 and 1", _are_levels),
    "use_reg_token?": BOOLEAN,
}


def config_form(config: Any) -> dict[str, Any]:
    """The form, as in `resilient.common.schema`, of what we take from a config.json."""
    if isinstance(config, Mapping) and _is_bolt(config):
        return _NETWORK | {"chronos_config": _FORECASTING | {"prediction_length": _SIZE}}
    own = {"output_patch_size": _SIZE, "max_output_patches?": _SIZE, "time_encoding_scale?": maybe(_SIZE)}
    return _NETWORK | {"chronos_config": _FORECASTING | own | {"use_arcsinh?": BOOLEAN}}


def _is_bolt(config: Config) -> bool:
    return config.get("chronos_pipeline_class") == BOLT


def _listed_keys(config: Config) -> dict[str, Any]:
    return {name: config[name] for key in config_form(config) if (name := key.removesuffix("?")) in config}


def _library() -> Any:
    try:
        import chronos
    except ImportError as error:
        raise InputError(
            f"Chronos needs the extra `chronos` ({error}). Install it with: pip install chronos-forecasting"
        ) from None
    return chronos


def _fetch(name: str, file: str) -> Path:
    """From a folder or its final/, or from the Hugging Face Hub through its cache."""
    _library()
    from transformers.utils import cached_file

    folder = Path(name).expanduser()
    place = next((str(place) for place in (folder / "final", folder) if place.is_dir()), name)
    try:
        path = cached_file(place, file)
    except (OSError, ValueError):
        path = None
    if path is None:
        raise InputError(
            f"recipe.pretrained={name}: no {file} was found in such a folder, or could be fetched from the Hugging "
            f"Face Hub. Name a finished run or a model, {EXAMPLES}."
        )
    return Path(path)


def read_config(name: str) -> dict[str, Any]:
    path = _fetch(name, "config.json")
    try:
        config = parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"recipe.pretrained={name}: its config.json cannot be read ({error})") from None
    if problem := mismatch(config, config_form, "config.json"):
        raise InputError(f"recipe.pretrained={name} is no Chronos-Bolt or Chronos-2 model, {EXAMPLES}: {problem}")
    return _listed_keys(config)


def read_model(name: str, config: Config) -> nn.Module:
    path = _fetch(name, "model.safetensors")
    try:
        return assemble(config, load_file(path))
    except (OSError, SafetensorError, InputError) as error:
        raise InputError(f"recipe.pretrained={name}: its model.safetensors cannot be used: {error}") from None


def assemble(config: Config, weights: Mapping[str, Tensor]) -> nn.Module:
    """The library's own model, in fp32. It takes no memory until the weights are known to fit."""
    library = _library()
    kind = library.chronos_bolt.ChronosBoltModelForForecasting if _is_bolt(config) else library.Chronos2Model
    try:
        settings = kind.config_class(**copy.deepcopy(_listed_keys(config)))
        with torch.device("meta"):
            needed = dict(kind(settings).named_parameters())
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"the config describes no Chronos model ({error})") from None
    for key, parameter in needed.items():
        if key not in weights or weights[key].shape != parameter.shape:
            raise InputError(f"the weights lack {key} with the shape {list(parameter.shape)} that the config gives it")
    model: nn.Module = kind(settings)
    model.load_state_dict({key: weights[key] for key in needed}, strict=False)  # the rest is tied to these
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not _WITHOUT_EFFECT.fullmatch(key))
    return model


def steps_per_pass(config: Config) -> int:
    sizes = config["chronos_config"]
    if _is_bolt(config):
        return int(sizes["prediction_length"])
    return int(sizes["output_patch_size"] * sizes.get("max_output_patches", 1))


def check_window(config: Config, window: Mapping[str, int], covariates: Covariates) -> None:
    if window["context"] > (longest := config["chronos_config"]["context_length"]):
        raise InputError(f"recipe.context={window['context']} is more than the {longest:,} steps that this model reads")
    if _is_bolt(config) and covariates.inputs:
        raise InputError(
            "Chronos-Bolt takes no covariates. Use recipe.pretrained=amazon/chronos-2, or leave out "
            "recipe.known_covariates, recipe.past_covariates and recipe.calendar."
        )
    if not _is_bolt(config) and window["horizon"] > (longest := steps_per_pass(config)):
        raise InputError(f"recipe.horizon={window['horizon']} is more than the {longest:,} steps that this model gives")


def forecast_function(config: Config, horizon: int) -> ForecastFunction:
    return partial(_forecast, config=config, horizon=horizon)


def _forecast(model: nn.Module, batch: Mapping[str, Tensor], config: Config, horizon: int) -> Forecast:
    """The model standardises its input too, but overflows on large values and magnifies a flat context's rounding."""
    context = batch["context"].float()
    observed = batch["context_observed"] & context.isfinite()
    mean, scale = context_statistics(context, observed)
    standard = ((context - mean) / scale).masked_fill(~observed, math.nan)
    if not _is_bolt(config):
        values = _run_in_groups(model, standard, batch, horizon, config["chronos_config"]["output_patch_size"])
    elif horizon <= steps_per_pass(config):
        values = model(context=standard).quantile_preds
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "We recommend keeping prediction length")
            values = _library().ChronosBoltPipeline(model).predict(standard, horizon).to(standard.device)
    levels = standard.new_tensor(config["chronos_config"]["quantiles"])
    return Forecast(Quantiles(values[..., :horizon].float().mT, levels), mean, scale)


def _run_in_groups(model: nn.Module, context: Tensor, batch: Mapping[str, Tensor], horizon: int, patch: int) -> Tensor:
    """Chronos-2 takes a row for each series and covariate, and attends across the rows of a group.

    A sample is one group. Its rows are laid out only here, so a batch can be cut between any two samples, and no
    forecast depends on the rest of its batch.
    """
    samples, steps = context.shape
    rows = nn.functional.pad(context, (0, horizon), value=math.nan)[:, None]
    if "covariates" in batch:
        missing = ~(batch["covariates_observed"] & batch["covariates"].isfinite())
        rows = torch.cat([rows, batch["covariates"].masked_fill(missing, math.nan).mT, batch["calendar"].mT], 1)
    groups = torch.arange(samples, device=context.device).repeat_interleave(rows.shape[1])
    past, future = rows.flatten(0, 1).split([steps, horizon], 1)
    patches = math.ceil(horizon / patch)
    output = model(context=past, future_covariates=future, group_ids=groups, num_output_patches=patches)
    values: Tensor = output.quantile_preds[:: rows.shape[1]]
    return values
