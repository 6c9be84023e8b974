"""The global random generators of torch, NumPy and Python, as one."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.random import MT19937
from numpy.random.mtrand import get_bit_generator

from resilient.common.nests import same
from resilient.common.pytree import map_leaves

FIRST_LOOKS, LOOK_EVERY = 10, 97  # passes; a prime, so that it does not keep to one kind of batch
_spread: set[torch.device] = set()  # the devices of models that have several


def follow(devices: Iterable[torch.device]) -> None:
    """Those of one model. If it has several, their generators go with that of any other device of their type."""
    if len(own := {device for device in devices if device.type not in ("cpu", "meta")}) > 1:
        _spread.update(own)


def _by_key(device: torch.device) -> dict[str, torch.device]:
    """The devices whose generators a state holds."""
    return {device.type: device, **{str(own): own for own in _spread if own.type == device.type and own != device}}


def derive(*parts: object) -> int:
    """A 63-bit seed that depends on every part."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def seed(value: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(value)
    np.random.seed(value % 2**32)
    random.seed(value)
    if device is not None and device.type != "cpu":
        module = torch.get_device_module(device)  # whose `manual_seed` reaches only the current device
        getattr(module, "manual_seed_all", module.manual_seed)(value)


def _numpy_state() -> Any:
    """As a tuple, which saved states hold, unless the user has put in a generator that has no such form."""
    return np.random.get_state() if isinstance(get_bit_generator(), MT19937) else np.random.get_state(legacy=False)


def capture(device: torch.device, of_the_host: bool = True) -> dict[str, Any]:
    """Without those `of_the_host`, which are NumPy's and Python's, it is many times as quick."""
    state: dict[str, Any] = {"torch": torch.default_generator.get_state()}
    if of_the_host:
        state["numpy"], state["python"] = _numpy_state(), random.getstate()
    if device.type != "cpu":
        state |= {key: torch.get_device_module(own).get_rng_state(own) for key, own in _by_key(device).items()}
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """`state` is from `capture`, or holds just a "seed"."""
    if "seed" in state:
        seed(state["seed"], device)
        return
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
    for key, own in _by_key(device).items() if device.type != "cpu" else ():
        if key in state:
            torch.get_device_module(own).set_rng_state(state[key], own)


def has_moved(since: dict[str, Any], now: dict[str, Any], device: torch.device) -> bool:
    """Whether anything was drawn between two states. It leaves the generators at `now`, which is from `capture`."""
    restore(since, device)
    since = capture(device)
    restore(now, device)
    return not same(since, now)


def host_position() -> tuple[object, object]:
    """Changes whenever NumPy or Python draws a number."""
    return map_leaves(lambda leaf, _: np.asarray(leaf).tolist(), _numpy_state()), random.getstate()


class Draws:
    """Owns the knowledge of whether a pass draws from NumPy's or Python's generator. Few do, and their states are dear.

    Until one has been seen to, such a pass is run again with new numbers, which are as good as the old ones.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._passes, self._always = device, 0, False
        self.is_looking = False  # at the present pass
        self._before: dict[str, Any] = {}

    def before_pass(self) -> dict[str, Any]:
        """What it takes to run it again."""
        self._passes += 1
        looks = self._passes <= FIRST_LOOKS or self._passes % LOOK_EVERY == 0
        state = capture(self._device, self._always or looks)
        self._before, self.is_looking = state, looks and not self._always
        return state

    def after_pass(self) -> None:
        if self.is_looking:
            before, self.is_looking = self._before, False
            self._always = before["python"] != random.getstate() or not same(before["numpy"], _numpy_state())

    def look_again(self) -> None:
        """After a failure, which may come again."""
        self._passes = 0
