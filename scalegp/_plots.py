"""Plots of reports, diagnoses, maps, variograms and series, from arrays. Sizes are in inches."""

import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple, cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from scipy.stats import binom

Numbers = dict[str, Any]
_TITLE_WIDTH = 32
_LINE_INCHES = 0.2
_MOST_ACROSS = 6


def given_or_new(ax: Axes | None, size: tuple[float, float]) -> tuple[Figure, Axes]:
    """The user's axes and their figure, or else new ones of this size."""
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")
    return cast(Figure, ax.figure), ax


def panels(count: int, size: tuple[float, float], across: int = 3) -> tuple[Figure, list[Axes]]:
    """A new figure of `count` panels, each of this size."""
    width, height = size
    rows = math.ceil(count / across)
    columns = min(count, across)
    figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    return figure, axes


def literal(text: object) -> str:
    """A user's text, which Matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def save_and_close(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    finally:
        plt.close(figure)


def _draw_against_ideal(ax: Axes, stated: np.ndarray, observed: np.ndarray, title: str) -> None:
    ax.plot([0, 1], [0, 1], color="0.4", linewidth=1, label="Ideal")
    ax.plot(stated, observed, marker="o", markersize=4, label="Model", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal", title=title)
    ax.legend(loc="lower right", frameon=False)


def plot_calibration(
    levels: np.ndarray, observed: np.ndarray, n_rows: int, ax: Axes | None
) -> Figure:
    """The coverage (k,) observed at `levels` (k,), with the band that chance alone would allow."""
    figure, ax = given_or_new(ax, (4.6, 4.6))
    grid = np.linspace(0, 1, 101)
    low, high = binom.interval(0.95, n_rows, grid)
    ax.fill_between(grid, low / n_rows, high / n_rows, color="0.88", label="Within chance")
    ax.text(0.04, 0.96, "Too wide", va="top", color="0.4")
    ax.text(0.96, 0.30, "Too narrow", ha="right", color="0.4")
    ax.set(xlabel="Level of the interval", ylabel="Share of rows inside it")
    _draw_against_ideal(ax, levels, observed, title=f"Calibration on {n_rows:,} rows")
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
    ax.set(xlabel="Predicted probability", ylabel="Share that came true")
    _draw_against_ideal(ax, predicted, observed, title=f"Reliability on {counts.sum():,} rows")
    return figure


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


class Panel(NamedTuple):
    """`values` (rows, columns) run from the south-west. A `family` shares its colours."""

    title: str
    subtitle: str
    values: np.ndarray
    is_std: bool
    family: str


class Frame(NamedTuple):
    """A map's outer edges, which are in degrees if it is `on_globe`, and its axes' labels."""

    west: float
    east: float
    south: float
    north: float
    x_label: str
    y_label: str
    on_globe: bool


class _Layout(NamedTuple):
    """One panel's width and height in inches, and its `aspect` as Matplotlib takes it."""

    size: tuple[float, float]
    aspect: float | str


def _layout(frame: Frame) -> _Layout:
    stretch = 1.0
    if frame.on_globe:
        # A degree of longitude shrinks with the cosine of the latitude.
        middle_latitude = math.radians(frame.south + frame.north) / 2
        stretch = 1 / max(math.cos(middle_latitude), 0.2)
    tallness = stretch * (frame.north - frame.south) / (frame.east - frame.west or 1e-300)
    # Sides more unlike than this are in different units, such as time and depth.
    to_scale = 0.05 < tallness < 20
    tallness = min(max(tallness, 0.3), 1.5) if to_scale else 0.75
    width = min(4.6, 4.2 / tallness)
    size_with_margins = (width + 1.5, width * tallness + 0.8)
    return _Layout(size_with_margins, stretch if to_scale else "auto")


def _draw_points(ax: Axes, points: np.ndarray) -> None:
    size = min(10.0, 4000 / len(points))
    x, y = points[:, 0], points[:, 1]
    ax.scatter(x, y, s=size, c="white", edgecolors="black", linewidths=size / 25)


def _label_axes(ax: Axes, frame: Frame, layout: _Layout) -> None:
    ax.set(xlabel=literal(frame.x_label), ylabel=literal(frame.y_label), aspect=layout.aspect)
    ax.locator_params(nbins=4)
    ax.ticklabel_format(useOffset=False, scilimits=(-4, 8))


def _finite_range(values: np.ndarray) -> tuple[float, float]:
    known = values[np.isfinite(values)].astype(float)
    return known.min(initial=np.inf), known.max(initial=-np.inf)


def _title_lines(layer: Panel) -> list[str]:
    return textwrap.wrap(layer.title, _TITLE_WIDTH) + textwrap.wrap(layer.subtitle, _TITLE_WIDTH)


def _panels_across(layers: list[Panel]) -> int:
    """A row for each family, if that suits a page; and otherwise about a square."""
    run = sum(layer.family == layers[0].family for layer in layers)
    if 1 < run <= _MOST_ACROSS and len(layers) % run == 0 and len(layers) <= 2 * _MOST_ACROSS * run:
        return run
    return max(3, math.ceil(math.sqrt(len(layers))))


