"""The global random generators of torch, NumPy and Python, as one."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
import xxhash


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed(value: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(value)


def capture(device: torch.device) -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """`state` is from `capture`, or holds just a "seed"."""
    if "seed" in state:
        seed(state["seed"], device)
        return
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
