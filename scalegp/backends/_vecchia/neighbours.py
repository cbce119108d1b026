"""Which rows condition which: the random order, the search, and the sample of conditionals.

A random order is nearly as good as the maximin one (Guinness, 2018), and costs nothing.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch
from scalegp._numerics.trees import build_tree
from scalegp.kernels._covariance import Covariance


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


class Neighbourhood:
    """Rows in a seeded random order, searchable by a covariance's present length scales.

    The search tree lays the rows out so that near ones are mostly side by side. A row's place in
    that layout is its slot, and its place in the random order is its rank.

    Attributes:
        data: The rows, by slot. Searches return slots.
        points: Their coordinates (n, d), in length scales.
    """

    @torch.no_grad()
    def __init__(self, covariance: Covariance, data: Batch, seed: int) -> None:
        self._covariance = covariance
        self.seed = seed
        self.count = len(data.y)
        points = covariance.coordinates(data.X).cpu().numpy()
        # A stream of its own: the same seed's plain permutation would undo a caller's shuffle.
        ranks = np.random.default_rng([seed, 1]).permutation(self.count)
        self.tree = build_tree(points, ranks)
        self.data = data.take(self.tree.order)
        self.points = points[self.tree.order]

    def in_given_order(self) -> np.ndarray:
        """The slot of each row, in the order in which the rows were given."""
        slots = np.empty_like(self.tree.order)
        slots[self.tree.order] = np.arange(self.count)
        return slots

    @torch.no_grad()
    def locate(self, X: Tensor) -> np.ndarray:
        """The tree's coordinates of X (q, d)."""
        return self.tree.snap(self._covariance.coordinates(X).cpu().numpy())

    def in_gap(self, points: np.ndarray, neighbours: np.ndarray, ratio: float) -> np.ndarray:
        """Whether each point's nearest neighbour is over `ratio` times as far as its farthest."""
        offsets = self.points[neighbours] - points[:, None]
        squared_distances = np.einsum("qkd,qkd->qk", offsets, offsets)
        return squared_distances.min(1) > ratio**2 * squared_distances.max(1)

    def outside(self, slots: np.ndarray, k: int, gap: int = 1) -> np.ndarray:
        """The k rows nearest each of `slots`, leaving out the run of `gap` slots that holds it."""
        start = slots - slots % gap
        return self.tree.nearest(self.points[slots], k, skip=(start, start + gap))

    def conditionals(self, k: int, size: int) -> Conditionals:
        """About `size` rows, each with its k nearest earlier ones."""
        ranks, weights = sample_ranks(self.count, size)
        weight_by_rank = np.zeros(self.count)
        weight_by_rank[ranks] = weights
        weight_by_slot = weight_by_rank[self.tree.ranks]
        slots = np.flatnonzero(weight_by_slot)
        neighbours = self.tree.nearest(self.points[slots], k, before=self.tree.ranks[slots])
        blocks = np.column_stack([neighbours, slots])
        # Keep only the rows in use. The spare last entry takes -1 to itself.
        is_used = np.zeros(self.count + 1, bool)
        is_used[blocks] = True
        new_place = is_used.cumsum() - 1
        new_place[-1] = -1
        used_rows = self.data.take(np.flatnonzero(is_used[:-1]))
        return Conditionals(used_rows, new_place[blocks], weight_by_slot[slots])
