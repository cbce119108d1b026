"""Finding numbers such as -9999 that stand for missing values.

A fill value lies beyond an empty stretch that is long beside the whole range of the other values.
Skew and heavy tails leave no such stretch, as lesser extremes lead up to the greatest. A usual code
is refused there. Any other value may be real, so it only draws a warning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table.rows import Batch, Rows, Sums, greater

# What instruments, NetCDF, GDAL and integer types commonly use, with either sign.
_SIZES = (999, 999.9, 8888, 9999, 9999.9, 32767, 32768, 65535, 99999, 999999, 9999999)
_HUGE_SIZES = (2**31 - 1, 2**32 - 1, 1e20, 1e30, 9.96921e36, 9.97e36, 3.4e38, 3.4028235e38)
_CODES = np.array([-99, -99.9, -99.99, -999.99, *np.outer([-1, 1], _SIZES + _HUGE_SIZES).flat])
_SMALLEST_CODE = 99
# Codes may have been stored in float32.
_CODE_RTOL = 1e-7
# How many ranges of the other values must lie empty. One sample in a hundred from a Cauchy
# distribution, and one in ten thousand from Student's t with two degrees, leaves a hundred.
_RANGES_IF_USUAL = 1
_RANGES_OTHERWISE = 100
# A count or a price can well be 999, so a positive code must lie further out to be refused.
_RANGES_IF_POSITIVE = 5
# The range of fewer distinct values says too little about a value that is not a usual one.
_FEWEST_OTHERS = 10
_MOST_AT_EACH_END = 2
_BLOCK_ROWS = 2**13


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


def is_code(values: np.ndarray | float) -> np.ndarray:
    """Which values are among the usual codes."""
    return np.isclose(np.asarray(values)[..., None], _CODES, _CODE_RTOL, 0).any(-1)


def _is_surely_a_code(value: float, low: float, high: float) -> bool:
    """Whether it is a usual code, and can hardly be real beside values from `low` to `high`."""
    distance = max(low - value, value - high)
    n_ranges = _RANGES_IF_POSITIVE if value > 0 else _RANGES_IF_USUAL
    is_far = distance > n_ranges * (high - low) or (value <= -999 and low >= 0)
    # A longitude of -99 or a pressure of 999 is about as large as its neighbours.
    return is_far and distance > abs(value) / 2 and bool(is_code(value))


def refuse_code(title: str, found: FillValue) -> None:
    if _is_surely_a_code(found.value, found.low, found.high):
        remedy = "drop those rows" if title == "y" else "leave such cells empty (NaN)"
        raise ValueError(
            f"{title} has {found.value:.6g} in row {found.row} (from 0), far from its other "
            f"values. If that marks a missing value, {remedy}. If it is real, change it slightly."
        )


def refuse_codes(values: np.ndarray, ranges: np.ndarray, title: Callable[[int], str]) -> None:
    """Raise if new rows (n, c) have a code far from both the fit's `ranges` (c, 2) and the rest."""
    low, high = ranges.T
    least, most = np.minimum(low, -_SMALLEST_CODE / 2), np.maximum(high, _SMALLEST_CODE / 2)
    is_suspect = np.zeros(len(ranges), bool)
    for part in spans(len(values), _BLOCK_ROWS):
        # NumPy is slow along short rows.
        block = np.asfortranarray(values[part])
        is_suspect |= ((block < least) | (block > most)).any(axis=0)
    for column in np.flatnonzero(is_suspect).tolist():
        cells = values[:, column]
        distinct = np.unique(cells[(cells < low[column]) | (cells > high[column])])
        ends = np.r_[distinct[:_MOST_AT_EACH_END], distinct[-_MOST_AT_EACH_END:]]
        for code in (codes := ends[is_code(ends)]).tolist():
            others = np.r_[distinct[~np.isin(distinct, codes)], ranges[column]]
            row = int(np.argmax(cells == code))
            refuse_code(title(column), FillValue(column, row, code, others.min(), others.max()))


def _stands_apart(value: float, low: float, high: float, n_others: int) -> bool:
    """Whether `value` is far from `n_others` distinct values that run from `low` to `high`."""
    ranges_away = max(low - value, value - high) / (high - low)
    if ranges_away > _RANGES_OTHERWISE and n_others >= _FEWEST_OTHERS:
        return True
    is_far_code = ranges_away > _RANGES_IF_USUAL and bool(is_code(value))
    return is_far_code or _is_surely_a_code(value, low, high)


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
    unseen = [value for value in _CODES if _stands_apart(value, others[0], others[-1], 0)]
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
