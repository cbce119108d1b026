"""The course of a fit with any likelihood, or with censored rows, on any backend.

Learning alternates between sweeps of expectation propagation and steps on the Gaussian evidence of
the sites, which at the sweeps' fixed point has the gradient of the rows' own. Conditioning then
starts afresh with all held, so that the fitted numbers reproduce the model.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalegp._data.rows import ArrayRows, Batch
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._runtime.progress import Progress, Tick
from scalegp._selection import pooling, thresholds
from scalegp._selection.fitting import Fit, fit_backend, require_able, start
from scalegp._selection.kernel_by_evidence import with_a_lengthscale_a_column
from scalegp._selection.structure import with_structure
from scalegp.backends import Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._pooled import Pooled
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Propagation, Sites
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes

_FIRST_NOISE = 0.1
# In log hyperparameters. An outlier's site is vague and far off, and holds only near the present
# values: its evidence would go on rising with the variance long after the row's own has stopped.
_LONGEST_STEP_WITH_OUTLIERS = 0.4


@dataclass(frozen=True)
class _Numbers:
    """What learning found. `noise` is the model's, in the user's units."""

    kernel: Any
    noise: float
    likelihood: Likelihood
    choices: list[str]
    bounds: list[BoundReached]
    converged: bool

    @property
    def gaussian_noise(self) -> float:
        return self.noise if self.likelihood._conjugate else 0.0


def _for_sweeps(backend: Backend, n_rows: int) -> Backend:
    """Sweeps leave out every row again and again, and so take few neighbours."""
    if not isinstance(backend, Vecchia):
        return backend
    is_large = n_rows > thresholds.QUICK_SWEEPS_FROM
    count = max(thresholds.NEIGHBOUR_COUNTS[0 if is_large else 1], backend.n_neighbors)
    return backend._changed(n_predict_neighbors=count, n_gap_neighbors=count)


def _of_sites(problem: Problem, sites: Sites, noise: float | None) -> list[Problem]:
    """The Gaussian problem of each latent function. `noise` is as for `Problem`."""
    gaussian = ObservationModel(Gaussian(), problem.scaling.target)
    plain = replace(problem, observations=gaussian, noise=noise, is_censored=False)
    return [replace(plain, rows=ArrayRows.of(rows)) for rows in sites.rows()]


class _Conditioner:
    """Gives the posterior of each latent function, with all held.

    Attributes:
        backend: With what the first fit settled, such as inducing points.
        last: The fit of the last function.
    """

    last: Fit

    def __init__(self, problem: Problem, kernel: Any, noise: float, backend: Backend) -> None:
        self._held = replace(
            problem, kernel=kernel, optimize=False, n_restarts=0, progress=Progress()
        )
        self._noise = noise
        self.backend = backend

    def __call__(self, sites: Sites) -> list[Pooled]:
        functions = []
        for problem in _of_sites(self._held, sites, self._noise):
            self.last = fit = fit_backend(problem, self.backend)
            self.backend = fit.backend._changed(**fit.posterior.settings())
            functions += fit.pseudo.functions
        return functions


def _pooled(problem: Problem, backend: Backend) -> Problem:
    return pooling.on_pools(problem, pooling.choose_pools(problem, backend))


def _step(
    prior: Prior,
    problems: list[Problem],
    backend: Backend,
    last: np.ndarray,
    tick: Tick,
    longest: float,
) -> np.ndarray:
    """Move `prior` towards the maximum of the sites' evidence, and return the plain step.

    Like those of EM, such steps creep. So one that goes on as the `last` did is lengthened. No
    entry of the plain step exceeds `longest`.
    """
    vector = prior.vector(problems[0].rows.count)
    here = vector.get()
    ends = []
    for problem in problems:
        vector.set(here)
        problem = _pooled(problem, backend)
        backend._learner(problem, tick).learn(replace(prior, pools=problem.pools))
        ends.append(vector.get())
    step = np.mean(ends, axis=0) - here
    step /= max(np.abs(step).max() / longest, 1)
    ratio = np.divide(step, last, out=np.zeros_like(step), where=last != 0)
    more = (thresholds.STEP_STRETCH * (2 * ratio).clip(0, 1) * step).clip(-1, 1)
    vector.set((here + step + more).clip(vector.lower, vector.upper))
    return step


def _for_learning(
    problem: Problem, observed: Batch, backend: Backend
) -> tuple[Problem, Batch, Backend]:
    """Not too many rows, and the backend that learns from them in the least time."""
    n_rows = problem.rows.count
    is_map = problem.n_kernel_columns <= thresholds.MAP_COLUMNS
    quick: Backend = Exact(max_iter=thresholds.STEP_ITERATIONS)
    size = n_rows if backend._size is None and is_map else thresholds.EXACT_SWEEPS_UP_TO
    if n_rows > size and (is_map or isinstance(backend, Vecchia)):
        quick = Vecchia(n_predict_neighbors=thresholds.NEIGHBOUR_COUNTS[0], pooling="equal")
        size = thresholds.SWEPT_ROWS
    if n_rows > size:
        rows = np.sort(np.random.default_rng([problem.seed, 11]).choice(n_rows, size, False))
        observed = observed.take(rows)
    usual = problem.tuning.vecchia
    brief = replace(
        usual, final_conditionals=usual.rough_conditionals, most_growth_for_tails=1, most_searches=1
    )
    return problem.changed(tuning=replace(problem.tuning, vecchia=brief)), observed, quick


def _learn(problem: Problem, observed: Batch, backend: Backend, tick: Tick) -> _Numbers:
    given = problem.likelihood
    likelihood = given._started(Outcomes.of(observed))
    free = given._free_parameters(problem.optimize)
    noise = problem.noise if given._has_noise else 0.0
    own_noise = noise or problem.warm_noise or _FIRST_NOISE * problem.scaling.target.variance_unit
    if noise is None and not given._conjugate:
        free.append("noise")
    if noise is not None and not (problem.optimize or free):
        kernel = problem.bind(problem.given_kernel).frozen().kernel
        return _Numbers(kernel, noise, likelihood, [], [], converged=True)

    problem, observed, backend = _for_learning(problem, observed, backend)
    ep = Propagation(observed, problem.scaling.target, likelihood, own_noise)
    gaussian_noise = noise if given._conjugate else 0.0
    # Until the likelihood has learned its spread, a noise stands in for what it lacks.
    first, choices = with_structure(
        _of_sites(problem, ep.sites, None if free else gaussian_noise)[0]
    )
    prior, more_choices = start(backend, backend._learner(_pooled(first, backend), tick))
    prior = replace(prior, pools=None)
    if free:
        prior = replace(prior, noise=prior.frozen().with_noise(0.0).noise)

    tolerance = max(thresholds.SWEEP_TOLERANCE * len(observed.y), thresholds.LEAST_SWEEP_GAIN)
    step = np.zeros(prior.vector(1).size)
    scores = []
    longest = _LONGEST_STEP_WITH_OUTLIERS if given._heavy_tailed else math.inf
    for sweep in range(thresholds.MOST_LEARNING_SWEEPS):
        held = prior.frozen()
        learned_noise = float(held.noise.in_user_units())
        condition = _Conditioner(problem, held.kernel, learned_noise, backend)
        cavity = ep.sites.cavities(condition(ep.sites))
        if free:
            ep.learn_numbers(cavity, free)
        ep.sweep(cavity)
        scores.append(ep.score)
        converged = len(scores) > 3 and max(scores[-2:]) < max(scores[:-2]) + tolerance
        if converged:
            break
        if ep.score < max(scores) - tolerance:
            ep.calm()
        if not prior.is_held:
            problems = _of_sites(problem, ep.sites, gaussian_noise)
            n_turns = math.ceil(len(problems) / thresholds.CLASSES_A_STEP)
            step = _step(prior, problems[sweep % n_turns :: n_turns], backend, step, tick, longest)

    held = with_a_lengthscale_a_column(prior) if first.chooses_kernel else prior.frozen()
    if noise is None:
        noise = float(held.noise.in_user_units()) if given._conjugate else ep.own_noise
    bounds = prior.bounds_reached()
    return _Numbers(held.kernel, noise, ep.likelihood, choices + more_choices, bounds, converged)


def _for_predictions(backend: Backend, swept: Backend, n_rows: int) -> Backend:
    """The user's settings, with what the sweeps have settled."""
    if not isinstance(backend, Vecchia):
        return swept
    if n_rows > thresholds.QUICK_SWEEPS_FROM and backend.n_predict_neighbors is None:
        return backend._changed(n_predict_neighbors=thresholds.NEIGHBOUR_COUNTS[1])
    return backend


