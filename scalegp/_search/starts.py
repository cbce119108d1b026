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
from scalegp._search import thresholds
from scalegp._table.rows import Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Learned, Learner
from scalegp.backends._exact import ExactEvidence, maximise_exact
from scalegp.backends._problem import Prior, Problem

_MOST_ITERATIONS = 500


@torch.no_grad()
def shortest_shift(prior: Prior, X: Tensor) -> float:
    """The change in every log length scale after which adjacent rows of X are still correlated."""
    points = np.unique(prior.covariance.coordinates(X).cpu().numpy(), axis=0)
    if len(points) < 2:
        return thresholds.LEAST_SHORTENING
    distances, _ = KDTree(points).query(points[:: max(len(points) // 200, 1)], [2])
    shift = math.log(thresholds.SPACINGS_A_LENGTHSCALE * np.median(distances))
    return min(shift, thresholds.LEAST_SHORTENING)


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
    n_steps = math.ceil(-shortest / thresholds.SHORTENING_STEP)
    scales = [shifted(typical, "lengthscale", by) for by in np.linspace(0, shortest, n_steps + 1)]
    if noise is None:
        noises = thresholds.NOISE_SHIFTS
        starts = [current, *(shifted(start, "noise", by) for start in scales for by in noises)]
    else:
        starts = [np.where(vector.roles == "noise", math.log(noise), start) for start in scales]
    best = max(starts, key=score)

    # The peak of a periodogram may be a harmonic of the period, or a multiple of it.
    for place in np.flatnonzero(guessed & (vector.roles == "period")):
        starts = []
        for factor, sharper in product(thresholds.PERIOD_FACTORS, thresholds.SHAPE_SHIFTS):
            starts.append(shifted(best, "shape", sharper))
            starts[-1][place] += math.log(factor)
        best = max(starts, key=score)
    vector.set(best)


def _smaller_noise(prior: Prior, rows: Batch) -> float | None:
    """A noise to start again from, if adjacent rows agree too well for the one that was learned."""
    if not prior.noise.free or prior.pools is not None or len(rows.y) < thresholds.RETRY_FROM:
        return None
    X, y = rows.X.cpu().numpy(), rows.y.cpu().numpy()
    if X.shape[1] > thresholds.MAP_COLUMNS:
        return None
    _, pairs = KDTree(X).query(X, 2)
    semivariance = np.mean(np.diff(y[pairs]) ** 2) / 2
    if float(prior.noise().detach()) < thresholds.TOO_MUCH_NOISE * semivariance or not semivariance:
        return None
    return thresholds.RETRY_NOISE * semivariance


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
    vector = prior.vector(thresholds.PILOT_ROWS)
    longest = np.where(vector.roles == "lengthscale", thresholds.LONGEST_AFTER_PILOT, np.inf)
    faintest = np.where(vector.roles == "variance", thresholds.FAINTEST_AFTER_PILOT, -np.inf)
    vector.set(vector.centre + np.clip(vector.get() - vector.centre, faintest, longest))


def fit_pilot(prior: Prior, problem: Problem, *, warm: bool = False) -> float:
    """Fit `prior` roughly to a few random rows, and return the objective reached.

    `warm` says that its current values are a good start.
    """
    rows = problem.sample.take(slice(thresholds.PILOT_ROWS))
    with _networks_held(prior):
        if prior.is_held:
            return 0.0
        learn = partial(
            maximise_exact,
            prior,
            rows,
            problem.checkpoint,
            max_iter=thresholds.PILOT_ITERATIONS,
            tolerance=thresholds.PILOT_TOLERANCE,
        )
        if warm:
            trace = learn()
        else:
            evidence = ExactEvidence(prior, rows).value
            try_starts(prior, rows.X, evidence)
            trace = second_try(prior, learn(), rows, evidence, learn)
        _keep_within_reach(prior)
    return trace.history[-1]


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
    return problem.rows.count <= thresholds.PILOT_ROWS


def _closest_rows(problem: Problem) -> Batch:
    """Rows that are as closely spaced as any: all of them, or those around one."""
    data = problem.data
    if len(data.y) <= thresholds.SPACING_ROWS:
        return data
    distances = (data.X - problem.sample.X[0]).abs().amax(1)
    return data.take(distances.topk(thresholds.SPACING_ROWS, largest=False).indices)


def try_starts_of(learner: Learner, prior: Prior) -> None:
    """`try_starts`, by the learner's own objective if that is fit for it."""
    score = learner.start_score(prior)
    if score is not None:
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
        if float(prior.noise().detach()) <= thresholds.MOSTLY_NOISE:
            return
    try_starts_of(learner, prior)


def learn_from(prior: Prior, learner: Learner) -> Learned:
    """Learn. A kernel that the user named gets a `second_try`, as a chosen one has had."""
    problem = learner.problem
    learned = learner.learn(prior)
    started_afresh = problem.optimize and not (problem.chooses_kernel or problem.is_warm)
    if not started_afresh or _smaller_noise(prior, problem.sample) is None:
        return learned
    evidence = learner.start_score(prior)
    if evidence is None:
        return learned
    trace = second_try(
        prior, learned.trace, problem.sample, evidence, lambda: learner.learn(prior).trace
    )
    return replace(learned, trace=trace)


def _fit_roughly(prior: Prior, learner: Learner) -> float:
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
        scores.append(_fit_roughly(prior, learner))
        ends.append(vector.get())
    best = int(np.nanargmax(scores))
    gain = scores[best] - scores[0]
    if not gain > thresholds.PILOT_TOLERANCE:
        vector.set(own_start)
        return [f"None of {problem.n_restarts} random starts did better than the fit's own."]
    vector.set(ends[best])
    return [f"The best of {problem.n_restarts} random starts, as it gained {gain:,.1f} nats."]
