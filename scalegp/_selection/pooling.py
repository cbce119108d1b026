"""Which rows to pool: those with equal inputs, or those of cells in which noise hides the function.

Cells are chosen without a kernel, by an analysis of variance. They are doubled in width for as long
as the means of the cells that merge differ by little more than noise would make them. What is lost
is then a small share of the noise that is left in a cell's mean.
"""

from dataclasses import replace

import numpy as np
import torch

from scalegp._data.pools import Pools
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp._numerics.grid import NestedCells, may_repeat
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import thresholds
from scalegp.backends._base import Backend
from scalegp.backends._pooling.posterior import pooled
from scalegp.backends._posterior import Posterior
from scalegp.backends._problem import LEAST_LEARNED_NOISE, Problem
from scalegp.backends._vecchia.backend import require_room
from scalegp.backends._wrapper import Wrapper


def _cell_width(X: np.ndarray, y: np.ndarray) -> float | None:
    """The widest cells within which y (n,) looks like noise, if there is any sign of noise."""
    cells = NestedCells(X)
    sums = y[cells.order]
    sizes = np.ones(len(y))
    explained = float(y @ y)  # the sum over cells of `size * mean^2`
    within = 0.0
    width = None
    for level in cells.levels(len(y) - thresholds.SCATTER_FOR_CELLS):
        n_children = np.diff(level.starts, append=len(sums))
        freedom_within = len(y) - len(sums)
        freedom_between = len(sums) - len(level.starts)
        sums = np.add.reduceat(sums, level.starts)
        sizes = np.add.reduceat(sizes, level.starts)
        between = explained - float(sums**2 @ (1 / sizes))
        if freedom_within and freedom_between:
            if within <= 0:
                return None
            # How far beyond noise, in squared standard errors for each cell that merges.
            excess = (between / within * freedom_within - freedom_between) / np.sum(n_children > 1)
            if excess > thresholds.CELL_EXCESS:
                # For a smooth function the excess grows as `width^(d + 2)`.
                shrink = (thresholds.CELL_EXCESS / excess) ** (1 / (X.shape[1] + 2))
                has_noise = (
                    len(y) >= thresholds.LEAST_ROWS_A_CELL * len(sums) * shrink ** -X.shape[1]
                )
                return level.width * shrink if has_noise and shrink > 0.5 else width
        if len(sums) < thresholds.FEWEST_CELLS:
            break
        explained -= between
        within += between
        if len(y) >= thresholds.LEAST_ROWS_A_CELL * len(sums):
            width = level.width
    return width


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


def _cells_by_noise(problem: Problem) -> float | None:
    data = problem.data
    if len(data.y) < thresholds.CELLS_FROM or data.X.shape[1] > thresholds.CELL_COLUMNS:
        return None
    # A slope that few rows fix must not be averaged away.
    if problem.kernel_columns is not None:
        return None
    width = _cell_width(data.X.cpu().numpy(), data.y.cpu().numpy())
    return width if width is not None and _kernel_allows(problem, width) else None


def _is_worth_it(pools: Pools) -> bool:
    saves_rows = pools.degrees_of_freedom >= thresholds.POOLED_SHARE * len(pools.labels)
    return saves_rows or pools.sizes.max() >= thresholds.CROWDED_POOL


def _has_noise(data: Batch, noise: float | None) -> bool:
    return noise is None or noise > 0 or bool((data.noise_var > 0).all())


def choose_pools(problem: Problem, backend: Backend) -> Pools | None:
    """The pools to fit in place of the rows, if any."""
    pooling = backend._pooling
    if pooling == "none":
        return None
    # Rows that stay far too many for the exact GP are refused without being read.
    is_hopeless = backend._size is None and problem.rows.count > thresholds.EXACT_GIVEN_UP_TO
    if is_hopeless and not may_repeat(problem.sample.X.cpu().numpy()):
        return None
    try:
        require_room(problem)
    except TooLargeError:
        return None
    if not _has_noise(problem.data, problem.noise):
        return None

    width = None if isinstance(pooling, str) else float(pooling)
    if pooling == "auto":
        width = _cells_by_noise(problem)
    pools = Pools(problem.data, width)
    leaves_enough = pools.count > problem.trend.size
    is_wanted = _is_worth_it(pools) or (width is not None and pools.degrees_of_freedom > 0)
    return pools if leaves_enough and is_wanted else None


def on_pools(problem: Problem, pools: Pools | None) -> Problem:
    """The problem whose rows are the means of `pools`."""
    if pools is None:
        return problem
    if problem.noise is None:
        noise = max(pools.rough_noise(), LEAST_LEARNED_NOISE)
    else:
        noise = problem.noise / problem.scaling.target.variance_unit
    return replace(problem, rows=ArrayRows.of(pools.means(noise)), pools=pools)


def describe(pools: Pools) -> str:
    n_rows = len(pools.labels)
    if pools.cell_width is None:
        return f"The {n_rows:,} rows are pooled at their {pools.count:,} distinct inputs."
    return (
        f"The {n_rows:,} rows are pooled in {pools.count:,} cells, {pools.cell_width:.3g} standard "
        "deviations of each input wide."
    )


def with_more_rows(posterior: Posterior, backend: Backend, rows: Rows) -> Posterior:
    """The posterior given `rows` too. If they bring repeats, an approximation starts to pool."""
    approximates = backend._size is not None
    if isinstance(posterior, Wrapper) or not approximates or backend._pooling == "none":
        return posterior.update(rows)
    assert posterior.training_rows is not None
    data = posterior.training_rows.join(rows.load())
    pools = Pools(data, None)
    if _is_worth_it(pools) and _has_noise(data, float(posterior.prior.noise())):
        return pooled(posterior, pools)
    return posterior.given(data)
