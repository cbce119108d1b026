"""The part of a map that is wanted."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from scalegp.spatial._cells import Lattice
from scalegp.spatial._labelled import raster_for
from scalegp.spatial._polygons import are_polygons, cells_within, placed, read_polygons
from scalegp.spatial._rasters import Raster

# Marks the wanted cells (rows, columns) in a run of the map's rows.
Mask = Callable[[slice], np.ndarray]


def _are_flags(values: np.ndarray) -> bool:
    """Whether a 0 means "outside". In a raster of amounts, such as distances, it is a value."""
    return bool((values % 1 == 0).all() and np.count_nonzero(values) <= 1)


def _wanted(values: np.ndarray, are_flags: bool) -> np.ndarray:
    return ~np.isnan(values) & ((values != 0) | (not are_flags))


def _by_raster(raster: Raster, lattice: Lattice, are_flags: bool, rows: slice) -> np.ndarray:
    return _wanted(raster.at(*lattice.rows(rows).places(), lattice), are_flags)


def mask_of(mask: Any, lattice: Lattice) -> Mask:
    """From the user's argument."""
    if mask is None:
        return lambda rows: np.ones(lattice.rows(rows).shape, bool)
    listed = mask if isinstance(mask, list | tuple) else [mask]
    if all(map(are_polygons, listed)):
        given = [polygon for one in listed for _, polygon in read_polygons(one, "mask")]
        polygons = placed(given, lattice, "mask", "the map")
        return lambda rows: cells_within(polygons, lattice.rows(rows))
    raster = raster_for(mask, lattice, "mask")
    if raster is not None:
        return partial(_by_raster, raster, lattice, _are_flags(raster.glance()))
    if np.shape(mask) != lattice.shape or np.asarray(mask).dtype != bool:
        raise ValueError(
            "mask must be a GeoJSON file, polygons, a raster, or booleans in the grid's shape "
            f"{lattice.shape}, which are True where the map is wanted."
        )
    return np.asarray(mask).__getitem__
