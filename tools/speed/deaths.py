"""Kills a rank once a minute for ten minutes, and counts the samples that reach the final model each second.

The figure is a share of what the same contender does undisturbed. The victims take turns, from rank 0 on. Each
dies at a seeded moment in the middle half of its minute, so that the deaths keep no time with anyone's saves.

  resilient  The training command, with no checkpoint before the end, and snapshots at Young's interval.
  defaults   The same with its default snapshots.
  torchrun   DDP with atomic checkpoints that hold the place in the data, at Young's interval for this rate of deaths.
             Its undisturbed run saves none, since the checkpoints are a price of the deaths.
  torchft    One replica in each process, on gloo, with live recovery and short timeouts. A killed replica is started
             again at once. It needs `pip install torchft 'opentelemetry-sdk<1.40'`.

A step is mostly a wait, as a GPU's step is to its host, so that few cores do not decide the result. The state is one
that such a machine can copy: 4M parameters with Adam, or 50 MB. Each run is timed from the end of its warm-up, so the
first start is left out.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tools.common.comparison import positive
from tools.common.ranks import table
from tools.speed.dying import BATCH, FOLDER, STEP_S, Row, read_rows

WORKER = "tools.speed.dying"
WARM_UP, START_S = 10, 600.0  # steps, and the time that they may take
NEVER = 10**9
SNAPSHOT_S = 0.05  # what one of that state costs


class Setup(NamedTuple):
    folder: Path
    ranks: int
    step_s: float
    period_s: float | None = None  # between deaths
    usual_step_s: float = math.nan  # of the undisturbed run

    def start(self, *words: object) -> subprocess.Popen[bytes]:
        own = {FOLDER: str(self.folder), STEP_S: str(self.step_s), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        with (self.folder / "output.txt").open("ab") as output:
            command = [sys.executable, "-m", *map(str, words)]
            return subprocess.Popen(command, env=os.environ | own, stdout=output, stderr=output, start_new_session=True)


def end(process: subprocess.Popen[bytes]) -> None:
    """With time to clear up."""
    with suppress(psutil.Error):
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        for member in (process, *family):
            with suppress(psutil.Error):
                member.kill()
    process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


# Each contender yields a function that is called all the time, and says whether the job still runs.


@contextmanager
def launched(setup: Setup, *words: object) -> Iterator[Callable[[], bool]]:
    launcher = setup.start(*words)
    try:
        yield lambda: launcher.poll() is None
    finally:
        end(launcher)


def resilient(setup: Setup) -> Any:
    """As with torchrun's checkpoints, the undisturbed run does not pay for the extra snapshots."""
    if setup.period_s is None:
        return defaults(setup)
    interval_s = math.sqrt(2 * SNAPSHOT_S * setup.period_s)
    return defaults(setup, f"recovery.snapshot_steps={max(1, round(interval_s / setup.usual_step_s))}")


def defaults(setup: Setup, *more: str) -> Any:
    return launched(
        setup, "resilient.train", f"++recipe._target_={WORKER}.recipe", f"run_dir={setup.folder / 'run'}",
        "wandb.mode=disabled", "runner.device=cpu", f"runner.num_processes={setup.ranks}",
        f"runner.train_batch_size={BATCH}", "runner.lr_scheduler=constant", "runner.learning_rate=1e-4",
        *(f"runner.{key}={NEVER}" for key in ("max_train_steps", "checkpointing_steps", "validation_steps")), *more,
    )  # fmt: skip


def torchrun(setup: Setup) -> Any:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={setup.ranks}", f"--max-restarts={NEVER}"]
    return launched(setup, "torch.distributed.run", *options, "-m", WORKER, "torchrun", setup.period_s or math.inf)


