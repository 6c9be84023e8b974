"""A protected trainer that saves every fourth step, and never resumes. The last rank dies at the steps in argv."""

import os
import sys

import torch

import resilient
from tests.support.scripts import faults

host, output, *deaths = sys.argv[1:]
torch.manual_seed(0)
data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(48, 4)]


def die_at(moment):
    if deaths[faults.GROUP : faults.GROUP + 1] == [str(moment)] and int(os.environ["WORLD_SIZE"]) - 1 == faults.RANK:
        faults.KINDS["kill"]()


def loss(layer, x, labels, step):
    die_at(step)
    if faults.RANK == 0:
        print(f"group {faults.GROUP} step {step}\n", end="")
    return (layer(x) - labels).square().mean()


if host == "transformers":
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": loss(super().forward, x, labels, trainer.state.global_step)}

    class Trainer(transformers.Trainer):
        def _save_rng_state(self, output_dir):
            die_at(f"saving-{self.state.global_step}")
            super()._save_rng_state(output_dir)

    arguments = transformers.TrainingArguments(
        output, max_steps=16, save_steps=4, save_total_limit=1, per_device_train_batch_size=2, learning_rate=0.05,
        use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = resilient.protect(Trainer(model := Model(4, 1), arguments, train_dataset=data))
    trainer.train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return loss(self.layer, **batch, step=self.global_step)

        def on_save_checkpoint(self, _):
            die_at(f"saving-{self.global_step}")

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(output, every_n_train_steps=4)
    trainer = lightning.Trainer(
        max_steps=16, accelerator="cpu", devices=2, callbacks=[saver], default_root_dir=output, logger=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    resilient.protect(trainer).fit(model := Module(), torch.utils.data.DataLoader(data, batch_size=2))
print(f"weights {[own.tolist() for own in model.parameters()]}\n", end="")
