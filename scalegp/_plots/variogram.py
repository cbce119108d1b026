"""An empirical variogram beside a model's."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new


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
    ax.set(xlim=(0, None), ylim=(0, None), title="Variogram")
    ax.set(xlabel=f"Distance{unit}", ylabel="Semivariance")
    ax.legend(loc="lower right", frameon=False)
    return figure
