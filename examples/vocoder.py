"""Train a small HiFi-GAN-style vocoder on the spoken digits, and strike the last rank with faults.

    torchrun --standalone --nproc-per-node 2 examples/vocoder.py FSDD/recordings
    torchrun --standalone --nproc-per-node 2 examples/vocoder.py FSDD/recordings --no-faults

FSDD is the Free Spoken Digit Dataset. Takes 0 to 4 are held out. A generator turns log-mel frames into 8 kHz samples,
and three period critics and a scale critic judge them. The faults come at fixed batches: a clip that holds NaN, a NaN
gradient, too little memory in forward and then in backward, and an update that multiplies the generator by 1,000.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import soundfile
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from resilient import Guard
from resilient.recipes.audio.mel import Mel

MEL = Mel(sample_rate=8000, n_fft=256, hop_length=64, n_mels=40, f_max=4000)
SEGMENT, BATCH, SLOPE = 1024, 8, 0.1
FAULTS = ("bad clip", "NaN gradient", "memory in forward", "memory in backward", "wrecked update")
Models = dict[str, nn.Module]


def log_mel(audio: Tensor) -> Tensor:
    """(clips, samples) to (clips, bands, samples / hop)."""
    window = torch.hann_window(MEL.n_fft, device=audio.device)
    spectrum = torch.stft(audio, MEL.n_fft, MEL.hop_length, window=window, return_complex=True)[..., :-1]
    magnitudes = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
    return (MEL.filters.to(audio.device) @ magnitudes).clamp(min=1e-5).log()


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(weight_norm(nn.Conv1d(width, width, 3, dilation=d, padding=d)) for d in (1, 3))

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = x + conv(F.leaky_relu(x, SLOPE))
        return x


class Generator(nn.Sequential):
    def __init__(self, width: int = 64) -> None:
        super().__init__(weight_norm(nn.Conv1d(MEL.n_mels, width, 5, padding=2)))
        for _ in range(3):
            upsample = weight_norm(nn.ConvTranspose1d(width, width // 2, 8, stride=4, padding=2))
            self.extend([nn.LeakyReLU(SLOPE), upsample, Residual(width := width // 2)])
        self.extend([nn.LeakyReLU(SLOPE), weight_norm(nn.Conv1d(width, 1, 7, padding=3)), nn.Tanh(), nn.Flatten()])

    def forward(self, mel: Tensor) -> Tensor:
        return super().forward(mel / 4 + 1.5)


class Critics(nn.Module):
    """Each sees every `period`th sample as a signal of its own. The one of period 1 has spectral norm."""

    periods = (1, 2, 3, 5)

    def __init__(self) -> None:
        super().__init__()
        widths = [(1, 8), (8, 16), (16, 32), (32, 1)]
        self.stacks = nn.ModuleList(
            nn.ModuleList(
                (spectral_norm if period == 1 else weight_norm)(nn.Conv1d(a, b, 5, 3 if b > 1 else 1, padding=2))
                for a, b in widths
            )
            for period in self.periods
        )

    def forward(self, audio: Tensor) -> list[list[Tensor]]:
        """Each critic's features, layer by layer. The last are its scores."""
        results = []
        for period, stack in zip(self.periods, self.stacks):
            x = audio[:, : audio.shape[1] // period * period].unflatten(1, (-1, period)).mT.flatten(0, 1)[:, None]
            results.append([x := conv(F.leaky_relu(x, SLOPE) if conv is not stack[0] else x) for conv in stack])
        return results


def critic_loss(models: Models, audio: Tensor) -> Tensor:
    with torch.no_grad():
        made = models["generator"](log_mel(audio))
    scores = [features[-1].chunk(2) for features in models["critic"](torch.cat([audio, made]))]
    return sum((real - 1).square().mean() + fake.square().mean() for real, fake in scores)


def generator_loss(models: Models, audio: Tensor) -> dict[str, Tensor]:
    made = models["generator"](mel := log_mel(audio))
    judged = [[layer.chunk(2) for layer in features] for features in models["critic"](torch.cat([audio, made]))]
    adversarial = sum((layers[-1][1] - 1).square().mean() for layers in judged)
    matching = sum(F.l1_loss(fake, real.detach()) for layers in judged for real, fake in layers)
    distance = F.l1_loss(log_mel(made), mel)
    return {"loss": adversarial + 2 * matching + 45 * distance, "mel": distance}


def read_clips(folder: Path) -> tuple[list[Tensor], list[Tensor]]:
    """For training, and held out. Each is at least a segment long, and as loud as the others."""
    clips: tuple[list[Tensor], list[Tensor]] = [], []
    for path in sorted(folder.glob("*_*_*.wav")):
        audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])
        if len(audio) >= SEGMENT:
            clips[int(path.stem.rpartition("_")[2]) < 5].append(0.9 * audio / audio.abs().max())
    if not all(clips):
        raise SystemExit(f"{folder} does not hold the recordings of the Free Spoken Digit Dataset")
    return clips


