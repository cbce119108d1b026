"""Finding the cells that no model can use, whatever source they come from.

A source passes its numbers here, and only has to say where the row that comes back lies: in an
array, a file, a partition or a table's lines.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from scalegp._runtime.memory import chunk_rows, spans

DROP_OR_FILL = "Drop or fill the rows with missing or invalid values."
GIVE_VARIANCES = "Give variances, in squared units of y."


class Fault(Enum):
    NOT_FINITE = auto()
    NEGATIVE_VARIANCE = auto()


class Marked(NamedTuple):
    """The first cell that a test marks, and how many rows have such a cell.

    Rows and columns count from 0. In a vector, the column is 0.
    """

    row: int
    column: int
    value: float
    n_rows: int


class BadCells(NamedTuple):
    """What is wrong, and where."""

    fault: Fault
    where: Marked


def not_finite(values: np.ndarray) -> np.ndarray:
    """Which cells are NaN or infinite."""
    return ~np.isfinite(values)


def _as_table(values: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim == 1 else values


def find_marked(values: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> Marked | None:
    """The cells of `values` (n,) or (n, c) for which `test` is true, if there are any.

    The test sees a chunk of rows at a time, so a memory-mapped array is never loaded whole.
    """
    table = _as_table(values)
    first = None
    n_rows = 0
    for part in spans(len(table), chunk_rows(table[:1].size)):
        marks = test(table[part])
        if not marks.any():
            continue
        marks = marks.reshape(len(marks), -1)
        n_rows += int(np.count_nonzero(marks.any(axis=1)))
        if first is None:
            row, column = np.argwhere(marks)[0].tolist()
            first = (part.start + row, column)
    if first is None:
        return None
    row, column = first
    return Marked(row, column, float(table[row].flat[column]), n_rows)


def find_bad_cells(
    values: np.ndarray, *, ends_in_noise: bool = False, n_with_gaps: int = 0
) -> BadCells | None:
    """The cells of `values` (n,) or (n, c) that are not finite, or else negative variances.

    `ends_in_noise` says that the last column, or the only one, holds known noise variances. The
    first `n_with_gaps` columns may hold NaN.
    """
    table = _as_table(values)

    def is_bad(part: np.ndarray) -> np.ndarray:
        marks = not_finite(part)
        if n_with_gaps and marks.any():
            marks[:, :n_with_gaps] &= ~np.isnan(part[:, :n_with_gaps])
        return marks

    if where := find_marked(table, is_bad):
        return BadCells(Fault.NOT_FINITE, where)
    if ends_in_noise and (where := find_marked(table[:, -1], lambda variances: variances < 0)):
        return BadCells(Fault.NEGATIVE_VARIANCE, where._replace(column=table.shape[1] - 1))
    return None
