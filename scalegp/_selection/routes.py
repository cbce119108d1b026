"""Which way a fit takes: Gaussian algebra, SVGP's minibatches, or expectation propagation."""

from dataclasses import replace
from typing import NamedTuple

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
from scalegp.backends._problem import Problem
from scalegp.backends._vecchia.backend import require_room
from scalegp.kernels._inspection import holds_network
from scalegp.likelihoods._tilted import Outcomes


class Targets(NamedTuple):
    """A problem's rows in the user's units, and any marks (n,) of those that are censored."""

    rows: Rows
    censored: np.ndarray | None = None

    def outcomes(self) -> Outcomes:
        rows = self.rows.load()
        censored = np.zeros(len(rows.y)) if self.censored is None else self.censored
        return Outcomes(rows.y.numpy(), rows.noise_var.numpy(), censored)


def _suits_minibatches(problem: Problem, targets: Targets, backend: Backend | None) -> str | None:
    """Why SVGP's own solver should take a likelihood that is not Gaussian, or None if not."""
    likelihood = problem.likelihood
    has_exposure = likelihood._takes_exposure and targets.rows.reservoir.noise_var is not None
    is_able = likelihood._variational and (backend is None or backend._variational)
    if not is_able or has_exposure or targets.censored is not None:
        return None
    if problem.rows.remote or not has_room(problem):
        return "the rows cannot be held in memory"
    if holds_network(problem.kernel):
        return "the kernel holds a network"
    if likelihood._is_sharp(targets.rows.sample(thresholds.PILOT_ROWS, problem.seed).y):
        return None
    if backend is not None:
        return "it was asked for"
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    if problem.rows.count > thresholds.EXACT_SWEEPS_UP_TO and not is_map:
        return "so many rows in so many columns have no near neighbours"
    return None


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
    if not is_gaussian and reason is None:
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
    return replace(fit, choices=fit.choices + choices)
