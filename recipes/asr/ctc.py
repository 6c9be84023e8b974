"""The CTC loss and greedy decoding."""

from __future__ import annotations

import torch
from torch import Tensor

from ..audio.layers import length_mask
from ..audio.text import Vocabulary


def steps_needed(tokens: Tensor, lengths: Tensor) -> Tensor:
    """The fewest steps that can spell each row of (batch, tokens): a blank must part two equal neighbours."""
    repeats = (tokens[:, 1:] == tokens[:, :-1]) & length_mask(lengths, tokens.shape[1])[:, 1:]
    return lengths + repeats.sum(1)


def too_few_steps(text: str, steps: int) -> str | None:
    if (needed := len(text) + sum(a == b for a, b in zip(text, text[1:]))) > steps:
        return f"the transcript is too long for the audio: CTC needs {needed} steps, and it gives {steps}"
    return None


def ctc_loss(log_probs: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor, blank: int = 0) -> Tensor:
    """Each utterance's negative log-likelihood per character, of shape (batch,). It reads the lengths on the host."""
    inputs = [log_probs.float().transpose(0, 1), tokens, lengths, token_lengths]
    if log_probs.device.type == "mps":  # which has no CTC loss
        inputs = [tensor.to("cpu") for tensor in inputs]
    by_time, targets, input_lengths, target_lengths = inputs
    losses = torch.nn.functional.ctc_loss(by_time, targets, input_lengths, target_lengths, blank, reduction="none")
    return losses.to(log_probs.device) / token_lengths.clamp(min=1).to(log_probs.device, non_blocking=True)


def greedy_decode(log_probs: Tensor, lengths: Tensor, vocabulary: Vocabulary) -> list[str]:
    paths = (path[:length].unique_consecutive() for path, length in zip(log_probs.argmax(2).cpu(), lengths.tolist()))
    return [" ".join(vocabulary.decode(path.tolist()).split()) for path in paths]
