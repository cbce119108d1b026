"""Drawing a grid."""

from typing import TYPE_CHECKING, Any

import numpy as np

from scalegp.spatial._layers import flat_layers, outer_edges
from scalegp.spatial._positions import positions

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from xarray import Dataset

    from scalegp._plots.maps import Frame

_MOST_PANELS = 6


def _place(points: Any, frame: "Frame") -> np.ndarray:
    """The user's points as (n, 2), in the map's x and y."""
    labels = [frame.x_label, frame.y_label]
    has_labels = set(labels) <= set(getattr(points, "columns", ()))
    placed = positions(points, labels if has_labels else None, geographic=False)
    if frame.on_globe:
        placed[:, 0] = (placed[:, 0] - frame.west) % 360 + frame.west
    return placed


def plot_map(grid: "Dataset", points: Any = None) -> "Figure":
    """Draw a grid's first six layers, with `points` such as the samples on top.

    Their columns are found by the names of the grid's axes, or else are the first two.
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
