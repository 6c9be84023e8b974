"""Saves what it takes to reproduce a failure: the batch, the random state and the weights."""

from __future__ import annotations

import json
import logging
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from resilient.guard.batches import Piece
from resilient.guard.weights import Weights
from resilient.packing import pack, to_json
from resilient.storage import optional_write, write_tensors

log = logging.getLogger("resilient")
FORMAT = 1
KEPT_OF_A_KIND = 3


class Incidents:
    def __init__(self, folder: Path | None, gigabytes: float, weights: Weights, rank: int) -> None:
        self.root = folder and folder / "incidents"
        self.cap, self.weights, self.rank = gigabytes * 2**30, weights, rank
        self._kinds: Counter[object] = Counter()

    def wanted(self, kind: object) -> bool:
        """Count one more failure of this kind; whether it is among the first few. The same on every rank."""
        self._kinds[kind] += 1
        return self.root is not None and self.cap > 0 and self._kinds[kind] <= KEPT_OF_A_KIND

    def save(self, attempt: int, piece: Piece, facts: dict[str, Any]) -> str | None:
        """The folder, relative to the run's. Weights that would pass the cap are left to a checkpoint."""
        assert self.root is not None
        folder = self.root / f"attempt-{attempt}-rank-{self.rank}"
        if folder.exists():
            return f"incidents/{folder.name}"
        partial = folder.with_name(f".{folder.name}")
        batch, weights = pack({"batch": piece.batch.data, "rng": piece.rng}), pack(self.weights.can_change())
        try:
            record = {"format": FORMAT, **facts, "rank": self.rank, "inputs": to_json(batch.skeleton)}
            with optional_write(folder):
                room = self.cap - self._used() - len(json.dumps(record)) - batch.nbytes - 2**16
                if room < 0:
                    return None
                record["weights"] = "weights.safetensors" if weights.nbytes <= room else self._newest_checkpoint()
                partial.mkdir(parents=True, exist_ok=True)
                write_tensors(partial / "inputs.safetensors", batch.tensors, durable=False)
                if weights.nbytes <= room:
                    write_tensors(partial / "weights.safetensors", weights.tensors, durable=False)
                (partial / "incident.json").write_text(json.dumps(record))
                partial.rename(folder)
                return f"incidents/{folder.name}"
        except TypeError as error:
            log.warning("no incident was saved for attempt %d: %s", attempt, error)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return None

    def _used(self) -> int:
        assert self.root is not None
        return sum(file.stat().st_size for file in self.root.glob("attempt-*/*"))

    def _newest_checkpoint(self) -> str | None:
        assert self.root is not None
        steps = [path.name.removeprefix("checkpoint-") for path in self.root.parent.glob("checkpoint-*")]
        newest = max((int(step) for step in steps if step.isdigit()), default=None)
        return None if newest is None else f"../../checkpoint-{newest}/model.safetensors"
