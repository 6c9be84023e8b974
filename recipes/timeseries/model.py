"""A masked patch Transformer in the style of Moirai, over one series and its covariates at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .covariates import Covariates
from .distributions import Laplace, Mixture, Quantiles

HEAD_OUTPUTS = {"mixture": 12, "point": 2}
HEAD_WIDTH = 16
STEP_WIDTH = 32
# After a flat context, any change at all is millions of deviations away. The loss sees it at this distance.
MAX_DEVIATIONS = 1e3


def context_statistics(values: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and sqrt(variance + 1e-5), each (batch, 1), of the observed `values` (batch, time), in fp32.

    Dividing by the largest magnitude first keeps the squares in range. The 1e-5 shrinks with data in tiny units, which
    it would flatten, and grows with data so large that it would be less than fp32's rounding error.
    """
    values = values.masked_fill(~observed, 0.0)
    peak = values.abs().amax(-1, keepdim=True)
    peak = peak.masked_fill(peak < 1e-30, 1.0)
    count = observed.sum(-1, keepdim=True).clamp_min(1)
    unit = values / peak
    mean = unit.sum(-1, keepdim=True) / count
    variance = (unit - mean).masked_fill(~observed, 0.0).square().sum(-1, keepdim=True) / count
    floor = (1e-5 / peak.clamp_min(1.0).square()).clamp_min(1e-12)
    return mean * peak, (variance + floor).sqrt() * peak


def _most_frequent(values: Tensor, observed: Tensor) -> Tensor:
    """The mode (batch, 1) of the observed `values` (batch, time); 0 where there are none."""
    ordered = values.masked_fill(~observed, math.inf).sort(-1).values
    repeats = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    best = repeats.masked_fill(ordered.isinf(), 0).argmax(-1, keepdim=True)
    return ordered.gather(-1, best).nan_to_num(posinf=0.0)


class Forecast(NamedTuple):
    """A distribution over standardised values, with the `mean` and `scale` (batch, 1) that lead back to the data's."""

    distribution: Mixture | Laplace | Quantiles
    mean: Tensor
    scale: Tensor

    def loss(self, target: Tensor, observed: Tensor) -> Tensor:
        """Each sample's mean (batch,) over its observed `target` (batch, horizon); 0 where there is none."""
        missing = ~(observed & target.isfinite())
        standard = ((target.float() - self.mean) / self.scale).masked_fill(missing, 0.0)
        losses = self.distribution.loss(standard.clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)[..., None])
        return losses[..., 0].masked_fill(missing, 0.0).sum(-1) / (~missing).sum(-1).clamp_min(1)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Quantiles (batch, horizon, levels) in the data's units."""
        standard = self.distribution.quantiles(self.mean.new_tensor(levels))
        return self.mean[..., None] + self.scale[..., None] * standard


ForecastFunction = Callable[[nn.Module, Mapping[str, Tensor]], Forecast]  # Runs a model on a batch of windows.


class Block(nn.Module):
    """Pre-norm self-attention with rotary positions and normalised queries and keys, then SwiGLU."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.qk_norm = nn.LayerNorm(HEAD_WIDTH, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width)
        self.mlp_out = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, visible: Tensor, angles: Tensor) -> Tensor:
        """`x` is (batch, tokens, width), `visible` (batch, tokens) and `angles` (tokens, HEAD_WIDTH)."""
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        qk = self.qk_norm(qkv[:2].float())
        query, key = (qk * angles.cos() + qk.roll(HEAD_WIDTH // 2, -1) * angles.sin()).to(qkv.dtype)
        mixed = F.scaled_dot_product_attention(query, key, qkv[2], attn_mask=visible[:, None, None])
        x = x + self.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)))
        gate, value = self.mlp_in(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.dropout(self.mlp_out(F.silu(gate) * value))


class CovariateEncoder(nn.Module):
    """Describes each step by its covariates, and owns the three layers through which that reaches the forecast.

    Those layers start at zero, so adding covariates to a trained model leaves its forecasts as they were. `mean` and
    `deviation` are those of each column in the training data. They are buffers so that they stay with the weights.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, covariates: Covariates, patch: int, width: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(len(covariates.columns)))
        self.register_buffer("deviation", torch.ones(len(covariates.columns)))
        self.embed = nn.Linear(len(covariates.inputs), 2 * STEP_WIDTH)
        self.mix = nn.Linear(2 * STEP_WIDTH, STEP_WIDTH)
        self.from_token = nn.Linear(width, STEP_WIDTH)
        self.effect = nn.Linear(STEP_WIDTH, 1, bias=False)
        self.to_token = nn.Linear(patch * STEP_WIDTH, width, bias=False)
        self.read_out = nn.Linear(STEP_WIDTH, outputs, bias=False)
        for layer in (self.effect, self.to_token, self.read_out):
            nn.init.zeros_(layer.weight)

    def forward(self, values: Tensor, observed: Tensor, calendar: Tensor, context: int) -> Tensor:
        """From (batch, context + horizon, columns or calendar inputs) to (batch, context + horizon, STEP_WIDTH).

        A column is given twice: as a level, and relative to its mean over the context, so that a discount looks the
        same at any price. Dividing by the context's deviation would fail on a flag that has not been raised lately.
        """
        observed = observed & values.isfinite()
        values = values.float().masked_fill(~observed, 0.0)
        usual = (values[:, :context] / observed[:, :context].sum(1, keepdim=True).clamp_min(1)).sum(1, keepdim=True)
        level = ((values - self.mean) / self.deviation).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS).asinh()
        change = 2 * (values - usual) / (values.abs() + usual.abs() + 1e-3 * self.deviation)
        columns = torch.stack([level, change, torch.ones_like(level)], -1) * observed[..., None]
        return self.mix(F.silu(self.embed(torch.cat([columns.flatten(2), calendar.float()], -1)))).float()


