"""Which rows to pool: those with equal inputs, or those of cells in which noise hides all else.

Such cells are found without a kernel. An analysis of variance doubles their width for as long as
the means of the cells that merge differ by little more than noise would make them, and the scatter
in a cell stays as it is in finer ones. What is lost is then a small share of the noise that is left
in a cell's mean.

That sees only what is smooth in every direction. Daily rain is new each day, and so passes for
noise, yet it is shared by the stations of one day. So the scatter about the cells' means must also
be uncorrelated along every set of axes.

Rows that are not in memory take the same tests. One pass sums them in cells as fine as memory
allows, from which the analysis starts. A second pass sums them in the cells that it chose.

Repeats may be copies, as after a join or a bootstrap. Those are weights, and their agreement is no
evidence that the readings have no noise.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from scalegp._numerics.grid import Level, NestedCells, label_rows, may_repeat
from scalegp._runtime.memory import TooLargeError
from scalegp._table.pools import CellSums, EvenPools, Pools, have_noise
from scalegp._table.rows import ArrayRows, Batch
from scalegp.backends import Vecchia
from scalegp.backends._base import Backend
from scalegp.backends._problem import LEAST_LEARNED_NOISE, Problem
from scalegp.backends._vecchia.backend import require_room

# In squared standard errors of a cell's mean: how much of the function a doubling of the cells may
# average away. Chosen on a swell and a ripple under noise of std 1, at 10^5 and 10^6 rows.
_CELL_EXCESS = 0.4
# By what share the variance within cells may clearly exceed that within finer ones, which need the
# second share of the degrees of freedom, or heavy tails would decide.
_NOISE_INFLATION = 0.03
_SOUND_SCATTER = 0.1
# Cells must hold this many rows on average, as until then more neighbours do as well. Fewer cells
# than this would save no time.
_LEAST_ROWS_A_CELL = 4
_FEWEST_CELLS = 1000
_CELLS_FROM = 10_000
_CELL_COLUMNS = 4
# Rows in files are loaded up to this many, which take 1.5 GB in two columns. More are first tried
# in cells, of which the finest are at most about this many, as judged from a sample.
LOADED_UP_TO = 4_000_000
_FINEST_CELLS = 2**21
_CELL_SAMPLE = 100_000
_MOST_HALVINGS = 24
# This many degrees of freedom measure the noise to 3%.
_SCATTER_FOR_CELLS = 2000
# A held kernel must be at least this correlated from a cell's centre to its corner.
_CELL_CORRELATION = 0.9
# The scatter within cells is tested for correlation on this many rows, which measure it to 0.004.
_SLAB_ROWS = 2**16
# Axes are stretched by these factors to find rows that all but share them. The last brings together
# the stations of one hour, in a record of ten years.
_STRETCHES = (8, 128, 2048, 32768)
# A cycle of four readings shows only at the second lag.
_SCATTER_LAGS = (1, 2)
# The correlation may be this much, over the rows in a cell, plus this many standard errors. Noisy
# sines in 1 to 4 columns reach 0.25, and faint short cycles 0.9 or more.
_HIDDEN_SIGNAL = 0.5
_CLEAR_CORRELATION = 4.5
# Repeats are copies if over this share of them lie in pools whose y all agree. Fewer can at worst
# halve the noise.
_COPIED_SHARE = 0.5
# Times the root of the rows. If 2% of them are copies, a sample of that size has some 18 pairs.
_COPY_SAMPLE = 30
# The exact GP on this many rows takes 1.2 GB, and a few seconds to condition.
EXACT_GIVEN_UP_TO = 12_000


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
        if scatter.freedom >= _SOUND_SCATTER * last.freedom
    )
    # For a smooth function they grow as `width^(d + 2)` and `width^2`.
    by_excess = max(excess / _CELL_EXCESS, 1) ** (-1 / (n_axes + 2))
    by_inflation = max(inflation / _NOISE_INFLATION, 1) ** (-1 / 2)
    return min(by_excess, by_inflation)


def _widest(
    levels: Iterator[Level], sums: np.ndarray, sizes: np.ndarray, all_squares: float, n_axes: int
) -> float | None:
    """The width of the widest cells within which y looks like noise, if there are any.

    `sums` of y and `sizes` are those of what the first level joins.
    """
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
        are_full = n_rows / len(sums) * share**n_axes >= _LEAST_ROWS_A_CELL
        if share < 1:
            return level.width * share if are_full and share > 0.5 else width
        if len(sums) < _FEWEST_CELLS:
            break
        if are_full:
            width = level.width
    return width


def _rows_in_slab(X: np.ndarray, axes: list[int]) -> np.ndarray:
    """The rows that are closest to a typical one along `axes`, wherever they lie along the rest."""
    if len(X) <= _SLAB_ROWS:
        return np.arange(len(X))
    centre = np.quantile(X[:: len(X) // _SLAB_ROWS], 0.5, axis=0, method="lower")
    distances = np.zeros(len(X))
    for axis in axes:
        np.maximum(distances, np.abs(X[:, axis] - centre[axis]), out=distances)
    return np.argpartition(distances, _SLAB_ROWS)[:_SLAB_ROWS]


def _paths(X: np.ndarray) -> Iterator[np.ndarray]:
    """Sequences of rows, in each of which a row all but shares some of its inputs with the next."""
    every_axis = list(range(X.shape[1]))
    rows = _rows_in_slab(X, every_axis)
    yield rows[NestedCells(X[rows]).order]
    for n_shared in range(1, len(every_axis)):
        for shared in combinations(every_axis, n_shared):
            rows = _rows_in_slab(X, list(shared))
            for stretch in _STRETCHES:
                factors = np.where(np.isin(every_axis, shared), stretch, 1)
                yield rows[NestedCells(X[rows] * factors).order]


def _hide_signal(cells: EvenPools, rows: Batch, cell_of_row: np.ndarray) -> bool:
    """Whether the scatter of some `rows` about the `cells`' means is correlated along a path."""
    X, y = rows.X.cpu().numpy(), rows.y.cpu().numpy()
    means = cells.plain_means
    allowed = _HIDDEN_SIGNAL * cells.count / cells.n_rows
    for path in _paths(X):
        labels = cell_of_row[path]
        scatter = y[path] - means[labels]
        # Taking off a cell's mean leaves its rows with this much covariance, negated.
        induced = scatter**2 / (cells.sizes[labels] - 1).clip(min=1)
        for lag in _SCATTER_LAGS:
            share_a_cell = labels[lag:] == labels[:-lag]
            products = scatter[lag:] * scatter[:-lag] + share_a_cell * induced[lag:]
            chance = _CLEAR_CORRELATION * np.linalg.norm(products)
            if abs(products.sum()) > allowed * (scatter @ scatter) + chance:
                return True
    return False


