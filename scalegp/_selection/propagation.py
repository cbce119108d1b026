"""The course of a fit with any likelihood, or with censored rows, on any backend.

Learning alternates between sweeps of expectation propagation and steps on the Gaussian evidence of
the sites, which at the sweeps' fixed point has the gradient of the rows' own. Conditioning then
starts afresh with all held, so that the fitted numbers reproduce the model.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalegp._data.rows import ArrayRows
from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._runtime.progress import Progress, Tick
from scalegp._selection import pooling, thresholds
from scalegp._selection.fitting import Fit, fit_backend, require_able, start
from scalegp._selection.kernel_by_evidence import with_a_lengthscale_a_column
from scalegp._selection.sites import Propagation, with_first_numbers
from scalegp._selection.structure import with_structure
from scalegp.backends import Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._posterior import Posterior
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem
from scalegp.backends._stand_ins import StandInPosterior, with_noise
from scalegp.likelihoods._base import Likelihood
from scalegp.likelihoods._tilted import Outcomes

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


def _condition_each(
    ep: Propagation, kernel: Any, noise: float, backend: Backend
) -> tuple[list[Posterior], Fit]:
    """The posterior of each latent function, with all held; and the last one's fit."""
    posteriors = []
    for problem in ep.problems(noise):
        held = replace(problem, kernel=kernel, optimize=False, n_restarts=0, progress=Progress())
        fit = fit_backend(held, backend)
        backend = fit.backend._changed(**fit.posterior.settings())
        posteriors.append(fit.posterior)
    return posteriors, replace(fit, backend=backend)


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
    problem: Problem, outcomes: Outcomes, backend: Backend
) -> tuple[Problem, Outcomes, Backend]:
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
        problem = replace(problem, rows=ArrayRows.of(problem.data.take(rows)))
        outcomes = outcomes.take(rows)
    usual = problem.tuning.vecchia
    brief = replace(
        usual, final_conditionals=usual.rough_conditionals, most_growth_for_tails=1, most_searches=1
    )
    return problem.changed(tuning=replace(problem.tuning, vecchia=brief)), outcomes, quick


def _learn(problem: Problem, outcomes: Outcomes, backend: Backend, tick: Tick) -> _Numbers:
    given = problem.likelihood
    likelihood = with_first_numbers(given, outcomes)
    free = given._free_numbers(problem.optimize)
    noise = problem.noise if given._has_noise else 0.0
    own_noise = noise or problem.warm_noise or _FIRST_NOISE * problem.scaling.target.variance_unit
    if noise is None and not given._conjugate:
        free.append("noise")
    if noise is not None and not (problem.optimize or free):
        kernel = problem.bind(problem.given_kernel).frozen().kernel
        return _Numbers(kernel, noise, likelihood, [], [], converged=True)

    problem, outcomes, backend = _for_learning(problem, outcomes, backend)
    ep = Propagation(problem, outcomes, likelihood, own_noise)
    gaussian_noise = noise if given._conjugate else 0.0
    # Until the likelihood has learned its spread, a noise stands in for what it lacks.
    first, choices = with_structure(ep.problems(None if free else gaussian_noise)[0])
    prior, more_choices = start(backend, backend._learner(_pooled(first, backend), tick))
    prior = replace(prior, pools=None)
    if free:
        prior = replace(prior, noise=with_noise(prior.frozen(), 0.0).noise)

    tolerance = max(thresholds.SWEEP_TOLERANCE * len(outcomes.y), thresholds.LEAST_SWEEP_GAIN)
    step = np.zeros(prior.vector(1).size)
    scores = []
    longest = _LONGEST_STEP_WITH_OUTLIERS if given._heavy_tailed else math.inf
    for sweep in range(thresholds.MOST_LEARNING_SWEEPS):
        held = prior.frozen()
        learned_noise = float(held.noise.in_user_units())
        posteriors, _ = _condition_each(ep, held.kernel, learned_noise, backend)
        cavity = ep.sites.cavities(posteriors)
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
            problems = ep.problems(gaussian_noise)
            n_turns = math.ceil(len(problems) / thresholds.CLASSES_A_STEP)
            step = _step(prior, problems[sweep % n_turns :: n_turns], backend, step, tick, longest)

    held = with_a_lengthscale_a_column(prior) if first.chooses_kernel else prior.frozen()
    if noise is None:
        noise = float(held.noise.in_user_units()) if given._conjugate else ep.own_noise
    bounds = prior.bounds_reached()
    return _Numbers(held.kernel, noise, ep.likelihood, choices + more_choices, bounds, converged)


