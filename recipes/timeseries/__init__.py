"""Probabilistic forecasting with a masked patch Transformer."""

from resilient.recipes.timeseries.recipe import build

__all__ = ["build"]
