"""Reading a raster at a map's cells: each takes the value of the raster's cell at its centre.

Nothing is interpolated, so class codes stay whole and a missing value does not spread.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from scalegp._data.extent import LONGITUDES
from scalegp._runtime.extras import needing
from scalegp.spatial._cells import Axis
from scalegp.spatial._crs import in_degrees, wkt_of
from scalegp.spatial._positions import runs_east, runs_north

if TYPE_CHECKING:
    from xarray import DataArray

_NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")
# The outer edges reach this share of a cell further, since coordinates are often float32.
_EDGE_SLACK = 1e-3
_OUTSIDE = -1


def _direction(raster: "DataArray", dimension: Hashable, x: Axis, y: Axis) -> str | None:
    """Which of the map's axes, "x" or "y", a dimension runs along; None if nothing says."""
    labels = {x.label: "x", y.label: "y"}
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


def _as_rows_and_columns(raster: "DataArray", x: Axis, y: Axis, what: str) -> "DataArray":
    """The raster over two dimensions: the map's y, then its x."""
    for name, coordinate in raster.coords.items():
        # As with lat(row) and lon(col), where the dimensions only count the cells.
        names_an_axis = name not in raster.dims and _direction(raster, name, x, y) is not None
        if names_an_axis and coordinate.ndim == 1:
            dimension = raster[name].dims[0]
            if dimension not in raster.coords or _direction(raster, dimension, x, y) is None:
                raster = raster.swap_dims({dimension: name})
    for dimension in raster.dims:
        is_leftover = raster.sizes[dimension] == 1 and _direction(raster, dimension, x, y) is None
        if is_leftover and raster.ndim > 2:
            raster = raster.squeeze(dimension)
    if raster.ndim != 2:
        raise ValueError(
            f"{what} has the dimensions {dict(raster.sizes)}, but must run over the map's two. "
            "Choose one layer with .isel(), or add a missing dimension with .expand_dims()."
        )
    first, second = (_direction(raster, dimension, x, y) for dimension in raster.dims)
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
    """The values as floats, with NaN wherever an attribute says that they are missing."""
    stored = cells.to_numpy()
    values = stored.astype(float)
    for name in _NODATA_ATTRIBUTES:
        codes = np.array(cells.attrs.get(name, ()), dtype=float)
        if stored.dtype.kind == "f":
            # A code such as -3.4e38 was rounded when it was stored.
            with np.errstate(over="ignore"):
                codes = codes.astype(stored.dtype)
        values[np.isin(stored, codes)] = np.nan
    return values


def _is_longitude(x: Axis, wkt: str | None) -> bool:
    if wkt is not None:
        return in_degrees(wkt)
    return x.label.casefold() in LONGITUDES and bool(np.abs(x.centres).max() <= 360)


def _in_one_run(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes moved by whole turns, so that their widest gap lies outside their range."""
    wrapped = longitudes % 360
    ascending = np.sort(wrapped)
    gaps_before = np.diff(ascending, prepend=ascending[-1] - 360)
    start = ascending[gaps_before.argmax()]
    return np.where(wrapped < start, wrapped + 360, wrapped)


def _containing_cells(
    centres: np.ndarray, places: np.ndarray, lone_step: float, periodic: bool
) -> np.ndarray:
    """For each place, which of the cells with `centres` (m,) holds it, or else `_OUTSIDE`.

    Cells meet halfway between their centres. If there is only one, it is `lone_step` wide.
    """
    if periodic:
        centres = _in_one_run(centres)
    ascending, original_index = np.unique(centres, return_index=True)
    steps = np.diff(ascending) if len(ascending) > 1 else np.array([lone_step])
    low = ascending[0] - (0.5 + _EDGE_SLACK) * steps[0]
    high = ascending[-1] + (0.5 + _EDGE_SLACK) * steps[-1]
    if periodic:
        places = low + (places - low) % 360
    inner_edges = (ascending[:-1] + ascending[1:]) / 2
    cells = original_index[np.searchsorted(inner_edges, places, side="right")]
    return np.where((low <= places) & (places <= high), cells, _OUTSIDE)


def _indices_along(
    raster: "DataArray",
    dimension: Hashable,
    axis: Axis,
    places: np.ndarray,
    periodic: bool,
    what: str,
) -> np.ndarray:
    """The raster's index for each cell of the map: by coordinate or, without one, by position."""
    size = raster.sizes[dimension]
    if dimension not in raster.coords:
        if size != len(axis.centres):
            raise ValueError(
                f"{what} has no coordinate for {dimension!r}, and {size} cells along it where the "
                f"map has {len(axis.centres)}. Give it one with .assign_coords()."
            )
        return np.arange(size).reshape(places.shape)
    centres = raster[dimension].to_numpy()
    is_numeric = centres.dtype.kind in "iuf" and np.isfinite(centres).all()
    if not is_numeric or size == 0 or len(np.unique(centres)) < size:
        raise ValueError(
            f"The coordinate {dimension!r} of {what} must hold distinct, finite numbers in the "
            "model's units. Set them with .assign_coords()."
        )
    return _containing_cells(centres.astype(float), places, axis.step, periodic)


def _transformed(
    east: np.ndarray, north: np.ndarray, source: str, target: str
) -> tuple[np.ndarray, np.ndarray]:
    """Places in another coordinate system, each (rows, columns); NaN where it has none."""
    with needing("geo"):
        from pyproj import Transformer
    transformer = Transformer.from_crs(source, target, always_xy=True)
    east, north = np.broadcast_arrays(east, north)
    moved = np.array(transformer.transform(east, north))
    moved[np.isinf(moved)] = np.nan
    return moved[0], moved[1]


def resample(raster: "DataArray", x: Axis, y: Axis, wkt: str | None, what: str) -> np.ndarray:
    """The raster's values (rows, columns) at the centres of a map whose system is `wkt`.

    They are NaN where the raster has no data or does not reach. `what` names it in errors.
    """
    raster = _as_rows_and_columns(raster, x, y, what)
    y_dimension, x_dimension = raster.dims
    east = x.centres[None, :]
    north = y.centres[:, None]
    periodic = _is_longitude(x, wkt)

    raster_wkt = wkt_of(raster)
    has_coordinates = set(raster.dims) <= set(raster.coords)
    if has_coordinates and wkt and raster_wkt and raster_wkt != wkt:
        east, north = _transformed(east, north, wkt, raster_wkt)
        periodic = in_degrees(raster_wkt)

    rows, columns = np.broadcast_arrays(
        _indices_along(raster, y_dimension, y, north, False, what),
        _indices_along(raster, x_dimension, x, east, periodic, what),
    )
    inside = (rows != _OUTSIDE) & (columns != _OUTSIDE)
    if not inside.any():
        raise ValueError(
            f"{what} does not reach the map: it spans {_span(raster[x_dimension].values)} in "
            f"{x_dimension} and {_span(raster[y_dimension].values)} in {y_dimension}, but the map "
            f"spans {_span(x.centres)} and {_span(y.centres)}. Check its coordinates, the bounds "
            "and the crs. To pair cells by position, pass its .values, southern row first."
        )

    # Only these rows and columns are loaded, as the raster may be large and still on disk.
    needed_rows, rows = np.unique(rows[inside], return_inverse=True)
    needed_columns, columns = np.unique(columns[inside], return_inverse=True)
    needed = _without_nodata(raster[needed_rows, needed_columns])
    values = np.full(inside.shape, np.nan)
    values[inside] = needed[rows, columns]
    return values


def _span(centres: np.ndarray) -> str:
    return f"{centres.min():g} to {centres.max():g}"
