"""`backend="auto"`: the exact GP while it is quick, and then Vecchia or inducing points."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.grid import label_rows
from scalegp._runtime.memory import TooLargeError, chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._selection import thresholds
from scalegp._selection.exact_beyond import exact_after
from scalegp._selection.fitting import Fit, fit_backend
from scalegp._selection.pooling import choose_pools
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._pooling.posterior import PooledPosterior, without_pools
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels._inspection import holds_network


def because(fit: Fit, reason: str) -> Fit:
    return replace(fit, choices=[f"Backend {fit.backend.name}, as {reason}.", *fit.choices])


def _has_few_distinct_rows(problem: Problem) -> bool:
    """Whether the exact GP is quick once equal rows are pooled."""
    if problem.rows.count <= thresholds.EXACT_UP_TO:
        return True
    # If so, a sample is sure to show many repeats, unless there are hardly more rows than that.
    n_distinct = label_rows(problem.sample.X.cpu().numpy()).max() + 1
    if problem.rows.remote or n_distinct > (1 - thresholds.POOLED_SHARE) * len(problem.sample.y):
        return False
    pools = choose_pools(problem, Exact())
    return pools is not None and pools.count <= thresholds.EXACT_UP_TO


def fit_automatically(problem: Problem) -> Fit:
    if holds_network(problem.kernel):
        return because(fit_backend(problem, SVGP()), "the kernel holds a network")
    if _has_few_distinct_rows(problem):
        reason = f"there are at most {thresholds.EXACT_UP_TO:,} distinct rows"
        return because(fit_backend(problem, Exact()), reason)
    if problem.rows.remote:
        return because(fit_backend(problem, SVGP()), "the rows should stay on the cluster")
    vecchia = _fit_vecchia_if_room(problem)
    if vecchia is None:
        return because(fit_backend(problem, SVGP()), "the rows are too many to hold in memory")
    exact = exact_after(vecchia, problem)
    if exact is not None:
        return because(exact, "the rows fit it, and Vecchia would want more neighbours")
    if problem.noise == 0 and not problem.sample.noise_var.any():
        return because(vecchia, "inducing points cannot interpolate")
    return _contest(problem, vecchia)


def _fit_vecchia_if_room(problem: Problem) -> Fit | None:
    """Once a fit has gone without room, it resumes that way even if there is room by then."""
    no_room = problem.checkpoint.entry("no room for Vecchia")
    if no_room.saved:
        return None
    try:
        return fit_backend(problem.within("vecchia"), Vecchia())
    except TooLargeError:
        no_room.keep(True)
        return None


class _Split:
    """The last rows of Vecchia's random order, which it can predict without a refit.

    If it has pooled the rows, these are whole pools.
    """

    def __init__(self, posterior: Posterior) -> None:
        vecchia = without_pools(posterior)
        assert isinstance(vecchia, VecchiaPosterior)
        self._posterior = posterior
        self._vecchia = vecchia
        self.n_held_out = min(thresholds.CONTEST_HELD_OUT, vecchia.count // 5)
        self.n_kept = vecchia.count - self.n_held_out
        self._slots = np.flatnonzero(vecchia.rows.tree.ranks >= self.n_kept)

    def for_trial(self, problem: Problem) -> Problem:
        """A few of the kept rows, with Vecchia's kernel held."""
        rows, prior = self._vecchia.rows, self._vecchia.prior
        size = min(self.n_kept, thresholds.TRIAL_ROWS)
        some = rows.data.take(np.flatnonzero(rows.tree.ranks < size))
        if some.noise_share is not None:
            some = Batch(some.X, some.y, noise_var=prior.noise_of(some))
            problem = replace(problem, noise=0.0)
        return replace(
            problem,
            rows=ArrayRows.of(some),
            kernel=prior.kernel,
            optimize=False,
            n_restarts=0,
            progress=Progress(),
        )

    def kept_and_held_out(self) -> tuple[ArrayRows, ArrayRows]:
        """The original rows on each side."""
        rows, data = self._vecchia.rows, self._vecchia.rows.data
        is_kept = rows.tree.ranks < self.n_kept
        if isinstance(self._posterior, PooledPosterior):
            data = self._posterior.pools.rows
            is_kept = is_kept[rows.in_given_order()][self._posterior.pools.labels]
        kept, held_out = data.take(np.flatnonzero(is_kept)), data.take(np.flatnonzero(~is_kept))
        return ArrayRows.of(kept), ArrayRows.of(held_out)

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


def _contest(problem: Problem, vecchia: Fit) -> Fit:
    """Try untrained inducing points on a sample, and train them only if they come close."""
    split = _Split(vecchia.posterior)
    untrained = fit_backend(split.for_trial(problem).within("trial"), SVGP())
    ratio = split.error_ratio(untrained.posterior, thresholds.TRIAL_HELD_OUT)
    if ratio > thresholds.WITHIN_REACH:
        return because(vecchia, f"a pilot with inducing points had {ratio:.2f} times its error")

    kept, held_out = split.kept_and_held_out()
    trained = fit_backend(problem.changed(rows=kept).within("rival"), SVGP())
    ratio = split.error_ratio(trained.posterior, split.n_held_out)
    where = f"on {held_out.count:,} held-out training rows"
    if ratio > 1:
        return because(vecchia, f"inducing points had {ratio:.3f} times its error {where}")
    on_all_rows = replace(trained, posterior=trained.posterior.update(held_out))
    return because(on_all_rows, f"it had {ratio:.3f} times Vecchia's error {where}")
