"""The layers of a map, side by side."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import literal, panels


class Panel(NamedTuple):
    """`values` (rows, columns) run from the south-west."""

    title: str
    values: np.ndarray
    is_std: bool


class Frame(NamedTuple):
    """A map's outer edges, which are in degrees if it is `on_globe`, and its axes' labels."""

    west: float
    east: float
    south: float
    north: float
    x_label: str
    y_label: str
    on_globe: bool


class _Layout(NamedTuple):
    """One panel's width and height in inches, and its `aspect` as Matplotlib takes it."""

    size: tuple[float, float]
    aspect: float | str


def _layout(frame: Frame) -> _Layout:
    stretch = 1.0
    if frame.on_globe:
        # A degree of longitude shrinks with the cosine of the latitude.
        middle_latitude = math.radians(frame.south + frame.north) / 2
        stretch = 1 / max(math.cos(middle_latitude), 0.2)
    tallness = stretch * (frame.north - frame.south) / (frame.east - frame.west)
    # Sides more unlike than this are in different units, such as time and depth.
    to_scale = 0.05 < tallness < 20
    tallness = min(max(tallness, 0.3), 1.5) if to_scale else 0.75
    width = min(4.6, 4.2 / tallness)
    size_with_margins = (width + 1.5, width * tallness + 0.8)
    return _Layout(size_with_margins, stretch if to_scale else "auto")


def _draw_points(ax: Axes, points: np.ndarray) -> None:
    size = min(10.0, 4000 / len(points))
    x, y = points[:, 0], points[:, 1]
    ax.scatter(x, y, s=size, c="white", edgecolors="black", linewidths=size / 25)


def plot_panels(layers: list[Panel], frame: Frame, points: np.ndarray | None) -> Figure:
    """Layers side by side, with `points` (n, 2) on each. Those with one title share colours."""
    layout = _layout(frame)
    extent = (frame.west, frame.east, frame.south, frame.north)
    figure, axes = panels(len(layers), layout.size)
    for ax, layer in zip(axes, layers, strict=True):
        colours = "magma" if layer.is_std else "viridis"
        image = ax.imshow(layer.values, colours, origin="lower", extent=extent)
        alike = np.array([other.values for other in layers if other.title == layer.title])
        known = alike[np.isfinite(alike)]
        if known.size > 0:
            image.set_clim(known.min(), known.max())
        figure.colorbar(image, shrink=0.9)
        if points is not None:
            _draw_points(ax, points)
        ax.set_title(literal(layer.title))
        ax.set(xlabel=literal(frame.x_label), ylabel=literal(frame.y_label))
        ax.set(xlim=(frame.west, frame.east), ylim=(frame.south, frame.north), aspect=layout.aspect)
        ax.locator_params(nbins=4)
        ax.ticklabel_format(useOffset=False, scilimits=(-4, 8))
    return figure
