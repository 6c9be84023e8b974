"""Fine-tune SmolLM2-135M-Instruct with LoRA through TRL's SFTTrainer, with and without `resilient.protect`.

    python examples/sft_lora.py
    python examples/sft_lora.py --no-guard

The model learns to sort a shop's messages. Each example counts as much as its reviewer's rating, and one reviewer has
left the rating blank. pandas reads that cell as NaN.
"""

import argparse
import io
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import resilient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written and model-labelled for this example. The last four rows are held out.
TABLE = """message,team,rating
I was charged twice this month.,billing,5
My parcel has not arrived.,delivery,5
I forgot my password.,account,4
Please send me the invoice.,billing,4
The courier left the box in the rain.,delivery,3
How do I change my email address?,account,5
My card was declined.,billing,5
Where is my package now?,delivery,4
I cannot log in.,account,5
The price on my bill is wrong.,billing,
The parcel went to the wrong house.,delivery,5
Please delete my profile.,account,4
When will I get my refund?,billing,4
Can you ship it on Friday?,delivery,3
Someone else is using my login.,account,5
Why is there a fee on my bill?,billing,5
The tracking number does not work.,delivery,4
I want a new user name.,account,3
Can I pay by bank transfer?,billing,4
My package is a week late.,delivery,5
You charged my card too much.,billing,5
The parcel is still not here.,delivery,5
My password does not work.,account,5
I need a copy of my bill.,billing,5
"""


class RatedTrainer(SFTTrainer):
    """Weighs the loss of each example by its rating."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.model_accepts_loss_kwargs = False  # the loss is a mean over examples, not over the window's tokens
        collate = self.data_collator
        self.data_collator = lambda rows: {**collate(rows), "rating": torch.tensor([row["rating"] for row in rows])}

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
        labels, answer = inputs["labels"][:, 1:], inputs["labels"][:, 1:] != -100
        losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1][answer], labels[answer], reduction="none")
        weights = (inputs["rating"] / 5 / answer.sum(1))[:, None].expand_as(answer)[answer]
        loss = (losses * weights).sum() / len(labels)
        return (loss, outputs) if return_outputs else loss


def as_dataset(table: pd.DataFrame) -> Dataset:
    prompts, completions = "Message: " + table["message"] + "\nTeam:", " " + table["team"]
    return Dataset.from_dict({"prompt": [*prompts], "completion": [*completions], "rating": [*table["rating"]]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-guard", action="store_true", help="the stock trainer, which shows the failure")
    parser.add_argument("--output", default="runs/sft_lora")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    set_seed(0)
    table = pd.read_csv(io.StringIO(TABLE))
    held_out = as_dataset(table[-4:])
    config = SFTConfig(
        arguments.output, num_train_epochs=arguments.epochs, per_device_train_batch_size=4, learning_rate=2e-3,
        logging_steps=1, disable_tqdm=True, report_to=[], remove_unused_columns=False, bf16=False,
        gradient_checkpointing=False, use_cpu=not torch.cuda.is_available(), model_init_kwargs={"dtype": "float32"},
    )  # fmt: skip
    trainer = RatedTrainer(
        model=MODEL, args=config, train_dataset=as_dataset(table[:-4]), eval_dataset=held_out,
        peft_config=LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"),
    )  # fmt: skip
    if not arguments.no_guard:
        resilient.protect(trainer)

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

    tokenizer, model = trainer.processing_class, trainer.model.eval()
    for prompt in held_out["prompt"] if trainer.is_world_process_zero() else []:
        tokens = tokenizer(prompt, return_tensors="pt").to(model.device)
        answer = model.generate(**tokens, max_new_tokens=3, do_sample=False)[0, tokens["input_ids"].shape[1] :]
        print(f"{prompt!r} -> {tokenizer.decode(answer)!r}")
    broken = sum(not parameter.isfinite().all() for parameter in model.parameters())
    print(f"held-out loss: {before:.3f} -> {after:.3f}; tensors with NaN: {broken}")


if __name__ == "__main__":
    main()
