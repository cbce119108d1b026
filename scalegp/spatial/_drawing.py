"""Drawing a grid."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._data.extent import LATITUDES, LONGITUDES
from scalegp.spatial._layers import flat_layers, outer_edges
from scalegp.spatial._positions import positions, runs_east, runs_north

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import Dataset

    from scalegp._plots.maps import Frame

_MOST_PANELS = 6


def _coordinate_columns(names: list[Any], frame: "Frame") -> list[Any] | None:
    """Which of a table's columns are the map's x and y; None if their names do not say."""
    labels = [frame.x_label, frame.y_label]
    if set(labels) <= set(names):
        return labels
    eastward = [name for name in names if runs_east(name)]
    northward = [name for name in names if runs_north(name)]
    if frame.on_globe and len(eastward) + len(northward) > 2:
        # The table has projected coordinates too, or a target called y.
        eastward = [name for name in eastward if name.casefold() in LONGITUDES]
        northward = [name for name in northward if name.casefold() in LATITUDES]
    if len(eastward) == 1 and len(northward) == 1:
        return [eastward[0], northward[0]]
    return None


def _wrapped(points: np.ndarray, frame: "Frame") -> np.ndarray:
    """Points (n, 2), with any longitudes in the map's convention."""
    if not frame.on_globe:
        return points
    longitudes = (points[:, 0] - frame.west) % 360 + frame.west
    return np.column_stack([longitudes, points[:, 1]])


def _any_on_map(points: np.ndarray, frame: "Frame") -> bool:
    x, y = _wrapped(points, frame).T
    on_map = (frame.west <= x) & (x <= frame.east) & (frame.south <= y) & (y <= frame.north)
    return bool(on_map.any())


def _place(points: Any, frame: "Frame") -> np.ndarray:
    """The user's points as (n, 2), in the map's x and y."""
    columns = _coordinate_columns(list(getattr(points, "columns", ())), frame)
    placed = positions(points, columns, geographic=False)
    if not _any_on_map(placed, frame) and _any_on_map(placed[:, ::-1], frame):
        warnings.warn(
            "No point lies on the map, but some would with their coordinates swapped. Give "
            f"{frame.x_label} first, then {frame.y_label}.",
            stacklevel=3,
        )
    return _wrapped(placed, frame)


def plot_map(grid: "Dataset", points: Any = None) -> "Figure":
    """Draw a grid's first six layers, with `points` such as the samples on top.

    A table's coordinates are found by the names of the grid's axes, or by names such as lon and
    lat. Otherwise they are the first two columns: the map's x, then its y.
    """
    from scalegp._plots.maps import Frame, Panel, plot_panels

    layers = list(flat_layers(grid).items())[:_MOST_PANELS]
    panels = [
        Panel(layer.attrs.get("long_name", name), layer.values, is_std=name == "std")
        for name, layer in layers
    ]
    frame = Frame(
        *outer_edges(grid["x"]),
        *outer_edges(grid["y"]),
        x_label=grid["x"].attrs.get("long_name", "x"),
        y_label=grid["y"].attrs.get("long_name", "y"),
        on_globe=grid["x"].attrs.get("units") == "degrees_east",
    )
    placed = None if points is None else _place(points, frame)
    return plot_panels(panels, frame, placed)
