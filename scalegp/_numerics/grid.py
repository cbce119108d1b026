"""Points in nested square cells, by their place on the Z-order curve (Morton, 1966).

A point's code interleaves the bits of its coordinates. Sorted by code, the points of any cell stand
together, and dropping the last d bits of a code gives that of the cell twice as wide.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_CODE_BITS = 62
_MOST_BITS_AN_AXIS = 24
_BITS_AT_ONCE = 12
# More axes would leave too few bits for each, so only the widest ones count.
_MOST_AXES = 8


def _spread_bits(values: np.ndarray, n_bits: int, stride: int) -> np.ndarray:
    """Whole numbers below `2^n_bits`, with bit i moved to place `i * stride`."""
    small = np.arange(2 ** min(n_bits, _BITS_AT_ONCE))
    table = sum(((small >> bit) & 1) << (bit * stride) for bit in range(min(n_bits, _BITS_AT_ONCE)))
    spread = np.zeros_like(values)
    for shift in range(0, n_bits, _BITS_AT_ONCE):
        spread |= np.take(table, (values >> shift) & (len(small) - 1)) << (shift * stride)
    return spread


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.r_[True, values[1:] != values[:-1]])


@dataclass(frozen=True)
class Level:
    """The occupied cells of one width.

    `starts` say where each begins among the cells of the level before, or among the sorted points.
    """

    width: float
    starts: np.ndarray


class NestedCells:
    """Points (n, d) in cells of every width. `order` sorts them along the curve."""

    def __init__(self, points: np.ndarray, step: float | None = None) -> None:
        """With a `step`, they lie on a grid of that spacing which starts at 0."""
        axes = np.ascontiguousarray(points.T)
        lowest = axes.min(1) if step is None else np.zeros(len(axes))
        ranges = axes.max(1) - lowest
        widest = np.argsort(-ranges, kind="stable")[:_MOST_AXES]
        self._n_axes = len(widest)
        self._n_bits = min(_CODE_BITS // self._n_axes, _MOST_BITS_AN_AXIS)
        self._finest = float(ranges.max()) / (2**self._n_bits - 1) or 1.0
        if step is not None:
            self._finest = step * 2.0 ** max(math.ceil(math.log2(self._finest / step)), 0)
        codes = np.zeros(len(points), np.int64)
        for place, axis in enumerate(widest):
            steps = ((axes[axis] - lowest[axis]) / self._finest).astype(np.int64)
            codes |= _spread_bits(steps, self._n_bits, self._n_axes) << place
        self.order = np.argsort(codes)
        self._codes = codes[self.order]

    def _first_level(self, most_cells: int) -> int:
        """The number of doublings after which there are at most so many cells.

        Adjacent codes merge once the top bit in which they differ has been shifted out, and each
        doubling shifts out one bit for each axis.
        """
        differences = self._codes[1:] ^ self._codes[:-1]
        n_merges = min(len(self._codes) - most_cells, len(differences))
        if n_merges <= 0:
            return 0
        last_to_vanish = int(np.partition(differences, n_merges - 1)[n_merges - 1])
        return math.ceil(last_to_vanish.bit_length() / self._n_axes)

    def levels(self, most_cells: int) -> Iterator[Level]:
        """From the finest with at most so many cells, doubling in width until one cell is left."""
        first = self._first_level(most_cells)
        codes = self._codes >> (first * self._n_axes)
        for level in range(first, self._n_bits + 1):
            starts = run_starts(codes)
            yield Level(self._finest * 2**level, starts)
            codes = codes[starts] >> self._n_axes


def label_rows(table: np.ndarray) -> np.ndarray:
    """Numbers (n,) from 0, in order of first appearance, that are equal for equal rows (n, d)."""
    import pandas as pd

    if table.dtype.kind == "i" and table.size and table.shape[1] <= _MOST_AXES:
        lowest = table.min(0)
        shape = table.max(0) - lowest + 1
        if np.log2(shape).sum() < _CODE_BITS:
            return pd.factorize(np.ravel_multi_index((table - lowest).T, shape))[0]
    labels = np.zeros(len(table), np.int64)
    for column in table.T:
        codes, values = pd.factorize(column)
        labels, found = pd.factorize(labels * len(values) + codes)
        if len(found) == len(table):
            break
    return labels


def may_repeat(table: np.ndarray) -> bool:
    """False only if the rows (n, d) are all distinct. It is far quicker than `label_rows`."""
    weights = np.sqrt(np.arange(2, 2 + table.shape[1]) + np.pi)
    # Column by column, as a matrix product may round equal rows differently.
    mixed = np.sort(sum(weight * column for weight, column in zip(weights, table.T, strict=True)))
    return bool((mixed[1:] == mixed[:-1]).any())
