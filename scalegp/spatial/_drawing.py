"""Drawing a grid."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp._data.extent import LATITUDES, LONGITUDES
from scalegp._evaluation.report import Report
from scalegp.spatial._layers import flat_layers, label_of, lattice_of
from scalegp.spatial._positions import Column, column_names, positions, runs_east, runs_north

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataArray, Dataset

    from scalegp._plots.maps import Frame, Panel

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


def _panel(name: str, layer: "DataArray") -> "Panel":
    """Slices of one variable share their colours, unless they are of different outputs."""
    from scalegp._plots.maps import Panel

    title = layer.attrs.get("long_name", name)
    labels = {
        dimension: label_of(coordinate)
        for dimension, coordinate in layer.coords.items()
        if coordinate.ndim == 0 and "long_name" in coordinate.attrs
    }
    if "output" in labels:
        title = title.replace("each output", labels.pop("output"))
    shown = ": ".join([title, *labels.values()])
    return Panel(shown, layer.values, is_std=layer.name == "std", family=title)


def plot_map(grid: "Dataset", points: Any = None) -> "Figure":
    """Draw a grid's first six layers, with `points` such as the samples on top.

    A table's coordinates are found by the names of the grid's axes, or by names such as lon and
    lat. Otherwise they are the first two columns: the map's x, then its y.
    """
    from scalegp._plots.maps import Frame, plot_panels

    layers = list(flat_layers(grid).items())[:_MOST_PANELS]
    lattice = lattice_of(grid)
    edges = lattice.bounds
    frame = Frame(
        west=edges.west,
        east=edges.east,
        south=edges.south,
        north=edges.north,
        x_label=lattice.x.label,
        y_label=lattice.y.label,
        on_globe=grid["x"].attrs.get("units") == "degrees_east",
    )
    placed = None if points is None else _place(points, frame)
    return plot_panels([_panel(*layer) for layer in layers], frame, placed)


def plot_residuals(
    report: Report, X: Any, *, columns: Sequence[Column] | None = None, ax: "Axes | None" = None
) -> "Figure":
    """Draw a report's residuals at their rows' places. A patch of one colour is a missed pattern.

    Args:
        report: From `loo` or `evaluate`.
        X: The rows that it is on.
        columns: The coordinates, by name or position. By default they are the columns named like x
            and y, or else the first two.
        ax: Where to draw; a new figure by default.
    """
    from scalegp._plots.maps import Frame, plot_signed_points

    if not isinstance(report, Report):
        raise TypeError("report must be a regressor's Report. Of several outputs, pass one's.")
    if report.residuals is None:
        raise ValueError("This report has no residuals. Evaluate on rows that are in memory.")
    unnamed = Frame(0, 1, 0, 1, "", "", on_globe=False)
    columns = columns or _coordinate_columns(list(getattr(X, "columns", ())), unnamed)
    points = positions(X, columns, geographic=False)
    if points.shape != (len(report.residuals), 2):
        raise ValueError(
            f"The report has {len(report.residuals):,} rows, so X must have as many, with two "
            f"coordinates, not the shape {points.shape}."
        )
    x_label, y_label = column_names(X, columns) or ("x", "y")
    (west, south), (east, north) = points.min(0), points.max(0)
    frame = Frame(west, east, south, north, x_label, y_label, y_label.casefold() in LATITUDES)
    return plot_signed_points(points, report.residuals, frame, "Observed minus predicted", ax)
