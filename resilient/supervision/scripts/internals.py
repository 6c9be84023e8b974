"""Puts a `Job` into torchrun. The methods that torch's agent leaves to its subclasses have private names."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.launcher import api

from resilient.guard.torch_internals.names import TORCH
from resilient.supervision.scripts.job import Job

METHODS = ["_rendezvous", "_start_workers", "_monitor_workers", "_stop_workers", "_shutdown"]
TORCH.require(LocalElasticAgent, "LocalElasticAgent", METHODS)
TORCH.require(SubprocessHandler, "SubprocessHandler", {"_popen": "args env"})


class ScriptAgent(LocalElasticAgent):
    def __init__(self, job: Job, spec: WorkerSpec, **options: Any) -> None:
        super().__init__(spec, **options)
        self._job = job
        job.prepare(spec.entrypoint, spec.args)

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        # The store that a dynamic rendezvous would share with the ranks outlives them, and does not move with rank 0.
        with patch.dict(os.environ, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"):
            super()._rendezvous(worker_group)
            self._job.meet(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        def popen(handler: SubprocessHandler, args: tuple[str, ...], env: dict[str, str]) -> Any:
            streams = [own.fileno() if own else fd for fd, own in ((1, handler._stdout), (2, handler._stderr))]
            return self._job.start_rank(args, env, streams)

        self._remaining_restarts = worker_group.spec.max_restarts - self._job.restarts  # for the ranks' environment
        with patch.object(SubprocessHandler, "_popen", popen):
            return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        state, self._remaining_restarts = self._job.check(), 1  # the job keeps the budget
        if state == "finished":
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(own.global_rank for own in worker_group.workers))
        return RunResult(WorkerState.HEALTHY if state == "running" else WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._job.stop_ranks()
        super()._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, *arguments: Any, **options: Any) -> None:
        try:
            if isinstance(sys.exc_info()[1], SignalException):
                self._job.interrupt(death_sig)
        finally:
            self._job.close()
        super()._shutdown()


@contextmanager
def as_the_agent(job: Job) -> Iterator[None]:
    with patch.object(api, "LocalElasticAgent", partial(ScriptAgent, job)):
        yield
