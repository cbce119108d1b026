"""The compiled passes over n rows in the order of time, for a `System` with s states.

The filter tracks S, the part of the states' covariance that the earlier rows explain, so it needs
no process noise (Foreman-Mackey and others, 2017). The smoother tracks N, the precision that the
later rows lend to the states (de Jong, 1989). At a row with the loadings h and g:

    filter:      w = g - S h,      D = h'w + noise,            S += w w' / D
    smoother:    z = N w / D,      d = (1 + w'z) / D,          N += d h h' - h z' - z h'

D is the variance of the row's innovation, and d the diagonal entry of the rows' precision. Each
change of rank two waits until the next row, so that a row reads the matrix only once.

Where `slots[i]` is not negative, the state after row i is written to `kept[slots[i]]`. The
final S or N goes to the last of `kept`.
"""

from typing import Any, NamedTuple

import numpy as np

from scalegp._numerics.compiled import simd
from scalegp._numerics.compiled.simd import SIMD_WIDTH, at, broadcast, compiled, inlined, subroutine

_U, _V, _X, _DECAY, _PRODUCT = range(5)


class Work(NamedTuple):
    """S or N in strips (k, s, SIMD_WIDTH) of its columns, and a step's vectors, padded alike."""

    matrix: np.ndarray
    vectors: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Work":
        size, n_strips = len(matrix), -(-len(matrix) // SIMD_WIDTH)
        strips = simd.zeros(n_strips, size)
        for strip, start in zip(strips, range(0, size, SIMD_WIDTH), strict=True):
            strip[:, : size - start] = matrix[:, start : start + SIMD_WIDTH]
        return cls(strips, simd.zeros(5, n_strips).reshape(5, -1))


@inlined
def _shift(states: Any, row: int, tails: Any, step: float, backwards: bool) -> None:
    """Apply `exp(step J)` to `states[row]`, where J hands each state of a chain its successor."""
    size = len(tails)
    for turn in range(size):
        state = size - 1 - turn if backwards else turn
        factor = 1.0
        for power in range(1, tails[state] + 1):
            factor *= step / power
            if backwards:
                states[row, state + power] += factor * states[row, state]
            else:
                states[row, state] += factor * states[row, state + power]


@inlined
def _advance(work: Any, system: Any, gap: int, backwards: bool) -> None:
    """Add `u v' + v u'` to the matrix, move it over a gap, and multiply it by x.

    Few states lie in chains, so those are shifted one by one. All the rest is one sweep.
    """
    matrix, vectors, tails, step = work.matrix, work.vectors, system.tails, system.steps[gap]
    size, n_strips = len(tails), len(matrix)
    for turn in range(size):
        state = size - 1 - turn if backwards else turn
        vectors[_DECAY, state] = system.decays[gap, system.blocks[state]]
        factor = 1.0
        for power in range(1, tails[state] + 1):
            factor *= step / power
            source, target = (state, state + power) if backwards else (state + power, state)
            vectors[_U, target] += factor * vectors[_U, source]
            vectors[_V, target] += factor * vectors[_V, source]
            for strip in range(n_strips):
                rows = at(matrix, strip)
                rows[target] = rows[target] + factor * rows[source]
            to_strip, to_lane = target // SIMD_WIDTH, target % SIMD_WIDTH
            from_strip, from_lane = source // SIMD_WIDTH, source % SIMD_WIDTH
            for i in range(size):
                matrix[to_strip, i, to_lane] += factor * matrix[from_strip, i, from_lane]
    for strip in range(n_strips):
        rows, product = at(matrix, strip), broadcast(0.0)
        u, v, decays = at(vectors, _U)[strip], at(vectors, _V)[strip], at(vectors, _DECAY)[strip]
        for i in range(size):
            entries = rows[i] + vectors[_U, i] * v + vectors[_V, i] * u
            entries = entries * (vectors[_DECAY, i] * decays)
            rows[i] = entries
            product = product + vectors[_X, i] * entries
        at(vectors, _PRODUCT)[strip] = product


@subroutine
def _settle(work: Any, out: Any) -> None:
    """Write the matrix (s, s) with its waiting change."""
    vectors = work.vectors
    for i in range(len(out)):
        for j in range(len(out)):
            change = vectors[_U, i] * vectors[_V, j] + vectors[_V, i] * vectors[_U, j]
            out[i, j] = work.matrix[j // SIMD_WIDTH, i, j % SIMD_WIDTH] + change


@compiled
def run_matrices(
    system: Any,
    work: Any,
    gains: Any,
    variances: Any,
    products: Any,
    backwards: bool,
    slots: Any,
    kept: Any,
) -> None:
    """Move S forwards past the rows, or N backwards. One loop for both is compiled the sooner.

    The first run has no `products`. It writes each row's w to `gains` (n, s), and its h'w to
    `variances` (n,). A later run replaces each row of `products` (n, s) by the matrix times that
    row. Going backwards, those must be the gains.
    """
    left, right, noise, vectors = system.left, system.right, system.noise, work.vectors
    n_rows, size = left.shape
    is_first = len(products) == 0
    for turn in range(n_rows):
        row = n_rows - 1 - turn if backwards else turn
        for j in range(size):
            vectors[_X, j] = left[row, j] if is_first else products[row, j]
        _advance(work, system, row + 1 if backwards else row, backwards)
        total = 0.0
        if is_first:
            for j in range(size):
                gains[row, j] = right[row, j] - vectors[_PRODUCT, j]
                total += left[row, j] * gains[row, j]
            variances[row] = total
        else:
            for j in range(size):
                products[row, j] = vectors[_PRODUCT, j]
        weight = 1 / (variances[row] + noise[row])
        if backwards:
            for j in range(size):
                total += gains[row, j] * vectors[_PRODUCT, j]
            half = 0.5 * weight * (1 + weight * total)
            for j in range(size):
                vectors[_U, j] = left[row, j]
                vectors[_V, j] = half * left[row, j] - weight * vectors[_PRODUCT, j]
        else:
            for j in range(size):
                vectors[_U, j] = gains[row, j]
                vectors[_V, j] = 0.5 * weight * gains[row, j]
        if slots[row] >= 0:
            _settle(work, kept[slots[row]])
    _settle(work, kept[-1])


@compiled
def run_means(
    system: Any,
    read: Any,
    write: Any,
    weights: Any,
    columns: Any,
    states: Any,
    backwards: bool,
    feeds_back: bool,
    slots: Any,
    kept: Any,
) -> None:
    """Move `states` (c, s) past the rows, and take their predictions off the `columns` (n, c).

    A row's prediction is `read[row]' state`. The state then gains `write[row]` times the row's
    weight, times its error if it `feeds_back`, and else times its value.
    """
    steps, decays, tails, blocks = system.steps, system.decays, system.tails, system.blocks
    n_rows, size = read.shape
    for turn in range(n_rows):
        row = n_rows - 1 - turn if backwards else turn
        gap = row + 1 if backwards else row
        for column in range(len(states)):
            _shift(states, column, tails, steps[gap], backwards)
            error = value = columns[row, column]
            for j in range(size):
                states[column, j] *= decays[gap, blocks[j]]
                error -= read[row, j] * states[column, j]
            columns[row, column] = error
            amount = weights[row] * (error if feeds_back else value)
            for j in range(size):
                states[column, j] += amount * write[row, j]
            if slots[row] >= 0:
                for j in range(size):
                    kept[slots[row], column, j] = states[column, j]


@compiled
def sum_residual_products(
    system: Any,
    weights: Any,
    precisions: Any,
    solved: Any,
    earlier: Any,
    later: Any,
    echoes: Any,
    by_left: Any,
    by_right: Any,
) -> None:
    """Write the evidence's gradients in h and in g (n, s).

    The `echoes` (n, s) are replaced by probes. The first gradient lacks S times those.
    `earlier` and `later` (n, c, s) are the sums of the loadings times the columns `solved` (n, c).
    They include the row itself, whose own entry counts only half.
    """
    left, right = system.left, system.right
    for row in range(len(left)):
        own = precisions[row] / 2
        for column in range(solved.shape[1]):
            own += solved[row, column] ** 2 / 2
        for j in range(left.shape[1]):
            echo = weights[row] * echoes[row, j]
            echoes[row, j] = precisions[row] * left[row, j] - echo
            by_left[row, j] = -own * right[row, j]
            by_right[row, j] = echo - own * left[row, j]
        for column in range(solved.shape[1]):
            for j in range(left.shape[1]):
                by_left[row, j] += solved[row, column] * earlier[row, column, j]
                by_right[row, j] += solved[row, column] * later[row, column, j]
