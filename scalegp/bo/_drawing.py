"""The figures of a search."""

from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scalegp._plots import given_or_new, literal, panels
from scalegp.bo._history import Ledger
from scalegp.bo._parameters import Categorical, Parameter
from scalegp.bo._problem import Problem
from scalegp.bo._space import Space
from scalegp.bo._surrogate import Surrogate, are_penalties

_PANEL = (4.6, 3.5)
_CURVE_POINTS = 80
_MOST_LEVELS = 20
_LONGEST_LABEL = 24


def _panels(count: int, ax: Axes | None) -> tuple[Figure, list[Axes]]:
    if count > 1 and ax is None:
        return panels(count, _PANEL)
    figure, ax = given_or_new(ax, (6.0, 3.8))
    return figure, [ax]


def _scatter_runs(ax: Axes, x: np.ndarray, y: np.ndarray, is_feasible: np.ndarray) -> None:
    ax.scatter(x[is_feasible], y[is_feasible], s=12, c="0.5", label="Run")
    is_other = ~is_feasible & np.isfinite(x + y)
    if is_other.any():
        ax.scatter(x[is_other], y[is_other], s=12, c="none", edgecolors="0.7", label="Not feasible")


def plot_progress(ledger: Ledger, ax: Axes | None) -> Figure:
    if not np.isfinite(ledger.Y).any():
        raise ValueError("No evaluation has succeeded yet. Call tell with finite values.")
    problem, is_feasible = ledger.problem, ledger.are_feasible()
    figure, axes = _panels(len(problem.objectives), ax)
    runs = np.arange(1, len(ledger.Y) + 1)
    columns = zip(axes, problem.objectives, problem.signs, ledger.losses.T, strict=False)
    for panel, name, sign, losses in columns:
        losses = np.where(np.isfinite(losses), losses, np.nan)
        has_failed = ledger.has_failed | are_penalties(losses)
        losses[has_failed] = np.nan
        _scatter_runs(panel, runs, sign * losses, is_feasible)
        best = np.fmin.accumulate(np.where(is_feasible, losses, np.nan))
        panel.step(runs, sign * best, where="post", label="Best so far")
        if has_failed.any():
            # A failure has no value, so it is drawn level with the worst.
            heights = np.full(has_failed.sum(), sign * np.fmax.reduce(losses))
            panel.scatter(runs[has_failed], heights, s=24, c="C3", marker="x", label="Failed")
        panel.set(xlabel="Run", ylabel=literal(name))
    axes[0].legend(framealpha=0.7)
    return figure


def plot_front(ledger: Ledger, front: np.ndarray, ax: Axes | None) -> Figure:
    """`front` holds its rows, in the order of the first objective."""
    names = list(ledger.problem.objectives)
    if len(names) < 2:
        raise ValueError("A front needs two objectives or more. For one, use plot().")
    pairs = list(combinations(range(len(names)), 2))
    figure, axes = _panels(len(pairs), ax)
    for panel, (first, second) in zip(axes, pairs, strict=False):
        x, y = ledger.Y[:, first], ledger.Y[:, second]
        _scatter_runs(panel, x, y, ledger.are_feasible())
        line = "-" if len(names) == 2 else ""
        panel.plot(x[front], y[front], f"o{line}", drawstyle="steps-post", label="Front")
        panel.set(xlabel=literal(names[first]), ylabel=literal(names[second]))
    axes[0].legend(framealpha=0.7)
    return figure


def _sweep(parameter: Parameter) -> np.ndarray:
    units = np.linspace(0, 1, _CURVE_POINTS)
    if isinstance(parameter, Categorical):
        units = np.arange(len(parameter.levels), dtype=float)
    return np.unique(Space([parameter]).decode(units[:, None]))


def plot_effects(problem: Problem, surrogate: Surrogate, place: int, best: np.ndarray) -> Figure:
    """Of the objective in this `place`, as each parameter moves from the numbers `best` (d,)."""
    figure, axes = panels(len(problem.parameters), _PANEL)
    for ax in axes[1:]:
        ax.sharey(axes[0])
    sign, objective = problem.signs[place], literal(list(problem.objectives)[place])
    for column, (name, parameter) in enumerate(problem.parameters.items()):
        ax, values = axes[column], _sweep(parameter)
        X = np.tile(best, (len(values), 1))
        X[:, column] = values
        gain, std = surrogate.moments(problem.space.encode(X))
        mean, *ends = (sign * surrogate.scale.losses(gain + z * std) for z in (0, -1.96, 1.96))
        if isinstance(parameter, Categorical):
            shown = np.argsort(-gain, kind="stable")[:_MOST_LEVELS]
            errors = np.abs(np.sort(ends, axis=0) - mean)[:, shown]
            ax.errorbar(range(len(shown)), mean[shown], errors, fmt="o")
            labels = [literal(str(parameter.levels[level])[:_LONGEST_LABEL]) for level in shown]
            ax.set_xticks(range(len(shown)), labels, rotation=30, ha="right")
        else:
            ax.plot(values, mean)
            ax.fill_between(values, ends[0], ends[1], alpha=0.25)
            ax.axvline(best[column], color="0.6", linewidth=0.8)
            ax.set_xscale("log" if parameter.log else "linear")
        ax.set(xlabel=literal(name), ylabel=objective)
    figure.suptitle(f"Expected {objective} about the best run, with 95% bounds")
    return figure
