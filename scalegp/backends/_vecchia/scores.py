"""Compiled sums for Vecchia's likelihood, its gradient and Fisher's information (Guinness, 2021).

With B, L and u as in `conditionals.py`, let `Z = L^-1 [H, y]` have the last row z, and for a change
dB let `g = L^-1 dB u`. With h for g with its last entry halved, a block adds

    d log L_last = h_last,      dz = -h'Z,      information(1, 2) = h_1'g_2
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
    dots,
    factorise,
    solve_lower,
    subroutine,
)
from scalegp._runtime.devices import in_parallel
from scalegp.backends._vecchia.conditionals import (
    Blocks,
    Points,
    blocks_a_task,
    fill,
    gather,
    krige,
)
from scalegp.backends._vecchia.likelihood import (
    NO_COLUMN,
    NO_DIRECTIONS,
    Directions,
    Formula,
    example_formula,
)


class Scores(NamedTuple):
    """Weighted sums over blocks, for c columns `[H, y]` and P directions.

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

    @classmethod
    def in_lanes(cls, n_columns: int, n_directions: int) -> "Scores":
        """Zeros, with a last axis for the lanes."""
        return cls(
            gram=simd.zeros(n_columns, n_columns),
            log_pivots=simd.zeros(),
            gram_slopes=simd.zeros(n_directions, n_columns, n_columns),
            pivot_slopes=simd.zeros(n_directions),
            information=simd.zeros(n_directions, n_directions),
        )


class _Task(NamedTuple):
    """For n blocks: the last points, all the rows (n, k + 1), the neighbours and the weights."""

    own: Points
    rows: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray


class _Vectors(NamedTuple):
    """For a round: Z as (c, size), each direction's g as (P, size), and the weight (1,)."""

    columns: np.ndarray
    changes: np.ndarray
    weight: np.ndarray


@subroutine
def _find_changes(directions: Directions, blocks: Blocks, factors: Factors, changes: Any) -> None:
    """Write `g = L^-1 dB u` for each direction."""
    derivatives = blocks.derivatives
    size = len(factors.lower)
    u = at(factors.last_row, 0)
    for direction in range(len(changes)):
        for i in range(size):
            at(changes, direction)[i] = broadcast(0.0)

    for index in range(len(directions.summands)):
        summand = directions.summands[index]
        change = at(changes, summand.direction)
        top = summand.matrix * size
        is_whole_matrix = summand.source == NO_COLUMN
        is_cityblock = summand.is_cityblock != 0
        source = at(blocks.points, max(summand.source, 0))
        target = at(blocks.points, max(summand.target, 0))
        # dB is symmetric, so each entry below the diagonal acts in its row and in its column.
        for i in range(size):
            row = at(derivatives, top + i)
            u_i = u[i]
            source_i, target_i = source[i], target[i]
            total = row[i] * u_i if is_whole_matrix else broadcast(0.0)
            for j in range(i):
                entry = row[j]
                if is_cityblock:
                    entry *= (source_i - source[j]) * simd.copysign(1.0, target_i - target[j])
                elif not is_whole_matrix:
                    entry *= (source_i - source[j]) * (target_i - target[j])
                total += entry * u[j]
                change[j] += entry * u_i
            change[i] += total

    # By the log scale, dB is B less its noise, and `L^-1 B u` is the last unit vector.
    by_log_scale = at(changes, len(changes) - 2)
    by_noise = at(changes, len(changes) - 1)
    noise = at(blocks.noise, 0)
    noise_share = at(blocks.points, len(blocks.points) - 1)
    for i in range(size):
        by_log_scale[i] -= noise[i] * u[i]
        by_noise[i] = noise_share[i] * u[i]
    solve_lower(factors, changes)
    by_log_scale[size - 1] += 1.0


