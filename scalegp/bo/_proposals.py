"""Where to evaluate next, in units. It depends on the history and the seed alone.

The first points are spread evenly. Then each maximises the acquisition, given those before it. Once
that promises next to nothing, the search looks where it has not been.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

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


@dataclass
class _Batch:
    """The choice of one batch. The points chosen so far are pending in its `history`."""

    space: Space
    history: History
    acquisition: Acquisition
    rng: np.random.Generator

    def _best_first(self, *points: np.ndarray) -> np.ndarray:
        stacked = np.vstack(points)
        return stacked[np.argsort(-self.acquisition(stacked), kind="stable")]

    def _candidates(self, count: int) -> np.ndarray:
        """`count` points spread over the space, and as many round the leaders; the best first."""
        leaders = self.acquisition.leaders(_LEADERS)
        leaders = leaders if len(leaders) else self.history.points
        for related in (one.points for one in self.history.related if len(one.points)):
            leaders = np.vstack([leaders, related[self.acquisition.gains(related).argmax(0)]])
        spread = self.space.spread(count, self.rng)
        return self._best_first(spread, self.space.around(leaders, count, self.rng))

    def _most_promising(self) -> np.ndarray:
        """Candidates (m, d), the best first."""
        acquisition, space = self.acquisition, self.space
        candidates = self._candidates(_RAW_POINTS)
        if not space.is_fine.all():
            # A level or a coarse step is improved by trying others.
            neighbours = space.around(candidates[:_RESTARTS], _RAW_POINTS, self.rng)
            candidates = self._best_first(candidates, neighbours)
        if not space.is_fine.any():
            return candidates
        starts = allowed(distinct(candidates[: 8 * _RESTARTS]), self.history, 1)[:_RESTARTS]
        ends = [_climb(acquisition, space, start) for start in starts]
        if len(acquisition.objectives) == 1 and len(acquisition.feasible):
            # Near the end the acquisition's peak is too narrow to be found, and lies at the mean's.
            gains, leader = acquisition.gains, acquisition.leaders(1)
            best = gains(leader)[0]
            ends.append(_climb(lambda U: (gains(U) - best)[:, 0] / _STEP, space, leader[0]))
        # Rounding moves a point, so a start may be better than where its search ended.
        return np.vstack([self._best_first(space.snap(np.array(ends)), starts), candidates])

    def _has_converged(self, point: np.ndarray) -> bool:
        acquisition, distances = self.acquisition, np.abs(self.history.taken - point).max(1)
        if distances.min() < _ALL_BUT_TRIED:
            return True
        if len(self.history.points) > _WELL_EXPLORED:
            return False
        promise = float(acquisition(point)[0]) / len(acquisition.objectives)
        if promise > math.log(_LEAST_PROMISE) or not len(acquisition.feasible):
            return False
        is_ahead = acquisition.gains(point) > acquisition.gains(acquisition.leaders(1))
        # At the edge of a region that fails, there is always a better point just beyond.
        if is_ahead.any(1).all() and acquisition.log_working(point)[0] > math.log(_WORTH_THE_RISK):
            return False
        is_crowded = int(np.count_nonzero(distances < _NEAR)) >= _CROWD
        return is_crowded or promise < 3 * math.log(_LEAST_PROMISE)

    def _unexplored(self) -> np.ndarray:
        """Any untried points (m, d), with those first that lie far out and are likely to count."""
        points = without(self.space.spread(_EXPLORED_POINTS, self.rng), self.history.taken)
        distances = _distances(self.space, points, self.history.taken)
        merits = distances * np.exp(self.acquisition.log_chance(points) / 2)
        return points[np.argsort(-merits, kind="stable")]

    def _short_list(self, count: int) -> np.ndarray | None:
        """The candidates for all `count` points, unless each is to be searched for."""
        size, listed = max(_SHORT_LIST, 8 * count), self.space.listed
        if listed is None:
            return self._candidates(size)[:size] if count > _MOST_ROUNDS else None
        if len(listed) <= size:
            return listed
        untried = without(listed, self.history.taken)
        ranked = self._best_first(untried if len(untried) >= count else listed)
        # The best may all be alike, and lose their promise with the batch's first point.
        rest = ranked[size // 2 :]
        return np.vstack([ranked[: size // 2], rest[:: max(2 * len(rest) // size, 1)]])

    def _next_points(self, short_list: np.ndarray | None, count: int) -> np.ndarray:
        """(count, d). Several are the best of so many random groups, which keeps them apart."""
        if short_list is not None and count > 1:
            shuffled = self.rng.permutation(allowed(distinct(short_list), self.history, count))
            return np.array([self._best_first(one)[0] for one in np.array_split(shuffled, count)])
        candidates = self._most_promising() if short_list is None else self._best_first(short_list)
        point = allowed(candidates, self.history, 1)[:1]
        return np.vstack([self._unexplored(), point])[:1] if self._has_converged(point) else point

    def choose(self, count: int) -> np.ndarray:
        """(count, d), in rounds, each of which believes in the points of those before."""
        short_list, points = self._short_list(count), self.history.pending[:0]
        for share in np.array_split(range(count), min(count, _MOST_ROUNDS)):
            self.acquisition = self.acquisition.believing(points)
            points = self._next_points(short_list, len(share))
            self.history = self.history._replace(pending=np.vstack([self.history.pending, points]))
        return self.history.pending[-count:]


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
    with own_settings():
        acquisition = Acquisition.of(space, history).believing(history.pending)
        rng = np.random.default_rng([seed, n_taken])
        return _Batch(space, history, acquisition, rng).choose(count)
