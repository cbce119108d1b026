"""Where to evaluate next, in the unit cube. It depends on the history and the seed alone.

The first points follow a Sobol sequence. Then each maximises expected improvement, given those
before it. Large batches come from Thompson sampling.
"""

import numpy as np
from botorch.acquisition import AcquisitionFunction
from scipy.spatial import KDTree
from scipy.stats import qmc

from scalegp._estimator.regressor import GPRegressor
from scalegp._runtime.settings import own_settings
from scalegp.bo._acquisition import avoiding_failures, best_first, local_maxima, log_improvement
from scalegp.bo._adapter import as_botorch
from scalegp.bo._history import History, allowed, visits
from scalegp.bo._space import Space
from scalegp.bo._surrogate import fit_surrogate
from scalegp.bo._thompson import thompson

_LEADERS = 5  # the best tried points, round which half of the candidates lie
_COLUMNS_MOVED = 20  # with many inputs, moving them all would seldom improve on a leader
_RAW_POINTS = 512
_RESTARTS = 6
# The cost of joint improvement grows fast with the points in flight; Thompson sampling's does not.
_MOST_IN_FLIGHT = 16
_THOMPSON_POINTS = 2**14


def _sobol(width: int, count: int, seed: int | np.random.Generator) -> np.ndarray:
    """`count` points, rounded up to a power of two, at which the sequence is balanced."""
    return qmc.Sobol(width, seed=seed).random_base2((count - 1).bit_length())


def _candidates(
    space: Space, leaders: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` points spread over the cube, and as many round the leaders, at several distances."""
    near = leaders[rng.integers(len(leaders), size=count)]
    is_moved = rng.random(near.shape) < max(_COLUMNS_MOVED / space.width, 0.1)
    directions = np.where(is_moved, rng.standard_normal(near.shape), 0)
    distances = 10 ** rng.uniform(-2.5, -0.5, (count, 1))
    near += directions * distances
    return space.snap(np.r_[_sobol(space.width, count, rng), near.clip(0, 1)])


def _spread_evenly(space: Space, history: History, count: int, seed: int) -> np.ndarray:
    # Rounding to whole numbers merges points, so there are plenty to spare.
    length = 2 * (len(history.taken) + count) + 256
    sequence = allowed(space.snap(_sobol(space.width, length, seed)), history, count)
    least_tried_first = np.argsort(visits(sequence, history.taken), kind="stable")
    return sequence[least_tried_first[:count]]


def _by_thompson(
    gp: GPRegressor, candidates: np.ndarray, history: History, count: int, rng: np.random.Generator
) -> np.ndarray:
    candidates = allowed(candidates, history, count)
    if len(history.valueless):
        to_failure, _ = KDTree(history.valueless).query(candidates)
        to_success, _ = KDTree(history.points).query(candidates)
        safe = candidates[to_failure > to_success]
        if len(safe) >= count:
            candidates = safe
    return candidates[thompson(gp, candidates, count, maximize=True, random_state=rng)]


def _most_promising(
    acquisition: AcquisitionFunction, space: Space, candidates: np.ndarray, history: History
) -> np.ndarray:
    """One point (1, width)."""
    candidates = best_first(acquisition, candidates)
    if space.continuous.any():
        starts = candidates[:_RESTARTS]
        found = space.snap(local_maxima(acquisition, starts))
        # Rounding moves a point, so a start may be better than where its search ended.
        finalists = best_first(acquisition, np.r_[found, starts])
        candidates = np.r_[finalists, candidates]
    return allowed(candidates, history, 1)[:1]


def propose(space: Space, history: History, count: int, n_initial: int, seed: int) -> np.ndarray:
    """`count` points (count, width). They are new ones for as long as the space has any."""
    n_taken = len(history.taken)
    values_differ = len(history.values) > 1 and np.ptp(history.values) > 0
    if n_taken < n_initial or not values_differ:
        return _spread_evenly(space, history, count, seed)

    rng = np.random.default_rng([seed, n_taken])
    gp = fit_surrogate(history.points, history.values, seed)
    gains = gp.predict(history.points)
    leaders = history.points[np.argsort(-gains, kind="stable")[:_LEADERS]]
    if count + len(history.pending) > _MOST_IN_FLIGHT:
        candidates = _candidates(space, leaders, max(_THOMPSON_POINTS, 4 * count), rng)
        return _by_thompson(gp, candidates, history, count, rng)

    model = as_botorch(gp)
    with own_settings():
        for _ in range(count):
            improvement = log_improvement(model, float(gains.max()), history.pending, rng)
            candidates = _candidates(space, leaders, _RAW_POINTS, rng)
            acquisition = avoiding_failures(improvement, history, candidates)
            point = _most_promising(acquisition, space, candidates, history)
            history = history._replace(pending=np.r_[history.pending, point])
    return history.pending[-count:]
