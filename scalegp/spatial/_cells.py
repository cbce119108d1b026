"""Dividing a map's bounds into cells. Every length is in the units of the coordinates."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_DEFAULT_CELLS = 400


@dataclass(frozen=True)
class Bounds:
    """A map's outer edges. Across the 180th meridian, `east` runs past 180."""

    west: float
    south: float
    east: float
    north: float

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


def cell_count(side: float, step: float) -> int:
    """How many cells cover a side. A rounding error adds none."""
    return max(math.ceil(side / step - 1e-9), 1)


def cell_centres(low: float, high: float, step: float) -> np.ndarray:
    """The centres, ascending, of the cells that start at `low` and reach or pass `high`."""
    return low + (np.arange(cell_count(high - low, step)) + 0.5) * step


def latitude_centres(south: float, north: float, step: float) -> np.ndarray:
    """`cell_centres`, with none beyond the pole."""
    centres = cell_centres(south, north, step)
    if centres[-1] <= 90:
        return centres
    if len(centres) > 1:
        return centres[:-1]
    return np.array([(south + north) / 2])


@dataclass(frozen=True)
class Axis:
    """One direction of a grid: the model's input that it runs over, and its cells."""

    column: int
    label: str
    centres: np.ndarray
    step: float
