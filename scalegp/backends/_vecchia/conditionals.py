"""Compiled algebra on many small covariance blocks, each a point and its neighbours.

A block B is ordered (neighbours, point), with `L L' = B` and `u = L^-T e` for the last unit vector
e. Then `u'y` is the point's standardised residual given its neighbours, and `-u / u_last` are their
kriging weights. A neighbour of -1 is absent, which is the same as having an enormous noise.
"""

from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import (
    LANES,
    at,
    broadcast,
    compiled,
    exp_neg,
    inlined,
    maximum,
    sqrt,
)
from scalegp._numerics.linalg import ABSENT_NOISE
from scalegp._runtime.threads import in_parallel
from scalegp.kernels._profiles import Family

_NUMBERS_AT_ONCE = 2**19


class Points(NamedTuple):
    """Coordinates (n, d), in units of the length scales, and noise variances (n,)."""

    coordinates: np.ndarray
    noise: np.ndarray


class Formula(NamedTuple):
    """A stationary kernel. `family` is a `Family`, and only the rational one reads `alpha`."""

    family: int
    variance: float
    alpha: float


class _Scratch(NamedTuple):
    points: np.ndarray
    noise: np.ndarray
    factor: np.ndarray
    inverse_pivots: np.ndarray
    u: np.ndarray
    min_pivot: np.ndarray

    @classmethod
    def of(cls, n_neighbours: int, width: int) -> "_Scratch":
        size = -(-(n_neighbours + 1) // 4) * 4
        shapes = (size, width), (size,), (size, size + 1), (size,), (size,), (1,)
        return cls(*(simd.zeros(*shape) for shape in shapes))


@inlined
def correlation(family: int, alpha: float, r: Any) -> tuple[Any, Any, Any]:
    """c, `c'(rho) / rho` and `dc / d log alpha` at `r = rho^2`. For L1: c and c' at `r = rho`."""
    zero = broadcast(0.0)
    if family == Family.CAUCHY:
        value = 1.0 / (1.0 + r)
        return value, -2.0 * value * value, zero
    if family == Family.RATIONAL:
        base = 1.0 + r * (0.5 / alpha)
        power = alpha * simd.log(base)
        value = exp_neg(power)
        return value, zero - value / base, value * (0.5 * r / base - power)
    if family == Family.GAUSSIAN or family == Family.LAPLACIAN:
        value = exp_neg(r * (0.5 if family == Family.GAUSSIAN else 1.0))
        return value, zero - value, zero
    a = sqrt(r * family)
    fall = exp_neg(a)
    if family == Family.MATERN_1_2:
        return fall, zero - fall / maximum(a, 1e-100), zero
    linear = fall + a * fall
    if family == Family.MATERN_3_2:
        return linear, -3.0 * fall, zero
    return linear + r * (5 / 3) * fall, linear * (-5 / 3), zero


@inlined
def term(family: int, gap: Any) -> Any:
    """One axis's share of the r that `correlation` takes."""
    return simd.absolute(gap) if family == Family.LAPLACIAN else gap * gap


@inlined
def _distance(family: int, x: Any, z: Any, width: int) -> Any:
    total = broadcast(0.0)
    for axis in range(width):
        total += term(family, x[axis] - z[axis])
    return total


@compiled
def _gather(table: Points, own: Points, neighbours: Any, first: int, work: _Scratch) -> None:
    """Load the blocks of eight points from `first`. Spare lanes repeat the last point."""
    points, noise, (size, width) = work.points, work.noise, work.points.shape[:2]
    absent = size - 1 - neighbours.shape[1]
    for lane in range(LANES):
        query = min(first + lane, len(neighbours) - 1)
        for i in range(size - 1):
            row = neighbours[query, i - absent] if i >= absent else -1
            noise[i, lane] = table.noise[row] if row >= 0 else ABSENT_NOISE
            for axis in range(width):
                points[i, axis, lane] = table.coordinates[row, axis]
        noise[size - 1, lane] = own.noise[query]
        for axis in range(width):
            points[size - 1, axis, lane] = own.coordinates[query, axis]


@inlined
def _eliminate(factor: Any, i: int, j: int) -> None:
    """Take the earlier columns out of a tile of four rows and two columns, held in registers."""
    a, b, c, d = at(factor, i), at(factor, i + 1), at(factor, i + 2), at(factor, i + 3)
    p, q, k = at(factor, j), at(factor, j + 1), j + 1
    ap, bp, cp, dp, aq, bq, cq, dq = a[j], b[j], c[j], d[j], a[k], b[k], c[k], d[k]
    for t in range(j):
        ap, bp, cp, dp = ap - a[t] * p[t], bp - b[t] * p[t], cp - c[t] * p[t], dp - d[t] * p[t]
        aq, bq, cq, dq = aq - a[t] * q[t], bq - b[t] * q[t], cq - c[t] * q[t], dq - d[t] * q[t]
    a[j], b[j], c[j], d[j], a[k], b[k], c[k], d[k] = ap, bp, cp, dp, aq, bq, cq, dq


@compiled
def _factorise(work: _Scratch, variance: float) -> None:
    """Finish the blocks, turn them into L, and find u and the least relative squared pivot."""
    factor, size, least = work.factor, len(work.factor), broadcast(1.0)
    noise, inverse, u = at(work.noise, 0), at(work.inverse_pivots, 0), at(work.u, 0)
    for i in range(size):
        at(factor, i)[i], u[i] = noise[i] + variance, broadcast(0.0)
        for j in range(i + 1, (i | 3) + 1):
            at(factor, i)[j] = broadcast(0.0)
    for i in range(0, size, 4):
        for j in range(0, i + 4, 2):
            _eliminate(factor, i, j)
            for k in range(j, j + 2):
                if k > j:
                    for row in range(i, i + 4):
                        at(factor, row)[k] -= at(factor, row)[j] * at(factor, k)[j]
                if k >= i:
                    square = maximum(at(factor, k)[k], 1e-30 * variance)
                    least = simd.minimum(least, square / (noise[k] + variance))
                    inverse[k] = 1.0 / sqrt(square)
                for row in range(i, i + 4):
                    at(factor, row)[k] *= inverse[k]
    at(work.min_pivot, 0)[0], u[size - 1] = least, broadcast(1.0)
    for i in range(size - 1, -1, -1):
        entry, above = u[i] * inverse[i], at(factor, i)
        u[i] = entry
        for j in range(i):
            u[j] -= above[j] * entry


@compiled
def _krige(
    formula: Formula, table: Points, own: Points, neighbours: Any, work: _Scratch, results: Any
) -> None:
    (family, variance, alpha), (size, width) = formula, work.points.shape[:2]
    (weights, remaining, min_pivot), u, count = results, work.u, neighbours.shape[1]
    for first in range(0, len(neighbours), LANES):
        _gather(table, own, neighbours, first, work)
        for i in range(size):
            row, point = at(work.factor, i), at(work.points, i)
            for j in range(i):
                row[j] = _distance(family, point, at(work.points, j), width)
            for j in range(i):
                row[j] = variance * correlation(family, alpha, row[j])[0]
        _factorise(work, variance)
        for lane in range(min(LANES, len(neighbours) - first)):
            query, pivot = first + lane, 1 / u[size - 1, lane]
            remaining[query], min_pivot[query] = pivot**2, work.min_pivot[0, lane]
            for i in range(count):
                weights[query, i] = -pivot * u[size - 1 - count + i, lane]


def krige(
    formula: Formula, table: Points, own: Points, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weights (q, k) on `neighbours` in `table`; the variance (q,) left at each of the points
    `own`, with its noise; and each block's least squared pivot, as a share of its diagonal."""
    results = np.empty(neighbours.shape), np.empty(len(neighbours)), np.empty(len(neighbours))

    def solve(part: slice) -> None:
        work = _Scratch.of(neighbours.shape[1], table.coordinates.shape[1])
        points, outputs = Points(*(a[part] for a in own)), tuple(a[part] for a in results)
        _krige(formula, table, points, neighbours[part], work, outputs)

    in_parallel(solve, len(neighbours), _blocks_at_once(neighbours))
    return results


def _blocks_at_once(neighbours: np.ndarray) -> int:
    return LANES * max(8, _NUMBERS_AT_ONCE // (LANES * (neighbours.shape[1] + 1) ** 2))


class Scores(NamedTuple):
    """Weighted sums over blocks, for `z = u'columns` and P directions in which B may change.

    The directions are: adding coordinate a to coordinate b, for each pair (a, b) asked for; then
    log alpha, the log variance and the noise.

    Attributes:
        gram: Of `z z'`, (c, c).
        log_pivots: Of `log L_last`.
        gram_slopes: Of `dz z'`, (P, c, c).
        pivot_slopes: Of `d log L_last`, (P,).
        information: The lower triangle of Fisher's (P, P).
    """

    gram: np.ndarray
    log_pivots: np.ndarray
    gram_slopes: np.ndarray
    pivot_slopes: np.ndarray
    information: np.ndarray


@inlined
def _dot(x: Any, z: Any, count: int) -> Any:
    total = broadcast(0.0)
    for i in range(count):
        total += x[i] * z[i]
    return total


@compiled
def _whiten(work: _Scratch, vectors: Any) -> None:
    """Multiply each vector by `L^-1`."""
    inverse = at(work.inverse_pivots, 0)
    for i in range(len(work.factor)):
        for index in range(len(vectors)):
            vector = at(vectors, index)
            vector[i] = (vector[i] - _dot(at(work.factor, i), vector, i)) * inverse[i]


@compiled
def _changes(formula: Formula, pairs: Any, work: _Scratch, slopes: Any, changes: Any) -> None:
    """`L^-1 dB u` for each direction. `slopes` holds dc by distance, and above that by alpha."""
    size, u, noise, count = len(slopes), at(work.u, 0), at(work.noise, 0), len(pairs)
    for index in range(count + 1):
        change = at(changes, index)
        a, b = (pairs[index, 0], pairs[index, 1]) if index < count else (0, 0)
        for i in range(size):
            total, x = broadcast(0.0), at(work.points, i)
            for j in range(i if index < count or formula.family == Family.RATIONAL else 0):
                z = at(work.points, j)
                if index == count:
                    entry = at(slopes, j)[i]
                elif formula.family == Family.LAPLACIAN:
                    entry = at(slopes, i)[j] * (x[a] - z[a]) * simd.copysign(1.0, x[b] - z[b])
                else:
                    entry = at(slopes, i)[j] * (x[a] - z[a]) * (x[b] - z[b])
                total += entry * u[j]
                change[j] += entry * u[i]
            change[i] = total
    # By the log variance, dB is B less its noise, and `L^-1 B u` is e.
    for i in range(size):
        at(changes, count + 1)[i], at(changes, count + 2)[i] = 0.0 - noise[i] * u[i], u[i]
    _whiten(work, changes)
    at(changes, count + 1)[size - 1] += 1.0


@compiled
def _accumulate(work: _Scratch, values: Any, changes: Any, weight: Any, sums: Scores) -> None:
    """Add eight blocks, given their whitened columns and changes (Guinness, 2021)."""
    last, count, share = len(work.u) - 1, len(values), at(weight, 0)[0]
    at(sums.log_pivots, 0)[0] -= share * simd.log(at(work.u, 0)[last])
    for a in range(count):
        for b in range(count):
            at(sums.gram, a)[b] += share * at(values, a)[last] * at(values, b)[last]
    for p in range(len(changes)):
        change = at(changes, p)
        half = 0.5 * change[last]
        at(sums.pivot_slopes, 0)[p] += share * half
        for a in range(count):
            slope = share * (_dot(change, at(values, a), last) + half * at(values, a)[last])
            for b in range(count):
                at(sums.gram_slopes, p)[a * count + b] -= slope * at(values, b)[last]
        for q in range(p + 1):
            other = at(changes, q)
            at(sums.information, p)[q] += share * (_dot(change, other, last) + half * other[last])


@compiled
def _score(formula: Formula, table: Points, own: Points, job: Any, work: Any, sums: Scores) -> Any:
    (columns, blocks, weights, pairs), (work, slopes, values, changes, weight) = job, work
    (family, variance, alpha), (size, width) = formula, work.points.shape[:2]
    absent, least = size - blocks.shape[1], 1.0
    for first in range(0, len(blocks), LANES):
        _gather(table, own, blocks[:, :-1], first, work)
        for lane in range(LANES):
            query = min(first + lane, len(blocks) - 1)
            weight[0, lane] = weights[query] if query == first + lane else 0.0
            for i in range(size):
                for a in range(len(values)):
                    values[a, i, lane] = columns[blocks[query, max(i - absent, 0)], a]
        for i in range(size):
            for j in range(i):
                r = _distance(family, at(work.points, i), at(work.points, j), width)
                value, slope, by_alpha = correlation(family, alpha, r)
                at(work.factor, i)[j], at(slopes, i)[j] = variance * value, variance * slope
                if family == Family.RATIONAL:
                    at(slopes, j)[i] = variance * by_alpha
        _factorise(work, variance)
        _whiten(work, values)
        if len(changes):
            _changes(formula, pairs, work, slopes, changes)
        _accumulate(work, values, changes, weight, sums)
        for lane in range(LANES):
            least = min(least, work.min_pivot[0, lane])
    return least


def score(
    formula: Formula,
    table: Points,
    columns: np.ndarray,
    blocks: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray | None,
) -> tuple[Scores, float]:
    """The sums over `blocks` (n, k + 1) of rows of `table`, and the least relative squared pivot.

    `columns` (rows, c) are the values to whiten. Without `pairs` there are no slopes.
    """
    count, directions = columns.shape[1], 0 if pairs is None else len(pairs) + 3
    shapes = (count, count), (), (directions, count, count), (directions,), (directions,) * 2
    pairs = np.zeros((0, 2), np.int64) if pairs is None else pairs

    def add(part: slice) -> tuple[list[np.ndarray], float]:
        work = _Scratch.of(blocks.shape[1] - 1, table.coordinates.shape[1])
        size, own = len(work.u), Points(*(a[blocks[part, -1]] for a in table))
        more = (size, size + 1), (count, size), (directions, size), (1,)
        sums = Scores(*(simd.zeros(*shape) for shape in shapes))
        job = columns, blocks[part], weights[part], pairs
        least = _score(formula, table, own, job, (work, *(simd.zeros(*s) for s in more)), sums)
        return [total.sum(-1) for total in sums], least

    parts, least = zip(*in_parallel(add, len(blocks), _blocks_at_once(blocks)), strict=True)
    return Scores(*(np.sum(totals, 0) for totals in zip(*parts, strict=True))), min(least)


def build() -> None:
    """Compile everything here, by running it on a few points."""
    formula = Formula(int(Family.GAUSSIAN), 1.0, 1.0)
    table = Points(np.eye(3), np.ones(3))
    rows = np.array([[1, 2, 0], [0, 2, 1], [0, 1, 2]])
    krige(formula, table, table, rows)
    score(formula, table, np.eye(3), rows, np.ones(3), None)
