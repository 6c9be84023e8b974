"""The one private name of transformers that this recipe uses."""

from __future__ import annotations

from typing import Any

import torch

from resilient import InputError


def output_length(model: Any, input_length: int) -> int:
    """The steps that a CTC model gives for that many samples, or frames of features."""
    if not hasattr(model, "_get_feat_extract_output_lengths"):
        raise InputError("this version of transformers is not supported: its CTC models do not tell their lengths")
    return int(model._get_feat_extract_output_lengths(torch.tensor(input_length)))