def draw_segments(clips: list[Tensor], count: int, draws: torch.Generator) -> Tensor:
    chosen = [clips[index] for index in torch.randint(len(clips), (count,), generator=draws)]
    starts = [int(torch.randint(len(clip) - SEGMENT + 1, (), generator=draws)) for clip in chosen]
    return torch.stack([clip[start : start + SEGMENT] for clip, start in zip(chosen, starts)])


@contextmanager
def striking(fault: str | None, generator: nn.Sequential, audio: Tensor) -> Iterator[None]:
    nan_gradients = [math.nan]

    def too_large(values: Tensor) -> None:
        if len(values) > BATCH // 2:
            raise torch.OutOfMemoryError("out of memory (simulated)")

    def hook(_: nn.Module, inputs: Any, output: Tensor) -> None:
        if fault == "memory in forward":
            too_large(output)
        elif fault == "memory in backward" and output.requires_grad:
            output.register_hook(too_large)
        elif fault == "NaN gradient" and output.requires_grad and nan_gradients:
            output.register_hook(lambda gradient: gradient * nan_gradients.pop())

    if fault == "bad clip":
        audio[3, 100] = math.nan
    with generator[3].register_forward_hook(hook):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(args.seed)
    training, held_out = read_clips(args.recordings)
    held_out_mel = log_mel(draw_segments(held_out, 256, torch.Generator().manual_seed(0)).to(accelerator.device))
    generator = Generator()
    models = {"generator": accelerator.prepare(generator), "critic": accelerator.prepare(Critics())}
    optimizers = {name: torch.optim.AdamW(own.parameters(), 2e-3, (0.8, 0.99)) for name, own in models.items()}
    schedulers = {name: torch.optim.lr_scheduler.CosineAnnealingLR(own, args.steps) for name, own in optimizers.items()}
    guard = Guard(accelerator, models, optimizers, schedulers)

    @torch.no_grad()
    def held_out_loss() -> float:
        return F.l1_loss(log_mel(generator(held_out_mel)), held_out_mel).item()

    faults = {} if args.no_faults else {args.steps * (n + 1) // 7: fault for n, fault in enumerate(FAULTS)}
    draws = torch.Generator().manual_seed(1000 * args.seed + accelerator.process_index)
    before, step, number = held_out_loss(), 0, 0
    interventions: Counter[str] = Counter()
    while step < args.steps or not guard.verify():  # a rollback takes the step back
        number += 1
        audio, fault = draw_segments(training, BATCH, draws).to(accelerator.device), faults.get(number)
        with striking(fault if accelerator.is_last_process else None, generator, audio):
            report = guard.step({"critic": critic_loss, "generator": generator_loss}, audio)
        if fault == "wrecked update":
            for parameter in generator.parameters():
                parameter.data.mul_(1000)
        step = report.step
        interventions.update(event.action for event in report.events)
        if report.applied and number % 20 == 0:
            mel, critic = report.terms["generator/mel"], report.terms["critic/loss"]
            accelerator.print(f"batch {number}: loss {report.loss:.2f}, mel {mel:.3f}, critic {critic:.3f}", flush=True)

    accelerator.print(f"held-out loss: {before:.4f} -> {held_out_loss():.4f}; interventions: {dict(interventions)}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
