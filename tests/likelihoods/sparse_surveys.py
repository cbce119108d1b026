"""Counts and amounts that are mostly zero, where a log link could give absurd means."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

LIKELIHOODS = ["poisson", "negative_binomial", "tweedie", "gamma"]
BACKENDS = ["exact", "vecchia", "svgp", "vfe", "fitc", "rff", "kiss"]
TRENDS = {"none": "constant", "plane": "linear", "years": ["year"]}
_YEARS = 4


def _patch(X: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    east, north = rng.uniform(0.1, 0.9, 2)
    squared_distance = (X.east - east) ** 2 + (X.north - north) ** 2
    return 10 ** rng.uniform(1, 3) * np.exp(-squared_distance / rng.uniform(0.005, 0.03))


# From the inputs to the mean of y.
RATES: dict[str, Callable[[pd.DataFrame, np.random.Generator], Any]] = {
    "one patch": _patch,
    "sparse": lambda X, rng: 0.03 * np.exp(np.sin(6 * X.east)),
    "an empty half": lambda X, rng: 8.0 * (X.east + X.north > rng.uniform(0.7, 1.3)),
    "an empty year": lambda X, rng: 5.0 * (X.year != rng.integers(_YEARS)),
    "all zero": lambda X, rng: 0 * X.east,
}


def survey(
    pattern: str, likelihood: str, seed: int, n_rows: int
) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
    """Training inputs, their targets, and new inputs from the same region."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(size=(n_rows + 500, 2)), columns=["east", "north"])
    X["year"] = pd.Categorical(rng.integers(_YEARS, size=len(X)))
    rate = np.asarray(RATES[pattern](X, rng))[:n_rows]
    clumped = rng.gamma(2, 0.5, n_rows)
    y = {
        "poisson": rng.poisson(rate),
        "negative_binomial": rng.poisson(rate * clumped),
        "tweedie": rng.gamma(2 * rng.poisson(rate), 0.5),
        "gamma": (rate + 0.002) * clumped,
    }[likelihood]
    return X[:n_rows], y, X[n_rows:]


def largest_ratios(
    pattern: str, likelihood: str, backend: str, trend: str, seed: int, n_rows: int
) -> tuple[float, float]:
    """The largest mean and the largest std at new points, over the largest y, or over 1."""
    from scalegp import GPRegressor

    X, y, new = survey(pattern, likelihood, seed, n_rows)
    columns = ["east", "north", "year"] if trend == "years" else ["east", "north"]
    gp = GPRegressor(likelihood=likelihood, backend=backend, mean=TRENDS[trend])
    means, stds = gp.fit(X[columns], y).predict(new[columns], return_std=True)
    largest = y.max() or 1.0
    return means.max() / largest, stds.max() / largest