def fit_by_propagation(problem: Problem, observed: Batch, backend: Backend) -> Fit:
    """`observed` are the problem's rows with internal inputs, and all else in the user's units."""
    inner, target, n_rows = backend._for_sites(), problem.scaling.target, problem.rows.count
    first = Propagation(observed, target, problem.likelihood._started(Outcomes.of(observed)), 1.0)
    as_gaussian = _of_sites(problem, first.sites, 0.0)[0]
    if isinstance(problem.kernel, str):
        as_gaussian = as_gaussian.changed(kernel=None)
    require_able(inner, as_gaussian)
    backend._check(_pooled(as_gaussian, inner))
    with problem.progress.stage("Learning hyperparameters") as tick:
        quiet = problem.within("learning").changed(progress=Progress())
        numbers = _learn(quiet, observed, inner, tick)

    ep = Propagation(observed, target, numbers.likelihood, numbers.noise)
    condition = _Conditioner(
        problem, numbers.kernel, numbers.gaussian_noise, _for_sweeps(inner, n_rows)
    )
    with problem.progress.stage("Conditioning on all rows") as tick:
        trace = ep.settle(condition, tick)
    condition.backend = _for_predictions(inner, condition.backend, n_rows)
    functions = condition(ep.sites)

    prior = functions[0].posterior.prior.with_noise(numbers.noise)
    pseudo = PseudoObservations(
        prior, functions, trace.history[-1], numbers.likelihood, is_gaussian=False
    )
    settled = condition.backend
    shared = settled.get_params(deep=False).keys() & backend.get_params(deep=False).keys()
    sweeps = f"Expectation propagation, in {len(trace.history)} sweeps."
    return Fit(
        pseudo=replace(pseudo, rows=observed, sites=ep.sites) if pseudo.keeps_rows else pseudo,
        backend=backend._changed(**{name: getattr(settled, name) for name in shared}),
        trace=Trace(trace.history, trace.converged and numbers.converged),
        choices=numbers.choices,
        conditioning=[sweeps, *condition.last.conditioning],
        warnings=condition.last.warnings,
        bounds=numbers.bounds,
    )
