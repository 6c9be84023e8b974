"""The options that settle what a file leaves open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from resilient import InputError

from ..series import Frequency

_CHOICES = {
    "decimal": (None, "point", "comma"),
    "dayfirst": (None, True, False),
    "repeats": ("refuse", "first", "last", "mean", "sum"),
    "gaps": ("mask", "zero"),
    "times_in_header": (None, True, False),
}
# These describe how one file is written. The other options say what the series are.
LAYOUT = ("time_column", "id_columns", "value_columns", "dayfirst", "date_format", "decimal", "times_in_header")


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

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in choices:
                allowed = ", ".join(str(choice).lower() for choice in choices if choice is not None)
                raise InputError(f"recipe.{key} must be one of {allowed}, not {getattr(self, key)!r}")
        for key in ("time_column", "id_columns", "value_columns", "known_covariates", "past_covariates"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, as_names(getattr(self, key)))
        _ = self.frequency
        try:
            ZoneInfo("UTC" if self.time_zone is None else self.time_zone)
        except (KeyError, ValueError, TypeError, OSError):
            raise InputError(
                f"recipe.time_zone must name a zone, as Europe/Berlin or America/Chicago do, not {self.time_zone!r}"
            ) from None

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
