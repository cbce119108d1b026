"""The nearest rows that a row does not bar.

A tree can keep to ranks below a limit. With folds as ranks, one search finds the nearest rows of
the lower folds and another those of the higher ones, however many rows a fold has of its own. Any
further barred rows are sifted out of ever longer lists. A fold that has many queries instead
repays a pass over the tree that marks all its barred rows.
"""

from typing import NamedTuple

import numpy as np

from scalegp._evaluation.folds import Folds
from scalegp._numerics.search import Tree
from scalegp._numerics.trees import build_tree
from scalegp._runtime.memory import chunk_rows, spans

_GROWTH = 4
# Marking so many members costs about as much as finding one neighbour the other way.
_MARKS_A_NEIGHBOUR = 8
# With fewer queries, the overhead of a search of their own would outweigh the gain.
_FEWEST_MARKED = 16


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


class _Side(NamedTuple):
    """A tree, and the rank in it of each fold."""

    tree: Tree
    rank_of_fold: np.ndarray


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
        self._sides = [_Side(build_tree(points, ranks[numbers]), ranks) for ranks in rankings]

    def nearest(self, queries: Queries, count: int) -> np.ndarray:
        """Places (q, count) in `members`, nearest first, and then -1 if there are too few."""
        found = np.empty((len(queries.rows), count), np.int64)
        is_waiting = np.ones(len(found), bool)
        for index in self._large_folds(queries, count):
            found[index] = self._by_marking(queries.take(index), count)
            is_waiting[index] = False
        rest = queries.take(np.flatnonzero(is_waiting))
        candidates = np.hstack([self._on_side(side, rest, count) for side in self._sides])
        found[is_waiting] = self._closest(rest.points, candidates, count, in_order=True)
        return found

    def _large_folds(self, queries: Queries, count: int) -> list[np.ndarray]:
        """The places of each set of queries that all bar the same, if there are many of them."""
        numbers = self._folds.number[queries.rows]
        distinct, sizes = np.unique(numbers, return_counts=True)
        is_large = sizes * count * _MARKS_A_NEIGHBOUR >= len(self._members)
        return [
            np.flatnonzero(numbers == number)
            for number in distinct[is_large & (sizes >= _FEWEST_MARKED)]
        ]

    def _by_marking(self, queries: Queries, count: int) -> np.ndarray:
        """For queries of one fold."""
        tree = self._sides[0].tree
        is_barred = self._folds.bars(queries.rows[:1], self._members[tree.order])
        slots = tree.barring(is_barred).nearest(queries.points, count)
        candidates = np.where(slots < 0, -1, tree.order[slots])
        return self._closest(queries.points, candidates, count, in_order=True)

    def _is_barred(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self._folds.bars(queries.rows[:, None], self._members[candidates])

    def _on_side(self, side: _Side, queries: Queries, count: int) -> np.ndarray:
        """The nearest allowed members (q, count) of lower rank, in no order, with -1 for none."""
        found = np.empty((len(queries.rows), count), np.int64)
        own_ranks = side.rank_of_fold[self._folds.number[queries.rows]]
        waiting = np.arange(len(found))
        asked = count
        while len(waiting):
            unsatisfied = []
            for part in spans(len(waiting), chunk_rows(asked)):
                index = waiting[part]
                some = queries.take(index)
                slots = side.tree.nearest(some.points, asked, before=own_ranks[index])
                candidates = side.tree.order[slots]
                candidates[(slots < 0) | self._is_barred(some, candidates)] = -1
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
