"""Tables as they come, with words, dates and gaps, beside boosting."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import surveys
from benchmarks.measure import Effort, Row, with_speed


class _Case(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    is_test: pd.Series
    is_count: bool = False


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
    return _Case(X.assign(time=pd.to_datetime(X.time)), rows.cnt, rows[split], is_count=True)


def _made_up(n_rows: int, n_levels: int) -> _Case:
    """Each level has an effect of its own. The noise has the std 0.3."""
    rng = np.random.default_rng(0)
    levels = rng.integers(n_levels, size=n_rows)
    a, b = rng.uniform(size=(2, n_rows))
    y = rng.normal(size=n_levels)[levels] + np.sin(6 * a) * b + 0.3 * rng.normal(size=n_rows)
    X = pd.DataFrame({"a": a, "b": np.where(rng.random(n_rows) < 0.05, np.nan, b)})
    X["level"] = "level " + pd.Series(levels).astype(str)
    return _Case(X, pd.Series(y), pd.Series(np.arange(n_rows) % 5 == 0))


CASES = {
    "ames, log price": _ames,
    "california": _california,
    "bike": lambda: _bike("test"),
    "bike, the last quarter": lambda: _bike("test_future"),
    "made up": lambda: _made_up(60, 3),
}


def _ours(case: _Case) -> Row:
    from scalegp import GPRegressor

    gp = GPRegressor(transform="auto" if case.is_count else None)
    gp.fit(case.X[~case.is_test], case.y[~case.is_test])
    report = gp.evaluate(case.X[case.is_test], case.y[case.is_test])
    return {"rmse": report.rmse, "coverage": report.coverage}


def _boosting(case: _Case, n_trees: int) -> Row:
    from sklearn.ensemble import HistGradientBoostingRegressor

    X = case.X.astype(dict.fromkeys(case.X.select_dtypes(["string", "object"]), "category"))
    X = X.astype(dict.fromkeys(X.select_dtypes("datetime"), "int64"))
    trees = HistGradientBoostingRegressor(
        "poisson" if case.is_count else "squared_error",
        max_iter=n_trees,
        learning_rate=0.05,
        max_features=0.5,
        early_stopping=False,
        random_state=0,
    )
    predicted = trees.fit(X[~case.is_test], case.y[~case.is_test]).predict(X[case.is_test])
    return {"rmse": np.sqrt(np.mean((predicted - case.y[case.is_test]) ** 2))}


def _warm_up(effort: Effort) -> None:
    if not effort.quick:
        _ours(_made_up(5000, 5))


def _measure(effort: Effort, name: str, model: str) -> Row:
    case = CASES[name]()
    if model == "scalegp":
        _warm_up(effort)
        scores, timing = effort.timed(lambda: _ours(case))
    else:
        scores, timing = effort.timed(lambda: _boosting(case, effort.size(600, 5)))
    return {"data": name, "model": model, "seconds": timing["seconds"]} | scores


def frames(effort: Effort) -> Iterator[Row]:
    for name in effort.size(list(CASES)[:-1], ["made up"]):
        peer, ours = (
            effort.isolated(_measure, effort, name, who) for who in ("Gradient boosting", "scalegp")
        )
        yield from with_speed([peer], [ours])


def _at_size(effort: Effort, n_rows: int, n_levels: int) -> Row:
    case = _made_up(n_rows, n_levels)
    _warm_up(effort)
    scores, timing = effort.timed(lambda: _ours(case))
    row = {"data": f"{n_rows:,} rows, {n_levels:,} levels"}
    return row | scores | {key: timing[key] for key in ("seconds", "added")}


def levels(effort: Effort) -> Iterator[Row]:
    sizes = [(50_000, 500), (500_000, 500), (500_000, 5000)]
    for n_rows, n_levels in effort.size(sizes, [(60, 3)]):
        yield effort.isolated(_at_size, effort, n_rows, n_levels)
