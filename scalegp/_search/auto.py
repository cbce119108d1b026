"""`backend="auto"`: the filter for a series; else the dense GP while it is quick; then Vecchia.

If the most neighbours are not enough, the exact GP is conditioned at Vecchia's hyperparameters
if that is affordable and repays its work. Otherwise inducing points are tried on held-out rows.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import label_rows
from scalegp._runtime.memory import TooLargeError, chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._search.fitting import Fit, because, condition, fit_backend, fit_pooled, suits_filter
from scalegp._search.loop import SHAPE_MOVES, search
from scalegp._search.neighbour_counts import COUNTS, last_gain
from scalegp._search.pooling import EXACT_GIVEN_UP_TO, choose_pools, on_pools, streamed_pools
from scalegp._table.pools import POOLED_SHARE, CellSums, Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import SVGP, Exact, StateSpace, Vecchia
from scalegp.backends._base import Learned, Posterior
from scalegp.backends._exact import require_dense
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels import Oscillator, Periodic
from scalegp.kernels._inspection import holds_network, summands

# A whole exact fit takes 5 s on 2,000 rows, and the time grows as the cube.
EXACT_UP_TO = 3000
# This many held-out rows measure a ratio of two mean errors to about 1%.
_HELD_OUT = 10_000
# Inducing points are first tried untrained, on this many rows. They are trained only if their error
# is then within this many times Vecchia's.
_TRIAL_ROWS = 30_000
_WITHIN_REACH = 1.05
# In nats a row. Points that miss less of the kernel than this have nothing to gain by training.
_WORTH_TRAINING = 0.01
WANTS_MORE = "the rows fit it, and Vecchia would want more neighbours"
ONE_OF_TIME = "the kernel is one of a time alone"


class _Split:
    """The last rows of Vecchia's random order, which it can predict without a refit.

    If it has pooled the rows, these are whole pools.
    """

    def __init__(self, pooled: Pooled) -> None:
        vecchia = pooled.posterior
        assert isinstance(vecchia, VecchiaPosterior)
        self._pools = pooled.pools
        self._vecchia = vecchia
        self.n_held_out = min(_HELD_OUT, vecchia.count // 5)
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

    def holding(self, problem: Problem) -> Problem:
        """With Vecchia's kernel and noise."""
        prior = self._vecchia.prior
        noise = float(prior.noise.in_user_units()) if problem.noise is None else problem.noise
        return problem.holding(prior.kernel, noise=noise)

    def for_trial(self, problem: Problem) -> Problem:
        """A few of the kept rows."""
        few = self._posed(problem, self._first(min(self.n_kept, _TRIAL_ROWS)))
        return self.holding(few).changed(progress=Progress())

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
            whole = Pooled(trained.posterior.update(self._rows(are_kept=False)))
            return replace(trained, pseudo=PseudoObservations.of(whole))
        held = problem.holding(trained.posterior.prior.kernel).within("winner")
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


