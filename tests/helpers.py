import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from scalegp import GPRegressor
from scalegp._registry import BACKENDS

ROOT = Path(__file__).parent.parent
# KISS takes only stationary kernels on a few columns, so the tests of other things leave it out.
# The filter takes only one column, and has tests of its own.
FOR_TABLES = [name for name in BACKENDS if name != "state_space"]
NAMES = [name for name in FOR_TABLES if name != "kiss"]
WEIGHT_SPACE = ["rff", "fitc", "vfe", "svgp"]
LAYOUTS = ["uniform", "clustered", "repeated"]
_SMALL = {
    "rff": {"n_features": 200},
    "fitc": {"n_inducing": 25},
    "vfe": {"n_inducing": 25},
    "svgp": {"n_inducing": 25},
    "kiss": {"grid_size": 60},
    "vecchia": {"n_neighbors": 15, "n_predict_neighbors": 40},
}


def small(name):
    """Settings that are quick, and that really approximate on a hundred rows."""
    return BACKENDS[name](**_SMALL.get(name, {}))


def held(kernel, noise, backend="exact", mean="zero", **more):
    """A model that learns nothing."""
    return GPRegressor(kernel, backend=backend, noise=noise, mean=mean, optimize=False, **more)


def wave(X):
    """A smooth function of the first and the last column."""
    return np.sin(5 * X[:, 0]) + np.cos(3 * X[:, -1])


def wavy(n, d=2, seed=0, noise=0.1):
    """Noisy rows of `wave` on the unit cube."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, d))
    return X, wave(X) + noise * rng.standard_normal(n)


def laid_out(layout, n, seed=0):
    """Noisy rows of `wave` in two dimensions, in one of the `LAYOUTS`.

    Clusters are the same for every seed, and differ a hundredfold in width. Repeated inputs come
    three times each, with noise of their own.
    """
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, 2))
    if layout == "clustered":
        centres = np.random.default_rng(99).uniform(size=(8, 2))
        widths = np.geomspace(0.001, 0.1, 8)
        cluster = rng.integers(8, size=n)
        X = centres[cluster] + widths[cluster, None] * rng.standard_normal((n, 2))
    elif layout == "repeated":
        X = X[rng.permutation(n) // 3]
    return X, wave(X) + 0.1 * rng.standard_normal(n)


def assert_agree(first, second, tolerance):
    """Two `(mean, std)` pairs differ by at most `tolerance`."""
    np.testing.assert_allclose(first, second, rtol=0, atol=tolerance)


def run_python(code, *arguments, python=sys.executable, **options):
    """The standard output of `code` in a new interpreter."""
    command = [python, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def in_own_process(function, *arguments):
    """The result of a module's function, in a process that has imported the library and no more.

    It is forked from a server, which pays for importing torch once. To test what an import does,
    use `run_python`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
