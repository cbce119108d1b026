"""Starting values: the best of a few guesses, or an exact fit to a few rows (a pilot)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from scalegp._selection import thresholds
from scalegp.backends._base import Learner
from scalegp.backends._exact.learning import exact_score, maximise_exact
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem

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


def try_starts(prior: Prior, X: Tensor, evidence: Callable[[], float]) -> list[np.ndarray]:
    """Move to the best of several starts: from too long a length scale, detail looks like noise.

    Only numbers that the user left open are varied. `evidence` is that of rows like X (n, d).
    Returns the best start at each length scale, from the best down.
    """
    vector = prior.vector(len(X))
    guessed = vector.per_entry("guessed")
    current = vector.get()
    if not guessed.any():
        return [current]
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
    starts = [current]
    for shift in np.linspace(0, shortest, math.ceil(-shortest / thresholds.SHORTENING_STEP) + 1):
        scaled = shifted(typical, "lengthscale", shift)
        noises = [shifted(scaled, "noise", noisier) for noisier in thresholds.NOISE_SHIFTS]
        starts.append(max(noises, key=score))
    starts.sort(key=score, reverse=True)

    # The peak of a periodogram may be a harmonic of the period, or a multiple of it.
    for place in np.flatnonzero(guessed & (vector.roles == "period")):
        periods = []
        for factor, sharper in product(thresholds.PERIOD_FACTORS, thresholds.SHAPE_SHIFTS):
            periods.append(shifted(starts[0], "shape", sharper))
            periods[-1][place] += math.log(factor)
        starts[0] = max(periods, key=score)
    vector.set(starts[0])
    return starts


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
        if not warm:
            try_starts(prior, rows.X, exact_score(prior, rows))
        trace = maximise_exact(
            prior,
            rows,
            problem.checkpoint,
            max_iter=thresholds.PILOT_ITERATIONS,
            tolerance=thresholds.PILOT_TOLERANCE,
        )
        _keep_within_reach(prior)
    return trace.history[-1]


def fit_exactly(prior: Prior, problem: Problem) -> None:
    """Fit `prior` closely to the problem's sample, which had better be small."""
    rows = problem.sample
    with _networks_held(prior):
        try_starts(prior, rows.X, exact_score(prior, rows))
        maximise_exact(prior, rows, problem.checkpoint, max_iter=_MOST_ITERATIONS)


def has_few_rows(problem: Problem) -> bool:
    """Whether a pilot would hold them all."""
    return problem.rows.count <= thresholds.PILOT_ROWS


def _closest_rows(problem: Problem) -> Tensor:
    """Inputs that are as closely spaced as the rows: all of them, or those around one."""
    X = problem.data.X
    if len(X) <= thresholds.SPACING_ROWS:
        return X
    distances = (X - problem.sample.X[0]).abs().amax(1)
    return X[distances.topk(thresholds.SPACING_ROWS, largest=False).indices]


def try_starts_of(learner: Learner, prior: Prior) -> None:
    """`try_starts`, by the learner's own objective if that is fit for it."""
    score = learner.start_score(prior)
    if score is not None:
        try_starts(prior, _closest_rows(learner.problem), score)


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
