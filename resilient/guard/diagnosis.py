"""One rank's experiments on a window that failed there. No collective is called."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Literal

from resilient.guard.batches import Piece
from resilient.guard.experiments import Outcome, Symptom, bisect, describe, is_most, is_out_of_memory, trial
from resilient.guard.level import WILD, Limits
from resilient.guard.passes import Ballot, Passes
from resilient.guard.tracing import Trace
from resilient.packing import tensors_in

COMPANIONS = 3

Kind = Literal[
    "transient",  # passes when run again
    "scale",  # passes at a lower loss scale
    "memory",  # passes in parts
    "overflow",  # passes in a wider precision
    "samples",  # a few samples fail
    "batch",  # most samples fail, or none on its own, while a recent healthy batch passes
    "model",  # a recent healthy batch fails too, or there is none to ask
    "ordinary",  # the first loss is large, and so is every sample's
]


@dataclass
class Finding:
    """What one rank found out about one micro-batch. It is sent to all ranks."""

    kind: Kind
    symptom: Symptom
    rank: int
    piece: int = 0
    error: str = ""
    loss: float = math.nan
    module: str | None = None
    phase: str = "forward"
    largest: float = 0.0
    mode: str = ""
    parts: int = 1
    wild: bool = False
    positions: list[int] = field(default_factory=list)  # to leave out
    samples: list[int] = field(default_factory=list)  # their dataset indices, or else their positions
    names: list[str] = field(default_factory=list)


class Examination:
    """Asks, in order of cost: again? at a lower scale? in parts? wider? a healthy batch too? without some samples?"""

    def __init__(self, passes: Passes, limits: Limits, control: Piece | None, floor: float, first: bool) -> None:
        self.passes, self.limits, self.control, self.floor, self.first = passes, limits, control, floor, first
        self.mode, self.rank = passes.mode, passes.ranks.rank
        self.error = passes.error
        self._scale: float | None = None

    def run(self, window: list[Piece], ballot: Ballot) -> list[Finding]:
        seen = Outcome(int(ballot.samples), ballot.worst + 0 * ballot.loss, ballot.peak, math.nan, self.error)
        symptom = seen.symptom(self.limits) or "gradient"
        self._scale = None if symptom in ("loss", "absurd") else self.passes.scale
        findings = []
        for number, piece in enumerate(window):
            if piece.share and (finding := self._examine(piece)):
                findings.append(replace(finding, piece=number))
        if findings:
            return findings
        error, module = describe(self.error) if self.error else "", self.passes.error_module
        return [Finding("transient", symptom, self.rank, error=error, loss=seen.loss, module=module)]

    def _try(self, piece: Piece, positions: list[int] | None = None, mode: str | None = None) -> Outcome:
        mode = mode or self.mode
        scale = self._scale and (self._scale if mode == "fp16" else 1.0)
        return trial(self.passes, piece, mode, positions, scale)

    def _passes(self, outcome: Outcome) -> bool:
        return outcome.symptom(self.limits) is None

    def _examine(self, piece: Piece) -> Finding | None:
        outcome = self._try(piece)
        if (symptom := outcome.symptom(self.limits)) is None:
            return None
        self.error = self.error or outcome.error
        error = describe(outcome.error) if outcome.error else ""
        finding = Finding("model", symptom, self.rank, error=error, loss=outcome.loss, module=outcome.module)
        if symptom == "gradient" and self.mode == "fp16" and self.passes.scale > self.floor:
            self._scale = self.floor
            if self._passes(self._try(piece)):
                return replace(finding, kind="scale")
        if symptom == "memory" and (parts := self._parts_that_fit(piece)):
            return replace(finding, kind="memory", parts=parts)
        wider = self.passes.precision.wider()
        wider = wider[wider.index(self.mode) + 1 :] if self.mode in wider else wider
        if symptom not in ("memory", "absurd") and (overflow := self._overflow(piece, finding, wider)):
            return overflow
        # fp16 may be overflowing as well, which must not make innocent samples look guilty.
        mode = wider[0] if wider and self.mode == "fp16" and symptom != "memory" else self.mode
        finding = self._blame(piece, finding, mode)
        if symptom in ("loss", "gradient"):
            self._locate(finding, piece, finding.positions if finding.kind == "samples" else None)
        finding.samples = [piece.label(position) for position in finding.positions]
        finding.names = [piece.batch.name(sample) for sample in finding.samples] if piece.batch.name else []
        return finding

    def _parts_that_fit(self, piece: Piece) -> int | None:
        parts = piece.parts
        while parts < piece.size:
            parts *= 2
            outcome = self._try(replace(piece, parts=parts))
            if outcome.error is None:
                return parts
            if not is_out_of_memory(outcome.error):
                break
        return None

    def _overflow(self, piece: Piece, finding: Finding, wider: list[str]) -> Finding | None:
        for mode in wider:
            outcome = self._try(piece, mode=mode)
            # Before any loss is known, no finite one is absurd.
            if self._passes(outcome) or (self.first and outcome.symptom(self.limits) == "absurd"):
                found, healthy = replace(finding, kind="overflow", mode=mode), Trace(self.passes.names)
                trial(self.passes, piece, mode, trace=healthy)
                culprit = self._locate(found, piece, None, healthy)
                found.largest = healthy.largest(found.module or "")
                return found if culprit or finding.symptom != "error" else None
        return None

    def _blame(self, piece: Piece, finding: Finding, mode: str) -> Finding:
        rows = piece.kept
        if self.first and finding.symptom == "absurd":
            self._calibrate(piece, mode)
            if self._passes(self._try(piece, mode=mode)):
                return replace(finding, kind="ordinary")
        if self.control and not self._control_passes(piece, self.control, mode):
            return finding
        guilty = bisect(rows, lambda group: not self._passes(self._try(piece, group, mode)))
        if guilty and not is_most(len(guilty), len(rows)):
            guilty = self._confirmed(piece, guilty, mode, finding.symptom)
            if guilty and (self.control or len(guilty) < len(rows)):
                return replace(finding, kind="samples", positions=guilty)
        visibly_bad = any(t.is_floating_point() and not t.isfinite().all() for t in tensors_in(piece.batch.data))
        wild = finding.symptom == "absurd" and finding.loss - self.limits.center > WILD * self.limits.scale
        return replace(finding, kind="batch" if self.control or visibly_bad else "model", positions=rows, wild=wild)

    def _control_passes(self, piece: Piece, control: Piece, mode: str) -> bool:
        outcome = self._try(replace(control, loss=piece.loss), mode=mode)
        if outcome.error and control.loss is not piece.loss and type(outcome.error) is not type(self.error):
            outcome = self._try(control, mode=mode)  # another task's loss function, for another kind of batch
        return self._passes(outcome)

    def _calibrate(self, piece: Piece, mode: str) -> None:
        """With no history, the batch's own typical sample is the measure."""
        outcomes = [self._try(piece, [position], mode) for position in piece.kept[:15]]
        if sound := [outcome for outcome in outcomes if outcome.symptom(Limits()) is None]:
            loss, peak = (statistics.median_low(values) for values in zip(*((o.loss, o.peak) for o in sound)))
            self.limits = self.limits.around(loss, peak)

    def _confirmed(self, piece: Piece, guilty: list[int], mode: str, symptom: Symptom) -> list[int]:
        """Those that also spoil sound company. A row of padding fails alone, and harms no batch."""
        others = [position for position in piece.kept if position not in guilty]
        limits = self.limits
        if not others or symptom == "memory":
            return guilty
        if symptom == "absurd":  # and that stand out from their own batch, not just from earlier ones
            rest = self._try(piece, others, mode)
            if rest.symptom(Limits()) is None:
                limits = limits.around(rest.loss, rest.peak)
        company = others[:COMPANIONS]
        return [position for position in guilty if self._try(piece, [position, *company], mode).symptom(limits)]

    def _locate(self, finding: Finding, piece: Piece, rows: list[int] | None, healthy: Trace | None = None) -> bool:
        """Fill in the first module that goes non-finite; whether there is one."""
        scale = self._scale if finding.symptom == "gradient" else None
        trace, sound = Trace(self.passes.names), self.control
        trial(self.passes, piece, self.mode, rows, scale, trace)
        if healthy is None and sound and trace.culprit(Trace({})):
            healthy = Trace(self.passes.names)
            if not self._passes(trial(self.passes, sound, self.mode, sound.kept[: COMPANIONS + 1], trace=healthy)):
                healthy = None
        if culprit := trace.culprit(healthy) or (None if healthy else trace.culprit(Trace({}))):
            finding.module, finding.phase = culprit
        return culprit is not None
