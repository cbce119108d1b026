"""Starting values: the best of a few guesses, an exact fit to a few rows (a pilot), or restarts."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._numerics.optimize import Trace
from scalegp._table.rows import Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Learned, Learner
from scalegp.backends._exact import ExactEvidence, maximise_exact
from scalegp.backends._problem import Prior, Problem
from scalegp.backends._state_space.backend import evidence_for, maximise

# An exact fit to this many rows takes a small part of a second.
PILOT_ROWS = 400
_PILOT_ITERATIONS = 30
_PILOT_TOLERANCE = 0.5  # nats
_ROUGH_NATS_A_ROW = 2e-4
_MOST_ITERATIONS = 500
# Starts range in steps from the median distance down to a few times the spacing of adjacent rows,
# and at least to a tenth. These two are on the log scale.
_SHORTENING_STEP = 1.2
_LEAST_SHORTENING = -2.4
_SPACINGS_A_LENGTHSCALE = 3.0
_SPACING_ROWS = 5000
# From a noise of 3% of y's variance, to 50%.
_NOISE_SHIFTS = (0.0, 2.8)
# The highest peak of a periodogram may be an overtone of the period, or an alias of it. Each is
# tried as a sine and as a spikier shape.
_PERIOD_FACTORS = (1, 2, 3, 4, 1 / 2, 1 / 3)
_SHAPE_SHIFTS = (0.0, -0.9)
# Half the mean squared difference of adjacent rows is at least the noise. A fit whose noise is
# this many times larger has taken signal for noise, and starts again.
_TOO_MUCH_NOISE = 1.5
# How far, on the log scale, a pilot may lead towards "this column or this kernel does not matter".
# The gradient vanishes out there, so the full fit could not come back.
_REACH = 2.0


@torch.no_grad()
def shortest_shift(prior: Prior, X: Tensor) -> float:
    """The change in every log length scale after which adjacent rows of X are still correlated."""
    points = np.unique(prior.covariance.coordinates(X).cpu().numpy(), axis=0)
    if len(points) < 2:
        return _LEAST_SHORTENING
    distances, _ = KDTree(points).query(points[:: max(len(points) // 200, 1)], [2])
    shift = math.log(_SPACINGS_A_LENGTHSCALE * np.median(distances))
    return min(shift, _LEAST_SHORTENING)


def try_starts(
    prior: Prior, X: Tensor, evidence: Callable[[], float], noise: float | None = None
) -> None:
    """Move to the best of several starts: from too long a length scale, detail looks like noise.

    Only numbers that the user left open are varied. `evidence` is that of rows like X (n, d).
    With a `noise`, every start has that one.
    """
    vector = prior.vector(len(X))
    guessed = vector.per_entry("guessed")
    current = vector.get()
    if not guessed.any():
        return
    scores: dict[bytes, float] = {}

    def score(start: np.ndarray) -> float:
        if start.tobytes() not in scores:
            vector.set(start)
            log_hyperprior, _ = prior.log_hyperprior(vector)
            scores[start.tobytes()] = evidence() + log_hyperprior
        return scores[start.tobytes()]

    def shifted(start: np.ndarray, role: str, shift: float) -> np.ndarray:
        return np.where(guessed & (vector.roles == role), start + shift, start)

    typical = np.where(guessed, vector.centre, current)
    vector.set(typical)
    shortest = shortest_shift(prior, X)
    n_steps = math.ceil(-shortest / _SHORTENING_STEP)
    scales = [shifted(typical, "lengthscale", by) for by in np.linspace(0, shortest, n_steps + 1)]
    if noise is None:
        noises = _NOISE_SHIFTS
        starts = [current, *(shifted(start, "noise", by) for start in scales for by in noises)]
    else:
        starts = [np.where(vector.roles == "noise", math.log(noise), start) for start in scales]
    best = max(starts, key=score)

    # The peak of a periodogram may be a harmonic of the period, or a multiple of it.
    for place in np.flatnonzero(guessed & (vector.roles == "period")):
        starts = []
        for factor, sharper in product(_PERIOD_FACTORS, _SHAPE_SHIFTS):
            starts.append(shifted(best, "shape", sharper))
            starts[-1][place] += math.log(factor)
        best = max(starts, key=score)
    vector.set(best)


def _smaller_noise(prior: Prior, rows: Batch) -> float | None:
    """A noise to start again from, if adjacent rows agree too well for the one that was learned."""
    if not prior.noise.free or prior.pools is not None or len(rows.y) < 2:
        return None
    X, y = rows.X.cpu().numpy(), rows.y.cpu().numpy()
    _, pairs = KDTree(X).query(X[:PILOT_ROWS], 2)
    semivariance = np.mean(np.diff(y[pairs]) ** 2) / 2
    if float(prior.noise().detach()) < _TOO_MUCH_NOISE * semivariance or not semivariance:
        return None
    return semivariance / 10


def second_try(
    prior: Prior,
    first: Trace,
    rows: Batch,
    evidence: Callable[[], float],
    learn: Callable[[], Trace],
) -> Trace:
    """If the `first` fit took signal for noise, learn again from little noise. The better stays."""
    noise = _smaller_noise(prior, rows)
    if noise is None:
        return first
    vector = prior.vector(len(rows.y))
    first_end = vector.get()
    try_starts(prior, rows.X, evidence, noise)
    second = learn()
    if second.history[-1] > first.history[-1]:
        return second
    vector.set(first_end)
    return first


@contextmanager
def _networks_held(prior: Prior) -> Iterator[None]:
    """Inside the block a deep kernel's weights stay put, as a few rows would overfit them."""
    weights = [p.value for p in prior.covariance.parameters() if p.free and p.role == "network"]
    for tensor in weights:
        tensor.requires_grad_(False)
    try:
        yield
    finally:
        for tensor in weights:
            tensor.requires_grad_(True)


