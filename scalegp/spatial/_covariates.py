"""The values in `at=`, as the cells of a model's columns. NaN is where one is missing."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scalegp._data.columns import Column
from scalegp.spatial._cells import Lattice
from scalegp.spatial._labelled import is_labelled, raster_for
from scalegp.spatial._rasters import FileRaster, Raster, is_path


class Places(NamedTuple):
    """Coordinates in a lattice's system, which broadcast; and which of its `rows` they are."""

    east: np.ndarray
    north: np.ndarray
    rows: slice | None = None


# Gives one value, or one for each place.
Covariate = Callable[[Places], np.ndarray]


def _as_numbers(value: Any, what: str) -> np.ndarray:
    """Floats, with NaN in place of what is masked."""
    try:
        return np.ma.filled(np.ma.asarray(value).astype(float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} must be a number, an array of numbers, a raster file or a DataArray, but this "
            f"{type(value).__name__} is none of them."
        ) from error


def _as_cells(value: Any, column: Column, what: str) -> np.ndarray:
    """Numbers, labels or times, as the model reads them."""
    if column.kind == "number":
        return _as_numbers(value, what)
    given = np.ma.asarray(value)
    cells = pd.Series(given.data.ravel(), name=what).mask(np.ma.getmaskarray(given).ravel())
    return np.where(cells.isna(), np.nan, column.read(cells)).reshape(given.shape)


def _finite(values: np.ndarray, what: str) -> np.ndarray:
    if np.isinf(values).any():
        raise ValueError(f"{what} has infinite values. Set them to NaN to leave those cells blank.")
    return values


def _check_levels(values: np.ndarray, column: Column, what: str) -> None:
    """A raster's codes must be the table's labels."""
    is_new = _as_cells(values, column, what) < 0
    if not is_new.any():
        return
    new = ", ".join(
        f"{one:g}" if isinstance(one, float) else str(one) for one in values[is_new][:8]
    )
    if is_new.all():
        raise ValueError(
            f"{what} holds {new}, but the model's levels are {', '.join(column.levels[:8])}. Use "
            "the same labels in the table as in the raster."
        )
    warnings.warn(f"{what} has new levels, whose cells get a wider std: {new}.", stacklevel=2)


def _of_raster(raster: Raster, lattice: Lattice, column: Column) -> Covariate:
    what = raster.what
    if isinstance(raster, FileRaster) and raster.n_bands > 1:
        warnings.warn(f"{what} has {raster.n_bands} bands, and the first is used.", stacklevel=2)
    if column.kind == "category":
        _check_levels(raster.glance(), column, what)

    def covariate(places: Places) -> np.ndarray:
        return _finite(_as_cells(raster.at(places.east, places.north, lattice), column, what), what)

    return covariate


def _is_raster(value: Any, column: Column) -> bool:
    """Text may also be a label, a date or a number."""
    if not isinstance(value, str):
        return is_path(value) or is_labelled(value)
    has_ending = Path(value).suffix[1:2].isalpha()
    return value not in column.levels and (has_ending or Path(value).is_file())


def covariate_of(value: Any, column: Column, lattice: Lattice, what: str) -> Covariate:
    """From one value, a raster, or an array in the lattice's shape with the southern row first."""
    raster = raster_for(value, lattice, what) if _is_raster(value, column) else None
    if raster is not None:
        return _of_raster(raster, lattice, column)
    cells = _as_cells(value, column, what)
    if cells.ndim == 0:
        if not np.isfinite(cells):
            raise ValueError(f"{what} is {value}. Give a finite number.")
        if column.kind == "category" and cells < 0:
            warnings.warn(f"{what} is {value!r}, a new level, so the std is wider.", stacklevel=2)
        return lambda places: cells
    if cells.shape != lattice.shape:
        raise ValueError(
            f"{what} has shape {cells.shape}. Give one number, or one per cell in shape "
            f"{lattice.shape} with the southern row first, or a DataArray with coordinates."
        )
    _finite(cells, what)
    return lambda places: cells[places.rows]
