"""Building a search tree: the compiled one, or where that cannot be built, one on SciPy's."""

import numpy as np
from scipy.spatial import KDTree

from scalegp._numerics.compilation import builds
from scalegp._numerics.search import LEAF, NEVER, Tree, root_span
from scalegp._runtime.memory import chunk_rows, spans


def build_tree(points: np.ndarray, ranks: np.ndarray) -> Tree:
    """For points (n, d) with whole-number ranks (n,)."""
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
    deviations = np.abs(inside - inside.mean(axis=0)).sum(axis=0)
    widest = deviations.argmax()
    members = members[inside[:, widest].argpartition(half)]
    lower = _into_boxes(points, members[:half], half)
    upper = _into_boxes(points, members[half:], half)
    return np.concatenate([lower, upper])


class PlainTree(Tree):
    """Asks SciPy for more and more neighbours, until enough of them are allowed."""

    def __init__(self, points: np.ndarray, ranks: np.ndarray) -> None:
        super().__init__(points)
        self.order = _into_boxes(points, np.arange(len(points)), root_span(len(points)))
        self.ranks = ranks[self.order]
        self._whole = KDTree(points[self.order])

    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        found = np.full((len(points), count), -1)
        if count == 0:
            return found
        # Searching only the ranks below the next power of two keeps half the candidates allowed.
        before = limits[:, 0].clip(1, self.ranks[self.ranks < NEVER].max(initial=0) + 1)
        _, exponents = np.frexp(before)
        for exponent in np.unique(exponents):
            slots = np.flatnonzero(self.ranks < 2.0**exponent)
            queries = exponents == exponent
            found[queries] = self._nearest_among(slots, points[queries], count, limits[queries])
        return found

    def _nearest_among(
        self, slots: np.ndarray, points: np.ndarray, count: int, limits: np.ndarray
    ) -> np.ndarray:
        """As `_nearest`, for queries that allow none but these `slots`."""
        if not len(slots):
            return np.full((len(points), count), -1)
        is_whole = len(slots) == len(self.ranks)
        tree = self._whole if is_whole else KDTree(self._whole.data[slots])
        found = np.full((len(points), count), -1)
        waiting = np.arange(len(points))
        n_asked = 0
        while len(waiting) and n_asked < len(slots):
            n_asked = min(max(2 * n_asked, count), len(slots))
            for part in spans(len(waiting), chunk_rows(n_asked)):
                queries = waiting[part]
                _, nearest = tree.query(points[queries], range(1, n_asked + 1))
                allowed = self._allowed(slots[nearest], limits[queries])
                found[queries, :n_asked] = allowed[:, :count]
            has_too_few = found[waiting, -1] < 0
            waiting = waiting[has_too_few]
        return found

    def _allowed(self, candidates: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """The allowed `candidates` (q, m) of each query, in their order, and then -1."""
        before, skip_from, skip_to = limits.T[..., None]
        skipped = (skip_from <= candidates) & (candidates < skip_to)
        barred = skipped | (self.ranks[candidates] >= before)
        allowed_first = barred.argsort(axis=1, kind="stable")
        return np.take_along_axis(np.where(barred, -1, candidates), allowed_first, 1)
