"""Making and saving figures. Sizes are a width and a height, in inches."""

import math
from pathlib import Path
from typing import cast

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure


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