def _keep_within_reach(prior: Prior) -> None:
    """Pull back any length scale or variance that a pilot has all but switched off."""
    vector = prior.vector(PILOT_ROWS)
    longest = np.where(vector.roles == "lengthscale", _REACH, np.inf)
    faintest = np.where(vector.roles == "variance", -_REACH, -np.inf)
    vector.set(vector.centre + np.clip(vector.get() - vector.centre, faintest, longest))


def fit_roughly(prior: Prior, problem: Problem, *, warm: bool = False) -> float:
    """Fit `prior` roughly to a few random rows, and return the objective reached.

    `warm` says that its current values are a good start.
    """
    rows = problem.sample.take(slice(PILOT_ROWS))
    with _networks_held(prior):
        if prior.is_held:
            return 0.0
        learn = partial(
            maximise_exact,
            prior,
            rows,
            problem.checkpoint,
            max_iter=_PILOT_ITERATIONS,
            tolerance=_PILOT_TOLERANCE,
        )
        if warm:
            return learn().history[-1]
        evidence = ExactEvidence(prior, rows).value
        try_starts(prior, rows.X, evidence)
        return second_try(prior, learn(), rows, evidence, learn).history[-1]


def filter_roughly(prior: Prior, problem: Problem) -> float:
    """The same for a series, on all its rows."""
    evidence = evidence_for(prior, problem)
    try_starts(prior, evidence.rows.X, evidence.value)
    tolerance = max(_PILOT_TOLERANCE / 4, _ROUGH_NATS_A_ROW * len(evidence.rows.y))
    trace = maximise(prior, evidence, problem.checkpoint, _PILOT_ITERATIONS, tolerance)
    return trace.history[-1] if trace.history else evidence.value()


def fit_pilot(prior: Prior, problem: Problem, *, warm: bool = False) -> float:
    """`fit_roughly`, as the start of a fit to more rows."""
    objective = fit_roughly(prior, problem, warm=warm)
    _keep_within_reach(prior)
    return objective


def fit_exactly(prior: Prior, problem: Problem) -> None:
    """Fit `prior` closely to the problem's sample, which had better be small."""
    rows = problem.sample
    with _networks_held(prior):
        evidence = ExactEvidence(prior, rows).value
        try_starts(prior, rows.X, evidence)
        learn = partial(maximise_exact, prior, rows, problem.checkpoint, max_iter=_MOST_ITERATIONS)
        second_try(prior, learn(), rows, evidence, learn)


