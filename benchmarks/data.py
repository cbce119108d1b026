"""The data sets, split and standardised alike for every contender."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SHIPPED = Path(__file__).parent.parent / "tutorials" / "data"


class Split(NamedTuple):
    """Standardised rows. `y_scale` turns errors back into the units of the data."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    y_scale: float


def path_of(name: str) -> Path:
    shipped = _SHIPPED / f"{name}.npz"
    return shipped if shipped.exists() else Path(os.environ.get("SCALEGP_DATA", "."), shipped.name)


def _smooth_and_noisy(count: int, held_out: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A sine with noise of std 0.1. The test targets are the function itself."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(count + held_out, 2))
    test = np.arange(len(X)) >= count
    return X, np.sin(6 * X[:, 0]) + 0.1 * rng.standard_normal(len(X)) * ~test, test


def load(name: str, rows: int | None, quick: bool) -> Split:
    """The data set with a random `rows` of its training rows, or all. `quick` makes up a few."""
    if quick:
        X, y, test = _smooth_and_noisy(80, 300)
    else:
        with np.load(path_of(name)) as file:
            X, y, test = file["X"].astype(float), file["y"].astype(float), file["test"]
    train = np.random.default_rng(0).permutation(np.flatnonzero(~test))[:rows]
    spread, y_scale = X[train].std(0), y[train].std()
    X = (X - X[train].mean(0)) / np.where(spread > 0, spread, 1)
    y = (y - y[train].mean()) / y_scale
    return Split(X[train], y[train], X[test], y[test], float(y_scale))
