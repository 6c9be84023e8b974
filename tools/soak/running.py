"""Carries out one plan in a warm fork, and ends it if it stops making progress."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from tests.support import ROOT
from tests.support.simulated.collectives import SURVIVORS
from tests.support.warm import WarmProcess
from tools.soak import recipe
from tools.soak.disk import SEEN
from tools.soak.ledger import PROGRESS
from tools.soak.plan import LONG_HANG_S, Plan

PATIENCE_S = 2 * LONG_HANG_S  # without a new step; the trainer's own watchdog comes first, and names the culprit
LOG = "output.log"


def carry_out(plan: Plan, folder: Path, patience_s: float = PATIENCE_S) -> int | None:
    """The exit code, or None if it hung. `folder` is made anew, and holds the evidence afterwards."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("marks", "run", SEEN, "elsewhere"):
        (folder / name).mkdir(parents=True)
    plan.save(folder)
    (folder / PROGRESS).touch()
    command = recipe.command(plan, folder) if plan.setting.host == "trainer" else ["tools.soak.hosts", str(folder)]
    module, *words = ["tools.soak.nodes", str(plan.ranks), *command] if plan.setting.nodes else command
    environment = os.environ | {
        "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "", "RESILIENT_CACHE": str(folder / "elsewhere"), SURVIVORS: "block,abort",
    }  # fmt: skip
    process = WarmProcess(module, words, folder, environment)
    try:
        ended = _wait(process, folder / PROGRESS, patience_s)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    (folder / LOG).write_text(ended if ended is not None else process.communicate()[0])
    return None if ended is None else process.returncode


def _wait(process: WarmProcess, progress: Path, patience_s: float) -> str | None:
    """The output, once every process of the run has ended. None if it has made no progress for so long."""
    while time.time() - progress.stat().st_mtime < patience_s:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=min(patience_s, 5))[0]
    return None
