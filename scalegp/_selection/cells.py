"""Cells within which y is noise, found without a kernel.

An analysis of variance doubles their width for as long as the means of the cells that merge differ
by little more than noise would make them, and the scatter in a cell stays as it is in finer ones.
What is lost is then a small share of the noise that is left in a cell's mean.

That sees only what is smooth in every direction. Daily rain is new each day, and so passes for
noise, yet it is shared by the stations of one day. So the scatter about the cells' means must also
be uncorrelated along every set of axes.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from scalegp._data.cell_sums import CellSums
from scalegp._data.pools import EvenPools
from scalegp._data.rows import Batch
from scalegp._numerics.grid import Level, NestedCells
from scalegp._selection import thresholds


class _Scatter(NamedTuple):
    """A sum of squares about the means of cells, and its degrees of freedom."""

    squares: float
    freedom: int

    @property
    def variance(self) -> float:
        return self.squares / self.freedom


def _share_of_width(scatters: list[_Scatter], n_merged: int, n_axes: int) -> float:
    """How much of their width the last cells may keep, of which `n_merged` have several children.

    `scatters` are those of each width so far.
    """
    before, last = scatters[-2:]
    # How far the children differ beyond noise, in squared standard errors for each cell.
    excess = (last.squares / before.variance - last.freedom) / n_merged
    # A rough function adds a little at every doubling, and no neighbour gives that back.
    inflation = max(
        last.variance / scatter.variance - 1 - 2 * math.sqrt(2 / scatter.freedom)
        for scatter in scatters
        if scatter.freedom >= thresholds.SOUND_SCATTER * last.freedom
    )
    # For a smooth function they grow as `width^(d + 2)` and `width^2`.
    by_excess = max(excess / thresholds.CELL_EXCESS, 1) ** (-1 / (n_axes + 2))
    by_inflation = max(inflation / thresholds.NOISE_INFLATION, 1) ** (-1 / 2)
    return min(by_excess, by_inflation)


def widest_cells(X: np.ndarray, y: np.ndarray) -> float | None:
    """The width of the widest cells within which y (n,) looks like noise, if there are any."""
    cells = NestedCells(X)
    levels = cells.levels(len(y) - thresholds.SCATTER_FOR_CELLS)
    return _widest(levels, y[cells.order], np.ones(len(y)), float(y @ y), X.shape[1])


def widest_from(finest: CellSums) -> float | None:
    """The same, from the sums of the finest cells to consider. They count from 0 on every axis."""
    indices = finest.indices.numpy().T
    cells = NestedCells(indices, step=1.0)
    levels = (
        Level(level.width * finest.cell_width, level.starts)
        for level in cells.levels(finest.n_rows - thresholds.SCATTER_FOR_CELLS)
    )
    sizes, sums, squares = finest.totals[:3, cells.order].numpy()
    width = _widest(levels, sums, sizes, float(squares.sum()), indices.shape[1])
    # Nothing finer has vouched for the finest cells themselves.
    return width if width is not None and width > finest.cell_width else None


def _widest(
    levels: Iterator[Level], sums: np.ndarray, sizes: np.ndarray, all_squares: float, n_axes: int
) -> float | None:
    """`sums` of y and `sizes` are those of what the first level joins."""
    n_rows = round(sizes.sum())
    scatters: list[_Scatter] = []
    width = None
    for level in levels:
        n_merged = int(np.sum(np.diff(level.starts, append=len(sums)) > 1))
        sums = np.add.reduceat(sums, level.starts)
        sizes = np.add.reduceat(sizes, level.starts)
        scatters.append(_Scatter(all_squares - float(sums**2 @ (1 / sizes)), n_rows - len(sums)))
        if scatters[-1].squares <= 0:
            return None
        can_compare = len(scatters) > 1 and n_merged > 0
        share = _share_of_width(scatters, n_merged, n_axes) if can_compare else 1.0
        are_full = n_rows / len(sums) * share**n_axes >= thresholds.LEAST_ROWS_A_CELL
        if share < 1:
            return level.width * share if are_full and share > 0.5 else width
        if len(sums) < thresholds.FEWEST_CELLS:
            break
        if are_full:
            width = level.width
    return width


def _rows_in_slab(X: np.ndarray, axes: list[int]) -> np.ndarray:
    """The rows that are closest to a typical one along `axes`, wherever they lie along the rest."""
    if len(X) <= thresholds.SLAB_ROWS:
        return np.arange(len(X))
    centre = np.quantile(X[:: len(X) // thresholds.SLAB_ROWS], 0.5, axis=0, method="lower")
    distances = np.zeros(len(X))
    for axis in axes:
        np.maximum(distances, np.abs(X[:, axis] - centre[axis]), out=distances)
    return np.argpartition(distances, thresholds.SLAB_ROWS)[: thresholds.SLAB_ROWS]


def _paths(X: np.ndarray) -> Iterator[np.ndarray]:
    """Sequences of rows, in each of which a row all but shares some of its inputs with the next."""
    every_axis = list(range(X.shape[1]))
    rows = _rows_in_slab(X, every_axis)
    yield rows[NestedCells(X[rows]).order]
    for n_shared in range(1, len(every_axis)):
        for shared in combinations(every_axis, n_shared):
            rows = _rows_in_slab(X, list(shared))
            for stretch in thresholds.STRETCHES:
                factors = np.where(np.isin(every_axis, shared), stretch, 1)
                yield rows[NestedCells(X[rows] * factors).order]


def hide_signal(cells: EvenPools, rows: Batch, cell_of_row: np.ndarray) -> bool:
    """Whether the scatter of some `rows` about the `cells`' means is correlated along a path."""
    X, y = rows.X.cpu().numpy(), rows.y.cpu().numpy()
    means = cells.plain_means
    allowed = thresholds.HIDDEN_SIGNAL * cells.count / cells.n_rows
    for path in _paths(X):
        labels = cell_of_row[path]
        scatter = y[path] - means[labels]
        # Taking off a cell's mean leaves its rows with this much covariance, negated.
        induced = scatter**2 / (cells.sizes[labels] - 1).clip(min=1)
        for lag in thresholds.SCATTER_LAGS:
            share_a_cell = labels[lag:] == labels[:-lag]
            products = scatter[lag:] * scatter[:-lag] + share_a_cell * induced[lag:]
            chance = thresholds.CLEAR_CORRELATION * np.linalg.norm(products)
            if abs(products.sum()) > allowed * (scatter @ scatter) + chance:
                return True
    return False
