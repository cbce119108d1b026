"""Dividing a map's bounds into cells. Every length is in the units of the coordinates."""

import math
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scalegp._data.extent import LONGITUDES
from scalegp.spatial._crs import in_degrees

if TYPE_CHECKING:
    from xarray import Dataset

_DEFAULT_CELLS = 400
_PROBES = 50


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

    def shifted(self, eastward: float) -> "Bounds":
        return replace(self, west=self.west + eastward, east=self.east + eastward)

    def overlaps(self, other: "Bounds", periodic: bool) -> bool:
        """`periodic` says that x is a longitude."""
        turns = (0, -360, 360) if periodic else (0,)
        in_x = any(self.west + by <= other.east and other.west <= self.east + by for by in turns)
        return in_x and self.south <= other.north and other.south <= self.north

    def holds(self, other: "Bounds") -> bool:
        in_x = self.west <= other.west and other.east <= self.east
        return in_x and self.south <= other.south and other.north <= self.north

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


def _cell_count(side: float, step: float) -> int:
    """How many cells cover a side. A rounding error adds none."""
    return max(math.ceil(side / step - 1e-9), 1)


def _cell_centres(low: float, high: float, step: float) -> np.ndarray:
    """The centres, ascending, of the cells that start at `low` and reach or pass `high`."""
    return low + (np.arange(_cell_count(high - low, step)) + 0.5) * step


def _latitude_centres(south: float, north: float, step: float) -> np.ndarray:
    """`_cell_centres`, with none beyond the pole."""
    centres = _cell_centres(south, north, step)
    if centres[-1] <= 90:
        return centres
    if len(centres) > 1:
        return centres[:-1]
    return np.array([(south + north) / 2])


class Layout(NamedTuple):
    """The centres of a raster's columns and rows, in the order stored, and a cell's size."""

    x: np.ndarray
    y: np.ndarray
    x_step: float
    y_step: float


@dataclass(frozen=True)
class Axis:
    """One direction of a grid. Its `centres` ascend; a template may store them `reversed`."""

    label: str
    centres: np.ndarray
    step: float
    reversed: bool = False

    @property
    def edges(self) -> np.ndarray:
        return self.centres[[0, -1]] + np.array([-0.5, 0.5]) * self.step


@dataclass(frozen=True)
class Lattice:
    """The cells of a map, in the system `wkt`. Rows and columns count from the south-west."""

    x: Axis
    y: Axis
    wkt: str | None

    @classmethod
    def within(
        cls, edges: Bounds, steps: np.ndarray, labels: tuple[str, str], wkt: str | None, globe: bool
    ) -> "Lattice":
        width, height = map(float, steps)
        x = _cell_centres(edges.west, edges.east, width)
        y = (_latitude_centres if globe else _cell_centres)(edges.south, edges.north, height)
        return cls(Axis(labels[0], x, width), Axis(labels[1], y, height), wkt)

    @classmethod
    def like(cls, layout: Layout, labels: tuple[str, str], wkt: str | None) -> "Lattice":
        x = Axis(labels[0], np.sort(layout.x), layout.x_step, bool(layout.x[0] > layout.x[-1]))
        y = Axis(labels[1], np.sort(layout.y), layout.y_step, bool(layout.y[0] > layout.y[-1]))
        return cls(x, y, wkt)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.y.centres), len(self.x.centres)

    @property
    def bounds(self) -> Bounds:
        return Bounds.around(self.x.edges, self.y.edges)

    @property
    def is_periodic(self) -> bool:
        """Whether x is a longitude."""
        if self.wkt is not None:
            return in_degrees(self.wkt)
        return self.x.label.casefold() in LONGITUDES and bool(np.abs(self.x.centres).max() <= 360)

    @property
    def flips(self) -> tuple[slice, ...]:
        """The index that takes rows and columns to the template's order, and back."""
        return tuple(slice(None, None, -1 if axis.reversed else 1) for axis in (self.y, self.x))

    def as_stored(self, grid: "Dataset") -> "Dataset":
        return grid.isel(dict(zip(("y", "x"), self.flips, strict=True)))

    def rows(self, part: slice) -> "Lattice":
        return replace(self, y=replace(self.y, centres=self.y.centres[part]))

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres' x (1, columns) and y (rows, 1)."""
        return self.x.centres[None], self.y.centres[:, None]

    def probes(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for a few places from its first centre to its last."""
        x, y = (np.linspace(one.centres[0], one.centres[-1], _PROBES) for one in (self.x, self.y))
        return x[None], y[:, None]

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        """The same from edge to edge."""
        x, y = (np.linspace(one.edges[0], one.edges[1], _PROBES) for one in (self.x, self.y))
        return x[None], y[:, None]
