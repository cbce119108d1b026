"""Making and saving figures."""

from pathlib import Path
from typing import cast

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def given_or_new(ax: Axes | None, size: tuple[float, float]) -> tuple[Figure, Axes]:
    if ax is None:
        return plt.subplots(figsize=size, layout="constrained")
    return cast(Figure, ax.figure), ax


def panels(count: int, size: tuple[float, float], across: int = 3) -> tuple[Figure, list[Axes]]:
    """A new figure of `count` panels, each of this size."""
    rows, columns = -(-count // across), min(count, across)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def literal(text: object) -> str:
    """A user's text, which Matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def save_and_close(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    finally:
        plt.close(figure)
