"""Which way a fit takes: Gaussian algebra, SVGP's minibatches, or expectation propagation.

With the last, learning alternates between sweeps and steps on the Gaussian evidence of the sites,
which at the sweeps' fixed point has the gradient of the rows' own. Conditioning then starts afresh
with all held, so that the fitted values reproduce the model.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scalegp._numerics.optimize import Trace
from scalegp._numerics.parameters import BoundReached
from scalegp._runtime.progress import Progress, Tick
from scalegp._search import pooling
from scalegp._search.auto import EXACT_UP_TO, fit_automatically
from scalegp._search.fitting import (
    Fit,
    because,
    fit_backend,
    require_able,
    start,
    with_every_column,
)
from scalegp._search.neighbour_counts import COUNTS
from scalegp._search.pooling import has_room
from scalegp._search.starts import PILOT_ROWS
from scalegp._table.rows import ArrayRows, Batch, Rows
from scalegp.backends import SVGP, Exact, Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._lowrank.minibatch import Schedule
from scalegp.backends._lowrank.variational import VariationalModel
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import SAMPLE_ROWS, Prior, Problem
from scalegp.backends._pseudo_observations import PseudoObservations
from scalegp.backends._sites import Propagation, Sites
from scalegp.backends._vecchia.backend import require_room
from scalegp.kernels._inspection import holds_network
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes

# Each sweep inverts a matrix, and a fit takes some thirty.
_EXACT_SWEEPS_UP_TO = 1000
# Hyperparameters are learned from this many rows. With more, sweeps take the fewest neighbours.
_SWEPT_ROWS = 40_000
_QUICK_SWEEPS_FROM = 100_000
# Learning ends when two sweeps raise the leave-one-out score by less than either of these: in nats
# a row, and in nats.
_SWEEP_TOLERANCE = 5e-4
_LEAST_SWEEP_GAIN = 0.2
_MOST_LEARNING_SWEEPS = 40
_STEP_ITERATIONS = 6
# A step is the mean of those of at most this many classes, which take turns.
_CLASSES_A_STEP = 7
# A step that goes on in the direction of the last is lengthened by this many times itself.
_STEP_STRETCH = 1.5
_FIRST_NOISE = 0.1
# In log hyperparameters. An outlier's site is vague and far off, and holds only near the present
# values: its evidence would go on rising with the variance long after the row's own has stopped.
_LONGEST_STEP_WITH_OUTLIERS = 0.4
# A count of 100 fixes its log rate to a tenth, which is finer than inducing points follow a field.
_SHARP_VARIANCE = 0.01


@dataclass(frozen=True)
class _Hyperparameters:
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
    is_large = n_rows > _QUICK_SWEEPS_FROM
    count = max(COUNTS[0 if is_large else 1], backend.n_neighbors)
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
        self._held = problem.holding(kernel, progress=Progress())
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
    more = (_STEP_STRETCH * (2 * ratio).clip(0, 1) * step).clip(-1, 1)
    vector.set((here + step + more).clip(vector.lower, vector.upper))
    return step


def _for_learning(
    problem: Problem, observed: Batch, backend: Backend
) -> tuple[Problem, Batch, Backend]:
    """Not too many rows, and the backend that learns from them in the least time."""
    n_rows = problem.rows.count
    is_map = problem.is_map
    quick: Backend = Exact(max_iter=_STEP_ITERATIONS)
    size = n_rows if backend._size is None and is_map else _EXACT_SWEEPS_UP_TO
    if n_rows > size and (is_map or isinstance(backend, Vecchia)):
        quick = Vecchia(n_predict_neighbors=COUNTS[0], pooling="equal")
        size = _SWEPT_ROWS
    if n_rows > size:
        rows = np.sort(np.random.default_rng([problem.seed, 11]).choice(n_rows, size, False))
        observed = observed.take(rows)
    usual = problem.tuning.vecchia
    brief = replace(
        usual, final_conditionals=usual.rough_conditionals, most_growth_for_tails=1, most_searches=1
    )
    return problem.changed(tuning=replace(problem.tuning, vecchia=brief)), observed, quick


def _learn(problem: Problem, observed: Batch, backend: Backend, tick: Tick) -> _Hyperparameters:
    given = problem.likelihood
    likelihood = given._started(Outcomes.of(observed))
    free = given._free_parameters(problem.optimize)
    noise = problem.noise if given._has_noise else 0.0
    own_noise = noise or problem.warm_noise or _FIRST_NOISE * problem.scaling.target.variance_unit
    if noise is None and not given._conjugate:
        free.append("noise")
    if noise is not None and not (problem.optimize or free):
        kernel = problem.bind(problem.given_kernel).frozen().kernel
        return _Hyperparameters(kernel, noise, likelihood, [], [], converged=True)

    problem, observed, backend = _for_learning(problem, observed, backend)
    ep = Propagation(observed, problem.scaling.target, likelihood, own_noise)
    gaussian_noise = noise if given._conjugate else 0.0
    # Until the likelihood has learned its spread, a noise stands in for what it lacks.
    first = _of_sites(problem, ep.sites, None if free else gaussian_noise)[0]
    prior, choices = start(backend._learner(_pooled(first, backend), tick))
    prior = replace(prior, pools=None)
    if free:
        prior = replace(prior, noise=prior.frozen().with_noise(0.0).noise)

    tolerance = max(_SWEEP_TOLERANCE * len(observed.y), _LEAST_SWEEP_GAIN)
    step = np.zeros(prior.vector(1).size)
    scores = []
    longest = _LONGEST_STEP_WITH_OUTLIERS if given._heavy_tailed else math.inf
    for sweep in range(_MOST_LEARNING_SWEEPS):
        held = prior.frozen()
        learned_noise = float(held.noise.in_user_units())
        condition = _Conditioner(problem, held.kernel, learned_noise, backend)
        cavity = ep.sites.cavities(condition(ep.sites))
        if free:
            ep.learn_parameters(cavity, free)
        ep.sweep(cavity)
        scores.append(ep.score)
        converged = len(scores) > 3 and max(scores[-2:]) < max(scores[:-2]) + tolerance
        if converged:
            break
        if ep.score < max(scores) - tolerance:
            ep.calm()
        if not prior.is_held:
            problems = _of_sites(problem, ep.sites, gaussian_noise)
            n_turns = math.ceil(len(problems) / _CLASSES_A_STEP)
            step = _step(prior, problems[sweep % n_turns :: n_turns], backend, step, tick, longest)

    held = with_every_column(prior, first) if first.is_chosen else prior.frozen()
    if noise is None:
        noise = float(held.noise.in_user_units()) if given._conjugate else ep.own_noise
    bounds = prior.bounds_reached()
    return _Hyperparameters(held.kernel, noise, ep.likelihood, choices, bounds, converged)


def _for_predictions(backend: Backend, swept: Backend, n_rows: int) -> Backend:
    """The user's settings, with what the sweeps have settled."""
    if not isinstance(backend, Vecchia):
        return swept
    if n_rows > _QUICK_SWEEPS_FROM and backend.n_predict_neighbors is None:
        return backend._changed(n_predict_neighbors=COUNTS[1])
    return backend


