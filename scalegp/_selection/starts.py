"""Starting values: the best of a few guesses, or an exact fit to a few rows (a pilot)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product

import numpy as np

from scalegp._selection import thresholds
from scalegp.backends._base import Learner
from scalegp.backends._exact.learning import exact_score, maximise_exact
from scalegp.backends._prior import Prior
from scalegp.backends._problem import Problem

_MOST_ITERATIONS = 500


def try_starts(prior: Prior, n_rows: int, evidence: Callable[[], float]) -> None:
    """Move to the best of a few starts: from too long a length scale, detail looks like noise.

    Only numbers that the user left open are varied. `evidence` is that of about `n_rows` rows.
    """
    vector = prior.vector(n_rows)
    guessed = vector.per_entry("guessed")
    is_lengthscale = guessed & (vector.roles == "lengthscale")
    is_noise = guessed & (vector.roles == "noise")
    typical = np.where(guessed, vector.centre, vector.get())
    starts = [vector.get()]
    for shorter, noisier in product(thresholds.LENGTHSCALE_SHIFTS, thresholds.NOISE_SHIFTS):
        starts.append(typical + np.select([is_lengthscale, is_noise], [shorter, noisier]))
    distinct = {start.tobytes(): start for start in starts}.values()

    def score(start: np.ndarray) -> float:
        vector.set(start)
        log_hyperprior, _ = prior.log_hyperprior(vector)
        return evidence() + log_hyperprior

    if len(distinct) > 1:
        vector.set(max(distinct, key=score))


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
            half = rows.take(slice(thresholds.PILOT_ROWS // 2))
            try_starts(prior, len(rows.y), exact_score(prior, half))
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
        try_starts(prior, len(rows.y), exact_score(prior, rows))
        maximise_exact(prior, rows, problem.checkpoint, max_iter=_MOST_ITERATIONS)


def has_few_rows(problem: Problem) -> bool:
    """Whether a pilot would hold them all."""
    return problem.rows.count <= thresholds.PILOT_ROWS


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
    score = learner.start_score(prior)
    if score is not None:
        try_starts(prior, problem.rows.count, score)
