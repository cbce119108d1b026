"""Where to evaluate next, in units. It depends on the history and the seed alone.

The first points are spread evenly. Then each maximises the acquisition, given those before it. Once
that promises next to nothing, the search looks where it has not been.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.spatial import KDTree

from scalegp._runtime.devices import own_settings
from scalegp.bo._acquisition import Acquisition
from scalegp.bo._history import History, allowed
from scalegp.bo._space import Pool, Space, distinct, visits, without

_LEADERS = 5  # the best tried points, round which half of the candidates lie
_RAW_POINTS = 512
_RESTARTS = 3
_MOST_ITERATIONS = 40
_STEP = 1e-6  # of the finite differences
# A larger batch is chosen in this many rounds, from the best so many candidates.
_MOST_ROUNDS = 16
_SHORT_LIST = 4096
# A search has converged if its proposal is all but a tried point. It has too if that is expected to
# gain less than this, in stds of the gains, and is this near so many tried points.
_ALL_BUT_TRIED = 1e-5
_LEAST_PROMISE = 1e-3
_NEAR = 0.02
_CROWD = 2
# The least chance of working at which a run is made for the sake of next to nothing.
_WORTH_THE_RISK = 0.6
# Judgement. After so many runs, one more far from the others is unlikely to find anything. On
# 100,000 noisy rows of Hartmann-6, exploring raised a batch's mean value from -3.15 to -2.25.
_WELL_EXPLORED = 1000
# A point far from all others is the farthest of so many, or it would always be a corner.
_EXPLORED_POINTS = 64
_FEW_POINTS = 8


def _distances(space: Space, points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """From each of the points (m, d) to the nearest among those (n, d). Two levels are 1 apart."""
    if not space.is_category.any():
        return KDTree(among).query(points)[0]
    offsets = np.abs(points[:, None] - among[-_SHORT_LIST:])
    return np.linalg.norm(np.where(space.is_category, offsets > 0, offsets), axis=2).min(1)


def _spread_evenly(space: Space, history: History, count: int, seed: int) -> np.ndarray:
    # Rounding to steps merges points, so there are plenty to spare.
    length = 2 * (len(history.taken) + count) + 256
    sequence = space.spread(length, seed)
    if space.is_category.any() or isinstance(space, Pool):
        shuffled = space.spread(length + _EXPLORED_POINTS * count, seed + len(history.taken))
        if len(untried := distinct(without(shuffled, history.taken))) >= count:
            return _far_apart(space, untried, history.taken, count)
    if space.listed is not None:
        sequence = np.vstack([sequence, np.random.default_rng(seed).permutation(space.listed)])
    sequence = allowed(distinct(sequence), history, count)
    least_tried_first = np.argsort(visits(sequence, history.taken), kind="stable")
    return sequence[least_tried_first[:count]]


def _far_apart(space: Space, shuffled: np.ndarray, taken: np.ndarray, count: int) -> np.ndarray:
    """One from each of `count` groups: of those with the least tried levels, the farthest out."""
    for group in np.array_split(shuffled, count):
        group = group[:_EXPLORED_POINTS]
        repeats = ((group[:, None] == taken) & space.is_category).sum((1, 2))
        group = group[repeats == repeats.min()][:_FEW_POINTS]
        farthest = _distances(space, group, taken).argmax() if len(taken) else 0
        taken = np.vstack([taken, group[farthest]])
    return taken[-count:]


def _climb(
    acquisition: Callable[[np.ndarray], np.ndarray], space: Space, start: np.ndarray
) -> np.ndarray:
    """The local maximum (d,) from a point, over the ranges that have many values."""
    free = np.flatnonzero(space.is_fine)
    steps = _STEP * np.eye(space.width)[free]
    stencil = np.vstack([0 * start, steps, -steps])

    def with_slopes(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> tuple:
        point = start.copy()
        point[free] = values
        found = function(point + stencil)
        above, below = found[1 : 1 + len(free)], found[1 + len(free) :]
        return found[0], (above - below).T / (2 * _STEP)

    def slack(kind: int, order: int) -> Callable[[np.ndarray], np.ndarray]:
        return lambda values: with_slopes(lambda U: space.slacks(U)[kind], values)[order]

    constraints = [
        {"type": name, "fun": slack(kind, 0), "jac": slack(kind, 1)}
        for kind, name in enumerate(["ineq", "eq"])
        if space.slacks(start[None])[kind].size
    ]
    found = minimize(
        lambda values: with_slopes(lambda U: -acquisition(U), values),
        start[free],
        jac=True,
        method="SLSQP" if constraints else "L-BFGS-B",
        bounds=Bounds(0.0, 1.0),
        constraints=constraints,
        options={"maxiter": _MOST_ITERATIONS, "ftol": 1e-4},
    )
    point = start.copy()
    point[free] = np.nan_to_num(found.x).clip(0, 1)
    return point


def _best_first(acquisition: Acquisition, points: np.ndarray) -> np.ndarray:
    return points[np.argsort(-acquisition(points), kind="stable")]


def _candidates(
    acquisition: Acquisition, space: Space, history: History, count: int, rng: np.random.Generator
) -> np.ndarray:
    """`count` points spread over the space, and as many round the leaders; the best first."""
    leaders = acquisition.leaders(_LEADERS)
    leaders = leaders if len(leaders) else history.points
    for related in (one.points for one in history.related if len(one.points)):
        leaders = np.vstack([leaders, related[acquisition.gains(related).argmax(0)]])
    points = np.vstack([space.spread(count, rng), space.around(leaders, count, rng)])
    return _best_first(acquisition, points)


def _most_promising(
    acquisition: Acquisition, space: Space, history: History, rng: np.random.Generator
) -> np.ndarray:
    """Candidates (m, d), the best first."""
    candidates = _candidates(acquisition, space, history, _RAW_POINTS, rng)
    if not space.is_fine.all():
        # A level or a coarse step is improved by trying others.
        neighbours = space.around(candidates[:_RESTARTS], _RAW_POINTS, rng)
        candidates = _best_first(acquisition, np.vstack([candidates, neighbours]))
    if not space.is_fine.any():
        return candidates
    starts = allowed(distinct(candidates[: 8 * _RESTARTS]), history, 1)[:_RESTARTS]
    ends = [_climb(acquisition, space, start) for start in starts]
    if len(acquisition.objectives) == 1 and len(acquisition.feasible):
        # Near the end the acquisition's peak is too narrow to be found, and lies at the mean's.
        leader = acquisition.leaders(1)
        best = acquisition.gains(leader)[0]
        ends.append(_climb(lambda U: (acquisition.gains(U) - best)[:, 0] / _STEP, space, leader[0]))
    found = space.snap(np.array(ends))
    # Rounding moves a point, so a start may be better than where its search ended.
    return np.vstack([_best_first(acquisition, np.vstack([found, starts])), candidates])


def _has_converged(
    acquisition: Acquisition, space: Space, point: np.ndarray, history: History
) -> bool:
    distances = np.abs(history.taken - point).max(1)
    if distances.min() < _ALL_BUT_TRIED:
        return True
    if len(history.points) > _WELL_EXPLORED:
        return False
    promise = float(acquisition(point)[0]) / len(acquisition.objectives)
    if promise > math.log(_LEAST_PROMISE) or not len(acquisition.feasible):
        return False
    is_ahead = (acquisition.gains(point) > acquisition.gains(acquisition.leaders(1))).any(1).all()
    # At the edge of a region that fails, there is always a better point just beyond.
    if is_ahead and acquisition.log_working(point)[0] > math.log(_WORTH_THE_RISK):
        return False
    is_crowded = int(np.count_nonzero(distances < _NEAR)) >= _CROWD
    return is_crowded or promise < 3 * math.log(_LEAST_PROMISE)


def _unexplored(
    acquisition: Acquisition, space: Space, history: History, rng: np.random.Generator
) -> np.ndarray:
    """Any untried candidates (m, d), with those first that lie far out and are likely to count."""
    points = without(space.spread(_EXPLORED_POINTS, rng), history.taken)
    merits = _distances(space, points, history.taken) * np.exp(acquisition.log_chance(points) / 2)
    return points[np.argsort(-merits, kind="stable")]


def _next_point(
    acquisition: Acquisition,
    space: Space,
    history: History,
    short_list: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """(1, d)."""
    if short_list is None:
        candidates = _most_promising(acquisition, space, history, rng)
    else:
        candidates = _best_first(acquisition, short_list)
    point = allowed(candidates, history, 1)[:1]
    if _has_converged(acquisition, space, point, history):
        return np.vstack([_unexplored(acquisition, space, history, rng), point])[:1]
    return point


def _several_points(
    acquisition: Acquisition,
    history: History,
    short_list: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """(count, d): the best of each of so many random groups, which keeps them apart."""
    groups = np.array_split(rng.permutation(allowed(distinct(short_list), history, count)), count)
    return np.array([_best_first(acquisition, group)[0] for group in groups])


def _short_list(
    acquisition: Acquisition, space: Space, history: History, count: int, rng: np.random.Generator
) -> np.ndarray | None:
    """The candidates for a whole batch, unless each of its points is to be searched for."""
    size = max(_SHORT_LIST, 8 * count)
    if space.listed is None:
        is_large = count > _MOST_ROUNDS
        return _candidates(acquisition, space, history, size, rng)[:size] if is_large else None
    if len(space.listed) <= size:
        return space.listed
    untried = without(space.listed, history.taken)
    ranked = _best_first(acquisition, untried if len(untried) >= count else space.listed)
    # The best may all be alike, and lose their promise with the batch's first point.
    rest = ranked[size // 2 :]
    return np.vstack([ranked[: size // 2], rest[:: max(2 * len(rest) // size, 1)]])


def _can_be_modelled(history: History) -> bool:
    def varies(values: np.ndarray) -> bool:
        return len(np.unique(values[~np.isnan(values)])) > 1

    campaigns = [history, *history.related]
    values = np.vstack([np.hstack([one.losses, one.measures]) for one in campaigns])
    has_each_objective = (~np.isnan(history.losses)).any(axis=0).all()
    return bool(has_each_objective) and any(map(varies, values.T))


def propose(space: Space, history: History, count: int, n_initial: int, seed: int) -> np.ndarray:
    """`count` points (count, d). They are new ones for as long as the space has any."""
    n_taken = len(history.taken)
    # Other campaigns stand in for most of the first runs. The rest show whether they are related.
    n_related = min(sum(len(one.points) for one in history.related), n_initial * 2 // 3)
    if n_taken + n_related < n_initial or not _can_be_modelled(history):
        return _spread_evenly(space, history, count, seed)

    rng = np.random.default_rng([seed, n_taken])
    with own_settings():
        acquisition = Acquisition.of(space, history).believing(history.pending)
        short_list = _short_list(acquisition, space, history, count, rng)
        points = history.pending[:0]
        for share in np.array_split(range(count), min(count, _MOST_ROUNDS)):
            acquisition = acquisition.believing(points)
            if len(share) > 1 and short_list is not None:
                points = _several_points(acquisition, history, short_list, len(share), rng)
            else:
                points = _next_point(acquisition, space, history, short_list, rng)
            history = history._replace(pending=np.vstack([history.pending, points]))
    return history.pending[-count:]
