"""Compiled algebra on many small covariance blocks, each of a point and its neighbours.

A block B is ordered (neighbours, point). With `L L' = B` and u the last row of `L^-1`:

    u'y            is the point's standardised residual, given its neighbours
    -u / u_last    are the neighbours' kriging weights
    1 / u_last^2   is the variance that they leave

(Vecchia, 1988; Katzfuss and Guinness, 2021). A neighbour of -1 is absent, which is the same as
having an enormous noise. A round of blocks is solved at once, one in each lane of a SIMD vector.
"""

from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import (
    SIMD_WIDTH,
    Factors,
    at,
    broadcast,
    compiled,
    factorise,
    subroutine,
)
from scalegp._numerics.linalg import ABSENT_NOISE
from scalegp._runtime.devices import in_parallel
from scalegp.backends._vecchia.likelihood import Formula
from scalegp.kernels._compiled_profiles import axis_share, correlation
from scalegp.kernels._profiles import Family

# A thread's task has about this many entries in its blocks, but at least these rounds.
_NUMBERS_A_TASK = 2**19
_LEAST_ROUNDS_A_TASK = 8


class Points(NamedTuple):
    """Rows (n, width) of a `FormulaLayout`'s table, and noise variances (n,)."""

    coordinates: np.ndarray
    noise: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Points":
        return Points(self.coordinates[rows], self.noise[rows])


class Blocks(NamedTuple):
    """The memory for a round of blocks. Each array has a last axis for the lanes.

    Attributes:
        points: (width, size). Absent neighbours at the front make up the size.
        noise: (size,).
        spare_rows: (2, size).
        derivatives: The formula's stack of matrices, one on top of another, or nothing.
    """

    points: np.ndarray
    noise: np.ndarray
    spare_rows: np.ndarray
    derivatives: np.ndarray

    @classmethod
    def of(cls, factors: Factors, table: Points, n_matrices: int = 0) -> "Blocks":
        size = len(factors.lower)
        return cls(
            points=simd.zeros(table.coordinates.shape[1], size),
            noise=simd.zeros(size),
            spare_rows=simd.zeros(2, size),
            derivatives=simd.zeros(n_matrices * size, size + 1),
        )


class Kriged(NamedTuple):
    """What k neighbours say about each of q points.

    Attributes:
        weights: (q, k).
        variance: (q,) that is left, with the point's own noise.
        min_pivot: (q,), each block's least squared pivot as a share of its diagonal entry.
    """

    weights: np.ndarray
    variance: np.ndarray
    min_pivot: np.ndarray


def blocks_a_task(block_size: int) -> int:
    """How many blocks of this many rows one thread should take at a time."""
    rounds = _NUMBERS_A_TASK // (SIMD_WIDTH * (block_size + 1) ** 2)
    return SIMD_WIDTH * max(_LEAST_ROUNDS_A_TASK, rounds)


@subroutine
def gather(table: Points, own: Points, neighbours: Any, first: int, blocks: Blocks) -> None:
    """Load a round of the points `own`, from `first` on, with their `neighbours` in `table`."""
    points = blocks.points
    noise = blocks.noise
    width = len(points)
    last = len(noise) - 1
    n_padding = last - neighbours.shape[1]
    for lane in range(SIMD_WIDTH):
        # Spare lanes repeat the last point.
        query = min(first + lane, len(neighbours) - 1)
        for i in range(last):
            row = neighbours[query, i - n_padding] if i >= n_padding else -1
            noise[i, lane] = table.noise[row] if row >= 0 else ABSENT_NOISE
            for axis in range(width):
                points[axis, i, lane] = table.coordinates[row, axis]
        noise[last, lane] = own.noise[query]
        for axis in range(width):
            points[axis, last, lane] = own.coordinates[query, axis]


@subroutine
def fill(formula: Formula, blocks: Blocks, lower: Any) -> None:
    """Write the lower triangle of each B, and those of the derivatives if there is room for them.

    It works along one row at a time, so that the partial products stay in the nearest cache.
    """
    terms = formula.terms
    factors = formula.factors
    points = blocks.points
    derivatives = blocks.derivatives
    with_derivatives = len(derivatives) > 0
    size = len(lower)
    s = at(blocks.spare_rows, 0)
    for i in range(size):
        row = at(lower, i)
        for t in range(len(terms)):
            term = terms[t]
            if t == 0:
                product = row
            elif with_derivatives:
                product = at(derivatives, term.matrix * size + i)
            else:
                product = at(blocks.spare_rows, 1)
            variance = broadcast(term.variance)
            for j in range(i + 1):
                product[j] = variance

            for f in range(term.start, term.stop):
                factor = factors[f]
                family = factor.family
                alpha = factor.alpha
                # A stationary factor is 1 on the diagonal.
                count = i + 1 if family == Family.LINEAR else i
                # Four sums at once stay in registers. A block's size is a multiple of four.
                axes = range(factor.start, factor.stop)
                for j in range(0, count, 4):
                    a = b = c = d = broadcast(0.0)
                    for axis in axes:
                        x = at(points, axis)
                        a += axis_share(family, x[i], x[j])
                        b += axis_share(family, x[i], x[j + 1])
                        c += axis_share(family, x[i], x[j + 2])
                        d += axis_share(family, x[i], x[j + 3])
                    s[j], s[j + 1], s[j + 2], s[j + 3] = a, b, c, d

                if not with_derivatives:
                    for j in range(count):
                        product[j] *= correlation(family, alpha, s[j])[0]
                    continue

                # The product rule. This factor's derivatives take the product so far ...
                slopes = at(derivatives, factor.matrix * size + i)
                by_alphas = at(derivatives, (factor.matrix + 1) * size + i)
                values = s
                for j in range(count):
                    value, slope, by_alpha = correlation(family, alpha, s[j])
                    slopes[j] = product[j] * slope
                    if family == Family.RATIONAL or family >= Family.LABEL:
                        by_alphas[j] = product[j] * by_alpha
                    product[j] *= value
                    values[j] = value
                # ... and those of the earlier factors take this one.
                for matrix in range(factors[term.start].matrix, factor.matrix):
                    earlier = at(derivatives, matrix * size + i)
                    for j in range(i):
                        earlier[j] *= values[j]

            if t > 0:
                for j in range(i + 1):
                    row[j] += product[j]
        row[i] += at(blocks.noise, 0)[i]


