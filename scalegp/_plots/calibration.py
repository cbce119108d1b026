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
    """The coverage (k,) observed at `levels` (k,), with the band that chance alone would allow."""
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


def _draw_pit(ax: Axes, shares: np.ndarray, n_rows: int) -> None:
    n_bins = len(shares)
    counts_by_chance = np.array(binom.interval(0.95, n_rows, 1 / n_bins))
    low, high = counts_by_chance / n_rows * n_bins
    ax.stairs(shares * n_bins, np.linspace(0, 1, n_bins + 1), fill=True, alpha=0.75)
    ax.axhspan(low, high, color="0.5", alpha=0.3)
    ax.axhline(1, color="0.4", linewidth=1)
    ax.set(xlim=(0, 1), xlabel="Predicted probability of a lower value", ylabel="Density")
    ax.set_title("PIT: flat is right, a hump too wide")


def _draw_groups(ax: Axes, groups: list[tuple[str, float, float]]) -> None:
    labels, coverage, standard_errors = zip(*groups, strict=True)
    places = range(len(groups))
    ax.axvline(0.95, color="0.4", linewidth=1)
    ax.errorbar(coverage, places, xerr=2 * np.array(standard_errors), fmt="o")
    wrapped = [literal(textwrap.fill(label, 32)) for label in labels]
    ax.set_yticks(places, wrapped, fontsize=7)
    ax.set(title="Coverage by group", xlabel="Share inside the 95% interval")
    ax.invert_yaxis()


def plot_report(
    levels: np.ndarray,
    observed: np.ndarray,
    n_rows: int,
    pit: np.ndarray,
    groups: list[tuple[str, float, float]],
) -> Figure:
    """The calibration curve, the PIT histogram and, if there are groups, their coverage.

    `pit` (bins,) is the share of rows in each bin. A group is a label, a coverage and its standard
    error.
    """
    figure, axes = panels(3 if groups else 2, (4.9, 4.3))
    plot_calibration(levels, observed, n_rows, axes[0])
    _draw_pit(axes[1], pit, n_rows)
    if groups:
        _draw_groups(axes[2], groups)
    return figure


def plot_reliability(
    predicted: np.ndarray, observed: np.ndarray, counts: np.ndarray, ax: Axes | None
) -> Figure:
    """How often a class occurs against its probability, with what chance alone would allow.

    Each array has one entry for each bin of probability, and `counts` are its rows.
    """
    figure, ax = given_or_new(ax, (4.6, 4.6))
    low, high = binom.interval(0.95, counts, predicted.clip(0, 1))
    ax.vlines(predicted, low / counts, high / counts, color="0.85", lw=7, label="Within chance")
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=1, label="Ideal")
    ax.plot(predicted, observed, marker="o", markersize=4, label="Model", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", title=f"Reliability on {counts.sum():,} rows")
    ax.set(xlabel="Predicted probability", ylabel="Share that came true")
    ax.legend(loc="lower right", frameon=False)
    return figure
