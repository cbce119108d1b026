"""A map's cells: their coordinates, and the lattice on which they lie.

A coordinate reference system is passed around as well-known text (WKT), or as None if unknown.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.arguments import needing
from scalegp._table.arrays import check_inputs
from scalegp._table.columns import as_frame, position_of
from scalegp._table.dask_rows import is_dask
from scalegp._table.scaling import LONGITUDES, embed, named_north_first

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Column = int | str
# The names of the model's inputs that run east and north.
Labels = tuple[str, str]

_GRID_MAPPING_ATTRIBUTES = {"crs_wkt", "spatial_ref", "grid_mapping_name"}
_DEFAULT_CELLS = 400
_PROBES = 50
# As a share of a cell. Coordinates that were stored as float32 are this uneven.
_UNEVEN = 0.02


def runs_east(name: object) -> bool:
    """Whether a name is one such as x, easting or lon."""
    return named_north_first("y", str(name))


def runs_north(name: object) -> bool:
    """Whether a name is one such as y, northing or lat."""
    return named_north_first(str(name), "x")


def geo(package: str) -> Any:
    """One of the `geo` extra, which is imported only when it is used."""
    with needing("geo"):
        return import_module(package)


def positions(
    X: Any, columns: Sequence[Column] | None, geographic: bool = False
) -> tuple[np.ndarray, list[str]]:
    """Coordinates (n, k) from `columns` of X, the first two by default; and any names of theirs.

    On the globe they are in km.
    """
    frame = as_frame(X.compute() if is_dask(X) else X)
    count = frame.shape[1]
    columns = range(min(count, 2)) if columns is None else columns
    chosen = frame.iloc[:, [position_of(one, list(frame), count, "columns") for one in columns]]
    checked = check_inputs(BaseEstimator(), chosen, reset=True, geographic=geographic)
    names = [name for name in chosen if isinstance(name, str)]
    return embed(as_tensor(checked), geographic).numpy(), names


def checked_wkt(crs: Any, geographic: bool) -> str | None:
    """The system that the user names, or else EPSG:4326 for a geographic model."""
    if crs is None and not geographic:
        return None
    rasterio = geo("rasterio")
    try:
        with rasterio.Env():
            system = rasterio.CRS.from_user_input("EPSG:4326" if crs is None else crs)
    except ValueError as error:
        raise ValueError(f"{crs!r} is not a coordinate system. Try one like EPSG:28992.") from error
    if geographic and not system.is_geographic:
        raise ValueError(
            f"The model is in longitude and latitude, but {crs} is projected. The crs labels the "
            "model's own coordinates, so leave it out. For a projected map, give a template."
        )
    return str(system.to_wkt())


@lru_cache(maxsize=16)
def in_degrees(wkt: str | None) -> bool:
    """Whether the coordinates are longitude and latitude."""
    return wkt is not None and geo("rasterio").CRS.from_wkt(wkt).is_geographic


@lru_cache(maxsize=16)
def _transformer(source: str, target: str) -> Any:
    """None if the two are one system."""
    pyproj = geo("pyproj")
    if pyproj.CRS(source).equals(target, ignore_axis_order=True):
        return None
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


def transformed(
    east: np.ndarray, north: np.ndarray, source: str | None, target: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Places in the `target` system, or NaN where it has none. An unknown system is the other."""
    transformer = _transformer(source, target) if source and target and source != target else None
    if transformer is None:
        return east, north
    moved = np.array(transformer.transform(*np.broadcast_arrays(east, north)))
    moved[np.isinf(moved)] = np.nan
    return moved[0], moved[1]


def on_systems(own: str | None, of_model: str | None) -> str:
    """What to do about a raster or polygon, in the system `own`, that lies in the wrong place."""
    if of_model is None:
        return (
            "If it is in another coordinate system, the model's CRS is needed too: give it as "
            "crs=, or --crs on the command line."
        )
    if own is None:
        return "It has no CRS, and needs one if it is in another coordinate system. Give it one."
    return "Check its CRS, and that the model's is the right one."


