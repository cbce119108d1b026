"""Where rows lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scalegp._data.arrays import check_inputs
from scalegp._data.extent import named_north_first
from scalegp._data.globe import embed
from scalegp._estimator.regressor import GPRegressor
from scalegp._numerics.parameters import as_tensor
from scalegp._runtime.devices import on_host

Column = int | str


def runs_east(name: object) -> bool:
    """Whether a name is one such as x, easting or lon."""
    return named_north_first("y", str(name))


def runs_north(name: object) -> bool:
    """Whether a name is one such as y, northing or lat."""
    return named_north_first(str(name), "x")


def column_index(column: Column, names: Sequence[str], count: int) -> int:
    """The position of a column given by name or position."""
    if column in names:
        return list(names).index(str(column))
    if isinstance(column, int | np.integer) and 0 <= column < count:
        return int(column)
    known = f"the names {list(names)} or " if len(names) else ""
    raise ValueError(f"There is no column {column!r}. Use {known}positions 0 to {count - 1}.")


def column_names(X: Any, columns: Sequence[Column] | None) -> list[str]:
    """The names of `columns` of X, the first two by default. An array has none."""
    names = list(getattr(X, "columns", ()))
    if columns is None or not names:
        return [str(name) for name in names[:2]]
    return [str(names[column_index(column, names, len(names))]) for column in columns]


def positions(X: Any, columns: Sequence[Column] | None, geographic: bool) -> np.ndarray:
    """Coordinates (n, k) from `columns` of X, the first two by default. On the globe, in km."""
    is_table = hasattr(X, "columns")
    if not is_table:
        X = np.asarray(on_host(X))
    if X.ndim != 2:
        raise ValueError(f"X must have one row per point, but has shape {X.shape}.")
    n_columns = X.shape[1]
    names = list(X.columns) if is_table else []
    if columns is None:
        columns = range(min(n_columns, 2))
    indices = [column_index(column, names, n_columns) for column in columns]
    chosen = X[[names[index] for index in indices]] if is_table else X[:, indices]
    checked = check_inputs(GPRegressor(), chosen, reset=True, geographic=geographic)
    return embed(as_tensor(checked), geographic).numpy()
