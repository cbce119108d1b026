"""Hyperparameters for rows that are not Gaussian.

Learning alternates between sweeps and steps on the Gaussian evidence of the sites, which at the
sweeps' fixed point has the gradient of the rows' own. It is exact while that is the quicker way,
and otherwise takes a few neighbours, whatever the model's backend.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
from sklearn.base import clone

from scalegp._numerics.optimize import Trace, lbfgs
from scalegp._numerics.parameters import BoundReached, ParameterVector, as_tensor
from scalegp._runtime.progress import Progress, Tick
from scalegp._search import pooling
from scalegp._search.fitting import fit_backend, start, with_every_column
from scalegp._search.neighbour_counts import COUNTS
from scalegp._table.pools import Pools
from scalegp._table.rows import ArrayRows, Batch
from scalegp._validation.temperature import best_temperature, log_tempered
from scalegp.backends import Exact, StateSpace, Vecchia
from scalegp.backends._base import Backend, Learner, Posterior
from scalegp.backends._exact import ExactEvidence
from scalegp.backends._pooled import Pooled
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._sites import Conditioner, Propagation, Sites
from scalegp.backends._state_space.passes import StateEvidence
from scalegp.backends._state_space.posterior import StatePosterior
from scalegp.backends._vecchia.backend import VecchiaLearner
from scalegp.backends._vecchia.neighbours import Conditionals
from scalegp.backends._vecchia.posterior import VecchiaPosterior
from scalegp.kernels._inspection import scaled
from scalegp.likelihoods import Gaussian
from scalegp.likelihoods._base import Likelihood, ObservationModel, Outcomes
from scalegp.likelihoods._classes import class_probabilities
from scalegp.likelihoods._quadrature import Normal

# One function on this many rows is learned as quickly exactly as by neighbours. The overhead of an
# exact solve is like that of so many more rows.
_BREAK_EVEN_ROWS = 500
_OVERHEAD_ROWS = 150
# For a user who asks for the exact backend, learning is exact up to this `exact_work`.
_PATIENCE = 6.0
# Hyperparameters are learned from at most this many rows, and this many sites of all the functions.
_MOST_ROWS = 40_000
_MOST_SITES = 200_000
# Learning ends when two sweeps raise the leave-one-out score by less than either of these: in nats
# a row, and in nats.
_SWEEP_TOLERANCE = 5e-4
_LEAST_SWEEP_GAIN = 0.2
_MOST_SWEEPS = 40
# The steps of several classes go on while they gain this many times that.
_CLEAR_STEP = 10.0
_EXACT_ITERATIONS = 6
_FISHER_ITERATIONS = 2
# A step that goes on in the direction of the last is lengthened by this many times itself.
_STEP_STRETCH = 1.5
_FIRST_NOISE = 0.1
# The variance for several classes climbs by this factor, while its loss falls below this share.
_FACTOR = 10.0
_CLEARLY_LOWER = 0.995
_MOST_STEPS = 3
_SWEEPS_A_TRIAL = 4
# The draws of a softmax cannot measure smaller probabilities.
_LEAST_LOG = math.log(1e-6)
# In log hyperparameters. An outlier's site is vague and far off, and holds only near the present
# values: its evidence would go on rising with the variance long after the row's own has stopped.
# So would that of a row deep in another's class, among several.
_LONGEST_STEP_WITH_OUTLIERS = 0.4


@dataclass(frozen=True)
class Hyperparameters:
    """What learning found. `noise` is the model's, in the user's units."""

    kernel: Any
    noise: float
    likelihood: Likelihood
    choices: list[str] = field(default_factory=list)
    bounds: list[BoundReached] = field(default_factory=list)
    converged: bool = True


def free_spread(problem: Problem) -> list[str]:
    """The likelihood's parameters that are to be learned, and "noise" if that is."""
    likelihood = problem.likelihood
    learns_noise = likelihood._has_noise and problem.noise is None
    return likelihood._free_parameters(problem.optimize) + ["noise"] * learns_noise


def exact_work(n_rows: int, n_functions: int) -> float:
    """Of an exact sweep. At 1, learning exactly takes as long as learning by neighbours."""
    return n_functions * ((n_rows + _OVERHEAD_ROWS) / (_BREAK_EVEN_ROWS + _OVERHEAD_ROWS)) ** 3