def unwrapped(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes (n,) moved by whole turns, so that their widest gap lies outside their range."""
    wrapped = longitudes % 360
    ascending = np.sort(wrapped)
    gaps_before = np.diff(ascending, prepend=ascending[-1] - 360)
    start = ascending[gaps_before.argmax()]
    return np.where(wrapped < start, wrapped + 360, wrapped)


def _grid_mapping(grid: "Dataset | DataArray", what: str) -> dict[str, Any] | None:
    """The attributes of the variable that describes the system (CF conventions, section 5.6)."""
    layer: Any = grid
    variables: Any = grid.coords
    if isinstance(grid, geo("xarray").Dataset):
        layer = next((one for one in grid.data_vars.values() if one.ndim > 1), grid)
        variables = grid.variables
    name = (layer.encoding | layer.attrs).get("grid_mapping", "").partition(":")[0]
    for variable in [variables[name]] if name in variables else variables.values():
        if _GRID_MAPPING_ATTRIBUTES & variable.attrs.keys():
            return variable.attrs
    if not name or name in variables or "crs" in grid.attrs:
        return None
    # By default xarray leaves it behind when one variable is taken from a file.
    raise ValueError(
        f"{what} names the grid mapping {name!r} as its coordinate system, but has lost it. Open "
        'its file with decode_coords="all", or delete its attribute grid_mapping.'
    )


def wkt_of(grid: "Dataset | DataArray", what: str) -> str | None:
    """The system that a grid or raster is labelled with, if any."""
    pyproj = geo("pyproj")
    mapping = _grid_mapping(grid, what)
    if mapping is None:
        crs = grid.attrs.get("crs")
        return checked_wkt(crs, geographic=False) if isinstance(crs, str) and crs else None
    try:
        wkt = mapping.get("crs_wkt", mapping.get("spatial_ref"))
        return wkt or pyproj.CRS.from_cf(mapping).to_wkt()
    except (KeyError, pyproj.exceptions.CRSError) as error:
        raise ValueError(
            f"{what} has a grid mapping that cannot be read ({error}). Give it a crs_wkt."
        ) from error


class Bounds(NamedTuple):
    """A map's outer edges. Across the 180th meridian, `east` runs past 180."""

    west: float
    south: float
    east: float
    north: float

    @classmethod
    def around(cls, east: np.ndarray, north: np.ndarray) -> "Bounds":
        """Of these coordinates, less any NaN."""
        least = (float(np.fmin.reduce(values, axis=None)) for values in (east, north))
        greatest = (float(np.fmax.reduce(values, axis=None)) for values in (east, north))
        return cls(*least, *greatest)

    def __str__(self) -> str:
        return f"x {self.west:.7g} to {self.east:.7g} and y {self.south:.7g} to {self.north:.7g}"

    def widened(self, share: float) -> "Bounds":
        """By this share of its width and height, on each side."""
        dx, dy = share * self.sides
        return Bounds(self.west - dx, self.south - dy, self.east + dx, self.north + dy)

    def overlaps(self, other: "Bounds", periodic: bool) -> bool:
        """`periodic` says that x is a longitude."""
        turns = (0, -360, 360) if periodic else (0,)
        in_x = any(self.west + by <= other.east and other.west <= self.east + by for by in turns)
        return in_x and self.south <= other.north and other.south <= self.north

    @property
    def sides(self) -> np.ndarray:
        """The width and the height."""
        return np.array([self.east - self.west, self.north - self.south])


def checked_bounds(bounds: ArrayLike, geographic: bool) -> Bounds:
    """From the user's `(west, south, east, north)`."""
    values = np.array(bounds, dtype=float).ravel()
    if len(values) == 4 and np.isfinite(values).all():
        west, south, east, north = values
        if geographic and east < west:
            east += 360
        if west < east and south < north:
            if geographic and (south < -90 or north > 90):
                raise ValueError(
                    "The bounds are west, south, east, north, with latitudes from -90 to 90."
                )
            return Bounds(west, south, east, north)
    raise ValueError(
        f"The bounds must be west, south, east, north, around some area, not {values.tolist()}."
    )


def checked_steps(resolution: ArrayLike | None, bounds: Bounds) -> np.ndarray:
    """A cell's width and height, from the user's one number or two."""
    sides = bounds.sides
    if resolution is None:
        # Sides this unlike are in different units, such as time and depth.
        different_units = sides.max() > 20 * sides.min()
        if different_units:
            return sides / _DEFAULT_CELLS
        return np.full(2, sides.max() / _DEFAULT_CELLS)
    steps = np.array(resolution, dtype=float).ravel()
    positive = np.isfinite(steps) & (steps > 0)
    if len(steps) not in (1, 2) or not positive.all():
        raise ValueError(f"The resolution is a cell's size, above 0, not {steps.tolist()}.")
    if (steps > sides).all():
        raise ValueError(
            f"One cell of size {steps[0]:g} is larger than the whole map, {sides[0]:g} by "
            f"{sides[1]:g}. The resolution is in the units of the coordinates, such as degrees."
        )
    return np.broadcast_to(steps, 2)


def _cell_centres(low: float, high: float, step: float) -> np.ndarray:
    """The centres, ascending, of the cells that start at `low` and reach or pass `high`."""
    count = max(math.ceil((high - low) / step - 1e-9), 1)  # a rounding error adds no cell
    return low + (np.arange(count) + 0.5) * step


@dataclass(frozen=True)
class Axis:
    """One direction of a grid. Its `centres` ascend; a template may store them `reversed`."""

    label: str
    centres: np.ndarray
    step: float
    reversed: bool = False

    @classmethod
    def of(cls, coordinate: "DataArray", label: str, what: str) -> "Axis":
        """Raises unless the coordinate is evenly spaced. Its attribute `step` sizes a lone cell."""
        stored = coordinate.to_numpy().astype(float)
        centres, count = np.sort(stored), len(stored)
        if count == 1 and "step" not in coordinate.attrs:
            raise ValueError(f"{what} has one cell along {coordinate.name}, whose size is unknown.")
        step = np.ptp(centres) / (count - 1) if count > 1 else coordinate.attrs["step"]
        if np.abs(centres - centres[0] - step * np.arange(count)).max() > _UNEVEN * step:
            raise ValueError(f"{what}'s {coordinate.name} is not evenly spaced. Resample it.")
        return cls(label, centres, float(step), bool(stored[0] > stored[-1]))

    @property
    def stored(self) -> np.ndarray:
        return self.centres[::-1] if self.reversed else self.centres

    @property
    def edges(self) -> np.ndarray:
        return self.centres[[0, -1]] + np.array([-0.5, 0.5]) * self.step


@dataclass(frozen=True)
class Lattice:
    """The cells of a map, in the system `wkt`. Rows and columns count from the south-west.

    `has_clear_order` says that an array read from the template lies as the finished map does.
    """

    x: Axis
    y: Axis
    wkt: str | None
    has_clear_order: bool = True

    @classmethod
    def within(
        cls, edges: Bounds, steps: np.ndarray, labels: Labels, wkt: str | None, globe: bool
    ) -> "Lattice":
        width, height = map(float, steps)
        x = _cell_centres(edges.west, edges.east, width)
        y = _cell_centres(edges.south, edges.north, height)
        if globe and y[-1] > 90:  # no centre may lie beyond the pole
            y = y[:-1] if len(y) > 1 else np.array([(edges.south + edges.north) / 2])
        return cls(Axis(labels[0], x, width), Axis(labels[1], y, height), wkt)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y.centres), len(self.x.centres)

    @property
    def bounds(self) -> Bounds:
        return Bounds.around(self.x.edges, self.y.edges)

    @property
    def affine(self) -> Any:
        """From a column and a row, counted from the north-west corner, to x and y."""
        edges = self.bounds
        return geo("rasterio").Affine(self.x.step, 0, edges.west, 0, -self.y.step, edges.north)

    @property
    def is_periodic(self) -> bool:
        """Whether x is a longitude."""
        if self.wkt is not None:
            return in_degrees(self.wkt)
        return self.x.label.casefold() in LONGITUDES and bool(np.abs(self.x.centres).max() <= 360)

    def is_periodic_in(self, wkt: str | None) -> bool:
        """The same for a raster or polygon in that system. An unknown system is the other."""
        return in_degrees(wkt) if wkt and self.wkt else self.is_periodic

    @property
    def flips(self) -> tuple[slice, ...]:
        """The index that takes rows and columns to the template's order, and back."""
        return tuple(slice(None, None, -1 if axis.reversed else 1) for axis in (self.y, self.x))

    def from_stored(self, array: np.ndarray, what: str) -> np.ndarray:
        """An array without coordinates, in the template's order, as one from the south-west."""
        if array.shape != self.shape:
            raise ValueError(
                f"{what} has shape {array.shape}. Give one value a cell in shape {self.shape}, "
                "in the order of like= or else with the southern row first; or give a raster."
            )
        if not self.has_clear_order:
            raise ValueError(
                f"{what} has no coordinates, and the cells of like= can be read in more than one "
                "order. Give a DataArray with coordinates, or a raster file."
            )
        return array[self.flips]

    def as_stored(self, grid: "Dataset") -> "Dataset":
        return grid.isel(dict(zip(("y", "x"), self.flips, strict=True)))

    def rows(self, part: slice) -> "Lattice":
        return replace(self, y=replace(self.y, centres=self.y.centres[part]))

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres' x (1, columns) and y (rows, 1)."""
        return self.x.centres[None], self.y.centres[:, None]

    def probes(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for a few places from edge to edge, to find its extent in another system."""
        x, y = (np.linspace(one.edges[0], one.edges[1], _PROBES) for one in (self.x, self.y))
        return x[None], y[:, None]
