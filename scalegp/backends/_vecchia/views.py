"""The ways in which a row can be near a point: in each term's metric, and at each scale.

In one metric for a whole sum, the shortest term would pick every neighbour, and a season or a
regional trend would never reach the prediction. So each term has a view of its own. A slow term
also needs rows that lie well apart, as does a point between clusters; thinned views, with one row
to a cell, supply those.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from scalegp._numerics.grid import NestedCells
from scalegp._numerics.search import NEVER
from scalegp._numerics.trees import build_tree
from scalegp.kernels._covariance import Covariance

# Takes standardised inputs (n, d) to coordinates in which near points are strongly correlated.
Metric = Callable[[Tensor], Tensor]

# Each thinned view has at most this share of the rows of the one before, and at least so many.
_THINNING = 1 / 6
_FEWEST_ROWS = 8
# In length scales. Rows that lie further apart than this say nothing about what is between them.
_WIDEST_CELL = 3.0


def metrics_of(covariance: Covariance, by_term: bool) -> list[tuple[Metric, float]]:
    """One for each term that varies, with its standard deviation; or one for the whole kernel."""
    terms = [term for term in covariance.terms() or [] if term.varying_factors]
    if not by_term or len(terms) < 2:
        return [(covariance.coordinates, 1.0)]
    return [(term.coordinates, term.typical_std()) for term in terms]


class OwnBars(Protocol):
    """Rows to avoid that differ from one of q points to the next."""

    def nearest(self, view: "View", points: np.ndarray, k: int) -> np.ndarray:
        """As `View.nearest`, among the rows that each point allows."""

    def take(self, index: np.ndarray) -> "OwnBars":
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
        barred: np.ndarray | OwnBars | None = None,
    ) -> np.ndarray:
        """The rows (q, k) nearest each point, with -1 for none. `barred` marks rows to avoid."""
        if not isinstance(barred, np.ndarray | None):
            return barred.nearest(self, points, k)
        tree = self.tree if barred is None else self.tree.barring(barred[self.rows])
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
