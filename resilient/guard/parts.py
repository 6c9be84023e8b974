"""Builds the guard's components around a prepared model, and registers their state."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from resilient.guard.buffers import Buffers
from resilient.guard.clipping import NoClip, NormClip
from resilient.guard.ema import Ema
from resilient.guard.events import Journal
from resilient.guard.incidents import Incidents
from resilient.guard.level import Level
from resilient.guard.passes import Passes
from resilient.guard.policy import Recovery
from resilient.guard.precision import LossScale, Precision
from resilient.guard.ranks import Ranks
from resilient.guard.reducer import Reducer
from resilient.guard.state import Books, Clock, Registry, RewoundState
from resilient.guard.support import unwrap_model, unwrap_optimizer
from resilient.guard.weights import Weights

if TYPE_CHECKING:
    from accelerate import Accelerator


class Parts:
    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        precision: str | None,
        clip: NoClip,
        ema_decay: float | None,
        loss_scale: LossScale,
        options: Recovery,
        folder: Path | None,
    ) -> None:
        module, ddp = unwrap_model(model)
        self.ranks = Ranks(accelerator.device, alone=ddp is None)
        folder = self.ranks.share(folder)  # often only the main process is given one
        self.options, self.folder, self.clip, self.loss_scale = options, folder, clip, loss_scale
        self.optimizer, self.scheduler = unwrap_optimizer(optimizer), scheduler
        self.buffers = Buffers(module, self.ranks)
        self.weights = Weights(module, self.optimizer, self.buffers)
        self.precision = Precision(precision, accelerator, module, options.allow_bf16)
        self.reducer = Reducer(ddp, self.ranks) if ddp is not None else None
        self.passes = Passes(model, self.weights, self.precision, self.reducer, self.ranks, isinstance(clip, NormClip))
        self.ema = Ema(self.weights, ema_decay)
        self.level = Level(options.spike_tolerance)
        self.clock, self.books = Clock(), Books()
        self.journal = Journal(folder, self.ranks.first)
        self.incidents = Incidents(folder, options.incident_disk_gb, self.weights, self.ranks.rank)
        self.left_out = 0  # this attempt's samples that were left out without being blamed
        self.attempt = 0  # the one under way, or else the last one
        # Each part is stored under its name and loads itself, which leaves room for a second optimizer and for shards.
        self.rewound = RewoundState(
            self.ranks, self.weights, optimizer=self.optimizer, scheduler=scheduler, ema=self.ema, clip=clip,
            level=self.level, clock=self.clock,
        )  # fmt: skip
        self.kept = Registry(books=self.books, precision=self.precision, loss_scale=loss_scale, buffers=self.buffers)
