"""Predictions on a Dask collection, as Dask arrays that are computed only on demand."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from scalegp._data.dask_rows import PERSIST, as_dask_array, unordered_steps
from scalegp._data.opening import dask_cells
from scalegp._data.rows import Extras
from scalegp._data.schema import Encoded
from scalegp._model.fitted import FittedModel

# Takes a model, inputs (q, d) and their extras, and gives one vector (q,) or several.
Answer = Callable[[FittedModel, Any, Any], Any]


def _answer_block(
    X: np.ndarray, model: FittedModel, answer: Answer, extras: Extras, n_vectors: int
) -> np.ndarray:
    if not len(X):
        return np.empty((0, n_vectors))
    cells = np.ma.filled(X.astype(float, copy=False), np.nan)
    model.schema.check_part(cells)
    features = Encoded(model.schema, model.schema.encode(cells))
    return np.array(answer(model, features, extras)).reshape(n_vectors, -1).T


def answer_lazily(
    model: FittedModel, answer: Answer, X: Any, extras: Extras, n_vectors: int
) -> Any:
    """What `answer` would give for the whole of X, block by block."""
    import dask

    X = dask_cells(model.schema, X)
    if any(map(np.ndim, extras.values())):
        raise ValueError(
            "With a Dask collection, noise_var must be one number for all the rows, and so must "
            "exposure."
        )
    array = as_dask_array(X)
    if unordered_steps(array):
        warnings.warn(
            "A merge, shuffle or sort puts these rows in another order each time that they are "
            f"computed, so the predictions will not line up with the frame. {PERSIST}",
            stacklevel=3,
        )
    results = array.map_blocks(
        _answer_block,
        dask.delayed(model, traverse=False),
        answer,
        dict(extras),
        n_vectors,
        chunks=(array.chunks[0], (n_vectors,)),
        meta=np.empty((0, n_vectors)),
    )
    vectors = tuple(results[:, place] for place in range(n_vectors))
    return vectors[0] if n_vectors == 1 else vectors
