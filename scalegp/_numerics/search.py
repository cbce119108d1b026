"""Nearest-neighbour searches that can keep to earlier rows, or leave out a run of slots.

Vecchia's likelihood needs the first, and validation in gaps the second. Results are exact, and
those of a query do not depend on the others.
"""

import warnings
from abc import ABC, abstractmethod
from functools import cache
from importlib import import_module
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from scalegp._runtime.memory import chunk_rows, spans

# The number of slots in the smallest box.
LEAF = 32
# A rank later than any point's.
NEVER = np.iinfo(np.int64).max
# How many of a coordinate's 53 bits `snap` keeps.
_SNAPPED_BITS = 36
# From so many points, searching twice as fast repays the loading of compiled code.
_WORTH_COMPILING = 20_000


@cache
def _obstacle(module: str) -> str | None:
    """Why the module does not build, if it does not."""
    try:
        if import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        import_module(module).build()
    except Exception as error:  # numba and LLVM raise errors of many kinds
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    return None


@cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"scalegp's compiled code cannot be built ({obstacle}), so a much slower route runs. For "
        "full speed, leave NUMBA_DISABLE_JIT unset and install a numba that scalegp asks for.",
        stacklevel=2,
    )


def builds(module: str) -> bool:
    """Whether the module of this name compiles. The first call builds it, or loads it from disk."""
    obstacle = _obstacle(module)
    if obstacle is not None:
        _warn_once(obstacle)
    return obstacle is None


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

    def excluding(self, excluded: np.ndarray) -> Self:
        """A copy that never finds the slots marked in `excluded` (n,)."""
        changed = object.__new__(type(self))
        changed.__dict__.update(vars(self))
        changed._set_ranks(np.where(excluded, NEVER, self.ranks))
        return changed

    def _set_ranks(self, ranks: np.ndarray) -> None:
        self.ranks = ranks

    @abstractmethod
    def _nearest(self, points: np.ndarray, count: int, limits: np.ndarray) -> np.ndarray:
        """Each row of `limits` (q, 3) holds `before` and the two ends of `skip`."""


def build_tree(points: np.ndarray, ranks: np.ndarray) -> Tree:
    """For points (n, d) with whole-number ranks (n,)."""
    if not builds("scalegp._numerics.compiled.kdtree"):
        return PlainTree(points, ranks)
    from scalegp._numerics.compiled.kdtree import CompiledTree

    return CompiledTree(points, ranks)


def squared_distances(table: np.ndarray, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """From each of the points (q, d) to its `rows` (q, k) of `table` (n, d)."""
    offsets = table.take(rows, axis=0)
    offsets -= points[:, None]
    return np.einsum("qkd,qkd->qk", offsets, offsets)


class _SortingTree:
    """SciPy's `query`, by the compiled tree."""

    def __init__(self, points: np.ndarray) -> None:
        self._points = points
        self._tree = build_tree(points, np.zeros(len(points), np.int64))

    def query(self, points: np.ndarray, k: range) -> tuple[np.ndarray, np.ndarray]:
        rows = self._tree.order[self._tree.nearest(points, k[-1])]
        squared = squared_distances(self._points, points, rows)
        # As places in the flattened arrays, which are quicker to take.
        places = squared.argsort(axis=1)[:, k[0] - 1 :] + k[-1] * np.arange(len(points))[:, None]
        return np.sqrt(squared.take(places)), rows.take(places)


def sorting_tree(points: np.ndarray) -> KDTree | _SortingTree:
    """Its `query(points, k)` gives the distances and rows (q, len(k)) of the kth nearest."""
    if len(points) < _WORTH_COMPILING:
        return KDTree(points, balanced_tree=False, compact_nodes=False)
    return _SortingTree(points)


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
        excluded = skipped | (self.ranks[candidates] >= before)
        allowed_first = excluded.argsort(axis=1, kind="stable")
        return np.take_along_axis(np.where(excluded, -1, candidates), allowed_first, 1)
