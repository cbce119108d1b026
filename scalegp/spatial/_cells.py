"""Dividing a map's bounds into cells. Every length is in the units of the coordinates."""

import math
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from scalegp._data.extent import LONGITUDES
from scalegp.spatial._coordinates import Labels, in_degrees

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_DEFAULT_CELLS = 400
_PROBES = 50
# As a share of a cell. Coordinates that were stored as float32 are this uneven.
_UNEVEN = 0.02


@dataclass(frozen=True)
class Bounds:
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

    def as_tuple(self) -> tuple[float, ...]:
        return astuple(self)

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


def _latitude_centres(south: float, north: float, step: float) -> np.ndarray:
    """`_cell_centres`, with none beyond the pole."""
    centres = _cell_centres(south, north, step)
    if centres[-1] <= 90:
        return centres
    if len(centres) > 1:
        return centres[:-1]
    return np.array([(south + north) / 2])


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
        y = (_latitude_centres if globe else _cell_centres)(edges.south, edges.north, height)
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
        import rasterio

        edges = self.bounds
        return rasterio.Affine(self.x.step, 0, edges.west, 0, -self.y.step, edges.north)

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
