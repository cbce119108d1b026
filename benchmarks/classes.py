"""Classes beside CatBoost, and how the time of classes and counts grows."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

from benchmarks.measure import Effort, Row, with_speed
from benchmarks.suite_tasks import Task, entries


def _made_up(n_rows: int, n_classes: int) -> Task:
    """The same 2,000 test rows and the same classes, whatever the number of training rows."""
    shape = {"n_informative": 8, "n_redundant": 0, "n_clusters_per_class": 2, "class_sep": 1.5}
    X, y = make_classification(52_000, 10, n_classes=n_classes, random_state=0, **shape)
    rows = np.arange(2000 + n_rows)
    return Task(pd.DataFrame(X[rows]), pd.Series(y[rows]), pd.Series(rows < 2000), has_classes=True)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _warm_up(effort: Effort) -> None:
    from scalegp import GPClassifier

    task = _made_up(0, 3)
    GPClassifier().fit(task.X[: effort.size(900, 30)], task.y[: effort.size(900, 30)])


def _catboost(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    from catboost import CatBoostClassifier

    words = dict.fromkeys(X.select_dtypes(exclude="number"), "missing")
    X, X_test = (part.astype(dict.fromkeys(words, object)).fillna(words) for part in (X, X_test))
    model = CatBoostClassifier(cat_features=list(words), verbose=0, allow_writing_files=False)
    return model.fit(X, y).predict_proba(X_test)


def _scalegp(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame) -> np.ndarray:
    from scalegp import GPClassifier

    return GPClassifier().fit(X, y).predict_proba(X_test)


def _classify(task: Task, who: str) -> Row:
    X, y, is_test = task.X, task.y, task.is_test
    classify = _scalegp if who == "scalegp" else _catboost
    chances, seconds = _timed(lambda: classify(X[~is_test], y[~is_test], X[is_test]))
    return {"model": who, "seconds": seconds, "nll": log_loss(y[is_test], chances)}


def class_tables(effort: Effort) -> Iterator[Row]:
    _warm_up(effort)
    for name, entry in effort.size(entries, dict)().items():
        if entry.kind == "classification":
            peer, ours = (
                {"data": name} | _classify(entry.load(), who) for who in ("CatBoost", "scalegp")
            )
            yield from with_speed([peer], [ours])


def _counts(n_rows: int) -> Iterator[Row]:
    from scalegp import GPRegressor

    rng = np.random.default_rng(0)
    X = rng.random((n_rows + 1000, 6))
    logs = 1 + np.sin(4 * X[:, 0]) * X[:, 1] + X[:, 2] ** 2
    draws = {
        "gaussian": logs + rng.normal(0, 0.5, len(X)),
        "poisson": rng.poisson(np.exp(logs)),
        "gamma": rng.gamma(4, np.exp(logs) / 4),
    }
    for likelihood, y in draws.items():
        gp = GPRegressor(likelihood=likelihood)
        latent, seconds = _timed(
            lambda gp=gp, y=y: gp.fit(X[1000:], y[1000:]).predict(X[:1000], latent=True)
        )
        rmse = np.sqrt(np.mean((latent - logs[:1000]) ** 2))
        yield {"data": f"{n_rows:,} rows", "model": likelihood, "seconds": seconds, "rmse": rmse}


def class_sizes(effort: Effort) -> Iterator[Row]:
    _warm_up(effort)
    sizes = [(n_rows, 3) for n_rows in (500, 1000, 1001, 2000, 5000, 20_000, 50_000)] + [(5000, 30)]
    for n_rows, n_classes in effort.size(sizes, [(60, 3)]):
        label = f"{n_rows:,} rows of {n_classes} classes"
        yield {"data": label} | _classify(_made_up(n_rows, n_classes), "scalegp")
    for n_rows in effort.size([1000, 10_000, 50_000], [40]):
        yield from _counts(n_rows)
