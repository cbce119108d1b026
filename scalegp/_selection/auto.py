"""`backend="auto"`: the exact GP while it is quick, and then Vecchia or inducing points."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import ArrayRows
from scalegp._runtime.memory import TooLargeError, chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._selection import thresholds
from scalegp._selection.fitting import Fit, fit_backend
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels._inspection import holds_network


def _because(fit: Fit, reason: str) -> Fit:
    return replace(fit, choices=[f"Backend {fit.backend.name}, as {reason}.", *fit.choices])


def fit_automatically(problem: Problem) -> Fit:
    if not problem.likelihood._conjugate:
        return _because(fit_backend(problem, SVGP()), "the likelihood is not Gaussian")
    if holds_network(problem.kernel):
        return _because(fit_backend(problem, SVGP()), "the kernel holds a network")
    if problem.rows.count <= thresholds.EXACT_UP_TO:
        reason = f"there are at most {thresholds.EXACT_UP_TO:,} rows"
        return _because(fit_backend(problem, Exact()), reason)
    if problem.rows.remote:
        return _because(fit_backend(problem, SVGP()), "the rows should stay on the cluster")
    vecchia = _fit_vecchia_if_room(problem)
    if vecchia is None:
        return _because(fit_backend(problem, SVGP()), "the rows are too many to hold in memory")
    if problem.noise == 0 and not problem.sample.noise_var.any():
        return _because(vecchia, "inducing points cannot interpolate")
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
    """The last rows of Vecchia's random order, which it can predict without a refit."""

    def __init__(self, vecchia: VecchiaPosterior) -> None:
        self._vecchia = vecchia
        self.n_held_out = min(thresholds.CONTEST_HELD_OUT, vecchia.count // 5)
        self.n_kept = vecchia.count - self.n_held_out
        self._slots = np.flatnonzero(vecchia.rows.tree.ranks >= self.n_kept)
        self.held_out = vecchia.rows.data.take(self._slots)

    def first_rows(self, count: int) -> ArrayRows:
        rows = self._vecchia.rows
        return ArrayRows.of(rows.data.take(np.flatnonzero(rows.tree.ranks < count)))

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
    assert isinstance(vecchia.posterior, VecchiaPosterior)
    split = _Split(vecchia.posterior)
    trial = replace(
        problem,
        rows=split.first_rows(min(split.n_kept, thresholds.TRIAL_ROWS)),
        kernel=vecchia.posterior.prior.kernel,
        optimize=False,
        progress=Progress(),
    )
    untrained = fit_backend(trial.within("trial"), SVGP())
    ratio = split.error_ratio(untrained.posterior, thresholds.TRIAL_HELD_OUT)
    if ratio > thresholds.WITHIN_REACH:
        return _because(vecchia, f"a pilot with inducing points had {ratio:.2f} times its error")

    without_held_out = problem.changed(rows=split.first_rows(split.n_kept))
    trained = fit_backend(without_held_out.within("rival"), SVGP())
    ratio = split.error_ratio(trained.posterior, split.n_held_out)
    where = f"on {split.n_held_out:,} held-out training rows"
    if ratio > 1:
        return _because(vecchia, f"inducing points had {ratio:.3f} times its error {where}")
    on_all_rows = replace(trained, posterior=trained.posterior.update(ArrayRows.of(split.held_out)))
    return _because(on_all_rows, f"it had {ratio:.3f} times Vecchia's error {where}")
