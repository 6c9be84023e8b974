"""Speech recognition: a Branchformer with SummaryMixing, trained with CTC."""

from resilient.recipes.asr.recipe import build

__all__ = ["build"]
