"""python -m resilient.train +exp=tts runner=4gpus"""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil

from resilient.errors import InputError
from resilient.supervision import forkserver

if TYPE_CHECKING:
    from resilient.cli.sweeps import Ending
    from resilient.trainer.settings import Settings

log = logging.getLogger("resilient")


def _train(started: float, arguments: list[str], settings: Settings, hydra: Any) -> Ending:
    """`started` and `arguments` are the command's. A launcher may call this much later, and on another machine."""
    called = time.time()
    from resilient.cli.planning import choose_folder, plan
    from resilient.cli.sweeps import Ending, runs_here
    from resilient.common.ownership import is_foreign
    from resilient.common.run_folder import read_summary

    sweep, external = hydra.mode.name == "MULTIRUN", forkserver.launched_by_others()
    if sweep and external:
        raise InputError("--multirun starts its own ranks; run it without torchrun or accelerate launch")
    own_folders = any(o.startswith("run_dir=") and ("," in o or "${" in o) for o in arguments)
    folder = choose_folder(settings, hydra, hydra.job.num if sweep and not own_folders else None)
    if read_summary(folder).get("status") == "finished" and not is_foreign(folder / "summary.json"):
        log.info("%s has finished, and is left as it is. To train on, give it as resume_from_checkpoint.", folder)
        return Ending(0, folder)
    submitted = sweep and not runs_here(hydra)
    started = called if submitted else started
    job = replace(plan(settings, folder, started), queued_s=called - started if sweep else 0.0)
    if external:
        from resilient.guard.parallel.hangs import exit_now
        from resilient.trainer.launch.worker import run_rank

        exit_now(run_rank(job))
    from resilient.cli.requeueing import saving_before_a_requeue
    from resilient.trainer.launch.start import launch

    with saving_before_a_requeue() if submitted else nullcontext():
        return Ending(launch(job), folder)


def _start_of_the_job() -> float:
    """torchrun starts its ranks anew after a failure, so under it the job is as old as their parent."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return time.time()
    return time.time() - (psutil.Process().create_time() - psutil.Process(os.getppid()).create_time())


def main() -> int:
    started = _start_of_the_job()
    only_asks = {"-h", "--help", "--hydra-help", "-c", "--cfg", "-i", "--info"} & {a.split("=")[0] for a in sys.argv}
    if not forkserver.launched_by_others() and not only_asks:
        forkserver.start()  # before the slow imports below, so that both processes make them at once
    from resilient.cli.config import run_command

    return run_command(partial(_train, started, sys.argv[1:]))


if __name__ == "__main__":
    sys.exit(main())
