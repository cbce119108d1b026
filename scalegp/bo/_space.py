"""Ranges to search, and their map to the unit cube."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Real:
    """Real numbers from `low` to `high`, inclusive. `log` searches their logarithm."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        ends = self.low, self.high
        if not all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends):
            raise ValueError(f"{self} must have finite numbers as its bounds.")
        if self.low > self.high:
            raise ValueError(f"{self} has reversed bounds. Give the low one first.")
        if self.log and self.low <= 0:
            raise ValueError(f"{self} is log-scaled, so its low bound must be above 0.")

    def _ends(self) -> tuple[float, float]:
        """The values that map to 0 and 1."""
        return self.low, self.high

    def _warp(self, values: Any) -> np.ndarray:
        return np.log(values) if self.log else np.asarray(values, float)

    def _to_unit(self, values: np.ndarray) -> np.ndarray:
        low, high = self._warp(self._ends())
        return (self._warp(values) - low) / ((high - low) or 1)

    def _from_unit(self, shares: np.ndarray) -> np.ndarray:
        low, high = self._warp(self._ends())
        values = low + shares * (high - low)
        if self.log:
            values = np.exp(values)
        return values.clip(self.low, self.high)


@dataclass(frozen=True)
class Integer(Real):
    """Whole numbers from `low` to `high`, inclusive. `log` searches their logarithm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1:
            raise ValueError(f"{self} must have whole numbers as its bounds.")

    def _ends(self) -> tuple[float, float]:
        """Half a step wider, so that the first and last numbers get a full share of the cube."""
        return self.low - 0.5, self.high + 0.5

    def _from_unit(self, shares: np.ndarray) -> np.ndarray:
        return np.rint(super()._from_unit(shares))


class Choice(Integer):
    """The number of a category. The cube has a column for each."""


def _as_range(bound: Any) -> Real:
    if isinstance(bound, Real):
        return bound
    if np.shape(bound) != (2,):
        raise ValueError(
            "bounds must list one (low, high), Real or Integer for each input, as in "
            f"[(0, 1), Integer(1, 5)], but it holds {bound!r}."
        )
    low, high = np.asarray(bound).tolist()
    return Real(low, high)


def checked_ranges(bounds: Any) -> list[Real]:
    """The user's bounds, with each `(low, high)` as a `Real`."""
    if isinstance(bounds, Real) or not len(bounds):
        raise ValueError("bounds must list at least one range, as in [(0, 1)].")
    return [_as_range(bound) for bound in bounds]


def _n_columns(bound: Real) -> int:
    return int(bound.high) + 1 if isinstance(bound, Choice) else 1


class Space:
    """Points (n, d) in the ranges' own units, and their images (n, width) in the unit cube."""

    def __init__(self, ranges: Sequence[Real]) -> None:
        self.ranges = list(ranges)
        # Where each range's columns start in the cube, and where the last one's end.
        self._edges = np.cumsum([0, *map(_n_columns, ranges)])
        self.width = int(self._edges[-1])

    def encode(self, X: np.ndarray) -> np.ndarray:
        """The images (n, width) of points (n, d)."""
        columns = []
        for bound, values in zip(self.ranges, X.T, strict=True):
            if isinstance(bound, Choice):
                columns.append(np.eye(_n_columns(bound))[values.astype(int)])
            else:
                columns.append(bound._to_unit(values))
        return np.column_stack(columns)

    def decode(self, U: np.ndarray) -> np.ndarray:
        """The points (n, d) whose images are nearest to U (n, width)."""
        columns = []
        for bound, shares in zip(self.ranges, np.split(U, self._edges[1:-1], axis=1), strict=True):
            if isinstance(bound, Choice):
                columns.append(shares.argmax(1))
            else:
                columns.append(bound._from_unit(shares[:, 0]))
        return np.column_stack(columns).astype(float)

    def snap(self, U: np.ndarray) -> np.ndarray:
        """The nearest images (n, width) of real points."""
        return self.encode(self.decode(U))

    @property
    def continuous(self) -> np.ndarray:
        """Which columns (width,) of the cube take any value."""
        is_real = [not isinstance(bound, Integer) for bound in self.ranges]
        return np.repeat(is_real, np.diff(self._edges))
