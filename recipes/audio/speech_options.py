"""The options that both recipes take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from resilient import InputError
from resilient.common.schema import Kind, above, at_least, maybe, of_form, parse

from ..files.text import ENCODING
from .mel import Mel

T = TypeVar("T", bound="Parsed")
ColumnNames = Sequence[str | int] | str | int | None  # None leaves it to the reader


def _names_columns(value: Any) -> bool:
    return all(type(name) in (str, int) for name in (value if isinstance(value, list | tuple) else [value]))


COLUMNS = maybe(Kind("a column's name or number", _names_columns))


class Parsed:
    """A dataclass of options that knows where its keys stand in a command."""

    prefix = "recipe."

    @classmethod
    def parse(cls: type[T], values: Mapping[str, Any]) -> T:
        """Numbers stay as they were typed, since a run that resumes compares them with those that it recorded."""
        return parse(cls, values, cls.prefix, cast=False)


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(Parsed):
    """Settles what an index file leaves open."""

    audio_column: ColumnNames = of_form(COLUMNS, None)
    text_column: ColumnNames = of_form(COLUMNS, None)
    start_column: ColumnNames = of_form(COLUMNS, None)
    end_column: ColumnNames = of_form(COLUMNS, None)
    duration_column: ColumnNames = of_form(COLUMNS, None)
    speaker_column: ColumnNames = of_form(COLUMNS, None)
    ignore_columns: ColumnNames = of_form(COLUMNS, None)
    time_unit: Literal["s", "ms", "samples"] | None = None
    encoding: str | None = of_form(maybe(ENCODING), None)


@dataclass(frozen=True)
class SpeechOptions(CorpusOptions):
    # The options that trained weights depend on. A recipe adds those of its model.
    FIXED: ClassVar[tuple[str, ...]] = ("sample_rate", "n_fft", "hop_length", "n_mels", "f_max", "width", "heads")

    sample_rate: int = at_least(1, 16000)
    n_fft: int = at_least(1, 512)
    hop_length: int = at_least(1, 160)
    n_mels: int = at_least(1, 80)
    f_max: float = above(0, 8000.0)
    max_seconds: float = above(0, 120.0)
    val_share: float = at_least(0, 0.05, below=1)
    cache_features: bool = True
    width: int = at_least(1, 96)
    heads: int = at_least(1, 2)
    dropout: float = at_least(0, 0.1, below=1)

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise InputError(f"recipe.width={self.width} must be a multiple of twice recipe.heads={self.heads}")

    def mel(self) -> Mel:
        return Mel(self.sample_rate, self.n_fft, self.hop_length, self.n_mels, self.f_max)