def plot_panels(layers: list[Panel], frame: Frame, points: np.ndarray | None) -> Figure:
    """Layers side by side, with `points` (n, 2) on each."""
    layout = _layout(frame)
    extent = (frame.west, frame.east, frame.south, frame.north)
    ranges = np.array([_finite_range(layer.values) for layer in layers])
    titles = [_title_lines(layer) for layer in layers]
    width, height = layout.size
    height += _LINE_INCHES * max(map(len, titles))
    figure, axes = panels(len(layers), (width, height), _panels_across(layers))
    for ax, layer, lines in zip(axes, layers, titles, strict=True):
        colours = "magma" if layer.is_std else "viridis"
        image = ax.imshow(layer.values, colours, origin="lower", extent=extent)
        alike = ranges[[other.family == layer.family for other in layers]]
        if alike[:, 0].min() <= alike[:, 1].max():
            image.set_clim(alike[:, 0].min(), alike[:, 1].max())
        figure.colorbar(image, shrink=0.9)
        if points is not None:
            _draw_points(ax, points)
        ax.set_title(literal("\n".join(lines)))
        ax.set(xlim=(frame.west, frame.east), ylim=(frame.south, frame.north))
        _label_axes(ax, frame, layout)
    return figure


def plot_signed_points(
    points: np.ndarray, values: np.ndarray, frame: Frame, title: str, ax: Axes | None
) -> Figure:
    """Values (n,) about 0 at points (n, 2), with the largest on top. NaN is not drawn."""
    layout = _layout(frame)
    figure, ax = given_or_new(ax, layout.size)
    order = np.abs(values).argsort()[: np.count_nonzero(~np.isnan(values))]
    # A few outliers would otherwise bleach all the rest.
    limit = float(np.nanquantile(np.abs(values), 0.98)) or 1.0
    size = float(np.clip(12_000 / len(order), 1, 36))
    style: dict[str, Any] = {"edgecolors": "0.4", "linewidths": size / 100, "rasterized": True}
    x, y = points[order].T
    dots = ax.scatter(x, y, size, values[order], cmap="RdBu_r", vmin=-limit, vmax=limit, **style)
    figure.colorbar(dots, shrink=0.9, extend="both")
    ax.set_title(title)
    _label_axes(ax, frame, layout)
    return figure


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


class Curve(NamedTuple):
    """A mean and its band (n,) at some times, which are a pandas index."""

    times: Any
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class TermPanel(NamedTuple):
    """One that `is_whole` spans the same times as the rows."""

    title: str
    curve: Curve
    is_whole: bool


def _on_axis(times: Any) -> np.ndarray:
    """Dates by their local clock, and durations in days."""
    if times.dtype.kind == "m":
        return times.to_numpy() / np.timedelta64(1, "D")
    return (times.tz_localize(None) if times.dtype.kind == "M" else times).to_numpy()


def _draw_curve(ax: Axes, curve: Curve, colour: str, label: str | None = None) -> None:
    times = _on_axis(curve.times)
    ax.fill_between(times, curve.lower, curve.upper, color=colour, alpha=0.22, linewidth=0)
    ax.plot(times, curve.mean, color=colour, linewidth=0.9, label=label)
    if times.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def plot_series(
    times: Any,
    y: np.ndarray,
    fit: Curve,
    ahead: Curve | None,
    terms: list[TermPanel],
    target: str | None,
) -> Figure:
    """The rows (n,) with the fit and any forecast, above a panel for each term."""
    heights = [3.2, *[1.5] * len(terms)]
    figure = plt.figure(figsize=(10, sum(heights)), layout="constrained")
    top, *others = figure.subplots(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    size = float(np.clip(3000 / len(y), 1, 10))
    top.scatter(_on_axis(times), y, s=size, c="0.2", linewidths=0, label="Rows", zorder=3)
    _draw_curve(top, fit, "C0", "Fit, with its 95% band")
    if ahead is not None:
        _draw_curve(top, ahead, "C1", "Forecast")
    top.set_ylabel(literal(target or "y"))
    top.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
    for ax, (title, curve, is_whole) in zip(others, terms, strict=True):
        _draw_curve(ax, curve, "C0")
        ax.set_title(literal(title if is_whole else f"{title}: its last turns"), fontsize=10)
        if is_whole:
            ax.set_xlim(top.get_xlim())
    figure.axes[-1].set_xlabel(literal(times.name) + ", in days" * (times.dtype.kind == "m"))
    return figure


def plot_effects(effects: list[Any], shares: np.ndarray, target: str) -> Figure:
    """A panel for each DataFrame of a `mean` and a `std`, with its 95% band, all on one scale."""
    figure, axes = panels(len(effects), (3.8, 3.0))
    for ax, effect, share in zip(axes, effects, shares, strict=True):
        x, mean, reach = effect.index, effect["mean"], 1.96 * effect["std"]
        if x.dtype.kind in "fmM":
            x = x / np.timedelta64(1, "D") if x.dtype.kind == "m" else x
            ax.fill_between(x, mean - reach, mean + reach, alpha=0.25, linewidth=0)
            ax.plot(x, mean)
            if x.dtype.kind == "M":
                ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))
                ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        else:
            order = np.argsort(mean.to_numpy())
            ax.errorbar(range(len(x)), mean.iloc[order], reach.iloc[order], fmt="o", markersize=4)
            labels = [literal(level or "(missing)") for level in x[order]]
            step = math.ceil(len(x) / 20)
            ax.set_xticks(range(0, len(x), step), labels[::step], rotation=60, ha="right")
        ax.set(title=f"{literal(effect.index.name)}: {share:.0%}", ylabel=literal(target))
        if ax is not axes[0]:
            ax.sharey(axes[0])
    axes[0].autoscale(axis="y")
    return figure
