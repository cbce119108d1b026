"""The exact GP on more rows than it can learn from: it learns on some, and conditions on all."""

from dataclasses import replace

from scalegp._data.rows import ArrayRows
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import thresholds
from scalegp._selection.fitting import Fit, condition
from scalegp._selection.pooling import choose_pools, on_pools
from scalegp.backends import Exact
from scalegp.backends._base import Learned
from scalegp.backends._exact.posterior import dense_evidence, require_dense
from scalegp.backends._pooling.posterior import without_pools
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels._restart import restarted


def _falls_short(vecchia: Fit) -> bool:
    """Whether more neighbours were still helping when there were no more to be had."""
    posterior = without_pools(vecchia.posterior)
    assert isinstance(posterior, VecchiaPosterior)
    wanted_most = posterior.counts.prediction == thresholds.NEIGHBOUR_COUNTS[-1]
    return wanted_most or posterior.rows.is_shared


def _has_room(problem: Problem) -> bool:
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


def _learn_on_subset(start: Prior, problem: Problem) -> Learned:
    """From Vecchia's optimum, which is less sure than the exact one where neighbours fall short."""
    subset = replace(
        problem,
        rows=ArrayRows.of(problem.rows.sample(thresholds.SUBSET_ROWS, problem.seed)),
        kernel=restarted(problem.kernel, problem.kernel, start.kernel),
        warm_noise=float(start.noise.in_user_units()),
    )
    with problem.progress.stage("Learning hyperparameters") as tick:
        learner = Exact()._learner(subset, tick)
        return learner.learn(learner.bind(subset.kernel))


def _objective(prior: Prior, problem: Problem) -> float:
    value = dense_evidence(prior, problem.data)
    if problem.pools is not None:
        value += problem.pools.log_scatter(float(prior.noise().detach()))[0]
    return value


def exact_after(vecchia: Fit, problem: Problem) -> Fit | None:
    """The exact GP, if the rows are few enough for it and Vecchia falls short."""
    n_rows = without_pools(vecchia.posterior).count
    if n_rows > thresholds.EXACT_GIVEN_UP_TO or not _falls_short(vecchia):
        return None
    problem = on_pools(problem, choose_pools(problem, Exact())).within("exact")
    if problem.rows.count > thresholds.EXACT_GIVEN_UP_TO or not _has_room(problem):
        return None

    learned = Learned(vecchia.posterior.prior, Exact(), vecchia.trace)
    bounds = vecchia.bounds
    choices = list(vecchia.choices)
    if problem.optimize:
        on_subset = _learn_on_subset(learned.prior, problem)
        if _objective(on_subset.prior, problem) > _objective(learned.prior, problem):
            learned, bounds = on_subset, on_subset.prior.bounds_reached()
            choices.append(f"Hyperparameters from the evidence of {thresholds.SUBSET_ROWS:,} rows.")
        else:
            choices.append("Hyperparameters from Vecchia's likelihood.")
    posterior, conditioning = condition(problem, learned)
    # The history is Vecchia's, as only that is on the scale of all the rows.
    trace = replace(learned.trace, history=vecchia.trace.history)
    return Fit(posterior, learned.backend, trace, choices, conditioning, vecchia.warnings, bounds)
