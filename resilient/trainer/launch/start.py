"""Starts a job's ranks under our own agent."""

from __future__ import annotations

import logging

from torch.distributed.elastic.multiprocessing import SignalException

from resilient.common.run_folder import read_summary
from resilient.errors import TrainingStopped
from resilient.supervision import memory_files
from resilient.supervision.agent import run_ranks
from resilient.supervision.nodes import Nodes, NodesLost
from resilient.supervision.rendezvous import Launcher
from resilient.trainer.checkpoints import sealed
from resilient.trainer.checkpoints.files import steps_in
from resilient.trainer.settings import Job

log = logging.getLogger("resilient")


def _rank_main(job: Job, launcher: Launcher) -> int:
    from resilient.trainer.launch.worker import run_rank

    return run_rank(job, launcher)


def launch(job: Job) -> int:
    """Run the job to its end, and return the exit code."""
    runner, recovery = job.settings.runner, job.settings.recovery
    nodes = Nodes(
        runner.num_nodes,
        runner.num_processes,
        runner.rendezvous,
        fewest=runner.min_nodes,
        wait_s=recovery.outage_timeout_s,
        ranks_regroup=True,
    )
    with memory_files.held_for(nodes.ranks_each) as files:
        try:
            return run_ranks(_rank_main, job, job.folder, nodes, recovery.slow_timeout_s, files)
        except (SignalException, NodesLost) as error:
            sealed.save_newest([file for own in files for file in own], job.folder)
            return _end_without_ranks(job, error) if isinstance(error, NodesLost) else _end_on_a_signal(job, error)


def _end_on_a_signal(job: Job, interrupt: SignalException) -> int:
    steps = steps_in(job.folder)
    saved = f"The newest checkpoint is of step {steps[0]}" if steps else "There is no checkpoint"
    log.warning("Interrupted before the ranks could save. %s.", saved)
    return 128 + interrupt.sigval


def _end_without_ranks(job: Job, lost: NodesLost) -> int:
    """The run counts as interrupted, so that the same command resumes it."""
    from resilient.trainer.launch.worker import conclude

    if (status := read_summary(job.folder).get("status")) == "finished":
        log.info("%s has finished without this node.", job.folder)
        return 0
    reason = f"{lost} Run the same command again on all nodes to go on."
    log.error("Stopped. %s", reason)
    if lost.ranks and not status:
        conclude(job.folder, "interrupted", reason, lost.ranks, None)
    return TrainingStopped.exit_code
