"""Speaks each line of a text file, or loads the model to speak from Python."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch import Tensor
from tqdm import tqdm

from resilient import InputError
from resilient.common.schema import maybe, of_form

from ..files.text import ENCODING, read_text
from .voice import SpeakOptions, Voice


@dataclass(frozen=True)
class PredictOptions(SpeakOptions):
    mels: bool = False
    encoding: str | None = of_form(maybe(ENCODING), None)


def load(weights: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Voice:
    return Voice(weights, metadata)


def predict(weights: Mapping[str, Tensor], metadata: Mapping[str, Any], source: Path, out: Path, **given: Any) -> None:
    """Writes one WAV for each line that is not blank, named by its line number, and with `mels=true` its log-mels."""
    settings, voice, source, out = PredictOptions.parse(given), load(weights, metadata), Path(source), Path(out)
    lines = dict(read_text(source, settings.encoding, key="encoding").lines())
    if not lines:
        raise InputError(f"{source} holds no text to speak")
    mels = voice.mels_of_lines({f"{source}:{number}": line for number, line in lines.items()}, settings)
    digits = max(4, len(str(max(lines))))
    try:
        out.mkdir(parents=True, exist_ok=True)
        if settings.mels:
            (out / "mels.json").write_text(json.dumps(voice.mel_settings, indent=2) + "\n", encoding="utf-8")
        for number, mel in zip(tqdm(lines, desc="Speaking", unit="line", delay=2, leave=False, disable=None), mels):
            if settings.mels:
                np.save(out / f"{number:0{digits}}.npy", mel)
            samples = voice.features.griffin_lim(torch.from_numpy(mel.T), settings.griffin_lim_iterations)
            soundfile.write(wav := io.BytesIO(), samples, voice.features.sample_rate, format="WAV")
            (out / f"{number:0{digits}}.wav").write_bytes(wav.getvalue())
    except OSError as error:
        raise InputError(f"--out {out} cannot be written as a folder: {error.strerror}") from None
