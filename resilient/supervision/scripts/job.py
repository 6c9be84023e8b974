"""One node's part in keeping a script's ranks running. torch's agent calls it to start, to watch and to stop them."""

from __future__ import annotations

import logging
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.agent.server import WorkerGroup
from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from resilient.errors import TrainingStopped
from resilient.guard.parallel.hangs import BEATS
from resilient.supervision.scripts import forking
from resilient.supervision.scripts.agents import Agents
from resilient.supervision.scripts.process import Rank, end_all
from resilient.supervision.scripts.stalls import Pulse, StallWatch
from resilient.supervision.scripts.verdict import LOST_NODE, Fate, Verdict, judge

log = logging.getLogger("resilient")
LONGEST_BEAT_S = 1.0
JOIN_S, REPORT_S, LEAVE_S = 600.0, 15.0, 5.0  # for which a node waits for the others
UNWINDING_S = 5.0  # the rank at fault may close its connections long before its exception gets out
# After such an end of one rank, the others have this long to show how they end.
GRACE_S = {"finished": float("inf"), "stopped": float("inf"), "ended": UNWINDING_S, "lost a peer": UNWINDING_S}


class Options(NamedTuple):
    max_restarts: int
    hang_timeout_s: float | None
    shutdown_s: float
    may_fork: bool
    is_elastic: bool