def fit_by_propagation(problem: Problem, observed: Batch, backend: Backend) -> Fit:
    """`observed` are the problem's rows with internal inputs, and all else in the user's units."""
    inner, target, n_rows = backend._for_sites(), problem.scaling.target, problem.rows.count
    first = Propagation(observed, target, problem.likelihood._started(Outcomes.of(observed)), 1.0)
    as_gaussian = _of_sites(problem, first.sites, 0.0)[0]
    require_able(inner, as_gaussian)
    backend._check(_pooled(as_gaussian, inner))
    with problem.progress.stage("Learning hyperparameters") as tick:
        quiet = problem.within("learning").changed(progress=Progress())
        learned = _learn(quiet, observed, inner, tick)

    ep = Propagation(observed, target, learned.likelihood, learned.noise)
    for_sweeps = _for_sweeps(inner, n_rows)
    condition = _Conditioner(problem, learned.kernel, learned.gaussian_noise, for_sweeps)
    with problem.progress.stage("Conditioning on all rows") as tick:
        trace = ep.settle(condition, tick)
    condition.backend = _for_predictions(inner, condition.backend, n_rows)
    functions = condition(ep.sites)

    prior = functions[0].posterior.prior.with_noise(learned.noise)
    pseudo = PseudoObservations(
        prior, functions, trace.history[-1], learned.likelihood, is_gaussian=False
    )
    settled = condition.backend
    shared = settled.get_params(deep=False).keys() & backend.get_params(deep=False).keys()
    sweeps = f"Expectation propagation, in {len(trace.history)} sweeps."
    return Fit(
        pseudo=replace(pseudo, rows=observed, sites=ep.sites) if pseudo.keeps_rows else pseudo,
        backend=backend._changed(**{name: getattr(settled, name) for name in shared}),
        trace=Trace(trace.history, trace.converged and learned.converged),
        choices=learned.choices,
        conditioning=[sweeps, *condition.last.conditioning],
        warnings=condition.last.warnings,
        bounds=learned.bounds,
    )


