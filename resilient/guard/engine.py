"""The order of a step, and all that a caller may ask of the guard.

All ranks call the same methods in the same order, unless one says otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from resilient.common.pytree import Packed, pack
from resilient.common.schema import unknown
from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.environment import Hooks
from resilient.guard.events import EventLog, Failure
from resilient.guard.health.soundness import Soundness
from resilient.guard.insight.inspector import Inspector, Outside
from resilient.guard.insight.spikes import Carriers, Spike
from resilient.guard.mail import Mail
from resilient.guard.options import RecoveryOptions
from resilient.guard.parallel.hangs import HangWatch
from resilient.guard.parallel.strategy import OwnForward, Strategy
from resilient.guard.recovery import lost_data
from resilient.guard.recovery.history import History
from resilient.guard.recovery.incidents import Incidents
from resilient.guard.recovery.interventions import Interventions
from resilient.guard.recovery.lost_device import Evidence, LostDevice, Suspect
from resilient.guard.recovery.probes import Probes
from resilient.guard.recovery.resolution import Resolution
from resilient.guard.report import Report, Turn, report_of
from resilient.guard.routine import Routine
from resilient.guard.state.objective import Objective
from resilient.guard.state.registry import TrainState, is_guards_own
from resilient.guard.state.schema import check_format, check_guard_state
from resilient.guard.state.snapshots import Snapshot, SnapshotStore
from resilient.guard.state.transfer import Tensors
from resilient.guard.state.whole import parts_of_the_first_ranks, whole_on_the_first_rank
from resilient.guard.step.batches import Batch, LossFunction, MicroBatch, Named
from resilient.guard.step.update import Update
from resilient.guard.step.vote import Flags
from resilient.guard.torch_internals import patches
from resilient.guard.updater import Updater

FORMAT = 1  # of `state_dict`
Depth = Literal["state", "loss", "final"]


class Engine:
    """Owns the open window, and advances `state.step`. Callers may use `state`, `ranks`, `events`, `mail`, `hooks` and:

    to train:           step, flush, pending, verify, give_up, own_forwards, close
    after an error:     lost_device.report
    for a saved state:  state_dict, load_state_dict
    for checkpoints:    start, snapshot, keep_snapshots_in, restore, is_damaged
    """

    def __init__(
        self,
        state: TrainState,
        strategy: Strategy,
        options: RecoveryOptions,
        folder: Path | None,
        supervised: bool,
        outside: Outside,
    ) -> None:
        self.state, self.ranks, self.mail, self.hooks = state, strategy.ranks, Mail(), Hooks()
        self.events = EventLog(folder, self.ranks.first, clock=lambda: (state.counters.attempt, state.step))
        self.ranks.pace.warn_in(self.events)
        self._strategy, self._options = strategy, options
        self._history = history = History(state, strategy, options, folder, self.hooks)
        incidents = Incidents(folder, options.incident_disk_gb, state, self.ranks)
        probes = {own: Probes(own, state, strategy, history, incidents) for own in state.objectives}
        self._inspector = inspector = Inspector(state, self.ranks, self.events, folder, options.vitals_steps, outside)
        self._interventions = interventions = Interventions(
            state, history, probes, self.events, self.ranks, options, inspector.before_rollback
        )
        self._updaters = {own.name: Updater(probes[own], interventions, inspector, options) for own in state.objectives}
        monitors = {own: self._updaters[own.name].monitor for own in state.objectives}
        self._soundness = Soundness(state, history, monitors, self._interventions, self.ranks, options)
        self._window: list[MicroBatch] = []
        self._closing: list[MicroBatch] = []  # that window, from its vote to its update
        # A supervised run looks for the sample after its restart.
        self.lost_device = LostDevice(None if supervised else folder, options.incident_disk_gb, self._evidence)
        self._waiting: list[tuple[Mapping[str, LossFunction], Batch]] = []  # named losses run when the window closes
        self.pending = 0  # the micro-batches in the open window
        self._lost = 0  # samples of the present attempt, which all its losses share
        self._started, self._draws = False, rng.Draws(self.ranks.device)
        self._routine: Routine | None = None
        if (passes := strategy.lend_passes()) and (updater := self._updaters.get(None)):
            own = probes[state.objectives[0]]
            self._routine = Routine(passes, own, updater, interventions, inspector, self._draws, options)
        strategy.prepare()
        self._watch = HangWatch(None if supervised else self.ranks, options.hang_timeout_s)

    # To train

    def step(
        self, loss: LossFunction | Mapping[str, LossFunction], batch: Batch, last: bool, accumulation: int = 1
    ) -> Report:
        """Train on one micro-batch. The `last` of a window closes it; a full window has `accumulation` of them."""
        self._watch.steps += 1
        with self._watch:
            if (routine := self._routine) and last and accumulation == 1 and callable(loss) and not self.mail.outbox:
                outcome = routine.step(loss, batch)
                if isinstance(outcome, Report):
                    if self.hooks.after_update:
                        self.hooks.after_update()
                    return self._with_news(outcome)
                if routine.window:
                    return self._take_over_from(routine, outcome)
            self._end_routine()
            if not ((updater := self._updaters.get(None)) and callable(loss)):
                self._check_names(loss)
            if not self.pending:
                self._begin_attempt()
            if updater:
                rng_state = self._draws.before_pass() if batch.seed is None else {"seed": batch.seed}
                self._add(updater, MicroBatch(loss, batch, rng_state), last, accumulation)  # type: ignore[arg-type]
                turns = self._close_window(updater, accumulation, first=True) if last else []
            else:
                self._waiting.append((loss, batch))  # type: ignore[arg-type]
                self.pending += 1
                turns = self._take_turns(accumulation) if last else []
            if last:
                self._end_attempt(updated=bool(turns))
        return self._report(turns)

    def flush(self) -> Report:
        """Close the open window, if there is one, as if it had been meant to be this short."""
        if not (count := self.pending):
            return self._report([], with_events=False)
        with self._watch:
            if self._waiting:
                turns = self._take_turns(count)
            else:
                self._strategy.cut_short()
                turns = self._close_window(self._updaters[None], count, first=True)
            self._end_attempt(updated=bool(turns))
        return self._report(turns)

    def verify(self, depth: Depth = "final", snapshot: bool = False) -> bool:
        """Check weights that no later step has vouched for. False when that took a rollback.

        "state" looks for damage, and repairs it. "loss" also runs the last batches. "final" says that the weights are
        to be used, so a loss that is far above its best has no time left to come back. With `snapshot`, sound weights
        become a state to go back to.
        """
        self._end_routine()
        with self._watch:
            if depth == "state":
                return self._soundness.check()
            if not self._started:
                self.start()
            with self._window_set_aside():
                sound = self._soundness.verify_on_request(final=depth == "final")
            if verdict := lost_data.verdict(self.state.lost_samples.lost, self.state.lost_samples.offered):
                self.events.warn("lost data", verdict, update=True)
            if sound and snapshot:
                self._soundness.snapshot_if_due()
        return sound

    def give_up(self, failure: Failure) -> None:
        """Skip, roll back or stop, as the policy says of a failure that the caller has found."""
        self._end_routine()
        self._interventions.give_up(failure)

    def own_forwards(self) -> AbstractContextManager[OwnForward]:
        """For validation, in which the ranks may have different numbers of batches. See `Strategy`."""
        return self._strategy.own_forwards()

    def close(self) -> None:
        if self._strategy.keeps_snapshots:
            self._history.snapshots.clear()
        self._watch.close()
        self._inspector.close()
        self.lost_device.close()
        patches.release(self.ranks)

    # For a saved state

    def state_dict(self) -> dict[str, Any]:
        """All but the model, the optimizers and the schedulers. Collective only under FSDP."""
        state = self.state
        saved = state.save(is_guards_own)
        if state.weights.sharded:
            state.weights.reshard()
            saved = whole_on_the_first_rank(pack(saved), state.shards(), self.ranks).unpack()
        return {"format": FORMAT, **saved}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._end_routine()
        state = self.state
        check_format(saved, FORMAT)
        if state.weights.sharded:
            state.ema.adopt()
            saved = parts_of_the_first_ranks(pack(saved), state.shards(), self.ranks).unpack()
        check_guard_state(saved, state)
        state.load(is_guards_own, saved)
        self._window, self._waiting, self.pending, self._started = [], [], 0, False

    # For checkpoints. Their keepers are the first rank, or under FSDP every rank.

    def start(self, trusted: bool = True) -> None:
        """Take the state as it is now, after whatever the caller has loaded, as the first one to go back to."""
        self._end_routine()
        if self.state.weights.is_lazy():
            raise InputError("the model has lazy modules; run one forward before the first step")
        for updater in self._updaters.values():
            updater.start()
        self._soundness.start_history(trusted)
        self._started = True

    def snapshot(self) -> Snapshot | None:
        """Of the present state, which has been verified. Only a keeper gets one, and only if there is room."""
        self._end_routine()
        return self._history.snapshot()

    def keep_snapshots_in(
        self, memory: Callable[[Tensors, Tensors], Tensors | None], spare_holder: int | None
    ) -> SnapshotStore:
        """`memory` outlasts the process. The rank `spare_holder` takes them too. Returns this rank's, to read."""
        self._history.snapshots.lasting_memory = memory
        if spare_holder is not None:
            self._history.add_holder(spare_holder)
        return self._history.snapshots

    def restore(self, saved: Packed | None) -> None:
        """Load on every rank what the keepers have read: all that a rollback rewinds."""
        self._end_routine()
        self._history.restore(saved)

    def is_damaged(self) -> bool:
        """Unlike `verify`, it repairs nothing, so it may be asked after a stop."""
        self._end_routine()
        return self._history.find_damage() is not None

    # The parts of a step

    def _report(self, turns: list[Turn], with_events: bool = True) -> Report:
        state = self.state
        return self._with_news(report_of(turns, state.step, state.counters.attempt, state.precision.name), with_events)

    def _with_news(self, report: Report, with_events: bool = True) -> Report:
        events = self.events
        if not self.pending and (events.untaken or events.untaken_warnings or self._inspector.vitals):
            report.events = events.take() if with_events else ()
            report.warnings, report.vitals = events.take_warnings(), self._inspector.take_vitals()
        return report

    def _take_over_from(self, routine: Routine, failed: Update | None) -> Report:
        """A step whose pass was unusual, or whose update has `failed`."""
        window, updater, self._lost = routine.window, self._updaters[None], 0
        routine.end()
        self._inspector.begin_attempt()
        turns = []
        if failed:
            updater.has_failed_everywhere(failed)
            self.state.weights.clear_gradients()
        else:
            self._window = window
            turns = self._close_window(updater, 1, first=True)
        self._end_attempt(updated=bool(turns))
        return self._report(turns)

    def _end_routine(self) -> None:
        if self._routine:
            self._routine.end()

    def _check_names(self, loss: object) -> None:
        names = [name for name in self._updaters if name is not None]
        if isinstance(loss, Mapping) != bool(names) or (names and not loss):
            raise InputError(
                f"the optimizers have names, so the loss must be a dict with some of: {', '.join(names)}"
                if names
                else "a dict of losses needs a dict of optimizers with the same names"
            )
        for name in loss.keys() - set(names) if isinstance(loss, Mapping) else ():
            raise unknown("loss", name, names)

    def _begin_attempt(self) -> None:
        state = self.state
        if state.weights.refresh():
            self._strategy.prepare()
            self._started = False
        if not self._started:
            self.start()
        self._history.before_attempt()
        state.counters = state.counters.next_attempt()
        self._history.edits.before_step(state.step)
        self._inspector.begin_attempt()
        self._lost = 0

    def _take_turns(self, accumulation: int) -> list[Turn]:
        """Each named loss runs on the whole window and makes its update. One that makes none ends the attempt."""
        waiting, self._waiting, rollbacks = self._waiting, [], self.state.counters.rollbacks
        self.pending = 0
        turns: list[Turn] = []
        earlier: dict[int, MicroBatch] = {}
        for name in dict.fromkeys(name for losses, _ in waiting for name in losses):
            updater = self._updaters[name]
            own = [
                (number, Named(name, losses[name]), batch)
                for number, (losses, batch) in enumerate(waiting)
                if name in losses
            ]
            for number, loss, batch in own:
                rng_state, before = self._draws.before_pass(), earlier.get(number)
                earlier[number] = (
                    before.for_next_loss(loss, rng_state) if before else MicroBatch(loss, batch, rng_state)
                )
                self._add(updater, earlier[number], number == own[-1][0], accumulation)
            if not (turn := self._close_window(updater, accumulation, first=not turns)):
                break
            turns += turn
        return turns if self.state.counters.rollbacks == rollbacks else []

    def _add(self, updater: Updater, micro_batch: MicroBatch, last: bool, accumulation: int) -> None:
        if not self._window:
            self.lost_device.expect(accumulation)
            updater.open_window(accumulation)
        self._window.append(micro_batch)
        self.pending = len(self._window)
        updater.backward(micro_batch, last, first=self.pending == 1)
        if self._draws.is_looking:
            self._draws.after_pass()

    def _close_window(self, updater: Updater, accumulation: int, first: bool) -> list[Turn]:
        """Vote, recover if need be, and update. Empty if there was no update."""
        window, self._window, self.pending = self._window, [], 0
        self._closing, messages, self.mail.outbox = window, self.mail.outbox, []
        vote = self._strategy.vote(Flags.of(window, self.ranks.size, bool(self._history.failed_update), bool(messages)))
        total = vote.total
        if total.has_messages:
            self.mail.inbox += [message for own in self.ranks.gather(messages) for message in own]
        resolution = updater.resolve(window, vote, accumulation)
        if resolution or total.used < total.offered:
            resolution = resolution or Resolution(vote, samples=vote.samples())
            if resolution.vote is not vote:
                self._draws.look_again()
            self._count_samples(resolution, first)
            turn = resolution.vote and updater.update(window, resolution.vote, resolution.doubtful)
        else:
            if first:
                self.state.lost_samples.count(int(total.offered), bad=0)
            turn = updater.update(window, vote, doubtful=False)
        self.state.weights.clear_gradients()
        self._closing = []
        return [turn] if turn else []

    def _evidence(self) -> Evidence:
        window = self._window or self._closing or (self._routine.window if self._routine else [])
        suspects = [Suspect.of(own) for own in window]
        return Evidence(suspects, self.state.precision.name, self.state, self._history.snapshots.held)

    def _count_samples(self, resolution: Resolution, first: bool) -> None:
        """Raises TrainingStopped when too many are left out, or when a bug is the likely reason."""
        lost, (offered, used) = self.state.lost_samples, resolution.samples
        skipped = used if resolution.failure and resolution.failure.cause in ("memory", "code", "unknown") else 0
        bad = max(0, offered - used - self._lost)
        self._lost += bad
        bad, skipped = bad - resolution.evened_out, skipped + resolution.evened_out
        if first or bad or skipped:
            lost.count(offered * first, bad, skipped)
        if not bad:
            return
        for finding, cause in resolution.left_out:
            lost.note(cause, len(finding.samples), finding.fingerprints)
            if finding.traceback:
                self.events.show_once(finding.origin and finding.origin.source, finding.traceback.rstrip())
        if failure := lost_data.reason_to_stop(lost, self._options.max_bad_share):
            self.give_up(failure)
        self.events.warn_all(lost_data.warnings(lost))

    def _end_attempt(self, updated: bool) -> None:
        self.state.step += updated
        self._interventions.skips.end_attempt()
        if updated and self.hooks.after_update:
            self.hooks.after_update()
        if updated:
            self._inspector.end_attempt(self._carriers)
        self._soundness.after_attempt(updated)
        if updated and self._routine:
            self._routine.plan()

    def _carriers(self, objective: Objective, spike: Spike) -> Carriers:
        return self._updaters[objective.name].search.carriers(spike)

    @contextmanager
    def _window_set_aside(self) -> Iterator[None]:
        """A caller may validate between two micro-batches. If that takes a rollback, the window is gone."""
        window, waiting, rollbacks = self._window, self._waiting, self.state.counters.rollbacks
        self._window, self._waiting, self.pending = [], [], 0
        with self._strategy.window_set_aside() if window else nullcontext():
            yield
        if self.state.counters.rollbacks == rollbacks:
            self._window, self._waiting, self.pending = window, waiting, len(window) + len(waiting)
        else:
            self.state.weights.clear_gradients()
