"""Maps and variograms."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new, literal, panels


class Panel(NamedTuple):
    """`values` (rows, columns) run from the south-west."""

    title: str
    values: np.ndarray
    is_spread: bool


def plot_panels(
    layers: list[Panel],
    extent: tuple[float, float, float, float],
    labels: list[str],
    marks: np.ndarray | None,
    on_globe: bool,
) -> Figure:
    """Layers side by side. Those with one title share their colours."""
    west, east, south, north = extent
    stretch = 1 / max(math.cos(math.radians(south + north) / 2), 0.2) if on_globe else 1.0
    shape = stretch * (north - south) / (east - west)
    to_scale = 0.05 < shape < 20
    shape = min(max(shape, 0.3), 1.5) if to_scale else 0.75
    width = min(4.6, 4.2 / shape)
    figure, axes = panels(len(layers), (width + 1.5, width * shape + 0.8))
    for ax, (title, values, is_spread) in zip(axes, layers, strict=True):
        alike = [layer.values for layer in layers if layer.title == title]
        image = ax.imshow(
            values, "magma" if is_spread else "viridis", origin="lower", extent=extent
        )
        image.set_clim(np.nanmin(alike), np.nanmax(alike))
        figure.colorbar(image, shrink=0.9)
        if marks is not None:
            size = min(10.0, 4000 / len(marks))
            ax.scatter(
                marks[:, 0],
                marks[:, 1],
                s=size,
                c="white",
                edgecolors="black",
                linewidths=size / 25,
            )
        ax.set(title=literal(title), xlabel=literal(labels[0]), ylabel=literal(labels[1]))
        ax.set(xlim=(west, east), ylim=(south, north), aspect=stretch if to_scale else "auto")
        ax.locator_params(nbins=4)
        ax.ticklabel_format(useOffset=False, scilimits=(-4, 8))
    return figure


def plot_variogram(
    distance: np.ndarray,
    semivariance: np.ndarray,
    n_pairs: np.ndarray,
    fitted: np.ndarray | None,
    unit: str,
    ax: Axes | None,
) -> Figure:
    figure, ax = given_or_new(ax, (5.6, 4.0))
    sizes = 8 + 60 * n_pairs / n_pairs.max()
    ax.scatter(distance, semivariance, sizes, "0.25", label="Data (larger: more pairs)")
    if fitted is not None:
        ax.plot(distance, fitted, label="Model")
    ax.set(xlim=(0, None), ylim=(0, None), title="Variogram")
    ax.set(xlabel=f"Distance{unit}", ylabel="Semivariance")
    ax.legend(loc="lower right", frameon=False)
    return figure
