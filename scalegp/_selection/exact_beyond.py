"""The exact GP on more rows than it can learn from: it learns on some, and conditions on all."""

from dataclasses import replace

from scalegp._data.rows import ArrayRows
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import thresholds
from scalegp._selection.fitting import Fit, condition
from scalegp._selection.kernel_by_evidence import smoothest_if_clear
from scalegp._selection.pooling import choose_pools, on_pools
from scalegp.backends import Exact
from scalegp.backends._base import Learned
from scalegp.backends._exact.posterior import ExactEvidence, require_dense
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.kernels._inspection import restarted


def _wanted_most(vecchia: Fit) -> bool:
    """Whether more neighbours were still helping when there were no more to be had."""
    return vecchia.posterior.settings()["n_predict_neighbors"] == thresholds.NEIGHBOUR_COUNTS[-1]


def _is_sum(vecchia: Fit) -> bool:
    """Its terms then have to share the neighbours."""
    return len(vecchia.posterior.prior.covariance.terms() or []) > 1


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
    if problem.rows.count > thresholds.EXACT_GIVEN_UP_TO or not _has_room(problem):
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