def with_few_neighbours(backend: Backend | None) -> Vecchia:
    """For sweeps, which need no number of prediction neighbours to be chosen."""
    vecchia = backend if isinstance(backend, Vecchia) else Vecchia()._for_sites()
    return vecchia._changed(n_predict_neighbors=COUNTS[0], n_gap_neighbors=COUNTS[0])


def started(problem: Problem, observed: Batch, noise: float) -> Propagation:
    """The first sites, with a starting value for each of the likelihood's parameters."""
    likelihood = problem.likelihood._started(Outcomes.of(observed))
    return Propagation(observed, problem.scaling.target, likelihood, noise)


def of_first_sites(problem: Problem, sites: Sites, noise: float | None) -> Problem:
    """The Gaussian problem of the first latent function. `noise` is as for `Problem`."""
    gaussian = ObservationModel(Gaussian(), problem.scaling.target)
    rows = ArrayRows.of(sites.rows()[0])
    return replace(problem, rows=rows, observations=gaussian, noise=noise, is_censored=False)


def pooled(problem: Problem, backend: Backend) -> Problem:
    return pooling.on_pools(problem, pooling.choose_pools(problem, backend))


def _first_function(problem: Problem, held: Prior, sites: Sites, backend: Backend) -> Pooled:
    quiet = problem.holding(held.kernel, progress=Progress())
    gaussian = of_first_sites(quiet, sites, float(held.noise.in_user_units()))
    return fit_backend(gaussian, backend).pseudo.functions[0]


def _filtered(evidence: StateEvidence, vector: ParameterVector) -> tuple[float, np.ndarray]:
    whitened, gradient = evidence.with_gradient(vector)
    return whitened.trend.restricted, gradient


def _maximise_exactly(prior: Prior, rows: list[Batch], learner: Learner, like: Posterior) -> Trace:
    n_rows = len(rows[0].y)
    vector = prior.vector(n_rows)
    each = [
        partial(_filtered, StateEvidence(prior, data, like.axis), vector)
        if isinstance(like, StatePosterior)
        else partial(ExactEvidence(prior, data).with_gradient, vector)
        for data in rows
    ]

    def evidence() -> tuple[float, np.ndarray]:
        values, gradients = zip(*(one() for one in each), strict=True)
        return sum(values), np.sum(gradients, 0)

    objective = prior.with_hyperprior(vector, evidence)
    recorded = learner.problem.checkpoint.remembering("exact evidence", objective)
    tolerance = _SWEEP_TOLERANCE * n_rows / 10
    return lbfgs(
        recorded, vector, max_iter=_EXACT_ITERATIONS, tolerance=tolerance, tick=learner.tick
    )


def _telling_conditionals(
    functions: list[Pooled], rows: list[Batch], pulls: np.ndarray, size: int
) -> Conditionals:
    """About `size` of all the functions' conditionals, for their present `rows`.

    Most sites of most classes say next to nothing. So each is sampled as hard as it `pulls` (n, C).
    """
    posteriors = [cast(VecchiaPosterior, one.posterior) for one in functions]
    near, k = posteriors[0].rows, min(posteriors[0].counts.likelihood, posteriors[0].count - 1)
    if len(rows) == 1:
        return near.with_targets(rows[0]).conditionals(k, size)
    if isinstance(pools := functions[0].pools, Pools):
        pulls = np.column_stack([pools.total(column) for column in pulls.T])
    # The conditionals of rows whose y is their own position show which row each belongs to.
    numbered = rows[0]._replace(y=rows[0].y.new_tensor(np.arange(near.count)))
    sampled, blocks, weights = near.with_targets(numbered).conditionals(k, size)
    positions = sampled.y.cpu().numpy().astype(int)
    pulls = pulls[positions[blocks[:, -1]]].T
    chances = (2 * size * (pulls / pulls.sum() + 0.2 / pulls.size)).clip(max=1)
    # Systematic sampling, as in `sample_ranks`.
    is_taken = np.diff(np.floor(chances.cumsum()), prepend=0).reshape(chances.shape) > 0
    shared_trend = sum(one.coefficients for one in posteriors) / len(posteriors)
    each = []
    for posterior, data, taken, chance in zip(posteriors, rows, is_taken, chances, strict=True):
        own_trend = posterior.prior.trend(data.X) @ (posterior.coefficients - shared_trend)
        data = data._replace(y=data.y - own_trend).take(positions)
        each.append(Conditionals(data, blocks[taken], (weights / chance)[taken]).trimmed())
    return Conditionals.join(*each)


