"""Cholesky factors of eight small matrices at once, one in each lane of a SIMD vector.

    L L' = B,      L_ij = (B_ij - sum_{t < j} L_it L_jt) / L_jj

The sums are taken for a tile of four rows and two columns at a time, which stays in registers.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import at, broadcast, inlined, maximum, subroutine

_TILE_HEIGHT = 4
_TILE_WIDTH = 2
# A squared pivot is raised to this share of its diagonal entry, so that a failure stays finite.
_PIVOT_FLOOR = 1e-30


class Factors(NamedTuple):
    """The memory for eight factorisations. Each array has a last axis for the lanes.

    Attributes:
        lower: (size, size + 1). The caller fills its lower triangle with B, and L replaces that.
            The spare column keeps the rows out of each other's cache lines.
        inverse_pivots: (size,), `1 / L_ii`.
        last_row: (size,), the last row of `L^-1`.
        min_pivot: (1,), the least squared pivot as a share of its diagonal entry of B.
    """

    lower: np.ndarray
    inverse_pivots: np.ndarray
    last_row: np.ndarray
    min_pivot: np.ndarray

    @classmethod
    def of_at_least(cls, n_rows: int) -> "Factors":
        """The size is `n_rows`, rounded up to whole tiles."""
        size = math.ceil(n_rows / _TILE_HEIGHT) * _TILE_HEIGHT
        return cls(simd.zeros(size, size + 1), simd.zeros(size), simd.zeros(size), simd.zeros(1))


@inlined
def dot(x: Any, z: Any, count: int) -> Any:
    """The dot product of the first `count` entries of two runs of vectors."""
    total = broadcast(0.0)
    for i in range(count):
        total += x[i] * z[i]
    return total


@inlined
def _eliminate(lower: Any, i: int, j: int) -> None:
    """Take the columns before j out of the tile whose corner is (i, j)."""
    # The tile's rows are a to d, and the rows p and q belong to its two columns.
    a, b, c, d = at(lower, i), at(lower, i + 1), at(lower, i + 2), at(lower, i + 3)
    p, q = at(lower, j), at(lower, j + 1)
    ap, bp, cp, dp = a[j], b[j], c[j], d[j]
    aq, bq, cq, dq = a[j + 1], b[j + 1], c[j + 1], d[j + 1]
    for t in range(j):
        ap -= a[t] * p[t]
        bp -= b[t] * p[t]
        cp -= c[t] * p[t]
        dp -= d[t] * p[t]
        aq -= a[t] * q[t]
        bq -= b[t] * q[t]
        cq -= c[t] * q[t]
        dq -= d[t] * q[t]
    a[j], b[j], c[j], d[j] = ap, bp, cp, dp
    a[j + 1], b[j + 1], c[j + 1], d[j + 1] = aq, bq, cq, dq


@subroutine
def factorise(factors: Factors) -> None:
    """Turn each B into L, and fill in the rest of `factors`."""
    lower = factors.lower
    size = len(lower)
    inverse_pivots = at(factors.inverse_pivots, 0)
    last_row = at(factors.last_row, 0)
    # Each diagonal entry waits in the place of the inverse pivot that will replace it.
    diagonal = inverse_pivots
    for i in range(size):
        diagonal[i] = at(lower, i)[i]
        last_row[i] = broadcast(0.0)
        # The tiles on the diagonal reach above it.
        for j in range(i + 1, i - i % _TILE_HEIGHT + _TILE_HEIGHT):
            at(lower, i)[j] = broadcast(0.0)

    min_pivot = broadcast(1.0)
    for top in range(0, size, _TILE_HEIGHT):
        bottom = top + _TILE_HEIGHT
        for left in range(0, bottom, _TILE_WIDTH):
            _eliminate(lower, top, left)
            for j in range(left, left + _TILE_WIDTH):
                if j > left:
                    for i in range(top, bottom):
                        at(lower, i)[j] -= at(lower, i)[left] * at(lower, j)[left]
                if j >= top:
                    square = maximum(at(lower, j)[j], _PIVOT_FLOOR * diagonal[j])
                    share = maximum(square / diagonal[j], 0.0)  # 0 for NaN too
                    min_pivot = simd.minimum(min_pivot, share)
                    inverse_pivots[j] = 1.0 / simd.sqrt(square)
                for i in range(top, bottom):
                    at(lower, i)[j] *= inverse_pivots[j]
    at(factors.min_pivot, 0)[0] = min_pivot

    # Back substitution for `L' u = e`, with e the last unit vector.
    last_row[size - 1] = broadcast(1.0)
    for i in range(size - 1, -1, -1):
        entry = last_row[i] * inverse_pivots[i]
        last_row[i] = entry
        row = at(lower, i)
        for j in range(i):
            last_row[j] -= row[j] * entry


@subroutine
def solve_lower(factors: Factors, vectors: Any) -> None:
    """Multiply each of `vectors` (count, size) by `L^-1`, in place."""
    lower = factors.lower
    inverse_pivots = at(factors.inverse_pivots, 0)
    for i in range(len(lower)):
        for index in range(len(vectors)):
            vector = at(vectors, index)
            vector[i] = (vector[i] - dot(at(lower, i), vector, i)) * inverse_pivots[i]
