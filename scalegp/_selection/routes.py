"""Which way a fit takes: Gaussian algebra, SVGP's minibatches, or expectation propagation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._data.target import TargetTransform
from scalegp._selection import thresholds
from scalegp._selection.auto import fit_automatically
from scalegp._selection.fitting import Fit, because, fit_backend, require_able
from scalegp._selection.pooling import has_room
from scalegp._selection.propagation import fit_by_propagation
from scalegp._selection.structure import with_structure
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._problem import SAMPLE_ROWS, Problem
from scalegp.backends._vecchia.backend import require_room
from scalegp.kernels._inspection import holds_network
from scalegp.likelihoods._base import Outcomes

# A count of 100 fixes its log rate to a tenth, which is finer than inducing points follow a field.
_SHARP_VARIANCE = 0.01


def _zeros_censored(rows: Batch) -> Batch:
    return rows._replace(censored=-(rows.y == 0).to(rows.y))


class Targets(NamedTuple):
    """A problem's rows in the user's units, and any marks (n,) of those that are censored."""

    rows: Rows
    censored: np.ndarray | None = None

    def marked(self) -> Rows:
        """The rows, each with its mark."""
        if self.censored is None:
            return self.rows
        if isinstance(self.rows, ArrayRows):
            return replace(self.rows, censored=self.censored)
        # A stream has marks only from the zeros under a power, and may come in any order.
        return self.rows.mapped(_zeros_censored)

    def outcomes(self) -> Outcomes:
        return Outcomes.of(self.marked().load())

    def sample(self, size: int, seed: int) -> Outcomes:
        return Outcomes.of(self.marked().sample(size, seed))


def _is_sharp(problem: Problem, targets: Targets) -> bool:
    """Whether most rows all but fix their latent values, with no spread to learn.

    Nothing then absorbs what the inducing points miss, and SVGP's error bars are too narrow.
    """
    likelihood, target = problem.likelihood, problem.scaling.target
    if likelihood._has_noise or likelihood._parameters:
        return False
    sample = targets.sample(thresholds.PILOT_ROWS, problem.seed)
    _, variances = likelihood._pseudo_observations(sample, target)
    return bool(np.median(variances) < _SHARP_VARIANCE * target.variance_unit)


def _suits_minibatches(problem: Problem, targets: Targets, backend: Backend | None) -> str | None:
    """Why SVGP's own solver should take rows that are not Gaussian, or None if not."""
    if backend is not None and not backend._variational:
        return None
    if problem.rows.remote or not has_room(problem):
        return "the rows cannot be held in memory"
    if holds_network(problem.kernel):
        return "the kernel holds a network"
    if backend is not None:
        return None if _is_sharp(problem, targets) else "it was asked for"
    # For a gamma on 2,500 rows of kin40k, EP has a CRPS 7% lower, in a fifth of the time.
    likelihood = problem.likelihood
    has_exposure = likelihood._takes_exposure and targets.rows.reservoir.noise_var is not None
    if not likelihood._prefers_minibatches or has_exposure or targets.censored is not None:
        return None
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    is_small = problem.rows.count <= thresholds.EXACT_SWEEPS_UP_TO
    if is_map or is_small or _is_sharp(problem, targets):
        return None
    return "so many rows in so many columns have no near neighbours"


def for_minibatches(problem: Problem, targets: Targets) -> Problem:
    """The problem as SVGP's own solver takes it; see `VariationalModel`."""
    given, sample = problem.likelihood, targets.sample(SAMPLE_ROWS, problem.seed)
    free = given._free_parameters(problem.optimize)
    typical_y = float(np.abs(sample.y).mean()) or 1.0
    observations = VariationalModel(given._started(sample), problem.scaling.target, free, typical_y)
    of_inputs = replace(problem.scaling, target=TargetTransform())
    return replace(problem, rows=targets.marked().mapped(of_inputs), observations=observations)


def _propagate(problem: Problem, targets: Targets, backend: Backend | None) -> Fit:
    require_room(problem)
    if backend is not None:
        problem = replace(problem, keeps_rows=backend._keeps_rows)
        return fit_by_propagation(problem, targets.outcomes(), backend)
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    most = thresholds.EXACT_SWEEPS_UP_TO if is_map else thresholds.EXACT_UP_TO
    if problem.rows.count <= most:
        return because(_propagate(problem, targets, Exact()), f"there are at most {most:,} rows")
    if is_map:
        return because(_propagate(problem, targets, Vecchia()), "near rows tell most on a map")
    return because(_propagate(problem, targets, SVGP()), "the rows have no near neighbours")


def fit_problem(problem: Problem, targets: Targets, backend: Backend | None) -> Fit:
    """Fit with these settings, or with None as "auto" does."""
    if backend is not None:
        problem = backend._with_own_kernel(problem)
    is_gaussian = problem.likelihood._conjugate and targets.censored is None
    reason = None if is_gaussian else _suits_minibatches(problem, targets, backend)
    if reason is not None:
        problem = for_minibatches(problem, targets)
    elif not is_gaussian:
        return _propagate(problem, targets, backend)
    if backend is not None and isinstance(problem.kernel, str):
        require_able(backend, replace(problem, kernel=None))
    if isinstance(problem.kernel, str):
        may_keep_rows = reason is None and not problem.rows.remote and has_room(problem)
        problem = replace(problem, keeps_rows=backend._keeps_rows if backend else may_keep_rows)
    problem, choices = with_structure(problem)
    if backend is not None:
        fit = fit_backend(problem, backend)
    elif reason is not None:
        fit = because(fit_backend(problem, SVGP()), reason)
    else:
        fit = fit_automatically(problem)
    return replace(fit, choices=fit.choices + choices, likelihood=problem.observations.describe())