def _settle(
    ep: Propagation, numbers: _Numbers, backend: Backend, tick: Tick
) -> tuple[Backend, Trace]:
    """Sweep until the sites stay. Returns the settings as they then stand."""
    n_rows = len(ep.outcomes.y)
    tolerance = float(np.clip(thresholds.SETTLED_A_ROW * ep.sites.values.size, *thresholds.SETTLED))
    least_gain = n_rows * min(thresholds.GAIN_A_ROW_A_ROW * n_rows, thresholds.MOST_GAIN_A_ROW)
    history = []
    for _ in range(thresholds.MOST_SWEEPS):
        posteriors, fit = _condition_each(ep, numbers.kernel, numbers.gaussian_noise, backend)
        backend = fit.backend
        last_change, last_score = ep.change, ep.score
        ep.sweep(ep.sites.cavities(posteriors))
        history.append(ep.log_evidence(posteriors))
        tick(1)
        # Deep inside a class the cavities drift on and on, to no effect on any probability.
        has_levelled = n_rows > thresholds.SWEPT_ROWS and abs(ep.score - last_score) < least_gain
        if ep.change < tolerance or has_levelled:
            return backend, Trace(history)
        if ep.change > last_change:
            ep.calm()
    return backend, Trace(history, converged=ep.change < thresholds.SETTLED[1])


def _for_predictions(backend: Backend, swept: Backend, n_rows: int) -> Backend:
    """The user's settings, with what the sweeps have settled."""
    if not isinstance(backend, Vecchia):
        return swept
    if n_rows > thresholds.QUICK_SWEEPS_FROM and backend.n_predict_neighbors is None:
        return backend._changed(n_predict_neighbors=thresholds.NEIGHBOUR_COUNTS[1])
    return backend


def fit_by_propagation(problem: Problem, outcomes: Outcomes, backend: Backend) -> Fit:
    inner = backend._for_stand_ins()
    first = Propagation(problem, outcomes, with_first_numbers(problem.likelihood, outcomes), 1.0)
    as_gaussian = first.problems(0.0)[0]
    if isinstance(problem.kernel, str):
        as_gaussian = as_gaussian.changed(kernel=None)
    require_able(inner, as_gaussian)
    backend._check(_pooled(as_gaussian, inner))
    with problem.progress.stage("Learning hyperparameters") as tick:
        numbers = _learn(
            problem.within("learning").changed(progress=Progress()), outcomes, inner, tick
        )

    ep = Propagation(problem, outcomes, numbers.likelihood, numbers.noise)
    for_sweeps = _for_sweeps(inner, problem.rows.count)
    with problem.progress.stage("Conditioning on all rows") as tick:
        settled, trace = _settle(ep, numbers, for_sweeps, tick)
    last_backend = _for_predictions(inner, settled, problem.rows.count)
    posteriors, fit = _condition_each(ep, numbers.kernel, numbers.gaussian_noise, last_backend)

    # As for the history, the model adds the Jacobian of its scaling of y.
    history = [
        value - problem.scaling.target.log_jacobian(len(outcomes.y)) for value in trace.history
    ]
    prior = with_noise(posteriors[0].prior, numbers.noise)
    shared = fit.backend.get_params(deep=False).keys() & backend.get_params(deep=False).keys()
    converged = trace.converged and numbers.converged
    return Fit(
        posterior=StandInPosterior(prior, posteriors, ep.sites, outcomes, history[-1]),
        backend=backend._changed(**{name: getattr(fit.backend, name) for name in shared}),
        trace=Trace(history, converged),
        choices=numbers.choices,
        conditioning=[f"Expectation propagation, in {len(history)} sweeps.", *fit.conditioning],
        warnings=fit.warnings,
        bounds=numbers.bounds,
        likelihood=numbers.likelihood,
    )
