"""What a validation shows: free-running speech beside a recording of the same text."""

from __future__ import annotations

import io
import warnings

import numpy as np
from torch import Tensor

from resilient import Audio, Image

from ..audio.dataset import Splits
from .model import Speech, TransformerTTS
from .parallel import ParallelTTS

_MOST_LABELS = 40


def preview(splits: Splits, model: TransformerTTS | ParallelTTS) -> dict[str, Image | Audio]:
    data, mel = splits.val or splits.train, model.options.mel()
    for sample in data.some(1):
        speech = model.generate(sample["tokens"], max_frames=2 * len(sample["mel"]))
        caption = ("[synthetic corpus] " if splits.synthetic else "") + sample["text"]
        spoken = splits.vocabulary.decode(sample["tokens"].tolist())
        return {
            "spectrogram": Image(plot(sample["mel"], speech, spoken, caption), caption),
            "speech": Audio(mel.griffin_lim(speech.mel), mel.sample_rate, caption),
            "reference": Audio(mel.griffin_lim(sample["mel"]), mel.sample_rate, f"{caption} (through Griffin-Lim)"),
        }
    return {}


def plot(recorded: Tensor, speech: Speech, text: str, title: str) -> bytes:
    """Gives a PNG of both spectrograms, each (frames, n_mels), above the alignment."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6.5))
    figure.subplots_adjust(left=0.08, right=0.98, top=0.9, bottom=0.07, hspace=0.45)
    figure.suptitle(title if len(title) <= 80 else title[:77] + "...", fontsize=10, parse_math=False)
    top, middle, bottom = figure.subplots(3)
    ending = "stopped by itself" if speech.stopped else "cut off at the limit"
    style = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    for axes, mel, name in ((top, recorded, "Reference"), (middle, speech.mel, f"Free-running, {ending}")):
        axes.imshow(_pixels(mel), vmin=float(recorded.min()), vmax=float(recorded.max()), cmap="magma", **style)
        axes.set(title=name, ylabel="mel band", xlim=(-0.5, max(len(recorded), len(speech.mel)) - 0.5))
    bottom.imshow(_pixels(speech.alignment), vmin=0, **style)
    bottom.set(title="Alignment", xlabel="decoder step", ylabel="character")
    if len(text) <= _MOST_LABELS:
        bottom.set_yticks(
            range(len(text) + 1), [*text, "end"], fontsize=min(9, 110 / len(text + " ")), parse_math=False
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # A script without a font.
        figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()


def _pixels(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy().T
