"""Folds: which training rows are excluded when each is predicted. Its own fold always is.

Near folds exclude much the same rows. So the folds are halved again and again into `Branch`es, and
a row that every fold of a branch excludes is taken out once for all of them. That keeps the work
for overlapping folds, such as all the futures of a series, close to that of one factorisation.

The rows that a fold leaves must be enough to estimate the trend. With the trend's columns H made
orthonormal over all the rows, the rows B can go if `I - H_B' H_B` is positive definite. That is
sure if their leverages `|h_i|^2` sum to less than 1.

`FoldSearch` finds the nearest rows that a row does not exclude. A tree can keep to ranks below a
limit. With folds as ranks, one search finds the nearest rows of the lower folds and another those
of the higher ones, however many rows a fold has of its own. Any further excluded rows are sifted
out of ever longer lists. A fold that has many queries instead repays a pass over the tree that
marks all its excluded rows.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from scalegp._numerics.search import Tree, build_tree
from scalegp._runtime.memory import chunk_rows, spans

# The least share of what all the rows tell about the trend, in any direction, that must remain.
_LEAST_SHARE = 1e-10
# A line through fewer rows than this runs wild, and its errors would swamp the scores.
_ROWS_A_SLOPE = 5
_GROWTH = 4
# Marking so many members costs about as much as finding one neighbour the other way.
_MARKS_A_NEIGHBOUR = 8
# With fewer queries, the overhead of a search of their own would outweigh the gain.
_FEWEST_MARKED = 16


class Reach(NamedTuple):
    """For each of some rows, whether several folds exclude it. Both are exact for a single fold.

    Attributes:
        by_all: True only if all of them do.
        by_any: False only if none does.
    """

    by_all: np.ndarray
    by_any: np.ndarray


@dataclass(frozen=True, eq=False)
class Folds(ABC):
    """Rows are named by their positions.

    Attributes:
        number: (n,), each row's fold, below n. Rows of one fold are predicted together.
    """

    # Whether a fold excludes all those with higher numbers.
    is_nested: ClassVar[bool] = False
    number: np.ndarray

    @abstractmethod
    def excludes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each of the rows `predicted` excludes the one in `others`. They broadcast."""

    @abstractmethod
    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        """Which of the rows `others` are excluded by the rows `predicted`."""

    def first_half(self, predicted: np.ndarray) -> np.ndarray:
        """A mask that parts rows of several folds, and keeps each fold and its like together."""
        numbers = self.number[predicted]
        return numbers <= (numbers.min() + numbers.max()) // 2

    def among(self, rows: np.ndarray) -> Self:
        """The same folds for a table of only these rows."""
        _, number = np.unique(self.number[rows], return_inverse=True)
        return replace(self, number=number)

    def trunk(self, predicted: np.ndarray, watched: np.ndarray | None = None) -> "Branch":
        """The branch of all the rows `predicted`. It follows the rows `watched`, by default all."""
        if watched is None:
            watched = np.arange(len(self.number))
        return Branch.of(self, predicted, watched)


@dataclass(frozen=True, eq=False)
class Blocks(Folds):
    """Each fold excludes itself alone."""

    def excludes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.number[predicted] == self.number[others]

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        own = self.number[predicted]
        by_any = np.isin(self.number[others], own)
        return Reach(by_any & (own.min() == own.max()), by_any)


@dataclass(frozen=True, eq=False)
class Futures(Folds):
    """The folds are times, in their order, and each excludes itself and all later ones."""

    is_nested = True

    def excludes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        return self.number[others] >= self.number[predicted]

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        own = self.number[predicted]
        times = self.number[others]
        return Reach(by_all=times >= own.max(), by_any=times >= own.min())


@dataclass(frozen=True, eq=False)
class Discs(Folds):
    """The folds are places, and each excludes those within `radius`. The rows lie at `places`."""

    places: np.ndarray
    radius: float

    def excludes(self, predicted: np.ndarray, others: np.ndarray) -> np.ndarray:
        offsets = self.places[others] - self.places[predicted]
        return np.linalg.norm(offsets, axis=-1) <= self.radius

    def reach(self, predicted: np.ndarray, others: np.ndarray) -> Reach:
        """By the triangle inequality, from a ball that holds the predicted rows."""
        own = self.places[predicted]
        centre = (own.min(0) + own.max(0)) / 2
        spread = np.linalg.norm(own - centre, axis=1).max()
        distances = np.linalg.norm(self.places[others] - centre, axis=1)
        return Reach(distances + spread <= self.radius, distances - spread <= self.radius)

    def first_half(self, predicted: np.ndarray) -> np.ndarray:
        own = self.places[predicted]
        along = own[:, np.ptp(own, axis=0).argmax()]
        # The second condition matters if the middle rounds to the upper end.
        return (along <= (along.min() + along.max()) / 2) & (along < along.max())

    def among(self, rows: np.ndarray) -> Self:
        return replace(super().among(rows), places=self.places[rows])


