"""What a new user meets first: a fresh installation, a small fit, and a saved model."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.contenders import CONTENDERS
from benchmarks.measure import Effort, Row, with_speed

_FIRST_FIT = """
import numpy as np
from scalegp import GPRegressor

rng = np.random.default_rng(0)
X = rng.random(({n_rows}, 2))
y = np.sin(6 * X[:, 0]) + 0.1 * rng.standard_normal(len(X))
GPRegressor(backend="{backend}").fit(X, y).predict(X[:1000], return_std=True)
"""
_LOAD = {
    "scikit-learn": "import pickle, sys; gp = pickle.load(open(sys.argv[1], 'rb'))",
    "scalegp": "import scalegp, sys; gp = scalegp.load(sys.argv[1])",
}
_PREDICT = "; gp.predict([[0.5, 0.5]], return_std=True)"


def first_run(effort: Effort) -> Iterator[Row]:
    """Each is a new process. The first finds the compiler's cache empty."""
    for n_rows, backend in (5000, "vecchia"), (700, "auto"):
        times, script = [], _FIRST_FIT.format(n_rows=n_rows, backend=backend)
        with TemporaryDirectory() as cache:
            for _ in range(2):
                start = time.perf_counter()
                command = [sys.executable, "-c", effort.size(script, "")]
                subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
                times.append(time.perf_counter() - start)
        row = {"data": f"{n_rows:,} rows", "model": backend}
        yield row | {"seconds": times[0], "ratio": times[0] / times[1]}


def _small_fit(effort: Effort, who: str) -> Row:
    from sklearn.datasets import make_friedman1

    X, y = make_friedman1(1300, noise=1.0, random_state=0)
    X, y, n_rows = (X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std(), effort.size(300, 20)
    fit = CONTENDERS[who]
    fit(X[:20], y[:20], X[:5])
    (mean, _), row = effort.timed(lambda: fit(X[:n_rows], y[:n_rows], X[300:]))
    rmse = np.sqrt(np.mean((mean - y[300:]) ** 2))
    return {"work": "300 rows of 10 columns", "model": who, "seconds": row["seconds"], "rmse": rmse}


def _loading(effort: Effort, who: str) -> Row:
    from sklearn.gaussian_process import GaussianProcessRegressor

    from scalegp import GPRegressor

    X = np.random.default_rng(0).random((100, 2))
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        if who == "scalegp":
            GPRegressor().fit(X, X.sum(1)).save(path)
        else:
            path.write_bytes(pickle.dumps(GaussianProcessRegressor().fit(X, X.sum(1))))
        command = [sys.executable, "-c", effort.size(_LOAD[who] + _PREDICT, ""), path]
        seconds = effort.timed(lambda: subprocess.run(command, check=True))[1]["seconds"]
    return {"work": "A new process, to a first prediction", "model": who, "seconds": seconds}


def small_jobs(effort: Effort) -> Iterator[Row]:
    peer, ours = (
        effort.isolated(_small_fit, effort, who) for who in ("scikit-learn", "scalegp auto")
    )
    yield from with_speed([peer], [ours])
    yield from with_speed(*([_loading(effort, who)] for who in _LOAD))
