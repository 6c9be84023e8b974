"""What each run of the soak is: its setting, and the faults that are meant for it. A seed and an index decide it."""

from __future__ import annotations

import json
import random
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

STEPS, SAMPLES, GLOBAL_BATCH, SAVE_STEPS = 100, 4096, 48, 15
SHORT_HANG_S, LONG_HANG_S = 6, 60
# The defaults suit runs of many thousand steps with a fault now and then. These have one every few steps.
RECOVERY = {"snapshot_steps": 5, "trust_steps": 3, "spike_steps": 4, "refill_steps": 5, "max_rollbacks": 10}


@dataclass(frozen=True)
class Setting:
    host: Literal["trainer", "transformers", "lightning", "watch"] = "trainer"
    loss: Literal["plain", "gan", "gathered"] = "plain"
    sharded: bool = False
    shard_size: int | None = None  # of hybrid sharding
    simulated: bool = False
    precision: str = "fp32"
    workers: int = 0  # of each rank's loader
    ranks: tuple[int, ...] = (2, 3, 4)
    nodes: bool = False  # each rank has a launcher of its own, and the job goes on with two


SETTINGS = {
    "DDP": Setting(),
    "DDP, fp16": Setting(precision="fp16", ranks=(2, 3)),
    "DDP, loader workers": Setting(workers=1, ranks=(2, 3)),
    "FSDP2": Setting(sharded=True),
    "FSDP2, hybrid": Setting(sharded=True, shard_size=2, ranks=(4,)),
    "GAN": Setting(loss="gan"),
    "Collectives": Setting(loss="gathered"),
    "Collectives, FSDP2": Setting(loss="gathered", sharded=True, ranks=(2, 3)),
    "transformers": Setting(host="transformers"),
    "Lightning": Setting(host="lightning"),
    "watch": Setting(host="watch", ranks=(2, 3)),
    "watch, FSDP2": Setting(host="watch", sharded=True, ranks=(2,)),
    "Simulated device": Setting(simulated=True, ranks=(2, 3)),
    "Simulated device, FSDP2": Setting(sharded=True, simulated=True, ranks=(2,)),
    "Nodes": Setting(nodes=True, ranks=(3,)),
    "Nodes, FSDP2": Setting(nodes=True, sharded=True, ranks=(3,)),
    "Nodes, simulated device": Setting(nodes=True, simulated=True, ranks=(3,)),
}
VARIANTS = [(name, ranks) for ranks in (2, 3, 4) for name, setting in SETTINGS.items() if ranks in setting.ranks]
# The cheaper ones come twice in each round.
ROUND = VARIANTS + [
    (n, ranks) for n, ranks in VARIANTS if ranks < 4 and not (SETTINGS[n].sharded or SETTINGS[n].simulated)
]

WORKER_FAULTS = {"fatal_sample": 2, "hanging_sample": 0.5}
SAMPLE_FAULTS = {"nan_sample": 20, "raising_sample": 6, "unreadable_sample": 8, "absurd_sample": 1} | WORKER_FAULTS
FP16_FAULTS = {"forward_overflow": 2.5, "backward_overflow": 4}
PASS_FAULTS = {"nan_gradient": 20, "nan_activation": 10, "oom_forward": 14, "oom_backward": 14, "batch_too_large": 1.5}
PASS_FAULTS |= FP16_FAULTS
UPDATE_FAULTS = {"oom_in_an_update": 1, "nan_moment": 1}
WEIGHT_FAULTS = {"nan_weight": 3, "drifted_weight": 4, "wrecked_update": 1.2}
NODE_FAULTS = {"killed_node": 1.2, "frozen_node": 1}
PROCESS_FAULTS = {"killed_rank": 0.8, "hung_rank": 0.35, "killed_in_a_save": 1, "killed_in_a_snapshot": 0.7}
PROCESS_FAULTS |= NODE_FAULTS
STORAGE_FAULTS = {"data_outage": 2, "folder_outage": 1, "full_disk": 1}
# The mean number of each in a run.
RATES = SAMPLE_FAULTS | PASS_FAULTS | UPDATE_FAULTS | WEIGHT_FAULTS | PROCESS_FAULTS | STORAGE_FAULTS
IN_A_RECOVERY = {
    "nan_gradient": 5, "nan_activation": 3, "oom_forward": 4, "oom_backward": 4, "nan_weight": 1, "drifted_weight": 0.5,
    "killed_rank": 0.3, "hung_rank": 0.1, "killed_node": 0.3,
}  # fmt: skip
AFTER_A_RESTART = {"nan_weight": 0.5, "wrecked_update": 0.3, "oom_backward": 0.5}
# Under `protect`, an outage stops the run, and writing checkpoints stays the host's own business.
TRAINER_ONLY = {"data_outage", "full_disk", "killed_in_a_save", "killed_in_a_snapshot"}
# `watch` covers these alone. Each of the first three costs it a whole update, so they come a third as often.
COST_AN_UPDATE = {"nan_sample", "nan_gradient", "nan_activation"}
WATCHED = COST_AN_UPDATE | {"nan_weight", "nan_moment", "killed_rank", "folder_outage"}


