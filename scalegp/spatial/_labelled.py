"""DataArrays as rasters: which of their dimensions run east and north, and their cells."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalegp._runtime.extras import needing
from scalegp.spatial._cells import Bounds, Lattice, Layout
from scalegp.spatial._crs import wkt_of
from scalegp.spatial._layers import spacing
from scalegp.spatial._positions import runs_east, runs_north
from scalegp.spatial._rasters import GLANCE, FileRaster, Raster, is_path

if TYPE_CHECKING:
    from xarray import DataArray

# The names of the model's inputs that run east and north.
Labels = tuple[str, str]

_NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")
# The outer edges reach this share of a cell further, since coordinates are often float32.
_EDGE_SLACK = 1e-3
_OUTSIDE = -1


def _direction(raster: "DataArray", dimension: Hashable, own: Labels) -> str | None:
    """Which of the map's axes, "x" or "y", a dimension runs along; None if nothing says."""
    labels = {own[0]: "x", own[1]: "y"}
    # A model's own names come first: in a section over (y, depth), its y is the map's x.
    if set(labels) <= set(raster.dims):
        return labels.get(str(dimension))
    attributes = raster[dimension].attrs
    names = [dimension, attributes.get("axis"), attributes.get("standard_name")]
    if any(map(runs_east, names)):
        return "x"
    if any(map(runs_north, names)):
        return "y"
    return labels.get(str(dimension))


def _as_rows_and_columns(raster: "DataArray", own: Labels, what: str) -> "DataArray":
    """The raster over two dimensions: the map's y, then its x."""
    for name, coordinate in raster.coords.items():
        # As with lat(row) and lon(col), where the dimensions only count the cells.
        names_an_axis = name not in raster.dims and _direction(raster, name, own) is not None
        if names_an_axis and coordinate.ndim == 1:
            dimension = raster[name].dims[0]
            if dimension not in raster.coords or _direction(raster, dimension, own) is None:
                raster = raster.swap_dims({dimension: name})
    for dimension in raster.dims:
        is_leftover = raster.sizes[dimension] == 1 and _direction(raster, dimension, own) is None
        if is_leftover and raster.ndim > 2:
            raster = raster.squeeze(dimension)
    if raster.ndim != 2:
        raise ValueError(
            f"{what} has the dimensions {dict(raster.sizes)}, but must run over the map's two. "
            "Choose one layer with .isel(), or add a missing dimension with .expand_dims()."
        )
    first, second = (_direction(raster, dimension, own) for dimension in raster.dims)
    unplaced = [
        dimension
        for dimension, direction in zip(raster.dims, (first, second), strict=True)
        if direction is None or dimension not in raster.coords
    ]
    curvilinear = any(coordinate.ndim == 2 for coordinate in raster.coords.values())
    if curvilinear and unplaced:
        raise ValueError(
            f"{what} has two-dimensional coordinates, so its rows and columns may not follow the "
            "map's. Resample it to a regular grid."
        )
    transposed = first == "x" or second == "y"
    return raster.transpose() if transposed else raster


def _without_nodata(cells: "DataArray") -> np.ndarray:
    """The values as floats or words, with NaN wherever an attribute says that they are missing."""
    stored = cells.to_numpy()
    if stored.dtype.kind not in "biuf":
        return np.where(pd.isna(stored) | (stored == ""), np.nan, stored.astype(object))
    values = stored.astype(float)
    for name in _NODATA_ATTRIBUTES:
        codes = np.array(cells.attrs.get(name, ()), dtype=float)
        if stored.dtype.kind == "f":
            # A code such as -3.4e38 was rounded when it was stored.
            with np.errstate(over="ignore"):
                codes = codes.astype(stored.dtype)
        values[np.isin(stored, codes)] = np.nan
    return values


