"""A made-up table with a category, dates and gaps, whose truth is known."""

import numpy as np
import pandas as pd

TOWNS = np.array([f"town {letter}" for letter in "ABCDEFGHIJKL"])
EFFECTS = np.random.default_rng(7).normal(size=len(TOWNS))
NOISE = 0.2


def shops(n, seed=0, gaps=0.1):
    """The inputs and the sales, which rise with the size and over the years."""
    rng = np.random.default_rng(seed)
    town = rng.integers(len(TOWNS), size=n)
    days = rng.integers(1000, size=n)
    size = rng.uniform(0, 3, n)
    sales = EFFECTS[town] + 2 * np.sin(size) + days / 1000 + NOISE * rng.standard_normal(n)
    inputs = {
        "size": np.where(rng.random(n) < gaps, np.nan, size),
        "town": TOWNS[town],
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
    }
    return pd.DataFrame(inputs), pd.Series(sales, name="sales")
