"""Train a ControlNet for a frozen UNet in fp16, with bf16 ruled out as on a V100, while one block overflows.

    torchrun --standalone --nproc-per-node 2 examples/diffusion.py
    torchrun --standalone --nproc-per-node 2 examples/diffusion.py --no-guard
    torchrun --standalone --nproc-per-node 2 examples/diffusion.py --no-guard --precision fp32

The UNet is small and random, and the pictures are squares that are drawn here, so nothing is downloaded.

How the overflow is provoked: in the cross-attention of the UNet's middle block, the value projection is multiplied by
GAIN and the output projection is divided by it. In fp32 that is the same function. In fp16 the values still fit for
an ordinary caption, but every fifth batch of the last rank has caption embeddings that are OUTLIER times as large,
and then they pass 65504.
"""

import argparse
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import ControlNetModel, DDPMScheduler, UNet2DConditionModel

from resilient import Guard

SIZE, TOKENS, TEXT_WIDTH = 8, 4, 16
GAIN, OUTLIER, OUTLIER_EVERY = 4096, 32, 5
Batch = dict[str, torch.Tensor]


def build_models() -> tuple[Any, Any]:
    unet: Any = UNet2DConditionModel(
        sample_size=SIZE,
        in_channels=3,
        out_channels=3,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=TEXT_WIDTH,
    )
    controlnet = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16,))
    unet.requires_grad_(False).eval()
    attention = unet.mid_block.attentions[0].transformer_blocks[0].attn2
    attention.to_v.weight *= GAIN
    attention.to_out[0].weight /= GAIN
    return unet, controlnet


def draw_batch(count: int, device: torch.device) -> Batch:
    """White squares on black, with their outlines as the hint, and the noise to put on them."""
    image, hint = torch.full((count, 3, SIZE, SIZE), -1.0), torch.zeros(count, 3, SIZE, SIZE)
    for row, (top, left) in enumerate(torch.randint(SIZE - 3, (count, 2)).tolist()):
        image[row, :, top : top + 4, left : left + 4] = hint[row, :, top : top + 4, left : left + 4] = 1
        hint[row, :, top + 1 : top + 3, left + 1 : left + 3] = 0
    noise, time, caption = (
        torch.randn_like(image),
        torch.randint(1000, (count,)),
        torch.randn(count, TOKENS, TEXT_WIDTH),
    )
    batch = {"image": image, "hint": hint, "caption": caption, "noise": noise, "time": time}
    return {name: value.to(device) for name, value in batch.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-guard", action="store_true", help="use a plain loop with autocast and a GradScaler")
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("--batches", type=int, default=100)
    args = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    set_seed(0)
    unet, controlnet = build_models()
    noising: Any = DDPMScheduler()
    held_out = draw_batch(32, accelerator.device)
    unet.to(accelerator.device)  # it stays outside accelerator.prepare() and the guard: only the loss function has it

    def denoising_loss(controlnet: torch.nn.Module, batch: Batch) -> torch.Tensor:
        inputs = noising.add_noise(batch["image"], batch["noise"], batch["time"]), batch["time"], batch["caption"]
        down, middle = controlnet(*inputs, controlnet_cond=batch["hint"], return_dict=False)
        predicted = unet(*inputs, down_block_additional_residuals=down, mid_block_additional_residual=middle).sample
        return F.mse_loss(predicted.float(), batch["noise"])

    @torch.no_grad()
    def held_out_loss() -> float:
        return denoising_loss(accelerator.unwrap_model(controlnet), held_out).item()

    optimizer = torch.optim.AdamW(controlnet.parameters(), lr=2e-3, fused=True)
    controlnet, optimizer = accelerator.prepare(controlnet, optimizer)
    before = held_out_loss()

    # Accelerate's own fp16 is fp32 on the CPU, so both loops are told the precision directly.
    half, device = args.precision == "fp16", accelerator.device.type
    if args.no_guard:
        scaler = torch.amp.GradScaler(device, enabled=half)
    else:
        guard = Guard(accelerator, controlnet, optimizer, precision=args.precision, recovery={"allow_bf16": False})

    set_seed(1, device_specific=True)
    interventions: Counter[str] = Counter()
    scale: float | None
    for number in range(1, args.batches + 1):
        batch = draw_batch(4, accelerator.device)
        if number % OUTLIER_EVERY == 0 and accelerator.is_last_process:
            batch["caption"] *= OUTLIER
        if args.no_guard:
            with torch.autocast(device, torch.float16, enabled=half):
                own = denoising_loss(controlnet, batch)
            scaler.scale(own).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            loss, scale = accelerator.reduce(own.detach(), "mean").item(), scaler.get_scale()
        else:
            report = guard.step(denoising_loss, batch)
            interventions.update(event.action for event in report.events)
            loss, scale = report.loss, report.loss_scale
        outcome = "skipped" if loss is None else f"loss {loss:.4f}, loss scale {scale:g}"
        accelerator.print(f"batch {number}: {outcome}", flush=True)

    accelerator.print(f"held-out loss: {before:.4f} -> {held_out_loss():.4f}; interventions: {dict(interventions)}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
