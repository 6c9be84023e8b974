"""The life of one rank: join the others, train, and end in a way that the next process can read."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from resilient.common import run_folder, torch_errors
from resilient.common.ownership import holds_final_weights, remove_own, replace_own
from resilient.common.run_folder import write_summary
from resilient.common.storage import RowLog, optional_write
from resilient.common.timeline import end_in_a_restart
from resilient.errors import InputError, TrainingStopped
from resilient.guard.events import Event
from resilient.guard.exceptions import FailedElsewhere, as_first_raised, describe, is_out_of_memory, sticky_cause
from resilient.guard.parallel.hangs import exit_now
from resilient.guard.parallel.ranks import PeerLost, Ranks
from resilient.reporting.page import write_closing_report
from resilient.supervision import memory_files
from resilient.supervision.exit_notes import ExitNotes, Exits, final_code
from resilient.supervision.memory_files import Label
from resilient.supervision.rendezvous import Launcher, Rendezvous, agent_memory
from resilient.supervision.restarts import Change, Members, RestartBudget
from resilient.supervision.supervisor import RESTART_ME, Supervisor
from resilient.trainer.checkpoints import files
from resilient.trainer.data.device_asserts import note_assert
from resilient.trainer.folder_outages import FolderAway, Patience
from resilient.trainer.loop import REGROUPING, Trainer
from resilient.trainer.settings import Job
from resilient.trainer.stopping import OUT_OF_TIME
from resilient.trainer.tracking import console
from resilient.trainer.tracking.fan_out import Tracker

log = logging.getLogger("resilient")
BUG, BAD_INPUT, STOPPED = 1, InputError.exit_code, TrainingStopped.exit_code
TRACKER_WAIT_S, TRACKER_HURRY_S = 120.0, 5.0
DEAD_DEVICE_WAIT_S = 30.0


def run_rank(job: Job, launcher: Launcher | None = None) -> int:
    """The exit code, when all ranks have ended together. A rank that fails on its own does not return."""
    code = RankProcess(job, launcher).run()
    # The agent reads the code and then releases the process, unless it is shutting down.
    _exit_after(1.0, 0 if launcher else code)
    return code


def _exit_after(seconds: float, code: int) -> None:
    timer = threading.Timer(seconds, exit_now, [code])
    timer.daemon = True
    timer.start()


@contextmanager
def _connecting(rank: int, errors: type[Exception] = dist.DistError) -> Iterator[None]:
    """A failure to connect is worth a restart. It is shown at once, because torchrun may have none left."""
    try:
        yield
    except errors as error:
        log.error("rank %d could not connect: %s", rank, str(error).strip())
        raise PeerLost(str(error)) from error


class RankProcess:
    """Owns the rank's process group, its locks on the run folder, and the way that it ends."""

    def __init__(self, job: Job, launcher: Launcher | None) -> None:
        self.job, self.launcher, self.options = job, launcher, job.settings.recovery
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.memory = agent_memory(launcher)
        self.notes = ExitNotes(job.folder, self.rank, self.memory)
        self.supervisor = Supervisor(
            self.notes, self.options.hang_timeout_s, self.options.slow_timeout_s, launcher.pid if launcher else None
        )
        self._memory_files = launcher.open_memory_files() if launcher else []
        self._node = launcher.name if launcher and not launcher.one_node else None
        self.supervisor.may_regroup = self._node is not None
        self.trainer: Trainer | None = None
        self.tracker: Tracker | None = None
        self._restart: Event | None = None  # that started this group; on the first rank
        self._earlier_run = False  # whether the folder's files are still those of one; on the first rank
        self._locks: list[Any] = []
        self._timeout = timedelta(seconds=2 * self.supervisor.slow_timeout_s)  # the hang watch is first

    def run(self) -> int:
        try:
            console.set_up_logging(self.rank)
            # A group that fails before it has met leaves no notes for the budget, so each rank counts those itself.
            if (failures := self.memory.get("unmet").get("count", 0)) > self.options.max_restarts:
                log.error("error: rank %d could not meet the others in %d tries", self.rank, failures)
                return BUG
            self.memory.set("unmet", {"count": failures + 1})
            with _connecting(self.rank):
                rendezvous = Rendezvous(self.rank, self.size, self.launcher, self._timeout)
                code = self._arrive(rendezvous)
            self.memory.set("unmet", {})
            if code is not None:
                return code
            self.notes.begin()
            ranks = self._connect(rendezvous.store)
            self._track(self._restart)
            assert self.tracker is not None
            self.trainer = Trainer(self.job, self.size, self.supervisor, self.tracker, self._memory_files)
            if self._earlier_run:
                self._take_over()
            self.supervisor.can_save = True
            return self._end(ranks, *self.trainer.run())
        except BaseException as error:
            self._fail(error)

    def _arrive(self, rendezvous: Rendezvous) -> int | None:
        """The exit code, if the run is over. It needs no backend, so the budget also holds when that cannot connect."""
        agents_count = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        known = rendezvous.collect([agents_count, self._node, *map(self.memory.get, ("note", "restarts", "members"))])
        labels = rendezvous.collect(memory_files.labels_in(self._memory_files))
        verdict = None
        if self.rank == 0:
            counts, nodes, notes, records, groups = map(list, zip(*known))
            members, change = Members(0, nodes), None
            if last := Members.latest(groups):  # a node that was away may remember an earlier group
                notes = [note for note, group in zip(notes, groups) if group.get("number") == last.number]
                members, change = Members(last.number + 1, nodes), Change(last.nodes, nodes)
            budget = RestartBudget(self.job.folder, self.options.max_restarts, records)
            snapshots = [Label(*label) for own in labels for label in own]
            verdict = [self._review(budget, max(counts), notes, snapshots, change), budget.record, members._asdict()]
        code, record, group = rendezvous.share(verdict)
        self.memory.set("restarts", record)
        if self._node:
            self.memory.set("members", group)
        if code is None and self.rank > 0:
            console.set_up_logging(self.rank, self.job.folder)
        return code

    def _review(
        self,
        budget: RestartBudget,
        agents_count: int,
        remembered: list[dict[str, Any]],
        snapshots: list[Label],
        change: Change | None,
    ) -> int | None:
        """The first rank claims the folder and reads how the last group ended. The exit code, if the run is over."""
        folder = self.job.folder
        exits: Exits | None
        if change:  # a lost node that wakes writes its files under the numbers of other ranks
            exits = self.notes.read(len(change.before), remembered, from_files=False)
        else:
            exits = self.notes.read(self.size, remembered) if agents_count else None
        if exits and (code := final_code(exits.notes)) is not None:
            return code
        names = ["rank"] if self.launcher and self.launcher.one_node else ["rank", "job"]
        if change and 0 in change.lost:
            run_folder.break_locks(folder)
        try:
            self._locks = [run_folder.lock(folder, name) for name in names]
        except InputError as error:
            log.error("error: %s", error)
            return BAD_INPUT
        console.set_up_logging(self.rank, folder)
        if exits:
            newest = memory_files.complete(snapshots, self.job.settings.runner.shards(self.size))[:1]
            step = max([*files.steps_in(folder), *(step for _, step in newest)], default=0)
            self._restart = budget.spend(exits, agents_count, step, change)
            if self.job.device != "cpu" and self._restart.cause == "killed" and "(Aborted)" in self._restart.message:
                for phase in ("train", "eval"):  # NCCL's watchdog may meet a failed assertion before the rank does
                    note_assert(folder, self.rank, self._restart.step, phase)
        else:
            budget.reset()
        self.notes.clear_files()
        if run_folder.read_summary(folder).get("status") == "stopped":  # whoever resumes it has changed something
            remove_own(folder / run_folder.WARNINGS)
        self._earlier_run = bool(files.steps_in(folder))
        if not self._earlier_run:
            self._take_over()
        if self._restart and self._restart.action == "stop":
            self.supervisor.note("ended", code=STOPPED)
            self._track(self._restart)
            self._conclude("stopped", self._restart.message.partition(" Its stack")[0], TRACKER_WAIT_S)
            return STOPPED
        run_folder.reserve_room(folder)
        return None

    def _take_over(self) -> None:
        """Replace what the folder says about its run. An earlier run's files stay until its resume is accepted."""
        folder, self._earlier_run = self.job.folder, False
        remove_own(folder / "summary.json")
        if holds_final_weights(folder / "final"):
            run_folder.set_aside(folder / "final", "replaced")
        with optional_write(folder / "config.yaml"):
            replace_own(folder / "config.yaml", self.job.settings.as_yaml())

    def _connect(self, store: dist.Store) -> Ranks:
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // local_size)))))
        device = torch.device(self.job.device)
        if device.type not in ("cpu", "mps"):
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
            torch.get_device_module(device).set_device(device)
        if self.size == 1:
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
                os.environ.pop(name, None)  # or Accelerate would build a group of one
            return Ranks(device, alone=True)
        with _connecting(self.rank, RuntimeError):
            backend = dist.get_default_backend_for_device(device)
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=self._timeout)
            self.supervisor.meet(ranks := Ranks(device))  # NCCL connects in its first collective
        return ranks

    def _track(self, restart: Event | None) -> None:
        self.tracker = Tracker(self.job.settings, self.job.folder, active=self.rank == 0)
        if restart:
            self.tracker.event(restart, already_listed=True)

    def _end(self, ranks: Ranks, status: str, reason: str | None) -> int:
        self.supervisor.slow = self.supervisor.can_save = True
        if status == REGROUPING or (status == "interrupted" and self._others_go_on(ranks)):
            self.supervisor.note("regrouped")
            self._leave(RESTART_ME)
        heard = max(ranks.gather(self.supervisor.signal))
        code = {"finished": 0, "stopped": STOPPED, "interrupted": 128 + heard if heard else OUT_OF_TIME}[status]
        if self.trainer:
            self.trainer.close()
        if ranks.first:
            wait_s = TRACKER_HURRY_S * 2 if status == "interrupted" else TRACKER_WAIT_S
            patiently = Patience(self.job.folder, self.options.outage_timeout_s, lambda: bool(self.supervisor.signal))
            patiently(lambda: self._conclude(status, reason, wait_s))
            self.supervisor.note("ended", code=code)
        with suppress(PeerLost):
            ranks.gather(None)
            if not ranks.first:
                self.supervisor.note("ended", code=code)  # for the launcher of each node
        self._end_children()
        return code

    def _others_go_on(self, ranks: Ranks) -> bool:
        """Whether the signal has spared enough nodes, as when one is pre-empted. Collective."""
        if not self.job.full_size:
            return False
        heard = ranks.gather((self._node, self.supervisor.signal))
        nodes, leaving = {node for node, _ in heard}, {node for node, number in heard if number}
        return bool(leaving) and len(nodes - leaving) >= (self.job.settings.runner.min_nodes or len(nodes))

    def _conclude(self, status: str, reason: str | None, tracker_wait_s: float, quiet: bool = False) -> None:
        """Write the summary and the report, and say where things are."""
        if self._earlier_run:
            self._take_over()
        if not self.trainer:
            end_in_a_restart(self.job.folder, max(files.steps_in(self.job.folder), default=0), self.job.started)
        summary = conclude(self.job.folder, status, reason, self.size, self.trainer)
        if self.tracker:
            self.tracker.close(summary, tracker_wait_s)
        if not quiet:
            log.info("\n".join(console.closing_lines(self.job.folder, summary)))

    def _fail(self, error: BaseException) -> NoReturn:
        """A fault of the machine is worth a restart. A bug is not: it would only come back."""
        supervisor = self.supervisor
        if sticky := not isinstance(error, FailedElsewhere) and sticky_cause(error):
            _exit_after(DEAD_DEVICE_WAIT_S, code := RESTART_ME)  # what is closed below may wait for the device
            if self.trainer and torch_errors.may_be_a_bad_index(sticky):
                note_assert(self.job.folder, self.rank, self.trainer.step, "train" if self.trainer.in_hand else "eval")
            self._note_crash(sticky)
        elif isinstance(error, (PeerLost, FailedElsewhere)):
            supervisor.note("lost a peer", error=describe(error.__cause__ or error), stack=traceback.format_exc())
            log.debug("%s", describe(error))
            code = RESTART_ME
        elif (is_out_of_memory(error) and self.trainer) or torch_errors.is_cured_by_a_restart(error):
            self._note_crash(error, lost=isinstance(error, dist.DistError) or torch_errors.is_from_gloo(error))
            code = RESTART_ME
        else:
            code = BAD_INPUT if isinstance(error, InputError) else STOPPED if isinstance(error, FolderAway) else BUG
            supervisor.note("ended", code=code)
            self._report_once(error, code)
        self._leave(code)

    def _leave(self, code: int) -> NoReturn:
        """Without the other ranks. The agent then starts a new group."""
        with suppress(Exception):
            if self.trainer:
                self.trainer.close()
        with suppress(Exception):
            if self.tracker:
                self.tracker.close({}, TRACKER_HURRY_S)
        self._end_children()
        exit_now(code)

    def _note_crash(self, error: BaseException, lost: bool = False) -> None:
        stack = as_first_raised(error)
        if samples := self.trainer and self.trainer.in_hand:
            stack += f"It was training on the samples {samples}.\n"
        self.supervisor.note("lost a peer" if lost else "crashed", error=describe(error), stack=stack)
        log.log(logging.DEBUG if lost else logging.ERROR, "rank %d failed:\n%s", self.rank, stack.rstrip())

    def _report_once(self, error: BaseException, code: int) -> None:
        if not self.notes.first_to_report():
            log.debug("rank %d failed too:", self.rank, exc_info=error)
            return
        if code == STOPPED:
            log.error("Stopped: %s. When it is back, run the same command again to go on.", error)
            return
        if code == BAD_INPUT:
            log.error("error: %s", error)
            if not self.trainer and files.steps_in(self.job.folder):
                run_folder.release_room(self.job.folder)
                return  # the resume was refused, and the run stays as it was
        else:
            log.error(
                "\nrank %d raised an error that no retry would cure:\n%s", self.rank, as_first_raised(error).rstrip()
            )
        with suppress(Exception):
            if self.trainer:
                self.trainer.close()
            self._conclude("stopped", f"{describe(error)} on rank {self.rank}", TRACKER_HURRY_S, quiet=True)

    def _end_children(self) -> None:
        """Loader workers ignore SIGTERM, so they are killed."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch would report their death as an error
        for child in multiprocessing.active_children():
            child.kill()


def conclude(folder: Path, status: str, reason: str | None, ranks: int, trainer: Trainer | None) -> dict[str, Any]:
    """Write the summary and the report, and return the summary. Without a `trainer`, the folder's files must tell."""
    newest = max(files.steps_in(folder), default=None)
    attempts = trainer.attempt if trainer else RowLog(folder / "metrics.jsonl").last.get("attempt", 0)
    step = trainer.step if trainer else newest or 0
    checkpoint = None if newest is None else files.folder_of(folder, newest)
    summary = write_summary(
        folder,
        status=status,
        step=step,
        attempts=attempts,
        world_size=ranks,
        metrics=trainer.metrics if trainer else {},
        reason=reason,
        best_step=trainer and trainer.best_step,
        best_score=trainer and trainer.best_score,
        **(trainer.selection.record() if trainer else {}),
        checkpoint=checkpoint and checkpoint.name,
        unsaved_steps=max(0, step - (newest or 0)),
        saved_elsewhere=str(checkpoint.readlink()) if checkpoint and files.lies_elsewhere(checkpoint) else None,
        disk_full=bool(trainer and trainer.checkpoints.disk_full),
        quarantined=len(trainer.stream.quarantine.entries) if trainer else 0,
    )
    write_closing_report(folder)
    return summary
