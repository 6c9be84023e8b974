"""The forecast distributions, over standardised values and in fp32.

Log-densities are plain functions: `torch.distributions` raises on a NaN parameter, which would hide its cause.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

NARROW_WIDTH = 1e-3
# A gradient grows as 1 / width, and with the degrees of freedom for an outlier, so both are bounded.
MIN_WIDTH = 0.02
MAX_DEGREES = 30.0
# Past this many nats, a value's loss grows as a logarithm, so that an outlier cannot dominate the gradient.
SURPRISE = 10.0
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def _tempered(nats: Tensor) -> Tensor:
    return nats.clamp_max(SURPRISE) + SURPRISE * (nats.clamp_min(SURPRISE) / SURPRISE).log()


class Mixture(NamedTuple):
    """Student-t, narrow Normal, continuous negative binomial and log-normal.

    Every field is (batch, horizon, 1), but for `log_weights`, which is (batch, horizon, 4).
    """

    log_weights: Tensor
    degrees: Tensor
    centre: Tensor
    width: Tensor
    spike: Tensor
    failures: Tensor
    log_odds: Tensor
    log_centre: Tensor
    log_width: Tensor

    @classmethod
    def from_outputs(cls, outputs: Tensor, mode: Tensor) -> Mixture:
        """Constrain `outputs` (batch, horizon, 12). `mode` (batch, 1) is the context's most frequent value.

        The narrow Normal is placed relative to the mode, in units of its own width. It then hits the exact zeros of
        intermittent demand, and its gradient is of order 1 where a free location's would be of order 1000.
        """
        centre, width, degrees, spike, failures, log_odds, log_centre, log_width = outputs[..., :8].split(1, dim=-1)
        return cls(
            log_weights=outputs[..., 8:].log_softmax(-1),
            degrees=2.01 + (MAX_DEGREES - 2.01) * torch.sigmoid(degrees - 2),
            centre=centre,
            width=MIN_WIDTH + F.softplus(width),
            spike=mode[..., None] + NARROW_WIDTH * spike,
            failures=0.1 + F.softplus(failures),
            log_odds=8 * torch.tanh(log_odds / 8),
            log_centre=8 * torch.tanh(log_centre / 8),
            log_width=MIN_WIDTH + 3 * torch.sigmoid(log_width - 1),
        )

    def log_density(self, x: Tensor) -> Tensor:
        """The log-density at `x` (batch, horizon, points), in the same shape."""
        half = (self.degrees + 1) / 2
        student = (
            torch.lgamma(half)
            - torch.lgamma(self.degrees / 2)
            - torch.log(self.width * torch.sqrt(math.pi * self.degrees))
            - half * torch.log1p(((x - self.centre) / self.width).square() / self.degrees)
        )
        narrow = -0.5 * ((x - self.spike) / NARROW_WIDTH).square() - math.log(NARROW_WIDTH) - _HALF_LOG_TAU

        # Masking afterwards is not enough: the gradient of a masked NaN is still NaN.
        outside = x <= 0
        positive = x.masked_fill(outside, 1.0)
        binomial = (
            torch.lgamma(positive + self.failures)
            - torch.lgamma(positive + 1)
            + (self.failures * F.logsigmoid(-self.log_odds) - torch.lgamma(self.failures))
            + positive * F.logsigmoid(self.log_odds)
        )
        log_x = positive.log()
        log_normal = -0.5 * ((log_x - self.log_centre) / self.log_width).square() - log_x
        log_normal = log_normal - (self.log_width.log() + _HALF_LOG_TAU)

        parts = [student, narrow, binomial.masked_fill(outside, -math.inf), log_normal.masked_fill(outside, -math.inf)]
        return (torch.stack(parts) + self.log_weights.movedim(-1, 0)[..., None]).logsumexp(0)

    def loss(self, x: Tensor) -> Tensor:
        return _tempered(-self.log_density(x))

    def quantiles(self, levels: Tensor) -> Tensor:
        """Quantiles (batch, horizon, levels), by integrating the density between knots that follow each part.

        Unlike sampling, this gives a series the same forecast every time and in any batch.
        """
        unit = torch.linspace(-1, 1, 25, device=levels.device)
        count_mean = self.failures * self.log_odds.exp()
        count_spread = (count_mean * (1 + self.log_odds.exp())).sqrt()
        knots = [
            self.centre + self.width * torch.sinh(4.5 * torch.linspace(-1, 1, 64, device=levels.device)),
            self.spike + NARROW_WIDTH * 5 * unit,
            (count_mean + 8 * count_spread + 4) * ((unit + 1) / 2).square(),
            torch.exp(self.log_centre + self.log_width * 4 * unit),
        ]
        edges = torch.cat(knots, -1).sort(-1).values
        mass = self.log_density((edges[..., 1:] + edges[..., :-1]) / 2).exp() * edges.diff(dim=-1)
        cumulative = F.pad(mass.cumsum(-1), (1, 0))
        wanted = levels * cumulative[..., -1:]
        above = torch.searchsorted(cumulative, wanted).clamp(1, edges.shape[-1] - 1)
        low, high = cumulative.gather(-1, above - 1), cumulative.gather(-1, above)
        share = (wanted - low) / (high - low).clamp_min(1e-30)
        return torch.lerp(edges.gather(-1, above - 1), edges.gather(-1, above), share)


class Laplace(NamedTuple):
    """A point forecast with a width around it. Both fields are (batch, horizon, 1)."""

    centre: Tensor
    width: Tensor

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> Laplace:
        """Constrain `outputs` (batch, horizon, 2)."""
        return cls(outputs[..., :1], MIN_WIDTH + F.softplus(outputs[..., 1:]))

    def log_density(self, x: Tensor) -> Tensor:
        """The log-density at `x` (batch, horizon, points), in the same shape."""
        return -(x - self.centre).abs() / self.width - torch.log(2 * self.width)

    def loss(self, x: Tensor) -> Tensor:
        return _tempered(-self.log_density(x))

    def quantiles(self, levels: Tensor) -> Tensor:
        """Quantiles (batch, horizon, levels)."""
        return self.centre - self.width * torch.sign(levels - 0.5) * torch.log1p(-2 * (levels - 0.5).abs())


class Quantiles(NamedTuple):
    """A model's `values` (batch, horizon, levels) at its own rising `levels`, of which there are at least two."""

    values: Tensor
    levels: Tensor

    def loss(self, x: Tensor) -> Tensor:
        """Twice the mean pinball loss at `x` (batch, horizon, 1), on a scale that compresses outliers.

        A rising function maps quantiles to quantiles, so the true ones still have the least loss.
        """
        misses = x.asinh() - self.values.asinh()
        return 2 * (misses * (self.levels - (misses < 0).float())).mean(-1, keepdim=True)

    def quantiles(self, levels: Tensor) -> Tensor:
        """Quantiles (batch, horizon, levels). Between and beyond the model's own, they run as a Normal's do.

        Where the model's own cross, the one that is nearer to the median holds.
        """
        known, wanted = torch.special.ndtri(self.levels), torch.special.ndtri(levels)
        middle = int(known.abs().argmin())
        lower = self.values[..., : middle + 1].flip(-1).cummin(-1).values.flip(-1)
        ordered = torch.cat([lower[..., :-1], self.values[..., middle:].cummax(-1).values], -1)
        above = torch.searchsorted(known, wanted).clamp(1, len(known) - 1)
        share = (wanted - known[above - 1]) / (known[above] - known[above - 1])
        return torch.lerp(ordered[..., above - 1], ordered[..., above], share)
