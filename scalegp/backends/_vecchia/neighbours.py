"""Which rows condition which: the random order, the search, and the sample of terms."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.trees import build_tree
from scalegp.kernels._covariance import Covariance

# Among evenly scattered rows on a map, under 1% of points exceed this with 30 neighbours.
_GAP_RATIO = 0.4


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


def sample_ranks(count: int, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """About `budget` places in the order, and how many places each stands for.

    The early rows are far apart and carry the long range, so half the budget thins out as 1 / rank.
    """
    if count <= budget:
        return np.arange(count), np.ones(count)
    early = budget / 2 / (1 + np.log(8 * count / budget))
    chance = (early / np.arange(1, count + 1) + budget / 2 / count).clip(max=1)
    ranks = np.flatnonzero(np.diff(np.floor(chance.cumsum()), prepend=0))
    weights = 1 / chance[ranks]
    thinned = weights > 1
    weights[thinned] *= (count - np.count_nonzero(~thinned)) / weights[thinned].sum()
    return ranks, weights


class Neighbourhood:
    """Rows in a seeded random order, searchable by a covariance's present length scales.

    Attributes:
        data: The rows, in the slots of the tree. Searches return positions in it.
    """

    @torch.no_grad()
    def __init__(self, covariance: Covariance, data: Batch, seed: int) -> None:
        self._covariance, self.seed, self.count = covariance, seed, len(data.y)
        points = covariance.coordinates(data.X).cpu().numpy()
        # A stream of its own: the same seed's plain permutation would undo a caller's shuffle.
        self.tree = build_tree(points, np.random.default_rng([seed, 1]).permutation(self.count))
        self.data, self.points = data.take(self.tree.order), points[self.tree.order]

    def in_given_order(self) -> np.ndarray:
        """The slot of each row, in the order in which the rows were given."""
        slots = np.empty_like(self.tree.order)
        slots[self.tree.order] = np.arange(self.count)
        return slots

    @torch.no_grad()
    def locate(self, X: Tensor) -> np.ndarray:
        """The tree's coordinates of X (q, d)."""
        return self.tree.snap(self._covariance.coordinates(X).cpu().numpy())

    def in_gap(self, points: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """Whether each point's nearest neighbour is not much nearer than its farthest."""
        offsets = self.points[neighbours] - points[:, None]
        squares = np.einsum("qkd,qkd->qk", offsets, offsets)
        return squares.min(1) > _GAP_RATIO**2 * squares.max(1)

    def outside(self, slots: np.ndarray, k: int, gap: int = 1) -> np.ndarray:
        """The k rows nearest each of `slots`, leaving out its block of `gap` slots."""
        start = slots - slots % gap
        return self.tree.nearest(self.points[slots], k, skip=(start, start + gap))

    def terms(self, k: int, budget: int) -> Conditionals:
        """About `budget` rows, each with its k nearest earlier ones."""
        ranks, weights = sample_ranks(self.count, budget)
        by_rank = np.zeros(self.count)
        by_rank[ranks] = weights
        by_slot = by_rank[self.tree.ranks]
        slots = np.flatnonzero(by_slot)
        neighbours = self.tree.nearest(self.points[slots], k, before=self.tree.ranks[slots])
        blocks = np.column_stack([neighbours, slots])
        # Keep only the rows in use. The spare last entry takes -1 to itself.
        used = np.zeros(self.count + 1, bool)
        used[blocks] = True
        place = used.cumsum() - 1
        place[-1] = -1
        return Conditionals(
            self.data.take(np.flatnonzero(used[:-1])), place[blocks], by_slot[slots]
        )
