"""What the strategies with several ranks share: the vote's table, and collectives inside the user's loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from resilient.guard.diagnosis.compiled_trials import checked_then_compiled
from resilient.guard.diagnosis.trials import Outcome, RunTrial, Trial
from resilient.guard.parallel.base import BaseStrategy
from resilient.guard.parallel.collectives.lockstep import Coupling, Lockstep
from resilient.guard.parallel.pace import BETWEEN
from resilient.guard.parallel.strategy import OwnForward
from resilient.guard.state.objective import Objective
from resilient.guard.step.update import Update
from resilient.guard.step.vote import MAX_TERMS, ON_DEVICE, WIDTH, Flags, Vote


class Distributed(BaseStrategy):
    """Owns what is known about each loss's own collectives."""

    has_idle_ranks = False  # in the last micro-batch of each window
    _lockstep: Lockstep
    _couplings: dict[Objective, Coupling]  # of the losses for which a window has shown it

    def is_coupled(self, objective: Objective) -> bool:
        return self._couplings.get(objective) != Coupling.NONE

    def begin(self, objective: Objective, precision: str, loss_scale: float, accumulation: int, uneven: bool) -> None:
        super().begin(objective, precision, loss_scale, accumulation, uneven)
        self._lockstep.begin(self._couplings.get(objective), uneven)

    def _table(self, own_gradient: torch.Tensor, flags: Flags, more: Sequence[float]) -> tuple[torch.Tensor, list[str]]:
        """A ballot for each rank, the terms, the ranks' times and `more` numbers. Others' are zeros, for a SUM."""
        on_device, on_host, names = self._local.measurements(own_gradient)
        row, terms_at = self.ranks.rank * WIDTH, self.ranks.size * WIDTH
        more = [*self.ranks.pace.arrive(), *more]
        numbers, lockstep = np.zeros(terms_at + MAX_TERMS + len(more), np.float32), self._lockstep
        numbers[row + ON_DEVICE : row + WIDTH] = [*on_host, *flags, lockstep.heard, lockstep.out_of_step]
        numbers[terms_at + MAX_TERMS :] = more
        table = torch.from_numpy(numbers).to(self.ranks.device, non_blocking=True)
        if names:
            on_device, terms = on_device[:ON_DEVICE], on_device[ON_DEVICE:]
            table[terms_at : terms_at + len(names)] = terms
        table[row : row + ON_DEVICE] = on_device
        return table, names

    def _read(self, numbers: list[float], names: list[str], reduced_norm: float) -> Vote:
        """`numbers` is the table, summed over the ranks."""
        terms_at = self.ranks.size * WIDTH
        self.ranks.pace.read(numbers, terms_at + MAX_TERMS)
        vote = self._count(numbers[:terms_at], reduced_norm, dict(zip(names, numbers[terms_at:])))
        vote.largest_gradient = math.sqrt(max(vote.column("own_gradient"))) * vote.correction / vote.loss_scale
        self._lockstep.end()
        objective = self._local.objective
        heard, known = max(vote.column("collectives")), self._couplings.get(objective)
        if heard or (known is None and any(ballot.share and not ballot.raised for ballot in vote.ballots)):
            self._couplings[objective] = Coupling(max(int(heard), known or 0))
        return vote

    def update(self, objective: Objective, apply: Callable[[], Update]) -> Update:
        update = apply()
        self.ranks.pace.enter(BETWEEN)
        return update

    def own_outcome(self, vote: Vote) -> Outcome:
        spreads = self.is_coupled(self._local.objective) or self._weights.sharded
        return replace(super().own_outcome(vote), onset=self._lockstep.onset() if spreads else None)

    @contextmanager
    def trials(self, objective: Objective, together: bool = False) -> Iterator[RunTrial]:
        with self._lockstep.trials(together and self.is_coupled(objective)):
            yield partial(checked_then_compiled, partial(self._run_trial, objective))

    def _run_trial(self, objective: Objective, trial: Trial) -> Outcome:
        with self._lockstep.trial(trial.alone):
            return super()._run_trial(objective, trial)

    @contextmanager
    def own_forwards(self) -> Iterator[OwnForward]:
        with self._lockstep.trials(together=True):
            yield self._own_forward

    def _own_forward(self, together: bool) -> AbstractContextManager[None]:
        return self._lockstep.forward(together)
