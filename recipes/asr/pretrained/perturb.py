"""Augments a waveform: as if it had other boundaries, or came from another speaker, microphone or room."""

from __future__ import annotations

import numpy as np
import soxr
import torch

from .pretrained_options import Options

_BANDS = 8  # of the equaliser, evenly spaced in mels
_NOISE_COLOUR_DB = 6.0
_SIGNAL_TO_NOISE_DB = (15, 40)
_MOST_TRIMMED = 0.15  # of the clip, at each end


def perturb(options: Options, samples: np.ndarray, rate: int) -> np.ndarray:
    """It draws from torch's generator, which the trainer seeds for each batch."""
    random = np.random.default_rng(int(torch.randint(2**62, ())))
    most = min(options.trim_seconds * rate, _MOST_TRIMMED * len(samples))
    head, tail = (most * random.uniform(-1, 1, 2).clip(0)).astype(int)  # each end is spared half of the time
    samples = samples[head : len(samples) - tail]
    if options.speed_change:  # which moves the pitch and the formants too
        samples = soxr.resample(samples, rate * (1 + options.speed_change * random.uniform(-1, 1)), rate)
    level = samples.std()
    samples = _coloured(samples, rate, options.equaliser_db * random.normal(size=_BANDS))
    if random.random() < options.noise_share:
        noise = _coloured(random.normal(size=len(samples)), rate, _NOISE_COLOUR_DB * random.normal(size=_BANDS))
        samples = samples + noise * level * 10 ** (-random.uniform(*_SIGNAL_TO_NOISE_DB) / 20)
    return samples.astype(np.float32)


def _coloured(samples: np.ndarray, rate: int, gains_db: np.ndarray) -> np.ndarray:
    """As loud as before."""
    mels = np.log1p(np.fft.rfftfreq(len(samples), 1 / rate) / 700)
    curve = np.interp(mels, np.linspace(0, mels[-1], len(gains_db)), gains_db)
    coloured = np.fft.irfft(np.fft.rfft(samples) * 10 ** (curve / 20), len(samples))
    return coloured * samples.std() / max(coloured.std(), 1e-12)