def _maximise(
    prior: Prior,
    learner: Learner,
    condition: Conditioner,
    functions: list[Pooled],
    sites: Sites,
    cavity: Normal,
) -> Trace:
    """Move `prior` towards the maximum of the evidence of `sites`, which the `cavity` gave."""
    rows, pools = zip(*condition.pooled(sites), strict=True)
    prior = replace(prior, pools=pools[0] and pooling.for_learning(pools[0]))
    if not isinstance(learner, VecchiaLearner):
        return _maximise_exactly(prior, list(rows), learner, functions[0].posterior)
    std, variance = np.sqrt(cavity.variance), cavity.variance + sites.variances
    pulls = std * (np.abs(sites.values - cavity.mean) + std) / variance
    size = learner.sample_size(prior, learner.problem.tuning.vecchia.rough_conditionals)
    conditionals = _telling_conditionals(functions, list(rows), pulls, size)
    return learner.maximise(
        prior, conditionals, _FISHER_ITERATIONS, _SWEEP_TOLERANCE / 10 / len(rows)
    )


def _lengthened(step: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Like those of EM, the steps creep. So one that goes on as the `last` did goes further."""
    ratio = np.divide(step, last, out=np.zeros_like(step), where=last != 0)
    return step + (_STEP_STRETCH * (2 * ratio).clip(0, 1) * step).clip(-1, 1)


def _alternate(problem: Problem, observed: Batch, quick: Backend, tick: Tick) -> Hyperparameters:
    """Between sweeps on the backend `quick`, and steps."""
    given = problem.likelihood
    # The backend learns a Gaussian noise.
    free = [] if given._conjugate else free_spread(problem)
    noise = problem.noise if given._has_noise else 0.0
    usual_noise = _FIRST_NOISE * problem.scaling.target.variance_unit
    ep = started(problem, observed, noise or problem.warm_noise or usual_noise)
    # Until the likelihood has learned its spread, a noise stands in for what it lacks.
    first = of_first_sites(problem, ep.sites, None if free else noise if given._conjugate else 0.0)
    learner = quick._learner(pooled(first, quick), tick)
    prior, choices = start(learner)
    prior = replace(prior, pools=None)
    if free:
        prior = replace(prior, noise=prior.frozen().with_noise(0.0).noise)

    tolerance = max(_SWEEP_TOLERANCE * len(observed.y), _LEAST_SWEEP_GAIN)
    vector, are_several = prior.vector(len(observed.y)), given._n_functions > 1
    step = np.zeros(vector.size)
    longest = _LONGEST_STEP_WITH_OUTLIERS if given._heavy_tailed or are_several else math.inf
    scores: list[float] = []
    gains: list[float] = []
    for sweep in range(_MOST_SWEEPS):
        held = prior.frozen()
        if sweep.bit_count() <= 1:
            # At sweeps 0, 1, 2, 4, 8 and so on, the neighbours follow the length scales.
            like = _first_function(problem, held, ep.sites, quick)
        condition = Conditioner(like, held)
        functions = condition(ep.sites)
        like, cavity = functions[0], ep.sites.cavities(functions)
        if free:
            ep.learn_parameters(cavity, free)
        ep.sweep(cavity)
        scores.append(ep.score)
        converged = len(scores) > 3 and max(scores[-2:]) < max(scores[:-2]) + tolerance
        # The score of several classes falls at first, while the sites of far ones grow vague.
        if converged and not (are_several and max(gains[-2:], default=0) > _CLEAR_STEP * tolerance):
            break
        if ep.score < max(scores) - tolerance and not are_several:
            ep.calm()
        # Several classes take no step on the first sweep.
        if not prior.is_held and (sweep > 0 or not are_several):
            here = vector.get()
            history = _maximise(prior, learner, condition, functions, ep.sites, cavity).history
            gains.append(history[-1] - history[0])
            last, step = step, vector.get() - here
            step /= max(np.abs(step).max() / longest, 1)
            vector.set(here + _lengthened(step, last))

    may_widen = first.is_chosen and not isinstance(quick, StateSpace)
    held = with_every_column(prior, first) if may_widen else prior.frozen()
    if noise is None:
        noise = float(held.noise.in_user_units()) if given._conjugate else ep.own_noise
    bounds = prior.bounds_reached()
    return Hyperparameters(held.kernel, noise, ep.likelihood, choices, bounds, converged)


def _descend(loss: Callable[[int], float], best: int) -> tuple[int, float]:
    """The best whole number downhill of a start, and the lowest point of a parabola round it."""
    way = 1 if loss(best + 1) < loss(best) else -1
    while abs(best) < _MOST_STEPS and loss(best + way) < _CLEARLY_LOWER * loss(best):
        best += way
    if abs(best) >= _MOST_STEPS:
        return best, best
    below, here, above = (loss(best + step) for step in (-1, 0, 1))
    shift = (below - above) / max(below + above - 2 * here, 1e-12)
    return best, best + float(np.clip(shift, -1, 1)) / 2


def _for_several_classes(
    problem: Problem, observed: Batch, quick: Backend, tick: Tick
) -> Hyperparameters:
    """A chosen kernel, with its variance and smoothness set by the leave-one-out log loss.

    That is taken at its best temperature. The sites ignore how the functions depend on each other,
    and their evidence falls far short of the variance that best tells apart distinct classes.
    """
    labels = observed.y.cpu().numpy().astype(int)
    fresh = partial(started, problem, observed, 0.0)
    # A kernel that was not searched for has yet to get its starting values.
    prior = with_every_column(problem.bind(problem.kernel), problem).with_noise(0.0)
    like = Conditioner(_first_function(problem, prior, fresh().sites, quick)).like

    settings = prior.kernel.get_params()
    smooth = [name for name in settings if name.endswith("nu") and settings[name] > 0.5]
    rough = clone(prior.kernel).set_params(**dict.fromkeys(smooth, 0.5))

    @cache
    def loss(is_rough: bool, power: int) -> float:
        ep, kernel = fresh(), scaled(rough if is_rough else prior.kernel, _FACTOR**power)
        condition = Conditioner(like, Prior.held(kernel, 0.0, prior.trend, prior.scaling))
        for _ in range(_SWEEPS_A_TRIAL):
            ep.sweep(cavity := ep.sites.cavities(condition(ep.sites)))
            tick(1)
        probabilities = class_probabilities(*map(as_tensor, cavity)).numpy()
        logs = log_tempered(probabilities, best_temperature(labels, probabilities))
        return -float(logs[np.arange(len(labels)), labels].clip(_LEAST_LOG).mean())

    best, power = _descend(partial(loss, False), 0)
    kernel = prior.kernel
    # Indicators are rough whatever their latent functions are, so the search could not tell. A
    # rough function changes as fast between near rows with less variance.
    if smooth:
        first = min(max(best - 1, -_MOST_STEPS), best, key=partial(loss, True))
        if loss(True, first) < loss(False, best):
            kernel, (_, power) = rough, _descend(partial(loss, True), first)
    kernel = scaled(kernel, _FACTOR**power)
    return Hyperparameters(kernel, 0.0, problem.likelihood)


def learn_by_sites(
    problem: Problem, observed: Batch, backend: Backend | None, work: float, tick: Tick
) -> Hyperparameters:
    """For a model on `backend`, or on one yet to be chosen. `work` is its `exact_work`."""
    given = problem.likelihood
    if not (problem.optimize or free_spread(problem)):
        kernel = problem.bind(problem.given_kernel).frozen().kernel
        likelihood = given._started(Outcomes.of(observed))
        return Hyperparameters(kernel, problem.noise or 0.0, likelihood)

    size = min(_MOST_ROWS, _MOST_SITES // given._n_functions)
    if len(observed.y) > size:
        rng = np.random.default_rng([problem.seed, 11])
        observed = observed.take(np.sort(rng.choice(len(observed.y), size, replace=False)))
    is_exact = work <= (_PATIENCE if isinstance(backend, Exact) else 1)
    quick: Backend = Exact() if is_exact else with_few_neighbours(None)
    if isinstance(backend, StateSpace):
        quick = backend
    if problem.is_chosen and given._n_functions > 1 and not problem.is_map:
        return _for_several_classes(problem, observed, quick, tick)
    return _alternate(problem, observed, quick, tick)
