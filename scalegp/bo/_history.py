"""What a search has tried: the ledger of its runs, and the same in units, as its model sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from scalegp._runtime.memory import chunk_rows, spans
from scalegp.bo._problem import Problem
from scalegp.bo._space import Pool, Space, visits, without

# As shares of a range. A told point settles a pending one that is within the first, or within the
# second if it reads as that one rounded.
_SETTLES_WITHIN = 0.02
_ROUNDED_WITHIN = 0.1
_SAME = 1e-9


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
        related: The histories of other campaigns.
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
    related: tuple["History", ...] = ()

    @property
    def taken(self) -> np.ndarray:
        """Every point, once for each time that it was proposed or told."""
        return np.r_[self.points, self.failed, self.pruned, self.pending]


def allowed(candidates: np.ndarray, history: History, count: int) -> np.ndarray:
    """At least `count` of the candidates (m, d), in their order. Equal ones count as several.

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
    left = left if len(left) else candidates  # every point has failed
    return np.resize(left, (max(count, len(left)), left.shape[1]))  # which repeats them in turn


def _half_of_last_digit(X: np.ndarray) -> np.ndarray:
    """0.05 for 1.2, and 5 for 80. A 5 at the end counts as a rounding too, so 2.5 for 85."""
    found = np.zeros(X.shape)
    for unit in np.outer(10.0 ** np.arange(-9, 9), [1, 5]).ravel():
        found[np.abs(X / unit - np.rint(X / unit)) < 1e-6] = unit / 2
    return found


def _offsets(space: Space, told: np.ndarray, known: np.ndarray) -> np.ndarray:
    """How far (n, m) each told point is from each known one; infinite if it cannot stand for it."""
    offsets = np.abs(space.encode(told)[:, None] - space.encode(known))
    is_rounding = np.abs(told[:, None] - known) <= 1.000001 * _half_of_last_digit(told)[:, None]
    is_close = (offsets < _SETTLES_WITHIN) | (
        is_rounding & (offsets < _ROUNDED_WITHIN) & space.is_continuous
    )
    distances = offsets.max(2)
    is_match = is_close.all(axis=2)
    if isinstance(space, Pool):
        # Another of the candidates is another run, however near it lies.
        is_match &= (space.rows_of(space.encode(told)) < 0)[:, None] | (distances < _SAME)
    return np.where(is_match, distances, np.inf)


def matches(space: Space, told: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a told row and a known one, each at most once, as many and as near as can be."""
    if not len(told) or not len(known):
        return np.zeros(0, int), np.zeros(0, int)
    # A long history may be told at once, of which few rows are near a known one.
    rows, costs = [], []
    for part in spans(len(told), chunk_rows(known.size)):
        offsets = _offsets(space, told[part], known)
        is_near = np.isfinite(offsets).any(axis=1)
        rows.append(part.start + np.flatnonzero(is_near))
        costs.append(offsets[is_near])
    # The root favours exact pairs, and of equal ones the earliest comes first.
    cost = np.sqrt(np.vstack(costs)) + _SAME * np.arange(len(known))
    first, second = linear_sum_assignment(cost.clip(max=1e3))
    is_pair = np.isfinite(cost[first, second])
    return np.concatenate(rows)[first[is_pair]], second[is_pair]


@dataclass(frozen=True, eq=False)
class Ledger:
    """The runs of one campaign, as numbers. It never changes.

    Attributes:
        X: The points (n, d) that were told, in order.
        Y: Their outcomes (n, k). One that is not finite failed, unless it is `awaited` (n, k).
        pending: The points (m, d) that were asked for, and have no outcome yet.
    """

    problem: Problem
    X: np.ndarray
    Y: np.ndarray
    awaited: np.ndarray
    pending: np.ndarray

    @classmethod
    def empty(cls, problem: Problem) -> "Ledger":
        points, results = np.empty((0, len(problem.parameters))), (0, len(problem.outcomes))
        return cls(problem, points, np.empty(results), np.empty(results, bool), points)

    def state(self) -> dict[str, np.ndarray]:
        awaited = self.awaited.astype(np.int8)
        return {"X": self.X, "Y": self.Y, "awaited": awaited, "pending": self.pending}

    @classmethod
    def restore(cls, problem: Problem, state: dict[str, np.ndarray]) -> "Ledger":
        return cls(problem, **state | {"awaited": state["awaited"].astype(bool)})

    @property
    def losses(self) -> np.ndarray:
        """The objectives (n, m), to be minimised."""
        return self.Y[:, : len(self.problem.objectives)] * self.problem.signs

    @property
    def measures(self) -> np.ndarray:
        """The outcomes (n, c) that have limits."""
        return self.Y[:, list(map(self.problem.outcomes.index, self.problem.limits))]

    @property
    def has_failed(self) -> np.ndarray:
        return (~np.isfinite(self.Y) & ~self.awaited).any(axis=1)

    def told(self, X: np.ndarray, Y: np.ndarray, is_given: np.ndarray) -> "Ledger":
        """With results Y (n, k), of which the outcomes that `is_given` (k,) marks count.

        They complete the runs that wait for them. Any others are new runs, or replicates.
        """
        waiting = np.flatnonzero(self.awaited[:, is_given].all(axis=1))
        rows, places = matches(self.problem.space, X, np.vstack([self.X[waiting], self.pending]))
        completes = places < len(waiting)
        completed = np.ix_(waiting[places[completes]], is_given)
        values, awaited = self.Y.copy(), self.awaited.copy()
        values[completed] = Y[rows[completes]][:, is_given]
        awaited[completed] = False
        new = np.setdiff1d(np.arange(len(X)), rows[completes])
        return Ledger(
            self.problem,
            np.vstack([self.X, X[new]]),
            np.vstack([values, Y[new]]),
            np.vstack([awaited, np.tile(~is_given, (len(new), 1))]),
            np.delete(self.pending, places[~completes] - len(waiting), axis=0),
        )

    def are_feasible(self) -> np.ndarray:
        """The real runs (n,) that have every outcome, and meet every constraint."""
        is_feasible = self.problem.are_allowed(self.X) & (self.problem.space.sources(self.X) == 0)
        for values, (low, high) in zip(self.measures.T, self.problem.limits.values(), strict=True):
            is_feasible &= (low <= values) & (values <= high)
        return np.isfinite(self.Y).all(axis=1) & is_feasible

    def history(self) -> History:
        """A run that failed in one outcome is left out of all, as its others are suspect."""
        problem, failed = self.problem, self.has_failed
        points = problem.space.encode(self.X)
        ends = np.array([problem.limits.get(one, (-np.inf, np.inf)) for one in problem.objectives])
        return History(
            points=points[~failed],
            losses=self.losses[~failed],
            measures=self.measures[~failed],
            limits=np.reshape(list(problem.limits.values()), (-1, 2)),
            failed=points[failed],
            pruned=points[:0],
            pending=problem.space.encode(self.pending),
            counts=problem.are_allowed(self.X[~failed]),
            worst=(ends * problem.signs[:, None]).max(axis=1),
        )
