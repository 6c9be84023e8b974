"""Log-mel spectrograms, and Griffin-Lim to get a waveform back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from resilient import InputError

_FLOOR = 1e-5
_LOUDEST = 8.0  # Far above any real log-mel value. An untrained model's output must not overflow.


@dataclass(frozen=True)
class Mel:
    """The natural log of magnitudes in area-normalised bands on Slaney's mel scale, from 0 Hz to `f_max`."""

    sample_rate: int
    n_fft: int
    hop_length: int
    n_mels: int
    f_max: float

    def __post_init__(self) -> None:
        if self.hop_length > self.n_fft // 2:
            raise InputError(f"recipe.hop_length={self.hop_length} must be at most half of recipe.n_fft={self.n_fft}")
        if not (self.filters.sum(1) > 0).all():
            raise InputError(f"recipe.n_mels={self.n_mels} leaves empty bands at recipe.n_fft={self.n_fft}")

    def __call__(self, samples: np.ndarray) -> Tensor:
        """(samples,) to (frames, n_mels)."""
        magnitudes = self.stft(torch.from_numpy(samples)).abs()
        return (magnitudes.T @ self.filters.T).clamp(min=_FLOOR).log()

    def frames(self, seconds: float) -> int:
        return 1 + (round(seconds * self.sample_rate) - self.n_fft % 2) // self.hop_length

    @cached_property
    def filters(self) -> Tensor:
        """Shape (n_mels, n_fft // 2 + 1)."""
        # The scale is linear up to 15 mels (1 kHz), and then gains 27 mels for each factor of 6.4.
        top, step = min(self.f_max, self.sample_rate / 2) / 1000, math.log(6.4) / 27
        mels = np.linspace(0, 15 * top if top < 1 else 15 + math.log(top) / step, self.n_mels + 2)
        edges = 1000 * np.where(mels < 15, mels / 15, np.exp((mels - 15) * step))
        bins = np.fft.rfftfreq(self.n_fft, 1 / self.sample_rate)
        triangles = [
            np.interp(bins, edges[i : i + 3], [0, 2, 0]) / (edges[i + 2] - edges[i]) for i in range(self.n_mels)
        ]
        return torch.from_numpy(np.stack(triangles)).float()

    def stft(self, samples: Tensor) -> Tensor:
        window = torch.hann_window(self.n_fft)
        return torch.stft(samples, self.n_fft, self.hop_length, window=window, pad_mode="constant", return_complex=True)

    def istft(self, spectrum: Tensor) -> Tensor:
        return torch.istft(spectrum, self.n_fft, self.hop_length, window=torch.hann_window(self.n_fft))

    def griffin_lim(self, log_mel: Tensor, iterations: int = 48) -> np.ndarray:
        """(frames, n_mels) to (samples,) in [-1, 1], by the fast algorithm of Perraudin et al. (2013)."""
        with torch.autocast("cpu", enabled=False):
            mel = log_mel.detach().float().cpu().nan_to_num(math.log(_FLOOR)).clamp(math.log(_FLOOR), _LOUDEST).exp()
            magnitudes = self._magnitudes(torch.cat([mel, mel[-1:]]).T)
            phase = torch.rand(magnitudes.shape, generator=torch.Generator().manual_seed(0)) * 2 * math.pi
            spectrum = previous = torch.polar(magnitudes, phase)
            for _ in range(iterations):
                consistent = self.stft(self.istft(spectrum))[:, : magnitudes.shape[1]]
                consistent = torch.nn.functional.pad(consistent, (0, magnitudes.shape[1] - consistent.shape[1]))
                spectrum, previous = magnitudes * (consistent + 0.99 * (consistent - previous)).sgn(), consistent
            samples = self.istft(spectrum)
            return (samples / samples.abs().max().clamp(min=1)).numpy()

    def _magnitudes(self, mel: Tensor) -> Tensor:
        """Finds non-negative magnitudes that give `mel`, by Richardson-Lucy updates from a flat spectrum."""
        shares = (self.filters / self.filters.sum(0).clamp(min=1e-12)).T
        magnitudes = torch.ones(self.filters.shape[1], mel.shape[1])
        for _ in range(20):
            magnitudes = magnitudes * (shares @ (mel / (self.filters @ magnitudes).clamp(min=1e-12)))
        return magnitudes
