"""The range of the training inputs, and which columns are named like map axes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from scalegp._data.rows import Batch, Rows, Sums
from scalegp._numerics.memory import chunk_rows

LONGITUDES = frozenset({"lon", "long", "lng", "longitude"})
LATITUDES = frozenset({"lat", "latitude"})
_EASTINGS = LONGITUDES | {"x", "east", "easting"}
_NORTHINGS = LATITUDES | {"y", "north", "northing"}


def named_north_first(first: str, second: str) -> bool:
    return first.casefold() in _NORTHINGS and second.casefold() in _EASTINGS


def _extremes(geographic: bool, batch: Batch) -> Sums:
    X = torch.cat([batch.X, batch.X[:, :1] % 360], 1) if geographic else batch.X
    return (torch.stack([-X.amin(0), X.amax(0)]),)


def extremes_of(rows: Rows, geographic: bool) -> Tensor:
    """Minus the least, and the greatest, of each raw column; so two results join by `maximum`.

    With `geographic`, a last column holds longitudes from 0 to 360.
    """
    chunk = chunk_rows(8 * rows.sample(1, seed=0).X.shape[1])
    return rows.map_add(partial(_extremes, geographic), chunk, add=torch.maximum)[0]


def ranges_of(extremes: Tensor, geographic: bool) -> np.ndarray:
    """`(low, high)` of each column, (d, 2). Longitudes run past 180 if that is much shorter."""
    ranges = extremes.numpy().T * [-1, 1]
    if geographic and np.ptp(ranges[-1]) < 0.9 * np.ptp(ranges[0]):
        ranges[0] = ranges[-1]
    return ranges[:-1] if geographic else ranges
