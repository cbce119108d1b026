"""The panels of a diagnosis."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from scalegp._plots.figures import panels


def plot_diagnosis(numbers: dict[str, dict[str, Any]]) -> Figure:
    """From the numbers of each topic."""
    count = 2 + ("against exact" in numbers) + ("size" in numbers)
    figure, axes = panels(count, (4.8, 3.6), across=2)
    scales, spectrum = numbers["length scales"], numbers["spectrum"]
    axes[0].hist(
        scales["correlations"], 40, range=(min(scales["distant"], 0), 1), label="Random pairs"
    )
    axes[0].axvline(scales["nearest"], color="C1", label="Nearest rows")
    axes[0].set(title="Correlation between rows", xlabel="Correlation", ylabel="Pairs")
    axes[0].legend(frameon=False)
    values = spectrum["eigenvalues"]
    values = values[values > 1e-15 * values[0]]
    axes[1].loglog(np.arange(1, len(values) + 1), values, label="Eigenvalues")
    if spectrum["noise"]:
        axes[1].axhline(spectrum["noise"], color="C1", label="Noise")
    axes[1].set(title="Spectrum of the kernel matrix", xlabel="Rank")
    axes[1].legend(frameon=False)
    if match := numbers.get("against exact"):
        axes[2].scatter(match["exact_mean"], match["mean"], 6)
        axes[2].axline((match["mean"][0],) * 2, slope=1, color="0.4", linewidth=1)
        axes[2].set(title="Against the exact GP", xlabel="Exact mean", ylabel="Approximate mean")
    if sweep := numbers.get("size"):
        ax, seeds, sizes = axes[-1], numbers["seeds"]["rmse"], sweep["sizes"]
        ax.semilogx(sizes, sweep["rmse"], marker="o")
        own = sizes[max(len(sizes) - 2, 0)]
        ax.scatter(
            [own] * len(seeds),
            seeds,
            c="C1",
            marker="_",
            s=150,
            label="Seeds, at this model's size",
        )
        ax.set(title="Does more help?", xlabel=sweep["setting"], ylabel="Held-out RMSE")
        ax.set_xticks(sizes, map(str, sizes))
        ax.minorticks_off()
        ax.legend(frameon=False)
    return figure
