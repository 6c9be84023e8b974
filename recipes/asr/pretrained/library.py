"""Opens a model of transformers, from a name or from what a run recorded. No code that comes with it is run."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from resilient import InputError

EXAMPLES = "such as facebook/wav2vec2-base-960h or openai/whisper-tiny"
CTC_TYPES = (
    "wav2vec2", "wav2vec2-bert", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "sew", "sew-d", "unispeech",
    "unispeech-sat",
)  # fmt: skip
_NAMES_CODE = re.compile("_.*|.*_implementation|auto_map|quantization_config")  # keys of a config


def transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"pretrained recognisers need the extra `transformers` ({error}). Install it with: pip install transformers"
        ) from None
    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Without the library's progress bars, and its advice to its own users."""
    logging = transformers().logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def opening(what: str) -> Iterator[None]:
    """Whatever is wrong with the files becomes one line about `what`."""
    with quietly():
        try:
            yield
        except Exception as error:  # each of the library's parsers has its own kinds
            reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
            raise InputError(f"{what} cannot be used: {reason}") from error


def place_of(name: str) -> str:
    """A name on the Hub or a folder. A finished run stands for its final/."""
    folder = Path(name).expanduser()
    return next((str(place) for place in (folder / "final", folder) if place.is_dir()), name)


def read_config(place: str) -> Any:
    try:
        values, _ = transformers().PreTrainedConfig.get_config_dict(place)
    except (OSError, ValueError):
        values = None
    if not values:
        raise InputError(
            "no config.json could be read from such a folder, or fetched from the Hugging Face Hub. "
            f"Name a finished run or a model, {EXAMPLES}."
        )
    if (kind := values.get("model_type")) not in (*CTC_TYPES, "whisper"):
        raise InputError(f"its model_type is {kind}, and not whisper or one of {', '.join(CTC_TYPES)}")
    return transformers().AutoConfig.for_model(**{k: v for k, v in values.items() if not _NAMES_CODE.fullmatch(k)})


def _class_of(config: Any) -> Any:
    library = transformers()
    is_whisper = config.model_type == "whisper"
    return library.WhisperForConditionalGeneration if is_whisper else library.MODEL_FOR_CTC_MAPPING[type(config)]


def read_model(place: str, config: Any) -> tuple[Any, bool]:
    """The model in fp32, and whether it came with a head. Of a file of torch's own format, only tensors are read."""
    model, found = _class_of(config).from_pretrained(
        place, config=config, dtype=torch.float32, weights_only=True, output_loading_info=True
    )
    missing = {key for key in found["missing_keys"] if not key.endswith("masked_spec_embed")}  # which we never use
    if needed := sorted(key for key in missing if not key.startswith("lm_head.")):
        raise InputError(f"its weights lack {len(needed)} tensors, such as {needed[0]}")
    return model, not missing


def new_model(config: Any, weights: Mapping[str, Tensor] | None) -> Any:
    """It takes no memory until the weights are known to fit. Without them it is random."""
    kind = _class_of(config)
    if weights is None:
        return kind(config)
    if any(key.endswith("layers") and (count or 0) > len(weights) for key, count in config.to_dict().items()):
        raise InputError("it has more layers than the run has weights")
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            needed = kind(config).state_dict()
        for key, tensor in needed.items():
            if key not in weights or weights[key].shape != tensor.shape:
                raise InputError(f"the run's weights lack {key} with the shape {list(tensor.shape)}")
        return kind.from_pretrained(None, config=config, state_dict=dict(weights), dtype=torch.float32)


def as_files(*parts: Any) -> dict[str, str]:
    """What their `save_pretrained` writes, so that a run can be loaded without the Hub."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        for part in parts:
            part.save_pretrained(folder)
        return {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(folder).iterdir())}


@contextmanager
def unpacked(files: Mapping[str, str]) -> Iterator[str]:
    """A folder with what `as_files` gave."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, Path(name).name).write_text(text, encoding="utf-8")
        yield folder