@dataclass(frozen=True, eq=False)
class Branch:
    """Some folds, and what became of the rows that were pending before. All arrays are sorted.

    Attributes:
        predicted: The rows of these folds that are to be predicted.
        dropped: The other rows that all these folds exclude.
        pending: The rows that only some of them may exclude, and the predicted ones.
    """

    folds: Folds
    predicted: np.ndarray
    dropped: np.ndarray
    pending: np.ndarray

    @classmethod
    def of(cls, folds: Folds, predicted: np.ndarray, pending_before: np.ndarray) -> "Branch":
        reach = folds.reach(predicted, pending_before)
        is_predicted = np.isin(pending_before, predicted, assume_unique=True)
        is_dropped = reach.by_all & ~is_predicted
        is_pending = (reach.by_any | is_predicted) & ~is_dropped
        return cls(folds, predicted, pending_before[is_dropped], pending_before[is_pending])

    @property
    def is_one_fold(self) -> bool:
        """If so, only predicted rows are pending."""
        numbers = self.folds.number[self.predicted]
        return numbers.min() == numbers.max()

    def halves(self) -> list["Branch"]:
        in_first = self.folds.first_half(self.predicted)
        parts = self.predicted[in_first], self.predicted[~in_first]
        return [Branch.of(self.folds, part, self.pending) for part in parts]


def _keeps_trend(basis: np.ndarray, remaining: np.ndarray) -> bool:
    """Whether the rows in the mask `remaining` tell every coefficient."""
    rest = basis[remaining]
    return bool(remaining.any() and (np.linalg.eigvalsh(rest.T @ rest) > _LEAST_SHARE).all())


def _first_predictable(folds: Folds, basis: np.ndarray) -> int:
    """The number of the first of nested folds that has enough before it."""
    fewest_rows = 1 + _ROWS_A_SLOPE * max(basis.shape[1] - 1, 0)

    def has_enough(number: int) -> bool:
        earlier = folds.number < number
        return int(earlier.sum()) >= fewest_rows and _keeps_trend(basis, earlier)

    return bisect_left(range(folds.number.max() + 1), True, key=has_enough)


def _require_enough(branch: Branch, basis: np.ndarray, dropped_before: np.ndarray) -> None:
    dropped = np.r_[dropped_before, branch.dropped]
    at_most = np.r_[dropped, branch.pending]
    leverage = np.square(basis[at_most]).sum()
    if len(at_most) < len(basis) and leverage < 1 - _LEAST_SHARE:
        return
    remaining = np.ones(len(basis), bool)
    remaining[at_most] = False
    if _keeps_trend(basis, remaining):
        return
    if not branch.is_one_fold:
        for half in branch.halves():
            _require_enough(half, basis, dropped)
        return
    what = f"What is held out with training row {branch.predicted[0]} (from 0) leaves"
    if not remaining.any():
        raise ValueError(f"{what} no rows to predict it from. Hold out less.")
    raise ValueError(
        f"{what} rows that cannot tell all the slopes of the mean. Hold out less, or use "
        'mean="constant".'
    )


def predictable(folds: Folds, wanted: np.ndarray, trend: np.ndarray) -> np.ndarray:
    """A mask of the rows `wanted` that can be predicted, given the trend's columns (n, p).

    The first of nested folds never can. Any other fold that cannot is an error.
    """
    basis, _ = np.linalg.qr(trend)
    if not folds.is_nested:
        _require_enough(folds.trunk(np.unique(wanted)), basis, wanted[:0])
        return np.ones(len(wanted), bool)
    has_past = folds.number[wanted] >= _first_predictable(folds, basis)
    if not has_past.any():
        raise ValueError(
            "None of these rows has enough earlier ones to be predicted from. Check that time= "
            "names the right column, or use another hold_out."
        )
    return has_past


