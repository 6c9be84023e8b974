"""Hunts for healthy training that the guard makes worse.

Each workload is trained in a plain PyTorch loop with no clipping, and under `Guard` with its defaults, from the same
seed, weights and batches. Scores are on held-out data, and lower is better. The table gives their mean and standard
deviation over the seeds; its counts are totals.

The exit code is 1 if any workload has an event, loses a sample or ends worse. It ends worse when its guarded mean is
above the limit: the plain mean plus three standard errors of a difference of means, 3 * s * sqrt(2 / seeds), or plus
1% if that is more. s is the deviation of the plain scores alone, so an erratic guard cannot widen its own limit.

A workload also fails if its limit does not beat the baseline, which is the better of the untrained model and the
trivial answer: it could not then tell a guard that learns from one that does not.

The pretrained workloads need transformers, the model hub, and the folder of public data named by RESILIENT_TEST_DATA.
With --recipes, the shipped recipes are trained in the trainer instead, and any event fails.
"""

from __future__ import annotations

import math
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.comparison import choose, count_events, make_parser, mapper, plain_result, summary
from bench.healthy import WORKLOADS
from bench.loops import Outcome, Unavailable, Workload, train_guarded
from bench.ranks import table

COLUMNS = [
    "Workload", "What is special", "Baseline", "Plain", "Guarded", "Limit",
    "Bitwise equal", "Samples lost", "Events", "Warnings", "Verdict",
]  # fmt: skip


@dataclass
class Pair:
    """Both loops on one seed."""

    plain: Outcome
    guarded: Outcome
    baseline: float


def train_pair(workload: Workload, cache: Path | None, options: dict[str, Any], seed: int) -> Pair:
    plain, baseline = plain_result(workload, seed, cache)
    return Pair(plain, train_guarded(workload, seed, **options), baseline)


def deviation(scores: list[float]) -> float:
    return statistics.stdev(scores) if len(scores) > 1 and all(map(math.isfinite, scores)) else 0.0


def limit_of(plain: list[float]) -> float:
    mean = statistics.fmean(plain)
    return mean + max(3 * deviation(plain) * math.sqrt(2 / len(plain)), 0.01 * abs(mean))


def mean_and_spread(scores: list[float]) -> str:
    return f"{statistics.fmean(scores):.3g} ± {deviation(scores):.2g}"


def judge(workload: Workload, pairs: list[Pair]) -> list[str]:
    """Prints the workload's row, and returns the reasons why it fails."""
    plain, guarded = [pair.plain.score for pair in pairs], [pair.guarded.score for pair in pairs]
    baseline, limit = statistics.fmean(pair.baseline for pair in pairs), limit_of(plain)
    equal = sum(pair.plain.weights == pair.guarded.weights for pair in pairs)
    lost, warnings = sum(pair.guarded.lost for pair in pairs), sum(pair.guarded.warnings for pair in pairs)
    events = count_events(pair.guarded for pair in pairs)
    checks = {
        "plain loop does not learn": limit >= baseline,
        "worse": statistics.fmean(guarded) > limit,
        "loses samples": lost > 0,
        "has events": bool(events),
    }
    reasons = [reason for reason, failed in checks.items() if failed]
    scores = [f"{baseline:.3g}", mean_and_spread(plain), mean_and_spread(guarded), f"{limit:.3g}"]
    actions = ", ".join(f"{count} {action}" for action, count in events.most_common()) or 0
    counts = [f"{equal} of {len(pairs)}", lost, actions, warnings]
    table([workload.__name__, summary(workload), *scores, *counts, ", ".join(reasons) or "ok"])
    return reasons


def compare(workloads: list[Workload], seeds: range, jobs: int, cache: Path | None, options: dict[str, Any]) -> int:
    """Prints the table, and returns the exit code."""
    failed, skipped = [], []
    table(COLUMNS, header=True)
    with mapper(jobs) as run_all:
        results = [run_all(partial(train_pair, workload, cache, options), seeds) for workload in workloads]
        for workload, pairs in zip(workloads, results):
            try:
                if judge(workload, list(pairs)):
                    failed.append(workload.__name__)
            except Unavailable as reason:
                skipped.append(f"Skipped {workload.__name__}: {reason}")
    ran = len(workloads) - len(skipped)
    print("", *skipped, f"{ran - len(failed)} of {ran} pass.", sep="\n")
    if failed:
        print("Failed:", *failed)
    return int(bool(failed))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--clip", metavar="NAME", help="the guard's clip; default: its own")
    parser.add_argument("--recipes", action="store_true", help="check the shipped recipes, on 20 seeds by default")
    parser.add_argument("--steps", type=int, help="with --recipes; default: the exp's own")
    parser.set_defaults(seeds=None)
    arguments = parser.parse_args()
    if arguments.recipes:
        from bench import shipped  # it needs the trainer's internals, which the workloads do without

        troubles = shipped.check(arguments.names, arguments.seeds or 20, arguments.steps)
        print("\n".join(troubles))
        return int(bool(troubles))
    seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or 5))
    options = {"clip": arguments.clip} if arguments.clip else {}
    return compare(choose(parser, arguments.names, WORKLOADS), seeds, arguments.jobs, arguments.cache, options)


if __name__ == "__main__":
    sys.exit(main())
