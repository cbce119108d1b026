"""Plots of a report."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import binom

from scalegp._plots.figures import given_or_new


def plot_calibration(
    levels: np.ndarray, observed: np.ndarray, n_rows: int, ax: Axes | None
) -> Figure:
    """Observed against nominal coverage, with the band that chance alone would allow."""
    figure, ax = given_or_new(ax, (4.6, 4.6))
    grid = np.linspace(0, 1, 101)
    low, high = binom.interval(0.95, n_rows, grid)
    ax.fill_between(grid, low / n_rows, high / n_rows, color="0.88", label="Within chance")
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=1, label="Ideal")
    ax.plot(levels, observed, marker="o", markersize=3.5, label="Model")
    ax.text(0.04, 0.96, "Too wide", va="top", color="0.4")
    ax.text(0.96, 0.30, "Too narrow", ha="right", color="0.4")
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", title=f"Calibration on {n_rows:,} rows")
    ax.set(xlabel="Level of the interval", ylabel="Share of rows inside it")
    ax.legend(loc="lower right", frameon=False)
    return figure
