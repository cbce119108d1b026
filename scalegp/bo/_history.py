"""What a search has tried, in units, and which points it may therefore try next."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from scalegp._numerics.grid import label_rows

_SAME_POINT = 1e-9


class History(NamedTuple):
    """Points, each set (rows, d), by what became of them.

    Attributes:
        points: Those that gave a value.
        losses: Their objectives (rows, m), to be minimised. NaN is not known.
        measures: Their constrained outcomes (rows, c), likewise.
        limits: (c, 2), the least and the greatest that each of those may be.
        failed: Those that gave none, and are taken never to give one.
        pruned: Those that gave none this time, which is no proof that they never will.
        pending: Those that are still running.
        counts: Marks the `points` (rows,) that meet the constraints on the parameters.
        worst: The greatest loss (m,) of each objective that is of any use, or infinity.
    """

    points: np.ndarray
    losses: np.ndarray
    measures: np.ndarray
    limits: np.ndarray
    failed: np.ndarray
    pruned: np.ndarray
    pending: np.ndarray
    counts: np.ndarray
    worst: np.ndarray | float = np.inf

    @property
    def taken(self) -> np.ndarray:
        """Every point, once for each time that it was proposed or told."""
        return np.r_[self.points, self.failed, self.pruned, self.pending]

    @property
    def valueless(self) -> np.ndarray:
        return np.r_[self.failed, self.pruned]


def visits(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How many times (m,) each of `points` (m, d) stands `among` those (n, d)."""
    return KDTree(among).query_ball_point(points, _SAME_POINT, return_length=True)


def nearest_within(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where (m,) each of `points` (m, d) stands `among` those (n, d), or else -1."""
    distances, rows = KDTree(among).query(points, distance_upper_bound=_SAME_POINT)
    return np.where(np.isfinite(distances), rows, -1)


def without(candidates: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    return candidates[nearest_within(candidates, excluded) < 0] if len(excluded) else candidates


def distinct(points: np.ndarray) -> np.ndarray:
    """In the order of their first rows."""
    if not len(points):
        return points
    _, first_rows = np.unique(label_rows(points + 0.0), return_index=True)
    return points[np.sort(first_rows)]


def allowed(candidates: np.ndarray, history: History, count: int) -> np.ndarray:
    """At least `count` of the candidates (m, d), in their order.

    Tried points come back only when steps and levels have run out: first those that were pruned
    on their only try, and last those that failed.
    """
    pruned_again = history.pruned[visits(history.pruned, history.pruned) > 1]
    unavailable = np.r_[history.pending, history.failed]
    had_a_fair_try = np.r_[unavailable, history.points, pruned_again]
    for excluded in (history.taken, had_a_fair_try, unavailable, history.failed):
        left = without(candidates, excluded)
        if len(left) >= count:
            return left
    every_point_failed = len(left) == 0
    if every_point_failed:
        left = candidates
    return np.resize(left, (max(count, len(left)), left.shape[1]))  # which repeats them in turn