def _in_one_run(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes moved by whole turns, so that their widest gap lies outside their range."""
    wrapped = longitudes % 360
    ascending = np.sort(wrapped)
    gaps_before = np.diff(ascending, prepend=ascending[-1] - 360)
    start = ascending[gaps_before.argmax()]
    return np.where(wrapped < start, wrapped + 360, wrapped)


def _edges(centres: np.ndarray, lone_step: float) -> np.ndarray:
    """(m + 1,) for ascending centres (m,). Cells meet halfway, and a lone one is so wide."""
    steps = np.diff(centres) if len(centres) > 1 else np.array([lone_step])
    low = centres[0] - (0.5 + _EDGE_SLACK) * steps[0]
    high = centres[-1] + (0.5 + _EDGE_SLACK) * steps[-1]
    return np.r_[low, (centres[:-1] + centres[1:]) / 2, high]


def _containing_cells(
    centres: np.ndarray, places: np.ndarray, lone_step: float, periodic: bool
) -> np.ndarray:
    """For each place, which of the cells with `centres` (m,) holds it, or else `_OUTSIDE`."""
    if periodic:
        centres = _in_one_run(centres)
    ascending, original_index = np.unique(centres, return_index=True)
    edges = _edges(ascending, lone_step)
    if periodic:
        places = edges[0] + (places - edges[0]) % 360
    cells = original_index[np.searchsorted(edges[1:-1], places, side="right")]
    return np.where((edges[0] <= places) & (places <= edges[-1]), cells, _OUTSIDE)


def _centres(raster: "DataArray", dimension: Hashable, what: str) -> np.ndarray:
    if dimension not in raster.coords:
        raise ValueError(
            f"{what} has no coordinate for {dimension!r}, so its cells cannot be placed. Give it "
            "one with .assign_coords()."
        )
    centres = raster[dimension].to_numpy()
    is_numeric = centres.dtype.kind in "iuf" and np.isfinite(centres).all()
    if not is_numeric or len(centres) == 0 or len(np.unique(centres)) < len(centres):
        raise ValueError(
            f"The coordinate {dimension!r} of {what} must hold distinct, finite numbers in the "
            "model's units. Set them with .assign_coords()."
        )
    return centres.astype(float)


class ArrayRaster(Raster):
    """A DataArray over rows and columns. `lone_steps` are its cells' size if it has just one."""

    def __init__(
        self, array: "DataArray", wkt: str | None, what: str, lone_steps: tuple[float, float]
    ) -> None:
        self.what = what
        self.wkt = wkt
        self._array = array
        self._y, self._x = (_centres(array, dimension, what) for dimension in array.dims)
        self._x_step, self._y_step = lone_steps

    def bounds(self, periodic: bool) -> Bounds:
        x = _in_one_run(self._x) if periodic else self._x
        return Bounds.around(
            _edges(np.sort(x), self._x_step), _edges(np.sort(self._y), self._y_step)
        )

    def layout(self) -> Layout:
        y_step, x_step = (spacing(self._array[name], self.what) for name in self._array.dims)
        for centres in (self._x, self._y):
            if len(set(np.sign(np.diff(centres)))) > 1:
                raise ValueError(f"{self.what} has coordinates out of order. Use .sortby().")
        return Layout(self._x, self._y, x_step, y_step)

    def whole(self) -> np.ndarray:
        return _without_nodata(self._array)

    def glance(self) -> np.ndarray:
        strides = tuple(slice(None, None, -(-size // GLANCE)) for size in self._array.shape)
        return pd.Series(_without_nodata(self._array[strides]).ravel()).dropna().unique()

    def _read(self, east: np.ndarray, north: np.ndarray, periodic: bool) -> np.ndarray:
        rows, columns = np.broadcast_arrays(
            _containing_cells(self._y, north, self._y_step, periodic=False),
            _containing_cells(self._x, east, self._x_step, periodic),
        )
        inside = (rows != _OUTSIDE) & (columns != _OUTSIDE)
        # Only these rows and columns are loaded, as the raster may be large and still on disk.
        needed_rows, rows = np.unique(rows[inside], return_inverse=True)
        needed_columns, columns = np.unique(columns[inside], return_inverse=True)
        needed = _without_nodata(self._array[needed_rows, needed_columns])
        values = np.full(inside.shape, np.nan, needed.dtype)
        values[inside] = needed[rows, columns]
        return values


def is_labelled(value: Any) -> bool:
    """Whether it has cells that may carry their coordinates."""
    with needing("geo"):
        import xarray
    return isinstance(value, xarray.DataArray | pd.DataFrame) and value.ndim > 0


def _as_array(value: Any, own: Labels) -> "DataArray | None":
    """`value` as a DataArray, if it labels its cells."""
    import xarray

    if not isinstance(value, pd.DataFrame):
        return value if is_labelled(value) else None
    names = [value.index.name, value.columns.name]
    is_pivot_table = all(name in own or runs_east(name) or runs_north(name) for name in names)
    return xarray.DataArray(value) if is_pivot_table else None


def open_raster(value: Any, own: Labels, what: str, *, number_cells: bool = False) -> Raster:
    """A file, a DataArray or a Dataset, which is to give a map its cells.

    With `number_cells`, a dimension that has no coordinate is counted from 0, and several layers
    are refused.
    """
    if is_path(value):
        return FileRaster(value, what)
    with needing("geo"):
        import xarray
    wkt = wkt_of(value) if isinstance(value, xarray.Dataset) else None
    if isinstance(value, xarray.Dataset) and not number_cells:
        value = next((layer for layer in value.data_vars.values() if layer.ndim >= 2), value)
    array = _as_array(value, own)
    if array is None:
        raise TypeError(
            f"{what} must be a raster file or a DataArray, not a {type(value).__name__}."
        )
    if number_cells:
        array = _as_rows_and_columns(array, own, what)
        array = array.assign_coords({name: array[name] for name in array.dims})
    else:
        others = [name for name in array.dims if _direction(array, name, own) is None]
        if array.ndim - len(others) == 2:
            array = array.isel(dict.fromkeys(others, 0))
        array = _as_rows_and_columns(array, own, what)
    return ArrayRaster(array, wkt or wkt_of(array), what, (1.0, 1.0))


def _placed_array(array: "DataArray", lattice: Lattice, what: str) -> ArrayRaster:
    """Along a dimension that has no coordinate, its cells are the lattice's."""
    array = _as_rows_and_columns(array, (lattice.x.label, lattice.y.label), what)
    wkt = wkt_of(array)
    for dimension, axis in zip(array.dims, (lattice.y, lattice.x), strict=True):
        if dimension not in array.coords and array.sizes[dimension] == len(axis.centres):
            array = array.assign_coords({dimension: axis.centres})
            wkt = None
    return ArrayRaster(array, wkt, what, (lattice.x.step, lattice.y.step))


def raster_for(value: Any, lattice: Lattice, what: str) -> Raster | None:
    """A file or a DataArray to read at the lattice's cells; or None if it is neither."""
    raster: Raster
    if is_path(value):
        raster = FileRaster(value, what)
    elif (array := _as_array(value, (lattice.x.label, lattice.y.label))) is not None:
        raster = _placed_array(array, lattice, what)
    else:
        return None
    raster.require_overlap(lattice)
    return raster
