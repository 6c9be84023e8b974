"""Monotonic paths through a table of costs, by dynamic programming on the CPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def monotonic_alignment(costs: Tensor, frames: Tensor, characters: Tensor) -> Tensor:
    """Monotonic alignment search (Kim et al., 2020): `costs` (batch, frames, characters) to each frame's character.

    The cheapest path starts at the first character, ends at the last and skips none. With too few frames for that, it
    starts later. Padding frames get the last character.
    """
    table, lengths = costs.detach().float().cpu().numpy(), frames.cpu().numpy()
    batch, time, width = table.shape
    total = np.full((batch, width + 1), np.inf, np.float32)  # Column 0 stands before the first character.
    total[:, 1] = table[:, 0, 0]
    advanced = np.zeros((time, batch, width), bool)
    for frame in range(1, time):
        np.less(total[:, :-1], total[:, 1:], out=advanced[frame])
        advanced[frame, :, frame + 1 :] = True
        total[:, 1:] = np.minimum(total[:, :-1], total[:, 1:]) + table[:, frame]
    advanced &= (np.arange(time)[:, None] < lengths)[..., None]
    path, rows, place = np.empty((batch, time), np.int64), np.arange(batch), characters.cpu().numpy() - 1
    for frame in reversed(range(time)):
        path[:, frame] = place
        place = place - advanced[frame, rows, place]
    return torch.from_numpy(path).to(costs.device)


def warped_distance(a: Tensor, b: Tensor) -> float:
    """Dynamic time warping: the mean Euclidean distance between matched rows of `a` and `b`, each (frames, features).

    A diagonal step counts twice, so that every path weighs the same and no frame of either is left out.
    """
    distances = torch.cdist(a.cpu().double(), b.cpu().double()).numpy()
    total = np.concatenate([[0.0], np.full(len(b), np.inf)])
    for row in distances:
        entered, along = np.minimum(total[:-1] + 2 * row, total[1:] + row), row.cumsum()
        total[0], total[1:] = np.inf, np.minimum.accumulate(entered - along) + along
    return float(total[-1]) / (len(a) + len(b))
