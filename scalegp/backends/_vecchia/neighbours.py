"""Which rows condition which: the random order, the search, and the sample of conditionals.

A random order is nearly as good as the maximin one (Guinness, 2018), and costs nothing.

In one metric for a whole sum, the shortest term would pick every neighbour, and a season or a
regional trend would never reach the prediction. So each term has a view of its own. A slow term
also needs rows that lie well apart, as does a point between clusters; thinned views, with one row
to a cell, supply those.
"""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import NestedCells
from scalegp._numerics.search import NEVER, build_tree, squared_distances
from scalegp._table.rows import Batch
from scalegp.kernels._covariance import Covariance

# Takes standardised inputs (n, d) to coordinates in which near points are strongly correlated.
Metric = Callable[[Tensor], Tensor]

# Each thinned view has at most this share of the rows of the one before, and at least so many.
_THINNING = 1 / 6
_FEWEST_ROWS = 8
# In length scales. Rows that lie further apart than this say nothing about what is between them.
_WIDEST_CELL = 3.0
# Where several views choose the neighbours, the main one has at least this share of them.
_MAIN_SHARE = 0.45
_PROBED_ROWS = 200
_ROW_BITS = 40  # of an integer that holds a row and its place
# This many neighbours take 0.5 GB.
_MOST_REMEMBERED = 2**26


def metrics_of(covariance: Covariance, by_term: bool) -> list[tuple[Metric, float]]:
    """One for each term that varies, with its standard deviation; or one for the whole kernel."""
    terms = [term for term in covariance.terms() or [] if term.varying_factors]
    if not by_term or len(terms) < 2:
        return [(covariance.coordinates, 1.0)]
    return [(term.coordinates, term.typical_std()) for term in terms]


class OwnExclusions(Protocol):
    """Rows to avoid that differ from one of q points to the next."""

    def nearest(self, view: "View", points: np.ndarray, k: int) -> np.ndarray:
        """As `View.nearest`, among the rows that each point allows."""

    def take(self, index: np.ndarray) -> "OwnExclusions":
        """For some of the points."""


class View:
    """Some rows, searchable in one metric.

    Attributes:
        points: Their coordinates, in the order of the tree's slots.
        rows: Which row stands in each slot.
    """

    def __init__(
        self, metric: Metric, points: np.ndarray, rows: np.ndarray, ranks: np.ndarray
    ) -> None:
        self.metric = metric
        self.tree = build_tree(points, ranks)
        self.points = points[self.tree.order]
        self.rows = rows[self.tree.order]

    @torch.no_grad()
    def locate(self, X: Tensor) -> np.ndarray:
        """The tree's coordinates of X (q, d)."""
        return self.tree.snap(self.metric(X).cpu().numpy())

    def nearest(
        self,
        points: np.ndarray,
        k: int,
        before: np.ndarray | int = NEVER,
        excluded: np.ndarray | OwnExclusions | None = None,
    ) -> np.ndarray:
        """The rows (q, k) nearest each point, with -1 for none. `excluded` marks rows to avoid."""
        if not isinstance(excluded, np.ndarray | None):
            return excluded.nearest(self, points, k)
        tree = self.tree if excluded is None else self.tree.excluding(excluded[self.rows])
        slots = tree.nearest(points, k, before)
        return np.where(slots < 0, -1, self.rows[slots])

    @cached_property
    def thinned(self) -> list["View"]:
        """Ever fewer of its rows, spread evenly: the earliest in each occupied cell."""
        cells = NestedCells(self.points)
        ranks = self.tree.ranks
        slot_of_rank = np.zeros(ranks.max() + 1, np.int64)
        slot_of_rank[ranks] = np.arange(len(ranks))
        first_ranks = ranks[cells.order]
        most_rows = int(_THINNING * len(ranks))
        views = []
        for level in cells.levels(most_rows):
            # On every level, as each one's starts count the cells of the one before.
            first_ranks = np.minimum.reduceat(first_ranks, level.starts)
            if level.width > _WIDEST_CELL or len(first_ranks) < _FEWEST_ROWS:
                break
            if len(first_ranks) <= most_rows:
                slots = slot_of_rank[first_ranks]
                views.append(View(self.metric, self.points[slots], self.rows[slots], first_ranks))
                most_rows = int(_THINNING * len(first_ranks))
        return views


