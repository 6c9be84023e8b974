"""Logging for a rank, the progress bar, and the lines that end a run."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from resilient.common.run_folder import START
from resilient.common.storage import optional_write

log = logging.getLogger("resilient")
LOG_EVERY_S = 20


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


def set_up_logging(rank: int = 0, folder: Path | None = None) -> None:
    """The console gets everything from the first rank and errors from the rest; each rank has a file."""
    logging.raiseExceptions = False  # a full disk or a closed terminal is no reason for tracebacks
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed rank would leak
    log.handlers, log.propagate = [_AboveTheBar(logging.INFO if rank == 0 else logging.ERROR)], False
    log.setLevel(logging.DEBUG)
    if folder:
        with optional_write(path := folder / "logs" / f"rank-{rank}.log"):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = logging.FileHandler(path, encoding="utf-8", errors="replace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            log.addHandler(file)


def banner(text: str) -> None:
    log.warning("%s\n%s\n%s", "=" * 78, text, "=" * 78)


class Progress:
    """A live bar on a terminal; in a log, the same bar as a line now and then."""

    def __init__(self, step: int, total: int, shown: bool) -> None:
        self._first, self._step, self._total, self._loss = step, step, total, ""
        self._started = self._printed = time.monotonic()
        self._logged = shown and not sys.stderr.isatty()
        self._bar = tqdm(initial=step, total=total, unit="step", disable=not shown or self._logged, dynamic_ncols=True)

    def restart(self) -> None:
        """The time so far went into no step."""
        self._started = self._printed = time.monotonic()
        self._bar.reset()

    def show(self, step: int, loss: float | None) -> None:
        self._step, self._loss = step, self._loss if loss is None else f"loss={loss:.4g}"
        if not self._bar.disable:
            self._bar.postfix = self._loss
            self._bar.update(step - self._bar.n)
        elif self._logged and time.monotonic() - self._printed > LOG_EVERY_S:
            self._log()

    def _log(self) -> None:
        self._printed = time.monotonic()
        elapsed, first = self._printed - self._started, min(self._first, self._step)
        log.info(
            "%s", tqdm.format_meter(self._step, self._total, elapsed, unit="step", postfix=self._loss, initial=first)
        )

    def close(self) -> None:
        self._bar.close()
        if self._logged:
            self._logged = False
            self._log()


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _best(summary: Mapping[str, Any]) -> str | None:
    if summary.get("best_score") is None:
        return None
    extreme = "highest" if summary["higher_is_better"] else "lowest"
    return f"step {summary['best_step']}, with the {extreme} val/{summary['select_by']}, {summary['best_score']:.4g}"


def _goodput(summary: Mapping[str, Any]) -> str | None:
    if "goodput" not in summary:
        return None
    seconds = summary["seconds"]
    lost = ", ".join(f"{part} {spent:,.1f} s" for part, spent in seconds.items() if part != "steps" and spent >= 0.05)
    return f"{summary['goodput']:.0%} of {sum(seconds.values()):,.1f} s" + f" ({lost})" * bool(lost)


def closing_lines(folder: Path, summary: Mapping[str, Any]) -> list[str]:
    counts = ", ".join(f"{count} {action}" for action, count in summary["interventions"].items()) or "none"
    lines = [f"{summary['status'].capitalize()} at step {summary['step']}, after {summary['attempts']} attempts."]
    warnings = [("warning", text) for text in summary["warnings"]]
    metrics = summary["metrics"].items()
    places = {
        "at the start": format_metrics({k.removeprefix(START): v for k, v in metrics if k.startswith(START)}),
        "metrics": format_metrics({k: v for k, v in metrics if not k.startswith(START)}),
        "best": _best(summary),
        "interventions": counts,
        "goodput": _goodput(summary),
        "quarantine": summary.get("quarantined") and f"{summary['quarantined']} in {folder / 'quarantine.tsv'}",
        "audio": next(iter(sorted(folder.glob("media/*.wav"))), None),
        "plot": next(iter(sorted(folder.glob("media/*.png"))), None),
        "weights": folder / "final" if summary["status"] == "finished" else None,
        "checkpoint": summary.get("checkpoint") and folder / summary["checkpoint"],
        "stored in": summary.get("saved_elsewhere"),
        "unsaved": summary.get("unsaved_steps") and f"no checkpoint holds the last {summary['unsaved_steps']} steps",
        "report": folder / "report.html" if (folder / "report.html").exists() else None,
        "reason": summary["reason"],
        "to go on": summary["status"] == "stopped" and f"mend the cause, and run it again with run_dir={folder}",
    }
    return lines + [f"  {name + ':':15}{value}" for name, value in [*places.items(), *warnings] if value]
