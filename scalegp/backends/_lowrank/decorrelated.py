"""A compiled gram matrix of kernel columns, each less its prediction from a few earlier ones.

    a_i(x) = c(z_i, x) - sum_j weight_ij c(z_neighbour_ij, x)

Raw columns are so alike that float32 would lose their differences. Decorrelated in float64, they
survive it, at a small share of the cost of whitening them in full. Those of a very smooth kernel
need float64 even then, which still saves the whitening.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import SIMD_WIDTH, at, broadcast, compiled
from scalegp._runtime.devices import in_parallel
from scalegp.kernels._compiled_profiles import axis_share, correlation
from scalegp.kernels._profiles import Family

_TILE_ROWS = 2048
# `_fill` keeps this many SIMD vectors of rows in registers, as a, b, c and d.
_GROUPS = 4
# Keeps the rows of a tile out of each other's cache lines.
_PADDING = 16
# Few tasks, as the page faults of their buffers cost as much as a tile.
_TASKS_A_THREAD = 2


class Stencil(NamedTuple):
    """A correlation, and how it is decorrelated.

    Attributes:
        family: A `Family`.
        alpha: Only the rational family reads it.
        points: (M, d), in length scales.
        neighbours: (M, k) earlier points.
        weights: (M, k) on those.
    """

    family: int
    alpha: float
    points: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray


class _Scratch(NamedTuple):
    """For the rows in hand: coordinates (groups, d), scales (groups,), correlations (M, groups)."""

    coordinates: np.ndarray
    scales: np.ndarray
    correlations: np.ndarray


@compiled
def _fill(stencil: Stencil, X: Any, scale: Any, scratch: _Scratch, tile: Any) -> None:
    """Write `scale * a_i(x)` into row i of the `tile`, with a column for each row of X."""
    family, alpha, points, neighbours, weights = stencil
    coordinates, scales, correlations = scratch
    size, width = points.shape
    for first in range(0, len(X), _GROUPS * SIMD_WIDTH):
        for place in range(_GROUPS * SIMD_WIDTH):
            group, lane = divmod(place, SIMD_WIDTH)
            # Spare lanes repeat the last row.
            row = min(first + place, len(X) - 1)
            scales[group, lane] = scale[row]
            for axis in range(width):
                coordinates[group, axis, lane] = X[row, axis]

        # The distances to every point, and then the correlations in their place.
        for i in range(size):
            a = b = c = d = broadcast(0.0)
            for axis in range(width):
                z = points[i, axis]
                a += axis_share(family, at(coordinates, 0)[axis], z)
                b += axis_share(family, at(coordinates, 1)[axis], z)
                c += axis_share(family, at(coordinates, 2)[axis], z)
                d += axis_share(family, at(coordinates, 3)[axis], z)
            values = at(correlations, i)
            values[0], values[1], values[2], values[3] = a, b, c, d
        values = at(correlations, 0)
        for i in range(size * _GROUPS):
            values[i] = correlation(family, alpha, values[i])[0]

        for i in range(size):
            values = at(correlations, i)
            a, b, c, d = values[0], values[1], values[2], values[3]
            for j in range(neighbours.shape[1]):
                weight = weights[i, j]
                earlier = at(correlations, neighbours[i, j])
                a -= weight * earlier[0]
                b -= weight * earlier[1]
                c -= weight * earlier[2]
                d -= weight * earlier[3]
            for group, total in enumerate((a, b, c, d)):
                place = i * tile.shape[1] + first + group * SIMD_WIDTH
                simd.store(tile, place, total * at(scales, 0)[group])


def decorrelated_gram(
    stencil: Stencil, X: np.ndarray, rest: np.ndarray, scale: np.ndarray, dtype: type
) -> np.ndarray:
    """`sum v v'` over the rows, (M + p, M + p), for `v = scale * [a(x), rest]`.

    `X` is (n, d) in length scales, `rest` (n, p) and `scale` (n,). Products are in `dtype`.
    """
    size, width = stencil.points.shape
    n_columns = size + rest.shape[1]

    def add(part: slice) -> np.ndarray:
        scratch = _Scratch(
            simd.zeros(_GROUPS, width), simd.zeros(_GROUPS), simd.zeros(size, _GROUPS)
        )
        tile = np.empty((n_columns, _TILE_ROWS + _PADDING), dtype)
        product = np.empty((n_columns, n_columns), dtype)
        total = np.zeros((n_columns, n_columns))
        for first in range(part.start, part.stop, _TILE_ROWS):
            rows = slice(first, min(first + _TILE_ROWS, part.stop))
            _fill(stencil, X[rows], scale[rows], scratch, tile)
            filled = tile[:, : rows.stop - first]
            filled[size:] = rest[rows].T * scale[rows]
            total += np.matmul(filled, filled.T, out=product)
        return total

    n_tasks = _TASKS_A_THREAD * torch.get_num_threads()
    tiles_a_task = math.ceil(len(X) / (n_tasks * _TILE_ROWS))
    first, *others = in_parallel(add, len(X), tiles_a_task * _TILE_ROWS)
    return sum(others, first)


def build() -> None:
    """Compile everything here, by running it on a few points."""
    neighbours = np.zeros((2, 2), np.int64)
    stencil = Stencil(int(Family.GAUSSIAN), 1.0, np.eye(2), neighbours, np.zeros((2, 2)))
    decorrelated_gram(stencil, np.eye(2), np.eye(2), np.ones(2), np.float32)
