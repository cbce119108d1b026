"""The values in `at=`: one number, or a value for each cell of the map, NaN where it is missing."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalegp._data.columns import Column
from scalegp.spatial._cells import Axis
from scalegp.spatial._positions import runs_east, runs_north
from scalegp.spatial._resampling import resample

if TYPE_CHECKING:
    from xarray import DataArray


def _as_raster(value: Any, x: Axis, y: Axis) -> "DataArray | None":
    """`value` as a DataArray, if it labels its cells."""
    import xarray

    if isinstance(value, xarray.DataArray) and value.ndim > 0:
        return value
    if isinstance(value, pd.DataFrame):
        names = [value.index.name, value.columns.name]
        is_pivot_table = all(
            name in (x.label, y.label) or runs_east(name) or runs_north(name) for name in names
        )
        if is_pivot_table:
            return xarray.DataArray(value)
    return None


def _as_numbers(value: Any, what: str) -> np.ndarray:
    """Floats, with NaN in place of what is masked."""
    try:
        return np.ma.filled(np.ma.asarray(value).astype(float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} must be a number, an array of numbers or a DataArray, but this "
            f"{type(value).__name__} is none of them."
        ) from error


def _as_cells(value: Any, key: int | str, column: Column) -> np.ndarray:
    """Labels or times, as the model reads them."""
    given = np.ma.asarray(value)
    cells = pd.Series(given.data.ravel(), name=key).mask(np.ma.getmaskarray(given).ravel())
    return np.where(cells.isna(), np.nan, column.read(cells)).reshape(given.shape)


def cell_values(
    value: Any, key: int | str, x: Axis, y: Axis, wkt: str | None, column: Column
) -> np.ndarray:
    """`at[key]` as one cell of the `column`, or as cells (rows, columns) from the south-west."""
    what = f"at[{key!r}]"
    raster = _as_raster(value, x, y)
    if column.kind == "number":
        values = _as_numbers(value, what) if raster is None else resample(raster, x, y, wkt, what)
    elif raster is None:
        values = _as_cells(value, key, column)
    else:
        raise ValueError(f"{what} is a {column.kind}. Give one, or an array in the grid's shape.")
    shape = (len(y.centres), len(x.centres))
    if values.shape not in ((), shape):
        raise ValueError(
            f"{what} has shape {values.shape}. Give one number, or one per cell in shape {shape} "
            "with the southern row first, or a DataArray with coordinates."
        )
    if values.ndim == 0 and not np.isfinite(values):
        raise ValueError(f"{what} is {values}. Give a finite number.")
    if np.isinf(values).any():
        raise ValueError(f"{what} has infinite values. Set them to NaN to leave those cells blank.")
    return values
