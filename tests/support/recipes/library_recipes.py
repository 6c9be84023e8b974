"""Users' recipes around a tiny transformers model with tied weights, a frozen backbone, and a slope."""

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


def pretrained(held_out_target=1.0):
    """Its output starts at 0, and training takes it towards 1."""
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)

    def export(weights, folder):
        (folder / "bias.txt").write_text(str(weights["bias"].item()))

    def loss(model, targets):
        return (model(torch.zeros_like(targets)) - targets).square().mean()

    val, test = torch.full((4, 1), held_out_target), torch.full((4, 1), 3.0)
    return Recipe(model, torch.ones(64, 1), loss, val_data=val, test_data=test, pretrained=True, export=export)


def with_a_slope_in_its_loss():
    """As a physics-informed model has. One of its metrics is text."""

    def loss(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().mean()

    def evaluate(model, x):
        return {"loss": model(x).square().mean(), "unit": "metres"}

    held_out = torch.randn(4, 2).index_fill(0, torch.tensor([2]), torch.nan)
    return Recipe(nn.Linear(2, 1), torch.randn(8, 2), loss, val_data=held_out, evaluate=evaluate)