class Forecaster(nn.Module):
    """Encodes the context's patches together with a mask token for each patch of the horizon, and reads those out."""

    angles: Tensor

    def __init__(
        self,
        context: int,
        horizon: int,
        patch: int,
        width: int,
        layers: int,
        dropout: float,
        head: str,
        covariates: Covariates | None = None,
    ) -> None:
        super().__init__()
        self.context, self.horizon, self.patch, self.head = context, horizon, patch, head
        self.embed = nn.Linear(2 * patch, width)
        self.mask_token = nn.Parameter(0.5 * torch.randn(width))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.read_out = nn.Linear(width, patch * HEAD_OUTPUTS[head])
        self.shortcut = nn.Linear(context, horizon, bias=False)
        nn.init.normal_(self.read_out.weight, std=0.01)
        nn.init.zeros_(self.read_out.bias)
        nn.init.zeros_(self.shortcut.weight)
        self.covariates = None
        if covariates and covariates.inputs:
            self.covariates = CovariateEncoder(covariates, patch, width, HEAD_OUTPUTS[head])

        positions = torch.arange(math.ceil(context / patch) + math.ceil(horizon / patch))
        angles = positions[:, None] * 100.0 ** -torch.linspace(0, 1, HEAD_WIDTH // 2)
        self.register_buffer("angles", torch.cat([-angles, angles], -1), persistent=False)

    def forward(self, context: Tensor, observed: Tensor, *covariates: Tensor) -> Forecast:
        """`context` (batch, time) is in the data's units and ends where the forecast starts; `observed` is its mask.

        A model with covariates also takes the three tensors of `Covariates.window`.
        """
        context = context.float()
        observed = observed & context.isfinite()
        mean, scale = context_statistics(context, observed)
        standard = ((context - mean) / scale).masked_fill(~observed, 0.0)

        padded = F.pad(torch.stack([standard, observed.float()], -1), (0, 0, -self.context % self.patch, 0))
        patches = padded.unflatten(1, (-1, self.patch))
        future = math.ceil(self.horizon / self.patch)
        x = torch.cat([self.embed(patches.flatten(2)).float(), self.mask_token.expand(len(context), future, -1)], 1)
        # The mask tokens are always visible, so attention has a key even when nothing was observed.
        visible = F.pad(patches[..., 1].sum(-1) > 0, (0, future), value=True)
        if self.covariates:
            steps = self.covariates(*covariates, self.context)
            aligned = F.pad(steps, (0, 0, -self.context % self.patch, -self.horizon % self.patch))
            x = x + self.covariates.to_token(aligned.unflatten(1, (-1, self.patch)).flatten(2)) / self.patch
        for block in self.blocks:
            x = block(x, visible, self.angles)

        with torch.autocast(x.device.type, enabled=False):
            tokens = self.norm(x[:, -future:])
            outputs = self.read_out(tokens).unflatten(-1, (self.patch, -1)).flatten(1, 2)[:, : self.horizon]
            # A linear map from the context adds to the centre: trend and season need not pass through attention.
            if self.covariates:
                # As in a regression with autoregressive errors, it carries on what the covariates do not explain.
                before, ahead = self.covariates.effect(steps)[..., 0].split([self.context, self.horizon], 1)
                centre = self.shortcut(standard - before * observed) + ahead
                gate = self.covariates.from_token(tokens).repeat_interleave(self.patch, 1)[:, : self.horizon]
                outputs = outputs + self.covariates.read_out(steps[:, self.context :] * (1 + gate))
            else:
                centre = self.shortcut(standard)
            outputs = outputs + F.pad(centre[..., None], (0, outputs.shape[-1] - 1))
        if self.head == "point":
            return Forecast(Laplace.from_outputs(outputs), mean, scale)
        return Forecast(Mixture.from_outputs(outputs, _most_frequent(standard, observed)), mean, scale)


def forecast_batch(model: nn.Module, batch: Mapping[str, Tensor]) -> Forecast:
    """Run the model, which may be wrapped, on a batch of windows."""
    keys = ("context", "context_observed", "covariates", "covariates_observed", "calendar")
    forecast: Forecast = model(*(batch[key] for key in keys if key in batch))
    return forecast


def forecast_on_device(forecast: ForecastFunction, model: nn.Module, batch: Mapping[str, Tensor]) -> Forecast:
    device = next(model.parameters()).device
    return forecast(model, {key: tensor.to(device) for key, tensor in batch.items()})
