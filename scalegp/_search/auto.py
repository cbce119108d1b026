"""`backend="auto"`: the exact GP while it is quick, and then Vecchia or inducing points."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import label_rows
from scalegp._runtime.memory import TooLargeError, chunk_rows, spans
from scalegp._runtime.progress import Progress
from scalegp._search import thresholds
from scalegp._search.default_kernel import smoothest_if_clear
from scalegp._search.fitting import Fit, because, condition, fit_backend, fit_pooled
from scalegp._search.pooling import choose_pools, on_pools, streamed_pools
from scalegp._table.pools import POOLED_SHARE, CellSums, Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._base import Learned, Posterior
from scalegp.backends._exact import ExactEvidence, require_dense
from scalegp.backends._lowrank.posterior import WeightPosterior
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels._inspection import holds_network, restarted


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
        return few.holding(self._vecchia.prior.kernel).changed(progress=Progress())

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


def _wanted_most(vecchia: Fit) -> bool:
    """Whether more neighbours were still helping when there were no more to be had."""
    return vecchia.posterior.settings()["n_predict_neighbors"] == thresholds.NEIGHBOUR_COUNTS[-1]


def _is_sum(vecchia: Fit) -> bool:
    """Its terms then have to share the neighbours."""
    return len(vecchia.posterior.prior.covariance.terms() or []) > 1


def _has_room_for_exact(problem: Problem) -> bool:
    """Once a fit has gone without room, it resumes that way even if there is room by then."""
    no_room = problem.checkpoint.entry("no room for the exact GP")
    if no_room.saved:
        return False
    try:
        require_dense(problem.rows.count, problem.scaling.device, copies=4)
    except TooLargeError:
        no_room.keep(True)
        return False
    return True


def _learn_on_subset(start: Prior, problem: Problem) -> tuple[Learned, list[str]]:
    """From Vecchia's optimum, which is less sure than the exact one where neighbours fall short."""
    subset = replace(
        problem,
        rows=ArrayRows.of(problem.rows.sample(thresholds.SUBSET_ROWS, problem.seed)),
        warm_noise=float(start.noise.in_user_units()),
    )
    with problem.progress.stage("Learning hyperparameters") as tick:
        learner = Exact()._learner(subset, tick)
        smoothest = smoothest_if_clear(start, learner) if problem.chooses_kernel else None
        as_it_stands = learner.bind(restarted(problem.kernel, problem.kernel, start.kernel))
        prior, choices = smoothest or (as_it_stands, [])
        return learner.learn(prior), choices


def _objective(prior: Prior, problem: Problem) -> float:
    value = ExactEvidence(prior, problem.data).value()
    if problem.pools is not None:
        value += problem.pools.log_scatter(float(prior.noise().detach()))[0]
    return value


def exact_after(vecchia: Fit, problem: Problem) -> Fit | None:
    """The exact GP, if the rows are few enough for it and Vecchia falls short."""
    n_rows = vecchia.posterior.count
    # On a map, the most neighbours screen off nearly all the other rows.
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    falls_short = (_wanted_most(vecchia) and not is_map) or _is_sum(vecchia)
    if n_rows > thresholds.EXACT_GIVEN_UP_TO or not falls_short:
        return None
    problem = on_pools(problem, choose_pools(problem, Exact())).within("exact")
    if problem.rows.count > thresholds.EXACT_GIVEN_UP_TO or not _has_room_for_exact(problem):
        return None

    learned = Learned(vecchia.posterior.prior, Exact(), vecchia.trace)
    bounds = vecchia.bounds
    choices = list(vecchia.choices)
    if problem.optimize and not _is_sum(vecchia):
        on_subset, more_choices = _learn_on_subset(learned.prior, problem)
        if _objective(on_subset.prior, problem) > _objective(learned.prior, problem):
            learned, bounds = on_subset, on_subset.prior.bounds_reached()
            choices += more_choices
            choices.append(f"Hyperparameters from the evidence of {thresholds.SUBSET_ROWS:,} rows.")
        else:
            choices.append("Hyperparameters from Vecchia's likelihood.")
    pseudo, conditioning = condition(problem, learned)
    # The history is Vecchia's, as only that is on the scale of all the rows.
    trace = replace(learned.trace, history=vecchia.trace.history)
    return Fit(pseudo, learned.backend, trace, choices, conditioning, vecchia.warnings, bounds)


def _has_few_distinct_rows(problem: Problem) -> bool:
    """Whether the exact GP is quick once equal rows are pooled."""
    if problem.rows.count <= thresholds.EXACT_UP_TO:
        return True
    # If so, a sample is sure to show many repeats, unless there are hardly more rows than that.
    n_distinct = label_rows(problem.sample.X.cpu().numpy()).max() + 1
    if problem.rows.remote or n_distinct > (1 - POOLED_SHARE) * len(problem.sample.y):
        return False
    pools = choose_pools(problem, Exact())
    return pools is not None and pools.count <= thresholds.EXACT_UP_TO


def fit_automatically(problem: Problem) -> Fit:
    if holds_network(problem.kernel):
        return because(fit_backend(problem, SVGP()), "the kernel holds a network")
    if _has_few_distinct_rows(problem):
        reason = f"there are at most {thresholds.EXACT_UP_TO:,} distinct rows"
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
    exact = exact_after(vecchia, problem) if vecchia.pseudo.keeps_rows else None
    if exact is not None:
        return because(exact, "the rows fit it, and Vecchia would want more neighbours")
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
