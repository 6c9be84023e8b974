"""Users' recipes around a tiny transformers model with tied weights, and around a frozen backbone."""

import torch
from torch import nn

from resilient import Recipe


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def base_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=1))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))


def load(weights, metadata):
    return weights


def classifier(select_by="accuracy", higher_is_better=None, frozen=False):
    """Its accuracy reaches 1 within a few steps, and stays there."""
    model = nn.Sequential(nn.Linear(2, 64).requires_grad_(not frozen), nn.LayerNorm(64), nn.Linear(64, 2))
    x = torch.randn(400, 2)
    x = x[x[:, 0].abs() > 0.5][:100]
    data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())

    def evaluate(model, batch):
        return {select_by: (model(batch[0]).argmax(1) == batch[1]).float().mean()}

    return Recipe(
        model, data, lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]), val_data=data,
        evaluate=evaluate, select_by=select_by, higher_is_better=higher_is_better, load=load,
    )  # fmt: skip
