"""Which way a fit takes: Gaussian algebra, SVGP's minibatches, or expectation propagation."""

from dataclasses import replace

import numpy as np

from scalegp._data.rows import Rows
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


def _is_sharp(problem: Problem, raw: Rows) -> bool:
    """Whether most rows all but fix their latent values, with no spread to learn.

    Nothing then absorbs what the inducing points miss, and SVGP's error bars are too narrow.
    """
    likelihood, target = problem.likelihood, problem.scaling.target
    if likelihood._has_noise or likelihood._parameters:
        return False
    sample = Outcomes.of(raw.sample(thresholds.PILOT_ROWS, problem.seed))
    _, variances = likelihood._pseudo_observations(sample, target)
    return bool(np.median(variances) < _SHARP_VARIANCE * target.variance_unit)


def _suits_minibatches(problem: Problem, raw: Rows, backend: Backend | None) -> str | None:
    """Why SVGP's own solver should take rows that are not Gaussian, or None if not."""
    if backend is not None and not backend._variational:
        return None
    if problem.rows.remote or not has_room(problem):
        return "the rows cannot be held in memory"
    if holds_network(problem.kernel):
        return "the kernel holds a network"
    if backend is not None:
        return None if _is_sharp(problem, raw) else "it was asked for"
    # For a gamma on 2,500 rows of kin40k, EP has a CRPS 7% lower, in a fifth of the time.
    has_exposure = raw.reservoir.exposure is not None
    if not problem.likelihood._prefers_minibatches or has_exposure or problem.is_censored:
        return None
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    is_small = problem.rows.count <= thresholds.EXACT_SWEEPS_UP_TO
    if is_map or is_small or _is_sharp(problem, raw):
        return None
    return "so many rows in so many columns have no near neighbours"


def for_minibatches(problem: Problem, raw: Rows) -> Problem:
    """The problem as SVGP's own solver takes it; see `VariationalModel`."""
    given, sample = problem.likelihood, Outcomes.of(raw.sample(SAMPLE_ROWS, problem.seed))
    free = given._free_parameters(problem.optimize)
    typical_y = float(np.abs(sample.y).mean()) or 1.0
    observations = VariationalModel(given._started(sample), problem.scaling.target, free, typical_y)
    return replace(problem, rows=raw.mapped(problem.scaling.of_inputs), observations=observations)


def _propagate(problem: Problem, raw: Rows, backend: Backend | None) -> Fit:
    require_room(problem)
    if backend is not None:
        problem = replace(problem, keeps_rows=backend._keeps_rows)
        return fit_by_propagation(problem, problem.scaling.of_inputs(raw.load()), backend)
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    most = thresholds.EXACT_SWEEPS_UP_TO if is_map else thresholds.EXACT_UP_TO
    if problem.rows.count <= most:
        return because(_propagate(problem, raw, Exact()), f"there are at most {most:,} rows")
    if is_map:
        return because(_propagate(problem, raw, Vecchia()), "near rows tell most on a map")
    return because(_propagate(problem, raw, SVGP()), "the rows have no near neighbours")


def fit_problem(problem: Problem, raw: Rows, backend: Backend | None) -> Fit:
    """Fit with these settings, or with None as "auto" does. `raw` are in the user's units."""
    if backend is not None:
        problem = backend._with_own_kernel(problem)
    is_gaussian = problem.likelihood._conjugate and not problem.is_censored
    reason = None if is_gaussian else _suits_minibatches(problem, raw, backend)
    if reason is not None:
        problem = for_minibatches(problem, raw)
    elif not is_gaussian:
        return _propagate(problem, raw, backend)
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
    return replace(fit, choices=fit.choices + choices)
