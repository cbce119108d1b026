"""Nearest-neighbour searches that can keep to earlier rows, or leave out a run of slots.

Vecchia's likelihood needs the first, and validation in gaps the second. Results are exact, and
those of a query do not depend on the others.
"""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

# The number of slots in the smallest box.
LEAF = 32
# A rank later than any point's.
NEVER = np.iinfo(np.int64).max
# How many of a coordinate's 53 bits `snap` keeps.
_SNAPPED_BITS = 36


def root_span(count: int) -> int:
    """The slots in the box that holds all `count` points: `LEAF` times a power of two."""
    span = LEAF
    while span < count:
        span *= 2
    return span


class Tree(ABC):
    """Sorts points (n, d), each with a rank, into slots.

    Every aligned run of `LEAF * 2^j` slots fills a box in space.

    Attributes:
        order: The point (n,) in each slot.
        ranks: The rank (n,) in each slot.
    """

    order: np.ndarray
    ranks: np.ndarray

    def __init__(self, points: np.ndarray) -> None:
        largest = max(-points.min(), points.max())
        _, exponent = np.frexp(largest)
        self._grain = 2.0 ** (exponent - _SNAPPED_BITS)

    def snap(self, points: np.ndarray) -> np.ndarray:
        """Drop the last digits, which depend on the batch and must not settle ties on a grid."""
        return np.rint(points / self._grain) * self._grain

    def nearest(
        self,
        points: np.ndarray,
        count: int,
        before: np.ndarray | int = NEVER,
        skip: tuple[np.ndarray | int, np.ndarray | int] = (0, 0),
    ) -> np.ndarray:
        """The slots (q, count) nearest each point, in no order, then -1 if there are too few.

        Only slots with a rank below `before`, and outside the range `skip`, are taken.
        """
        limits = np.empty((len(points), 3), np.int64)
        for column, limit in enumerate((before, *skip)):
            limits[:, column] = limit
        return self._nearest(np.ascontiguousarray(points), count, limits)

    def barring(self, barred: np.ndarray) -> Self:
        """A copy that never finds the slots marked in `barred` (n,)."""
        changed = object.__new__(type(self))
        changed.__dict__.update(vars(self))
        changed._set_ranks(np.where(barred, NEVER, self.ranks))
        return changed

    def _set_ranks(self, ranks: np.ndarray) -> None:
        self.ranks = ranks

    @abstractmethod
    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        """Each row of `limits` (q, 3) holds `before` and the two ends of `skip`."""