@subroutine
def _accumulate(last_row: Any, vectors: _Vectors, sums: Scores) -> None:
    """Add a round of blocks to the sums.

    Entry `last` is the block's own row, and `dots(..., last)` run over the neighbours before it.
    """
    columns = vectors.columns
    changes = vectors.changes
    weight = at(vectors.weight, 0)[0]
    n_columns = len(columns)
    last = len(last_row) - 1
    # The last entry of the inverse factor's last row is 1 / L_last.
    at(sums.log_pivots, 0)[0] -= weight * simd.log(at(last_row, 0)[last])
    for a in range(n_columns):
        for b in range(n_columns):
            at(sums.gram, a)[b] += weight * at(columns, a)[last] * at(columns, b)[last]
    for p in range(len(changes)):
        change = at(changes, p)
        half_last = 0.5 * change[last]
        at(sums.pivot_slopes, 0)[p] += weight * half_last
        for first in range(0, n_columns, 4):
            products = dots(change, columns, first, last)
            for a in range(first, min(first + 4, n_columns)):
                # Minus the weighted change of z_a. `at` flattens each slope's matrix, row by row.
                fall = weight * (products[a - first] + half_last * at(columns, a)[last])
                for b in range(n_columns):
                    at(sums.gram_slopes, p)[a * n_columns + b] -= fall * at(columns, b)[last]
        for first in range(0, p + 1, 4):
            products = dots(change, changes, first, last)
            for q in range(first, min(first + 4, p + 1)):
                shared = products[q - first] + half_last * at(changes, q)[last]
                at(sums.information, p)[q] += weight * shared


@compiled
def _score(
    formula: Formula,
    directions: Directions,
    table: Points,
    columns: Any,
    task: _Task,
    blocks: Blocks,
    factors: Factors,
    vectors: _Vectors,
    sums: Scores,
) -> float:
    """Add the task's blocks to the sums, and return their `min_pivot`."""
    rows = task.rows
    whitened = vectors.columns
    size = len(factors.lower)
    n_padding = size - rows.shape[1]
    min_pivot = 1.0
    for first in range(0, len(rows), SIMD_WIDTH):
        gather(table, task.own, task.neighbours, first, blocks)
        for lane in range(SIMD_WIDTH):
            # Spare lanes repeat the last block, without weight.
            query = min(first + lane, len(rows) - 1)
            vectors.weight[0, lane] = task.weights[query] if query == first + lane else 0.0
            for i in range(size):
                row = rows[query, max(i - n_padding, 0)]
                for a in range(len(whitened)):
                    whitened[a, i, lane] = columns[row, a]
        fill(formula, blocks, factors.lower)
        factorise(factors)
        solve_lower(factors, whitened)
        if directions.n_directions > 0:
            _find_changes(directions, blocks, factors, vectors.changes)
        _accumulate(factors.last_row, vectors, sums)
        for lane in range(SIMD_WIDTH):
            min_pivot = min(min_pivot, factors.min_pivot[0, lane])
    return min_pivot


def score(
    formula: Formula,
    directions: Directions,
    table: Points,
    columns: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
) -> tuple[Scores, float]:
    """The sums over some blocks, and their least squared pivot as a share of its diagonal entry.

    Args:
        formula: The kernel.
        directions: In which to take slopes.
        table: All the points. After their coordinates comes each one's share of the noise.
        columns: `[H, y]` at all the points.
        rows: (n, k + 1) places in `table`: each block's neighbours, and then its own point.
        weights: (n,) of the blocks.
    """
    n_columns = columns.shape[1]
    n_directions = directions.n_directions
    n_matrices = formula.n_matrices if len(directions.summands) > 0 else 0

    def add(part: slice) -> tuple[Scores, float]:
        factors = Factors.of_at_least(rows.shape[1])
        blocks = Blocks.of(factors, table, n_matrices)
        size = len(factors.lower)
        vectors = _Vectors(
            simd.zeros(n_columns, size), simd.zeros(n_directions, size), simd.zeros(1)
        )
        task = _Task(table.take(rows[part, -1]), rows[part], rows[part, :-1].copy(), weights[part])
        sums = Scores.in_lanes(n_columns, n_directions)
        min_pivot = _score(
            formula, directions, table, columns, task, blocks, factors, vectors, sums
        )
        return Scores(*(lanes.sum(-1) for lanes in sums)), min_pivot

    results = in_parallel(add, len(rows), blocks_a_task(rows.shape[1]))
    parts, min_pivots = zip(*results, strict=True)
    totals = [np.sum(values, 0) for values in zip(*parts, strict=True)]
    return Scores(*totals), min(min_pivots)


def build() -> None:
    """Compile everything here and in `conditionals.py`, by running it on a few points."""
    formula = example_formula()
    table = Points(np.eye(3), np.ones(3))
    rows = np.array([[1, 2, 0], [0, 2, 1], [0, 1, 2]])
    krige(formula, table, table, rows)
    score(formula, NO_DIRECTIONS, table, np.eye(3), rows, np.ones(3))
