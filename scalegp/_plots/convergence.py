"""The progress of an optimiser."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import given_or_new


def plot_convergence(values: np.ndarray, ax: Axes | None) -> Figure:
    """Values (n,) in the order told, of which those that are not finite are failures."""
    figure, ax = given_or_new(ax, (6.0, 3.8))
    evaluations = np.arange(1, len(values) + 1)
    succeeded = np.isfinite(values)
    failed = ~succeeded
    best_so_far = np.fmin.accumulate(np.where(succeeded, values, np.nan))

    ax.scatter(evaluations[succeeded], values[succeeded], s=12, c="0.6", label="Value")
    ax.step(evaluations, best_so_far, where="post", label="Best so far")
    if failed.any():
        # A failure has no value, so it is drawn level with the worst.
        heights = np.full(failed.sum(), values[succeeded].max())
        ax.scatter(evaluations[failed], heights, s=24, c="C3", marker="x", label="Failed")
    ax.set(title="Convergence", xlabel="Evaluation", ylabel="Value")
    ax.legend(frameon=False)
    return figure
