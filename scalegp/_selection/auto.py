"""`backend="auto"`: the exact GP while it is quick, and then Vecchia or inducing points."""

from scalegp._data.pools import POOLED_SHARE
from scalegp._numerics.grid import label_rows
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import thresholds
from scalegp._selection.contest import contest
from scalegp._selection.exact_beyond import exact_after
from scalegp._selection.fitting import Fit, because, fit_backend, fit_pooled
from scalegp._selection.pooling import choose_pools, streamed_pools
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._problem import Problem
from scalegp.kernels._inspection import holds_network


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
