"""The errors of torch and its backends that have no type of their own, and are known only by their words.

No other module branches on the text of one of them.
"""

from __future__ import annotations

from collections.abc import Iterable

MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "_alloc_failed",
    "_allocation_failed",
    "unable to find an engine",  # cuDNN's words when no algorithm's workspace fits
)
STICKY = (
    "device-side assert", "illegal memory access", "illegal instruction was encountered", "misaligned address",
    "unspecified launch failure", "launch timed out", "hardware stack error", "invalid program counter",
    "uncorrectable ecc error", "uncorrectable nvlink error",
)  # fmt: skip
LOST_PEER = ("connection closed by peer", "connection reset by peer", "broken pipe")
COLLECTIVES = ("gloo", "NCCL", "Connection closed by peer", "Connection reset")
MACHINE = ("DataLoader worker (pid", "CUDA error", *COLLECTIVES)
MISUSE = (
    "does not support", "not supported", "doesn't have", "invalid usage", "invalid argument", "invalid device ordinal",
    "duplicate gpu", "address already in use",
)  # fmt: skip


def _has_any(text: str, phrases: Iterable[str]) -> bool:
    return any(phrase in text for phrase in phrases)


def lacks_memory(error: BaseException) -> bool:
    return isinstance(error, (RuntimeError, OSError)) and _has_any(str(error).lower(), MEMORY)


def is_sticky(error: BaseException) -> bool:
    """After it, every call on the device fails until the process ends."""
    text = str(error).lower().replace("device-side assertions", "")  # advice that torch adds to any CUDA error
    return _has_any(text, STICKY)


def may_be_a_bad_index(error: BaseException) -> bool:
    """Of a sticky error. A kernel that does not assert reads where the index points."""
    return _has_any(str(error).lower(), ("device-side assert triggered", "illegal memory access"))


def is_from_cuda(error: BaseException) -> bool:
    return "CUDA error" in str(error)


def is_from_gloo(error: BaseException) -> bool:
    return "gloo" in str(error)


def lost_a_peer(error: BaseException) -> bool:
    text = str(error).lower()
    return "gloo" in text and _has_any(text, LOST_PEER)


def is_cured_by_a_restart(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _has_any(str(error), MACHINE)


def is_from_a_collective(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _has_any(str(error), COLLECTIVES)


def is_misuse(error: BaseException) -> bool:
    """Of an error of a device or a backend: the caller's mistake, which a restart would repeat."""
    return _has_any(str(error).lower(), MISUSE)


def is_about_shared_memory(error: BaseException | str) -> bool:
    return "</torch_" in str(error)  # how torch names its files there


def is_state_dict_mismatch(error: BaseException) -> bool:
    return str(error).startswith("Error(s) in loading state_dict")


def is_empty_parameter_list(error: BaseException) -> bool:
    return "empty parameter list" in str(error)
