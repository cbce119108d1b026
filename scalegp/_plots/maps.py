"""The layers of a map, side by side."""

import math
import textwrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new, literal, panels

_TITLE_WIDTH = 32
_LINE_INCHES = 0.2
_MOST_ACROSS = 6


class Panel(NamedTuple):
    """`values` (rows, columns) run from the south-west. A `family` shares its colours."""

    title: str
    subtitle: str
    values: np.ndarray
    is_std: bool
    family: str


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
    tallness = stretch * (frame.north - frame.south) / (frame.east - frame.west or 1e-300)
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


def _label_axes(ax: Axes, frame: Frame, layout: _Layout) -> None:
    ax.set(xlabel=literal(frame.x_label), ylabel=literal(frame.y_label), aspect=layout.aspect)
    ax.locator_params(nbins=4)
    ax.ticklabel_format(useOffset=False, scilimits=(-4, 8))


def _finite_range(values: np.ndarray) -> tuple[float, float]:
    known = values[np.isfinite(values)].astype(float)
    return known.min(initial=np.inf), known.max(initial=-np.inf)


def _title_lines(layer: Panel) -> list[str]:
    return textwrap.wrap(layer.title, _TITLE_WIDTH) + textwrap.wrap(layer.subtitle, _TITLE_WIDTH)


def _panels_across(layers: list[Panel]) -> int:
    """A row for each family, if that suits a page; and otherwise about a square."""
    run = sum(layer.family == layers[0].family for layer in layers)
    if 1 < run <= _MOST_ACROSS and len(layers) % run == 0 and len(layers) <= 2 * _MOST_ACROSS * run:
        return run
    return max(3, math.ceil(math.sqrt(len(layers))))


def plot_panels(layers: list[Panel], frame: Frame, points: np.ndarray | None) -> Figure:
    """Layers side by side, with `points` (n, 2) on each."""
    layout = _layout(frame)
    extent = (frame.west, frame.east, frame.south, frame.north)
    ranges = np.array([_finite_range(layer.values) for layer in layers])
    titles = [_title_lines(layer) for layer in layers]
    width, height = layout.size
    height += _LINE_INCHES * max(map(len, titles))
    figure, axes = panels(len(layers), (width, height), _panels_across(layers))
    for ax, layer, lines in zip(axes, layers, titles, strict=True):
        colours = "magma" if layer.is_std else "viridis"
        image = ax.imshow(layer.values, colours, origin="lower", extent=extent)
        alike = ranges[[other.family == layer.family for other in layers]]
        if alike[:, 0].min() <= alike[:, 1].max():
            image.set_clim(alike[:, 0].min(), alike[:, 1].max())
        figure.colorbar(image, shrink=0.9)
        if points is not None:
            _draw_points(ax, points)
        ax.set_title(literal("\n".join(lines)))
        ax.set(xlim=(frame.west, frame.east), ylim=(frame.south, frame.north))
        _label_axes(ax, frame, layout)
    return figure


def plot_signed_points(
    points: np.ndarray, values: np.ndarray, frame: Frame, title: str, ax: Axes | None
) -> Figure:
    """Values (n,) about 0 at points (n, 2), with the largest on top. NaN is not drawn."""
    layout = _layout(frame)
    figure, ax = given_or_new(ax, layout.size)
    order = np.abs(values).argsort()[: np.count_nonzero(~np.isnan(values))]
    # A few outliers would otherwise bleach all the rest.
    limit = float(np.nanquantile(np.abs(values), 0.98)) or 1.0
    size = float(np.clip(12_000 / len(order), 1, 36))
    style: dict[str, Any] = {
        "s": size,
        "edgecolors": "0.4",
        "linewidths": size / 100,
        "rasterized": True,
    }
    x, y = points[order].T
    dots = ax.scatter(x, y, c=values[order], cmap="RdBu_r", vmin=-limit, vmax=limit, **style)
    figure.colorbar(dots, shrink=0.9, extend="both")
    ax.set_title(title)
    _label_axes(ax, frame, layout)
    return figure
