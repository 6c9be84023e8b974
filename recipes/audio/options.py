"""The options that both recipes take, and the checks on any option."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar

from resilient import InputError

from .mel import Mel

T = TypeVar("T")
ColumnNames = Sequence[str | int] | str | int | None


def at_least_zero(default: T, below: float = math.inf) -> T:
    """Declares a number that may be zero. Any other must be positive."""
    return field(default=default, metadata={"below": below})


def one_of(default: T, *others: T) -> T:
    return field(default=default, metadata={"choices": (default, *others)})


def column() -> Any:
    """Declares the name or number of a column, or a list of them. None leaves it to the reader."""
    return field(default=None, metadata={"column": True})


class Checked:
    """Makes a dataclass of options refuse a value that does not suit the default's type or the declared range."""

    prefix = "recipe."

    def __post_init__(self: Any) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if expected := _expected(value, option.default, option.metadata):
                raise InputError(f"{self.prefix}{option.name} must be {expected}, not {value!r}")

    @classmethod
    def parse(cls: type[T], values: Mapping[str, Any]) -> T:
        declared: Any = cls
        known = [option.name for option in fields(declared)]
        for key in values:
            if key not in known:
                close = difflib.get_close_matches(key, known, n=1)
                hint = f"Did you mean {declared.prefix}{close[0]}?" if close else f"The options: {', '.join(known)}."
                raise InputError(f"{declared.prefix}{key} is not an option. {hint}")
        return cls(**values)


def _expected(value: Any, default: Any, limits: Mapping[str, Any]) -> str | None:
    if choices := limits.get("choices"):
        if any(type(value) is type(choice) and value == choice for choice in choices):
            return None
        return f"one of {', '.join(str(choice) for choice in choices if choice is not None)}"
    if "column" in limits:
        names = value if isinstance(value, list | tuple) else [value]
        return None if value is None or all(type(name) in (str, int) for name in names) else "a column's name or number"
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    kind = "whole number" if isinstance(default, int) else "number"
    is_number = type(value) in (int, type(default))
    if "below" not in limits:
        return None if is_number and 0 < value < math.inf else f"a positive {kind}"
    bound = f" and below {limits['below']:g}" if limits["below"] < math.inf else ""
    return None if is_number and 0 <= value < limits["below"] else f"a {kind} of at least 0{bound}"


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Checked):
    """Settles what an index file leaves open. A recipe takes these keys by deriving its options from this class too."""

    audio_column: ColumnNames = column()
    text_column: ColumnNames = column()
    start_column: ColumnNames = column()
    end_column: ColumnNames = column()
    duration_column: ColumnNames = column()
    ignore_columns: ColumnNames = column()
    time_unit: str | None = one_of(None, "s", "ms", "samples")


@dataclass(frozen=True)
class SpeechOptions(Checked):
    # The options that trained weights depend on. A recipe adds those of its model.
    FIXED: ClassVar[tuple[str, ...]] = ("sample_rate", "n_fft", "hop_length", "n_mels", "f_max", "width", "heads")

    sample_rate: int = 16000
    n_fft: int = 512
    hop_length: int = 160
    n_mels: int = 80
    f_max: float = 8000.0
    max_seconds: float = 120.0
    val_share: float = at_least_zero(0.05, below=1)
    cache_features: bool = True
    width: int = 96
    heads: int = 2
    dropout: float = at_least_zero(0.1, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            raise InputError(f"recipe.width={self.width} must be a multiple of twice recipe.heads={self.heads}")

    def mel(self) -> Mel:
        return Mel(self.sample_rate, self.n_fft, self.hop_length, self.n_mels, self.f_max)
