"""Checks of the user's arrays, with errors that name the cause and the remedy."""

from collections import Counter
from collections.abc import Callable
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from scalegp._runtime.devices import on_host
from scalegp._runtime.memory import chunk_rows, spans
from scalegp._table import columns
from scalegp._table.rows import Extras
from scalegp._table.scaling import named_north_first
from scalegp.sources import Parquet

_ORDER = "With geographic=True the first two columns are longitude, then latitude."
_FITTED_TO_NUMBERS = "Pass numbers; or, for a GP to read labels, fit it to a table that has them."
DROP_OR_FILL = "Drop or fill those rows."
GIVE_VARIANCES = "Give variances, in squared units of y."
FOR_TEXT_IN_Y = "For classes, use GPClassifier. For a value such as <0.5, give 0.5 and censored=."

Test = Callable[[np.ndarray], np.ndarray]


class Marked(NamedTuple):
    """The first cell that a test marks, counted from 0, and how many rows have such a cell."""

    row: int
    column: int
    value: float
    n_rows: int
    is_in_table: bool

    def __str__(self) -> str:
        rows = "1 row" if self.n_rows == 1 else f"{self.n_rows} rows"
        column = f", column {self.column}" if self.is_in_table else ""
        return f"in {rows}; the first is row {self.row}{column} (from 0)"


def find_marked(values: np.ndarray, test: Test) -> Marked | None:
    """The cells of `values` (n,) or (n, c) for which `test` is true, if there are any.

    The test sees a chunk of rows at a time, so a memory-mapped array is never loaded whole.
    """
    first, n_rows = None, 0
    for part in spans(len(values), chunk_rows(values[:1].size)):
        marks = test(values[part])
        if marks.any():
            marks = marks.reshape(len(marks), -1)
            n_rows += int(np.count_nonzero(marks.any(axis=1)))
            first = first or (np.argwhere(marks)[0] + [part.start, 0]).tolist()
    if first is None:
        return None
    row, column = first
    return Marked(row, column, float(values[row].flat[column]), n_rows, values.ndim > 1)


class _Rule(NamedTuple):
    """Which finite values an extra cannot take, and what to say of the `Marked` cells."""

    is_impossible: Test
    remedy: str
    complaint: str = "is negative or not finite {}"


_RULES = {
    "noise_var": _Rule(lambda variances: variances < 0, GIVE_VARIANCES),
    "sample_weight": _Rule(lambda weights: weights < 0, "Give weights from 0."),
    "noise_share": _Rule(lambda shares: shares < 0, "Give weights from 0."),
    "exposure": _Rule(
        lambda exposures: exposures <= 0,
        "A row without any exposure says nothing, so drop it.",
        "must be above 0, but is {0.value:g} in row {0.row} (from 0)",
    ),
    "censored": _Rule(
        lambda marks: ~np.isin(marks, (-1, 0, 1)),
        "It must be -1 where the true value is at most y, 0 where it is y, and 1 where it is at "
        "least y. For a mask of the rows below a limit, pass np.where(mask, -1, 0).",
        "has other values {}",
    ),
}


def find_bad_cells(name: str, values: np.ndarray, gaps: bool = False) -> Marked | None:
    """Those of "X", "y" or an extra that it cannot take. With `gaps`, X may hold NaN."""
    if name in _RULES:
        is_impossible = _RULES[name].is_impossible
        return find_marked(values, lambda part: ~np.isfinite(part) | is_impossible(part))
    return find_marked(values, np.isinf if name == "X" and gaps else lambda v: ~np.isfinite(v))


def as_numbers(values: Any, name: str, remedy: str) -> Any:
    """A table with its text read as numbers, or an array that converts to them.

    Dates would pass as counts of whatever unit they are stored in, so they are refused.
    """
    if columns.is_table(values):
        if not columns.not_numeric(values):
            return values
        frame = columns.as_frame(values)
        return columns.read_as_frame((columns.Column(),) * frame.shape[1], frame)
    kind = getattr(getattr(values, "dtype", None), "kind", "f")
    if kind in "mM":
        raise ValueError(f"{name} holds dates or times. Convert them to numbers, such as days.")
    if kind in "OSUT":
        try:
            np.asarray(values, dtype=float)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} is not all numbers ({error}). {remedy}") from None
    return values


def require_same_order(X: Any, values: Any, name: str) -> None:
    """Rows are paired by position, as in scikit-learn, where pandas would pair them by label."""
    if not all(isinstance(one, pd.Series | pd.DataFrame) for one in (X, values)):
        return
    if not X.index.equals(values.index) and Counter(X.index) == Counter(values.index):
        raise ValueError(
            f"X and {name} have the same index labels in different orders. Pass "
            f"{name}.loc[X.index] to pair them by label, or {name}.to_numpy() to pair them by "
            "position."
        )


def _reject_masked(values: Any, name: str) -> None:
    """Conversion would drop the mask, and fit whatever fill value lies under it."""
    if not np.ma.isMaskedArray(values) or values.ndim == 0:
        return
    if where := find_marked(np.ma.getmaskarray(values), np.asarray):
        raise ValueError(f"{name} has masked values {where}. {DROP_OR_FILL}")


def _check_name_order(estimator: BaseEstimator, X: Any) -> None:
    """scikit-learn refuses the right columns in the wrong order too, but gives no remedy."""
    expected = list(getattr(estimator, "feature_names_in_", ()))
    received = list(getattr(X, "columns", expected))
    has_same_names = sorted(map(str, received)) == sorted(expected)
    if expected and has_same_names and received != expected:
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"
            f"Expected {expected}, received {received}. Pass X[{expected}]."
        )


