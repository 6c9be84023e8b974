"""Fine-tune google/flan-t5-small in fp16, where its activations overflow, with and without the guard.

    torchrun --standalone --nproc-per-node 2 examples/translation.py
    torchrun --standalone --nproc-per-node 2 examples/translation.py --no-guard
    torchrun --standalone --nproc-per-node 2 examples/translation.py --no-guard --precision fp32

Nothing provokes the overflow: the published weights do it. One batch of the last rank has only padding for labels.
"""

import argparse
from collections import Counter
from itertools import chain, islice, repeat
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from resilient import Guard

MODEL = "google/flan-t5-small"
IGNORED, UNLABELLED_BATCH = -100, 5
# Model-written for this example.
TRAIN = [
    ("The dog sleeps in the garden.", "Der Hund schläft im Garten."),
    ("My sister reads a book.", "Meine Schwester liest ein Buch."),
    ("The train is late today.", "Der Zug hat heute Verspätung."),
    ("We drink tea in the kitchen.", "Wir trinken Tee in der Küche."),
    ("The window is open.", "Das Fenster ist offen."),
    ("My brother buys bread.", "Mein Bruder kauft Brot."),
    ("The children play in the park.", "Die Kinder spielen im Park."),
    ("I am looking for my key.", "Ich suche meinen Schlüssel."),
    ("The coffee is too hot.", "Der Kaffee ist zu heiß."),
    ("She writes a long letter.", "Sie schreibt einen langen Brief."),
    ("The cat sits on the table.", "Die Katze sitzt auf dem Tisch."),
    ("We are waiting for the bus.", "Wir warten auf den Bus."),
    ("The shop is closed today.", "Der Laden ist heute geschlossen."),
    ("He cooks soup every evening.", "Er kocht jeden Abend Suppe."),
    ("My bicycle is broken.", "Mein Fahrrad ist kaputt."),
    ("The teacher opens the door.", "Der Lehrer öffnet die Tür."),
    ("The water is very cold.", "Das Wasser ist sehr kalt."),
    ("I need a new coat.", "Ich brauche einen neuen Mantel."),
    ("Our neighbour sells apples.", "Unser Nachbar verkauft Äpfel."),
    ("The museum opens at nine.", "Das Museum öffnet um neun."),
    ("She lives near the station.", "Sie wohnt in der Nähe des Bahnhofs."),
    ("The bird sings in the morning.", "Der Vogel singt am Morgen."),
    ("My father washes the car.", "Mein Vater wäscht das Auto."),
    ("The room is too small.", "Das Zimmer ist zu klein."),
]
HELD_OUT = [
    ("The cat sleeps in the kitchen.", "Die Katze schläft in der Küche."),
    ("My brother reads a long letter.", "Mein Bruder liest einen langen Brief."),
    ("We are waiting for the train.", "Wir warten auf den Zug."),
    ("The soup is too cold.", "Die Suppe ist zu kalt."),
    ("My sister buys apples.", "Meine Schwester kauft Äpfel."),
    ("The children play in the garden.", "Die Kinder spielen im Garten."),
    ("I need a new key.", "Ich brauche einen neuen Schlüssel."),
    ("The museum is closed today.", "Das Museum ist heute geschlossen."),
]


def translation_loss(model: torch.nn.Module, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-guard", action="store_true", help="use a plain loop with autocast and a GradScaler")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--batches", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
    args = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    with accelerator.main_process_first():
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        # With dropout, which sentences overflow is a matter of chance; without it, all do.
        model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dropout_rate=0.0)

    def collate(pairs: list[tuple[str, str]]) -> Any:
        prompts = [f"translate English to German: {english}" for english, _ in pairs]
        batch = tokenizer(prompts, text_target=[german for _, german in pairs], padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = IGNORED
        return batch

    @torch.no_grad()
    def held_out_loss() -> float:
        plain = accelerator.unwrap_model(model).eval()
        return translation_loss(plain, collate(HELD_OUT).to(accelerator.device)).item()

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    pairs: Any = TRAIN
    loader = DataLoader(pairs, args.batch_size, shuffle=True, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    before = held_out_loss()

    # Accelerate's own fp16 is fp32 on the CPU, so both loops are told the precision directly.
    half, device = args.precision == "fp16", accelerator.device.type
    if args.no_guard:
        scaler = torch.amp.GradScaler(device, enabled=half)
    else:
        guard = Guard(accelerator, model, optimizer, precision=args.precision)

    model.train()
    interventions: Counter[str] = Counter()
    for number, batch in enumerate(islice(chain.from_iterable(repeat(loader)), args.batches), 1):
        if number == UNLABELLED_BATCH and accelerator.is_last_process:
            batch["labels"].fill_(IGNORED)  # a mean over no tokens is NaN
        if args.no_guard:
            with torch.autocast(device, torch.float16, enabled=half):
                own = translation_loss(model, batch)
            scaler.scale(own).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss = accelerator.reduce(own.detach(), "mean").item()
        else:
            report = guard.step(translation_loss, batch)
            interventions.update(event.action for event in report.events)
            loss = report.loss
        accelerator.print(f"batch {number}: " + ("skipped" if loss is None else f"loss {loss:.4f}"), flush=True)

    accelerator.print(f"held-out loss: {before:.4f} -> {held_out_loss():.4f}; interventions: {dict(interventions)}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
