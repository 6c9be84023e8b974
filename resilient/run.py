"""Starts a script as torchrun does, and restarts its ranks when one dies or hangs, but not after a bug or a stop."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousError

from resilient.guard.options import RecoveryOptions
from resilient.supervision.scripts.internals import as_the_agent
from resilient.supervision.scripts.job import Job, JobEnded, Options

log = logging.getLogger("resilient")
MAX_RESTARTS, SHUTDOWN_S = 5, 30


def parse(words: list[str] | None = None) -> tuple[argparse.Namespace, Options]:
    parser = torchrun.get_args_parser()
    parser.prog, parser.description = "python -m resilient.run", __doc__
    parser.set_defaults(
        max_restarts=os.environ.get("PET_MAX_RESTARTS", MAX_RESTARTS),
        start_method=os.environ.get("PET_START_METHOD", "forkserver"),
    )
    parser.add_argument(
        "--hang-timeout",
        "--hang_timeout",
        type=float,
        metavar="SECONDS",
        help="How long ranks may wait for one that does nothing. By default, the script's recovery.hang_timeout_s, "
        f"or {RecoveryOptions.hang_timeout_s:g}.",
    )
    args = parser.parse_args(words)
    try:
        fewest, most = torchrun.parse_min_max_nnodes(args.nnodes)
    except (ValueError, RuntimeError):
        fewest = most = 0
    if not 0 < fewest <= most:
        parser.error(f"--nnodes must be a positive number or MIN:MAX, not {args.nnodes}")
    if args.max_restarts < 0 or not (args.hang_timeout is None or args.hang_timeout > 0):
        parser.error("--max-restarts must be at least 0, and --hang-timeout above 0")
    if not (args.module or args.no_python or Path(args.training_script).exists()):
        parser.error(f"there is no script {args.training_script}")
    if args.run_path:  # in which torchrun calls the script as a function, where it cannot be watched
        args.run_path = args.module = args.no_python = False
    if not args.log_dir and args.redirects == args.tee == "0" and not args.local_ranks_filter:
        args.log_dir = os.devnull  # or an empty folder would be left behind
    shutdown_s = getattr(args, "shutdown_timeout", None)
    if shutdown_s is None:
        shutdown_s = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", SHUTDOWN_S))
    may_fork = args.start_method != "spawn" and not args.numa_binding
    return args, Options(args.max_restarts, args.hang_timeout, shutdown_s, may_fork, is_elastic=fewest < most)


def main() -> int:
    args, options = parse()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("resilient.run: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    try:
        with as_the_agent(Job(options)):
            torchrun.run(args)
    except JobEnded as end:
        return end.code
    except SignalException as interrupt:
        return 128 + interrupt.sigval
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (RendezvousError, dist.DistError) as error:
        log.error("error: the nodes could not meet, or have lost the one that hosts their rendezvous: %s", error)
        return 1
    except (ValueError, OSError) as error:
        log.error("error: %s", error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