class Queries(NamedTuple):
    """Rows whose neighbours are wanted.

    Attributes:
        rows: (q,), their positions in the folds.
        points: (q, k), their coordinates.
    """

    rows: np.ndarray
    points: np.ndarray

    def take(self, index: np.ndarray) -> "Queries":
        return Queries(self.rows[index], self.points[index])


class FoldSearch:
    """Among the rows `members` (m,) of `folds`, whose coordinates are `points` (m, k)."""

    def __init__(self, folds: Folds, members: np.ndarray, points: np.ndarray) -> None:
        self._folds = folds
        self._members = members
        self._points = points
        numbers = folds.number[members]
        sizes = np.bincount(numbers, minlength=folds.number.max() + 1)
        # A fold's rank is the number of members that come before it.
        rankings = [sizes.cumsum() - sizes]
        if not folds.is_nested:
            rankings.append(len(members) - sizes.cumsum())
        self._sides = [(build_tree(points, ranks[numbers]), ranks) for ranks in rankings]

    def nearest(self, queries: Queries, count: int) -> np.ndarray:
        """Places (q, count) in `members`, nearest first, and then -1 if there are too few."""
        found = np.empty((len(queries.rows), count), np.int64)
        is_waiting = np.ones(len(found), bool)
        for index in self._large_folds(queries, count):
            found[index] = self._by_marking(queries.take(index), count)
            is_waiting[index] = False
        rest = queries.take(np.flatnonzero(is_waiting))
        candidates = np.hstack([self._on_side(*side, rest, count) for side in self._sides])
        found[is_waiting] = self._closest(rest.points, candidates, count, in_order=True)
        return found

    def _large_folds(self, queries: Queries, count: int) -> list[np.ndarray]:
        """The places of each set of queries that all exclude the same, if there are many."""
        numbers = self._folds.number[queries.rows]
        distinct, sizes = np.unique(numbers, return_counts=True)
        is_large = sizes * count * _MARKS_A_NEIGHBOUR >= len(self._members)
        return [
            np.flatnonzero(numbers == number)
            for number in distinct[is_large & (sizes >= _FEWEST_MARKED)]
        ]

    def _by_marking(self, queries: Queries, count: int) -> np.ndarray:
        """For queries of one fold."""
        tree, _ = self._sides[0]
        is_excluded = self._folds.excludes(queries.rows[:1], self._members[tree.order])
        slots = tree.excluding(is_excluded).nearest(queries.points, count)
        candidates = np.where(slots < 0, -1, tree.order[slots])
        return self._closest(queries.points, candidates, count, in_order=True)

    def _on_side(self, tree: Tree, ranks: np.ndarray, queries: Queries, count: int) -> np.ndarray:
        """The nearest allowed members (q, count) of lower rank, in no order, with -1 for none."""
        found = np.empty((len(queries.rows), count), np.int64)
        own_ranks = ranks[self._folds.number[queries.rows]]
        waiting = np.arange(len(found))
        asked = count
        while len(waiting):
            unsatisfied = []
            for part in spans(len(waiting), chunk_rows(asked)):
                index = waiting[part]
                some = queries.take(index)
                slots = tree.nearest(some.points, asked, before=own_ranks[index])
                candidates = tree.order[slots]
                is_excluded = self._folds.excludes(some.rows[:, None], self._members[candidates])
                candidates[(slots < 0) | is_excluded] = -1
                has_enough = (candidates >= 0).sum(1) >= count
                is_done = has_enough | (slots < 0).any(1)
                found[index[is_done]] = self._closest(
                    some.points[is_done], candidates[is_done], count
                )
                unsatisfied.append(index[~is_done])
            waiting = np.concatenate(unsatisfied)
            asked *= _GROWTH
        return found

    def _closest(
        self, points: np.ndarray, candidates: np.ndarray, count: int, *, in_order: bool = False
    ) -> np.ndarray:
        """The `count` of each point's `candidates` (q, c) that are nearest it."""
        if candidates.shape[1] == count and not in_order:
            return candidates
        squared_distances = np.where(candidates < 0, np.inf, 0.0)
        for of_members, of_points in zip(self._points.T, points.T, strict=True):
            squared_distances += np.square(of_members[candidates] - of_points[:, None])
        return np.take_along_axis(candidates, squared_distances.argsort(1)[:, :count], 1)
