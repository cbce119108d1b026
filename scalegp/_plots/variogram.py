"""An empirical variogram beside a model's."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new, literal


def plot_variogram(
    distance: np.ndarray,
    semivariance: np.ndarray,
    n_pairs: np.ndarray,
    fitted: np.ndarray | None,
    unit: str,
    ax: Axes | None,
) -> Figure:
    """Each array has one entry for each bin of distance. `unit` ends the distance's label."""
    figure, ax = given_or_new(ax, (5.6, 4.0))
    sizes = 8 + 60 * n_pairs / n_pairs.max()
    ax.scatter(distance, semivariance, s=sizes, c="0.25", label="Data (larger: more pairs)")
    if fitted is not None:
        ax.plot(distance, fitted, label="Model")
    # A cross-variogram may be negative.
    is_negative = semivariance.mean() < 0
    ax.update_datalim([(0, 0)])
    ax.set(xlim=(0, None), ylim=(0 if semivariance.min() >= 0 else None, None), title="Variogram")
    ax.set(xlabel=f"Distance{unit}", ylabel="Semivariance")
    ax.legend(loc="upper right" if is_negative else "lower right", frameon=False)
    return figure


def triangle(names: list[Any], pairs: list[tuple[int, int]]) -> tuple[Figure, list[Axes]]:
    """A titled panel for each pair of positions among the `names`, on or below the diagonal."""
    size = len(names)
    figure = plt.figure(figsize=(3.8 * size, 2.9 * size), layout="constrained")
    axes = []
    for first, second in pairs:
        title = " and ".join(literal(names[place]) for place in sorted({first, second}))
        axes.append(figure.add_subplot(size, size, second * size + first + 1, title=title))
    return figure, axes
