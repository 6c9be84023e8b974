"""The way back: checked snapshots, questions to the trusted weights, repair, rollback and the stop.

Every method is collective.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from resilient.errors import TrainingStopped
from resilient.guard import policy, rng
from resilient.guard.batches import Piece
from resilient.guard.events import ADVICE, Event, on_ranks
from resilient.guard.experiments import trial
from resilient.guard.integrity import Damage, Integrity
from resilient.guard.level import model_is_to_blame, recent_loss
from resilient.guard.snapshots import LATEST, Snapshot, Snapshots
from resilient.packing import Packed

if TYPE_CHECKING:
    from resilient.guard.parts import Parts

EVIDENCE = 6  # one batch is too noisy to condemn the weights
MODEL = "model/tensors/"


@dataclass(frozen=True)
class Fault:
    """A cause and its evidence, waiting to hear what was done about it."""

    cause: str
    text: str
    ranks: Sequence[int] = ()
    module: str | None = None
    samples: Sequence[int] = field(default_factory=list)
    incident: str | None = None


class History:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.snapshots = Snapshots(parts.options, parts.folder)
        self.integrity = Integrity(parts.weights, parts.ema, parts.ranks, self._trusted_tensor)
        self.last_window: list[Piece] = []
        self.high_windows: deque[list[Piece]] = deque(maxlen=EVIDENCE)  # of the present streak
        self.control: Piece | None = None  # a micro-batch of the last calm update
        self.checked_at: int | None = None  # the attempt at which the state was last found sound
        self.rewound_to: int | None = None  # the step of the last rewind
        self._seed = torch.initial_seed()

    def report(self, action: str, fault: Fault, remedy: str, step: int | None = None) -> Event:
        parts = self.parts
        step = parts.clock.step if step is None else step
        message = f"step {step}: {fault.text}. {remedy}"
        event = Event(
            parts.attempt, step, action, fault.cause, list(fault.ranks), list(fault.samples), fault.module, message,
            fault.incident,
        )  # fmt: skip
        parts.journal.record(event)
        return event

    def save_incident(self, kind: object, rank: int, piece: Piece, text: str, mode: str, scale: float) -> str | None:
        """`rank` saves its own `piece`, if few of this kind have been saved yet."""
        parts, name, indices = self.parts, None, piece.batch.indices
        if not parts.incidents.wanted(kind):
            return None
        if rank == parts.ranks.rank and piece.batch.share:
            facts: dict[str, Any] = {"step": parts.clock.step, "message": text, "precision": mode, "loss_scale": scale}
            facts["samples"] = None if indices is None else [int(index) for index in indices]
            with parts.ranks.patiently():
                name = parts.incidents.save(parts.attempt, piece, facts)
        return parts.ranks.share(name, rank)

    def check(self) -> bool:
        """Inspect the state and repair it; False when that took a rollback."""
        if self.checked_at != self.parts.attempt:
            if (damage := self.integrity.inspect(failing=False)) and not self.repair(damage):
                return False
            self.checked_at = self.parts.attempt
        return True

    def snapshot(self, trusted: bool = False) -> Snapshot | None:
        """Call `check` first. Only the first rank gets one."""
        parts = self.parts
        with parts.ranks.patiently():
            taken = (
                self.snapshots.take(parts.clock.step, parts.rewound.capture(), trusted) if parts.ranks.first else None
            )
        parts.ranks.gather(None)  # the others wait here, where a slow disk is not taken for a hang
        return taken

    def snapshot_if_due(self) -> None:
        """One that replaces the only snapshot cannot wait for trust, so its weights are probed."""
        parts = self.parts
        if self.check():
            due, replaces = parts.ranks.share((self.snapshots.due(parts.clock.step), self.snapshots.room_for_one))
            if due and not (replaces and (parts.level.streak or not self.probe())):
                self.snapshot(trusted=replaces)

    def _target(self, further_back: bool = False) -> Snapshot | None:
        with self.parts.ranks.patiently():
            return self.snapshots.target(further_back) if self.parts.ranks.first else None

    def repair(self, damage: Damage, incident: str | None = None) -> bool:
        """Copy the state from a sound rank; False when there was none, and it took a rollback."""
        parts = self.parts
        fault = Fault("state", damage.what + on_ranks(damage.ranks), damage.ranks, damage.module, incident=incident)
        if damage.source is None:
            frozen = parts.weights.parameters.keys() - parts.weights.can_change().keys()
            if damage.tensor in frozen and not self._reload(frozen):
                self.stop(fault, "it is frozen, so no snapshot holds it", "Load the frozen weights again.")
            self.give_up(fault)
            return False
        own = parts.rewound.capture(frozen_too=True) if parts.ranks.rank == damage.source else None
        parts.rewound.restore(own, damage.source)
        self.integrity.torn = None
        self.report("resync", fault, f"The state was copied from rank {damage.source} to the others.")
        return True

    def _reload(self, names: set[str]) -> bool:
        """From the newest trusted checkpoint; whether there is one."""
        parts, archive = self.parts, self.snapshots.archive
        with parts.ranks.patiently():
            saved = archive(LATEST) if archive else None
        if found := parts.ranks.share(saved is not None):
            self._receive(saved, {MODEL + name: parts.weights.parameters[name].detach() for name in names})
        return found

    def _receive(self, source: Snapshot | None, live: dict[str, torch.Tensor]) -> None:
        saved = Packed(None, {name: t for name, t in source.state.tensors.items() if name in live}) if source else None
        self.parts.rewound.receive(saved, live)

    def give_up(self, fault: Fault) -> None:
        """Skip, roll back or stop, as the policy says."""
        parts, step = self.parts, self.parts.clock.step
        decision, parts.books.ledger = policy.after_failure(parts.books.ledger, fault.cause, step, parts.options)
        if decision.action == "skip":
            self.report("skip", fault, "The update was skipped.")
        elif decision.action == "stop":
            self.stop(fault, decision.why)
        elif not self.rewind(decision.further_back):
            self.stop(fault, "there is no snapshot to go back to")
        else:
            ledger = parts.books.ledger
            rng.seed(rng.derive(self._seed, ledger.rollbacks, parts.ranks.rank), parts.ranks.device)
            cut = f", with the learning rate cut to {ledger.lr_scale:.3g}x" if decision.cut else ""
            self.report("rollback", fault, f"Rolled back to step {parts.clock.step} and reseeded{cut}.", step)

    def stop(self, fault: Fault, why: str, advice: str | None = None) -> NoReturn:
        step = self.parts.clock.step
        back = f" The model is back at step {self.parts.clock.step}." if self.rewind(False) else ""
        advice = advice or ADVICE.get(fault.cause, ADVICE["unknown"])
        raise TrainingStopped(self.report("stop", fault, f"Stopped, because {why}.{back} {advice}", step).message)

    def rewind(self, further_back: bool) -> bool:
        parts = self.parts
        target = self._target(further_back)
        if not parts.ranks.share(target is not None):
            return False
        parts.rewound.restore(target.state if target else None)
        self.snapshots.rewind(parts.clock.step)
        self.integrity.forget()
        self.high_windows.clear()
        self.last_window, self.checked_at, self.rewound_to = [], None, parts.clock.step
        return True

    def _trusted_tensor(self, name: str) -> torch.Tensor | None:
        target = self._target()
        return target.state.tensors.get(MODEL + name) if target else None

    @contextmanager
    def trusted_weights(self) -> Iterator[float | None]:
        """The model holds the last trusted weights. Yields their loss at the time; None if there are none."""
        parts = self.parts
        target = self._target()
        then = target and recent_loss(target.state.skeleton["level"])
        then = parts.ranks.share(target and (parts.level.first or 0.0 if then is None else then))
        if then is None:
            yield None
            return
        live = {MODEL + name: tensor.detach() for name, tensor in parts.weights.can_change().items()}
        own = {name: tensor.to("cpu", copy=True) for name, tensor in live.items()}
        self._receive(target, live)
        parts.buffers.save()
        try:
            yield then  # type: ignore[misc]
        finally:
            for name, tensor in live.items():
                tensor.copy_(own[name])
            parts.buffers.save()

    def _mean_loss(self, pieces: Sequence[Piece]) -> float | None:
        """Over all ranks; infinite when a pass fails. Tried in the widest precision before it counts as failed."""
        losses, precision = [], self.parts.precision
        for piece in pieces:
            for mode in [precision.name, *precision.wider()[-1:]] if piece.share else []:
                outcome = trial(self.parts.passes, piece, mode)
                if sound := outcome.error is None and math.isfinite(outcome.loss):
                    break
            if piece.share:
                losses.append(outcome.loss if sound else math.inf)
        losses = [loss for own in self.parts.ranks.gather(losses) for loss in own]
        return sum(losses) / len(losses) if losses else None

    def blown_up(self, window: Sequence[Piece]) -> Fault | None:
        """Whether the loss on `window` is high through the model's own fault."""
        base, ceiling = self.parts.level.bounds()
        self.parts.buffers.save()
        now = self._mean_loss(window)
        if now is None or (now <= ceiling and math.isfinite(now)):
            return None
        control = self._mean_loss([self.control] if self.control else [])
        with self.trusted_weights() as then:
            trusted = None if then is None else self._mean_loss(window)
        if trusted is None or then is None:
            return None
        if not model_is_to_blame(now, control, trusted, then, base, min(ceiling, 1e300)):
            return None
        text = f"the loss has blown up from {base:.3g} to {now:.3g}, where the last trusted weights give {trusted:.3g}"
        incident = self.save_incident("diverged", 0, window[-1], text, self.parts.precision.name, 1.0)
        return Fault("diverged", text, incident=incident)

    def probe(self) -> bool:
        """Check the state and the loss of the present weights; False when that took a rollback."""
        if not self.check():
            return False
        windows = [*self.high_windows] or [self.last_window]
        self.high_windows.clear()
        if fault := self.blown_up([piece for window in windows for piece in window]):
            self.give_up(fault)
        return fault is None