def _occupied(X: np.ndarray, width: float) -> float:
    """How many cells all the rows fill, from a sample X (n, d) of them (Chao, 1984)."""
    sizes = np.bincount(label_rows((X // width).astype(np.int64)))
    n_single, n_double = np.sum(sizes == 1), np.sum(sizes == 2)
    return len(sizes) + float(n_single * (n_single - 1)) / (2 * n_double + 2)


def _in_cells(problem: Problem, width: float, origin: np.ndarray | float = 0.0) -> CellSums:
    entry = problem.checkpoint.entry("cells")
    with problem.progress.stage("Pooling the rows", problem.rows.count, "row") as tick:
        return CellSums.of(problem.rows, width, origin, tick, entry)


def _finest_cells(problem: Problem) -> CellSums:
    """The narrowest for which there is room. They count from 0 on every axis."""
    assert problem.box is not None
    lowest, highest = (corner.cpu().numpy() for corner in problem.box)
    sample = problem.rows.sample(_CELL_SAMPLE, problem.seed).X.cpu().numpy() - lowest
    # A little more, or the highest row would have a cell to itself.
    side = float((highest - lowest).max()) * 2**_MOST_HALVINGS / (2**_MOST_HALVINGS - 1) or 1.0
    most = min(_FINEST_CELLS, 4 * problem.rows.count)
    width = side
    while width > side / 2**_MOST_HALVINGS and _occupied(sample, width / 2) <= most:
        width /= 2
    return _in_cells(problem, width, lowest)


def _streamed_cells(problem: Problem) -> CellSums | None:
    try:
        finest = _finest_cells(problem)
    except TooLargeError:
        return None
    indices = finest.indices.numpy().T
    cells = NestedCells(indices, step=1.0)
    levels = (
        Level(level.width * finest.cell_width, level.starts)
        for level in cells.levels(finest.n_rows - _SCATTER_FOR_CELLS)
    )
    sizes, sums, squares = finest.totals[:3, cells.order].numpy()
    width = _widest(levels, sums, sizes, float(squares.sum()), indices.shape[1])
    # Nothing finer has vouched for the finest cells themselves.
    if width is None or width <= finest.cell_width:
        return None
    pools = _in_cells(problem, width)
    sample = problem.rows.sample(problem.rows.reservoir.count, problem.seed)
    return None if _hide_signal(pools, sample, pools.labels_of(sample.X.cpu().numpy())) else pools


def _loaded_cells(problem: Problem) -> Pools | None:
    data = problem.data
    X, y = data.X.cpu().numpy(), data.y.cpu().numpy()
    cells = NestedCells(X)
    levels = cells.levels(len(y) - _SCATTER_FOR_CELLS)
    width = _widest(levels, y[cells.order], np.ones(len(y)), float(y @ y), X.shape[1])
    pools = None if width is None else Pools(data, width)
    return None if pools is None or _hide_signal(pools, data, pools.labels) else pools


@torch.no_grad()
def _kernel_allows(problem: Problem, width: float) -> bool:
    """Whether the kernel takes a cell's centroid, and, if it is held, hardly varies in a cell."""
    if problem.kernel is None:
        return True
    covariance = problem.bind(problem.kernel).covariance
    if covariance.terms() is None:
        return False
    X = problem.sample.X[:100]
    pairs = torch.stack([X, X + width / 2], 1)
    matrices = covariance.matrix(pairs, pairs)
    correlation = matrices[:, 0, 1].mean() / matrices[:, 0, 0].mean()
    return problem.optimize or float(correlation) > _CELL_CORRELATION


def _may_have_cells(problem: Problem) -> bool:
    has_few_columns = problem.sample.X.shape[1] <= _CELL_COLUMNS
    # A slope that few rows fix must not be averaged away.
    has_no_slopes = problem.kernel_columns is None
    return problem.rows.count >= _CELLS_FROM and has_few_columns and has_no_slopes


def _cells_by_noise(problem: Problem, are_streamed: bool) -> EvenPools | None:
    """If the kernel allows them. The search and the fit share the passes that find them."""
    if not _may_have_cells(problem):
        return None
    find, found = _streamed_cells if are_streamed else _loaded_cells, problem.rows.summaries
    if find not in found:
        found[find] = find(problem)
    cells = found[find]
    return cells if cells is not None and _kernel_allows(problem, cells.cell_width) else None


def streamed_pools(problem: Problem, pooling: str | float) -> EvenPools | None:
    """Cells that stand for the rows without loading them, if there are any such."""
    if problem.noise == 0 or problem.has_known_noise:
        return None
    if not isinstance(pooling, str):
        return _in_cells(problem, float(pooling))
    return _cells_by_noise(problem, are_streamed=True) if pooling == "auto" else None


def in_cells_if_any(problem: Problem) -> Problem:
    """The problem of the cells that Vecchia would fit, or else the same one."""
    if problem.rows.remote:
        return on_pools(problem, streamed_pools(problem, "auto"))
    pools = choose_pools(problem, Vecchia()) if _may_have_cells(problem) else None
    return problem if pools is None or pools.cell_width is None else on_pools(problem, pools)


def has_room(problem: Problem) -> bool:
    """Whether Vecchia could hold every row."""
    try:
        require_room(problem)
    except TooLargeError:
        return False
    return True


def _repeats(problem: Problem, data: Batch) -> Pools | None:
    """The pools of equal inputs, if they are worth having."""
    pools = Pools(data, None)
    return pools if pools.are_worth_it and pools.count > problem.trend.size else None


def are_copies(pools: Pools) -> bool:
    """Whether most repeats agree in y, and more of them than its common values would explain."""
    y = pools.rows.y.cpu().numpy()
    is_alike = pools.total(np.abs(y - pools.plain_means[pools.labels]) > 1e-12) == 0
    share = (pools.sizes - 1) @ is_alike / max(pools.degrees_of_freedom, 1)
    if share <= _COPIED_SHARE:
        return False
    # This norm is at least the share of the commonest value, such as the 0 of dry days.
    _, counts = np.unique(y, return_counts=True)
    return bool(share >= np.linalg.norm(counts / len(y)))


class _Copies(Pools):
    """The few rows that differ from their copies are no measure of the noise either."""

    has_scatter = False


def for_learning(pools: EvenPools) -> EvenPools:
    """The same pools. If their rows are copies, the noise is learned from their means alone."""
    if isinstance(pools, Pools) and pools.cell_width is None and are_copies(pools):
        return _Copies(pools.rows, None)
    return pools


def copies_in(problem: Problem) -> Pools | None:
    """The pools of equal inputs, if they are copies. Rows that are not at hand are not read."""
    rows = problem.rows
    if rows.remote or rows.is_streamed:
        return None
    sample = rows.sample(round(_COPY_SAMPLE * math.sqrt(rows.count)), problem.seed)
    if not may_repeat(torch.column_stack([sample.X, sample.y]).cpu().numpy()):
        return None
    pools = _repeats(problem, rows.load()) if has_room(problem) else None
    return pools if pools and are_copies(pools) else None


def choose_pools(problem: Problem, backend: Backend) -> EvenPools | None:
    """The pools to fit in place of the rows, if any."""
    pooling = backend._pooling
    if pooling == "none":
        return None
    if pooling == "copies":
        return copies_in(problem) if problem.noise != 0 else None
    # Rows that stay far too many for the exact GP are refused without being read.
    is_hopeless = backend._size is None and problem.rows.count > EXACT_GIVEN_UP_TO
    if is_hopeless and not may_repeat(problem.sample.X.cpu().numpy()):
        return None
    is_roomy = has_room(problem)
    if problem.rows.is_streamed and (problem.rows.count > LOADED_UP_TO or not is_roomy):
        streamed = streamed_pools(problem, pooling)
        if streamed is not None:
            return streamed
    if not is_roomy or not have_noise(problem.data, problem.noise):
        return None

    pools = _cells_by_noise(problem, are_streamed=False) if pooling == "auto" else None
    if pools is None and isinstance(pooling, str):
        return _repeats(problem, problem.data)
    pools = pools or Pools(problem.data, float(pooling))
    return pools if problem.trend.size < pools.count < pools.n_rows else None


def on_pools(problem: Problem, pools: EvenPools | None) -> Problem:
    """The problem whose rows are the means of `pools`."""
    if pools is None:
        return problem
    if problem.noise is None:
        noise, pools = max(pools.rough_noise(), LEAST_LEARNED_NOISE), for_learning(pools)
    else:
        noise = problem.noise / problem.scaling.target.variance_unit
    return replace(problem, rows=ArrayRows.of(pools.means(noise)), pools=pools)


def describe(pools: EvenPools) -> str:
    n_rows = pools.n_rows
    if pools.cell_width is None:
        return f"The {n_rows:,} rows are pooled at their {pools.count:,} distinct inputs."
    return (
        f"The {n_rows:,} rows are pooled in {pools.count:,} cells, {pools.cell_width:.3g} standard "
        "deviations of each input wide."
    )
