"""Validation, test and previews on the EMA, and where their results go."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from resilient.common.run_folder import START
from resilient.common.storage import RowLog
from resilient.errors import InputError
from resilient.guard import rng
from resilient.guard.engine import Engine
from resilient.guard.exceptions import describe, raise_if_sticky
from resilient.guard.parallel.ranks import raise_if_peer_lost
from resilient.guard.recovery.quarantine import sample_namer
from resilient.recipe import Recipe
from resilient.trainer.data.bad_data import report_waits
from resilient.trainer.data.waiting import Waiter
from resilient.trainer.evaluation.validation import Scores, Validator, evaluating
from resilient.trainer.settings import Job
from resilient.trainer.tracking.console import format_metrics
from resilient.trainer.tracking.fan_out import Tracker
from resilient.trainer.tracking.media import write_media, write_table

log = logging.getLogger("resilient")


class Evaluator:
    """Owns validation.jsonl."""

    def __init__(
        self, job: Job, recipe: Recipe, engine: Engine, tracker: Tracker, metrics: dict[str, float], waiter: Waiter,
        needs_score: bool,
    ) -> None:  # fmt: skip
        self._may_lack = () if needs_score else ("loss",)  # the default of `select_by`
        self._latest: tuple[tuple[int, int], Scores] | None = None  # at an attempt and a step
        self.job, self.recipe, self.state, self.tracker = job, recipe, engine.state, tracker
        self.ranks, self.metrics, self.engine = engine.ranks, metrics, engine
        self.validator = Validator(recipe, job, waiter, self.state.precision, engine.own_forwards)
        self.rows = RowLog(job.folder / "validation.jsonl") if self.ranks.first else None

    def validate(self) -> Scores:
        """Collective. The scores are empty when the recipe has no validation data."""
        now = self.state.counters.attempt, self.state.step
        if self._latest and self._latest[0] == now:  # as when early stopping has just ended the run
            return self._latest[1]
        scores = Scores() if self.recipe.val_data is None else self.measure(self.recipe.val_data, "val")
        if scores.sums and self.recipe.select_by not in (*scores.sums, *self._may_lack):
            raise InputError(f"select_by={self.recipe.select_by} is not among the metrics {', '.join(scores.sums)}")
        if scores.complete:
            self._preview()
        self._latest = (now, scores) if scores.complete else None
        return scores

    def measure_start(self) -> Scores:
        """Collective. Validates and tests before the first step, and keeps the metrics under `START` for good."""
        scores = self.validate()
        if scores.complete and self.recipe.test_data is not None:
            scores = scores if self.measure(self.recipe.test_data, "test").complete else Scores(complete=False)
        measured = {START + name: value for name, value in self.metrics.items() if scores.complete}
        self.metrics.clear()
        self.metrics.update(measured)
        return scores

    def starting_metrics(self) -> dict[str, float]:
        return {name: value for name, value in self.metrics.items() if name.startswith(START)}

    def rewind(self) -> None:
        """Forget the metrics of weights that a rollback has abandoned."""
        for name in self.metrics.keys() - self.starting_metrics().keys():
            del self.metrics[name]

    def measure(self, dataset: Any, prefix: str) -> Scores:
        """Collective. A signal or a lasting outage cuts it short, and nothing is recorded."""
        with self.state.ema.applied():
            scores = self.validator.run(dataset, prefix)
        report_waits(self.engine, scores.waits)
        if not scores.complete:
            return Scores(complete=False)
        if scores.broken:
            scores.sums = {}
        metrics = {f"{prefix}/{name}": value for name, value in scores.means().items()}
        if scores.left_out:
            index, reason = scores.left_out[0]
            metrics[f"{prefix}/left_out"] = count = len(scores.left_out)
            log.warning(
                "%d %s samples were left out, first %s: %s", count, prefix, sample_namer(dataset)(index), reason
            )
        for stale in [name for name in self.metrics if name.startswith(f"{prefix}/")]:
            del self.metrics[stale]
        self.metrics.update(metrics)
        log.info("step %d: %s", self.state.step, format_metrics(metrics))
        if self.rows:
            self.rows.append(row := {"attempt": self.state.counters.attempt, "step": self.state.step, **metrics})
            self.tracker.row(row)
        return scores

    def write_results(self) -> None:
        """Collective."""

        def write(tables: dict[str, Any]) -> None:
            for name, table in tables.items():
                write_table(self.job.folder, name, table)

        self._on_the_first_rank(self.recipe.results, write, "the recipe's results could not be written (%s)")

    def _preview(self) -> None:
        write = partial(write_media, self.job.folder, self.state.step)
        media = self._on_the_first_rank(
            self.recipe.preview, write, "the recipe's preview failed (%s); training goes on"
        )
        if self.ranks.first:
            self.tracker.media(self.state.counters.attempt, media)

    def _on_the_first_rank(
        self, make: Callable[[Any], Any] | None, write: Callable[[dict[str, Any]], None], warning: str
    ) -> dict[str, Any]:
        """What one of the recipe's functions makes of the EMA. Collective, since the other ranks lend their shards."""
        made: dict[str, Any] = {}
        if make is None:
            return made
        with self.state.ema.applied(), self.engine.own_forwards() as own_forward:
            if not self.ranks.first:
                return made
            rng.seed(self.job.settings.seed, self.ranks.device)
            try:
                with own_forward(False), evaluating(self.recipe.model):
                    made = dict(make(self.recipe.model))
                write(made)
            except Exception as error:
                raise_if_sticky(error)
                raise_if_peer_lost(error)
                log.warning(warning, describe(error), exc_info=True)
        return made