class Conditionals(NamedTuple):
    """Factors of the likelihood, each the density of one row given its neighbours.

    Attributes:
        data: The rows that they involve.
        blocks: (n, k + 1) places in `data`: the neighbours, with -1 for none, then the row itself.
        weights: (n,) how many rows each stands for. They sum to the number of all rows.
    """

    data: Batch
    blocks: np.ndarray
    weights: np.ndarray

    def trimmed(self) -> "Conditionals":
        """With only the rows in use."""
        # The spare last entry takes -1 to itself.
        is_used = np.zeros(len(self.data.y) + 1, bool)
        is_used[self.blocks] = True
        new_place = is_used.cumsum() - 1
        new_place[-1] = -1
        used_rows = self.data.take(np.flatnonzero(is_used[:-1]))
        return Conditionals(used_rows, new_place[self.blocks], self.weights)

    def join(self, *others: "Conditionals") -> "Conditionals":
        """The factors of independent functions, as one likelihood."""
        every = self, *others
        starts = np.cumsum([0, *(len(one.data.y) for one in every[:-1])])
        blocks = [
            np.where(one.blocks < 0, -1, one.blocks + start)
            for one, start in zip(every, starts, strict=True)
        ]
        data = self.data.join(*(one.data for one in others))
        return Conditionals(data, np.vstack(blocks), np.hstack([one.weights for one in every]))


