"""Messages between the ranks, which travel with a window's vote."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Mail:
    """A step without any has no more collectives."""

    outbox: list[Any] = field(default_factory=list)
    inbox: list[Any] = field(default_factory=list)

    def send(self, message: Any) -> None:
        """Every rank can take `message` once the present window has closed. Not collective."""
        self.outbox.append(message)

    def take(self) -> list[Any]:
        messages, self.inbox = self.inbox, []
        return messages
