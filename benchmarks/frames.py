"""The suite's tables that come with words, dates and gaps."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import surveys


class _Case(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    is_test: pd.Series


def _ames() -> _Case:
    rows = surveys.table("ames.csv.gz")
    X = rows.drop(columns=["SalePrice", "test"]).assign(Sold=pd.to_datetime(rows.Sold))
    return _Case(X, np.log(rows.SalePrice), rows.test)


def _california() -> _Case:
    rows = surveys.table("california.csv.gz")
    X = rows.drop(columns=["median_house_value", "test"])
    return _Case(X, rows.median_house_value, rows.test)


def _bike(split: str) -> _Case:
    rows = surveys.table("bike.csv.gz")
    X = rows.drop(columns=["casual", "registered", "cnt", "test", "test_future"])
    return _Case(X.assign(time=pd.to_datetime(X.time)), rows.cnt, rows[split])


CASES = {
    "ames, log price": _ames,
    "california": _california,
    "bike": lambda: _bike("test"),
    "bike, the last quarter": lambda: _bike("test_future"),
}
