"""The panels of a diagnosis."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots.figures import panels

Numbers = dict[str, Any]


def _draw_correlations(ax: Axes, scales: Numbers) -> None:
    lowest = min(scales["distant"], 0)
    ax.hist(scales["correlations"], bins=40, range=(lowest, 1), label="Random pairs")
    ax.axvline(scales["nearest"], color="C1", label="Nearest rows")
    ax.set(title="Correlation between rows", xlabel="Correlation", ylabel="Pairs")
    ax.legend(frameon=False)


def _draw_spectrum(ax: Axes, spectrum: Numbers) -> None:
    eigenvalues = spectrum["eigenvalues"]
    above_rounding = eigenvalues[eigenvalues > 1e-15 * eigenvalues[0]]
    ranks = np.arange(1, len(above_rounding) + 1)
    ax.loglog(ranks, above_rounding, label="Eigenvalues")
    if spectrum["noise"]:
        ax.axhline(spectrum["noise"], color="C1", label="Noise")
    ax.set(title="Spectrum of the kernel matrix", xlabel="Rank")
    ax.legend(frameon=False)


def _draw_against_exact(ax: Axes, comparison: Numbers) -> None:
    ax.scatter(comparison["exact_mean"], comparison["mean"], s=6)
    # The diagonal is anchored among the data, so that it does not widen the axes.
    anchor = comparison["mean"][0]
    ax.axline((anchor, anchor), slope=1, color="0.4", linewidth=1)
    ax.set(title="Against the exact GP", xlabel="Exact mean", ylabel="Approximate mean")


def _draw_sizes(ax: Axes, sweep: Numbers, seeds: Numbers) -> None:
    sizes = sweep["sizes"]
    ax.semilogx(sizes, sweep["rmse"], marker="o")
    # The sweep goes one step past the model's own size.
    own_size = sizes[max(len(sizes) - 2, 0)]
    errors = seeds["rmse"]
    label = "Seeds, at this model's size"
    ax.scatter([own_size] * len(errors), errors, c="C1", marker="_", s=150, label=label)
    ax.set(title="Does more help?", xlabel=sweep["setting"], ylabel="Held-out RMSE")
    ax.set_xticks(sizes, map(str, sizes))
    ax.minorticks_off()
    ax.legend(frameon=False)


def plot_diagnosis(numbers: dict[str, Numbers]) -> Figure:
    """A panel for each topic that has something to draw, from its numbers."""
    optional = [topic for topic in ("against exact", "size") if topic in numbers]
    figure, axes = panels(2 + len(optional), (4.8, 3.6), across=2)
    _draw_correlations(axes[0], numbers["length scales"])
    _draw_spectrum(axes[1], numbers["spectrum"])
    if numbers.get("against exact"):
        _draw_against_exact(axes[2], numbers["against exact"])
    if numbers.get("size"):
        _draw_sizes(axes[-1], numbers["size"], numbers["seeds"])
    return figure