@dataclass(frozen=True)
class Strike:
    kind: str
    step: int = 0  # the first at which it may fire
    rank: int | None = None  # None for all
    when: Literal["step", "recovery", "restart"] = "step"
    delay: int = 0  # chances that it lets pass: calls of the loss, reads of a sample, or moments of saving
    place: int = 0  # picks the layer or the weight; of a bad sample, its index; of a full disk, the bytes that fit
    length: int = 0  # of a data outage in reads, and of the run folder's troubles in updates


@dataclass(frozen=True)
class Plan:
    name: str
    ranks: int
    seed: int = 0
    accumulation: int = 1
    steps: int = STEPS
    snapshots_on_disk: bool = False
    strikes: list[Strike] = field(default_factory=list)

    @property
    def setting(self) -> Setting:
        return SETTINGS[self.name]

    @property
    def batch_size(self) -> int:
        return GLOBAL_BATCH // self.ranks // self.accumulation

    @property
    def recovery(self) -> dict[str, float]:
        hangs = any(strike.kind in ("hung_rank", "hanging_sample") for strike in self.strikes)
        memory = {"snapshot_memory_gb": 0} if self.snapshots_on_disk else {}
        return {**RECOVERY, **memory, "hang_timeout_s": SHORT_HANG_S if hangs else LONG_HANG_S}

    def samples(self, *kinds: str) -> set[int]:
        return {strike.place for strike in self.strikes if strike.kind in kinds}

    def without_faults(self) -> Plan:
        return replace(self, strikes=[], snapshots_on_disk=False)

    def save(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path) -> Plan:
        values = json.loads((folder / "plan.json").read_text())
        return Plan(**values | {"strikes": [Strike(**strike) for strike in values["strikes"]]})


def plan_of(seed: int, index: int) -> Plan:
    """The runs go through the variants in turn. Those of one variant differ only in their faults and snapshots."""
    draws, (name, ranks) = random.Random(f"{seed}/{index}"), ROUND[index % len(ROUND)]
    plan = Plan(name, ranks, seed, accumulation=1 + (seed + list(SETTINGS).index(name) + ranks) % 2)
    samples, strikes = draws.sample(range(SAMPLES), 100), []
    for when, rates in (("step", RATES), ("recovery", IN_A_RECOVERY), ("restart", AFTER_A_RESTART)):
        for kind, rate in rates.items():
            rate /= 3 if plan.setting.host == "watch" and kind in COST_AN_UPDATE else 1
            for _ in range(int(rate + draws.random()) if _applies(kind, plan.setting) else 0):
                strikes.append(
                    Strike(kind, place=samples.pop()) if kind in SAMPLE_FAULTS else _draw(kind, when, plan, draws)
                )
    if plan.setting.host == "watch" and plan.setting.sharded:  # it has no snapshot before its first update, and stops
        strikes = [strike for strike in strikes if strike.step or strike.kind != "nan_weight"]
    return replace(plan, strikes=strikes, snapshots_on_disk=plan.setting.host == "trainer" and draws.random() < 0.15)


def _applies(kind: str, setting: Setting) -> bool:
    if setting.host == "watch":
        return kind in WATCHED
    if kind == "drifted_weight":  # it shows only beside a replica
        return not setting.sharded or setting.shard_size is not None
    if kind in NODE_FAULTS:
        return setting.nodes
    if kind in FP16_FAULTS:
        return setting.precision == "fp16"
    if kind in WORKER_FAULTS or (kind == "data_outage" and setting.workers):  # a worker does not know the step
        return kind in WORKER_FAULTS and setting.workers > 0
    return setting.host == "trainer" or kind not in TRAINER_ONLY


def _draw(kind: str, when: str, plan: Plan, draws: random.Random) -> Strike:
    step = 0 if when == "restart" else draws.randrange(plan.steps)
    strike = Strike(kind, step, draws.randrange(plan.ranks), when, place=draws.randrange(1000))
    if kind == "wrecked_update":
        return replace(strike, rank=None)
    if kind in UPDATE_FAULTS:
        return strike
    if kind == "killed_in_a_save":
        rank = strike.rank if plan.setting.sharded and strike.rank < (plan.setting.shard_size or plan.ranks) else 0
        return replace(strike, rank=rank, delay=draws.randrange(2 if rank else 20))
    if kind == "killed_in_a_snapshot":  # under DDP, only the first rank and the second node take them
        rank = strike.rank if plan.setting.sharded else strike.rank % 2 * plan.setting.nodes
        return replace(strike, rank=rank, delay=draws.randrange(3))
    if kind in STORAGE_FAULTS:
        strike = replace(strike, rank=draws.choice([None, None, strike.rank]))
        if kind == "data_outage":
            return replace(strike, delay=draws.randrange(plan.batch_size), length=draws.choice([1, 5, 30, 100, 200]))
        return replace(strike, place=draws.choice([0, 500, 3000]), length=draws.randint(5, 2 * SAVE_STEPS))
    calls = plan.accumulation * (2 if plan.setting.loss == "gan" else 1)
    return replace(strike, delay=draws.randrange(8 if when == "recovery" else calls))
