"""Which rows to pool: those with equal inputs, or those of cells in which noise hides all else."""

from dataclasses import replace

import torch

from scalegp._data.cell_sums import CellSums
from scalegp._data.pools import EvenPools, Pools, have_noise
from scalegp._data.rows import ArrayRows
from scalegp._numerics.grid import may_repeat
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import cells, thresholds
from scalegp._selection.streamed_cells import in_cells, widest_streamed_cells
from scalegp.backends._base import Backend
from scalegp.backends._problem import LEAST_LEARNED_NOISE, Problem
from scalegp.backends._vecchia.backend import require_room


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
    return problem.optimize or float(correlation) > thresholds.CELL_CORRELATION


def _may_have_cells(problem: Problem) -> bool:
    has_few_columns = problem.sample.X.shape[1] <= thresholds.CELL_COLUMNS
    # A slope that few rows fix must not be averaged away.
    has_no_slopes = problem.kernel_columns is None
    return problem.rows.count >= thresholds.CELLS_FROM and has_few_columns and has_no_slopes


def _cells_by_noise(problem: Problem) -> Pools | None:
    if not _may_have_cells(problem):
        return None
    data = problem.data
    width = cells.widest_cells(data.X.cpu().numpy(), data.y.cpu().numpy())
    if width is None or not _kernel_allows(problem, width):
        return None
    pools = Pools(data, width)
    return None if cells.hide_signal(pools, data, pools.labels) else pools


def streamed_pools(problem: Problem, pooling: str | float) -> CellSums | None:
    """Cells that stand for the rows without loading them, if there are any such."""
    if problem.noise == 0 or problem.has_known_noise:
        return None
    if not isinstance(pooling, str):
        return in_cells(problem, float(pooling))
    if pooling != "auto" or not _may_have_cells(problem):
        return None
    width = widest_streamed_cells(problem)
    if width is None or not _kernel_allows(problem, width):
        return None
    pools = in_cells(problem, width)
    sample = problem.rows.sample(problem.rows.reservoir.count, problem.seed)
    labels = pools.labels_of(sample.X.cpu().numpy())
    return None if cells.hide_signal(pools, sample, labels) else pools


def has_room(problem: Problem) -> bool:
    """Whether Vecchia could hold every row."""
    try:
        require_room(problem)
    except TooLargeError:
        return False
    return True


def choose_pools(problem: Problem, backend: Backend) -> EvenPools | None:
    """The pools to fit in place of the rows, if any."""
    pooling = backend._pooling
    if pooling == "none":
        return None
    # Rows that stay far too many for the exact GP are refused without being read.
    is_hopeless = backend._size is None and problem.rows.count > thresholds.EXACT_GIVEN_UP_TO
    if is_hopeless and not may_repeat(problem.sample.X.cpu().numpy()):
        return None
    is_roomy = has_room(problem)
    if problem.rows.is_streamed and (problem.rows.count > thresholds.LOADED_UP_TO or not is_roomy):
        streamed = streamed_pools(problem, pooling)
        if streamed is not None:
            return streamed
    if not is_roomy or not have_noise(problem.data, problem.noise):
        return None

    pools = _cells_by_noise(problem) if pooling == "auto" else None
    if pools is None:
        pools = Pools(problem.data, None if isinstance(pooling, str) else float(pooling))
    are_cells = pools.cell_width is not None
    leaves_enough = pools.count > problem.trend.size
    is_wanted = pools.are_worth_it or (are_cells and pools.degrees_of_freedom > 0)
    return pools if leaves_enough and is_wanted else None


def on_pools(problem: Problem, pools: EvenPools | None) -> Problem:
    """The problem whose rows are the means of `pools`."""
    if pools is None:
        return problem
    if problem.noise is None:
        noise = max(pools.rough_noise(), LEAST_LEARNED_NOISE)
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
