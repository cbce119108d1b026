"""What a new user meets first: a fresh installation, a small classifier, and one more row."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import Effort, Row, with_speed

_FIRST_FIT = """
import numpy as np
from scalegp import GPRegressor

rng = np.random.default_rng(0)
X = rng.random((5000, 2))
y = np.sin(6 * X[:, 0]) + 0.1 * rng.standard_normal(5000)
GPRegressor(backend="vecchia").fit(X, y).predict(X[:1000], return_std=True)
"""


def first_run(effort: Effort) -> Iterator[Row]:
    """Each is a new process. The first finds the compiler's cache empty."""
    times = []
    with TemporaryDirectory() as cache:
        for _ in range(2):
            start = time.perf_counter()
            command = [sys.executable, "-c", effort.size(_FIRST_FIT, "")]
            subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
            times.append(time.perf_counter() - start)
    for work, seconds in zip(("The first run", "The second"), times, strict=True):
        yield {"work": work, "seconds": seconds, "ratio": seconds / times[1]}


def _classify(effort: Effort, library: str, n_rows: int, n_classes: int) -> Row:
    from sklearn.datasets import make_classification
    from sklearn.gaussian_process import GaussianProcessClassifier, kernels
    from sklearn.metrics import log_loss

    from scalegp import GPClassifier

    shape = {"n_informative": 6, "n_redundant": 0, "n_clusters_per_class": 1 + (n_classes == 2)}
    X, y = make_classification(n_rows + 1000, 8, n_classes=n_classes, random_state=0, **shape)
    is_ours = library == "scalegp"
    model = GPClassifier() if is_ours else GaussianProcessClassifier(1.0 * kernels.RBF())
    model.fit(X[: effort.size(520, 20)], y[: effort.size(520, 20)] % 2)
    chances, row = effort.timed(lambda: model.fit(X[:n_rows], y[:n_rows]).predict_proba(X[n_rows:]))
    return {
        "data": f"{n_rows:,} rows of {n_classes} classes",
        "model": library,
        "seconds": row["seconds"],
        "accuracy": np.mean(chances.argmax(1) == y[n_rows:]),
        "nll": log_loss(y[n_rows:], chances),
    }


def classifiers(effort: Effort) -> Iterator[Row]:
    for size in effort.size([(300, 20), (1000, 2)], [(30, 2)]):
        peer, ours = (
            effort.isolated(_classify, effort, who, *size) for who in ("scikit-learn", "scalegp")
        )
        yield from with_speed([peer], [ours])


def _adding(effort: Effort, n_rows: int) -> Row:
    from scalegp import GPRegressor, backends, kernels

    n_added = effort.size(300, 2)
    rng = np.random.default_rng(0)
    X = rng.random((n_rows + n_added, 2))
    y = np.sin(6 * X[:, 0]) + 0.01 * rng.standard_normal(len(X))
    backend = backends.Vecchia(n_predict_neighbors=30, pooling="equal")
    gp = GPRegressor(kernels.Matern(1.5, 0.3, 1.0), backend=backend, noise=1e-4, optimize=False)
    gp.fit(X[:n_rows], y[:n_rows])
    start = time.perf_counter()
    for row in range(n_rows, len(X)):
        gp.predict(X[row : row + 1], return_std=True)
        gp.partial_fit(X[row : row + 1], y[row : row + 1])
    return {"data": f"{n_rows:,} rows", "seconds": (time.perf_counter() - start) / n_added}


def one_more_row(effort: Effort) -> Iterator[Row]:
    for n_rows in effort.size((10**4, 10**6), [50]):
        yield effort.isolated(_adding, effort, n_rows)
