"""Vecchia against inducing points, on rows that neither has seen. The cheap tries come first."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegp._data.cell_sums import CellSums
from scalegp._data.pools import Pools
from scalegp._data.rows import ArrayRows, Batch
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._selection import thresholds
from scalegp._selection.fitting import Fit, because, fit_backend
from scalegp.backends import SVGP
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pooled import Pooled
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._vecchia.posterior import VecchiaPosterior


def _held(problem: Problem, kernel: Any) -> Problem:
    return replace(problem, kernel=kernel, optimize=False, n_restarts=0)


class _Split:
    """The last rows of Vecchia's random order, which it can predict without a refit.

    If it has pooled the rows, these are whole pools.
    """

    def __init__(self, pooled: Pooled) -> None:
        vecchia = pooled.posterior
        assert isinstance(vecchia, VecchiaPosterior)
        self._pools = pooled.pools
        self._vecchia = vecchia
        self.n_held_out = min(thresholds.CONTEST_HELD_OUT, vecchia.count // 5)
        self.n_kept = vecchia.count - self.n_held_out
        self._slots = np.flatnonzero(vecchia.rows.tree.ranks >= self.n_kept)

    def _posed(self, problem: Problem, rows: Batch) -> Problem:
        """Inducing points know nothing of pools, so the noise of a mean becomes a known one."""
        if rows.noise_share is not None:
            rows = Batch(rows.X, rows.y, noise_var=self._vecchia.prior.noise_of(rows))
            problem = replace(problem, noise=0.0)
        return replace(problem, rows=ArrayRows.of(rows))

    def _first(self, count: int) -> Batch:
        rows = self._vecchia.rows
        return rows.data.take(np.flatnonzero(rows.tree.ranks < count))

    def for_trial(self, problem: Problem) -> Problem:
        """A few of the kept rows, with Vecchia's kernel held."""
        few = self._posed(problem, self._first(min(self.n_kept, thresholds.TRIAL_ROWS)))
        return _held(few, self._vecchia.prior.kernel).changed(progress=Progress())

    def _rows(self, are_kept: bool) -> ArrayRows:
        """The original rows on one side."""
        rows, data = self._vecchia.rows, self._vecchia.rows.data
        is_kept = rows.tree.ranks < self.n_kept
        if isinstance(self._pools, Pools):
            data = self._pools.rows
            is_kept = is_kept[rows.in_given_order()][self._pools.labels]
        return ArrayRows.of(data.take(np.flatnonzero(is_kept == are_kept)))

    def for_training(self, problem: Problem) -> Problem:
        if isinstance(self._pools, CellSums):
            return self._posed(problem, self._first(self.n_kept))
        return problem.changed(rows=self._rows(are_kept=True))

    def on_all_rows(self, problem: Problem, trained: Fit) -> Fit:
        """The rival, given the held-out rows too."""
        if not isinstance(self._pools, CellSums):
            return replace(
                trained,
                pseudo=PseudoObservations.of(
                    Pooled(trained.posterior.update(self._rows(are_kept=False)))
                ),
            )
        held = _held(problem, trained.posterior.prior.kernel).within("winner")
        return replace(fit_backend(held, trained.backend), choices=trained.choices)

    @torch.no_grad()
    def error_ratio(self, rival: Posterior, at_most: int) -> float:
        """The rival's mean absolute error over Vecchia's, on about `at_most` held-out rows."""
        slots = self._slots[:: max(self.n_held_out // at_most, 1)]
        rows = self._vecchia.rows.data.take(slots)
        # Rows of known large noise say little about either.
        weights = (self._vecchia.prior.noise_of(rows) + 1e-12).rsqrt()

        def error(mean: Tensor) -> float:
            return float((weights * (rows.y - mean).abs()).sum()) + 1e-100

        parts = spans(len(slots), chunk_rows(rival.width))
        rival_mean = torch.cat([rival.mean(rows.X[part]) for part in parts])
        return error(rival_mean) / error(self._vecchia.from_earlier(slots, self.n_kept))


def _misses_nothing(posterior: Posterior) -> bool:
    """Whether the variance that its points miss is small beside what the noise leaves in doubt."""
    assert isinstance(posterior, WeightPosterior)
    return float(posterior.sums.residual_variance) < thresholds.MISSED_A_POINT * posterior.width


def contest(problem: Problem, vecchia: Fit) -> Fit:
    """Try untrained points, then train a few, and train them all only if either comes close."""
    split = _Split(*vecchia.pseudo.functions)
    untrained = fit_backend(split.for_trial(problem).within("trial"), SVGP())
    untrained_ratio = split.error_ratio(untrained.posterior, thresholds.TRIAL_HELD_OUT)
    if untrained_ratio > thresholds.WITHIN_REACH:
        reason = f"a pilot with inducing points had {untrained_ratio:.2f} times its error"
        return because(vecchia, reason)

    kept = split.for_training(problem)
    few = SVGP(n_inducing=thresholds.FEW_POINTS, max_iter=thresholds.FEW_POINTS_STEPS)
    rival = fit_backend(kept.within("few points"), few)
    rival = replace(rival, backend=rival.backend._changed(max_iter=SVGP().max_iter))
    ratio = split.error_ratio(rival.posterior, split.n_held_out)
    is_final = rival.trace.converged and _misses_nothing(rival.posterior)
    if not is_final and min(ratio, untrained_ratio) < thresholds.WORTH_TRAINING:
        rival = fit_backend(kept.within("rival"), SVGP())
        ratio = split.error_ratio(rival.posterior, split.n_held_out)
    where = f"on {split.n_held_out:,} held-out training rows"
    if ratio > 1:
        return because(vecchia, f"inducing points had {ratio:.3f} times its error {where}")
    winner = split.on_all_rows(problem, rival)
    return because(winner, f"it had {ratio:.3f} times Vecchia's error {where}")
