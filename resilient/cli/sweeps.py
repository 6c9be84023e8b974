"""How each job of a sweep has ended, as Hydra's launchers and sweepers need to hear it.

A launcher may run a job in another process, from which only its return value or its exception comes back.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus

from resilient.common.run_folder import read_summary
from resilient.errors import InputError, TrainingStopped
from resilient.trainer.stopping import OUT_OF_TIME

log = logging.getLogger("resilient")


class Ending(NamedTuple):
    code: int
    folder: Path | None = None  # of the run


class JobFailed(Exception):
    """Its arguments are the exit code, and the reason if that is known."""

    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(code, reason)
        self.code, self.reason = code, reason

    def __str__(self) -> str:
        return f"exit code {self.code}" + f": {self.reason}" * bool(self.reason)


def runs_here(hydra: Any) -> bool:
    """Whether the jobs run one after another, in the process that the user has started."""
    return str(hydra.launcher._target_).endswith(".BasicLauncher")


def direction_of(hydra: Any) -> str | None:
    """That of a sweeper which searches for the best score, as Optuna's does. None for a grid or a single run."""
    if hydra.mode.name != "MULTIRUN" or (direction := hydra.sweeper.get("direction")) is None:
        return None
    if (name := getattr(direction, "name", direction)) not in ("minimize", "maximize"):
        raise InputError(f"a run has one score, so hydra.sweeper.direction must be minimize or maximize, not {name}")
    return str(name)


def score_of(ending: Ending, hydra: Any) -> float | None:
    """The best score of a run that has finished. Raises JobFailed for any other."""
    if ending.folder is None:
        if ending.code:
            raise JobFailed(ending.code)
        return None
    summary = read_summary(ending.folder)
    if ending.code:
        reason = summary.get("reason") or "The run left no summary."
        raise JobFailed(ending.code, f"{reason} (see {ending.folder / 'logs'})")
    score, direction = summary.get("best_score"), direction_of(hydra)
    if direction and score is None:
        raise InputError("the sweeper needs a score, and the run has none: give the recipe val_data")
    if direction and direction != (right := "maximize" if summary.get("higher_is_better") else "minimize"):
        raise InputError(
            f"the sweeper would {direction} val/{summary.get('select_by')}, and so find the worst run; "
            f"add hydra.sweeper.direction={right}"
        )
    return score


class ReportingLauncher:
    """Stands between a sweeper and its launcher. It says which jobs have failed, and adds to `codes`."""

    def __init__(self, launcher: Any, hydra: Any, codes: list[int]) -> None:
        self._launcher, self._codes, self._direction = launcher, codes, direction_of(hydra)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._launcher, name)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """A signal or the time limit ends the sweep. In a search, a run that has stopped gets the worst score."""
        results = self._launcher.launch(job_overrides, initial_job_idx=initial_job_idx)
        for number, result in enumerate(results, initial_job_idx):
            if (failure := _failure_of(result)) is None:
                continue
            log.error("Job %d ended with %s", number, failure)
            self._codes.append(failure.code)
            if not self._direction:
                result.status, result.return_value = JobStatus.COMPLETED, None
            elif failure.code == TrainingStopped.exit_code:
                result.status = JobStatus.COMPLETED
                result.return_value = math.inf if self._direction == "minimize" else -math.inf
        if (worst := max(self._codes, default=0)) >= OUT_OF_TIME:
            raise JobFailed(worst)
        return results


def _failure_of(result: JobReturn) -> JobFailed | None:
    """Any other exception is a bug, and is raised."""
    try:
        with redirect_stderr(StringIO()):  # Hydra writes a heading there
            _ = result.return_value
    except JobFailed as failure:
        return failure
    return None


@contextmanager
def reporting_failures(codes: list[int]) -> Iterator[None]:
    """Hydra has no hook that hears of the jobs' results in the process that has submitted them."""
    plugins = Plugins.instance()
    instantiate = plugins.instantiate_launcher

    def instantiate_launcher(*, config: Any, **more: Any) -> ReportingLauncher:
        return ReportingLauncher(instantiate(config=config, **more), config.hydra, codes)

    of_plugins = logging.getLogger("hydra_plugins")  # they say where their logs are, and which trial was the best
    of_plugins.handlers, of_plugins.propagate = list(log.handlers), False
    of_plugins.setLevel(logging.INFO)
    vars(plugins)["instantiate_launcher"] = instantiate_launcher
    try:
        yield
    finally:
        del vars(plugins)["instantiate_launcher"]
