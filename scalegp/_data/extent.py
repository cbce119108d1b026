"""What a model remembers of its raw rows, and which columns are named like map axes."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._runtime.memory import chunk_rows

LONGITUDES = frozenset({"lon", "long", "lng", "longitude"})
LATITUDES = frozenset({"lat", "latitude"})
_EASTINGS = LONGITUDES | {"x", "east", "easting"}
_NORTHINGS = LATITUDES | {"y", "north", "northing"}


def named_north_first(first: str, second: str) -> bool:
    return first.casefold() in _NORTHINGS and second.casefold() in _EASTINGS


def _extremes(geographic: bool, batch: Batch) -> Sums:
    X = torch.cat([batch.X, batch.X[:, :1] % 360], 1) if geographic else batch.X
    return torch.stack([-X.amin(0), X.amax(0)]), torch.stack([-batch.y.min(), batch.y.max()])


@dataclass(frozen=True)
class Extent:
    """Minus the least, and the greatest, raw values; so two extents join by `maximum`.

    Attributes:
        inputs: (2, d). On the globe, a last column holds longitudes from 0 to 360.
        target: (2,).
    """

    inputs: Tensor
    target: Tensor

    @classmethod
    def of(cls, rows: Rows, geographic: bool) -> "Extent":
        chunk = chunk_rows(8 * rows.sample(1, seed=0).X.shape[1])
        return cls(*rows.map_add(partial(_extremes, geographic), chunk, add=torch.maximum))

    def ranges(self, n_columns: int) -> np.ndarray:
        """`(low, high)` of each input and then of the target, (d + 1, 2)."""
        return np.vstack([self.inputs.numpy().T[:n_columns], self.target.numpy()]) * [-1, 1]


def ranges_of(extremes: Tensor, geographic: bool) -> np.ndarray:
    """`(low, high)` of each column, (d, 2). Longitudes run past 180 if that is much shorter."""
    ranges = extremes.numpy().T * [-1, 1]
    if geographic and np.ptp(ranges[-1]) < 0.9 * np.ptp(ranges[0]):
        ranges[0] = ranges[-1]
    return ranges[:-1] if geographic else ranges