@subroutine
def _record(factors: Factors, first: int, results: Kriged) -> None:
    """Write what the factors say of a round of points, from `first` on."""
    u = factors.last_row
    last = len(u) - 1
    n_points, n_neighbours = results.weights.shape
    for lane in range(min(SIMD_WIDTH, n_points - first)):
        query = first + lane
        pivot = 1 / u[last, lane]
        results.variance[query] = pivot * pivot
        results.min_pivot[query] = factors.min_pivot[0, lane]
        for i in range(n_neighbours):
            results.weights[query, i] = -pivot * u[last - n_neighbours + i, lane]


@compiled
def _krige(
    formula: Formula,
    table: Points,
    own: Points,
    neighbours: Any,
    blocks: Blocks,
    factors: Factors,
    results: Kriged,
) -> None:
    for first in range(0, len(neighbours), SIMD_WIDTH):
        gather(table, own, neighbours, first, blocks)
        fill(formula, blocks, factors.lower)
        factorise(factors)
        _record(factors, first, results)


def krige(formula: Formula, table: Points, own: Points, neighbours: np.ndarray) -> Kriged:
    """Predict each of the q points `own` from its `neighbours` (q, k) in `table`."""
    n_points, n_neighbours = neighbours.shape
    # Another memory layout would be compiled afresh.
    neighbours = np.ascontiguousarray(neighbours)
    results = Kriged(np.empty(neighbours.shape), np.empty(n_points), np.empty(n_points))

    def solve(part: slice) -> None:
        factors = Factors.of_at_least(n_neighbours + 1)
        blocks = Blocks.of(factors, table)
        outputs = Kriged(*(result[part] for result in results))
        _krige(formula, table, own.take(part), neighbours[part], blocks, factors, outputs)

    in_parallel(solve, n_points, blocks_a_task(n_neighbours))
    return results


@compiled
def _krige_each(
    formula: Formula,
    table: Points,
    noises: Any,
    own: Points,
    neighbours: Any,
    blocks: Blocks,
    filled: Any,
    factors: Factors,
    results: Kriged,
) -> None:
    lower = factors.lower
    n_points, n_neighbours = neighbours.shape
    n_padding = len(lower) - 1 - n_neighbours
    for first in range(0, n_points, SIMD_WIDTH):
        gather(table, own, neighbours, first, blocks)
        fill(formula, blocks, filled)
        for c in range(noises.shape[1]):
            for i in range(len(lower)):
                source, target = at(filled, i), at(lower, i)
                for j in range(i + 1):
                    target[j] = source[j]
            for lane in range(min(SIMD_WIDTH, n_points - first)):
                for i in range(n_neighbours):
                    place = n_padding + i
                    lower[place, place, lane] += noises[neighbours[first + lane, i], c]
            factorise(factors)
            of_one = Kriged(results.weights[c], results.variance[c], results.min_pivot[c])
            _record(factors, first, of_one)


def krige_each(
    formula: Formula, table: Points, noises: np.ndarray, own: Points, neighbours: np.ndarray
) -> Kriged:
    """`krige` with each column of `noises` (n, C) added to the table's.

    The results are (C, q, ...). The kernel's values, which are most of the work, are found once.
    """
    n_points, n_neighbours = neighbours.shape
    neighbours = np.ascontiguousarray(neighbours)

    def solve(part: slice) -> Kriged:
        factors = Factors.of_at_least(n_neighbours + 1)
        blocks, filled = Blocks.of(factors, table), simd.zeros(*factors.lower.shape[:2])
        shape = noises.shape[1], part.stop - part.start
        found = Kriged(np.empty((*shape, n_neighbours)), np.empty(shape), np.empty(shape))
        some = own.take(part)
        _krige_each(formula, table, noises, some, neighbours[part], blocks, filled, factors, found)
        return found

    parts = in_parallel(solve, n_points, blocks_a_task(n_neighbours))
    return Kriged(*(np.concatenate(each, 1) for each in zip(*parts, strict=True)))


def factors_of(formula: Formula, table: Points, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors (q, k, k) of blocks of `rows` (q, k), and their `min_pivot` (q,).

    Only their lower triangles have a meaning.
    """
    n_blocks, k = rows.shape
    lower, min_pivot = np.empty((n_blocks, k, k)), np.empty(n_blocks)
    last = table.take(rows[:, -1])
    last.noise[rows[:, -1] < 0] = ABSENT_NOISE

    def factorise_lanes(part: slice) -> None:
        factors = Factors.of_at_least(k)
        count = part.stop - part.start
        outputs = Kriged(np.empty((count, k - 1)), np.empty(count), min_pivot[part])
        others = np.ascontiguousarray(rows[part, :-1])
        _krige(formula, table, last.take(part), others, Blocks.of(factors, table), factors, outputs)
        lower[part] = factors.lower[-k:, -k - 1 : -1, :count].transpose(2, 0, 1)

    in_parallel(factorise_lanes, n_blocks, SIMD_WIDTH)
    return lower, min_pivot