class JobEnded(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class Job:
    """Owns this node's ranks, their fork server and their store, and the count of restarts."""

    def __init__(self, options: Options) -> None:
        self.options, self.restarts, self._spent = options, 0, 0
        self._ranks: list[Rank] = []
        self._memories: list[dict[str, Any]] = []  # of the last group, by local rank
        self._command: list[str] | None = None
        self._server: forking.ForkServer | None = None
        self._ranks_store: dist.Store | None = None
        self._nodes: Agents | None = None  # until the group has been judged
        self._sizes: list[int] = []  # by node, its number of ranks
        self._patience_s = options.shutdown_s
        self._watch = StallWatch(options.hang_timeout_s)
        self._work, self._beats, self._beat_at, self._beat_s = 0, 0, time.monotonic(), 0.0
        self._progress: list[int] = []

    def prepare(self, program: object, arguments: Sequence[str]) -> None:
        """With torchrun's command for a rank. Another program than our own Python is started as it is."""
        self._command = list(arguments[1:]) if program == sys.executable and arguments[0] == "-u" else None
        if self._command and self.options.may_fork and forking.may_preload(self._command):
            self._server = forking.ForkServer(self._command)

    def meet(self, group: WorkerGroup) -> None:
        """After a rendezvous. When all nodes have come, no rank of the last group is left to write to the store."""
        assert group.store and group.group_rank is not None and group.group_world_size
        nodes = Agents(group.store, group.group_rank, group.group_world_size)
        known = nodes.exchange("start", [self.restarts, self._spent, len(group.workers)], JOIN_S)
        if None in known:
            raise RendezvousTimeoutError(f"node {known.index(None)} has not come back")
        self.restarts, self._spent, _ = max(known)
        self._sizes = [own[2] for own in known]
        if nodes.index == 0:
            self._empty_store(group)
        nodes.exchange("ready", True, JOIN_S)
        self._nodes, self._watch = nodes, StallWatch(self.options.hang_timeout_s)

    def _empty_store(self, group: WorkerGroup) -> None:
        """`init_process_group` would take the last group's addresses from it."""
        address, port, handler = str(group.master_addr), int(group.master_port or 0), group.spec.rdzv_handler
        if not handler.use_agent_store:
            self._ranks_store = None
            self._ranks_store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
        elif self.restarts:  # at the port that the user has chosen, where the agents have their keys too
            store = dist.TCPStore(address, port, wait_for_workers=False)
            for key in store.list_keys():
                if not key.startswith(f"{handler.get_run_id()}/"):
                    store.delete_key(key)

    def start_rank(self, line: Sequence[str], environment: dict[str, str], streams: Sequence[int]) -> Rank:
        index = len(self._ranks)
        rank = Rank(self._memories[index] if index < len(self._memories) else {})
        environment = {**environment, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        rank.start(line, self._command, environment, streams, self._server)
        self._ranks.append(rank)
        return rank

    def check(self) -> str:
        """One of "running", "finished" and "restart". Raises JobEnded."""
        nodes = self._nodes
        assert nodes
        codes = [rank.poll() for rank in self._ranks]
        if codes == [0] * len(codes) and all(rank.fate().why == "finished" for rank in self._ranks):
            nodes.put("finished", True)
            if nodes.have_all("finished"):
                self._nodes = None
                return "finished"
        if any(rank.has_given_up for rank in self._ranks):
            nodes.decide("over", {"stalled_s": 0})
        elif self._has_failed():
            nodes.decide("over", {})
        elif time.monotonic() - self._beat_at >= self._beat_s:
            self._beat(nodes)
        if (over := nodes.decided("over")) is None:
            return "running"
        self._conclude(nodes, over)
        return "restart"

    def _has_failed(self) -> bool:
        """Whether the group is beyond help, and the cause has had time to show."""
        ended = [(rank.fate().why, rank.ended_at) for rank in self._ranks if rank.ended_at]
        whys = {why for why, _ in ended}
        none_left = all(rank.poll() is not None for rank in self._ranks)
        if none_left and whys != {"finished"} and (len(self._sizes) == 1 or "ended" in whys):
            return True
        return any(time.time() - when >= GRACE_S.get(why, 0.0) for why, when in ended)

    def _beat(self, nodes: Agents) -> None:
        ranks, beat_s = self._ranks, self._beat_s
        before, self._progress = self._progress, [rank.status.progress for rank in ranks]
        self._work += self._progress != before or any(rank.is_working() for rank in ranks)
        live = [rank for rank in ranks if rank.poll() is None]
        timeout_s = min(filter(None, (rank.status.timeout_s for rank in ranks)), default=None)
        is_due = any(rank.is_due for rank in live)
        if any(rank.note.get("why") == "stopped" for rank in ranks):  # the others may save, for as long as they work
            is_due, timeout_s = True, UNWINDING_S
        self._beats += 1
        pulse = Pulse(self._work, is_due, all(rank.waits for rank in live), timeout_s, self._beats)
        nodes.put("pulse", pulse)
        for rank in live:
            rank.ask_status()
        self._beat_at, self._beat_s = time.monotonic(), min(LONGEST_BEAT_S, self._watch.timeout_s([pulse]) / BEATS)
        if nodes.index < 2:  # the first may be the one that is lost
            pulses = [Pulse(*own or ()) for own in nodes.get_all("pulse")]
            if self._watch.has_lost_a_node(pulses, beat_s) or self._watch.has_stalled(pulses, beat_s):
                nodes.decide("over", {"stalled_s": self._watch.idle_s})

    def _conclude(self, nodes: Agents, over: dict[str, Any]) -> None:
        self._nodes = None
        reports = nodes.exchange("fates", Rank.fates(self._ranks), REPORT_S)
        if over.get("regrouped"):
            self.restarts += 1
            return
        fates = [Fate(*own) for report, size in zip(reports, self._sizes) for own in report or [LOST_NODE] * size]
        code, text, details = Verdict(*nodes.decide("verdict", judge(fates, over.get("stalled_s"))))
        self._patience_s = 0 if "stalled_s" in over else self.options.shutdown_s
        limit = self.options.max_restarts
        if code is None and self._spent < limit:
            self.restarts, self._spent = self.restarts + 1, self._spent + 1
            log.warning("%s. Restarting all ranks (%d of %d).%s", text, self._spent, limit, details)
            return
        remedy = f"Stopped, because --max-restarts={limit} is used up" if code is None else "That is not restarted"
        log.error("%s. %s.%s", text, remedy, details)
        with suppress(dist.DistError):  # this node may hold the store
            nodes.exchange("judged", True, LEAVE_S)
        raise JobEnded(TrainingStopped.exit_code if code is None else code)

    def stop_ranks(self) -> None:
        """For a restart. If the group has not been judged, a node is waiting to join, which costs no restart."""
        if nodes := self._nodes:
            log.warning("A node has come, so all ranks are restarted.")
            self._conclude(nodes, nodes.decide("over", {"regrouped": True}))
        self._end_ranks(self._patience_s)

    def interrupt(self, number: int) -> None:
        """The launcher has got this signal. An elastic job goes on without its node, and any other job ends."""
        nodes, self._nodes = self._nodes, None
        fate = LOST_NODE if self.options.is_elastic else Fate(-number, {})
        with suppress(dist.DistError):
            if nodes:
                nodes.put("fates", [fate] * self._sizes[nodes.index])
        self._end_ranks(self.options.shutdown_s, number, broken=False)
        with suppress(dist.DistError):
            if nodes:  # only now, since all ranks may have got the signal, and be saving together
                nodes.decide("over", {})
                nodes.exchange("judged", True, LEAVE_S)

    def _end_ranks(self, seconds: float, number: int = signal.SIGTERM, broken: bool = True) -> None:
        if self._ranks:
            end_all(self._ranks, seconds, number, broken)
            for rank in self._ranks:
                rank.poll()
                rank.close()
            self._memories, self._ranks = [rank.memory for rank in self._ranks], []

    def close(self) -> None:
        try:
            self._end_ranks(self._patience_s)
        finally:
            if self._server:
                self._server.close()
