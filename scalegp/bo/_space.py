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
        if not all(
            isinstance(end, numbers.Real) and math.isfinite(end) for end in (self.low, self.high)
        ):
            raise ValueError(f"{self} must have finite numbers as its bounds.")
        if self.low > self.high:
            raise ValueError(f"{self} has reversed bounds. Give the low one first.")
        if self.log and self.low <= 0:
            raise ValueError(f"{self} is log-scaled, so its low bound must be above 0.")

    def _ends(self) -> tuple[float, float]:
        return self.low, self.high

    def _warp(self, values: Any) -> np.ndarray:
        return np.log(values) if self.log else np.asarray(values, float)

    def _to_unit(self, values: np.ndarray) -> np.ndarray:
        low, high = self._warp(self._ends())
        return (self._warp(values) - low) / ((high - low) or 1)

    def _from_unit(self, shares: np.ndarray) -> np.ndarray:
        low, high = self._warp(self._ends())
        values = low + shares * (high - low)
        return (np.exp(values) if self.log else values).clip(self.low, self.high)


@dataclass(frozen=True)
class Integer(Real):
    """Whole numbers from `low` to `high`, inclusive. `log` searches their logarithm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1:
            raise ValueError(f"{self} must have whole numbers as its bounds.")

    def _ends(self) -> tuple[float, float]:
        return self.low - 0.5, self.high + 0.5

    def _from_unit(self, shares: np.ndarray) -> np.ndarray:
        return np.rint(super()._from_unit(shares))


class Choice(Integer):
    """The number of a category. The cube has a column for each."""


def checked_ranges(bounds: Any) -> list[Real]:
    def as_range(bound: Any) -> Real:
        if isinstance(bound, Real):
            return bound
        if np.shape(bound) != (2,):
            raise ValueError(
                "bounds must list one (low, high), Real or Integer for each input, as in "
                f"[(0, 1), Integer(1, 5)], but it holds {bound!r}."
            )
        return Real(*np.asarray(bound).tolist())

    if isinstance(bounds, Real) or not len(bounds):
        raise ValueError("bounds must list at least one range, as in [(0, 1)].")
    return [as_range(bound) for bound in bounds]


class Space:
    """Points (n, d) in the ranges' own units, and their images (n, width) in the unit cube."""

    def __init__(self, ranges: Sequence[Real]) -> None:
        self.ranges = list(ranges)
        self._edges = np.cumsum(
            [0] + [int(r.high) + 1 if isinstance(r, Choice) else 1 for r in ranges]
        )
        self.width = int(self._edges[-1])

    def encode(self, X: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [
                np.eye(int(r.high) + 1)[x.astype(int)] if isinstance(r, Choice) else r._to_unit(x)
                for r, x in zip(self.ranges, X.T, strict=True)
            ]
        )

    def decode(self, U: np.ndarray) -> np.ndarray:
        parts = zip(self.ranges, np.split(U, self._edges[1:-1], axis=1), strict=True)
        return np.column_stack(
            [u.argmax(1) if isinstance(r, Choice) else r._from_unit(u[:, 0]) for r, u in parts]
        ).astype(float)

    def snap(self, U: np.ndarray) -> np.ndarray:
        """The nearest images of real points."""
        return self.encode(self.decode(U))

    @property
    def continuous(self) -> np.ndarray:
        """Which columns of the cube take any value."""
        return np.repeat([not isinstance(r, Integer) for r in self.ranges], np.diff(self._edges))
