"""Which floating-point type forward runs in, and the dynamic loss scale that fp16 needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from resilient.common.schema import above, at_least, one_of, require
from resilient.errors import InputError
from resilient.guard.step.own_autocast import WIDTH, OwnAutocast
from resilient.guard.torch_internals.compiler import eagerly
from resilient.guard.torch_internals.names import (
    get_cudnn_allow_tf32,
    get_fp32_precision,
    set_cudnn_allow_tf32,
    set_fp32_precision,
)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NEWS = {"bf16": 1, "fp16": 2}  # how a ballot names an autocast that the loss has been found to open
NO_CAST = nullcontext()
FP32_KERNELS = [(backend, kind) for backend in ("cuda", "mkldnn") for kind in ("matmul", "conv", "rnn")]


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def resolve(name: str, device_type: str, bf16: bool) -> str:
    """The precision that `name` means on a device, given whether bf16 may be used there."""
    require(name, one_of("auto", *DTYPES), "precision")
    if name == "auto":
        return "fp32" if device_type in ("cpu", "mps") else "bf16" if bf16 else "fp16"
    if name == "bf16" and not bf16:
        raise InputError(
            f"precision=bf16, but a {device_type} device of this run has no bf16 or recovery.allow_bf16 rules it out; "
            "use precision=fp16 or precision=auto"
        )
    return name


def autocast(name: str, device_type: str) -> AbstractContextManager[Any]:
    return nullcontext() if name == "fp32" else torch.autocast(device_type, DTYPES[name])


def _width(name: str) -> int:
    return WIDTH[DTYPES[name]]


@contextmanager
def _upcast(device_type: str) -> Iterator[None]:
    """Autocast to fp32, which also widens weights that are stored in half precision."""
    with torch.autocast(device_type, torch.float16):
        torch.set_autocast_dtype(device_type, torch.float32)  # the constructor accepts only half types
        yield


@contextmanager
def exact_fp32() -> Iterator[None]:
    """fp32 kernels keep all bits of their inputs. With TF32, which is cuDNN's default, they keep ten.

    torch has older and newer switches for it, and raises when an older one is read while they disagree. A model may
    read one in forward, so both kinds are set. The newer ones have no reliable public name for cuDNN's RNNs.
    """
    with ExitStack() as undo:
        for backend, kind in FP32_KERNELS:
            undo.callback(set_fp32_precision, backend, kind, get_fp32_precision(backend, kind))
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(set_cudnn_allow_tf32, get_cudnn_allow_tf32())
            set_cudnn_allow_tf32(False)
        for backend, kind in FP32_KERNELS:
            set_fp32_precision(backend, kind, "ieee")
        yield


@dataclass(frozen=True)
class BakedAutocast:
    """An autocast inside the model's own forward."""

    precision: str
    replaced_by: Callable[[Callable[[], AbstractContextManager[Any]]], AbstractContextManager[Any]]


