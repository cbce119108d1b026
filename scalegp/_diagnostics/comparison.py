"""Backends side by side on the user's own data."""

import time
from collections.abc import Sequence
from typing import Any

import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import train_test_split

from scalegp._data import arrays
from scalegp._data.opening import training_cells
from scalegp._estimator.arguments import check_categorical
from scalegp._estimator.regressor import GPRegressor, fit_quietly
from scalegp._registry import resolve_backend
from scalegp._runtime import arguments
from scalegp.backends._base import Backend

# Those that take any number of columns.
_APPROXIMATIONS = ["rff", "fitc", "vfe", "svgp", "vecchia"]
_EXACT_UP_TO = 5000
_SCORES = ["rmse", "nll", "crps", "coverage", "interval_score"]


def _fit_and_score(
    gp: GPRegressor, train: tuple[Any, Any], test: tuple[Any, Any]
) -> dict[str, Any]:
    start = time.perf_counter()
    found = fit_quietly(gp, *train)
    fitted = time.perf_counter()
    report = gp.evaluate(*test)
    return {
        "fit_seconds": fitted - start,
        "predict_seconds": time.perf_counter() - fitted,
        **{name: getattr(report, name) for name in _SCORES},
        "note": " ".join(map(str, found)),
    }


def compare(
    X: Any,
    y: Any,
    backends: Sequence[str | Backend] | None = None,
    *,
    model: GPRegressor | None = None,
    test_size: float | int = 0.2,
    random_state: Any = 0,
) -> pd.DataFrame:
    """Fit each backend to the same rows, and score it on the same held-out ones.

    The first use of a backend in a process also pays for loading its code.

    Args:
        X: Inputs (n, d).
        y: Targets (n,).
        backends: Names or settings objects. By default all six, less "exact" beyond 5,000 rows.
        model: Supplies every other setting, such as the kernel.
        test_size: The share, or number, of rows to hold out.
        random_state: Seeds the split.

    Returns:
        A row for each backend: seconds to fit and to score, the scores of a `Report`, and a
        `note` with any warning or the reason why it could not run.
    """
    model = GPRegressor() if model is None else model
    _, inputs = training_cells(
        "GPRegressor",
        X,
        geographic=model.geographic,
        categorical=check_categorical(model.categorical),
    )
    y = arrays.check_target(y, len(inputs))
    seed = arguments.draw_seed(random_state)
    X, X_test, y, y_test = train_test_split(X, y, test_size=test_size, random_state=seed)
    if backends is None:
        # A backend without a size to set approximates nothing, and so cannot scale.
        backends = ["exact", *_APPROXIMATIONS] if len(y) <= _EXACT_UP_TO else _APPROXIMATIONS
    backends = [backends] if isinstance(backends, str | Backend) else list(backends)
    for backend in backends:
        resolve_backend(backend)
    rows = []
    for backend in backends:
        gp = clone(model).set_params(backend=backend, checkpoint=None)
        try:
            rows.append(_fit_and_score(gp, (X, y), (X_test, y_test)))
        except ValueError as refusal:
            rows.append({"note": str(refusal)})
    index = pd.Index(map(str, backends), name="backend")
    return pd.DataFrame(rows, index, ["fit_seconds", "predict_seconds", *_SCORES, "note"])