@contextmanager
def torchft(setup: Setup) -> Iterator[Callable[[], bool]]:
    port = free_port()
    replicas: dict[int, subprocess.Popen[bytes]] = {}

    def keep_running() -> bool:
        for rank in range(setup.ranks):
            if rank not in replicas or replicas[rank].poll() == -signal.SIGKILL:
                replicas[rank] = setup.start(WORKER, "torchft", port, rank, setup.ranks)
        return all(own.poll() in (None, -signal.SIGKILL) for own in replicas.values())

    with ExitStack() as stack:
        is_lit = stack.enter_context(launched(setup, WORKER, "lighthouse", port))
        stack.callback(lambda: [end(own) for own in replicas.values()])
        yield lambda: is_lit() and keep_running()


CONTENDERS = {own.__name__: own for own in (resilient, defaults, torchrun, torchft)}


def samples_kept(rows: Sequence[Row], when: float) -> int:
    """Those in the model at that time. Steps that were made before a restart, and then made again, count once."""
    return max((row for row in rows if row.time <= when), key=lambda row: row.time).samples


def measure(name: str, setup: Setup, seconds: float) -> tuple[float, int]:
    """The samples that reach the model each second, and the number of deaths."""
    with CONTENDERS[name](setup) as is_running:

        def wait(until: float, is_done: Callable[[], bool] = bool) -> None:
            while time.time() < until and not is_done():
                if not is_running():
                    sys.exit(f"{name} has ended:\n{(setup.folder / 'output.txt').read_text()[-4000:]}")
                time.sleep(0.02 if is_done is bool else 0.25)

        def is_warm() -> bool:
            ranks = [row.rank for row in read_rows(setup.folder)]
            return all(ranks.count(rank) > WARM_UP for rank in range(setup.ranks))

        wait(time.time() + START_S, is_warm)
        if not is_warm():
            sys.exit(f"{name} has not begun to train in {START_S:g} s")
        began, deaths = time.time(), 0
        period_s, draws = setup.period_s or math.inf, random.Random(0)
        for turn in range(round(seconds / period_s)):
            wait(began + (turn + draws.uniform(0.25, 0.75)) * period_s)
            victims = [row.pid for row in read_rows(setup.folder) if row.rank == turn % setup.ranks]
            with suppress(ProcessLookupError):  # it has not come back yet
                os.kill(victims[-1], signal.SIGKILL)
                deaths += 1
        wait(ended := began + seconds)
        if deaths:  # only its next step shows what a job that is still restarting has kept
            wait(ended + START_S, lambda: max(row.time for row in read_rows(setup.folder)) > ended)
        rows = read_rows(setup.folder)
    at_the_end = min([samples_kept(rows, ended), *(row.samples for row in rows if row.time > ended)])
    return (at_the_end - samples_kept(rows, began)) / seconds, deaths


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.speed.deaths", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS])
    parser.add_argument("--period", type=positive, default=60, help="seconds between deaths; default: 60")
    parser.add_argument("--length", type=positive, default=600, help="seconds of the run with deaths; default: 600")
    parser.add_argument("--undisturbed", type=positive, default=60, help="seconds of the run without; default: 60")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--wait-ms", type=positive, default=100, help="in each step, for the device; default: 100")
    arguments = parser.parse_args()
    if "torchft" in arguments.contenders and not (find_spec("torchft") and arguments.ranks > 1):
        parser.error("the contender torchft needs `pip install torchft`, and two ranks or more")
    table(["Contender", "Samples/s, undisturbed", "Deaths", "Samples/s", "Share"], header=True)
    for name in arguments.contenders:
        with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as struck:
            setup = Setup(Path(calm), arguments.ranks, arguments.wait_ms / 1000)
            usual, _ = measure(name, setup, arguments.undisturbed)
            setup = Setup(Path(struck), setup.ranks, setup.step_s, arguments.period, BATCH * setup.ranks / usual)
            disturbed, deaths = measure(name, setup, arguments.length)
        table([name, f"{usual:.1f}", deaths, f"{disturbed:.1f}", f"{disturbed / usual:.3f}"])


if __name__ == "__main__":
    main()
