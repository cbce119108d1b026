"""The progress of an optimiser."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new


def plot_convergence(values: np.ndarray, ax: Axes | None) -> Figure:
    """Values in the order told, of which those that are not finite are failures."""
    figure, ax = given_or_new(ax, (6.0, 3.8))
    turns, ok = np.arange(1, len(values) + 1), np.isfinite(values)
    ax.scatter(turns[ok], values[ok], 12, "0.6", label="Value")
    ax.step(
        turns, np.fmin.accumulate(np.where(ok, values, np.nan)), where="post", label="Best so far"
    )
    if not ok.all():
        ax.scatter(
            turns[~ok], np.full((~ok).sum(), values[ok].max()), 24, "C3", marker="x", label="Failed"
        )
    ax.set(title="Convergence", xlabel="Evaluation", ylabel="Value")
    ax.legend(frameon=False)
    return figure
