"""Predictions on a Dask collection, as Dask arrays that are computed only on demand."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from scalegp._data.dask_arrays import PERSIST, as_dask_array, unordered_steps
from scalegp._estimator.tables import check_columns, dask_columns


def _predict_block(X: np.ndarray, model: Any, method: Any, noise_var: Any, count: int) -> Any:
    if not len(X):
        return np.empty((0, count))
    return np.array(method(model, X, noise_var=noise_var)).reshape(count, -1).T


def predict_lazily(
    model: Any, method: Callable[..., Any], X: Any, noise_var: Any, count: int
) -> Any:
    """`method(model, block)`, which gives `count` vectors, for each block. `model` is a copy."""
    import dask

    check_columns(model, dask_columns(X), reset=False, geographic=model._scaling.geographic)
    if np.ndim(noise_var):
        raise ValueError("With a Dask collection, noise_var must be one number for all the rows.")
    # The names have been checked, and the blocks have none.
    vars(model).pop("feature_names_in_", None)
    array, held = as_dask_array(X), dask.delayed(model, traverse=False)
    if unordered_steps(array):
        warnings.warn(
            "A merge, shuffle or sort puts these rows in another order each time that they are "
            f"computed, so the predictions will not line up with the frame. {PERSIST}",
            stacklevel=3,
        )
    shape = {"chunks": (array.chunks[0], (count,)), "meta": np.empty((0, count))}
    results = array.map_blocks(_predict_block, held, method, noise_var, count, **shape)
    return results[:, 0] if count == 1 else tuple(results[:, i] for i in range(count))
