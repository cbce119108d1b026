"""Cells for rows that are not in memory, by the same tests as for those that are.

One pass sums the rows in cells as fine as memory allows, and the analysis of variance in `cells.py`
starts from those. A second pass sums them in the cells that it chose.
"""

import numpy as np

from scalegp._data.cell_sums import CellSums
from scalegp._numerics.grid import label_rows
from scalegp._runtime.memory import TooLargeError
from scalegp._selection import cells, thresholds
from scalegp.backends._problem import Problem

_MOST_HALVINGS = 24


def _occupied(X: np.ndarray, width: float) -> float:
    """How many cells all the rows fill, from a sample X (n, d) of them (Chao, 1984)."""
    sizes = np.bincount(label_rows((X // width).astype(np.int64)))
    n_single, n_double = np.sum(sizes == 1), np.sum(sizes == 2)
    return len(sizes) + float(n_single * (n_single - 1)) / (2 * n_double + 2)


def in_cells(problem: Problem, width: float, origin: np.ndarray | float = 0.0) -> CellSums:
    entry = problem.checkpoint.entry("cells")
    with problem.progress.stage("Pooling the rows", problem.rows.count, "row") as tick:
        return CellSums.of(problem.rows, width, origin, tick, entry)


def widest_streamed_cells(problem: Problem) -> float | None:
    """As `cells.widest_cells`."""
    assert problem.box is not None
    lowest, highest = (corner.cpu().numpy() for corner in problem.box)
    sample = problem.rows.sample(thresholds.CELL_SAMPLE, problem.seed).X.cpu().numpy() - lowest
    # A little more, or the highest row would have a cell to itself.
    side = float((highest - lowest).max()) * 2**_MOST_HALVINGS / (2**_MOST_HALVINGS - 1) or 1.0
    most = min(thresholds.FINEST_CELLS, 4 * problem.rows.count)
    width = side
    while width > side / 2**_MOST_HALVINGS and _occupied(sample, width / 2) <= most:
        width /= 2
    try:
        return cells.widest_from(in_cells(problem, width, lowest))
    except TooLargeError:
        return None
