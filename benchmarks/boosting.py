"""The suite's tables beside CatBoost."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.measure import Effort, Row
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
    task = _made_up(effort.size(900, 30), 3)
    _scored(task, "scalegp")


def _catboost(task: Task) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    words = dict.fromkeys(task.X.select_dtypes(exclude="number"), "missing")
    X, is_test = task.X.astype(dict.fromkeys(words, "string")).fillna(words), task.is_test
    kind = CatBoostClassifier if task.has_classes else CatBoostRegressor
    model = kind(cat_features=list(words), verbose=0, allow_writing_files=False)
    model.fit(X[~is_test], task.y[~is_test])
    return (model.predict_proba if task.has_classes else model.predict)(X[is_test])


def _scalegp(task: Task) -> np.ndarray:
    from scalegp import GPClassifier, GPRegressor

    X, y, X_test = task.X[~task.is_test], task.y[~task.is_test], task.X[task.is_test]
    if task.has_classes:
        return GPClassifier().fit(X, y).predict_proba(X_test)
    return GPRegressor().fit(X, y).predict(X_test, return_std=True)[0]


def _scored(task: Task, who: str) -> Row:
    with warnings.catch_warnings(action="ignore"):
        found, seconds = _timed(lambda: (_scalegp if who == "scalegp" else _catboost)(task))
    score = log_loss if task.has_classes else root_mean_squared_error
    return {"seconds": seconds, "error": score(task.y[task.is_test], found)}


def catboost(effort: Effort) -> Iterator[Row]:
    """Each kind ends with its total times, and the geometric mean of its ratios of errors."""
    _warm_up(effort)
    for kind in effort.size(["regression", "classification"], []):
        names = [name for name, entry in entries().items() if entry.kind == kind]
        peer, ours = (
            pd.DataFrame([_scored(entries()[name].load(), who) for name in names], names)
            for who in ("CatBoost", "scalegp")
        )
        for table in peer, ours:
            table.loc[f"**{kind}**"] = table.seconds.sum(), gmean(table.error)
        for name, (seconds, error) in ours.iterrows():
            speed, ratio = peer.seconds[name] / seconds, error / peer.error[name]
            yield {"data": name, "seconds": seconds, "speed": speed, "ratio": ratio}
    if effort.quick:
        yield {"data": "made up", "seconds": _scored(_made_up(30, 2), "scalegp")["seconds"]}
