"""Small pieces of what the user is told."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

_MOST_NAMES = 12


def warn(log: logging.Logger, message: str) -> None:
    """Every rank reads the data, and only the first speaks."""
    if os.environ.get("RANK", "0") == "0":
        log.warning("%s", message)


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name[:40]) for name in names]
    return ", ".join(quoted[:_MOST_NAMES]) + (", ..." if len(quoted) > _MOST_NAMES else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
