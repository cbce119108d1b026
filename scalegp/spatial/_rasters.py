"""Rasters going into a map, from files and DataArrays.

Each place takes the value of the cell that it lies in. Nothing is interpolated and no overview is
read, so class codes stay whole and a missing value does not spread.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scalegp._runtime.files import PathLike
from scalegp.spatial._cells import (
    Axis,
    Bounds,
    Labels,
    Lattice,
    geo,
    on_systems,
    runs_east,
    runs_north,
    transformed,
    unwrapped,
    wkt_of,
)

if TYPE_CHECKING:
    from xarray import DataArray

# Narrows an array of layers. A file's is of band numbers, with their names as `BAND_NAME`.
Choice = Callable[["DataArray"], "DataArray"]
BAND_NAME = "band name"

_CELLS_AT_ONCE = 2**22
_SAMPLED_ROWS = 1000
_NODATA_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")
# The outer edges reach this share of a cell further, since coordinates are often float32.
_EDGE_SLACK = 1e-3
_OUTSIDE = -1


def _edges(centres: np.ndarray, lone_step: float) -> np.ndarray:
    """(m + 1,) for ascending centres (m,). Cells meet halfway; a lone one is `lone_step` wide."""
    steps = np.diff(centres) if len(centres) > 1 else np.array([lone_step])
    low = centres[0] - (0.5 + _EDGE_SLACK) * steps[0]
    high = centres[-1] + (0.5 + _EDGE_SLACK) * steps[-1]
    return np.r_[low, (centres[:-1] + centres[1:]) / 2, high]


def _locate(axis: "DataArray", places: np.ndarray, periodic: bool) -> np.ndarray:
    """For each place, which cell of the coordinate `axis` holds it, or else `_OUTSIDE`."""
    centres = axis.to_numpy().astype(float)
    ascending, stored_at = np.unique(unwrapped(centres) if periodic else centres, return_index=True)
    edges = _edges(ascending, axis.attrs.get("step", 1))
    if periodic:
        places = edges[0] + (places - edges[0]) % 360
    # As in GDAL, a place on the border of two cells is in the one that is stored later.
    side: Any = "left" if centres[0] > centres[-1] else "right"
    cells = stored_at[np.searchsorted(edges[1:-1], places, side)]
    return np.where((edges[0] <= places) & (places <= edges[-1]), cells, _OUTSIDE)


def _applied(affine: Any, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return affine.a * x + affine.b * y + affine.c, affine.d * x + affine.e * y + affine.f


@dataclass(frozen=True)
class Raster:
    """One layer, of which only the parts in use are loaded.

    Attributes:
        what: Its name in messages.
        x, y: The centres of its columns and rows, in the order stored.
        read: The values of a window (rows, columns) at an index, with NaN for no data.
        rotation: For a rotated file, the affine map from `x` and `y` to its system `wkt`.
        has_clear_order: As for `Lattice`.
    """

    what: str
    wkt: str | None
    x: "DataArray"
    y: "DataArray"
    read: Callable[[tuple[slice, slice], Any], np.ndarray]
    rotation: Any = None
    has_clear_order: bool = True

    def lattice(self, labels: Labels, default_wkt: str | None = None) -> Lattice:
        """Its own cells, for a map to take."""
        if self.rotation is not None:
            raise ValueError(f"{self.what} is rotated. Warp it so that its rows run east.")
        x, y = Axis.of(self.x, labels[0], self.what), Axis.of(self.y, labels[1], self.what)
        if not (np.array_equal(x.stored, self.x) and np.array_equal(y.stored, self.y)):
            raise ValueError(f"{self.what} has coordinates out of order. Use .sortby().")
        return Lattice(x, y, self.wkt or default_wkt, self.has_clear_order)

    def _bounds(self, periodic: bool) -> Bounds:
        east = unwrapped(self.x.to_numpy()) if periodic and self.rotation is None else self.x
        x = _edges(np.sort(east), self.x.attrs.get("step", 1))[[0, -1]]
        y = _edges(np.sort(self.y), self.y.attrs.get("step", 1))[[0, -1]]
        if self.rotation is not None:
            x, y = _applied(self.rotation, x, y[:, None])
        return Bounds.around(x, y)

    def require_overlap(self, lattice: Lattice) -> None:
        periodic = lattice.is_periodic_in(self.wkt)
        own = self._bounds(periodic)
        wanted = Bounds.around(*transformed(*lattice.probes(), lattice.wkt, self.wkt))
        # The margin keeps a raster that only borders the map from passing.
        if not own.overlaps(wanted.widened(-2 * _EDGE_SLACK), periodic):
            raise ValueError(
                f"{self.what} does not reach the map, as they do not overlap: it covers {own}, "
                f"but the map's cells lie in {wanted}. {on_systems(self.wkt, lattice.wkt)}"
            )

    def _cells(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The values at indices that broadcast, read a strip at a time."""
        rows, columns = np.broadcast_arrays(rows, columns)
        values = np.full(rows.shape, np.nan)
        rows_a_strip = max(_CELLS_AT_ONCE // len(self.x), 1)
        strips = np.where(columns == _OUTSIDE, _OUTSIDE, rows // rows_a_strip)
        for strip in set(pd.unique(strips.ravel())) - {_OUTSIDE}:
            here = strips == strip
            down, across = rows[here], columns[here]
            window = (slice(down.min(), down.max() + 1), slice(across.min(), across.max() + 1))
            found = self.read(window, (down - down.min(), across - across.min()))
            values = values.astype(found.dtype, copy=False)  # they may be words
            values[here] = found
        return values

    def at(self, east: np.ndarray, north: np.ndarray, lattice: Lattice) -> np.ndarray:
        """Its values at places in the lattice's system; NaN where it has none or does not reach."""
        east, north = transformed(east, north, lattice.wkt, self.wkt)
        periodic = lattice.is_periodic_in(self.wkt)
        if self.rotation is not None:
            west = self._bounds(periodic).west
            east = west + (east - west) % 360 if periodic else east
            east, north = _applied(~self.rotation, east, north)
            periodic = False
        return self._cells(_locate(self.y, north, False), _locate(self.x, east, periodic))

    def whole(self) -> np.ndarray:
        return self.read((slice(0, len(self.y)), slice(0, len(self.x))), ...)

    def distinct_values(self) -> np.ndarray:
        """Of up to a million cells from all over it."""
        rows, columns = (
            np.linspace(0, len(axis) - 1, min(len(axis), _SAMPLED_ROWS)).round().astype(int)
            for axis in (self.y, self.x)
        )
        return pd.Series(self._cells(rows[:, None], columns).ravel()).dropna().unique()


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


@contextmanager
def _opened(path: PathLike, what: str) -> Iterator[Any]:
    rasterio = geo("rasterio")
    if not Path(path).exists():
        raise FileNotFoundError(f"{what}: there is no such file.")
    try:
        with rasterio.open(path) as file:
            yield file
    except rasterio.errors.RasterioIOError as error:
        raise ValueError(
            f"{what} cannot be read as a raster ({error}). Give a whole GeoTIFF."
        ) from error


def _bands(file: Any) -> "DataArray":
    """The numbers of the bands of data, labelled by their names and by any NetCDF dimensions."""
    xarray = geo("xarray")
    numbers = [band for band in file.indexes if file.colorinterp[band - 1].name != "alpha"]
    labels = xarray.Dataset()
    labels.coords[BAND_NAME] = ("band", [file.descriptions[band - 1] or "" for band in numbers])
    tags = file.tags()
    for key in file.tags(1):
        if key.startswith("NETCDF_DIM_"):
            name = key.removeprefix("NETCDF_DIM_")
            keys = {one: f"{name}#{one}" for one in ("units", "calendar")}
            attributes = {one: tags[full] for one, full in keys.items() if full in tags}
            values = [float(file.tags(band).get(key, "nan")) for band in numbers]
            labels.coords[name] = ("band", values, attributes)
    # Dates in a calendar that cannot be decoded stay numbers, and match no date.
    with suppress(ValueError, ImportError):
        labels = xarray.decode_cf(labels, decode_timedelta=False)
    return xarray.DataArray(numbers, labels.coords, "band")


def _of_file(path: PathLike, what: str, choose: Choice) -> Raster:
    # rioxarray cannot open NetCDF of four dimensions, nor one band that was copied from NetCDF.
    xarray = geo("xarray")
    with _opened(path, what) as file:
        if not file.count:
            raise ValueError(
                f"{what} holds several variables. Save one of them alone, or in Python pass it as "
                "a DataArray."
            )
        if file.transform.is_identity:
            raise ValueError(
                f"{what} has no coordinates and no CRS, so its cells cannot be placed. "
                "Georeference it."
            )
        bands = choose(_bands(file))
        wkt = file.crs.to_wkt() if file.crs else None
        affine, (height, width) = file.transform, file.shape
        # GDAL turns NetCDF north up, whereas xarray gives its rows as they are stored.
        has_clear_order = file.driver != "netCDF"
    if bands.size != 1:
        raise ValueError(
            f"{what} has {bands.size} bands, and nothing says which to use. Save one of them alone."
        )
    band = bands.item()

    def read(window: tuple[slice, slice], index: Any) -> np.ndarray:
        with _opened(path, what) as file:
            limits = tuple((part.start, part.stop) for part in window)
            stored = file.read(band, window=limits, masked=True)[index]
            values = stored.astype(float).filled(np.nan)
            return values * file.scales[band - 1] + file.offsets[band - 1]

    def centres(name: str, start: float, step: float, count: int) -> "DataArray":
        values = start + step * (np.arange(count) + 0.5)
        return xarray.DataArray(values, dims=name, name=name, attrs={"step": abs(step)})

    rotation = affine if affine.b or affine.d else None
    upright = affine if rotation is None else affine.identity()
    x, y = centres("x", upright.c, upright.a, width), centres("y", upright.f, upright.e, height)
    return Raster(what, wkt, x, y, read, rotation, has_clear_order)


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
    is_placed = first and second and set(raster.dims) <= set(raster.coords)
    if not is_placed and any(coordinate.ndim == 2 for coordinate in raster.coords.values()):
        raise ValueError(
            f"{what} has two-dimensional coordinates, so its rows and columns may not follow the "
            "map's. Resample it to a regular grid."
        )
    transposed = first == "x" or second == "y"
    return raster.transpose() if transposed else raster


def _packing(array: "DataArray", what: str) -> tuple[float, float]:
    """The scale and the offset that are yet to be applied (CF conventions, section 8.1)."""
    scale = float(np.squeeze(array.attrs.get("scale_factor", 1)))
    offset = float(np.squeeze(array.attrs.get("add_offset", 0)))
    if set(array.attrs.get("scales", [1])) != {1} or any(array.attrs.get("offsets", ())):
        raise ValueError(f"{what} is packed band by band. Open it with mask_and_scale=True.")
    # Arithmetic keeps the attributes but drops the encoding, so it may have applied them already.
    if (scale, offset) != (1, 0) and array.dtype.kind == "f" and "dtype" not in array.encoding:
        raise ValueError(
            f"{what} has a scale_factor or add_offset, but holds floats that may be unpacked "
            "already. If they are, delete those attributes; if not, apply xarray.decode_cf."
        )
    return scale, offset


def _without_nodata(stored: np.ndarray, attributes: dict[Any, Any]) -> np.ndarray:
    """Floats or words, with NaN wherever an attribute says that they are missing."""
    kind = stored.dtype.kind
    if kind not in "biuf":
        return np.where(pd.isna(stored) | (stored == ""), np.nan, stored.astype(object))
    values = stored.astype(float)
    for name in _NODATA_ATTRIBUTES:
        # A code such as -3.4e38 was rounded when it was stored.
        with np.errstate(over="ignore"):
            codes = np.array(attributes.get(name, ()), stored.dtype if kind == "f" else float)
        values[np.isin(stored, codes)] = np.nan
    if kind == "i" and attributes.get("_Unsigned") == "true":
        return values % 256.0**stored.itemsize
    if kind in "iu":
        ends = attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)
        low, high = attributes.get("valid_range", ends)
        values[(stored < low) | (stored > high)] = np.nan
    return values


def _coordinate(array: "DataArray", dimension: Hashable, what: str) -> "DataArray":
    if dimension not in array.coords:
        raise ValueError(
            f"{what} has no coordinate for {dimension!r}, so its cells cannot be placed. Give it "
            "one with .assign_coords()."
        )
    centres = array[dimension].to_numpy()
    is_numeric = centres.dtype.kind in "iuf" and np.isfinite(centres).all()
    if not is_numeric or len(centres) == 0 or len(np.unique(centres)) < len(centres):
        raise ValueError(
            f"The coordinate {dimension!r} of {what} must hold distinct, finite numbers in the "
            "model's units. Set them with .assign_coords()."
        )
    return array[dimension].astype(float)


def _of_array(array: "DataArray", wkt: str | None, what: str) -> Raster:
    """From an array over rows and columns."""
    y, x = (_coordinate(array, dimension, what) for dimension in array.dims)
    scale, offset = _packing(array, what)

    def read(window: tuple[slice, slice], index: Any) -> np.ndarray:
        values = _without_nodata(array.variable[window].to_numpy()[index], array.attrs)
        return values if values.dtype == object else values * scale + offset

    return Raster(what, wkt, x, y, read)


def _as_array(value: Any, own: Labels) -> "DataArray | None":
    """`value` as a DataArray, if it is one or a pivot table."""
    xarray = geo("xarray")
    if not isinstance(value, pd.DataFrame):
        return value if isinstance(value, xarray.DataArray) and value.ndim > 0 else None
    names = [value.index.name, value.columns.name]
    is_pivot_table = all(name in own or runs_east(name) or runs_north(name) for name in names)
    return xarray.DataArray(value) if is_pivot_table else None


def open_template(value: Any, own: Labels, what: str, *, to_fill: bool = False) -> Raster:
    """A file, a DataArray or a Dataset, which is to give a map its cells.

    A raster `to_fill` must be one layer, and a dimension that has no coordinate counts from 0.
    """
    xarray = geo("xarray")
    if is_path(value):
        return _of_file(value, f"{what} ({value})", lambda bands: bands if to_fill else bands[0])
    layer = value
    if isinstance(value, xarray.Dataset) and not to_fill:
        layer = next((one for one in value.data_vars.values() if one.ndim >= 2), value)
    given = _as_array(layer, own)
    if given is None:
        raise TypeError(
            f"{what} must be a raster file or a DataArray, not a {type(value).__name__}."
        )
    wkt = wkt_of(value if isinstance(value, xarray.Dataset) else given, what)
    if to_fill:
        array = _as_rows_and_columns(given, own, what)
        return _of_array(array.assign_coords({name: array[name] for name in array.dims}), wkt, what)
    others = [name for name in given.dims if _direction(given, name, own) is None]
    if given.ndim - len(others) == 2:
        given = given.isel(dict.fromkeys(others, 0))
    array = _as_rows_and_columns(given, own, what).copy(deep=False)
    array.attrs = {}  # its values are never read, so their packing does not matter
    # Of a square template with x first, an array may be meant either way round.
    is_clear = array.shape[0] != array.shape[1] or _direction(given, given.dims[0], own) != "x"
    return replace(_of_array(array, wkt, what), has_clear_order=is_clear)


def open_raster(value: Any, lattice: Lattice, what: str, choose: Choice) -> Raster | None:
    """A file or a DataArray to read at the lattice's cells; or None if it is neither."""
    own = (lattice.x.label, lattice.y.label)
    if is_path(value):
        raster = _of_file(value, f"{what} ({value})", choose)
    elif (array := _as_array(value, own)) is not None:
        array = _as_rows_and_columns(choose(array) if array.ndim > 2 else array, own, what)
        wkt = wkt_of(array, what) if lattice.wkt else None
        for name, axis in zip(array.dims, (lattice.y, lattice.x), strict=True):
            if name in array.coords:
                centres = array[name].to_numpy()
            elif array.sizes[name] == len(axis.centres) and lattice.has_clear_order:
                centres, wkt = axis.stored, None
            else:
                continue
            array = array.assign_coords({name: (name, centres, {"step": axis.step})})
        raster = _of_array(array, wkt, what)
    else:
        return None
    raster.require_overlap(lattice)
    return raster
