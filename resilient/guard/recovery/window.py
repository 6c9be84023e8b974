"""What all ranks do together when a window has failed: pool their findings, apply a remedy, and run it again."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from resilient.guard import rng
from resilient.guard.diagnosis import hidden_state
from resilient.guard.diagnosis.diagnose import Conditions, Finding, diagnose, where_it_began
from resilient.guard.diagnosis.sample_axis import Comparison, Rounding, give_a_layout, is_sample_mean
from resilient.guard.events import Failure
from resilient.guard.exceptions import FailedElsewhere
from resilient.guard.health.trend import Limits
from resilient.guard.parallel.strategy import Damage
from resilient.guard.recovery.explanations import RESYNCED, damage_of, on_ranks, symptom_of
from resilient.guard.recovery.probes import Probes
from resilient.guard.recovery.resolution import Announce, RemedyAnnouncer, Resolution
from resilient.guard.state.forward.attributes import Change
from resilient.guard.step.batches import MicroBatch, name_of
from resilient.guard.step.marks import holds_non_finite
from resilient.guard.step.vote import SENT_ZEROS, Flags, Vote
from resilient.guard.torch_internals.compiler import without_compiling

log = logging.getLogger("resilient")
ROUNDS = 6
BLIND_SKIPS = 10  # in a row, after which even a loss with hidden state is run again
NO_COPY = "the loss has begun to change its batch or the model in place, so the failed update could not be run again"


class Health(NamedTuple):
    """The questions about a window that is finite."""

    blow_up: Callable[[list[MicroBatch]], Failure | None]
    corrupt_samples: Callable[[list[MicroBatch], Vote], list[Finding] | None]  # None if it has run no trial


class WindowRecovery:
    """Owns one failed window until it passes or is given up. Every branch is taken on values that all ranks hold."""

    def __init__(
        self,
        probes: Probes,
        health: Health,
        announce: Announce,
        window: list[MicroBatch],
        accumulation: int,
        limits: Limits,
    ) -> None:
        self._probes, self._health, self._announce = probes, health, announce
        self._objective, self._state, self._strategy = probes.objective, probes.state, probes.strategy
        self._history, self._ranks = probes.history, probes.ranks
        self._window, self._accumulation = window, accumulation
        self._limits = limits
        self._blown_up, self._draws = self._objective.trend.streak > 1, False
        self._error: Exception | None = None
        self._way_back: list[Change] = []  # from other values that attributes have been given
        self._resolution = Resolution()
        self._remedies = RemedyAnnouncer(window, self._resolution, announce)

    def run(self, vote: Vote) -> Resolution:
        """It leaves the random generators where a plain loop would, so that a fatal draw does not come again."""
        device, was_cut_short = self._ranks.device, self._strategy.has_raised
        moved_on = rng.capture(device)
        self._draws = rng.has_moved(self._window[0].rng_state, moved_on, device)
        with without_compiling():
            resolution = self._resolve(vote)
        if not (was_cut_short and resolution.vote and self._window[-1].share):  # else the last run went further
            rng.restore(moved_on, device)
        return resolution

    def _resolve(self, vote: Vote) -> Resolution:
        buffers, resolution, rounds = self._state.weights.buffers, self._resolution, 0
        self._precision, self._loss_scale = vote.precision, vote.loss_scale
        lacks_a_scale = self._adopt_own_autocast(vote)
        if self._cannot_be_run_again():
            return self._give_up(vote, Failure("unknown", NO_COPY, rollback_helps=False))
        unsettled = vote.total.unweighed or vote.out_of_step
        meaningless = SENT_ZEROS in vote.column("out_of_step")
        if meaningless or lacks_a_scale or (unsettled and not vote.suspects(self._limits)):
            vote = self._redo()
        asks_again = passed_alone = examined = False
        undone: list[Change] = []
        while (suspects := vote.suspects(self._limits)) or (vote.sound and not examined):
            if not suspects:
                examined = True
                if (corrupt := self._health.corrupt_samples(self._window, vote)) is not None:
                    self._remedy(corrupt)
                    vote = self._redo()
                continue
            undone = buffers.put_back() or undone
            findings: list[Finding] = []
            if damage := self._history.find_damage(failing=True):
                resolution.failure = self._repair(damage, (damage.ranks or suspects)[0])
            elif self._has_hidden_state(suspects) and (failure := self._blind_skip(vote)):
                resolution.evened_out = vote.samples()[1]
                return self._give_up(vote, failure, used=0)
            else:
                findings = self._examine(vote, suspects)
                asks_again = not asks_again and any(map(_is_grave, findings))
                if asks_again:  # since a second fault during the trials looks the same
                    continue
                if any(map(_is_grave, findings)):
                    findings = self._examine_with_other_attributes(vote, suspects, undone) or findings
                passed_before, passed_alone = passed_alone, all(own.kind == "transient" for own in findings)
                if passed_before and passed_alone:  # one micro-batch may leave what makes the next one fail
                    self._give_attributes_other_values(undone)
                findings, resolution.failure = self._judge(findings)
            if not findings or any(finding.kind != "scale" for finding in findings):
                rounds += 1  # the scale may need many halvings, and its floor bounds them
            if resolution.failure is None and rounds > ROUNDS:
                resolution.failure = self._out_of_rounds(findings)
            if resolution.failure:
                return self._give_up(vote, resolution.failure)
            self._remedy(findings)
            vote = self._redo()
        self._remedies.conclude(vote, self._state.precision.name)
        if resolution.vote is None:
            buffers.put_back()
        return resolution

    def _give_up(self, vote: Vote, failure: Failure, used: int | None = None) -> Resolution:
        offered, voted = vote.samples()
        self._resolution.failure, self._resolution.samples = failure, (offered, voted if used is None else used)
        self._state.weights.buffers.put_back()
        self._take_other_values_back()
        return self._resolution

    def _adopt_own_autocast(self, vote: Vote) -> bool:
        """If the loss has opened one on any rank. Returns whether the window has lacked a loss scale."""
        precision = self._state.precision
        if not (news := max(vote.column("own_autocast"))):
            return False
        precision.adopt(news)
        self._precision, is_scaled = precision.name, precision.name in precision.scaled
        self._loss_scale = self._state.loss_scale.value if is_scaled else 1.0
        return is_scaled

    def _cannot_be_run_again(self) -> bool:
        is_lost = self._state.weights.buffers.others.is_lost()
        return any(self._ranks.gather(is_lost or not all(micro_batch.is_intact() for micro_batch in self._window)))

    def _healthy_batch(self) -> MicroBatch | None:
        healthy = self._probes.recent.healthy_batch
        return healthy if healthy and healthy.is_intact() else None

    def _has_hidden_state(self, suspects: list[int]) -> bool:
        """It is asked before the failing batch is run again, which might put more NaN into such state."""
        state, name = self._state, self._objective.name
        if name in state.hidden_state or state.counters.attempt < state.repeatable_until.get(name, 0):
            return name in state.hidden_state
        differ = None
        explained = self._blown_up or state.weights.buffers.others.finite_values()
        with self._strategy.trials(self._objective) as run:
            if self._ranks.rank in suspects and (healthy := self._healthy_batch()):
                failed = [] if explained else self._window
                differ = hidden_state.runs_differ(healthy, failed, self._precision, self._ranks.device, run)
        verdicts = self._ranks.gather(differ)
        if True in verdicts:
            state.hidden_state.add(name)
            self._resolution.warnings.append(hidden_state.warning(name))
        elif False in verdicts:
            state.repeatable_until[name] = state.counters.attempt + hidden_state.ASK_EVERY
        return name in state.hidden_state

    def _blind_skip(self, vote: Vote) -> Failure | None:
        """As a careful plain loop skips what is not finite. It would end at an exception, so that is still examined."""
        state, ranks = self._state, vote.suspects(Limits())
        if not ranks or vote.total.raised or state.counters.skips >= BLIND_SKIPS:
            return None
        in_backward = math.isfinite(vote.total.loss + vote.total.peak)
        text = f"a non-finite {'gradient' if in_backward else 'loss'}{on_ranks(ranks)}"
        spoilt = self._ranks.rank in ranks and any(holds_non_finite(own.batch.data) for own in self._window)
        if any(self._ranks.gather(spoilt)):
            return Failure("data", f"{text}, from a batch that is not finite", ranks)
        if in_backward and self._precision in state.precision.scaled:
            state.loss_scale.value = max(self._loss_scale / 2, state.loss_scale.floor)
        return Failure("unknown", text, ranks, rollback_helps=False)

    def _examine_with_other_attributes(self, vote: Vote, suspects: list[int], undone: list[Change]) -> list[Finding]:
        """They keep those values if that makes the findings less grave. Otherwise there are no findings."""
        if not any(self._ranks.gather(self._give_attributes_other_values(undone))):
            return []
        findings = self._examine(vote, suspects)
        if not any(map(_is_grave, findings)):
            return findings
        self._take_other_values_back()
        return []

    def _give_attributes_other_values(self, undone: list[Change]) -> bool:
        """Returns whether there are any on this rank."""
        buffers = self._state.weights.buffers
        if changes := buffers.others.other_values(undone):
            self._way_back += [change.make() for change in changes]
            buffers.save()
        return bool(changes)

    def _take_other_values_back(self) -> None:
        if self._way_back:
            while self._way_back:
                self._way_back.pop().make()
            self._state.weights.buffers.save()

    def _repair(self, damage: Damage, rank: int) -> Failure | None:
        """Copy the state from a sound rank. A failure if there is none."""
        failure = replace(
            damage_of(damage, self._state.weights.frozen()),
            incident=self._incident(("state", damage.module), rank, 0, damage.what),
        )
        if damage.source is None:
            return failure
        self._history.resync(damage.source, damage.ranks)
        self._state.weights.buffers.save()
        self._announce("resync", failure, RESYNCED.format(damage.source))
        return None

    def _examine(self, vote: Vote, suspects: list[int]) -> list[Finding]:
        state = self._state
        findings: list[Finding] = []
        with self._strategy.trials(self._objective) as run:
            if self._ranks.rank in suspects:
                conditions = Conditions(
                    rank=self._ranks.rank,
                    precision=self._precision,
                    wider=state.precision.wider(self._precision),
                    loss_scale=self._loss_scale,
                    lowest_scale=state.loss_scale.floor,
                    limits=self._limits,
                    healthy=self._healthy_batch(),
                    first=not self._objective.trend.count,
                    rounding=Rounding.of(state),
                    batch_norm=state.weights.smallest_batch > 1,
                    layouts=self._history.layouts,
                    origins=self._history.origins,
                    blown_up=self._blown_up,
                    coupled=self._strategy.is_coupled(self._objective),
                    draws=self._draws,
                    read_again=state.lost_samples.read_again,
                )
                diagnosis = diagnose(self._window, self._strategy.own_outcome(vote), conditions, run)
                findings, self._error, self._history.origins = diagnosis.findings, diagnosis.error, diagnosis.origins
        return where_it_began([finding for own in self._ranks.gather(findings) for finding in own])

    def _judge(self, findings: list[Finding]) -> tuple[list[Finding], Failure | None]:
        """Put what no rank could explain alone to the trusted weights. Returns the findings to remedy, or a failure."""
        if too_large := [finding for finding in findings if finding.kind == "too large"]:
            return findings, self._failure("memory", too_large, f". It was not split, because {too_large[0].obstacle}")
        unexplained = [finding for finding in findings if finding.kind in ("batch", "model")]
        if broken := [finding for finding in unexplained if finding.symptom != "absurd"]:
            if failure := self._judge_broken(broken):
                return findings, failure
        elif unexplained:
            if failure := self._health.blow_up(self._window):
                return findings, failure
            if not all(finding.wild for finding in unexplained):
                self._limits, self._resolution.doubtful = Limits(), self._objective.trend.count > 0
                findings = [finding for finding in findings if finding not in unexplained]
        kinds = {finding.kind for finding in findings}
        if "ordinary" in kinds and "samples" not in kinds:
            self._limits = Limits()
        return findings, None

    def _judge_broken(self, broken: list[Finding]) -> Failure | None:
        own = [self._window[finding.micro_batch] for finding in broken if finding.rank == self._ranks.rank]
        any_memory = any(finding.symptom == "memory" for finding in broken)
        origins = [finding.origin for finding in broken]
        in_code = all(origin and origin.is_in_code for origin in origins)
        of_the_weights = self._blown_up or not in_code or any(finding.kind == "model" for finding in broken)
        if (
            of_the_weights
            and not any_memory
            and self._probes.only_present_weights_fail(own, self._precision, self._loss_scale)
        ):
            cause = "code" if in_code and not self._blown_up else "diverged"
            return self._failure(cause, broken, ", though the last trusted weights pass")
        self._raise_bug([finding for finding in broken if finding.kind == "model" or finding.most_fail])
        if not (hopeless := [finding for finding in broken if finding.kind == "model"]):
            return None
        if hopeless[0].symptom == "memory":
            return self._failure("memory", hopeless, ", even for one sample")
        named = any(origins)
        failure = self._failure(
            "code" if named else "unknown", hopeless, ", which no retry, precision or choice of samples cures"
        )
        return replace(failure, rollback_helps=not named and self._history.trusted_step() != self._state.step)

    def _out_of_rounds(self, findings: list[Finding]) -> Failure:
        self._raise_bug(findings)
        return self._failure("unknown", findings) if findings else Failure("state", "the state keeps going bad")

    def _raise_bug(self, findings: list[Finding]) -> None:
        """An exception that nothing explains is the user's to see."""
        if bugs := [finding for finding in findings if finding.symptom == "error"]:
            if self._error and any(finding.rank == self._ranks.rank for finding in bugs):
                own = next(finding for finding in bugs if finding.rank == self._ranks.rank)
                if own.origin and own.origin.place:
                    note = " ".join(
                        filter(None, [f"resilient: {symptom_of(own).rstrip(',')}.", own.origin.detail, own.origin.cure])
                    )
                    self._error.__notes__ = [*getattr(self._error, "__notes__", []), note]
                raise self._error
            raise FailedElsewhere(f"{symptom_of(bugs[0])}{on_ranks([bugs[0].rank])}", bugs[0].error_type)

    def _remedy(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.kind not in ("scale", "ordinary"):
                self._remedies.add(finding, failure := self._failure(finding.kind, [finding]))
                self._note_guilt(finding, failure)
        for finding in findings:
            own, micro_batch = finding.rank == self._ranks.rank, self._window[finding.micro_batch]
            if own and finding.layout:
                micro_batch.layout = finding.layout
                if micro_batch.size > 1:  # one sample fits any layout, and confirms none
                    self._history.layouts[name_of(micro_batch.loss)] = finding.layout
            if finding.kind == "overflow" and (self._precision == "fp16" or finding.precision == "fp32"):
                self._precision, self._loss_scale = finding.precision, 1.0
            elif finding.kind == "memory" and own:
                micro_batch.plan = finding.plan
            elif finding.kind in ("samples", "batch") and own:
                micro_batch.dropped.update(finding.positions)
        if self._precision == "fp16" and any(finding.kind == "scale" for finding in findings):
            self._loss_scale = max(self._loss_scale / 2, self._state.loss_scale.floor)

    def _note_guilt(self, finding: Finding, failure: Failure) -> None:
        lost, own = self._state.lost_samples, finding.rank == self._ranks.rank
        for sample, mark in zip(finding.samples, finding.marks):
            lost.quarantine.convictions.add(sample, mark, own)
        if own and finding.all_frames and not lost.has_noted(failure):
            log.debug("%s", finding.all_frames.rstrip())

    def _redo(self) -> Vote:
        vote = self._run_again()
        if vote.out_of_step and not vote.suspects(self._limits) and self._even_out():
            vote = self._run_again()
        return vote

    def _even_out(self) -> bool:
        """A loss that gathers from all ranks needs as many samples on each. Returns whether any rank left out more."""
        cut = 0
        for batch in self._window:
            if any(self._ranks.gather(batch.batch.idle)):  # its collectives are imitated
                continue
            own = (len(batch.kept) if batch.filled else 0, batch.layout)
            counts, layouts = zip(*self._ranks.gather(own))
            fitting = (layout for layout in layouts if layout and layout.size(batch.batch.data))
            batch.layout = batch.layout or (None if batch.can_be_cut else next(fitting, None))
            if own[0] > min(counts) and (batch.can_be_cut or not min(counts)):
                batch.dropped.update(batch.kept[min(counts) :])
                cut += own[0] - min(counts)
        cut = sum(self._ranks.gather(cut))
        self._resolution.evened_out += cut
        return cut > 0

    def _run_again(self) -> Vote:
        """The whole window, with the random numbers that it had."""
        self._state.weights.buffers.put_back()
        if len(self._window) * self._ranks.size > 1:  # alone in the update, a micro-batch's weight cancels out
            self._weigh()
        self._strategy.begin(self._objective, self._precision, self._loss_scale, self._accumulation, uneven=True)
        for micro_batch in self._window:
            rng.restore(micro_batch.rng_state, self._ranks.device)
            self._strategy.backward(micro_batch, last=micro_batch is self._window[-1])
        return self._strategy.vote(Flags.of(self._window, self._ranks.size))

    def _weigh(self) -> None:
        """Settle the share in the window of each micro-batch that lacks samples."""
        known = self._state.sample_means
        learnt: dict[str, bool] = {}
        partial = [micro_batch for micro_batch in self._window if 0 < micro_batch.filled < 1]
        with self._strategy.trials(self._objective) as run:
            comparison = Comparison(run, Rounding.of(self._state))
            for micro_batch in partial:  # one that a loader has left short has no layout yet
                can_be_cut = give_a_layout(micro_batch, self._history.layouts, self._healthy_batch(), comparison)
                if can_be_cut and (name := name_of(micro_batch.loss)) not in known | learnt:
                    learnt[name] = is_sample_mean(micro_batch, comparison)
        for own in self._ranks.gather(learnt):
            known.update(own)
        for micro_batch in partial:
            micro_batch.sample_mean = known.get(name_of(micro_batch.loss), False)

    def _failure(self, cause: str, findings: list[Finding], more: str = "") -> Failure:
        lead = next((finding for finding in findings if finding.origin or finding.module), findings[0])
        ranks = sorted({finding.rank for finding in findings})
        text = f"{symptom_of(lead)}{on_ranks(ranks)}{more}"
        incident = self._incident(
            (cause, lead.module, lead.origin and lead.origin.source), lead.rank, lead.micro_batch, text
        )
        return Failure(cause, text, ranks, lead.module, incident=incident, origin=lead.origin)

    def _incident(self, kind: object, rank: int, micro_batch: int, text: str) -> str | None:
        batch = self._window[micro_batch]
        return self._probes.incidents.save(kind, rank, batch, text, self._precision, self._loss_scale)


def _is_grave(finding: Finding) -> bool:
    """Whether it costs the update, or even the run."""
    return finding.kind in ("model", "too large") or (finding.most_fail and finding.symptom == "error")