def has_few_rows(problem: Problem) -> bool:
    """Whether a pilot would hold them all."""
    return problem.rows.count <= PILOT_ROWS


def _closest_rows(problem: Problem) -> Batch:
    """Rows that are as closely spaced as any: all of them, or those around one."""
    data = problem.data
    if len(data.y) <= _SPACING_ROWS:
        return data
    distances = (data.X - problem.sample.X[0]).abs().amax(1)
    return data.take(distances.topk(_SPACING_ROWS, largest=False).indices)


def try_starts_of(learner: Learner, prior: Prior) -> None:
    """`try_starts`, by the learner's own objective if that is fit for it."""
    is_open = prior.vector(1).per_entry("guessed").any()
    if is_open and (score := learner.start_score(prior)) is not None:
        try_starts(prior, _closest_rows(learner.problem).X, score)


def find_start(prior: Prior, learner: Learner) -> None:
    """Move `prior` to where `learner` should begin."""
    problem = learner.problem
    if problem.is_warm or prior.is_held:
        return
    if has_few_rows(problem) and not learner.is_exact:
        fit_exactly(prior, problem)
        return
    if learner.is_slow(prior):
        fit_pilot(prior, problem)
        # One that took most of y for noise may have had too few rows.
        if float(prior.noise().detach()) <= 0.5:
            return
    try_starts_of(learner, prior)


def learn_from(prior: Prior, learner: Learner) -> Learned:
    """Learn. A kernel that the user named gets a `second_try`, as a chosen one has had."""
    problem = learner.problem
    learned = learner.learn(prior)
    started_afresh = problem.optimize and not problem.is_warm
    if not started_afresh or _smaller_noise(prior, problem.sample) is None:
        return learned
    evidence = learner.start_score(prior)
    if evidence is None:
        return learned
    trace = second_try(
        prior, learned.trace, problem.sample, evidence, lambda: learner.learn(prior).trace
    )
    return replace(learned, trace=trace)


def _fit_restart(prior: Prior, learner: Learner) -> float:
    """The objective reached: of all the rows if the backend keeps them, or else of a pilot's."""
    problem = learner.problem
    if has_few_rows(problem) or learner.start_score(prior) is None:
        return fit_pilot(prior, problem, warm=True)
    quicker = Vecchia()._learner(problem, learner.tick)
    quicker.settle(prior)
    return quicker.fit_roughly(prior)


def best_of_restarts(prior: Prior, learner: Learner) -> list[str]:
    """Move `prior` to the best that its own start and the random ones lead to, and say which."""
    problem = learner.problem
    if not problem.n_restarts or prior.is_held:
        return []
    vector = prior.vector(problem.rows.count)
    own_start = vector.get()
    # Length scales range down to the distance between adjacent rows, and the rest as their priors.
    is_lengthscale = vector.roles == "lengthscale"
    stds = np.nan_to_num(vector.per_entry("spread"), posinf=0.0)
    vector.set(np.where(is_lengthscale, vector.centre, own_start))
    shortest = shortest_shift(prior, problem.sample.X)
    rng = np.random.default_rng([problem.seed, 8])
    starts = [own_start]
    for _ in range(problem.n_restarts):
        shifts = stds * rng.standard_normal(vector.size) + is_lengthscale * rng.uniform(shortest, 0)
        starts.append(np.where(stds > 0, vector.centre + shifts, own_start))

    scores, ends = [], []
    for point in starts:
        vector.set(point)
        scores.append(_fit_restart(prior, learner))
        ends.append(vector.get())
    best = int(np.nanargmax(scores))
    gain = scores[best] - scores[0]
    if not gain > _PILOT_TOLERANCE:
        vector.set(own_start)
        return [f"None of {problem.n_restarts} random starts did better than the fit's own."]
    vector.set(ends[best])
    return [f"The best of {problem.n_restarts} random starts, as it gained {gain:,.1f} nats."]