def contest(problem: Problem, vecchia: Fit) -> Fit:
    split = _Split(*vecchia.pseudo.functions)
    untrained = fit_backend(split.for_trial(problem).within("trial"), SVGP())
    ratio = split.error_ratio(untrained.posterior, _HELD_OUT // 5)
    if ratio > _WITHIN_REACH:
        return because(vecchia, f"a pilot with inducing points had {ratio:.2f} times its error")
    kept = split.for_training(problem).within("rival")
    assert isinstance(untrained.posterior, WeightPosterior)
    if untrained.posterior.missed_nats < _WORTH_TRAINING:
        rival = fit_backend(split.holding(kept), SVGP())
        rival = replace(rival, trace=vecchia.trace, bounds=vecchia.bounds)
    elif problem.is_chosen:
        # The search chose for neighbours, and a basis may want a smoother kernel.
        model = search(replace(kept, warm_noise=None), SHAPE_MOVES, backend=SVGP()).model
        assert model is not None
        rival = fit_backend(model.posed(kept), SVGP())
        rival.choices.append("For inducing points, one Matérn kernel replaces the search's choice.")
    else:
        rival = fit_backend(kept, SVGP())
    ratio = split.error_ratio(rival.posterior, split.n_held_out)
    where = f"on {split.n_held_out:,} held-out training rows"
    if ratio > 1:
        return because(vecchia, f"inducing points had {ratio:.3f} times its error {where}")
    winner = split.on_all_rows(problem, rival)
    return because(winner, f"it had {ratio:.3f} times Vecchia's error {where}")


def fits_exact(problem: Problem, n_rows: int) -> bool:
    """Once a fit has gone without room, it resumes that way even if there is room by then."""
    no_room = problem.checkpoint.entry("no room for the exact GP")
    if n_rows > EXACT_GIVEN_UP_TO or no_room.saved:
        return False
    try:
        require_dense(n_rows, problem.scaling.device, copies=4)
    except TooLargeError:
        no_room.keep(True)
        return False
    return True


def _exact_after(vecchia: Fit, problem: Problem, has_season: bool) -> Fit | None:
    """The exact GP at Vecchia's hyperparameters, if the rows are few enough and it is worth it."""
    if vecchia.posterior.count > EXACT_GIVEN_UP_TO or not vecchia.pseudo.keeps_rows:
        return None
    # On a map, the most neighbours screen off nearly all the other rows.
    if not has_season and (problem.is_map or not _repays_exact(vecchia.posterior)):
        return None
    problem = on_pools(problem, choose_pools(problem, Exact())).within("exact")
    if not fits_exact(problem, problem.rows.count):
        return None
    pseudo, conditioning = condition(problem, Learned(vecchia.posterior.prior, Exact()))
    return replace(vecchia, pseudo=pseudo, backend=Exact(), conditioning=conditioning)


def _repays_exact(vecchia: Posterior) -> bool:
    """Each doubling of the work must gain its share. The last neighbours show what is left."""
    assert isinstance(vecchia, VecchiaPosterior)
    n_doublings = 3 * math.log2(vecchia.count / EXACT_UP_TO)
    return last_gain(vecchia) > n_doublings


def _has_few_distinct_rows(problem: Problem) -> bool:
    """Whether the exact GP is quick once equal rows are pooled."""
    if problem.rows.count <= EXACT_UP_TO:
        return True
    # If so, a sample is sure to show many repeats, unless there are hardly more rows than that.
    n_distinct = label_rows(problem.sample.X.cpu().numpy()).max() + 1
    if problem.rows.remote or n_distinct > (1 - POOLED_SHARE) * len(problem.sample.y):
        return False
    pools = choose_pools(problem, Exact())
    return pools is not None and pools.count <= EXACT_UP_TO


def fit_automatically(problem: Problem) -> Fit:
    if holds_network(problem.kernel):
        return because(fit_backend(problem, SVGP()), "the kernel holds a network")
    if suits_filter(problem):
        return because(fit_backend(problem, StateSpace()), ONE_OF_TIME)
    if _has_few_distinct_rows(problem):
        reason = f"there are at most {EXACT_UP_TO:,} distinct rows"
        return because(fit_backend(problem, Exact()), reason)
    vecchia = _fit_vecchia_if_room(problem)
    if vecchia is None:
        limit = (
            "should stay on the cluster"
            if problem.rows.remote
            else "are too many to hold in memory"
        )
        reason = f"the rows {limit}, and pooling cannot shrink them enough"
        return because(fit_backend(problem, SVGP()), reason)
    # A season is there to forecast, which takes the neighbours of a gap.
    has_season = any(isinstance(term, Oscillator | Periodic) for term in summands(problem.kernel))
    settings = vecchia.posterior.settings()
    wanted = settings["n_gap_neighbors" if has_season else "n_predict_neighbors"]
    if wanted < COUNTS[-1]:
        return because(vecchia, "more neighbours would hardly move its predictions")
    if exact := _exact_after(vecchia, problem, has_season):
        return because(exact, WANTS_MORE)
    if problem.noise == 0 and not problem.sample.noise_var.any():
        return because(vecchia, "inducing points cannot interpolate")
    return contest(problem, vecchia)


def _fit_vecchia_if_room(problem: Problem) -> Fit | None:
    """Once a fit has gone without room, it resumes that way even if there is room by then."""
    no_room = problem.checkpoint.entry("no room for Vecchia")
    if no_room.saved:
        return None
    problem = problem.within("vecchia")
    try:
        if not problem.rows.remote:
            return fit_backend(problem, Vecchia())
        cells = streamed_pools(problem, "auto")
        return None if cells is None else fit_pooled(problem, Vecchia(), cells)
    except TooLargeError:
        no_room.keep(True)
        return None