def _lenient(values: Any) -> dict[str, Any]:
    """Options for scikit-learn's checks. Float32 and memory maps are cast a chunk at a time."""
    dtype = "numeric" if isinstance(values, np.memmap) else (np.float64, np.float32)
    return {"dtype": dtype, "ensure_all_finite": False, "ensure_min_samples": 0}


def _is_ready(estimator: BaseEstimator, X: Any) -> bool:
    """Whether scikit-learn's checks, which take longer than one prediction, would pass X as is."""
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype == np.float64
    fitted = vars(estimator)
    expects_names = "feature_names_in_" in fitted
    return is_plain and not expects_names and X.shape[1] == fitted.get("n_features_in_")


def check_angles(X: np.ndarray, *, located: bool = True) -> None:
    """Refuse X (n, d) unless it starts with a longitude and a latitude, in degrees.

    `located` says that the rows of X are numbered as in the user's table.
    """
    for column, name, limit in ((1, "latitude", 90), (0, "longitude", 720)):
        if where := find_marked(X[:, column], lambda part: abs(part) > limit):  # noqa: B023
            place = f" {where}" if located else ""
            raise ValueError(f"X has a {name} outside -{limit} to {limit} degrees{place}. {_ORDER}")


def columns_with_gaps(X: np.ndarray) -> np.ndarray:
    """Which columns (d,) of X (n, d) hold NaN. A memory-mapped array is never loaded whole."""
    found = np.zeros(X.shape[1], bool)
    for part in spans(len(X), chunk_rows(X.shape[1])):
        marks = np.isnan(X[part])
        if marks.any():
            found |= marks.any(axis=0)
    return found


def refuse_path(X: Any) -> None:
    if isinstance(X, str | PathLike):
        raise TypeError(
            f"X must hold rows, but is {X!r}. Read a file into a table first; or let a GPRegressor "
            'stream Parquet files, as in fit(scalegp.sources.Parquet(path, target="name")).'
        )


def require_in_memory(X: Any) -> None:
    refuse_path(X)
    if isinstance(X, Parquet):
        raise TypeError(
            "A Parquet source serves GPRegressor's fit, partial_fit, evaluate and calibrate. Here, "
            "pass an array or a DataFrame; the command `scalegp predict` streams a file."
        )


def check_cells(X: np.ndarray, *, geographic: bool, gaps: bool) -> None:
    """Refuse X (n, d) if it is empty or has impossible values. NaN is one unless `gaps`."""
    if not len(X):
        raise ValueError(f"X has no rows: 0 sample(s) (shape={X.shape}). Give at least one.")
    if where := find_bad_cells("X", X, gaps):
        remedy = "Drop those rows, or mark gaps with NaN." if gaps else DROP_OR_FILL
        raise ValueError(f"X has {'' if gaps else 'NaN or '}infinite values {where}. {remedy}")
    if geographic:
        check_angles(X)


def check_inputs(
    estimator: BaseEstimator, X: Any, *, reset: bool, geographic: bool, gaps: bool = False
) -> np.ndarray:
    """X as numbers (n, d) with the columns that the estimator was fitted on."""
    require_in_memory(X)
    if not _is_ready(estimator, X):
        X = on_host(X)
        if not reset:
            _check_name_order(estimator, X)
        _reject_masked(X, "X")
        X = as_numbers(X, "X", _FITTED_TO_NUMBERS)
        X = validate_data(estimator, X, reset=reset, **_lenient(X))
    if geographic:
        if X.shape[1] < 2:
            raise ValueError(f"X has 1 feature(s). {_ORDER}")
        names = list(getattr(estimator, "feature_names_in_", ()))[:2]
        if names and named_north_first(*names):
            raise ValueError(f"X starts with the columns {names}. {_ORDER} Swap them.")
    check_cells(X, geographic=geographic, gaps=gaps)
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
    """y as a finite float vector (n,)."""
    require_target(y)
    y = on_host(y)
    _reject_masked(y, "y")
    y = as_numbers(y, "y", FOR_TEXT_IN_Y)
    y = check_array(y, ensure_2d=False, **_lenient(y))
    if y.ndim == 2 and y.shape[1] > 1:
        raise ValueError(
            f"y has shape {y.shape}, but one target is needed here. Pass one of its columns."
        )
    if y.ndim != 1:
        y = column_or_1d(y, warn=True)
    require_length(y, n_rows)
    if where := find_bad_cells("y", y):
        raise ValueError(f"y has NaN or infinite values {where}. {DROP_OR_FILL}")
    return y


def _check_extra(name: str, given: Any, n_rows: int) -> np.ndarray | None:
    """Numbers (n,), from one or one per row. None stands for rows of which none is censored."""
    _reject_masked(given, name)
    values = np.asarray(on_host(given))
    if values.dtype.kind not in "biuf" or values.shape not in ((), (n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} has shape {values.shape} and type {values.dtype}. Give one number, or "
            f"one for each of the {n_rows} rows."
        )
    values = np.broadcast_to(values.reshape(-1), n_rows)
    rule = _RULES[name]
    if values.dtype == bool and name in ("noise_var", "censored"):
        raise ValueError(f"{name} has the type bool. {rule.remedy}")
    if where := find_bad_cells(name, values):
        raise ValueError(f"{name} {rule.complaint.format(where)}. {rule.remedy}")
    if name == "censored" and not values.any():
        return None
    return values if name == "noise_var" else values.astype(float)


def given_extras(**arguments: Any) -> Extras:
    return {name: given for name, given in arguments.items() if given is not None}


def check_extras(X: Any, extras: Extras, n_rows: int) -> Extras:
    """An array (n,) for each of the extras of the rows X, from one number or one per row."""
    for name, given in extras.items():
        require_same_order(X, given, name)
    return given_extras(**{name: _check_extra(name, one, n_rows) for name, one in extras.items()})
