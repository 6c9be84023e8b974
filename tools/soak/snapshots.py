"""Deaths in the middle of a snapshot: when half of it is copied, and before and after its record is written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from resilient.trainer.checkpoints import sealed
from resilient.trainer.checkpoints.blocks import Blocks
from tools.soak.ledger import Ledger
from tools.soak.saboteur import die


def strike_snapshots(ledger: Ledger) -> None:
    memory_for, write_label = Blocks.memory_for, sealed.write_label

    def chance(last_deed: Callable[[], object] = bool) -> None:
        for number, _ in ledger.due({"killed_in_a_snapshot"})[:1]:
            ledger.fire(number)
            last_deed()
            die()

    def while_copying(*arguments: Any) -> Any:
        memory = memory_for(*arguments)
        chance(lambda: [tensor.zero_() for tensor in list((memory or {}).values())[::2]])
        return memory

    def while_sealing(*arguments: Any) -> None:
        chance()
        write_label(*arguments)

    Blocks.memory_for, sealed.write_label = while_copying, while_sealing
