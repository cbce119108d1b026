"""The range of a model's raw rows, and which columns are named like map axes."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from scalegp._data.rows import Rows
from scalegp._data.summary import Summary

LONGITUDES = frozenset({"lon", "long", "lng", "longitude"})
LATITUDES = frozenset({"lat", "latitude"})
_EASTINGS = LONGITUDES | {"x", "east", "easting"}
_NORTHINGS = LATITUDES | {"y", "north", "northing"}


def named_north_first(first: str, second: str) -> bool:
    return first.casefold() in _NORTHINGS and second.casefold() in _EASTINGS


def _as_ranges(extremes: Tensor) -> np.ndarray:
    return extremes.numpy().T * [-1, 1]


@dataclass(frozen=True)
class Extent:
    """Minus the least, and the greatest, raw values; so two extents join by `maximum`.

    Attributes:
        inputs: (2, d). On the globe, a last column holds longitudes from 0 to 360.
        target: (2,). Both are minus infinity if it is not known.
    """

    inputs: Tensor
    target: Tensor

    @classmethod
    def of(cls, rows: Rows, geographic: bool) -> "Extent":
        summary = Summary.of(rows, geographic)
        return cls(summary.input_extremes, summary.target_extremes)

    def join(self, other: "Extent") -> "Extent":
        return Extent(self.inputs.maximum(other.inputs), self.target.maximum(other.target))

    def ranges(self, n_columns: int) -> np.ndarray:
        """`(low, high)` of each input and then of the target, (d + 1, 2)."""
        return np.vstack([_as_ranges(self.inputs)[:n_columns], _as_ranges(self.target)])

    def map_ranges(self, geographic: bool) -> np.ndarray:
        """`(low, high)` of each input, (d, 2). Longitudes run past 180 if that is much shorter."""
        ranges = _as_ranges(self.inputs)
        if not geographic:
            return ranges
        from_0_to_360 = ranges[-1]
        if np.ptp(from_0_to_360) < 0.9 * np.ptp(ranges[0]):
            ranges[0] = from_0_to_360
        return ranges[:-1]
