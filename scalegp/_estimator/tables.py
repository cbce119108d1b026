"""Turning whatever the user passes as data into checked `Rows`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from scalegp._data import arrays
from scalegp._data.column_types import check_column_types, warn_of_reordered_index
from scalegp._data.dask_arrays import is_dask
from scalegp._data.dask_rows import DaskRows
from scalegp._data.rows import ArrayRows, Batch, Rows
from scalegp.sources import Parquet


def check_columns(
    estimator: BaseEstimator, names: Sequence[Any], *, reset: bool, geographic: bool
) -> None:
    """Check or record the columns of a table that is not in memory."""
    import pandas as pd

    example = pd.DataFrame(np.zeros((1, len(names))), columns=list(names))
    arrays.check_inputs(estimator, example, reset=reset, geographic=geographic)


def dask_columns(X: Any) -> Sequence[Any]:
    if X.ndim != 2:
        raise ValueError("X must have rows and columns. For one input, reshape(-1, 1).")
    check_column_types(X._meta, "X", "Leave it out, or encode it as numbers.")
    return X.columns if hasattr(X, "columns") else range(X.shape[1])


def _on_the_globe(batch: Batch) -> Batch:
    arrays.check_angles(batch.X.numpy(), located=False)
    return batch


def _parquet_rows(source: Parquet, known: Sequence[str] | None, seed: int) -> Any:
    from scalegp._data.parquet_rows import ParquetRows

    inputs = [source.inputs] if isinstance(source.inputs, str) else source.inputs
    outputs = [source.target] + ([] if source.noise_var is None else [source.noise_var])
    named = [*(() if inputs is None else inputs), *outputs]
    if len(set(named)) < len(named):
        raise ValueError(f"The inputs and the target must all be different columns, not {named}.")
    return ParquetRows.open(source.path, known if inputs is None else list(inputs), outputs, seed)


def open_rows(
    estimator: BaseEstimator,
    X: Any,
    y: Any,
    noise_var: Any,
    *,
    reset: bool,
    geographic: bool,
    seed: int = 0,
) -> Rows:
    """Checked observations in the user's units. Nothing large is copied or loaded."""
    if isinstance(X, Parquet):
        if y is not None or noise_var is not None:
            raise ValueError("Pass a Parquet source alone: it names its own target and noise_var.")
        known = None if reset else list(getattr(estimator, "feature_names_in_", ())) or None
        rows = _parquet_rows(X, known, seed)
        check_columns(estimator, rows.names, reset=reset, geographic=geographic)
    elif is_dask(X) and y is not None:
        check_columns(estimator, dask_columns(X), reset=reset, geographic=geographic)
        check_column_types(getattr(y, "_meta", y), "y", "For classes, use GPClassifier.")
        rows = DaskRows.open(X, y, noise_var, seed)
    else:
        arrays.require_target(y)
        warn_of_reordered_index(X, y, "y")
        warn_of_reordered_index(X, noise_var, "noise_var")
        X = arrays.check_inputs(estimator, X, reset=reset, geographic=geographic)
        y = arrays.check_target(y, len(X))
        return ArrayRows(X, y, arrays.check_noise_var(noise_var, len(X)))
    return rows.mapped(_on_the_globe) if geographic else rows


def target_name(X: Any, y: Any) -> str | None:
    name = X.target if isinstance(X, Parquet) else getattr(y, "name", None)
    # A Dask array's name is a key of its graph.
    return name if isinstance(name, str) and not hasattr(y, "chunks") else None
