"""A compiled gram matrix of kernel columns, each less its prediction from a few earlier ones.

Raw columns are so alike that float32 would lose their differences. Decorrelated in float64, they
survive it, at a small share of the cost of whitening them in full.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import LANES, at, broadcast, compiled
from scalegp._runtime.threads import in_parallel
from scalegp.backends._vecchia.conditionals import Formula, correlation, term

_TILE_ROWS = 2048
# `_fill` keeps this many sets of lanes in registers.
_GROUPS = 4
# Keeps the rows of a tile out of each other's cache lines.
_PADDING = 16


class Stencil(NamedTuple):
    """Points (M, d) in length scales, with earlier neighbours and weights on them, each (M, k)."""

    points: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray


@compiled
def _fill(formula: Formula, stencil: Stencil, X: Any, scale: Any, work: Any, tile: Any) -> None:
    (family, _, alpha), (points, neighbours, weights) = formula, stencil
    (own, scales, raw), (size, width) = work, points.shape
    for first in range(0, len(X), _GROUPS * LANES):
        for place in range(_GROUPS * LANES):
            (group, lane), row = divmod(place, LANES), min(first + place, len(X) - 1)
            scales[group, lane] = scale[row]
            for axis in range(width):
                own[group, axis, lane] = X[row, axis]
        for i in range(size):
            a = b = c = d = broadcast(0.0)
            for axis in range(width):
                z = points[i, axis]
                a, b = (
                    a + term(family, at(own, 0)[axis] - z),
                    b + term(family, at(own, 1)[axis] - z),
                )
                c, d = (
                    c + term(family, at(own, 2)[axis] - z),
                    d + term(family, at(own, 3)[axis] - z),
                )
            values = at(raw, i)
            values[0], values[1], values[2], values[3] = a, b, c, d
        values = at(raw, 0)
        for i in range(size * _GROUPS):
            values[i] = correlation(family, alpha, values[i])[0]
        for i in range(size):
            values = at(raw, i)
            a, b, c, d = values[0], values[1], values[2], values[3]
            for j in range(neighbours.shape[1]):
                w, other = weights[i, j], at(raw, neighbours[i, j])
                a, b, c, d = a - w * other[0], b - w * other[1], c - w * other[2], d - w * other[3]
            for group, total in enumerate((a, b, c, d)):
                place = i * tile.shape[1] + first + group * LANES
                simd.store_single(tile, place, total * at(scales, 0)[group])


def decorrelated_gram(
    formula: Formula, stencil: Stencil, X: np.ndarray, rest: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """`sum a a'` over the rows, for `a = scale * [decorrelated correlations at X, rest]`.

    `X` is (n, d) in length scales, `rest` (n, p) and `scale` (n,).
    """
    size, width = stencil.points.shape

    def add(part: slice) -> np.ndarray:
        work = simd.zeros(_GROUPS, width), simd.zeros(_GROUPS), simd.zeros(size, _GROUPS)
        count = size + rest.shape[1]
        tile = np.empty((count, _TILE_ROWS + _PADDING), np.float32)
        product, total = np.empty((count, count), np.float32), np.zeros((count, count))
        for first in range(part.start, part.stop, _TILE_ROWS):
            rows = slice(first, min(first + _TILE_ROWS, part.stop))
            _fill(formula, stencil, X[rows], scale[rows], work, tile)
            filled = tile[:, : rows.stop - first]
            filled[size:] = rest[rows].T * scale[rows]
            total += np.matmul(filled, filled.T, out=product)
        return total

    # Few tasks, as the page faults of their buffers cost as much as a tile.
    tiles = -(-len(X) // (2 * torch.get_num_threads() * _TILE_ROWS))
    first, *others = in_parallel(add, len(X), tiles * _TILE_ROWS)
    return sum(others, first)


def build() -> None:
    """Compile everything here, by running it on a few points."""
    stencil = Stencil(np.eye(2), np.zeros((2, 2), np.int64), np.zeros((2, 2)))
    decorrelated_gram(Formula(0, 1.0, 1.0), stencil, np.eye(2), np.eye(2), np.ones(2))
