"""The options that settle what a file leaves open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

from resilient.common.schema import Kind, maybe, one_of, require

from ...files.text import ENCODING
from ..series import Frequency

_CHOICES = {
    "decimal": maybe(one_of("point", "comma")),
    "dayfirst": maybe(one_of(True, False)),
    "repeats": one_of("refuse", "first", "last", "mean", "sum"),
    "gaps": one_of("mask", "zero"),
    "times_in_header": maybe(one_of(True, False)),
    "encoding": maybe(ENCODING),
}
# These describe how one file is written. The other options say what the series are.
_COLUMNS = ("time_column", "id_columns", "value_columns")
LAYOUT = (*_COLUMNS, "dayfirst", "date_format", "decimal", "times_in_header", "encoding", "sheet")


def _is_a_zone(name: Any) -> bool:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        return False
    return True


_ZONE = Kind("a zone's name, such as Europe/Berlin or America/Chicago", _is_a_zone)


def as_names(names: object) -> list[str]:
    """An option that takes one name or a list, as a list."""
    if names is None:
        return []
    return [str(name) for name in (names if isinstance(names, Sequence) and not isinstance(names, str) else [names])]


@dataclass(frozen=True)
class ReadOptions:
    """None means: work it out from the file, and refuse if the file is ambiguous."""

    time_column: Sequence[str] | str | None = None
    id_columns: Sequence[str] | str | None = None
    value_columns: Sequence[str] | str | None = None
    freq: str | None = None
    dayfirst: bool | None = None
    date_format: str | None = None
    decimal: str | None = None
    repeats: str = "refuse"
    gaps: str = "mask"
    time_zone: str | None = None
    times_in_header: bool | None = None
    known_covariates: Sequence[str] | str | None = None
    past_covariates: Sequence[str] | str | None = None
    categories: Mapping[str, list[str]] | None = None  # Those of the covariates that held text in training.
    encoding: str | None = None
    missing: Sequence[Any] | str | float | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        require(vars(self), _CHOICES, "recipe")
        for key in (*_COLUMNS, "known_covariates", "past_covariates", "missing"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, as_names(getattr(self, key)))
        _ = self.frequency
        require(self.time_zone, maybe(_ZONE), "recipe.time_zone")

    @property
    def covariates(self) -> list[str]:
        return [*(self.known_covariates or []), *(self.past_covariates or [])]

    def expanded(self, covariates: Sequence[str] | None) -> list[str]:
        """The names, with one such as `weather=rain` for each category."""
        flags = {name: [f"{name}={label}" for label in labels] for name, labels in (self.categories or {}).items()}
        return [flag for name in covariates or [] for flag in flags.get(name, [name])]

    @property
    def rows_are_steps(self) -> bool:
        return self.time_column in (["none"], [])

    @property
    def frequency(self) -> Frequency | None:
        return None if self.freq is None else Frequency.parse(self.freq, "recipe.freq")
