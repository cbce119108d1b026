"""Building a search tree: the compiled one, or where that cannot be built, one on SciPy's."""

import numpy as np
from scipy.spatial import KDTree

from scalegp._numerics.compilation import builds
from scalegp._numerics.search import LEAF, Tree
from scalegp._runtime.memory import chunk_rows, spans


def build_tree(points: np.ndarray, ranks: np.ndarray) -> Tree:
    """For points (n, d) with whole-number ranks (n,) below n."""
    if not builds("scalegp._numerics.compiled.kdtree"):
        return PlainTree(points, ranks)
    from scalegp._numerics.compiled.kdtree import CompiledTree

    return CompiledTree(points, ranks)


def _into_boxes(points: np.ndarray, members: np.ndarray, span: int) -> np.ndarray:
    """`members` in the order of `span` slots, halved again and again along the widest axis."""
    half = span // 2
    if span == LEAF:
        return members
    if len(members) <= half:
        return _into_boxes(points, members, half)
    inside = points[members]
    widest = np.abs(inside - inside.mean(0)).sum(0).argmax()
    members = members[inside[:, widest].argpartition(half)]
    return np.r_[
        _into_boxes(points, members[:half], half), _into_boxes(points, members[half:], half)
    ]


class PlainTree(Tree):
    """Asks SciPy for more and more neighbours, until enough of them are allowed."""

    def __init__(self, points: np.ndarray, ranks: np.ndarray) -> None:
        super().__init__(points)
        n_leaves = -(-len(points) // LEAF)
        self.order = _into_boxes(
            points, np.arange(len(points)), LEAF << (n_leaves - 1).bit_length()
        )
        self.ranks = ranks[self.order]
        self._whole = KDTree(points[self.order])

    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        found = np.full((len(points), count), -1)
        # Searching only the ranks below the next power of two keeps half the candidates allowed.
        _, exponents = np.frexp(limits[:, 0].clip(1, len(self.ranks)))
        for exponent in np.unique(exponents):
            slots = np.flatnonzero(self.ranks < 2.0**exponent)
            tree = self._whole if len(slots) == len(self.ranks) else KDTree(self._whole.data[slots])
            waiting = np.flatnonzero(exponents == exponent)
            asked = 0
            while len(waiting) and count and asked < len(slots):
                asked = min(max(2 * asked, count), len(slots))
                for part in spans(len(waiting), chunk_rows(asked)):
                    queries = waiting[part]
                    candidates = slots[tree.query(points[queries], range(1, asked + 1))[1]]
                    found[queries, :asked] = self._allowed(candidates, limits[queries])[:, :count]
                waiting = waiting[found[waiting, -1] < 0]
        return found

    def _allowed(self, candidates: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """The allowed `candidates` (q, m) of each query, in their order, and then -1."""
        before, skip_from, skip_to = limits.T[..., None]
        skipped = (skip_from <= candidates) & (candidates < skip_to)
        barred = skipped | (self.ranks[candidates] >= before)
        allowed_first = barred.argsort(axis=1, kind="stable")
        return np.take_along_axis(np.where(barred, -1, candidates), allowed_first, 1)