def sample_ranks(n_rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """About `size` places in the order, and how many places each stands for.

    The early rows are far apart and carry the long range. So half the sample is spread evenly,
    and the other half thins out as 1 / rank.
    """
    if n_rows <= size:
        return np.arange(n_rows), np.ones(n_rows)
    half = size / 2
    n_certain = half / (1 + np.log(8 * n_rows / size))
    chances = (n_certain / np.arange(1, n_rows + 1) + half / n_rows).clip(max=1)
    # Systematic sampling: a rank is taken whenever the summed chances pass a whole number.
    ranks = np.flatnonzero(np.diff(np.floor(chances.cumsum()), prepend=0))
    weights = 1 / chances[ranks]
    thinned = weights > 1
    weights[thinned] *= (n_rows - np.count_nonzero(~thinned)) / weights[thinned].sum()
    return ranks, weights


def _local_variation(view: View, std: float) -> float:
    """Roughly how much a term varies between a row and its fourth nearest."""
    points = view.points[:: max(len(view.points) // _PROBED_ROWS, 1)]
    slots = view.tree.nearest(points, min(5, len(view.points)))
    distances = np.linalg.norm(view.points[slots] - points[:, None], axis=2).max(1)
    return std**2 * float(-np.expm1(-distances).mean())


def _shares(total: int, weights: list[float]) -> np.ndarray:
    """Whole numbers that add up to `total`, in proportion to the weights."""
    ends = np.cumsum(weights) / sum(weights) * total
    return np.diff(ends.round().astype(int), prepend=0)


def first_distinct(candidates: np.ndarray, k: int) -> np.ndarray:
    """The first k different rows among each point's `candidates` (q, m), and then -1."""
    # A row and its place share one integer, as sorting values is far quicker than an argsort.
    bits = candidates.shape[1].bit_length()
    by_row = np.sort(candidates << bits | np.arange(candidates.shape[1]))
    rows, places = by_row >> bits, by_row & (2**bits - 1)
    is_new = np.diff(rows, prepend=-1) > 0
    by_place = np.sort(np.where(is_new, places << _ROW_BITS | rows, NEVER))[:, :k]
    return np.where(by_place == NEVER, -1, by_place & (2**_ROW_BITS - 1))


class Neighbourhood:
    """Rows in a seeded random order, searchable by a covariance that must then stay as it is.

    The main view is that of the term that varies most between adjacent rows. Its tree lays the
    rows out so that near ones are mostly side by side. A row's place in that layout is its slot,
    and its place in the random order is its rank. Without `by_term`, a sum has just one metric.

    Attributes:
        data: The rows, by slot. Searches return slots.
        points: Their coordinates (n, d) in the main view.
        order: The place of each among the rows as they were given.
    """

    _remembered: dict[tuple[str, int, bytes], np.ndarray] | None = None

    @torch.no_grad()
    def __init__(
        self, covariance: Covariance, data: Batch, seed: int, by_term: bool = True
    ) -> None:
        self.seed = seed
        self.count = len(data.y)
        # A stream of its own: the same seed's plain permutation would undo a caller's shuffle.
        ranks = np.random.default_rng([seed, 1]).permutation(self.count)
        given = np.arange(self.count)
        self._views = [
            (View(metric, metric(data.X).cpu().numpy(), given, ranks), std)
            for metric, std in metrics_of(covariance, by_term)
        ]
        if self.is_shared:
            self._views.sort(key=lambda pair: -_local_variation(*pair))
        self._main = self._views[0][0]
        self.metric = self._main.metric
        self.tree = self._main.tree
        self.points = self._main.points
        self.order = self._main.rows
        self.data = data.take(self.order)
        slots = self.in_given_order()
        for view, _ in self._views:
            view.rows = slots[view.rows]

    def with_targets(self, data: Batch) -> "Neighbourhood":
        """For rows with the same inputs, in the order given. It shares the trees."""
        changed = copy.copy(self)
        changed.data = data._replace(X=data.X[:, :0]).take(self.order)._replace(X=self.data.X)
        return changed

    def remembering(self) -> "Neighbourhood":
        """A copy that searches just once for the neighbours of its own rows, as do its copies."""
        changed = copy.copy(self)
        changed._remembered = {} if self._remembered is None else self._remembered
        return changed

    def forget(self) -> None:
        self._remembered = None

    def _once(
        self, kind: str, slots: np.ndarray, k: int, search: Callable[[], np.ndarray]
    ) -> np.ndarray:
        if self._remembered is None or self.count * k > _MOST_REMEMBERED:
            return search()
        key = kind, k, slots.tobytes()
        if key not in self._remembered:
            self._remembered[key] = search()
        return self._remembered[key]

    @property
    def is_shared(self) -> bool:
        """Whether several terms choose the neighbours."""
        return len(self._views) > 1

    def in_given_order(self) -> np.ndarray:
        """The slot of each row, in the order in which the rows were given."""
        slots = np.empty_like(self.order)
        slots[self.order] = np.arange(self.count)
        return slots

    def locate(self, X: Tensor) -> np.ndarray:
        """The main view's coordinates of X (q, d)."""
        return self._main.locate(X)

    def _nearest_first(self, points: np.ndarray, slots: np.ndarray) -> np.ndarray:
        by_distance = squared_distances(self.points, points, slots).argsort(axis=1, kind="stable")
        return np.take_along_axis(slots, by_distance, 1)

    def in_order(self, X: Tensor, k: int) -> np.ndarray:
        """The k neighbours of X (q, d), with the nearest in the main view first."""
        return self._nearest_first(self.locate(X), self.nearest(X, k, multiscale=self.is_shared))

    def gap_ratios(self, points: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """The distance to each point's nearest neighbour, over that to its farthest."""
        squared = squared_distances(self.points, points, neighbours)
        return np.sqrt(squared.min(1) / (squared.max(1) + 1e-300))

    def _other_views(self, thinned: bool) -> list[tuple[View, float]]:
        """With their weights. A term's standard deviation is shared among its scales."""
        others = []
        for view, std in self._views:
            scales = [view, *view.thinned] if thinned else [view]
            others += [(scale, std / len(scales)) for scale in scales if scale is not self._main]
        return others

    def closest(
        self,
        points: np.ndarray,
        k: int,
        before: np.ndarray | int = NEVER,
        excluded: np.ndarray | OwnExclusions | None = None,
        skip: tuple[np.ndarray | int, np.ndarray | int] = (0, 0),
    ) -> np.ndarray:
        """As `nearest`, for points that have been located, and in the main view alone."""
        if not isinstance(excluded, np.ndarray | None):
            return excluded.nearest(self._main, points, k)
        tree = self.tree if excluded is None else self.tree.excluding(excluded)
        return tree.nearest(points, k, before, skip)

    def nearest(
        self,
        X: Tensor | np.ndarray,
        k: int,
        *,
        multiscale: bool = False,
        before: np.ndarray | int = NEVER,
        skip: tuple[np.ndarray | int, np.ndarray | int] = (0, 0),
        excluded: np.ndarray | OwnExclusions | None = None,
    ) -> np.ndarray:
        """The slots (q, k) of the neighbours of X (q, d), with -1 for none.

        Args:
            X: Inputs; or as an array, the coordinates of a kernel that has just one metric.
            multiscale: Whether the thinned views choose some of them.
            before: For each point, the rank from which rows are passed over.
            skip: For each point, the start and the stop of a run of slots to pass over.
            excluded: Marks the slots (n,) that every point passes over. Or else it holds the
                exclusions of each point, and takes the place of `before` and `skip`.
        """

        def points_in(view: View) -> np.ndarray:
            return view.locate(X) if isinstance(X, Tensor) else view.tree.snap(X)

        points = points_in(self._main)
        closest = self.closest(points, k, before, excluded, skip)
        others = self._other_views(multiscale)
        if not others or k >= self.count:
            return closest

        start, stop = (np.reshape(end, (-1, 1)) for end in skip)
        quotas = _shares(int((1 - _MAIN_SHARE) * k), [weight for _, weight in others])
        candidates = []
        for (view, _), quota in zip(others, quotas, strict=True):
            if quota > 0:
                slots = view.nearest(points_in(view), quota, before, excluded)
                candidates.append(np.where((start <= slots) & (slots < stop), -1, slots))
        # The main view fills up what is left, with its nearest rows first.
        candidates.append(self._nearest_first(points, closest))
        return first_distinct(np.concatenate(candidates, 1), k)

    def outside(self, slots: np.ndarray, k: int, *, multiscale: bool = False) -> np.ndarray:
        """The k neighbours of each of `slots`, other than itself."""

        def search() -> np.ndarray:
            X = self.data.X[slots]
            return self.nearest(X, k, multiscale=multiscale, skip=(slots, slots + 1))

        return self._once(f"outside {multiscale}", slots, k, search)

    def conditionals_at(self, slots: np.ndarray, weights: np.ndarray, k: int) -> Conditionals:
        """Those rows, each with k earlier neighbours."""

        def search() -> np.ndarray:
            return self.nearest(self.data.X[slots], k, before=self.tree.ranks[slots])

        blocks = np.column_stack([self._once("earlier", slots, k, search), slots])
        return Conditionals(self.data, blocks, weights).trimmed()

    def conditionals(self, k: int, size: int) -> Conditionals:
        """A weighted sample of about `size` of them."""
        ranks, weights = sample_ranks(self.count, size)
        weight_by_rank = np.zeros(self.count)
        weight_by_rank[ranks] = weights
        weight_by_slot = weight_by_rank[self.tree.ranks]
        slots = np.flatnonzero(weight_by_slot)
        return self.conditionals_at(slots, weight_by_slot[slots], k)