def _is_sharp(problem: Problem, raw: Rows) -> bool:
    """Whether most rows all but fix their latent values, with no spread to learn.

    Nothing then absorbs what the inducing points miss, and SVGP's error bars are too narrow.
    """
    likelihood, target = problem.likelihood, problem.scaling.target
    if likelihood._has_noise or likelihood._parameters:
        return False
    sample = Outcomes.of(raw.sample(PILOT_ROWS, problem.seed))
    _, variances = likelihood._pseudo_observations(sample, target)
    return bool(np.median(variances) < _SHARP_VARIANCE * target.variance_unit)


def _suits_minibatches(problem: Problem, raw: Rows, backend: Backend | None) -> str | None:
    """Why SVGP's own solver should take rows that are not Gaussian, or None if not."""
    if backend is not None and not isinstance(backend, SVGP):
        return None
    if problem.rows.remote or not has_room(problem):
        return "the rows cannot be held in memory"
    if holds_network(problem.kernel):
        return "the kernel holds a network"
    # For a gamma on 2,500 rows of kin40k, EP has a CRPS 7% lower, in a fifth of the time.
    is_plain = raw.reservoir.exposure is None and not problem.is_censored
    are_better = problem.likelihood._prefers_minibatches and is_plain
    if isinstance(backend, SVGP):
        is_one_batch = problem.rows.count <= (backend.batch_size or Schedule.batch_size)
        is_for_ep = (is_one_batch and not are_better) or _is_sharp(problem, raw)
        return None if is_for_ep else "it was asked for"
    is_map = problem.is_map
    is_small = problem.rows.count <= _EXACT_SWEEPS_UP_TO
    if is_map or is_small or not are_better or _is_sharp(problem, raw):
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
        return fit_by_propagation(problem, problem.scaling.of_inputs(raw.load()), backend)
    is_map = problem.is_map
    most = _EXACT_SWEEPS_UP_TO if is_map else EXACT_UP_TO
    if problem.rows.count <= most:
        return because(_propagate(problem, raw, Exact()), f"there are at most {most:,} rows")
    if is_map:
        return because(_propagate(problem, raw, Vecchia()), "near rows tell most on a map")
    return because(_propagate(problem, raw, SVGP()), "the rows have no near neighbours")


def as_gaussian(problem: Problem, raw: Rows) -> Problem:
    """The problem itself, or else that of rough latent values, on which a kernel can be chosen."""
    likelihood = problem.likelihood
    if likelihood._conjugate and not problem.is_censored:
        return problem
    # A noise stands in for any spread that the likelihood has yet to learn.
    has_spread = likelihood._has_noise or likelihood._free_parameters(problem.optimize)
    noise = problem.noise if likelihood._conjugate else None if has_spread else 0.0
    return replace(for_minibatches(problem, raw), noise=noise, is_censored=False).as_gaussian()


def fit_problem(problem: Problem, raw: Rows, backend: Backend | None) -> Fit:
    """Fit with these settings, or with None as "auto" does. `raw` are in the user's units."""
    if problem.likelihood._conjugate and not problem.is_censored:
        return fit_automatically(problem) if backend is None else fit_backend(problem, backend)
    reason = _suits_minibatches(problem, raw, backend)
    if reason is None:
        return _propagate(problem, raw, backend)
    fit = fit_backend(for_minibatches(problem, raw), backend or SVGP())
    return fit if backend else because(fit, reason)
