"""What a page's examples take for granted. Each function runs in the page's empty folder, and returns names."""

from pathlib import Path

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file
from torch import nn

import resilient


def readme():
    from transformers import Trainer, TrainingArguments

    model = nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    return {
        "resilient": resilient,
        "trainer": Trainer(nn.Linear(4, 1), TrainingArguments("out", use_cpu=True, report_to=[])),
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer),
        "loader": torch.randn(3, 8, 4),
        "loss": lambda model, batch: model(batch).square().mean(),
    }


def _untrained_run(folder, recipe):
    """A run folder for `resilient.load`. The recipes' own tests train theirs."""
    from resilient.trainer.recipe_record import describe_recipe

    Path(folder, "final").mkdir(parents=True)
    describe_recipe(recipe, {}, Path(folder))
    weights = {name: tensor.clone().contiguous() for name, tensor in recipe.model.state_dict().items()}
    save_file(weights, Path(folder, "final/best.safetensors"))


def _clips(*names):
    import soundfile

    for name in names:
        soundfile.write(name, np.random.default_rng(0).uniform(-0.5, 0.5, 32000), 16000)


def _corpus():
    texts = ["the quick brown fox", "jumps over a lazy dog.", "the 2nd fox, jumps", "a dog is $4.50"]
    _clips(*(f"{number}.wav" for number in range(len(texts))))
    Path("clips.csv").write_text("path,text\n" + "".join(f'{n}.wav,"{text}"\n' for n, text in enumerate(texts)))
    return {"data": "clips.csv", "val_data": "clips.csv", "cache_features": False}


def tts():
    from resilient.recipes.tts import build

    _untrained_run("runs/voice", build(**_corpus(), model="parallel", width=16))
    return {}


def asr():
    from resilient.recipes.asr import build

    _untrained_run("runs/ears", build(**_corpus(), width=16, layers=1))
    _clips("meeting.flac")
    return {}


def timeseries():
    import pandas as pd

    from resilient.recipes.timeseries import build

    days = pd.date_range("2024-01-01", periods=90)
    sales = pd.DataFrame({"item_id": "bolt", "date": days, "y": days.dayofweek + 30.0, "price": 2.5 + days.day % 2})
    sales["visits"] = sales["y"] * 8
    sales.loc[len(sales) - 2 :, ["y", "visits"]] = None
    sales.to_csv("sales.csv", index=False)
    covariates = {"known_covariates": "price", "past_covariates": "visits", "calendar": True}
    _untrained_run("runs/sales", build(data="sales.csv", horizon=2, **covariates))
    return {}


def own_recipe():
    """What the export writes into final/; tests/trainer/checkpoints/test_export.py has real runs."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained("runs/mine/final")
    get_peft_model(model, LoraConfig()).save_pretrained("runs/adapter/final")
    return {}


def speech_data():
    soundfile.write("monday.wav", 0.3 * np.sin(np.arange(32000) / 5), 16000)
    Path("calls.csv").write_text("path,start,end,text\nmonday.wav,0,1,good morning\nmonday.wav,1,2,thank you\n")
    return {}


def timeseries_data():
    Path("visitors.csv").write_text("date,museum,zoo\n2024-05-30,410,1210\n2024-05-31,388,1175\n")
    return {}


SETUPS = {
    "own-recipe.md": own_recipe,
    "README.md": readme,
    "tts.md": tts,
    "asr.md": asr,
    "speech-data.md": speech_data,
    "timeseries.md": timeseries,
    "timeseries-data.md": timeseries_data,
}
