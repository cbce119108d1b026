"""Checks of the user's arrays, with errors that name the cause and the remedy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from scalegp._data.column_types import check_column_types
from scalegp._data.extent import named_north_first
from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, spans
from scalegp.sources import Parquet

# Float32 is kept as it is, since rows are cast one chunk at a time.
_FLOATS = (np.float64, np.float32)
_ORDER = "With geographic=True the first two columns are longitude, then latitude."


def _reject_rows(
    values: np.ndarray, is_bad: Callable[[np.ndarray], np.ndarray], fault: str, remedy: str
) -> None:
    count, first = 0, ""
    for part in spans(len(values), chunk_rows(values[:1].size)):
        if (marks := is_bad(values[part])).any():
            row, *column = np.argwhere(marks)[0]
            first = first or ", column ".join(map(str, [part.start + row, *column[:1]]))
            count += int(marks.reshape(len(marks), -1).any(1).sum())
    if count:
        rows = "1 row" if count == 1 else f"{count} rows"
        raise ValueError(f"{fault} in {rows}; the first is row {first} (from 0). {remedy}")


def _require_finite(values: np.ndarray, name: str) -> None:
    _reject_rows(
        values,
        lambda part: ~np.isfinite(part),
        f"{name} has NaN or infinite values",
        "Drop or fill those rows.",
    )


def _reject_masked(values: Any, name: str) -> None:
    """Conversion would drop the mask, and fit whatever fill value lies under it."""
    if np.ma.isMaskedArray(values) and values.ndim:
        mask = np.ma.getmaskarray(values)
        _reject_rows(mask, np.asarray, f"{name} has masked values", "Drop or fill those rows.")


def _check_names(estimator: BaseEstimator, X: Any) -> None:
    expected = list(getattr(estimator, "feature_names_in_", ()))
    received = list(getattr(X, "columns", expected))
    if expected and received != expected and sorted(map(str, received)) == sorted(expected):
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Expected {expected}, received {received}. Pass X[{expected}]."
        )


def _dtypes(values: Any) -> Any:
    """Converting a memory-mapped array would load it, so it keeps its type."""
    return "numeric" if isinstance(values, np.memmap) else _FLOATS


def _is_ready(estimator: BaseEstimator, X: Any) -> bool:
    """Whether scikit-learn's checks, which take longer than one prediction, would pass X as is."""
    plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype == np.float64
    fitted = vars(estimator)
    return (
        plain and X.shape[1] == fitted.get("n_features_in_") and "feature_names_in_" not in fitted
    )


def check_angles(X: np.ndarray, *, located: bool = True) -> None:
    """`located` says that the positions in X are those of the user's table."""
    for column, name, limit in ((1, "latitude", 90), (0, "longitude", 720)):
        fault = f"X has a {name} outside -{limit} to {limit} degrees"
        if not located and (np.abs(X[:, column]) > limit).any():
            raise ValueError(f"{fault}. {_ORDER}")
        _reject_rows(X[:, column], lambda part, limit=limit: np.abs(part) > limit, fault, _ORDER)  # type: ignore[misc]


def check_inputs(estimator: BaseEstimator, X: Any, *, reset: bool, geographic: bool) -> np.ndarray:
    """X as a finite array (n, d) with the columns that the estimator was fitted on."""
    if isinstance(X, Parquet):
        raise TypeError(
            "A Parquet source serves GPRegressor's fit, partial_fit, evaluate and calibrate. Here, "
            "pass an array or a DataFrame; the command `scalegp predict` streams a file."
        )
    if not _is_ready(estimator, X):
        X = on_host(X)
        if not reset:
            _check_names(estimator, X)
        _reject_masked(X, "X")
        check_column_types(X, "X", "Leave it out, or encode it as numbers.")
        checks = {"dtype": _dtypes(X), "ensure_all_finite": False, "ensure_min_samples": 0}
        X = validate_data(estimator, X, reset=reset, **checks)
    if not len(X):
        raise ValueError(f"X has no rows: 0 sample(s) (shape={X.shape}). Give at least one.")
    _require_finite(X, "X")
    if geographic:
        if X.shape[1] < 2:
            raise ValueError(f"X has 1 feature(s). {_ORDER}")
        names = list(getattr(estimator, "feature_names_in_", ()))
        if names and named_north_first(*names[:2]):
            raise ValueError(f"X starts with the columns {names[:2]}. {_ORDER} Swap them.")
        check_angles(X)
    return X


def require_target(y: Any) -> None:
    if y is None:
        raise ValueError("The model requires y to be passed, but the target y is None.")


def require_length(y: np.ndarray, n_rows: int) -> None:
    if len(y) != n_rows:
        raise ValueError(
            f"X has {n_rows} rows but y has {len(y)}: inconsistent numbers of samples. "
            "Give one target per row."
        )


def check_target(y: Any, n_rows: int) -> np.ndarray:
    """y as a finite float vector."""
    require_target(y)
    y = on_host(y)
    _reject_masked(y, "y")
    check_column_types(y, "y", "For classes, use GPClassifier.")
    y = check_array(
        y, ensure_2d=False, dtype=_dtypes(y), ensure_all_finite=False, ensure_min_samples=0
    )
    if y.ndim == 2 and y.shape[1] > 1:
        raise ValueError(
            f"y has shape {y.shape}, but one target is supported. For several, wrap the model "
            "in scikit-learn's MultiOutputRegressor."
        )
    y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    require_length(y, n_rows)
    _require_finite(y, "y")
    return y


def check_noise_var(noise_var: Any, n_rows: int) -> np.ndarray | None:
    """Known noise variances (n,), from one number or one per row."""
    if noise_var is None:
        return None
    _reject_masked(noise_var, "noise_var")
    values = np.asarray(on_host(noise_var))
    if values.dtype.kind not in "iuf" or values.shape not in ((), (n_rows,), (n_rows, 1)):
        raise ValueError(
            f"noise_var has shape {values.shape} and type {values.dtype}. Give one number, or "
            f"one for each of the {n_rows} rows."
        )
    values = np.broadcast_to(values.reshape(-1), n_rows)
    _require_finite(values, "noise_var")
    _reject_rows(
        values,
        lambda part: part < 0,
        "noise_var is negative",
        "Give variances, in squared units of y.",
    )
    return values