class Precision:
    """Owns the run's present precision, which is wider than the one asked for after lasting overflows.

    A loss may open a narrower autocast of its own. That is then the run's precision, with all that follows from it.
    """

    def __init__(
        self, name: str, device_type: str, bf16: bool, baked: BakedAutocast | None = None, in_the_weights: bool = False,
        before_widening: Callable[[], None] | None = None,
    ) -> None:  # fmt: skip
        """`in_the_weights` says that `name` is the type of the weights, with no autocast and no loss scale.

        `before_widening` is called once, when a wider precision is first used.
        """
        self._in_the_weights, self._before_widening = in_the_weights, before_widening
        self.asked = self.name = self.usual = name  # the usual one is that of the code as it is written
        self.scaled = () if in_the_weights and name == "fp16" else ("fp16",)  # those that need a loss scale
        self._casts_nothing = name == "fp32" and baked is None
        self._heard = OwnAutocast(device_type, self._note_compiled)
        self._is_compiled_in = False  # the loss's own autocast, which compiled code then keeps as it was traced
        self._device_type, self._bf16, self._baked = device_type, bf16, baked

    def _note_compiled(self) -> None:
        self._is_compiled_in = True

    def wider(self, than: str | None = None) -> list[str]:
        """What to try, in order, when a precision fails; by default the present one."""
        after_fp16 = ["bf16", "fp32"] if self._bf16 else ["fp32"]
        return {"fp16": after_fp16, "bf16": ["fp32"], "fp32": []}[than or self.name]

    def finest_first(self) -> list[str]:
        """The present one and all that are wider."""
        return [*reversed(self.wider()), self.name]

    def listening(self, name: str) -> AbstractContextManager[Any]:
        """As `context`, and it hears of an autocast that the loss opens."""
        if name != self.usual:
            return self._wider_context(name)
        return self._heard if self._casts_nothing else self._listening_within(self._outer_context(self.asked))

    @contextmanager
    def _listening_within(self, cast: AbstractContextManager[Any]) -> Iterator[None]:
        with cast, self._heard:
            yield

    def news(self) -> int:
        """One of `NEWS` if this rank has heard of a narrower autocast than the usual one, or else 0."""
        heard = self._heard.narrowest
        if heard is torch.float32 or WIDTH[heard] >= _width(self.usual):
            return 0
        return NEWS["fp16" if heard is torch.float16 else "bf16"]

    def adopt(self, news: float) -> None:
        """Take in the highest `news` of all ranks."""
        self.usual = self.name = "fp16" if news == NEWS["fp16"] else "bf16"

    def around(self, name: str) -> str:
        """The precision outside the loss's own autocast."""
        return name if self.usual == self.asked else max(name, self.asked, key=_width)

    def widening(self, name: str) -> AbstractContextManager[Any]:
        """Within it, no autocast is narrower than `name`."""
        return NO_CAST if name == self.usual else self._widened(name)

    @contextmanager
    def _widened(self, name: str) -> Iterator[None]:
        eager = eagerly() if self._is_compiled_in and self.usual != self.asked else NO_CAST
        with eager, OwnAutocast(self._device_type, self._note_compiled, DTYPES[name]):
            yield

    def context(self, name: str) -> AbstractContextManager[Any]:
        """Wraps the loss function."""
        return self._outer_context(self.asked) if name == self.usual else self._wider_context(name)

    @contextmanager
    def _wider_context(self, name: str) -> Iterator[None]:
        with self._outer_context(self.around(name)), self.widening(name):
            yield

    def _outer_context(self, name: str) -> AbstractContextManager[Any]:
        if name != self.asked and self._before_widening:
            self._before_widening()
            self._before_widening = None
        if self._baked is None:
            return self._cast(name)
        return nullcontext() if name == self._baked.precision else self._baked.replaced_by(lambda: self._cast(name))

    def _cast(self, name: str) -> AbstractContextManager[Any]:
        if self._in_the_weights and name == self.asked:
            return nullcontext()
        widened = name == "fp32" and self.asked != "fp32"
        return _upcast(self._device_type) if widened else autocast(name, self._device_type)

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self.asked, "name": self.name, "usual": self.usual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["asked"] != self.asked:  # a new request wins over an old fallback
            return
        if (usual := state["usual"]) in ("fp16", "bf16") and _width(usual) < _width(self.usual):
            self.usual = self.name = usual
        if state["name"] != self.usual:
            self.name = state["name"] if state["name"] in self.wider() + [self.name] else "fp32"


@dataclass
class LossScale:
    """Falls after `hysteresis` backward overflows, doubles after `growth_steps` clean updates."""

    initial: float = above(0, 2.0**16)
    floor: float = above(0, 1.0)
    growth_steps: int = at_least(1, 2000)
    hysteresis: int = at_least(1, 2)

    def __post_init__(self) -> None:
        self.value = max(self.initial, self.floor)
        self.overflows = self.clean = 0

    def after_update(self, used: float) -> None:
        """An update has been made at the scale `used`."""
        if used < self.value:
            self.overflowed(used)
        if used == self.value:
            self.passed()

    def overflowed(self, working: float) -> None:
        """Backward overflowed at `value`, and passed at `working`."""
        self.overflows, self.clean = self.overflows + 1, 0
        if self.overflows >= self.hysteresis:
            self.value, self.overflows = max(working, self.floor), 0

    def passed(self) -> None:
        self.clean += 1
        if self.clean >= self.growth_steps:
            self.value, self.overflows, self.clean = min(2 * self.value, max(self.initial, 2.0**32)), 0, 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "overflows": self.overflows, "clean": self.clean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self.overflows, self.clean = max(state["value"], self.floor), state["overflows"], state["clean"]
