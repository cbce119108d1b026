"""What a search has tried, in the unit cube, and which points it may therefore try next."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

_SAME_POINT = 1e-7


class History(NamedTuple):
    """Points, each set (rows, width), by what became of them.

    Attributes:
        points: Those that gave a value.
        values: Their values (rows,), to be minimised.
        failed: Those that gave none, and are taken never to give one.
        pruned: Those that gave none this time, which is no proof that they never will.
        pending: Those that are still running.
    """

    points: np.ndarray
    values: np.ndarray
    failed: np.ndarray
    pruned: np.ndarray
    pending: np.ndarray

    @property
    def taken(self) -> np.ndarray:
        """Every point, once for each time that it was proposed or told."""
        return np.r_[self.points, self.failed, self.pruned, self.pending]

    @property
    def valueless(self) -> np.ndarray:
        return np.r_[self.failed, self.pruned]


def visits(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How many times (m,) each of `points` (m, width) stands `among` those (n, width)."""
    return KDTree(among).query_ball_point(points, _SAME_POINT, return_length=True)


def _without(candidates: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    if not len(excluded):
        return candidates
    distances, _ = KDTree(excluded).query(candidates, distance_upper_bound=_SAME_POINT)
    return candidates[np.isinf(distances)]


def allowed(candidates: np.ndarray, history: History, count: int) -> np.ndarray:
    """At least `count` of the candidates (m, width), in their order.

    Tried points come back only when whole-number ranges have run out: first those that were pruned
    on their only try, and last those that failed.
    """
    _, first_places = np.unique(candidates, axis=0, return_index=True)
    distinct = candidates[np.sort(first_places)]
    pruned_again = history.pruned[visits(history.pruned, history.pruned) > 1]
    unavailable = np.r_[history.pending, history.failed]
    had_a_fair_try = np.r_[unavailable, history.points, pruned_again]
    for excluded in (history.taken, had_a_fair_try, unavailable, history.failed):
        left = _without(distinct, excluded)
        if len(left) >= count:
            return left
    every_point_failed = len(left) == 0
    if every_point_failed:
        left = distinct
    return np.resize(left, (max(count, len(left)), left.shape[1]))  # which repeats them in turn
