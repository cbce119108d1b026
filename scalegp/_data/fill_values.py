"""Finding numbers such as -9999 that stand for missing values.

A fill value lies beyond an empty stretch that is long beside the whole range of the other values.
Skew and heavy tails leave no such stretch, as lesser extremes lead up to the greatest.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums, greater
from scalegp._runtime.memory import chunk_rows

# What instruments, NetCDF, GDAL and integer types commonly use. Beyond `_HUGE`, any value counts.
_USUAL = (99.99, 999, 999.9, 999.99, 8888, 9999, 9999.9, 32767, 32768, 65535, 99999, 999999)
_HUGE = 2**31 - 1
# How many ranges of the other values must lie empty. One sample in a hundred from a Cauchy law,
# and one in ten thousand from Student's t with two degrees, leaves a hundred.
_RANGES_IF_USUAL = 1
_RANGES_OTHERWISE = 100
# The range of fewer distinct values says too little about a value that is not a usual one.
_FEWEST_OTHERS = 10
_MOST_AT_EACH_END = 2


@dataclass(frozen=True)
class FillValue:
    """`value` stands first in `row` of `column`, where d is y. Others run from `low` to `high`."""

    column: int
    row: int
    value: float
    low: float
    high: float


def _table(batch: Batch) -> Tensor:
    return torch.cat([batch.X, batch.y[:, None]], 1)


def _is_usual(value: float) -> bool:
    size = abs(value)
    return size >= _HUGE or value == -99 or any(abs(size - usual) < 1e-3 for usual in _USUAL)


def _stands_apart(value: float, low: float, high: float, n_others: int) -> bool:
    """Whether `value` is far from `n_others` distinct values that run from `low` to `high`."""
    ranges_away = max(low - value, value - high) / (high - low)
    if _is_usual(value):
        return ranges_away > _RANGES_IF_USUAL
    return ranges_away > _RANGES_OTHERWISE and n_others >= _FEWEST_OTHERS


def _suspects(distinct: list[float]) -> list[float]:
    """The most of these sorted values, taken from the ends, that all stand apart from the rest."""
    found: list[float] = []
    for n_below, n_above in product(range(_MOST_AT_EACH_END + 1), repeat=2):
        stop = len(distinct) - n_above
        n_others = stop - n_below
        has_range = n_others >= 2
        would_find_more = n_below + n_above > len(found)
        if not (has_range and would_find_more):
            continue
        ends = distinct[:n_below] + distinct[stop:]
        low, high = distinct[n_below], distinct[stop - 1]
        if all(_stands_apart(value, low, high, n_others) for value in ends):
            found = ends
    return found


def _extremes_without(column: int, suspects: Tensor, batch: Batch) -> Sums:
    """Minus the least, and the greatest, of the column's other values."""
    values = _table(batch)[:, column]
    signed = torch.stack([-values, values])
    return (signed.masked_fill(torch.isin(values, suspects), -torch.inf).amax(1),)


def _first_row(rows: Rows, column: int, value: float, chunk: int) -> int | None:
    start = 0
    for batch in rows.batches(chunk):
        matches = np.flatnonzero(_table(batch)[:, column].numpy() == value)
        if len(matches):
            return start + int(matches[0])
        start += len(batch.y)
    return None


def _fill_value_in(rows: Rows, column: int, sampled: np.ndarray, chunk: int) -> FillValue | None:
    """`sampled` are some of the column's values, with its least and greatest among them."""
    distinct = np.unique(sampled).tolist()
    suspects = _suspects(distinct)
    if not suspects:
        return None
    others = [value for value in distinct if value not in suspects]

    # Other fill values, too rare for the sample, must not pass for the end of the range.
    usual = [sign * size for size in _USUAL for sign in (-1, 1)]
    unseen = [value for value in usual if _stands_apart(value, others[0], others[-1], 0)]
    ignored = torch.from_numpy(np.array(suspects + unseen, dtype=float))
    (extremes,) = rows.map_add(partial(_extremes_without, column, ignored), chunk, add=greater)
    minus_least, greatest = extremes.tolist()
    low = min(-minus_least, others[0])
    high = max(greatest, others[-1])

    for value in suspects:
        if _stands_apart(value, low, high, len(others)):
            row = _first_row(rows, column, value, chunk)
            if row is not None:
                return FillValue(column, row, value, low, high)
    return None


def find_fill_values(rows: Rows, sample: Batch, ranges: np.ndarray) -> list[FillValue]:
    """The likely fill value, if any, in each column of `[X, y]`, all in the user's units.

    `ranges` (d + 1, 2) are the least and greatest values of `rows`. A random `sample`, which may
    include earlier rows, clears most columns, so that only a suspect one costs a pass.
    """
    table = np.vstack([_table(sample).numpy(), ranges.T])
    chunk = chunk_rows(8 * table.shape[1])
    found = [_fill_value_in(rows, column, values, chunk) for column, values in enumerate(table.T)]
    return [fill_value for fill_value in found if fill_value is not None]
