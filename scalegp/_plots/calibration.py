"""Plots of a report."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import binom

from scalegp._plots.figures import given_or_new, literal, panels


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


def plot_report(
    levels: np.ndarray,
    observed: np.ndarray,
    n_rows: int,
    pit: np.ndarray,
    groups: list[tuple[str, float, float]],
) -> Figure:
    """The curve, the PIT histogram, and each group's label, coverage and standard error."""
    figure, axes = panels(2 + bool(groups), (4.9, 4.3))
    plot_calibration(levels, observed, n_rows, axes[0])
    low, high = np.array(binom.interval(0.95, n_rows, 1 / len(pit))) / n_rows * len(pit)
    axes[1].stairs(pit * len(pit), np.linspace(0, 1, len(pit) + 1), fill=True, alpha=0.75)
    axes[1].axhspan(low, high, color="0.5", alpha=0.3)
    axes[1].axhline(1, color="0.4", linewidth=1)
    axes[1].set(xlim=(0, 1), xlabel="Predicted probability of a lower value", ylabel="Density")
    axes[1].set_title("PIT: flat is right, a hump too wide")
    if groups:
        labels, coverage, errors = zip(*groups, strict=True)
        axes[2].axvline(0.95, color="0.4", linewidth=1)
        axes[2].errorbar(coverage, range(len(groups)), xerr=2 * np.array(errors), fmt="o")
        texts = [literal(textwrap.fill(label, 32)) for label in labels]
        axes[2].set_yticks(range(len(groups)), texts, fontsize=7)
        axes[2].set(title="Coverage by group", xlabel="Share inside the 95% interval")
        axes[2].invert_yaxis()
    return figure


def plot_reliability(
    predicted: np.ndarray, observed: np.ndarray, counts: np.ndarray, ax: Axes | None
) -> Figure:
    """How often a class occurs against its probability, with what chance alone would allow."""
    figure, ax = given_or_new(ax, (4.6, 4.6))
    low, high = binom.interval(0.95, counts, predicted.clip(0, 1))
    ax.vlines(predicted, low / counts, high / counts, color="0.85", lw=7, label="Within chance")
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=1, label="Ideal")
    ax.plot(predicted, observed, marker="o", markersize=4, label="Model", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", title=f"Reliability on {counts.sum():,} rows")
    ax.set(xlabel="Predicted probability", ylabel="Share that came true")
    ax.legend(loc="lower right", frameon=False)
    return figure
