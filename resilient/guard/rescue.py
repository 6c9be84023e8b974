"""What all ranks do together when a window has failed: pool their findings, apply the remedy, run it again."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from resilient.guard import policy
from resilient.guard.batches import Piece
from resilient.guard.diagnosis import Examination, Finding
from resilient.guard.events import name_samples, on_ranks, symptom_of
from resilient.guard.experiments import trial
from resilient.guard.history import Fault, History
from resilient.guard.level import Limits
from resilient.guard.passes import Tally
from resilient.guard.precision import DTYPES

if TYPE_CHECKING:
    from resilient.guard.parts import Parts

ROUNDS = 6
PASSING_ERRORS = (RuntimeError, OSError)  # what hardware raises; any other type is a bug even if it does not recur


class FailedElsewhere(RuntimeError):
    """The user's code raised on another rank, which shows the traceback."""


class Rescue:
    """One window's way from a failed vote to a good one. Every branch is taken on values that all ranks hold."""

    def __init__(self, parts: Parts, history: History, window: list[Piece]) -> None:
        self.parts, self.history, self.window = parts, history, window
        self.limits = parts.level.limits()
        self.mode, self.scale = parts.passes.mode, parts.passes.scale
        self.remedied: list[tuple[Finding, Fault]] = []
        self.doubtful = False
        self._error: Exception | None = None

    def run(self, tally: Tally) -> Tally | None:
        """The vote to apply; None when the attempt ended in a skip or a rollback."""
        parts, rounds = self.parts, 0
        while suspects := tally.suspects(self.limits):
            parts.buffers.put_back()
            if damage := self.history.integrity.inspect(failing=True):
                rank = (damage.ranks or suspects)[0]
                if not self.history.repair(damage, self._incident(("state", damage.module), rank, 0, damage.what)):
                    return None
                parts.buffers.save()
                findings = []
            else:
                findings = self._examine(tally, suspects)
            rounds += not findings or any(finding.kind != "scale" for finding in findings)
            fault = self._judge(findings)
            if fault is None and rounds > ROUNDS:
                self._raise_bug(findings)
                fault = self._fault("unknown", findings) if findings else Fault("state", "the state keeps going bad")
            if fault:
                self._give_up(fault)
                return None
            self._remedy(findings)
            tally = parts.passes.redo(self.window, self.mode, self.scale)
        if not tally.share:
            self._nothing_left()
            return None
        self._announce()
        tally.doubtful = self.doubtful
        return tally

    def _examine(self, tally: Tally, suspects: list[int]) -> list[Finding]:
        parts, findings = self.parts, []
        if parts.ranks.rank in suspects:
            first = not parts.level.count
            examination = Examination(parts.passes, self.limits, self.history.control, parts.loss_scale.floor, first)
            findings = examination.run(self.window, tally.ballots[parts.ranks.rank])
            self._error = examination.error
            vanished = findings[0].kind == "transient" and findings[0].symptom == "error"
            if vanished and not isinstance(self._error, PASSING_ERRORS):
                findings[0].kind = "model"
        return [finding for own in parts.ranks.gather(findings) for finding in own]

    def _judge(self, findings: list[Finding]) -> Fault | None:
        """Put what no rank could explain alone to the trusted weights. None if the window can be run again."""
        level = self.parts.level
        unexplained = [finding for finding in findings if finding.kind in ("batch", "model")]
        if broken := [finding for finding in unexplained if finding.symptom != "absurd"]:
            if self._passes_on_trusted_weights(broken):
                return self._fault("diverged", broken, ", though the last trusted weights pass")
            self._raise_bug(broken)
            if hopeless := [finding for finding in broken if finding.kind == "model"]:
                memory = hopeless[0].symptom == "memory"
                tried = ", even for one sample" if memory else ", which no retry, precision or choice of samples cures"
                return self._fault("memory" if memory else "unknown", hopeless, tried)
        elif unexplained:
            if fault := self.history.blown_up(self.window):
                return fault
            if not all(finding.wild for finding in unexplained):
                self.limits, self.doubtful = Limits(), level.count > 0
                findings[:] = [finding for finding in findings if finding not in unexplained]
        if any(finding.kind == "ordinary" for finding in findings) and all(f.kind != "samples" for f in findings):
            self.limits = Limits()
        return None

    def _raise_bug(self, findings: list[Finding]) -> None:
        """An exception that nothing explains is the user's to see."""
        if bugs := [finding for finding in findings if finding.symptom == "error"]:
            if self._error and any(finding.rank == self.parts.ranks.rank for finding in bugs):
                raise self._error
            raise FailedElsewhere(f"{bugs[0].error}{on_ranks([bugs[0].rank])}")

    def _passes_on_trusted_weights(self, findings: list[Finding]) -> bool:
        parts = self.parts
        own = [self.window[finding.piece] for finding in findings if finding.rank == parts.ranks.rank]
        if any(finding.symptom == "memory" for finding in findings):
            return False
        with self.history.trusted_weights() as then:
            passed = then is not None and all(
                trial(parts.passes, piece, self.mode, scale=1.0).symptom(Limits()) is None for piece in own
            )
        still_fails = all(trial(parts.passes, p, self.mode, scale=self.scale).symptom(Limits()) for p in own if passed)
        return all(parts.ranks.gather(passed and still_fails))

    def _remedy(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.kind not in ("scale", "ordinary"):
                self.remedied.append((finding, self._fault(finding.kind, [finding])))
        for finding in findings:
            own = finding.rank == self.parts.ranks.rank
            if finding.kind == "overflow" and (self.mode == "fp16" or finding.mode == "fp32"):
                self.mode, self.scale = finding.mode, 1.0
            elif finding.kind == "memory" and own:
                self.window[finding.piece].parts = finding.parts
            elif finding.kind in ("samples", "batch") and own:
                self.window[finding.piece].dropped.update(finding.positions)
        if self.mode == "fp16" and any(finding.kind == "scale" for finding in findings):
            self.scale = max(self.scale / 2, self.parts.loss_scale.floor)

    def _fault(self, cause: str, findings: list[Finding], more: str = "") -> Fault:
        lead = next((finding for finding in findings if finding.module), findings[0])
        ranks = sorted({finding.rank for finding in findings})
        text = f"{symptom_of(lead)}{on_ranks(ranks)}{more}"
        return Fault(
            cause, text, ranks, lead.module, incident=self._incident((cause, lead.module), lead.rank, lead.piece, text)
        )

    def _incident(self, kind: object, rank: int, piece: int, text: str) -> str | None:
        return self.history.save_incident(kind, rank, self.window[piece], text, self.mode, self.scale)

    def _give_up(self, fault: Fault) -> None:
        self.parts.buffers.put_back()
        self.history.give_up(fault)

    def _nothing_left(self) -> None:
        self._announce_drops("samples", "Left out.")
        whole = [(finding, fault) for finding, fault in self.remedied if finding.kind == "batch"]
        self.parts.level.streak += any(finding.wild for finding, _ in whole)
        self.parts.left_out += sum(len(finding.samples) for finding, _ in whole)
        if whole:
            text = f"{whole[0][1].text} for the batch as a whole, through no fault of the model"
            ranks = sorted({finding.rank for finding, _ in whole})
            self._give_up(replace(whole[0][1], cause="data", text=text, ranks=ranks))
        else:
            self._give_up(Fault("data", "no usable sample is left in the batch"))

    def _announce_drops(self, kind: str, remedy: str) -> None:
        for finding, fault in self.remedied:
            if finding.kind == kind:
                which = f" of micro-batch {finding.piece}" if len(self.window) > 1 else ""
                if kind == "samples":
                    positional = self.window[finding.piece].batch.indices is None
                    who = name_samples(finding.samples, finding.names, positional) + (which if positional else "")
                    fault = replace(fault, samples=finding.samples, text=f"{who} gave {fault.text}")
                else:
                    fault = replace(fault, text=f"{fault.text} for the whole{which or ' batch'}")
                    self.parts.left_out += len(finding.samples)
                self.history.report("drop_samples", replace(fault, cause="data"), remedy)

    def _announce(self) -> None:
        """The remedies have worked: say so, and keep for good those that keep being needed."""
        parts, report = self.parts, self.history.report
        self._announce_drops("samples", "Left out, and the step was kept.")
        self._announce_drops("batch", "It was left out, with no sample blamed, and the step was kept.")
        self.parts.level.streak += 2 * any(finding.wild for finding, _ in self.remedied)
        if self.mode == "fp16" and self.scale < parts.loss_scale.value:
            parts.loss_scale.overflowed(self.scale)
        for kind in ("transient", "memory", "overflow"):
            if not (found := [(finding, fault) for finding, fault in self.remedied if finding.kind == kind]):
                continue
            finding, ranks = found[0][0], sorted({finding.rank for finding, _ in found})
            fault = replace(found[0][1], ranks=ranks, text=symptom_of(finding) + on_ranks(ranks))
            if kind == "transient":
                cause = "memory" if finding.symptom == "memory" else kind
                report("retry", replace(fault, cause=cause), "It passed when run again; nothing was lost.")
            elif kind == "memory":
                self._announce_split(fault, max(finding.parts for finding, _ in found))
            else:
                self._announce_overflow(fault, finding)

    def _announce_split(self, fault: Fault, count: int) -> None:
        books = self.parts.books
        lasting, splits = policy.repeated(books.ledger.splits, self.parts.attempt)
        books.ledger = books.ledger._replace(splits=splits, parts=count if lasting else books.ledger.parts)
        ending = "as every batch will be from now on" if lasting else "and nothing was lost"
        self.history.report("retry", fault, f"The batch was run in {count} parts, {ending}.")

    def _announce_overflow(self, fault: Fault, finding: Finding) -> None:
        books, precision = self.parts.books, self.parts.precision
        largest = torch.finfo(DTYPES[precision.name]).max
        size = f" ({finding.largest:.2g} > {largest:.0f})" if finding.largest > largest else ""
        where = f" in the {finding.phase} of {finding.module}" if finding.module else ""
        fault = replace(fault, text=f"{precision.name} overflow{where}{on_ranks(fault.ranks)}{size}")
        lasting, overflows = policy.repeated(books.ledger.overflows, self.parts.attempt)
        books.ledger = books.ledger._replace(overflows=overflows)
        if lasting:
            precision.name = self.mode
            self.history.report("change_precision", fault, f"It keeps happening, so the run goes on in {self.mode}.")
        else:
            self.history.report("retry", fault, f"Redone in {self.mode}; nothing was lost.")
